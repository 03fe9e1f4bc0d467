"""How much a defence helps, on seeds that it was not trained on."""

import io
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.campaign.harness import open_harness
from fuzzcore.campaign.loading import LoadedModels, load_models
from fuzzcore.campaign.model_paths import stored_settings
from fuzzcore.campaign.run import new_session, with_preset
from fuzzcore.campaign.seeds import stored_task, unscored
from fuzzcore.contracts.task import Task
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import log
from fuzzcore.hardening.dataset import Examples
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.target.executor import Executor
from fuzzcore.target.model import Model
from fuzzcore.target.outputs import join_answers

Defence = Callable[[Tensor], Tensor]

_JPEG_QUALITY, _BITS = 75, 4
_MOST_SEEDS, _QUERIES_PER_SEED, _MOST_SECONDS = 100, 200, 30
#: For each seed: more than a start-up takes.
_START_QUERIES = 10


def _jpeg(images: Tensor) -> Tensor:
    def through(levels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        Image.fromarray(levels).save(stream := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
        return np.asarray(Image.open(stream))

    levels = (images * 255).round().byte().cpu()
    is_colour = images.shape[1] == 3
    planes = levels.permute(0, 2, 3, 1) if is_colour else levels.flatten(0, 1)
    result = torch.from_numpy(np.stack([through(each) for each in planes.contiguous().numpy()]))
    result = result.permute(0, 3, 1, 2) if is_colour else result.view(images.shape)
    return result.to(images.device) / 255


def _fewer_bits(images: Tensor) -> Tensor:
    return torch.round(images * (2**_BITS - 1)).div(2**_BITS - 1)


BASELINES: dict[str, Defence] = {"jpeg": _jpeg, "bit_depth": _fewer_bits}


@torch.no_grad()
def score(task: Task, target: Executor, defence: Defence, examples: Examples) -> float | None:
    """Return the task's usual score for the examples, when they pass through the defence first."""
    rows = max(1, target.batch_size // 4)  # A denoiser's features are as large as the images.
    batches = (examples.inputs(slice(n, n + rows)) for n in range(0, len(examples), rows))
    return task.score(join_answers([target.run(defence(x)) for x in batches]), examples.labels)


def fresh_campaigns(
    contents: CorpusState,
    code: LoadedModels,
    held: NDArray[np.int64],
    models: tuple[nn.Module, nn.Module],
    given: Mapping[str, Any],
    places: Sequence[Path],
) -> dict[str, Any]:
    """The same short search on the original and the hardened model, with equal queries.

    In the ball it is the default one, which aims at the model itself, whatever made the findings.
    """
    ids = np.sort(np.random.default_rng(0).permutation(held)[:_MOST_SEEDS])
    stored = contents.header.settings | stored_settings(contents.header, places)
    parts = contents.header.components
    specs = zip(stored["mutator"], parts.mutators.values(), strict=True)
    transforms = [spec for spec, scope in specs if scope.region == "transform"]
    transforms *= not contents.header.others["against"]  # those may need the other models
    has_ball = len(transforms) < len(parts.mutators)
    settings = {key: stored[key] for key in ("radius", "norm")} | dict(given)
    settings |= {"rng": 0, "force": True, "coverage": None if has_ball else []}
    if contents.header.task.has_values and not contents.header.others["against"]:
        settings["oracle"] = stored["oracle"]

    def campaign(module: nn.Module, **limits: float) -> Summary:
        own = {key: value for key, value in (settings | limits).items() if value is not None}
        own["model"] = module
        usual = with_preset(code.registry, own)[0].mutator * has_ball
        merged, _ = with_preset(code.registry, own | {"mutator": [*usual, *transforms]})
        preset_defaults = dict.fromkeys({"mutator", "coverage", "oracle"} - own.keys(), PROJECT)
        specs = ComponentSpecs.of(code.registry, merged, preset_defaults)
        loaded = load_models(code.registry, merged, specs, Model(module))
        seeds = unscored(contents, stored_task(code.registry, contents, merged), ids)
        with open_harness(merged, loaded, seeds) as harness:
            session = new_session(harness, Path())
            return session.run(None, session.engine.fuzz)

    with _quiet():
        after = campaign(models[1], queries=_QUERIES_PER_SEED * len(ids), time=_MOST_SECONDS)
        before = campaign(models[0], queries=max(after.queries, _START_QUERIES * len(ids)))
    return {
        "seeds": len(ids),
        "queries": after.queries,
        # A seed that a model gets wrong unchanged is as good as broken.
        "broken_before": before.seeds_broken + before.seeds_skipped,
        "broken_after": after.seeds_broken + after.seeds_skipped,
    }


@contextmanager
def _quiet() -> Iterator[None]:
    """Their advice is on settings that the user has not chosen."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
