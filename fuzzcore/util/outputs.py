"""Comparing a generator's outputs, also for readers of a corpus, which do without torch."""

import numpy as np
from numpy.typing import ArrayLike

#: What another machine or batch size may do to an output, as a share of the inputs' range.
_ROUNDING = 5e-3


def same_outputs(ours: ArrayLike, theirs: ArrayLike) -> bool:
    """Return whether two arrays of outputs, scaled to 0..1, differ only by rounding."""
    return np.shape(ours) == np.shape(theirs) and np.allclose(
        ours, theirs, _ROUNDING, _ROUNDING, equal_nan=True
    )
