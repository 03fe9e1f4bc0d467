"""Measuring how much hardening has helped, on seeds that it was not trained on.

`held_out_scores` scores the held-out inputs before and after hardening, beside two simple defences.
That overrates any defence, since the findings were made against the original model. So
`fresh_campaigns` also fuzzes each of the two models anew, and counts the seeds that break.
"""

import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.campaign.harness import Harness, open_harness
from fuzzcore.campaign.loading import load_models
from fuzzcore.campaign.model_paths import stored_settings
from fuzzcore.campaign.run import new_session, with_preset
from fuzzcore.campaign.seeds import unscored
from fuzzcore.campaign.tasks import stored_task
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import only_errors_logged
from fuzzcore.hardening.dataset import Examples
from fuzzcore.hardening.export import Deployed
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.target.executor import Executor
from fuzzcore.target.model import Model
from fuzzcore.target.outputs import join_answers

_JPEG_QUALITY, _BITS = 75, 4
#: The limits of a fresh campaign.
_MAX_SEEDS, _QUERIES_PER_SEED, _MAX_SECONDS = 100, 200, 30
#: A campaign needs this many queries for each seed to be able to start.
_MIN_QUERIES_PER_SEED = 10


def _jpeg(images: Tensor) -> Tensor:
    """Compress and decompress images. Unless they are RGB, each channel is done alone."""

    def round_trip(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
        return np.asarray(Image.open(stream))

    levels = (images * 255).round().byte().cpu()
    is_rgb = images.shape[1] == 3
    pictures = levels.permute(0, 2, 3, 1) if is_rgb else levels.flatten(0, 1)
    result = torch.from_numpy(np.stack(list(map(round_trip, pictures.contiguous().numpy()))))
    result = result.permute(0, 3, 1, 2) if is_rgb else result.view(images.shape)
    return (result / 255).to(images.device)


#: Defences for images that need no training. A trained defence should beat them.
BASELINES: dict[str, Callable[[Tensor], Tensor]] = {
    "jpeg": _jpeg,
    "bit_depth": lambda images: torch.round(images * (2**_BITS - 1)).div(2**_BITS - 1),
}


@torch.no_grad()
def held_out_scores(
    harness: Harness, hardened: Deployed, examples: Examples
) -> dict[str, float | None]:
    """Return the task's score on `examples`, such as accuracy, `before` and `after` hardening.

    For images, the result also has the original model's score behind each defence in `BASELINES`.
    """

    def score(target: Executor, defence: Callable[[Tensor], Tensor]) -> float | None:
        rows = max(1, target.batch_size // 4)  # A denoiser's feature maps take much memory.
        batches = (examples.inputs(slice(n, n + rows)) for n in range(0, len(examples), rows))
        answer = join_answers([target.run(defence(batch)) for batch in batches])
        return harness.setup.task_plugin.score(answer, examples.labels)

    baselines = BASELINES if harness.setup.space.kind == "image" else {}
    return {
        "before": score(harness.target, nn.Identity()),
        "after": score(hardened.target, hardened.defence),
        **{name: score(harness.target, defence) for name, defence in baselines.items()},
    }


def fresh_campaigns(
    harness: Harness,
    hardened: Deployed,
    contents: CorpusState,
    corpus: Path,
    seed_ids: NDArray[np.int64],
) -> dict[str, Any]:
    """Fuzz the hardened and the original model alike, on a sample of `seed_ids`. Store nothing.

    Returns:
        The numbers of `seeds` and `queries`, and the seeds `broken_before` and `broken_after`.
    """
    ids = np.sort(np.random.default_rng(0).permutation(seed_ids)[:_MAX_SEEDS])
    overrides = _campaign_overrides(harness, contents, corpus)
    registry = harness.models.registry

    def fuzz(module: nn.Module, limits: Mapping[str, float]) -> Summary:
        settings, _ = with_preset(registry, {**overrides, **limits, "model": module})
        # These count as a preset's choices, so a component that does not suit the model is dropped.
        defaults = {"mutator", *({"coverage", "oracle"} - overrides.keys())}
        specs = ComponentSpecs.of(registry, settings, dict.fromkeys(defaults, PROJECT))
        models = load_models(registry, settings, specs, Model(module))
        seeds = unscored(contents, stored_task(registry, contents, settings), ids)
        with open_harness(settings, models, seeds) as fresh:
            session = new_session(fresh, Path())
            return session.run(None, session.engine.fuzz)

    # These campaigns' advice would be about settings that the user has not chosen.
    with only_errors_logged():
        after = fuzz(hardened, {"queries": _QUERIES_PER_SEED * len(ids), "time": _MAX_SECONDS})
        # The hardened model may reach the time limit first. To be fair, the original model gets
        # only as many queries as the hardened one has used.
        queries = max(after.queries, _MIN_QUERIES_PER_SEED * len(ids))
        before = fuzz(Deployed(harness.target), {"queries": queries})
    return {
        "seeds": len(ids),
        "queries": after.queries,
        # A seed is skipped if the model gets it wrong without any change, so it counts as broken.
        "broken_before": before.seeds_broken + before.seeds_skipped,
        "broken_after": after.seeds_broken + after.seeds_skipped,
    }


def _campaign_overrides(harness: Harness, contents: CorpusState, corpus: Path) -> dict[str, Any]:
    """Return the settings of a fresh campaign that differ from the default preset's.

    The campaign keeps the corpus's radius, norm and transformations. Within the radius it uses the
    default mutators, whichever mutators made the findings, because the defaults adapt to the model
    that they attack.
    """
    header, traits = contents.header, harness.target.traits
    stored = header.settings | stored_settings(header, [corpus])
    # With --against, the stored components may need the other models, which are not loaded here.
    compares_models = bool(header.extra_models["against"])
    specs = zip(stored["mutator"], header.components.mutators.values(), strict=True)
    transforms = [
        spec
        for spec, mutator in specs
        if mutator.region == "transform" and not (compares_models or mutator.uses_generator)
    ]
    has_ball = len(transforms) < len(header.components.mutators)
    ball_mutators = with_preset(harness.models.registry, {})[0].mutator if has_ball else []
    overrides = {
        **{key: getattr(harness.settings, key) for key in ("device", "threads", "batch_size")},
        "radius": stored["radius"],
        "norm": stored["norm"],
        "mutator": [*ball_mutators, *transforms],
        "coverage": None if has_ball else [],
        # An oracle for predicted values has the user's tolerance.
        "oracle": stored["oracle"] if header.task.has_values and not compares_models else None,
        "black_box": traits.black_box,
        # For a black box, `Deployed` has applied the threshold already.
        "threshold": None if traits.opaque else harness.settings.threshold,
        "rng": 0,
        "force": True,
    }
    return {key: value for key, value in overrides.items() if value is not None}
