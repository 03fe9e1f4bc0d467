"""The scale of a model's scores. No verdict may depend on the units that a model answers in."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

#: A trained classifier's best logit usually leads by about this much.
_USUAL_LEAD = 8
#: Fewer rows may have equal sums by chance.
_FEWEST_ROWS = 4


def are_shares(scores: NDArray[Any]) -> bool:
    """Whether `[rows, outputs]` scores are probabilities, also in other units such as percent."""
    rows = scores[np.isfinite(scores).all(1)]
    if not rows.size or rows.shape[1] < 2 or rows.min() < 0:
        return False
    totals = rows.sum(1, dtype=np.float64)
    total = np.median(totals) if len(rows) >= _FEWEST_ROWS else 1
    return bool(np.abs(totals - total).max() < 1e-2 * total)


def score_unit(scores: NDArray[Any]) -> float:
    """About 1 for ordinary logits, and in proportion to the `[rows, outputs]` scores."""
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
    """The same for the logits behind the scores. Those of probabilities are their logarithms."""
    if not are_shares(scores):
        return score_unit(scores)
    return min(1.0, score_unit(np.log(_best_two(scores).T.clip(1e-45))))


def _best_two(scores: NDArray[Any]) -> NDArray[np.float64]:
    return np.partition(scores, -2, axis=1)[:, -2:].astype(np.float64).T


#: Enough rows of scores to tell which it is.
TELLING_ROWS = 64


def are_probabilities(scores: NDArray[Any]) -> bool:
    rows = scores[np.isfinite(scores).all(1)]
    return bool(len(rows) and rows.min() >= 0 and np.abs(rows.sum(1) - 1).max() < 1e-2)


def probabilities(scores: NDArray[Any], usual: NDArray[Any]) -> NDArray[np.float64]:
    """`usual` are the same model's scores for other inputs. Rows may be NaN."""
    shares = scores.astype(np.float64)
    with np.errstate(invalid="ignore"):
        if not are_probabilities(usual[:TELLING_ROWS]):
            shares = np.exp(shares - shares.max(1, keepdims=True))
        return np.asarray(shares / shares.sum(1, keepdims=True))


def confidences(scores: NDArray[Any], usual: NDArray[Any]) -> list[float | None]:
    """Each row's highest probability, where that has a meaning."""
    tops = probabilities(scores, usual).max(1).round(4).tolist()
    return [top if 0 <= top <= 1 else None for top in tops]
