"""The rule that a score must cross its threshold clearly before that counts as a failure."""

import math
from typing import Annotated

from pydantic import Field
from torch import Tensor

#: The option `margin`: how far beyond a threshold of 0.5 a probability must go.
MarginOption = Annotated[float, Field(gt=0, lt=0.5)]
DEFAULT_MARGIN = 0.1
#: The logit of the probabilities nearest to 0 and 1 that float32 can tell from those.
_LEAST_PROBABILITY = 2.0**-24
MOST_LOGIT = -math.log(_LEAST_PROBABILITY)


def logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def margin_in_logits(margin: float) -> float:
    """Return the option `margin` as a distance in logits, which suits every threshold."""
    return logit(0.5 + margin)


def as_logits(probabilities: Tensor) -> Tensor:
    """Return the logits of probabilities. 0 and 1 stay finite, and NaN stays NaN."""
    return probabilities.clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY).logit()
