"""Running an ONNX file in onnxruntime: as a black box, or as the reference for its conversion."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import fuzzcore
from fuzzcore_plugins.loaders.onnx.inputs import Input
from fuzzcore_plugins.loaders.onnx.labels import Labels
from fuzzcore_plugins.loaders.onnx.sessions import open_session

_ONNXRUNTIME, _EVALUATOR = "onnxruntime", "onnx's reference evaluator"


class Runtime(nn.Module):
    """An onnxruntime session as a torch module. It returns the file's outputs by name.

    Args:
        path: The ONNX file.
        digest: A hash of the graph and its weights, by which a corpus recognises the model.
        rows: How many rows each call of the session gets, or None for the whole batch. Set it if
            the file fixes the batch size, or if the rows of a batch affect each other.
        source: The file's input. By default it is read from the file.
        labels: The file's classes, if it has any.
        is_reference: Whether the module stands beside a conversion. The session then opens at the
            first call, and a single output is returned without its name, as the conversion does.
    """

    def __init__(
        self,
        path: Path,
        digest: bytes,
        rows: int | None,
        source: Input | None = None,
        labels: Labels | None = None,
        is_reference: bool = False,
    ) -> None:
        super().__init__()
        source = source or Input.of(onnx.load(path, load_external_data=False).graph, path)
        self._path, self._source = path.resolve(), replace(source, batch=rows)
        self._labels, self._is_reference = labels, is_reference
        #: What messages call this module.
        self.name = _ONNXRUNTIME
        self._threads: int | None = None
        self._keeps_scores = False
        if not is_reference:
            self._open()
        # The state dict has no weights, so a corpus recognises the model by this buffer.
        self.register_buffer("digest", torch.tensor(list(digest), dtype=torch.uint8, device="cpu"))
        # This buffer's type tells fuzzcore whether the file takes values that float32 cannot hold.
        precision = torch.float64 if source.dtype.itemsize > 4 else torch.float32
        marker = torch.empty(0, dtype=precision, device="cpu")
        self.register_buffer("precision", marker, persistent=False)

    def judged_by(self, classes: bool, scores: bool) -> None:
        """Leave the scores as they are if an oracle compares them. See `fuzzcore.Model`."""
        if classes and scores and self._labels and self._labels.may_disagree:
            raise fuzzcore.InputError(
                f"the label of {self._path.name} need not be the class with the highest score, "
                "so its class and its scores cannot be judged in one campaign.",
                "Run one campaign for each of the oracles.",
            )
        self._keeps_scores = scores

    def _open(self) -> None:
        """Start a session that has as many threads as torch."""
        if not self._is_reference:
            self._session = open_session(self._path, torch.get_num_threads())
        elif self.name == _ONNXRUNTIME:
            self._session, refusal = open_reference(self._path)
            if refusal:
                self.name = _EVALUATOR
                logging.getLogger("fuzzcore").info(
                    f"onnxruntime does not take {self._path.name}, so its conversion is compared "
                    f"with {_EVALUATOR}, which is slower.\n{refusal}"
                )
        if self.name == _EVALUATOR:
            self._output_names = list(self._session.output_names)
        else:
            self._output_names = [output.name for output in self._session.get_outputs()]
        self._threads = torch.get_num_threads()

    def forward(self, inputs: Tensor) -> Any:
        if self._threads != torch.get_num_threads():  # --threads applies after loading
            self._open()
        host = inputs.detach().cpu()
        parts = [self._run(part.numpy()) for part in host.split(self._source.batch or len(host))]
        columns = map(np.concatenate, zip(*parts, strict=True))
        arrays = dict(zip(self._output_names, columns, strict=True))
        if self._labels:
            arrays = self._labels.by_column(arrays, self._keeps_scores)
        outputs = {name: self._as_tensor(array) for name, array in arrays.items()}
        is_bare = self._is_reference and len(outputs) == 1
        return next(iter(outputs.values())) if is_bare else outputs

    def _run(self, part: NDArray[Any]) -> list[NDArray[Any]]:
        """Run one batch, padded with copies, and return each output without the padding."""
        filled = part[np.arange(self._source.batch or len(part)) % len(part)]
        outputs = self._session.run(None, self._source.feed(filled))
        arrays = [self._by_row(output, len(filled)) for output in outputs]
        return arrays if len(filled) == len(part) else [array[: len(part)] for array in arrays]

    def _by_row(self, output: Any, rows: int) -> NDArray[Any]:
        """Return one of the session's outputs as an array of the shape `[rows, ...]`."""
        if isinstance(output, list):  # A ZipMap gives each row a dict of probabilities.
            keys = self._labels.values if self._labels else sorted(output[0])
            return np.array([[row[key] for key in keys] for row in output], np.float32)
        array = np.asarray(output)
        if array.shape[:1] == (rows,) or array.size % rows:  # The latter has no rows at all.
            return array
        return array.reshape(rows, -1) if array.ndim else array.reshape(rows)

    def _as_tensor(self, array: NDArray[Any]) -> Any:
        """Return an output as a tensor, unless it holds text."""
        if array.dtype == np.uint8:  # A quantised file gives its scores in this type.
            return torch.from_numpy(array if self._is_reference else array.astype(np.float32))
        return torch.from_numpy(array) if array.dtype.kind in "bif" else array


def open_reference(path: Path) -> tuple[Any, str | None]:
    """Return a session that runs the file, and why onnxruntime refused the file, if it did.

    The session is then onnx's reference evaluator, which has every operator in every type.
    """
    try:
        return open_session(path, torch.get_num_threads()), None
    except Exception as error:  # onnxruntime's errors have no common base class.
        from onnx.reference import ReferenceEvaluator  # It is slow to import.

        return ReferenceEvaluator(onnx.load(path)), str(error)
