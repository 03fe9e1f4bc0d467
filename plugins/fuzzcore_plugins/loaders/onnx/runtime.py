"""An ONNX file run by onnxruntime, and so without gradients and without layers."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

_TYPES = {"float": "float32", "double": "float64"}


class Runtime(nn.Module):
    def __init__(self, path: Path, digest: bytes, rows: int | None) -> None:
        """`rows` are those of one call, where the file fixes them or they bear on each other.

        Raises ImportError without onnxruntime.
        """
        super().__init__()
        self._path, self._rows = path.resolve(), rows
        self._open()
        self._input = self._session.get_inputs()[0]
        kind = self._input.type.removeprefix("tensor(").removesuffix(")")
        self._type = np.dtype(_TYPES.get(kind, kind))
        # There are no weights to see, so this is how a corpus knows the model again.
        self.register_buffer("digest", torch.tensor(list(digest), dtype=torch.uint8, device="cpu"))
        # This tells fuzzcore whether the file takes values that float32 cannot hold.
        precision = torch.float64 if self._type.itemsize > 4 else torch.float32
        marker = torch.empty(0, dtype=precision, device="cpu")
        self.register_buffer("precision", marker, persistent=False)

    def _open(self) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # its errors are raised as well
        # Its idle threads would spin, and take the cores from torch's.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.intra_op_num_threads = self._threads = torch.get_num_threads()
        providers = ["CPUExecutionProvider"]
        self._session: Any = onnxruntime.InferenceSession(self._path, options, providers)

    def forward(self, inputs: Tensor) -> dict[str, Any]:
        if self._threads != torch.get_num_threads():  # --threads applies after loading
            self._open()
        host = inputs.detach().cpu()
        if self._type == np.uint8 and host.ndim == 4:  # it takes an image's levels
            host = host * 255
        host = host if self._type.kind == "f" else host.round()
        parts = [self._run(part) for part in host.split(self._rows or len(host))]
        outputs = [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]
        return {
            about.name: torch.from_numpy(output) if output.dtype.kind in "bif" else output
            for about, output in zip(self._session.get_outputs(), outputs, strict=True)
        }

    def _run(self, part: Tensor) -> list[NDArray[Any]]:
        filled = part[torch.arange(self._rows or len(part), device="cpu") % len(part)]
        feed = {self._input.name: filled.numpy().astype(self._type, order="C")}
        return [
            _by_row(output, len(filled))[: len(part)] for output in self._session.run(None, feed)
        ]


def _by_row(output: Any, rows: int) -> NDArray[Any]:
    if isinstance(output, list):  # scikit-learn's converter gives a table of classes for each row
        return np.array([[row[key] for key in sorted(row)] for row in output], np.float32)
    array = np.asarray(output, np.float32 if output.dtype == np.uint8 else None)
    return array if array.shape[:1] == (rows,) else array.reshape(rows, -1)
