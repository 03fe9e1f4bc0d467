"""Running an ONNX file in onnxruntime, as a black box without gradients or layers."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

_NUMPY_TYPES = {"float": "float32", "double": "float64"}
_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"


class Runtime(nn.Module):
    """An onnxruntime session as a torch module. It returns the file's outputs by name.

    Args:
        path: The ONNX file.
        digest: A hash of the graph and its weights, by which a corpus recognises the model.
        rows: How many rows each call of the session gets, or None for the whole batch. Set it if
            the file fixes the batch size, or if the rows of a batch affect each other.

    Raises:
        ImportError: If onnxruntime is not installed.
    """

    def __init__(self, path: Path, digest: bytes, rows: int | None) -> None:
        super().__init__()
        self._path, self._rows = path.resolve(), rows
        self._open()
        self._input = self._session.get_inputs()[0]
        kind = self._input.type.removeprefix("tensor(").removesuffix(")")
        self._type = np.dtype(_NUMPY_TYPES.get(kind, kind))
        # The state dict has no weights, so a corpus recognises the model by this buffer.
        self.register_buffer("digest", torch.tensor(list(digest), dtype=torch.uint8, device="cpu"))
        # This buffer's type tells fuzzcore whether the file takes values that float32 cannot hold.
        precision = torch.float64 if self._type.itemsize > 4 else torch.float32
        marker = torch.empty(0, dtype=precision, device="cpu")
        self.register_buffer("precision", marker, persistent=False)

    def _open(self) -> None:
        """Start a session that has as many threads as torch, and by default no telemetry."""
        # onnxruntime reads this variable once, as it starts, so it need not stay set.
        was_set = _NO_TELEMETRY in os.environ
        os.environ.setdefault(_NO_TELEMETRY, "1")
        try:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.log_severity_level = 4  # Errors are raised, so they need not be logged too.
            # onnxruntime's idle threads would spin, and take the cores from torch's threads.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            options.intra_op_num_threads = self._threads = torch.get_num_threads()
            providers = ["CPUExecutionProvider"]
            self._session: Any = onnxruntime.InferenceSession(self._path, options, providers)
        finally:
            if not was_set:
                os.environ.pop(_NO_TELEMETRY, None)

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
        """Run one batch, padded to `rows` with copies, and return each output without padding."""
        filled = part[torch.arange(self._rows or len(part), device="cpu") % len(part)]
        feed = {self._input.name: filled.numpy().astype(self._type, order="C")}
        return [
            _by_row(output, len(filled))[: len(part)] for output in self._session.run(None, feed)
        ]


def _by_row(output: Any, rows: int) -> NDArray[Any]:
    """Return one of the session's outputs as an array of the shape `[rows, ...]`."""
    if isinstance(output, list):  # scikit-learn's converter gives each row a dict of probabilities.
        return np.array([[row[key] for key in sorted(row)] for row in output], np.float32)
    array = np.asarray(output, np.float32 if output.dtype == np.uint8 else None)
    return array if array.shape[:1] == (rows,) else array.reshape(rows, -1)
