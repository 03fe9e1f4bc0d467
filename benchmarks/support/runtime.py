"""A second opinion on a model's answers, from onnxruntime."""

import csv
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

import fuzzcore


def onnx_classifier(model: Path) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """Return a function from a batch of inputs to the classes that onnxruntime gives them."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    name = session.get_inputs()[0].name
    return lambda inputs: session.run(None, {name: inputs.astype(np.float32)})[0].argmax(1)


def export_onnx(module: nn.Module, shape: tuple[int, ...], file: Path) -> None:
    """Write a module as an ONNX file with a free batch size. `shape` is that of one input."""
    with warnings.catch_warnings(action="ignore"):  # the newer exporter needs another package
        torch.onnx.export(
            module,
            (torch.rand(2, *shape),),
            file,
            input_names=["input"],
            output_names=["output"],
            dynamic_axes={"input": {0: "rows"}, "output": {0: "rows"}},
            opset_version=17,
            dynamo=False,
        )


def pngs_that_hold(corpus: Path, model: Path, mean: Any = 0.0, std: Any = 1.0) -> int:
    """Export a corpus as PNGs, and count those that get their wrong class on onnxruntime."""
    folder, classify = corpus.with_name("exported"), onnx_classifier(model)
    if not fuzzcore.export(corpus, folder):
        return 0
    count = 0
    for row in csv.DictReader((folder / "index.csv").read_text("utf-8").splitlines()):
        pixels = np.atleast_3d(
            np.asarray(cv2.imread(str(folder / row["file"]), cv2.IMREAD_UNCHANGED))
        )
        inputs = ((pixels[..., ::-1] / 255 - mean) / std).transpose(2, 0, 1)
        count += classify(inputs[None])[0] == int(row["predicted"]) != int(row["label"])
    return int(count)
