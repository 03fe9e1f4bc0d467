"""Running the seeds before a campaign begins, and refusing a model that does not fit them."""

import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.campaign.seeds import LoadedSeeds, require_exact
from fuzzcore.contracts.model_probe import ModelProbe
from fuzzcore.contracts.setup import Setup
from fuzzcore.contracts.task import Task
from fuzzcore.engine.coverage import seed_batches
from fuzzcore.engine.evaluator import Evaluator
from fuzzcore.engine.guards import GuardedOracle
from fuzzcore.engine.label_motion import references_of
from fuzzcore.errors import InputError, OutOfMemory, RunError, log
from fuzzcore.inputs.features import join_first
from fuzzcore.inputs.limits import check_one_hot
from fuzzcore.inputs.seeds import Seeds, expand
from fuzzcore.inputs.space import Space
from fuzzcore.settings.declarations import Settings
from fuzzcore.target.executor import Executor
from fuzzcore.target.outputs import Answer
from fuzzcore.target.queries import OutOfQueries
from fuzzcore.target.wrapping import ONE_INPUT_HINT
from fuzzcore.util.result import Progress, no_progress

_PROBE_ROWS = 2
#: The seeds that are run again to check determinism. Bare labels show less, so they need more.
_ROWS_TO_REPEAT, _LABELS_TO_REPEAT = 4, 16
#: What rounding may do to a score, as a share of the largest.
_NOISE = 1e-4
_MORE_QUERIES = "Raise --queries, or start with fewer seeds (--max-seeds)."
#: A black box gets batches of this size until its speed is known.
_CAUTIOUS_ROWS = 32
_WARM_UP_ROWS = 8
#: The step sizes for a black box. They are far apart, so that a machine's load seldom changes the
#: choice, and with it the findings.
_STEP_ROWS = (2048, 128, 8, 1)
_LONGEST_STEP_SECONDS = 2
#: How Python and TorchScript report a missing argument, and torch and NumPy an index of floats.
_NEEDS_ARGUMENT = re.compile(r"missing (\d+ required [\w-]+|a required|value for) argument")
_NEEDS_INTEGERS = re.compile(
    r"scalar types?:? Long|index tensor|used as indices|dtype int32/int64|Index is supposed to be"
)
_NAMES_SHOWN = 30


def reserve_queries(target: Executor, queries: float | None, seeds: int) -> None:
    """Set the target's budget for the start-up to all `queries` but one. None means no limit.

    Raise `InputError` if that is too few to run this many `seeds`.
    """
    target.budget.left = (queries or math.inf) - 1
    if target.budget.left < seeds + _PROBE_ROWS:
        raise InputError(
            f"{queries:,.0f} queries leave nothing to fuzz with: "
            f"checking the {seeds:,} seeds takes up to {seeds + _PROBE_ROWS:,}.",
            _MORE_QUERIES,
        )


@contextmanager
def starting_within(queries: float | None) -> Iterator[None]:
    """Turn running out of queries during the start-up into an error for the user."""
    try:
        yield
    except OutOfQueries:
        raise InputError(
            f"{queries:,.0f} queries leave nothing to fuzz with: besides the first check, "
            "coverage and some oracles run every seed once, and every input of a profile.",
            _MORE_QUERIES,
        ) from None


@contextmanager
def failing_as_bad_input(space: Space | None = None) -> Iterator[None]:
    """Turn a `RunError` of the model into an `InputError`, since nothing has been written yet.

    An error without a hint gets one: on the seeds' shape if `space` is given, else on batch size.
    """
    try:
        yield
    except OutOfMemory as error:
        hint = "It ran out of memory on a single seed. Use smaller seeds, or more memory."
        raise InputError(error.cause, hint) from error
    except RunError as error:
        raise InputError(error.cause, error.hint or _hint_for(error.cause, space)) from error


def _hint_for(cause: str, space: Space | None) -> str:
    """Return what to do about a model that raised on seeds from `space`, going by the `cause`."""
    if space is None:
        return "It took the seeds in a batch of another size. Make it take any."
    if _NEEDS_ARGUMENT.search(cause):
        return ONE_INPUT_HINT
    if "on the same device" in cause:
        return (
            "Make it create its tensors on its input's device, and register its constants as "
            "buffers. A traced TorchScript file works only on the --device that it was traced on."
        )
    if _NEEDS_INTEGERS.search(cause):
        return (
            f"Each seed reaches it as float32: {space}. Where it needs integers, make it call "
            ".long() on them, or .astype(int) in NumPy."
        )
    if space.features:
        names = join_first([feature.name for feature in space.features], _NAMES_SHOWN)
        return (
            f"Each seed reaches it as {space}, from the columns {names}. List the model's columns "
            "with --features, or name the labels' with --label."
        )
    return (
        f"Each seed reaches it as {space}. Pass seeds of the shape that it takes: "
        "see --size for images, and --label for a table."
    )


