"""Resampling of a batch, by a matrix for each row."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from fuzzcore_plugins.mutators.transformations.opencv import opencv

Border = Literal["black", "edge", "mirror"]
Sampling = Literal["bilinear", "nearest"]

_IN_TORCH = {"black": "zeros", "edge": "border", "mirror": "reflection"}
_IN_OPENCV = {"black": "BORDER_CONSTANT", "edge": "BORDER_REPLICATE", "mirror": "BORDER_REFLECT"}
#: On a CPU, OpenCV takes half of torch's time for each pixel, but more than that for each call.
_MOST_PIXELS_IN_TORCH = 64 * 64


class Warp:
    def __init__(self, height: int, width: int, device: torch.device) -> None:
        down, across = (torch.arange(n, device=device) - (n - 1) / 2 for n in (height, width))
        y, x = torch.meshgrid(down, across, indexing="ij")
        self._down, self._across = down[:, None], across
        self._points = torch.stack([x, y, torch.ones_like(x)]).flatten(1)
        self._scale = torch.tensor([[2 / width], [2 / height]], device=device)
        self._shape = height, width
        self._uses_opencv = device.type == "cpu" and height * width > _MOST_PIXELS_IN_TORCH

    def __call__(self, images: Tensor, entries: Sequence[Tensor | float], border: Border) -> Tensor:
        """`entries` are the 2x3 matrix that takes a pixel to its source, counted from the centre.

        Images of another size are stretched to this one first.
        """
        matrices = images.new_empty((len(images), 6))
        for place, entry in enumerate(entries):
            matrices[:, place] = entry
        matrices = matrices.view(-1, 2, 3)
        if self._uses_opencv and images.shape[2:] == self._shape:
            return self._in_opencv(images, matrices, border)
        # A matrix product rounds by its batch size, and a sweep must get a campaign's images.
        by_x, by_y, shift = (matrices * self._scale)[:, :, :, None, None].unbind(2)
        grid = (by_x * self._across + (by_y * self._down + shift)).permute(0, 2, 3, 1)
        return grid_sample(images, grid, padding_mode=_IN_TORCH[border], align_corners=False)

    def nearest(self, images: Tensor, entries: Sequence[Tensor | float], border: Border) -> Tensor:
        """In float64, so that a pixel changes its source where it should."""
        columns = [torch.as_tensor(entry).to(images.device, torch.float64) for entry in entries]
        matrices = torch.stack([c.expand(len(images)) for c in columns], 1).view(-1, 3)
        # A source that only touches a boundary stays inside it.
        sources = ((1 - 2.0**-48) * matrices @ self._points.double()).view(len(images), 2, -1)
        height, width = self._shape
        places, is_inside = [], torch.ones_like(sources[:, 0], dtype=torch.bool)
        for source, size in zip(sources.unbind(1), (width, height), strict=True):
            place = (source + size / 2).floor_().long()
            if border == "mirror":
                place = (place % (2 * size)).minimum((-1 - place) % (2 * size))
            places.append(place.clamp(0, size - 1))
            is_inside &= places[-1] == place
        flat = (places[1] * width + places[0])[:, None].expand(-1, images.shape[1], -1)
        moved = images.flatten(2).gather(2, flat)
        return (moved.mul_(is_inside[:, None]) if border == "black" else moved).view(images.shape)

    @property
    def offsets(self) -> tuple[Tensor, Tensor]:
        """Each pixel's x and y from the centre."""
        return self._points[0].double(), self._points[1].double()

    def _in_opencv(self, images: Tensor, matrices: Tensor, border: Border) -> Tensor:
        cv2, size = opencv(), self._shape[::-1]
        flags, mode = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, getattr(cv2, _IN_OPENCV[border])
        from_corner, centre = matrices.double().numpy(), (np.array(size) - 1) / 2
        from_corner[:, :, 2] += centre - from_corner[:, :, :2] @ centre
        images = images.contiguous()
        result = torch.empty_like(images)
        for matrix, image, warped in zip(from_corner, images.numpy(), result.numpy(), strict=True):
            for plane, into in zip(image, warped, strict=True):
                cv2.warpAffine(plane, matrix, size, into, flags, mode)
        return result
