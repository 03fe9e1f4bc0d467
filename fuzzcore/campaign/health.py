"""The model's first sight of the seeds. A wrongly wired model would look like a great success."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.engine.examiner import Examiner, classes_of
from fuzzcore.engine.feedback import seed_samples
from fuzzcore.engine.guards import GuardedOracle
from fuzzcore.errors import InputError, RunError, log
from fuzzcore.inputs.labels import Task
from fuzzcore.inputs.seeds import Seeds, expand
from fuzzcore.inputs.space import Space
from fuzzcore.target.outputs import one_hot
from fuzzcore.target.target import OutOfQueries, Target

_PROBE_ROWS = 2
_MORE_QUERIES = "Raise --queries, or start with fewer seeds (--max-seeds)."


def reserve_queries(target: Target, queries: float | None, seeds: int) -> None:
    """Let the start-up spend all of `queries` but one, if that can be enough."""
    target.allowance = (queries or math.inf) - 1
    if target.allowance < seeds + _PROBE_ROWS:
        raise InputError(
            f"{queries:,.0f} queries leave nothing to fuzz with: "
            f"checking the {seeds:,} seeds takes up to {seeds + _PROBE_ROWS:,}.",
            _MORE_QUERIES,
        )


@contextmanager
def starting_within(queries: float | None) -> Iterator[None]:
    try:
        yield
    except OutOfQueries:
        raise InputError(
            f"{queries:,.0f} queries leave nothing to fuzz with: besides the first check, "
            "coverage and some oracles run every seed once, and every input of a profile.",
            _MORE_QUERIES,
        ) from None


def choose_layout(target: Target, compact: Tensor) -> None:
    """Channels-last where the model takes it. Many that call `view` do not."""
    target.channels_last = True
    if target.channels_last:
        with suppress(RunError):
            target(expand(compact[:_PROBE_ROWS]))
            return
    target.channels_last = False


def score_seeds(target: Target, compact: Tensor, space: Space) -> Tensor:
    """Bare labels widen `target.classes` to the highest of them."""
    with _as_bad_input(space):
        answers = [target.run(expand(part)) for part in compact.split(target.batch_size)]
    if not target.gives_labels:
        return torch.cat([answer.scores for answer in answers])
    labels = torch.cat([answer.labels for answer in answers if answer.labels is not None])
    target.classes = max(target.classes, int(labels.max()) + 1)
    return one_hot(labels, target.classes)


@contextmanager
def _as_bad_input(space: Space) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise InputError(
            error.cause,
            error.cure
            or f"Each seed reaches it as {space}. Pass seeds of the shape that it takes.",
        ) from error


def own_labels(scores: Tensor, task: Task) -> Tensor:
    """For seeds without labels: the model's answers."""
    return scores.argmax(1) if task == "classification" else scores.nan_to_num(0, 0, 0)


def check_answers(seeds: Seeds, space: Space) -> NDArray[np.bool_]:
    """Which seeds the model answers well enough to be fuzzed."""
    wiring = (
        f"Each reaches it as {space}. If it was trained on normalised input, check --mean and "
        "--std. Check too that its weights are loaded, and that the labels are in its order."
    )
    if seeds.scores.isnan().any(1).all():
        raise InputError("the model returns NaN for every seed.", wiring)
    check = _check_classes if seeds.task == "classification" else _check_values
    return check(seeds.scores, seeds.labels, wiring).cpu().numpy()


def _check_classes(scores: Tensor, labels: Tensor, wiring: str) -> Tensor:
    classes = scores.shape[1]
    if classes == 1:
        raise InputError(
            "the model has a single output, and a classifier needs a score for each class.",
            "If it predicts a value, pass --task regression. "
            "If it is the logit of class 1, wrap the model to return a 0 before it.",
        )
    if labels.max() >= classes:
        raise InputError(
            f"the labels run from {labels.min()} to {labels.max()}, "
            f"but the model has {classes} classes, 0 to {classes - 1}.",
            "Number the labels from 0, in the order of the model's outputs. "
            "If they are values that it predicts, pass --task regression.",
        )
    is_right = classes_of(scores) == labels
    if (right := int(is_right.sum())) == 0:
        raise InputError(f"the model gets none of the {len(labels):,} seeds right.", wiring)
    if right < len(labels) / 2:
        log.warning(
            f"the model gets only {right / len(labels):.1%} of the {len(labels):,} seeds right "
            f"(chance is {1 / classes:.1%}), so its findings may mean little.\n{wiring}"
        )
    return is_right


def _check_values(scores: Tensor, labels: Tensor, wiring: str) -> Tensor:
    if labels.shape != scores.shape:
        raise InputError(
            f"this is taken for a regression, where the model's {scores.shape[1]} outputs need "
            f"as many values for each seed, but the labels have {labels.shape[1]}.",
            "Save one column of y for each output. For a classifier, save class numbers from 0.",
        )
    if not (is_finite := scores.isfinite().all(1)).any():
        raise InputError("the model returns NaN or infinity for every seed.", wiring)
    scores, labels = scores[is_finite].double(), labels[is_finite].double()
    errors, spreads = (scores - labels).square().mean(0), labels.var(0, correction=0)
    if len(useless := ((errors > spreads) & (spreads > 0)).nonzero()):
        output = int(useless[0])
        log.warning(
            f"the model's output {output} has a mean squared error of {errors[output]:.3g} on the "
            f"seeds, and a constant would have {spreads[output]:.3g}, so its findings may mean "
            f"little.\n{wiring} They must be in its units, too."
        )
    return is_finite


def without_failing(
    usable: NDArray[np.bool_], target: Target, oracles: Sequence[GuardedOracle], seeds: Seeds
) -> NDArray[np.bool_]:
    """`usable`, less the seeds that an oracle already fails: their mutants would say nothing."""
    if not (oracles := [oracle for oracle in oracles if oracle.component.checks_seeds]):
        return usable
    examiner = Examiner(target, oracles, seeds.scores.shape[1])
    results = (examiner.examine(part)[1] for part in seed_samples(seeds, target.batch_size))
    failed = np.concatenate([part.failed | part.abstained for part in results], 1) & usable
    left, worst = usable & ~failed.any(0), oracles[failed.sum(1).argmax()]
    cure = "Loosen its options, or mend the model first."
    if worst.component.compares:
        cure = "Nothing is inherited by --against: check its weights=, mean=, std= and size=."
    if not left.any():
        raise InputError(f"the oracle '{worst.name}' already fails the seeds, all of them.", cure)
    if left.sum() < usable.sum() / 2:
        log.warning(
            f"the oracle '{worst.name}' already fails most of the seeds, "
            f"so only {left.sum():,} are fuzzed.\n{cure}"
        )
    return left
