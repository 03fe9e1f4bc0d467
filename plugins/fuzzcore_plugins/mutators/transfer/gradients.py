"""The gradient of a loss on the surrogates.

Three published tricks keep a gradient from fitting one surrogate too closely, so that it transfers
better. DMI resizes the input at random, SMI adds darker copies of it, and TMI blurs the gradient.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, conv2d, cross_entropy, grid_sample

import fuzzcore
from fuzzcore_plugins.mutators.targeted import mean_logits

Ensemble = Literal["logits", "gradients"]
#: Takes `[rows, outputs]` logits, and the `[rows]` seeds that they belong to, as positions in the
#: batch of seeds. Returns the loss summed over the rows, which the attack maximises.
Loss = Callable[[Tensor, Tensor], Tensor]

#: Logits are scaled down until the top one leads by at most this. With a wider lead, the gradient
#: of a float32 cross-entropy would round to zero.
_WIDEST_LEAD = 60.0
#: DMI's authors pad 299 pixels to 330.
_DMI_LEAST_SCALE = 299 / 330
#: TMI's kernel reaches this many standard deviations from its middle.
_TMI_SIGMAS = 3


def class_loss(classes: Tensor, is_targeted: bool, temperature: float) -> Loss:
    """Return a cross-entropy loss that leads away from each seed's entry in `classes`.

    With `is_targeted`, it leads towards that class. Logits are divided by at least `temperature`.
    """

    def loss(logits: Tensor, seed_rows: Tensor) -> Tensor:
        top = logits.detach().topk(2, dim=1).values
        divisors = ((top[:, :1] - top[:, 1:]) / _WIDEST_LEAD).clamp_(min=temperature)
        total = cross_entropy(logits / divisors, classes[seed_rows], reduction="sum")
        return -total if is_targeted else total

    return loss


def regression_loss(outputs: int, parents: fuzzcore.Parents) -> Loss:
    """Return a loss that drives one output of each seed down or up.

    Each round takes the seed's next goal, so that in time every output is driven both ways.
    """
    goals = (parents.seed_ids + parents.rounds) % (2 * outputs)
    columns, signs = goals[:, None] // 2, 2 * (goals[:, None] % 2) - 1
    return lambda values, rows: (values.gather(1, columns[rows]) * signs[rows]).sum()


def normalise_(gradients: Tensor) -> Tensor:
    """Scale each row in place to a mean magnitude of 1, and return it. Zeros stay zeros."""
    sizes = gradients.flatten(1).abs().mean(1).clamp_(min=torch.finfo(gradients.dtype).tiny)
    return gradients.div_(sizes.view(-1, *[1] * (gradients.ndim - 1)))


def random_resize(images: Tensor, probability: float, rng: torch.Generator) -> Tensor:
    """With `probability`, shrink each image a little and place it at random on black (DMI)."""
    uniform = torch.rand((len(images), 4), generator=rng, device=images.device)
    scales = 1 - uniform[:, 1:2] * (1 - _DMI_LEAST_SCALE)
    zooms = torch.where(uniform[:, :1] < probability, 1 / scales, 1)
    shifts = (2 * uniform[:, 2:] - 1) * (zooms - 1)
    matrices = torch.cat([torch.diag_embed(zooms.expand(-1, 2)), shifts[:, :, None]], 2)
    grid = affine_grid(matrices, list(images.shape), align_corners=False)
    return grid_sample(images, grid, align_corners=False)


def gaussian_blur(gradients: Tensor, width: int) -> Tensor:
    """Blur gradients, which approximates the mean gradient over shifted images (TMI)."""
    offsets = torch.linspace(-_TMI_SIGMAS, _TMI_SIGMAS, width, device=gradients.device)
    bell = offsets.square().div(-2).exp()
    return convolve(gradients, torch.outer(bell, bell) / bell.sum() ** 2)


def convolve(images: Tensor, kernel: Tensor) -> Tensor:
    """Run a two-dimensional kernel over each channel, keeping the images' size."""
    channels = images.shape[1]
    return conv2d(images, kernel.expand(channels, 1, -1, -1), padding="same", groups=channels)


@dataclass
class SurrogateGradients:
    """Takes gradients on the campaign's surrogates, with DMI and SMI."""

    setup: fuzzcore.Setup
    dmi_probability: float
    smi_copies: int
    ensemble: Ensemble
    _has_warned: bool = False

    def at(self, inputs: Tensor, seed_rows: Tensor, loss: Loss, step: fuzzcore.Step) -> Tensor:
        """Return the gradient of `loss` for each input. `seed_rows` are passed to `loss`.

        NaN and infinite values become 0, with a warning the first time.
        """
        models = step.surrogates
        if self.ensemble == "logits" or len(models) == 1:
            return self._ensemble_gradient(models, inputs, seed_rows, loss, step)
        each = (self._ensemble_gradient([model], inputs, seed_rows, loss, step) for model in models)
        return torch.stack([normalise_(gradients) for gradients in each]).mean(0)

    @torch.enable_grad()
    def _ensemble_gradient(
        self,
        models: Sequence[Callable[[Tensor], Tensor]],
        inputs: Tensor,
        seed_rows: Tensor,
        loss: Loss,
        step: fuzzcore.Step,
    ) -> Tensor:
        """Return the gradient through the mean logits of `models`, summed over SMI's copies."""
        leaf, gradients = inputs.detach().requires_grad_(), list[Tensor]()
        for copy in range(self.smi_copies):
            step.tick()
            view = leaf / 2**copy if copy else leaf
            if self.dmi_probability:
                view = random_resize(view, self.dmi_probability, step.rng)
            gradients += torch.autograd.grad(loss(mean_logits(models, view), seed_rows), leaf)
        total = reduce(torch.add, gradients)
        if not total.sum().isfinite():
            self.warn_once("NaN or infinite")
            total.nan_to_num_(0, 0, 0)
        return total.contiguous()

    def warn_once(self, problem: str) -> None:
        """Warn that some gradients are `problem`, such as "zero". Only the first call warns."""
        if not self._has_warned:
            self._has_warned = True
            names = ", ".join(surrogate.name for surrogate in self.setup.surrogates)
            logging.getLogger("fuzzcore").warning(
                f"some gradients of --surrogate {names} are {problem}, and show no direction.\n"
                "A seed that has no others gets no mutant, and counts as rejected. "
                "If that is many, name another surrogate."
            )
