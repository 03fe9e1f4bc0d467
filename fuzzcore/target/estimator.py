"""An object with `predict` and `predict_proba`, as scores whose top class is what it predicts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.errors import ModelError
from fuzzcore.inputs.classes import as_name
from fuzzcore.target.calls import abort

#: The most by which a corrected class leads. It is small, so that the search sees the margin go on
#: falling beyond the point where `predict_proba` alone would change class.
_LEAD = 0.008
_EITHER = "Name its `predict` or its `predict_proba` as the model, as in model.py:clf.predict."


class Estimator:
    """A threshold, a cost matrix or an SVM's own boundary can overrule the likeliest class."""

    def __init__(self, estimator: Any, classes: Sequence[str] | None) -> None:
        self._estimator, self._has_classes = estimator, bool(classes)
        self._columns = {name: column for column, name in enumerate(classes or ())}
        #: Whether some oracle judges the class, and whether some oracle judges the probabilities.
        self.class_is_judged, self.scores_are_judged = True, False

    def __call__(self, inputs: NDArray[np.float32]) -> Any:
        # Each method gets its own copy, since a pipeline may work in place.
        returned = self._estimator.predict_proba(inputs.copy())
        if not (self.class_is_judged and (shares := _as_table(returned, len(inputs))) is not None):
            return returned
        is_single = shares.shape[1] == 1
        shares = np.c_[1 - shares, shares] if is_single else shares
        answers, top = np.asarray(self._estimator.predict(inputs)), shares.argmax(1)
        if (columns := self._as_columns(answers, top, shares.shape[1])) is None:
            return returned
        if not len(rows := np.flatnonzero((columns != top) & np.isfinite(shares).all(1))):
            return returned
        if self.scores_are_judged:
            raise _refusal(
                "the model's `predict` is not the class with the highest `predict_proba`, "
                "so its class and its scores cannot be judged in one campaign."
            )
        shares[rows] = _led_by(shares[rows], columns[rows])
        return shares[:, 1:] if is_single else shares

    def _as_columns(
        self, answers: NDArray[Any], top: NDArray[np.int64], width: int
    ) -> NDArray[np.int64] | None:
        """The column of each answer, or None if `predict` returns scores and no classes."""
        if answers.size != len(top):
            return None
        distinct, places = np.unique(answers.ravel(), return_inverse=True)
        if not self._has_classes and distinct.dtype.kind in "buif":
            if (distinct % 1).any():
                return None
            if not self._columns and distinct.min() >= 0 and distinct.max() < width:
                return distinct.astype(np.int64)[places]
        names = [as_name(answer) for answer in distinct.tolist()]
        if not self._has_classes:  # a name's column is then known only while the two agree
            for place, name in enumerate(names):
                self._columns.setdefault(name, int(top[places == place][0]))
        if unknown := [name for name in names if self._columns.get(name, width) >= width]:
            raise _refusal(f"the model predicts '{unknown[0]}', which has no probability.")
        columns = np.array([self._columns[name] for name in names])[places]
        is_shared = len(set(self._columns.values())) < len(self._columns)
        if not self._has_classes and (is_shared or (columns != top).any()):
            raise _refusal(
                "the model's `predict` is not the class with the highest `predict_proba`, "
                "and it has no `classes_` to say which column each class has."
            )
        return np.asarray(columns)


def _as_table(returned: Any, rows: int) -> NDArray[np.float32] | None:
    """A copy as `[rows, classes]`, if it is one table of numbers."""
    try:
        shares = np.array(returned, np.float32)
    except (TypeError, ValueError):
        return None
    return shares.reshape(rows, -1) if shares.ndim in (1, 2) and len(shares) == rows else None


def _led_by(shares: NDArray[np.float32], columns: NDArray[np.int64]) -> NDArray[np.float32]:
    """Each row moved towards certainty of its column, until that column just leads."""
    rows = np.arange(len(shares))
    gaps = shares.max(1) - shares[rows, columns]
    weights = (gaps + _LEAD * (2 - gaps.clip(max=1)) / 2) / (1 + gaps)
    moved: NDArray[np.float32] = shares * (1 - weights[:, None])
    moved[rows, columns] += weights
    return moved


def _refusal(cause: str) -> BaseException:
    """An ordinary exception from within the model's call would become a finding."""
    return abort(ModelError(cause, _EITHER))
