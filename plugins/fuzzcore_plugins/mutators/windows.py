"""Small patterns at chosen places of an input, each the product of two one-dimensional profiles."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_BOX, _BELL, _WAVE, _STRIPES = range(4)
#: A profile down, and one across.
Shape = tuple[int, int]
SQUARE, BLOB, RIPPLE = (_BOX, _BOX), (_BELL, _BELL), (_WAVE, _WAVE)
COLUMNS, LINES = (_BOX, _STRIPES), (_STRIPES, _BOX)
SIZES = 7
_VARIANTS = 16


def _profiles(length: int) -> Tensor:
    """`[kinds * SIZES * _VARIANTS, 2 * length]`, centred. The widest covers all from any centre."""
    rng = torch.Generator().manual_seed(length)
    offsets = torch.arange(-length, length, dtype=torch.float32)
    widths = torch.logspace(0, math.log10(2 * length), SIZES).round().view(-1, 1, 1)
    inside = (offsets >= -(widths // 2)) & (offsets < widths - widths // 2)
    bell = torch.exp(-((offsets / (widths / 2)) ** 2)).masked_fill_(offsets.abs() > widths, 0)
    phases, speeds = torch.rand((2, _VARIANTS, 1), generator=rng)
    frequencies = (2 * math.pi / widths * (0.5 + 3 * speeds)).clamp(max=math.pi * 0.9)
    wave = bell * torch.cos(frequencies * offsets + (phases - 0.5) * math.pi * 0.9)
    signs = torch.randint(2, (_VARIANTS, 2 * length), generator=rng) * 2.0 - 1
    signs[:, length] = 1
    kinds = torch.broadcast_tensors(inside.float(), bell, wave, inside * signs)
    return torch.stack(kinds).flatten(0, 2)


class Windows:
    """A window's number is its shape's place in `shapes` times SIZES, plus its size."""

    def __init__(
        self, shapes: Sequence[Shape], height: int, width: int, device: torch.device
    ) -> None:
        self._width = width
        with torch.device("cpu"):  # so that they are the same on every device
            self._profiles = [_profiles(length).to(device) for length in (height, width)]
        kinds = torch.tensor(shapes, device=device).T[:, :, None]
        self._firsts = ((kinds * SIZES + torch.arange(SIZES, device=device)) * _VARIANTS).flatten(1)

    def at(self, windows: Tensor, centres: Tensor, rng: torch.Generator) -> Tensor:
        """`[rows, 1, height, width]`, each positive at its centre."""
        variants = torch.randint(_VARIANTS, (2, len(windows)), generator=rng, device=rng.device)
        numbers = self._firsts.index_select(1, windows).add_(variants)
        down = _shifted(self._profiles[0], numbers[0], centres // self._width)
        across = _shifted(self._profiles[1], numbers[1], centres % self._width)
        return down[:, None, :, None] * across[:, None, None]


def _shifted(profiles: Tensor, numbers: Tensor, centres: Tensor) -> Tensor:
    length = profiles.shape[1] // 2
    starts = (2 * numbers + 1) * length - centres
    return profiles.view(-1).unfold(0, length, 1).index_select(0, starts)