def choose_layout(target: Executor, compact: Tensor) -> None:
    """Switch to channels-last, unless the model then fails on two seeds, as `view` often does."""
    if target.use_channels_last(True):
        try:
            target.run(expand(compact[:_PROBE_ROWS]))
        except RunError:
            target.use_channels_last(False)


def run_seeds(
    target: Executor, compact: Tensor, space: Space, progress: Progress = no_progress
) -> Answer:
    """Return the model's scores, predictions and bare labels for seeds in their stored form."""
    columns: dict[str, Any] = {}
    for start in range(0, len(compact), target.batch_size):
        progress("Running the seeds", start, len(compact))
        with failing_as_bad_input(space):
            answer = target.run(expand(compact[start : start + target.batch_size]))
        if answer.labels is not None:
            check_one_hot(len(compact), answer.scores.shape[1])
        for name in ("scores", "predicted", "labels"):
            part = getattr(answer, name)
            # One tensor holds all rows: many small ones would pin the heap between large batches.
            if not start:
                columns[name] = (
                    None if part is None else part.new_empty(len(compact), *part.shape[1:])
                )
            if _row_shape(part) != _row_shape(columns[name]):
                raise InputError(
                    f"{target.traits.role} has another number of outputs for some seeds than for "
                    "others.",
                    "Make it return the same number, whatever the input and the batch size.",
                )
            if part is not None:
                columns[name][start : start + len(part)] = part
    return Answer(**columns, logits=columns["scores"], readings={})


def first_run(
    target: Executor, loaded: LoadedSeeds, space: Space, settings: Settings, device: torch.device
) -> tuple[Seeds, Answer]:
    """Run seeds for the first time. Return them with their scores and labels, and the answers.

    This also sets the query budget and the memory layout, and calibrates the task on the answers.
    If the task then renumbers the labels, `loaded.labels` change too.
    """
    task = loaded.task
    for other in target.against_models:
        is_shifted = bool(other.preprocess.normalisation[0])
        require_exact(loaded.inputs, other.module, is_shifted, other.traits.role)
    compact = torch.from_numpy(loaded.inputs.compact).to(device)
    reserve_queries(target, settings.queries, len(compact))
    choose_layout(target, compact)
    if target.traits.opaque and not settings.black_box:
        log.info("a black box has no gradients and no layers, so what needs them is left out.")
    widths = [loaded.least_outputs]
    for surrogate in target.surrogates:
        choose_layout(surrogate, compact)
        widths.append(run_seeds(surrogate, compact[:_PROBE_ROWS], space).scores.shape[1])
    has_deadline = bool(settings.time or settings.plateau)
    answer = _run_and_time(target, compact, space, loaded.progress, has_deadline)
    labels, targets = (
        None if array is None else torch.tensor(array, device=device)
        for array in (loaded.labels, loaded.targets)
    )
    given = torch.empty(0) if labels is None else labels
    seeds = Seeds(compact, given, labelled=labels is not None, targets=targets)
    if decoded := task.calibrate(ModelProbe(target, space, max(widths)), seeds, answer):
        target.learn(gives_labels=decoded.labels is not None)
        answer = Answer(decoded.scores, decoded.scores, {}, decoded.labels, task.predict(decoded))
    if labels is not None and loaded.labels is not None:
        labels = task.renumber(labels)
        np.copyto(loaded.labels, labels.cpu().numpy())  # The corpus stores these too.
    references = references_of(task, answer, labels, compact, space)
    seeds = replace(seeds, labels=references, scores=answer.scores)
    _require_answer_kind(task, answer, seeds.labels)
    return seeds, answer


def choose_usable_seeds(
    target: Executor, task: Task, seeds: Seeds, space: Space, only_measures: bool = False
) -> NDArray[np.bool_]:
    """Return a mask of the seeds that the task accepts. Raise `InputError` if there is none.

    With --force, a command that `only_measures` takes any seeds, such as exported findings.
    """
    model = ModelProbe(target, space)
    if seeds.scores.isnan().any(1).all():
        raise InputError("the model returns NaN for every seed.", model.advice)
    if not task.is_finite(seeds.scores).any():
        raise InputError("the model returns NaN or infinity for every seed.", model.advice)
    try:
        usable = task.check_seeds(model, seeds).cpu().numpy()
        if not usable.any():
            cause = f"the task '{task.name}' finds no seed that can be fuzzed."
            raise InputError(cause, model.advice)
    except InputError as error:
        is_constant = len(seeds) > 1 and bool((seeds.scores == seeds.scores[0]).all())
        if is_constant or not only_measures:
            raise
        if not task.options.force:
            advice = (
                "" if "--force" in error.hint else "\nTo measure them as they are, pass --force."
            )
            raise InputError(error.cause, error.hint + advice) from None
        log.warning(error.cause)
        return np.zeros(len(seeds), np.bool_)
    return usable


