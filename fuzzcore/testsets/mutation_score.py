"""A test set's mutation score: how often it notices a small fault in the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fuzzcore.campaign.build import generator
from fuzzcore.campaign.flag_groups import TEST_SET
from fuzzcore.campaign.harness import open_harness
from fuzzcore.campaign.loading import load_models, model_name
from fuzzcore.campaign.settings import Settings, parse_for_command
from fuzzcore.contracts.task import Task
from fuzzcore.errors import InputError, ModelRaised, log
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.executor import Executor
from fuzzcore.testsets.model_mutations import MutableModel, MutationOperators
from fuzzcore.util.parsing import parse_count, parse_share
from fuzzcore.util.progress import Progress, no_progress
from fuzzcore.util.result import Result

#: A mutant that gets more than this share of the inputs wrong is simply broken.
_MOST_ERRORS = 0.2


@dataclass(frozen=True)
class Adequacy(Result):
    model: str
    #: Those that the model gets right. The others can notice nothing.
    inputs: int
    classes: int
    rng: int
    #: The share of (mutant, class) in which an input of the class notices the mutant.
    score: float | None
    #: Those that count; that any input notices; that are left out.
    mutants: int
    killed: int
    broken: int
    #: The last four by operator.
    operators: dict[str, dict[str, Any]]


def adequacy(
    flags: Mapping[str, Any], mutants: object, share: object, progress: Progress = no_progress
) -> Adequacy:
    settings, count = (
        Settings(**parse_for_command("adequacy", (*TEST_SET, "rng"), flags)),
        _count(mutants),
    )
    part = _share(share)
    with open_harness(settings, load_models(Registry(settings.plugin), settings)) as harness:
        target, seeds, classes = harness.target, harness.setup.seeds, harness.setup.outputs
        _require_fit(target, harness.setup.task_plugin)
        ids = torch.from_numpy(harness.table.usable.nonzero()[0]).to(harness.setup.device)
        target.module = model = MutableModel(target.module)
        target.run(seeds.inputs(ids[:1]))
        rng = generator(torch.device("cpu"), settings.rng or 0)
        by_operator = MutationOperators(model, rng, part).mutants(count)
        if not (total := sum(map(len, by_operator.values()))):
            raise InputError("the model shows no weights and no layers.", "Export it to ONNX.")
        kills: dict[str, list[int | None]] = {name: [] for name in by_operator}
        for name, own in by_operator.items():
            for mutant in own:
                progress("Trying mutants", sum(map(len, kills.values())), total)
                with mutant():
                    kills[name].append(_killed_classes(target, seeds, ids))
    if 2 * sum(own.count(None) for own in kills.values()) > total:
        log.warning(
            "most mutants are simply broken, so the score rests on few.\n"
            f"Make them milder, as with --share {10 * part:g}%."
        )
    return Adequacy(
        *(model_name(settings.model), len(ids), classes, settings.rng or 0),
        **_scored([kill for own in kills.values() for kill in own], classes),
        operators={name: _scored(own, classes) for name, own in kills.items()},
    )


def _count(mutants: object) -> int:
    try:
        if 0 < (count := parse_count(mutants)) <= 10**6:
            return count
    except ValueError:
        pass
    raise InputError(f"--mutants cannot be {mutants!r}.", "Write a whole number from 1.")


def _share(share: object) -> float:
    try:
        return parse_share(share)
    except ValueError as error:
        raise InputError(f"--share cannot be {share!r}.", f"{error}.".capitalize()) from None


def _require_fit(target: Executor, task: Task) -> None:
    if target.traits.opaque:
        raise InputError("a black box has no weights to mutate.", "Name a torch module, or ONNX.")
    if not task.has_classes:
        raise InputError(
            f"the mutation score is by class, and the task is {task.name}.", "Try `coverage`."
        )
    if target.traits.nondeterministic:
        raise InputError(
            "the model's answers change by themselves, so every mutant would look noticed.",
            "Make it deterministic.",
        )


def _killed_classes(target: Executor, seeds: Seeds, ids: Tensor) -> int | None:
    """None if the mutant is broken."""
    wrong = ids[:0]
    for part in ids.split(target.batch_size):
        try:
            labels, answer = seeds.labels[part], target.run(seeds.inputs(part))
            is_right = (answer.predicted == labels) & answer.scores.amax(1).isfinite()
            wrong = torch.cat([wrong, labels[~is_right]])
        except ModelRaised:
            return None
        if len(wrong) > _MOST_ERRORS * len(ids):
            return None
    return len(wrong.unique())


def _scored(kills: Sequence[int | None], classes: int) -> dict[str, Any]:
    sound = [kill for kill in kills if kill is not None]
    return {
        "score": sum(sound) / len(sound) / classes if sound else None,
        "mutants": len(sound),
        "killed": sum(map(bool, sound)),
        "broken": len(kills) - len(sound),
    }
