"""The logits that the task keeps for each pixel, as a trial's `details`."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

#: A model with more classes than this keeps only each pixel's best few. All 150 logits of a
#: 512x512 image would take 157 MB.
_MOST_WHOLE, _BEST = 8, 4
#: The lead of a bare mask's class, which is beyond any margin.
_BARE_LEAD = 20.0


def details_of(logits: Tensor) -> Tensor:
    """Return the details of `[rows, classes, height, width]` logits.

    They are `[rows, 1, classes, height, width]` or, for many classes, `[rows, 2, few, height,
    width]`: the highest logits, and their classes.
    """
    if logits.shape[1] <= _MOST_WHOLE:
        return logits[:, None].clone(memory_format=torch.contiguous_format)
    values, classes = logits.topk(_BEST, 1)
    return torch.stack([values, classes.float()], 1).contiguous()


def details_of_mask(classes: Tensor) -> Tensor:
    """Return the details of `[rows, 1, height, width]` classes. The rival has no class."""
    zeros = torch.zeros_like(classes)
    pairs = [zeros + _BARE_LEAD, zeros], [classes, zeros - 1]
    return torch.stack([torch.cat(pair, 1) for pair in pairs], 1)


class PixelLogits(NamedTuple):
    """Logits and their classes, each `[rows, kept, pixels]`."""

    values: Tensor
    classes: Tensor

    @classmethod
    def of(cls, details: Tensor) -> Self:
        values = details[:, 0].flatten(2)
        if details.shape[1] > 1:
            return cls(values, details[:, 1].detach().flatten(2).short())
        every = torch.arange(values.shape[1], device=values.device, dtype=torch.int16)
        return cls(values, every[:, None].expand_as(values))

    def best(self) -> tuple[Tensor, Tensor]:
        """Return `[rows, pixels]` each: the highest logit and its class. The first wins a tie."""
        # `max` over a short axis is several times as slow as this loop.
        values, classes = self.values[:, 0], self.classes[:, 0]
        for place in range(1, self.values.shape[1]):
            classes = self.classes[:, place].where(self.values[:, place] > values, classes)
            values = values.maximum(self.values[:, place])
        return values, classes

    def leads(self) -> tuple[Tensor, Tensor]:
        """Return `[rows, pixels]` each: how far the highest logit leads, and its class."""
        best, classes = self.best()
        return best - self.of_rival(classes), classes

    def of_class(self, classes: Tensor) -> Tensor:
        """Return `[rows, pixels]`: the logits of these classes, or -inf where they are not kept."""
        return self.values.where(self.classes == classes[:, None], -torch.inf).amax(1)

    def of_rival(self, classes: Tensor) -> Tensor:
        """Return `[rows, pixels]`: the highest logit of any other class than these."""
        return self.values.where(self.classes != classes[:, None], -torch.inf).amax(1)

    def at_most(self, classes: Tensor) -> Tensor:
        """Like `of_class`, but a class that is not kept gets the highest logit that it may have."""
        own = self.of_class(classes)
        return own.where(own > -torch.inf, self.values.amin(1))
