"""Tricks that keep a gradient from fitting one surrogate too closely: DMI and TMI."""

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, conv2d, grid_sample

#: DMI's authors pad 299 pixels to 330.
_LEAST_SCALE = 299 / 330
_SIGMAS = 3


def diversified(images: Tensor, chance: float, rng: torch.Generator) -> Tensor:
    """DMI: by `chance`, each image is shrunk a little, and put anywhere on a black ground."""
    lots = torch.rand((len(images), 4), generator=rng, device=images.device)
    zooms = torch.where(lots[:, :1] < chance, 1 / (1 - lots[:, 1:2] * (1 - _LEAST_SCALE)), 1)
    shifts = (2 * lots[:, 2:] - 1) * (zooms - 1)
    matrices = torch.cat([torch.diag_embed(zooms.expand(-1, 2)), shifts[:, :, None]], 2)
    grid = affine_grid(matrices, list(images.shape), align_corners=False)
    return grid_sample(images, grid, align_corners=False)


def smoothed(gradients: Tensor, width: int) -> Tensor:
    """TMI: a Gaussian blur of the gradient stands in for those of shifted images."""
    bell = torch.linspace(-_SIGMAS, _SIGMAS, width, device=gradients.device).square().div(-2).exp()
    return filtered(gradients, torch.outer(bell, bell) / bell.sum() ** 2)


def filtered(images: Tensor, kernel: Tensor) -> Tensor:
    channels = images.shape[1]
    return conv2d(images, kernel.expand(channels, 1, -1, -1), padding="same", groups=channels)
