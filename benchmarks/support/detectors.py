"""The reference detectors on onnxruntime and OpenCV, to check findings without fuzzcore's code."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime
from numpy.typing import NDArray

import fuzzcore

Array = NDArray[Any]
#: Maps `[rows, 3, height, width]` RGB values in 0..1 to boxes and scores before NMS.
Detector = Callable[[Array], dict[str, Array]]
_LEVEL, _NMS = 0.5, 0.45


def _runner(file: Path) -> Callable[[Array], Array]:
    session = onnxruntime.InferenceSession(file)
    name = session.get_inputs()[0].name
    return lambda rows: np.concatenate([session.run(None, {name: row[None]})[0] for row in rows])


def yolox(file: Path) -> Detector:
    """Return YOLOX for 416x416 images."""
    run = _runner(file)
    cells = np.array([(x, y, s) for s in (8, 16, 32) for y, x in np.ndindex(416 // s, 416 // s)])

    def detect(images: Array) -> dict[str, Array]:
        raw = run((images[:, ::-1] * 255).round())
        centres = (raw[..., :2] + cells[:, :2]) * cells[:, 2:]
        halves = np.exp(raw[..., 2:4]) * cells[:, 2:] / 2
        boxes = np.concatenate([centres - halves, centres + halves], 2)
        return {"boxes": boxes, "scores": raw[..., 4:5] * raw[..., 5:]}

    return detect


def fastestdet(file: Path) -> Detector:
    """Return FastestDet for 352x352 images."""
    run, cells = _runner(file), np.array([(x, y) for y, x in np.ndindex(22, 22)])

    def detect(images: Array) -> dict[str, Array]:
        raw = run(images[:, ::-1].copy()).reshape(len(images), 85, -1).transpose(0, 2, 1)
        centres, halves = (cells + np.tanh(raw[..., 1:3])) / 22, 0.5 / (1 + np.exp(-raw[..., 3:5]))
        boxes = 352 * np.concatenate([centres - halves, centres + halves], 2)
        return {"boxes": boxes, "scores": raw[..., :1] ** 0.6 * raw[..., 5:] ** 0.4}

    return detect


def _found(detector: Detector, image: Array) -> list[tuple[Array, int]]:
    """Return the box and the class of each detection after NMS."""
    boxes, scores = (detector(image[None])[key][0] for key in ("boxes", "scores"))
    classes, sized = scores.argmax(1), np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]
    kept = cv2.dnn.NMSBoxesBatched(sized.tolist(), scores.max(1), classes, _LEVEL, _NMS)
    limits = image.shape[:0:-1] * 2
    return [(boxes[place].clip(0, limits), int(classes[place])) for place in kept]


def _iou(one: Array, other: Array) -> float:
    shared = (np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])).clip(0).prod()
    return float(shared / ((one[2:] - one[:2]).prod() + (other[2:] - other[:2]).prod() - shared))


def is_confirmed(detector: Detector, finding: fuzzcore.Finding) -> bool:
    """Return whether a finding whose objects have not moved is true by Armory's rule."""
    box = np.array(finding.box)
    before, after = (
        {number for other, number in _found(detector, image) if _iou(box, other) >= _LEVEL}
        for image in (finding.seed, finding.input)
    )
    if finding.kind == "appeared":
        return bool(after) and not before
    pairs = zip(finding.label["boxes"], finding.label["labels"], strict=True)
    own = {number for other, number in pairs if tuple(other) == finding.box}
    is_replaced = finding.kind != "relabelled" or bool(after - own)
    return bool(own & before - after) and is_replaced
