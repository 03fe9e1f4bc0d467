"""COCO's mean average precision, in two steps: matching within each image, and then over all.

pycocotools does both at once, for a whole data set. `conditions` needs the score of many subsets.
"""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore_plugins.tasks.detection import boxes, candidates, layout
from fuzzcore_plugins.tasks.detection.layout import Role

_IOUS, _RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
#: What a detection is at one IoU. Its results at all ten are the digits of one number in base 3.
_FALSE, _TRUE, _IGNORED = range(3)
_DIGITS = 3 ** np.arange(len(_IOUS))


def image_statistics(found: Tensor, slots: Tensor, canvas: Tensor) -> Tensor:
    """Match one image's detections with its labels.

    Args:
        found: `[count, 6]` detections.
        slots: `[slots, COLUMNS]` labels, with at most `count` objects.
        canvas: The box of the whole image.

    Returns:
        `[count, 4]`: a detection's class, its logit and its results, and beside them the class of
        a labelled object. An unused place has the class -1.
    """
    slots = layout.in_use(slots[None])
    truths, slots = layout.visible_boxes(slots, canvas)[0], slots[0]
    statistics = found.new_full((len(found), 4), -1)
    found = found[found[:, candidates.CLASS] >= 0]
    is_alike = found[:, None, candidates.CLASS] == slots[:, layout.CLASS]
    is_counted = layout.has_role(slots, *layout.IN_VIEW)
    is_region = layout.has_role(slots, Role.CROWD, Role.COVER, Role.EXCUSED)
    # Labels do not say what shape a rotated object has, so the box of each plain shape is right.
    shapes = boxes.clipped(layout.shape_hulls(slots), truths[:, None])
    overlaps = boxes.ious(found[:, None, None], shapes).amax(2)
    overlaps = boxes.shares_inside(found[:, None], truths).where(is_region, overlaps)
    overlaps *= is_alike | layout.has_role(slots, Role.COVER)
    overlaps *= ~layout.has_role(slots, Role.EMPTY, Role.FRAME)
    results = _results(*(each.cpu().numpy() for each in (overlaps, is_counted, is_region)))
    centres = ((found[:, :2] + found[:, 2:4]) / 2).repeat(1, 2)[:, None]
    is_outside = (layout.has_role(slots, Role.FRAME) & ~layout.contains(slots, centres)).any(1)
    results[is_outside.cpu().numpy()[:, None] & (results == _FALSE)] = _IGNORED
    statistics[: len(found), :2] = found[:, [candidates.CLASS, candidates.LOGIT]]
    statistics[: len(found), 2] = found.new_tensor(results @ _DIGITS)
    statistics[: int(is_counted.sum()), 3] = slots[is_counted, layout.CLASS]
    return statistics


def _results(
    overlaps: NDArray[np.float32], is_counted: NDArray[np.bool_], is_region: NDArray[np.bool_]
) -> NDArray[np.int64]:
    """Return `[detections, IoUs]` results. Each detection in turn takes the best free object."""
    results = np.full((len(overlaps), len(_IOUS)), _FALSE)
    is_free = np.ones((len(_IOUS), overlaps.shape[1]), bool)
    for detection in np.flatnonzero((overlaps >= _IOUS[0]).any(1)):
        fits = is_free & (overlaps[detection] >= _IOUS[:, None])
        best = np.where(fits, overlaps[detection] + is_counted, 0).argmax(1)
        (levels,) = fits.any(1).nonzero()
        results[detection, levels] = np.where(is_counted[best[levels]], _TRUE, _IGNORED)
        is_free[levels, best[levels]] = is_region[best[levels]]  # A region takes any number.
    return results


def mean_average_precision(statistics: Tensor) -> float | None:
    """Return the mAP of `[images, count, 4]` statistics, or None if no image has an object."""
    rows = statistics.flatten(0, 1).cpu().numpy()
    classes, counts = np.unique(rows[rows[:, 3] >= 0, 3], return_counts=True)
    rows = rows[rows[:, 0] >= 0]
    rows = rows[np.argsort(-rows[:, 1], kind="stable")]
    precisions = []
    for number, count in zip(classes, counts, strict=True):
        results = rows[rows[:, 0] == number, 2].astype(np.int64) // _DIGITS[:, None] % 3
        true, judged = (results == _TRUE).cumsum(1), (results != _IGNORED).cumsum(1)
        # A recall that is never reached has the precision 0.
        curves = np.pad(true / judged.clip(1), [(0, 0), (0, 1)])
        curves = np.maximum.accumulate(curves[:, ::-1], 1)[:, ::-1]
        places = (true[:, :, None] / count < _RECALLS).sum(1)
        precisions.append(np.take_along_axis(curves, places, 1).mean())
    return float(np.mean(precisions)) if precisions else None
