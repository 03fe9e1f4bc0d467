"""Measuring the scale of a model's scores, and turning scores into probabilities.

Dividing by the scale keeps verdicts independent of the units in which a model answers.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

#: The least positive float32. It stands for a probability of 0 in a logarithm.
LEAST_FLOAT = 2.0**-149
#: A trained classifier's best logit usually leads by about this much.
_USUAL_LEAD = 8
#: With fewer rows than this, equal sums may be an accident, so the rows must sum to 1.
_FEWEST_ROWS = 4
#: The scores of this many seeds tell whether a model returns probabilities.
_SEEDS_CHECKED = 64
#: How many rows are inspected to tell whether scores have only two values. Every commit does this.
_ROWS_TO_INSPECT = 100
#: Rows are alike by more than chance, or a repeated seed, from this number and this share of them.
_FEWEST_ALIKE, _SHARE_ALIKE = 5, 0.02


def are_shares(scores: NDArray[Any]) -> bool:
    """Return whether `[rows, outputs]` scores are probabilities in any unit, such as percent.

    The finite rows must have no negative score, and the same sum to within 1%.
    """
    rows = scores[np.isfinite(scores).all(1)]
    if not rows.size or rows.shape[1] < 2 or rows.min() < 0:
        return False
    totals = rows.sum(1, dtype=np.float64)
    total = np.median(totals) if len(rows) >= _FEWEST_ROWS else 1
    return bool(np.abs(totals - total).max() < 1e-2 * total)


def tell_only_classes(scores: NDArray[Any], has_classes: bool = True) -> NDArray[np.bool_]:
    """Return a mask of the rows whose scores say no more than a class.

    Those are one-hot, as bare labels are stored, or have the same best two scores as several other
    rows, as clipped probabilities and ranks do.

    Without classes, that is all rows if the scores have only two values, and otherwise none.
    """
    some = scores[:_ROWS_TO_INSPECT]
    # Smoothing, clipping or a logarithm only changes which two values stand for 0 and 1.
    is_low, is_high = (np.isclose(some, end, atol=0) for end in (some.min(), some.max()))
    has_two_values = len(some) > 2 and (is_low | is_high).all()
    is_one_hot = np.isin(scores.max(1), (0, 1, 100)) & ((scores != 0).sum(1) <= 1)
    is_flat = is_one_hot & (scores.min(1) >= 0)
    if has_classes and scores.shape[1] > 1:
        rows = np.flatnonzero(_are_common(scores.max(1, keepdims=True)))
        is_flat[rows] |= _are_common(_best_two(scores[rows]).T)
    return np.asarray((is_flat & has_classes) | has_two_values)


def _are_common(rows: NDArray[Any]) -> NDArray[np.bool_]:
    _, places, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    return np.asarray(counts[places.ravel()] >= max(_FEWEST_ALIKE, _SHARE_ALIKE * len(rows)))


def score_unit(scores: NDArray[Any]) -> float:
    """Return the scale of `[rows, outputs]` scores. It is about 1 for ordinary logits.

    It is the median lead of the best score over the second, divided by `_USUAL_LEAD`. If no row has
    a lead, it is the median magnitude of the nonzero scores, or else 1.
    """
    candidates = [np.abs(scores)]
    if scores.shape[1] > 1:
        second, best = _best_two(scores)
        with np.errstate(invalid="ignore"):
            candidates.insert(0, (best - second) / _USUAL_LEAD)
    for sizes in candidates:
        if (sizes := sizes[np.isfinite(sizes) & (sizes > 0)]).size:
            return float(np.median(sizes))
    return 1.0


def logit_unit(scores: NDArray[Any]) -> float:
    """Return the scale of the logits behind `[rows, outputs]` scores.

    For probabilities, it is the `score_unit` of their logarithms, and at most 1.
    """
    if not are_shares(scores):
        return score_unit(scores)
    return min(1.0, score_unit(np.log(_best_two(scores).T.clip(LEAST_FLOAT))))


def _best_two(scores: NDArray[Any]) -> NDArray[np.float64]:
    return np.partition(scores, -2, axis=1)[:, -2:].astype(np.float64).T


def are_probabilities(scores: Any) -> bool:
    """Return whether every finite row of some scores is at least 0, and adds up to 1.

    Args:
        scores: `[rows, outputs]`, as a tensor or an array.
    """
    rows = scores[(abs(scores) < np.inf).all(1)]
    return bool(len(rows) and rows.min() >= 0 and abs(rows.sum(1) - 1).max() < 1e-2)


def class_probabilities(scores: NDArray[Any], seed_scores: Any) -> NDArray[np.float64]:
    """Return a classifier's `[rows, classes]` scores as probabilities. Rows may be NaN.

    Softmax is applied unless `seed_scores`, the model's scores for the seeds, are probabilities.
    """
    shares = scores.astype(np.float64)
    with np.errstate(invalid="ignore"):
        if not are_probabilities(seed_scores[:_SEEDS_CHECKED]):
            shares = np.exp(shares - shares.max(1, keepdims=True))
        return np.asarray(shares / shares.sum(1, keepdims=True))


def confidences(probabilities: NDArray[np.float64]) -> list[float | None]:
    """Return each row's highest probability, or None where the row is NaN."""
    return [top if 0 <= top <= 1 else None for top in probabilities.max(1).round(4).tolist()]