def require_varied_answers(
    target: Executor, task: Task, some: Seeds, stored: Seeds, whole: NDArray[np.bool_], space: Space
) -> None:
    """Refuse a replacement model whose answers are all NaN or infinite, or all the same.

    Findings could wrongly look fixed on such a model. `some` are the seeds that it has run. Only if
    they fail the check are the `stored` seeds run, where the mask `whole` says they have an input.
    """
    rows = torch.from_numpy(whole).to(stored.compact.device)

    def check(scores: Tensor, references: Tensor) -> None:
        if not task.is_finite(scores).any():
            raise InputError(
                "the model returns NaN or infinity for every seed.",
                "Check that its weights are loaded, and its --mean and --std.",
            )
        task.check_answers(scores, references, stored.labels[rows])

    with suppress(InputError):
        if (some.scores != some.scores[0]).any():
            return check(some.scores, some.labels)
    answer = run_seeds(target, stored.compact[rows], space)
    return check(answer.scores, task.reference(answer, None))


def check_determinism(target: Executor, seeds: Seeds) -> None:
    """Run a few seeds twice more, in another batch, to see if the model's answers change.

    If they do, warn and mark the target as nondeterministic. Do nothing if few queries are left.
    """
    traits = target.traits
    count = _LABELS_TO_REPEAT if traits.gives_labels else _ROWS_TO_REPEAT
    ids = seeds.some(min(count, max(1, len(seeds) // 2)))
    if traits.repeatable or target.budget.left < 4 * len(ids):
        return
    with failing_as_bad_input():
        first, second = (target.run(seeds.inputs(ids)).scores for _ in range(2))
    largest = float(seeds.scores[ids].nan_to_num(0, 0, 0).abs().max())
    noise = max(_NOISE, 8 * torch.finfo(target.preprocess.dtype).eps) * largest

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
    target.learn(nondeterministic=True)
    by = "" if traits.gives_labels else f", by up to {size:.2g}"
    log.warning(
        f"the model's answers for the same seeds change {problem}{by}.\n{hint} Until then, a "
        "failure is stored only if it repeats several times alone, and may still not reproduce."
    )


def without_failing_seeds(
    usable: NDArray[np.bool_],
    setup: Setup,
    target: Executor,
    oracles: Sequence[GuardedOracle],
    start: int = 0,
) -> NDArray[np.bool_]:
    """Return `usable` without the seeds that an oracle fails, or abstains on, before any change.

    Only oracles with `checks_seeds` are asked, about the seeds from `start` on. Raise `InputError`
    if no seed is left.
    """
    oracles = [oracle for oracle in oracles if oracle.component.checks_seeds]
    if not oracles:
        return usable
    evaluator = Evaluator(setup, target, oracles)
    parts = seed_batches(setup.seeds, target.batch_size, slice(start, None))
    batches = (evaluator.judge(part).results for part in parts)
    failed = np.concatenate([results.failed | results.abstained for results in batches], 1)
    failed = np.pad(failed, [(0, 0), (start, 0)]) & usable
    left, worst = usable & ~failed.any(0), oracles[failed.sum(1).argmax()]
    hint = "Fix the model first, or loosen the oracle's options if it has any."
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


def _require_answer_kind(task: Task, answer: Answer, labels: Tensor) -> None:
    """Raise `RunError` unless the task's answers have the form that its `answer_kind` promises."""
    if task.answer_kind == "other":
        return
    promised = answer.scores.argmax(1) if task.has_classes else answer.scores
    has_form = (labels.ndim, labels.dtype) == (promised.ndim, promised.dtype)
    if not (has_form and answer.predicted.nan_to_num().equal(promised.nan_to_num())):
        raise RunError(
            f"the task '{task.name}' has labels or predictions that are not of its answer_kind, "
            f"'{task.answer_kind}'.",
            "Fix the task, or set answer_kind = 'other'.",
        )


def _row_shape(tensor: Tensor | None) -> torch.Size | None:
    return None if tensor is None else tensor.shape[1:]


def _run_and_time(
    target: Executor, compact: Tensor, space: Space, progress: Progress, has_deadline: bool
) -> Answer:
    """Run the seeds. If a black box proves slow, limit its batches, so that it can be stopped."""
    if not target.traits.opaque:
        return run_seeds(target, compact, space, progress)
    usual_rows, is_throttled = target.batch_size, bool(target.budget.rows_per_call)
    target.batch_size = min(usual_rows, _CAUTIOUS_ROWS)
    # With a deadline, a long first call would look like a hang. A short one shows the speed.
    is_long = min(len(compact), target.batch_size) > _WARM_UP_ROWS
    if has_deadline and is_long and not is_throttled and target.budget.left > 2 * len(compact):
        run_seeds(target, compact[:_WARM_UP_ROWS], space)
    started = time.monotonic()
    answer = run_seeds(target, compact, space, progress)
    affordable = _LONGEST_STEP_SECONDS * len(compact) / (time.monotonic() - started + 1e-9)
    target.batch_size = usual_rows
    # With few seeds the time is mostly the fixed cost of a call, so the estimate is scaled up.
    if not is_throttled and affordable * max(1, _CAUTIOUS_ROWS / len(compact)) < _STEP_ROWS[0]:
        target.limit_rows(next((rows for rows in _STEP_ROWS if rows <= affordable), 1))
    return answer
