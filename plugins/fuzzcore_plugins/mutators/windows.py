"""The windows that `patch`, `splice` and `crossover` change: small patterns at chosen places.

A window is the product of two one-dimensional *profiles*, a vertical and a horizontal one. All
profiles are computed once, so a batch of windows costs only a lookup and a product.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

#: The kinds of profile.
_BOX, _BELL, _WAVE, _STRIPES = range(4)
#: The shapes of a window: the kinds of its vertical and its horizontal profile.
SQUARE, BLOB, RIPPLE = (_BOX, _BOX), (_BELL, _BELL), (_WAVE, _WAVE)
COLUMNS, LINES = (_BOX, _STRIPES), (_STRIPES, _BOX)
#: Each kind comes in this many widths, and each width in this many random variants.
SIZES, _VARIANTS = 7, 16


def _make_profiles(length: int) -> Tensor:
    """Return all profiles for an axis of this length, as `[kinds * sizes * variants, 2 * length]`.

    A profile's centre is in its middle. A profile is twice as long as the axis, so that it covers
    the whole axis wherever its centre is placed.
    """
    rng = torch.Generator().manual_seed(length)
    offsets = torch.arange(-length, length, dtype=torch.float32)
    widths = torch.logspace(0, math.log10(2 * length), SIZES).round().view(-1, 1, 1)
    box = (offsets >= -(widths // 2)) & (offsets < widths - widths // 2)
    bell = torch.exp(-((offsets / (widths / 2)) ** 2)).masked_fill_(offsets.abs() > widths, 0)
    phases, speeds = torch.rand((2, _VARIANTS, 1), generator=rng)
    frequencies = (2 * math.pi / widths * (0.5 + 3 * speeds)).clamp(max=math.pi * 0.9)
    wave = bell * torch.cos(frequencies * offsets + (phases - 0.5) * math.pi * 0.9)
    signs = torch.randint(2, (_VARIANTS, 2 * length), generator=rng) * 2.0 - 1
    signs[:, length] = 1  # Like every other profile, stripes are positive at the centre.
    kinds = torch.broadcast_tensors(box.float(), bell, wave, box * signs)
    return torch.stack(kinds).flatten(0, 2)


def _centre_profiles(profiles: Tensor, numbers: Tensor, centres: Tensor) -> Tensor:
    """Return `[rows, length]`: the profiles with these numbers, each moved to its row's centre."""
    length = profiles.shape[1] // 2
    starts = (2 * numbers + 1) * length - centres
    return profiles.view(-1).unfold(0, length, 1).index_select(0, starts)


class Windows:
    """Makes windows of the given `shapes`, each in `SIZES` sizes, for one height and width.

    A window's number is its shape's index * SIZES + its size's index.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, int]], height: int, width: int, device: torch.device
    ) -> None:
        self._width = width
        with torch.device("cpu"):  # Made on the CPU, the profiles are the same for every device.
            self._profiles = [_make_profiles(length).to(device) for length in (height, width)]
        kinds = torch.tensor(shapes, device=device).T[:, :, None]
        #: `[2, windows]`: the number of the first variant of each window's two profiles.
        self._firsts = ((kinds * SIZES + torch.arange(SIZES, device=device)) * _VARIANTS).flatten(1)

    def at(self, windows: Tensor, centres: Tensor, rng: torch.Generator) -> Tensor:
        """Return `[rows, 1, height, width]`: a random variant of each window, around its centre.

        `windows` are `[rows]` window numbers, and `centres` are `[rows]` values of y * width + x.
        """
        variants = torch.randint(_VARIANTS, (2, len(windows)), generator=rng, device=rng.device)
        numbers = self._firsts.index_select(1, windows).add_(variants)
        down = _centre_profiles(self._profiles[0], numbers[0], centres // self._width)
        across = _centre_profiles(self._profiles[1], numbers[1], centres % self._width)
        return down[:, None, :, None] * across[:, None, None]
