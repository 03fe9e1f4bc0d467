"""Opening a model with its seeds. Every command that runs a model starts with `open_harness`."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fuzzcore.campaign.loading import LoadedModels, for_new_model, require_known_preprocessing
from fuzzcore.campaign.preflight.conversions import checking_conversions, recheck_conversions
from fuzzcore.campaign.preflight.extra_models import check_extra_models, check_normalisation
from fuzzcore.campaign.preflight.model import (
    check_determinism,
    choose_usable_seeds,
    first_run,
    require_varied_answers,
)
from fuzzcore.campaign.seeds import LoadedSeeds, SeedLoader, SeedReading, stored_seeds, unscored
from fuzzcore.campaign.tasks import make_task, stored_task
from fuzzcore.contracts.setup import Setup
from fuzzcore.contracts.task import Task
from fuzzcore.corpus.identity import Identity, identify
from fuzzcore.corpus.schema.seeds import SeedTable, same_scores
from fuzzcore.corpus.state import CorpusState
from fuzzcore.engine.task_scores import clean_scores
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.ball import Ball, default_radius
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import Space, space_from_json
from fuzzcore.registry.options import parse_spec
from fuzzcore.settings.declarations import Settings
from fuzzcore.target.calls import aborts_as_errors
from fuzzcore.target.executor import TARGET, Executor
from fuzzcore.target.generator import Generator
from fuzzcore.target.layer_discovery import ModelInfo, discover_layers
from fuzzcore.target.layers import LayerMap
from fuzzcore.target.model import Model
from fuzzcore.target.outputs import Decoder
from fuzzcore.target.table_inputs import taking_rows
from fuzzcore.target.torch_state import choose_device, eval_mode, exact_arithmetic, using_threads
from fuzzcore.target.wrapping import Estimator


@dataclass(frozen=True)
class Harness:
    """A model that is ready to run, with its seeds. Commands differ in what they build on it."""

    settings: Settings
    models: LoadedModels
    target: Executor
    model_info: ModelInfo
    #: What components are given. For a corpus, `setup.seeds` has the stored scores, so that limits
    #: which oracles derive from those scores stay the same. For a task with a gallery, it is
    #: `current`.
    setup: Setup
    table: SeedTable
    #: All seeds. Those that were run have the loaded model's scores, and the rest the stored ones.
    current: Seeds
    #: The data that sets each neuron's usual range: --profile, or else the seeds.
    profile: Seeds


@contextmanager
def open_harness(
    settings: Settings,
    models: LoadedModels,
    source: LoadedSeeds | CorpusState | None = None,
    rerun: NDArray[np.int64] | None = None,
    only_measures: bool = False,
    read: SeedReading = SeedLoader.seeds,
) -> Iterator[Harness]:
    """Yield a harness whose models are ready to run. Afterwards, leave them as they were found.

    Args:
        settings: The settings of the campaign or the command.
        models: The result of `load_models`.
        source: Where the seeds come from. By default they are read as the settings say. New seeds
            are all run and checked. A corpus's seeds come with stored scores, which are trusted.
        rerun: For a corpus whose model may have been replaced: the ids of the seeds to run again.
        only_measures: Whether the command can do without a usable seed, as `rank` can.
        read: Reads the seeds if there is no `source`.
    """
    device, profile, loader = choose_device(settings.device), None, None
    if source is None:
        require_known_preprocessing(settings, models)
        loader = SeedLoader(models.registry, settings, models.target)
        source = read(loader)
        profile = None if settings.profile is None else loader.profile(source)
    if isinstance(source, CorpusState):
        ball, seeds = stored_seeds(source, device)
        if rerun is not None:
            settings = for_new_model(settings, source.header, models.target)
        task = stored_task(models.registry, source, settings)
    else:
        space, task = space_from_json(source.inputs.space.to_json(), device), source.task
        ball = Ball(space, settings.norm, settings.radius or default_radius(space, settings.norm))
    with (
        open_executor(settings, models, task, ball.space, device) as target,
        _open_generator(models, ball.space, device) as generator,
    ):
        if isinstance(source, CorpusState):
            table = source.table
            current, answered, model_info = _restore(
                source, rerun, settings, models, target, task, ball, seeds
            )
            if task.has_gallery:
                seeds = current
        else:
            with checking_conversions(target, torch.from_numpy(source.inputs.compact), ball):
                seeds, answer = first_run(target, source, ball.space, settings, device)
            current = answered = seeds
            usable = choose_usable_seeds(target, task, seeds, ball.space, only_measures)
            check_determinism(target, seeds)
            layers = discover_layers(target, seeds, settings.layers) if settings.coverage else None
            model_info = ModelInfo(target, seeds, settings.layers, layers)
            labels, scores = seeds.labels.cpu().numpy(), seeds.scores.cpu().numpy()
            inputs = source.inputs
            table = SeedTable(inputs.rows, labels, scores, usable, inputs.names, source.targets)
            table = replace(table, groups=source.groups)
            current = seeds = replace(seeds, _name_of=table.name)
            if source.labels is not None and not np.array_equal(source.labels, labels):
                table = replace(table, full_labels=source.labels)
                log.info(
                    f"the model already gets part of the label wrong for "
                    f"{table.is_partly_wrong.sum():,} of {len(table):,} seeds. Only the rest is "
                    "tested, and those seeds count against a gate."
                )
        others = check_extra_models(target, task, models, answered, ball.space)
        if loader:
            check_normalisation(target, models, seeds)
        outputs = current.scores.shape[1]
        task.setup = Setup(
            ball, seeds, outputs, device, task, model_info, *others, generator=generator
        )
        if not isinstance(source, CorpusState):
            table = replace(table, clean_scores=clean_scores(task, answer, source.labels))
            del answer  # Predictions may be as large as the seeds.
        usual = _profile_seeds(profile, seeds) if profile else seeds
        yield Harness(settings, models, target, model_info, task.setup, table, current, usual)


@contextmanager
def open_executor(
    settings: Settings, models: LoadedModels, task: Decoder, space: Space, device: torch.device
) -> Iterator[Executor]:
    """Yield the target's executor, which holds the executors of --against and --surrogate."""
    if settings.bfloat16 and (models.target.black_box or models.extra["against"]):
        raise InputError(
            "--bfloat16 is for a torch or ONNX model that is not compared with another.",
            "Leave it out.",
        )
    with (
        aborts_as_errors(),
        using_threads(settings.threads),
        exact_arithmetic(device),
        ExitStack() as stack,
    ):
        if "torch._dynamo" in sys.modules:  # A compiled part would compile for each batch size.
            stack.enter_context(torch.compiler.set_stance("force_eager"))

        def start(model: Model, task: Decoder, **options: Any) -> Executor:
            stack.enter_context(eval_mode(model.module, device))
            stack.enter_context(taking_rows(model.module, space, options.get("role", TARGET)))
            for part in (model.module, model.reference, getattr(model.module, "function", None)):
                if judged_by := getattr(part, "judged_by", None):
                    judged_by(*_what_oracles_judge(settings.oracle))
                if isinstance(part, Estimator) and isinstance(task, Task):
                    has_own = task.options.threshold is not None or bool(task.options.thresholds)
                    part.tags_are_judged = task.takes_thresholds and not has_own
                    part.refuses_tags = task.has_classes and not task.options.is_named
            return Executor(model, task, space, device, batch_size=settings.batch_size, **options)

        def start_extra(flag: str, **shared: Any) -> Iterator[Executor]:
            """Yield the executors of one flag's models. Each has its own instance of the task."""
            for extra in models.extra[flag]:
                options = dict(extra.facts.options)
                assert isinstance(task, Task)
                threshold = options.pop("threshold", None)
                task_options = replace(task.options, threshold=threshold, thresholds=())
                its_task = make_task(parse_spec(models.registry, "task", task.spec), task_options)
                yield start(
                    extra.model, its_task, role=f"--{flag} {extra.facts.name}", **options, **shared
                )

        shared = ("mean", "std", "bgr", "black_box", "output", "rate", "bfloat16")
        yield start(
            models.target,
            task,
            against_models=list(start_extra("against", black_box=settings.black_box)),
            surrogates=list(start_extra("surrogate", is_surrogate=True)),
            **{name: getattr(settings, name) for name in shared},
        )


