"""The heads of the YOLO families: what each takes, and how its raw output becomes boxes."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

import fuzzcore

_USUAL_SIZE = 640, 640
#: The strides of a model's grids: the usual ones, and those of the P6, P2 and tiny variants.
_STRIDES = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32)
_ANCHORS_OF_V5 = 3
#: A runtime's sigmoid may leave 0..1 by this much.
_ROUNDING = 1e-3
#: If no number of any box exceeds this, the boxes are shares of the image.
_LARGEST_SHARE = 2
_OWN_DECODER = "Or decode it in a function that returns `boxes` and `scores`, without --head."


class _Yolo(fuzzcore.Head):
    """A candidate is a centre, a width and a height, followed by probabilities."""

    name: ClassVar[str]
    #: The shape of the family's output, for messages.
    layout: ClassVar[str]
    has_objectness: ClassVar[bool] = True

    def describe(self, model: fuzzcore.Model) -> fuzzcore.Model:
        shape = model.likely_shape() or ()
        height, width = shape[1:] if len(shape) == 3 else (None, None)
        size = (height, width) if height and width else model.fit.result or _USUAL_SIZE
        return replace(
            model,
            input_shape=model.input_shape or ((shape[0] if len(shape) == 3 else 3), None, None),
            task="detection",
            fit=fuzzcore.Letterbox(size),
            mean=None,
            std=[1.0],
            needs_normalisation=False,
        )

    def decode(self, output: fuzzcore.Output) -> dict[str, Tensor]:
        raw = self._candidates(output)
        geometry, scores = raw.split([4, raw.shape[2] - 4], 2)
        # NaN passes, and so does a batch with infinity. They are failures of the model.
        low, high = scores.detach().amin(), scores.detach().amax()
        if (low < -_ROUNDING or high > 1 + _ROUNDING) and scores.isfinite().all():
            raise output.error(
                f"has scores from {low:.3g} to {high:.3g}, "
                f"and --head {self.name} takes {self.layout} with probabilities.",
                "Export it with its last sigmoid, and without masks, angles or keypoints. "
                + _OWN_DECODER,
            )
        if self.has_objectness:
            objectness, scores = scores.split([1, scores.shape[2] - 1], 2)
            scores = scores * objectness
        centres, sizes = self._in_pixels(geometry, output)
        return {"boxes": torch.cat([centres - sizes / 2, centres + sizes / 2], 2), "scores": scores}

    @abstractmethod
    def _by_candidate(self, raw: Tensor, output: fuzzcore.Output) -> Tensor | None:
        """Return the output as `[rows, candidates, values]`, or None if it has another layout."""

    def _in_pixels(self, geometry: Tensor, output: fuzzcore.Output) -> tuple[Tensor, Tensor]:
        """Return the centres and the sizes. Most families' models have computed them already."""
        centres, sizes = geometry.split(2, 2)
        if 0 < geometry.max() <= _LARGEST_SHARE or (sizes < 0).float().mean() > 1 / 4:
            raise output.error(
                f"gives boxes that are not in pixels, as --head {self.name} takes them.",
                f"Export it to ONNX with its own decoding. {_OWN_DECODER}",
            )
        return centres, sizes

    def _candidates(self, output: fuzzcore.Output) -> Tensor:
        """Return the raw output as `[rows, candidates, values]`, or refuse it."""
        parts = _arrays_in(output.value)
        tables = [part for part in parts if part.ndim == 3 and len(part) == output.rows]
        shapes = " and ".join(str(list(part.shape)) for part in parts[:4]) or "no numbers"
        problem = f"returns {shapes}, and --head {self.name} takes {self.layout}."
        if len(tables) != 1 or len(output.shape) != 3:
            raise output.error(
                problem,
                "Leave --head out if it returns `boxes` and `scores`. Otherwise export it with "
                "one output, and without non-maximum suppression.",
            )
        raw = tables[0].float()
        family = _family_of(raw, output.shape[1:])
        if family not in (None, self.name):
            raise output.error(problem, f"That is the layout of --head {family}. {_OWN_DECODER}")
        if family is None and _are_selected(raw):
            raise output.error(
                f"returns its selected boxes, as {shapes}, and no score for each class.",
                "Export it without that last step: with nms=False and end2end=False.",
            )
        candidates = self._by_candidate(raw, output)
        if candidates is None or candidates.shape[2] < 5 + self.has_objectness:
            raise output.error(problem, f"Check --head and the size of the input. {_OWN_DECODER}")
        return candidates


