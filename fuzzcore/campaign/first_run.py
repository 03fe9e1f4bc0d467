"""Running the seeds for the first time, and learning from that how to read the model."""

import time

import torch
from torch import Tensor

from fuzzcore.campaign.loading import require_exact
from fuzzcore.campaign.preflight.extra_models import outputs_of
from fuzzcore.campaign.preflight.model import choose_layout, reserve_queries, score_seeds
from fuzzcore.campaign.settings import Settings
from fuzzcore.campaign.single_output import cut_for
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.prepare import PreparedSeeds
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import Space
from fuzzcore.target.executor import Executor
from fuzzcore.target.outputs import one_hot
from fuzzcore.util.progress import Progress, no_progress

#: A black box's batches, until its speed is known.
_CAUTIOUS_ROWS = 32
_WARM_UP_ROWS = 8
#: Far apart, so that a machine's load seldom changes the choice, and with it the findings.
_STEP_ROWS = (2048, 128, 8, 1)
_LONGEST_STEP_SECONDS = 2
#: Outputs that vary by so much more than others are in units of their own.
_UNLIKE_SPREADS = 30
_FEWEST_SEEDS = 8


def first_run(
    target: Executor,
    prepared: PreparedSeeds,
    space: Space,
    settings: Settings,
    device: torch.device,
    progress: Progress = no_progress,
) -> Seeds:
    for rival in target.against_models:
        require_exact(prepared, rival.module, bool(rival.feed.normalisation[0]), rival.role)
    compact = torch.from_numpy(prepared.compact).to(device)
    reserve_queries(target, settings.queries, len(compact))
    choose_layout(target, compact)
    if target.opaque and not settings.black_box:
        log.info("a black box has no gradients and no layers, so what needs them is left out.")
    # A model that answers with names adds to them, unless the labels have numbered the classes.
    target.outputs.names = prepared.classes.names or ([] if prepared.labels is None else None)
    # One that returns bare labels does not say how many classes it has.
    widths = (outputs_of(surrogate, compact, space) for surrogate in target.surrogates)
    target.classes = max([2, prepared.least_classes, *widths])
    has_deadline = bool(settings.time or settings.plateau)
    scores = _timed_scores(target, compact, space, progress, has_deadline)
    labels = None if prepared.labels is None else torch.from_numpy(prepared.labels).to(device)

    if prepared.task == "classification":
        is_meant = prepared.labels is not None or bool(settings.task) or bool(settings.classes)
        if scores.shape[1] == 1:
            scores = _as_classes(target, scores, is_meant, labels, compact, space)
        elif prepared.is_task_assumed and not target.gives_labels:
            _require_class_scores(scores)
        _check_names(prepared, target, scores.shape[1])
    elif target.gives_labels:
        raise InputError(
            "the model returns whole numbers, which are taken for classes, in a regression.",
            "Make it return floating-point values.",
        )
    if settings.threshold is not None and not target.outputs.cut:
        raise InputError("--threshold is for a classifier with a single output.", "Leave it out.")
    if labels is None:
        labels = (
            scores.argmax(1) if prepared.task == "classification" else scores.nan_to_num(0, 0, 0)
        )
    targets = None if prepared.targets is None else torch.tensor(prepared.targets, device=device)
    return Seeds(compact, labels, scores, prepared.labels is not None, targets)


def _timed_scores(
    target: Executor, compact: Tensor, space: Space, progress: Progress, has_deadline: bool
) -> Tensor:
    """A slow black box gets short steps, so that its campaign shows progress and can stop."""
    if not target.opaque:
        return score_seeds(target, compact, space, progress)
    usual, target.batch_size = target.batch_size, min(target.batch_size, _CAUTIOUS_ROWS)
    # With a deadline, a long first call would look like a hang. A short one shows the speed.
    is_long = min(len(compact), target.batch_size) > _WARM_UP_ROWS
    if has_deadline and is_long and not target.throttle and target.queries_left > 2 * len(compact):
        score_seeds(target, compact[:_WARM_UP_ROWS], space)
    started = time.monotonic()
    scores = score_seeds(target, compact, space, progress)
    affordable = _LONGEST_STEP_SECONDS * len(compact) / (time.monotonic() - started + 1e-9)
    target.batch_size = usual
    # A few seeds tell the time of a call, and little about that of a row.
    if not target.throttle and affordable * max(1, _CAUTIOUS_ROWS / len(compact)) < _STEP_ROWS[0]:
        target.slow_to(next((rows for rows in _STEP_ROWS if rows <= affordable), 1))
    return scores


def _require_class_scores(scores: Tensor) -> None:
    """Without labels or --task, refuse outputs that are plainly no scores of classes."""
    scores, sign = scores[scores.isfinite().all(1)].double(), None
    if (scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-2).all():
        return
    if len(scores) >= _FEWEST_SEEDS:
        spreads, tops = scores.std(0), scores.argmax(1)
        spreads = spreads[spreads > 0]
        if ((scores.norm(dim=1) - 1).abs() < 1e-3).all():
            sign = "have the length 1, as embeddings do"
        elif len(spreads) and spreads.max() > _UNLIKE_SPREADS * spreads.min():
            sign = "vary on very different scales" if (tops == tops[0]).all() else None
    if sign:
        raise InputError(
            f"the model's {scores.shape[1]} outputs {sign}, "
            "and without labels it is not plain that they are the scores of classes.",
            "Pass --task regression if they are values, or --task classification.",
        )
    log.info(
        f"the model's {scores.shape[1]} outputs are taken for the scores of classes. "
        "If they are values or an embedding, pass --task regression."
    )


def _as_classes(
    target: Executor,
    scores: Tensor,
    is_meant: bool,
    labels: Tensor | None,
    compact: Tensor,
    space: Space,
) -> Tensor:
    """Scores for each class, from a single output."""
    if not is_meant and target.threshold is None:
        raise InputError(
            "the model has a single output, and without labels it is not plain what that means.",
            "Pass --task classification if it tells class 1 from class 0, or --task regression.",
        )
    if (
        target.threshold is None
        and scores.min() >= 0
        and 1 < scores.max() < target.classes
        and not (scores % 1).any()
    ):
        target.outputs.are_whole = target.gives_labels = True
        return one_hot(scores[:, 0].long(), target.classes)
    cut = target.outputs.cut = cut_for(target, scores, labels, compact, space)
    kind = "probability" if cut.is_probability else "logit"
    log.info(
        f"the model's single output is taken for a {kind}: "
        f"above {cut.threshold:g}, it means class 1. --threshold changes that."
    )
    return cut.scores(scores)


def _check_names(prepared: PreparedSeeds, target: Executor, outputs: int) -> None:
    classes = prepared.classes
    if not classes.names or len(classes.names) == outputs or target.gives_labels:
        if classes.are_guessed and classes.names and not target.outputs.has_seen_names:
            shown = ", ".join(classes.names[:12]) + (", ..." if len(classes.names) > 12 else "")
            log.info(f"the classes count in text order: {shown}. --classes gives another.")
        return
    if classes.are_guessed:
        raise InputError(
            f"the labels name {len(classes.names):,} of the model's {outputs:,} classes, such as "
            f"'{classes.names[0]}', and nothing says which numbers those have.",
            "List all of its classes in order with --classes, or label the seeds by number. "
            "If those names are no classes, pass --label none.",
        )
    if classes.are_given:
        raise InputError(
            f"--classes has {len(classes.names):,} names, and the model {outputs:,} classes.",
            "List every class, in the order of the model's outputs.",
        )
    target.outputs.names = None  # the model's own, which are for another of its outputs
