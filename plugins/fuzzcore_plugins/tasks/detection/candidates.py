"""Bringing a detector's output into one form, whether it comes before or after NMS.

A *candidate* is a box with one class and the logit of that class's score. Each input gets the same
number of them, in falling order, as `[rows, count, 6]`. An unused place has the class -1.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

import fuzzcore
from fuzzcore_plugins.tasks.clear_change import MOST_LOGIT, as_logits
from fuzzcore_plugins.tasks.detection import boxes

LOGIT, CLASS = 4, 5
#: The summary has this many of the best distinct boxes, and the best score in this many classes.
RANKS = _CLASS_GROUPS = 32
#: The summary takes its distinct boxes from this many candidates.
_SUMMARISED = 128
#: Beyond this logit, a probability in float32 is too coarse to be compared between runs.
SATURATED = 8
_FARTHEST = 1e6
_ROUNDING = 1e-4
_FORMS = (
    'Before NMS, return {"boxes": [rows, K, 4], "scores": [rows, K, classes]}. After it, return a '
    'dict of "boxes", "labels" and "scores" for each row. For a raw YOLO output, pass --head.'
)


class Candidates(NamedTuple):
    """The candidates of a batch, and what their form has shown about the model."""

    values: Tensor
    #: The number of classes, or None if the model has applied NMS and gives only each box's class.
    classes: int | None


def read_candidates(output: fuzzcore.Output, count: int) -> Candidates:
    """Return the `count` best candidates of each input."""
    value = output.value if output.key is None else output.main
    if isinstance(value, Mapping) and {"boxes", "scores"} <= value.keys():
        if "labels" not in value:
            corners, scores = (_tensor(value[key], output) for key in ("boxes", "scores"))
            return _before_nms(corners, scores, output, count)
        columns = [value[key] for key in ("boxes", "scores", "labels")]
        value = [
            dict(zip(("boxes", "scores", "labels"), row, strict=True))
            for row in zip(*columns, strict=False)
        ]
    is_list = isinstance(value, Sequence) and len(value) == output.rows
    if not (is_list and all(_is_record(each) for each in value)):
        raise output.error("does not return boxes in a form that is known.", _FORMS)
    return Candidates(torch.stack([_after_nms(each, output, count) for each in value]), None)


def _is_record(value: object) -> bool:
    return isinstance(value, Mapping) and {"boxes", "scores", "labels"} <= value.keys()


def _tensor(value: Any, output: fuzzcore.Output) -> Tensor:
    if isinstance(value, Tensor):
        return value.float()
    try:
        return torch.from_numpy(np.array(value, np.float32))
    except (TypeError, ValueError):
        raise output.error(
            "returns boxes, scores or labels that are no arrays of numbers.",
            f"Return class numbers, and give their names with --classes. {_FORMS}",
        ) from None


def _before_nms(corners: Tensor, scores: Tensor, output: fuzzcore.Output, count: int) -> Candidates:
    scores = scores[..., None] if scores.ndim == 2 else scores
    is_shaped = scores.ndim == 3 and len(scores) == output.rows and scores.shape[2] > 0
    if not is_shaped or corners.shape != (*scores.shape[:2], 4):
        shapes = f"boxes of shape {tuple(corners.shape)} and scores of shape {tuple(scores.shape)}"
        raise output.error(f"returns {shapes} for {output.rows} inputs.", _FORMS)
    rows, places, classes = scores.shape
    # The best pairs of a box and a class are among the best boxes, which are far fewer to sort.
    best = scores.detach().amax(2).topk(min(count, places), sorted=False).indices.sort().values
    scores = scores[torch.arange(rows, device=best.device)[:, None], best]
    _require_probabilities(scores, output)
    chosen, pairs = scores.flatten(1).topk(min(count, scores[0].numel()))
    corners = corners.gather(1, best.gather(1, pairs // classes)[..., None].expand(-1, -1, 4))
    return Candidates(_joined(corners, chosen, pairs % classes, count), classes)


def _after_nms(record: Mapping[str, Any], output: fuzzcore.Output, count: int) -> Tensor:
    corners, scores, classes = (_tensor(record[k], output) for k in ("boxes", "scores", "labels"))
    scores, classes = scores.flatten(), classes.flatten()
    has_four = corners.shape[-1:] == (4,) or not corners.numel()
    if not (has_four and corners.numel() == 4 * len(scores) == 4 * len(classes)):
        raise output.error("does not give each box four numbers, a score and a label.", _FORMS)
    _require_probabilities(scores, output)
    is_used = scores != 0  # Exported models fill their unused places with zeros, and any class.
    is_class = (classes >= 0) & (classes < fuzzcore.ClassNames.MOST) & (classes % 1 == 0)
    if (is_used & ~is_class & ~scores.isnan()).any():
        raise output.error("returns labels that are no class numbers.", "Count the classes from 0.")
    order = scores.argsort(descending=True, stable=True)[:count]
    classes = classes.where(is_used & is_class, -1)
    return _joined(corners.reshape(-1, 4)[order], scores[order], classes[order], count)


def _joined(corners: Tensor, scores: Tensor, classes: Tensor, count: int) -> Tensor:
    """Return candidates, with unused places up to `count`. An infinite score becomes NaN."""
    logits = as_logits(scores).where(scores.isfinite(), torch.nan)
    spare = count - scores.shape[-1]
    logits, classes = pad(logits, (0, spare), value=-MOST_LOGIT), pad(classes, (0, spare), value=-1)
    corners = pad(corners.clamp(-_FARTHEST, _FARTHEST), (0, 0, 0, spare))
    return torch.cat([corners, logits[..., None], classes[..., None]], -1)


def _require_probabilities(scores: Tensor, output: fuzzcore.Output) -> None:
    low, high = (scores.detach().amin(), scores.detach().amax()) if scores.numel() else (0, 0)
    if -torch.inf < low < -_ROUNDING or 1 + _ROUNDING < high < torch.inf:
        raise output.error(
            f"returns scores from {low:.3g} to {high:.3g}, which are no probabilities.",
            "Apply its sigmoid or softmax, or divide percentages by 100.",
        )


def detections(candidates: Tensor, least_logit: float, most_iou: float, count: int) -> Tensor:
    """Return the `count` best candidates that reach a logit and survive NMS, in the same form."""
    is_high = (candidates[..., LOGIT] >= least_logit) & (candidates[..., CLASS] >= 0)
    high = candidates.detach()[:, : max(1, int(is_high.any(0).nonzero().flatten()[-1:].sum()) + 1)]
    is_kept = is_high[:, : high.shape[1]] & boxes.survivors(high, high[..., CLASS], most_iou)
    order = (~is_kept).byte().argsort(dim=1, stable=True)[:, :count]
    unused = high.new_tensor([0, 0, 0, 0, -MOST_LOGIT, -1])
    kept = high.where(is_kept[..., None], unused).gather(1, order[..., None].expand(-1, -1, 6))
    return torch.cat([kept, unused.expand(len(kept), count - kept.shape[1], -1)], 1)


def summary(candidates: Tensor, most_iou: float, size: int) -> Tensor:
    """Return the task's `[rows, outputs]` scores, which differ wherever two detectors do.

    The first `RANKS` are the logits of the best boxes that no better box overlaps. Then come the
    best logit in each group of classes, and the boxes' weighted mean as shares of `size`.
    """
    logits = candidates[..., LOGIT].clamp(-SATURATED, SATURATED)
    best = candidates.detach()[:, :_SUMMARISED]
    is_repeat = boxes.overlaps_earlier(best, most_iou).any(1)
    ranked = logits[:, :_SUMMARISED].masked_fill(is_repeat, -SATURATED).topk(RANKS).values
    # A class without candidates gets the last one's logit, so that nothing jumps when it gets one.
    groups = candidates[..., CLASS].long() % _CLASS_GROUPS
    by_class = logits[:, -1:].expand(-1, _CLASS_GROUPS).scatter_reduce(1, groups, logits, "amax")
    weights = (candidates[..., LOGIT].sigmoid() - candidates[:, -1:, LOGIT].sigmoid()).square()
    places = (weights[..., None] * candidates[..., :4].clamp(0, size)).sum(1) / size
    return torch.cat([ranked, by_class, places / (1 + weights.sum(1, keepdim=True))], 1)