class YoloV5(_Yolo):
    """YOLOv5 and YOLOv7: [rows, candidates, 5 + classes]. Centred letterbox, RGB, 0..1."""

    name, layout = "yolov5", "[rows, candidates, 5 + classes]"

    def _by_candidate(self, raw: Tensor, output: fuzzcore.Output) -> Tensor:
        return raw


class YoloV8(_Yolo):
    """YOLOv8, v9, 11 and v5u: [rows, 4 + classes, candidates]. Centred letterbox, RGB, 0..1."""

    name, layout = "yolov8", "[rows, 4 + classes, candidates]"
    has_objectness = False

    def _by_candidate(self, raw: Tensor, output: fuzzcore.Output) -> Tensor:
        return raw.transpose(1, 2)


class YoloX(_Yolo):
    """YOLOX, decoded or not: [rows, cells, 5 + classes]. Letterbox at the top left, BGR, 0..255."""

    name, layout = "yolox", "[rows, cells of its grids, 5 + classes]"

    def describe(self, model: fuzzcore.Model) -> fuzzcore.Model:
        model = super().describe(model)
        fit = fuzzcore.Letterbox(model.fit.size, is_centred=False)
        return replace(model, fit=fit, std=[1 / 255], bgr=True)

    def _by_candidate(self, raw: Tensor, output: fuzzcore.Output) -> Tensor | None:
        return raw if raw.shape[1] in _strides_by_cells(*output.shape[1:]) else None

    def _in_pixels(self, geometry: Tensor, output: fuzzcore.Output) -> tuple[Tensor, Tensor]:
        centres, sizes = geometry.split(2, 2)
        height, width = output.shape[1:]
        # Decoded centres are spread over the image. Offsets within a cell stay near 0.5.
        if centres.detach().nanmedian() > min(height, width) / 8:
            return centres, sizes
        strides = _strides_by_cells(height, width)[geometry.shape[1]]
        cells, stride = _grid(height, width, strides).to(geometry.device).split(2, 1)
        return (centres + cells) * stride, sizes.exp() * stride


def _arrays_in(value: object) -> list[Tensor]:
    """Return the output itself, or the arrays among its parts. Nested ones are training's."""
    parts = list(value.values()) if isinstance(value, Mapping) else value
    return [
        part if isinstance(part, Tensor) else torch.from_numpy(part.astype(np.float32))
        for part in (parts if isinstance(parts, list | tuple) else [parts])
        if isinstance(part, Tensor | np.ndarray)
    ]


def _family_of(raw: Tensor, size: tuple[int, ...]) -> str | None:
    """Return the family that gives this many candidates for inputs of this size, on that axis."""
    cells, (_, first, second) = _strides_by_cells(*size), raw.shape
    families = {
        YoloV8.name: second in cells,
        YoloX.name: first in cells,
        YoloV5.name: first / _ANCHORS_OF_V5 in cells,
    }
    # For a tiny input, the number of values may happen to be a number of cells too.
    fitting = [name for name, fits in families.items() if fits]
    return fitting[0] if len(fitting) == 1 else None


def _are_selected(raw: Tensor) -> bool:
    """Return whether each candidate is a box, a falling score and a class, as after NMS."""
    if raw.shape[2] != 6 or raw.shape[1] < 2:
        return False
    return bool((raw[..., 4].diff() <= 0).all() and not raw[..., 5].frac().any())


@cache
def _strides_by_cells(height: int, width: int) -> dict[int, tuple[int, ...]]:
    """Return each usual set of strides, by the number of cells that its grids have in all."""
    return {len(_grid(height, width, strides)): strides for strides in reversed(_STRIDES)}


@cache
def _grid(height: int, width: int, strides: tuple[int, ...]) -> Tensor:
    """Return `[cells, 3]`: the column, the row and the stride of each cell, row by row."""
    grids = []
    for stride in strides:
        rows, columns = np.indices((-(-height // stride), -(-width // stride))).reshape(2, -1)
        grids.append(np.stack([columns, rows, np.full_like(rows, stride)], 1))
    return torch.from_numpy(np.concatenate(grids).astype(np.float32))