@contextmanager
def _open_generator(
    models: LoadedModels, space: Space, device: torch.device
) -> Iterator[Generator | None]:
    """Yield the model of --generator, or None if there is none."""
    if not models.extra["generator"]:
        yield None
        return
    ((model, facts),) = models.extra["generator"]
    with eval_mode(model.module, device):
        yield Generator(model, space, device, facts.name, facts.options, facts.sample)


def _restore(
    contents: CorpusState,
    rerun: NDArray[np.int64] | None,
    settings: Settings,
    models: LoadedModels,
    target: Executor,
    task: Task,
    ball: Ball,
    stored: Seeds,
) -> tuple[Seeds, Seeds, ModelInfo]:
    """Run the seeds `rerun`, and restore the stored traits, task state and layers if they apply.

    They apply if `rerun` is None, or if the digests show that the model is the same.

    Returns:
        All seeds, with new answers for those that were run; only the seeds whose answers are known
        to be this model's; and the components' view of the model.
    """
    header = contents.header
    identity = identify(header, models.digests)
    # Without `rerun` the campaign goes on, and the caller makes sure that the model is the same.
    is_known = rerun is None or identity is Identity.SAME
    if is_known:
        target.restore_traits(header.model_traits)
        task.load_state_dict(header.task.state)
    elif identity is Identity.UNKNOWN:
        target.learn(nondeterministic=header.is_nondeterministic)
    recheck_conversions(target, stored.compact, ball)
    layer_map = LayerMap.from_json(header.layer_map) if header.layer_map and is_known else None
    layers = settings.layers if is_known else None
    if rerun is None:
        return stored, stored, ModelInfo(target, stored, layers, layer_map)
    device = stored.compact.device

    def run(ids: NDArray[np.int64] | None) -> Seeds:
        some, _ = first_run(target, unscored(contents, task, ids), ball.space, settings, device)
        require_varied_answers(target, task, some, stored, contents.table.has_input, ball.space)
        return some

    if task.has_gallery:  # The answers of two models must never meet in one gallery.
        if not (is_known and _are_as_stored(run(rerun), contents.table.scores[rerun])):
            stored = replace(stored, scores=run(None).scores)
        return stored, stored, ModelInfo(target, stored, layers, layer_map)
    some = run(rerun)
    more_outputs = some.scores.shape[1] - header.outputs
    if more_outputs and not target.traits.gives_labels:
        raise InputError(
            f"the model has {some.scores.shape[1]} outputs, "
            f"and the campaign's had {header.outputs}.",
            "Name a model with the same outputs, in the same order.",
        )
    ids = torch.from_numpy(rerun).to(device)
    scores = torch.nn.functional.pad(stored.scores, (0, more_outputs)).index_copy(
        0, ids, some.scores
    )
    labels = stored.labels if stored.labelled else stored.labels.index_copy(0, ids, some.labels)
    current = replace(stored, labels=labels, scores=scores)
    return current, some, ModelInfo(target, some, layers, layer_map)


