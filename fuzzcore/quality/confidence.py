"""How sure a classifier is, whether it returns logits or probabilities."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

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
