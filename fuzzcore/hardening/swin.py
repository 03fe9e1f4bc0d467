"""SwinIR (Liang et al. 2021) as a denoiser for images of any size.

A convolution turns the image into feature maps. Groups of Swin transformer blocks refine them, by
attention within small square windows. Every second block shifts its windows by half a side, so that
information crosses their borders. A last convolution gives a correction, which is added to the
image. `training` trains this network, and `harden` puts it in front of the model.

Do not rename the modules' attributes: their names are the keys of the saved weights.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

#: Noise is faint beside an image. So the input is multiplied by this, and the correction is divided
#: by its square.
_GAIN = 8.0


class DenoiserSize(NamedTuple):
    """A denoiser's dimensions, and the settings for its training."""

    features: int
    groups: int
    #: The transformer blocks in each group.
    blocks: int
    heads: int
    #: The side of an attention window, in pixels.
    window: int
    #: For training: the side of a crop, the crops in a step, the steps, and the learning rate.
    crop: int
    batch: int
    steps: int
    rate: float


#: The choices of `--denoiser`.
SIZES = {
    "small": DenoiserSize(
        32, groups=2, blocks=2, heads=2, window=4, crop=16, batch=32, steps=3000, rate=3e-3
    ),
    "paper": DenoiserSize(
        180, groups=6, blocks=6, heads=6, window=8, crop=128, batch=8, steps=100_000, rate=2e-4
    ),
}


def _to_windows(maps: Tensor, width: int, side: int) -> Tensor:
    """Cut `[batch, height, width, features]` into `[batch * windows, side * side, features]`."""
    features = int(maps.shape[3])
    tiles = maps.reshape(-1, side, width // side, side * features).transpose(1, 2)
    return tiles.reshape(-1, side * side, features)


def _from_windows(windows: Tensor, height: int, width: int, side: int) -> Tensor:
    """Undo `_to_windows`."""
    features = int(windows.shape[2])
    tiles = windows.reshape(-1, width // side, side, side * features).transpose(1, 2)
    return tiles.reshape(-1, height, width, features)


@lru_cache(maxsize=8)
def _shift_mask(height: int, width: int, side: int) -> Tensor:
    """Return `[windows, 1, tokens, tokens]` to add to the attention scores of shifted windows.

    A shift moves pixels from one edge of the image to the opposite edge. The mask keeps those
    pixels and their new neighbours from attending to each other.
    """
    wraps_down, wraps_across = (torch.arange(size) >= size - side // 2 for size in (height, width))
    quadrants = _to_windows((2 * wraps_down[:, None] + wraps_across)[None, :, :, None], width, side)
    return -100.0 * (quadrants != quadrants.transpose(1, 2))[:, None]


class _Block(nn.Module):
    """A Swin transformer layer: attention within windows, and then a two-layer perceptron."""

    #: `[tokens, tokens]`: for each pair of pixels in a window, the number of their relative offset.
    offsets: Tensor

    def __init__(self, size: DenoiserSize, is_shifted: bool) -> None:
        super().__init__()
        self._size, self._shift = size, size.window // 2 if is_shifted else 0
        self.norm = nn.LayerNorm(size.features)
        self.qkv = nn.Linear(size.features, 3 * size.features)
        self.project = nn.Linear(size.features, size.features)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(size.features),
            nn.Linear(size.features, 2 * size.features),
            nn.GELU(),
            nn.Linear(2 * size.features, size.features),
        )
        # Each head learns one bias for each relative offset. An axis has `span` possible offsets.
        span, axis = 2 * size.window - 1, torch.arange(size.window)
        pixels = (span * axis[:, None] + axis).flatten()
        self.register_buffer("offsets", pixels[:, None] - pixels + span**2 // 2, persistent=False)
        self.biases = nn.Parameter(0.02 * torch.randn(size.heads, span**2))

    def forward(self, maps: Tensor, height: int, width: int) -> Tensor:
        """Map `[batch, height, width, features]` to the same shape."""
        size, shift, normed = self._size, self._shift, self.norm(maps)
        tokens, per_head = size.window**2, size.features // size.heads
        normed = normed.roll((-shift, -shift), (1, 2)) if shift else normed
        qkv = self.qkv(_to_windows(normed, width, size.window))
        # Each of the three is [batch * windows, heads, tokens, features per head].
        queries, keys, values = qkv.view(-1, tokens, 3, size.heads, per_head).permute(2, 0, 3, 1, 4)
        scores = (queries * per_head**-0.5) @ keys.transpose(2, 3) + self.biases[:, self.offsets]
        if shift:
            mask = _shift_mask(height, width, size.window).to(scores.device)
            scores = (scores.view(-1, len(mask), size.heads, tokens, tokens) + mask).flatten(0, 1)
        attended = (scores.softmax(3) @ values).transpose(1, 2).reshape(-1, tokens, size.features)
        update = _from_windows(self.project(attended), height, width, size.window)
        maps = maps + (update.roll((shift, shift), (1, 2)) if shift else update)
        return torch.add(maps, self.perceptron(maps))


class _Group(nn.Module):
    """A residual Swin transformer block: plain and shifted windows in turn, and a convolution."""

    def __init__(self, size: DenoiserSize) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block(size, is_shifted=n % 2 == 1) for n in range(size.blocks))
        self.conv = nn.Conv2d(size.features, size.features, 3, padding=1)

    def forward(self, maps: Tensor, height: int, width: int) -> Tensor:
        """Map `[batch, height, width, features]` to the same shape."""
        refined = maps
        for block in self.blocks:
            refined = block(refined, height, width)
        return torch.add(maps, self.conv(refined.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


class Denoiser(nn.Module):
    """Maps `[batch, channels, height, width]` images from 0 to 1 to denoised ones.

    Its last layer starts at zero, so an untrained denoiser changes nothing.
    """

    def __init__(self, channels: int, size: DenoiserSize) -> None:
        super().__init__()
        self._window = size.window
        self.shallow = nn.Conv2d(channels, size.features, 3, padding=1)
        self.groups = nn.ModuleList(_Group(size) for _ in range(size.groups))
        self.norm = nn.LayerNorm(size.features)
        self.deep = nn.Conv2d(size.features, size.features, 3, padding=1)
        self.last = nn.Conv2d(size.features, channels, 3, padding=1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        return self.unclipped(images).clamp(0, 1)

    def unclipped(self, images: Tensor) -> Tensor:
        """Return the denoised images unclipped, for training, since clipping stops gradients."""
        height, width = int(images.shape[2]), int(images.shape[3])
        # Pad the images to a whole number of windows.
        below, right = -height % self._window, -width % self._window
        padded = images
        if below or right:
            padded = functional.pad(images, (0, right, 0, below), "replicate")
        features = self.shallow((padded - 0.5) * _GAIN)
        maps = features.permute(0, 2, 3, 1)
        for group in self.groups:
            maps = group(maps, height + below, width + right)
        features = features + self.deep(self.norm(maps).permute(0, 3, 1, 2))
        return torch.add(images, self.last(features)[:, :, :height, :width] / _GAIN**2)