def _are_as_stored(some: Seeds, stored: NDArray[np.float32]) -> bool:
    scores = some.scores.cpu().numpy()
    return scores.shape == stored.shape and bool(same_scores(scores, stored).all())


def _what_oracles_judge(oracles: Sequence[str]) -> tuple[bool, bool]:
    """Return whether any oracle judges the class, and whether any compares scores.

    This goes by the text of the specs: an oracle with a numeric `tolerance` compares scores.
    """
    judging = [spec for spec in oracles if not re.match(r"(fuzzcore/)?nonfinite\b", spec)]
    by_tolerance = [bool(re.search(r"tolerance\s*=\s*[\d.]", spec)) for spec in judging]
    return not (by_tolerance and all(by_tolerance)), any(by_tolerance)


def _profile_seeds(profile: LoadedSeeds, seeds: Seeds) -> Seeds:
    """Return the profile data as seeds. Labels that are missing, or do not fit, become zeros."""
    compact = torch.from_numpy(profile.inputs.compact).to(seeds.compact.device)
    labels = seeds.labels.new_zeros((len(compact), *seeds.labels.shape[1:]))
    if profile.labels is not None and profile.labels.shape == labels.shape:
        labels.copy_(torch.from_numpy(profile.labels))
    return Seeds(compact, labels)
