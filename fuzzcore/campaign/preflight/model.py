"""Running the seeds before a campaign begins, within its budget, and what that may show."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.engine.coverage import seed_samples
from fuzzcore.engine.evaluator import Evaluator
from fuzzcore.engine.guards import GuardedOracle
from fuzzcore.errors import InputError, RunError, log
from fuzzcore.inputs.seeds import Seeds, expand
from fuzzcore.inputs.space import Space
from fuzzcore.target.executor import Executor, OutOfQueries
from fuzzcore.target.outputs import one_hot
from fuzzcore.util.progress import Progress

_PROBE_ROWS = 2
_ROWS_TO_REPEAT = 4
#: What rounding may do to a score, against the largest.
_NOISE = 1e-4
_MORE_QUERIES = "Raise --queries, or start with fewer seeds (--max-seeds)."


def reserve_queries(target: Executor, queries: float | None, seeds: int) -> None:
    """Let the start-up spend all of `queries` but one, if that can be enough."""
    target.queries_left = (queries or math.inf) - 1
    if target.queries_left < seeds + _PROBE_ROWS:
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


def choose_layout(target: Executor, compact: Tensor) -> None:
    """Channels-last where the model takes it. Many that call `view` do not."""
    target.channels_last = True
    if target.channels_last:
        with suppress(RunError):
            target(expand(compact[:_PROBE_ROWS]))
            return
    target.channels_last = False


def score_seeds(
    target: Executor, compact: Tensor, space: Space, progress: Progress | None = None
) -> Tensor:
    """Bare labels widen `target.classes` to the highest of them."""
    answers = torch.empty(0)
    for start in range(0, len(compact), target.batch_size):
        if progress:
            progress("Running the seeds", start, len(compact))
        with _as_bad_input(space):
            answer = target.run(expand(compact[start : start + target.batch_size]))
        part = answer.scores if answer.labels is None else answer.labels
        # One tensor for all: small ones that stay would pin the heap between the large that go.
        answers = answers if start else part.new_empty((len(compact), *part.shape[1:]))
        if (part.shape[1:], part.dtype) != (answers.shape[1:], answers.dtype):
            raise InputError(
                f"{target.role} has another number of outputs for some seeds than for others.",
                "Make it return the same number, whatever the input and the batch size.",
            )
        answers[start : start + len(part)] = part
    if not target.gives_labels:
        return answers
    target.classes = max(target.classes, int(answers.max()) + 1)
    return one_hot(answers, target.classes)


@contextmanager
def _as_bad_input(space: Space | None = None) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        hint = "It took the seeds in a batch of another size. Make it take any."
        if space:
            hint = (
                f"Each seed reaches it as {space}. Pass seeds of the shape that it takes: "
                "see --size for images, and --label for a table."
            )
        raise InputError(error.cause, error.hint or hint) from error


def check_determinism(target: Executor, seeds: Seeds) -> None:
    """Run a few seeds again, twice, among other batch-mates."""
    ids = seeds.some(min(_ROWS_TO_REPEAT * (1 + 3 * target.gives_labels), max(1, len(seeds) // 2)))
    if target.repeatable or target.queries_left < 4 * len(ids):
        return
    with _as_bad_input():
        first, second = (target(seeds.inputs(ids)) for _ in range(2))
    scale = float(seeds.scores[ids].nan_to_num(0, 0, 0).abs().max())
    noise = max(_NOISE, 8 * torch.finfo(target.feed.dtype).eps) * scale

    def gap(one: Tensor, other: Tensor) -> float:
        if one.shape != other.shape:
            return math.inf
        return float((one - other).nan_to_num_(0, 0, 0).abs().max())

    if (size := gap(first, second)) > noise:
        problem = "from one call to the next"
        hint = "Turn off what is random in it, such as dropout, sampling or augmentation."
    elif (size := gap(first, seeds.scores[ids])) > noise:
        problem = "with the other rows of its batch"
        hint = "Fix what mixes them, such as batch statistics, or pass --batch-size 1."
    else:
        return
    target.is_unsteady = True
    by = "" if target.gives_labels else f", by up to {size:.2g}"
    log.warning(
        f"the model's answers for the same seeds change {problem}{by}.\n{hint} Until then, a "
        "failure is stored only if it repeats several times alone, and may still not reproduce."
    )


def without_failing(
    usable: NDArray[np.bool_], target: Executor, oracles: Sequence[GuardedOracle], seeds: Seeds
) -> NDArray[np.bool_]:
    """`usable`, less the seeds that an oracle already fails: their mutants would say nothing."""
    if not (oracles := [oracle for oracle in oracles if oracle.component.checks_seeds]):
        return usable
    evaluator = Evaluator(target, oracles, seeds.scores.shape[1])
    results = (evaluator.examine(part)[1] for part in seed_samples(seeds, target.batch_size))
    failed = np.concatenate([part.failed | part.abstained for part in results], 1) & usable
    left, worst = usable & ~failed.any(0), oracles[failed.sum(1).argmax()]
    hint = "Loosen its options, or fix the model first."
    if worst.component.compares:
        hint = "Nothing is inherited by --against: check its weights=, mean=, std= and size=."
    if not left.any():
        raise InputError(f"the oracle '{worst.name}' already fails the seeds, all of them.", hint)
    if left.sum() < usable.sum() / 2:
        log.warning(
            f"the oracle '{worst.name}' already fails most of the seeds, "
            f"so only {left.sum():,} are fuzzed.\n{hint}"
        )
    return left
