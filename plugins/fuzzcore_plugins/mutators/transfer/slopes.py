"""The gradient of a loss on the surrogates, for one batch of points."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transfer.losses import Loss
from fuzzcore_plugins.mutators.transfer.views import diversified

Ensemble = Literal["logits", "gradients"]


def normalised(gradients: Tensor) -> Tensor:
    """Each row scaled to a mean magnitude of 1, in place. Zeros stay zeros."""
    sizes = gradients.flatten(1).abs().mean(1).clamp_(min=torch.finfo(gradients.dtype).tiny)
    return gradients.div_(sizes.view(-1, *[1] * (gradients.ndim - 1)))


@dataclass
class Slopes:
    setup: fuzzcore.Setup
    #: DMI's chance, and SMI's number of copies.
    diversity: float
    copies: int
    ensemble: Ensemble
    _has_warned: bool = False

    @property
    def batch_size(self) -> int:
        return min(surrogate.batch_size for surrogate in self.setup.surrogates)

    def at(self, inputs: Tensor, parents: Tensor, loss: Loss, step: fuzzcore.Step) -> Tensor:
        """Always finite. `parents` say whose loss each row has."""
        if self.ensemble == "logits" or len(step.surrogates) == 1:
            return self._through(step.surrogates, inputs, parents, loss, step)
        each = (self._through([model], inputs, parents, loss, step) for model in step.surrogates)
        return torch.stack([normalised(gradients) for gradients in each]).mean(0)

    @torch.enable_grad()
    def _through(
        self,
        models: Sequence[Callable[[Tensor], Tensor]],
        inputs: Tensor,
        parents: Tensor,
        loss: Loss,
        step: fuzzcore.Step,
    ) -> Tensor:
        leaf, each = inputs.detach().requires_grad_(), list[Tensor]()
        for copy in range(self.copies):
            step.tick()
            view = leaf / 2**copy if copy else leaf
            if self.diversity:
                view = diversified(view, self.diversity, step.rng)
            logits = [model(view) for model in models]
            fused = logits[0] if len(logits) == 1 else torch.stack(logits).mean(0)
            each += torch.autograd.grad(loss(fused, parents), leaf)
        total = reduce(torch.add, each)
        if not total.sum().isfinite():
            self.warn("NaN or infinite")
            total.nan_to_num_(0, 0, 0)
        return total.contiguous()

    def warn(self, flaw: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            names = ", ".join(surrogate.name for surrogate in self.setup.surrogates)
            logging.getLogger("fuzzcore").warning(
                f"some gradients of --surrogate {names} are {flaw}, and show no direction.\n"
                "A seed that has no others gets no mutant, and counts as rejected. "
                "If that is many, name another surrogate."
            )
