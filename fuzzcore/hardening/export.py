"""The files that `harden` writes. It replaces only its own."""

import hashlib
import io
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import onnx
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from fuzzcore.errors import PLUGIN_ERRORS, InputError, describe
from fuzzcore.target.executor import Executor
from fuzzcore.target.outputs import Output
from fuzzcore.util.files import atomic_write, edited_file_error

_MARK, _OPSET = "fuzzcore harden", 17


class Files(NamedTuple):
    model: Path
    weights: Path
    checkpoint: Path

    @classmethod
    def at(cls, path: Path, originals: Sequence[Path | None], campaign: str) -> "Files":
        """`originals` are the files of the model that is hardened, for this `campaign`."""
        if path.suffix.lower() != ".onnx":
            raise InputError(f"-o {path} is not named as an ONNX file.", "Let it end in .onnx.")
        files = cls(path, path.with_suffix(".safetensors"), path.with_suffix(".checkpoint"))
        for file in filter(Path.exists, files):
            if any(own and own.exists() and own.samefile(file) for own in originals):
                raise InputError(
                    f"{file} is the model's own file, which is never overwritten.",
                    "Pass another -o.",
                )
            if (notes := _model_notes(file) if file is path else notes_of(file)) is None:
                raise InputError(
                    f"{file} exists, and was not written by `fuzzcore harden`.",
                    "Pass another -o, or delete it first.",
                )
            if file is not files.checkpoint and notes not in ("", campaign):
                raise InputError(
                    f"{file} was trained on another campaign.",
                    "Pass another -o, or delete it first.",
                )
        return files


def with_notes(model: bytes, notes: str) -> bytes:
    """An ONNX file with `notes`, and with a checksum by which an edit is noticed."""
    proto = onnx.load_from_string(model)
    proto.metadata_props.add(key=_MARK, value=f"{_checksum(proto)} {notes}")
    return bytes(proto.SerializeToString())


def _checksum(proto: onnx.ModelProto) -> str:
    return hashlib.sha256(proto.SerializeToString()).hexdigest()


def _model_notes(path: Path) -> str | None:
    """None unless `harden` wrote it. Tools that edit a model keep the name of its producer."""
    try:
        proto = onnx.load(path, load_external_data=False)
    except Exception:
        return None
    for place, entry in enumerate(proto.metadata_props):
        if entry.key == _MARK:
            checksum, _, notes = entry.value.partition(" ")
            del proto.metadata_props[place]
            if checksum != _checksum(proto):
                raise edited_file_error(path)
            return str(notes)
    return "" if proto.producer_name == _MARK else None


def notes_of(path: Path) -> str | None:
    """None unless `save_tensors` wrote it."""
    with suppress(Exception), safetensors.safe_open(path, "pt") as file:
        return str(file.metadata()[_MARK])
    return None


def save_tensors(tensors: Mapping[str, Tensor], path: Path, notes: str = "") -> None:
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(plain, {_MARK: notes}))


class Deployed(nn.Module):
    """A target with its preprocessing, behind a defence."""

    def __init__(self, target: Executor, defence: nn.Module | None = None) -> None:
        super().__init__()
        self.defence, self.model, self._target = defence or nn.Identity(), target.module, target

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = self.defence(inputs)
        if self._target.traits.opaque:
            answer = self._target.run(inputs)
            return answer.scores if answer.labels is None else answer.labels
        output = self.model(self._target.preprocess(inputs))
        scores: Tensor = Output(
            output, len(inputs), self._target.traits.role, self._target.output_key
        ).main
        scores = scores.flatten(1) if scores.ndim > 1 else scores.reshape(-1, 1)
        return scores.float() if scores.is_floating_point() else scores


def as_onnx(module: nn.Module, examples: Tensor) -> bytes:
    """With a free batch size."""
    stream, rows = io.BytesIO(), {0: "rows"}
    try:
        # With gradients, converted layers take their plain path. The newer exporter is far slower.
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            torch.onnx.export(
                module.eval(),
                (examples.clone().requires_grad_(),),
                stream,  # type: ignore[arg-type]
                input_names=["input"],
                output_names=["output"],
                dynamic_axes={"input": rows, "output": rows},
                opset_version=_OPSET,
                dynamo=False,
            )
    except PLUGIN_ERRORS as error:
        raise InputError(
            f"the model cannot be written as ONNX. {describe(error)}",
            "Pass --black-box for a denoiser alone, or export the model and fuzz that file.",
        ) from error
    proto = onnx.load_from_string(stream.getvalue())
    proto.producer_name = _MARK
    onnx.helper.strip_doc_string(proto)  # stack traces, with paths
    return bytes(proto.SerializeToString())
