"""SwinIR as a denoiser (Liang et al. 2021), for images of any size."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

#: Noise is faint beside an image, so the features are made to vary more and the correction less.
_GAIN = 8.0


class Size(NamedTuple):
    width: int
    groups: int
    #: In each group.
    blocks: int
    heads: int
    window: int
    #: For training: the side of a crop, the crops in a step, the steps, and the learning rate.
    crop: int
    batch: int
    steps: int
    rate: float


SIZES = {
    "small": Size(32, 2, 2, 2, 4, crop=16, batch=32, steps=3000, rate=3e-3),
    "paper": Size(180, 6, 6, 6, 8, crop=128, batch=8, steps=100_000, rate=2e-4),
}


def _windows(maps: Tensor, width: int, side: int) -> Tensor:
    """`[rows, height, width, features]` as `[rows * windows, side * side, features]`."""
    features = int(maps.shape[3])
    tiles = maps.reshape(-1, side, width // side, side * features).transpose(1, 2)
    return tiles.reshape(-1, side * side, features)


def _maps(windows: Tensor, height: int, width: int, side: int) -> Tensor:
    features = int(windows.shape[2])
    tiles = windows.reshape(-1, width // side, side, side * features).transpose(1, 2)
    return tiles.reshape(-1, height, width, features)


@lru_cache(maxsize=8)
def _mask(height: int, width: int, side: int) -> Tensor:
    """`[windows, 1, tokens, tokens]`. A shift wraps the image round. Its edges must not meet."""
    down, across = (torch.arange(size) >= size - side // 2 for size in (height, width))
    parts = _windows((2 * down[:, None] + across)[None, :, :, None], width, side)
    return -100.0 * (parts != parts.transpose(1, 2))[:, None]


class _Block(nn.Module):
    """Attention within windows, and then a perceptron."""

    offsets: Tensor

    def __init__(self, size: Size, is_shifted: bool) -> None:
        super().__init__()
        self._size, self._shift = size, size.window // 2 * is_shifted
        self.norm, self.qkv = nn.LayerNorm(size.width), nn.Linear(size.width, 3 * size.width)
        self.project = nn.Linear(size.width, size.width)
        self.perceptron = nn.Sequential(
            *(nn.LayerNorm(size.width), nn.Linear(size.width, 2 * size.width)),
            *(nn.GELU(), nn.Linear(2 * size.width, size.width)),
        )
        # One bias for each head and each offset between two places in a window.
        span, line = 2 * size.window - 1, torch.arange(size.window)
        places = (span * line[:, None] + line).flatten()
        self.register_buffer("offsets", places[:, None] - places + span**2 // 2, persistent=False)
        self.biases = nn.Parameter(0.02 * torch.randn(size.heads, span**2))

    def forward(self, maps: Tensor, height: int, width: int) -> Tensor:
        size, shift, seen = self._size, self._shift, self.norm(maps)
        tokens, each = size.window**2, size.width // size.heads
        seen = seen.roll((-shift, -shift), (1, 2)) if shift else seen
        mixed = self.qkv(_windows(seen, width, size.window))
        queries, keys, values = mixed.view(-1, tokens, 3, size.heads, each).permute(2, 0, 3, 1, 4)
        scores = (queries * each**-0.5) @ keys.transpose(2, 3) + self.biases[:, self.offsets]
        if shift:
            mask = _mask(height, width, size.window).to(scores.device)
            scores = (scores.view(-1, len(mask), size.heads, tokens, tokens) + mask).flatten(0, 1)
        mixed = (scores.softmax(3) @ values).transpose(1, 2).reshape(-1, tokens, size.width)
        seen = _maps(self.project(mixed), height, width, size.window)
        maps = maps + (seen.roll((shift, shift), (1, 2)) if shift else seen)
        return torch.add(maps, self.perceptron(maps))


class _Group(nn.Module):
    """A residual Swin transformer block: plain and shifted windows in turn, and a convolution."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block(size, bool(n % 2)) for n in range(size.blocks))
        self.conv = nn.Conv2d(size.width, size.width, 3, padding=1)

    def forward(self, maps: Tensor, height: int, width: int) -> Tensor:
        inner = maps
        for block in self.blocks:
            inner = block(inner, height, width)
        return torch.add(maps, self.conv(inner.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


class Denoiser(nn.Module):
    """From `[rows, channels, height, width]` in 0..1 to the same. Untrained, it changes nothing."""

    def __init__(self, channels: int, size: Size) -> None:
        super().__init__()
        self._window = size.window
        self.shallow = nn.Conv2d(channels, size.width, 3, padding=1)
        self.groups = nn.ModuleList(_Group(size) for _ in range(size.groups))
        self.norm = nn.LayerNorm(size.width)
        self.deep = nn.Conv2d(size.width, size.width, 3, padding=1)
        self.last = nn.Conv2d(size.width, channels, 3, padding=1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        return self.unclipped(images).clamp(0, 1)

    def unclipped(self, images: Tensor) -> Tensor:
        height, width = int(images.shape[2]), int(images.shape[3])
        below, right = -height % self._window, -width % self._window
        padded = (
            functional.pad(images, (0, right, 0, below), "replicate") if below or right else images
        )
        features = self.shallow((padded - 0.5) * _GAIN)
        maps = features.permute(0, 2, 3, 1)
        for group in self.groups:
            maps = group(maps, height + below, width + right)
        features = features + self.deep(self.norm(maps).permute(0, 3, 1, 2))
        return torch.add(images, self.last(features)[:, :, :height, :width] / _GAIN**2)
