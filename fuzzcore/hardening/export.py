"""The three files that `harden` writes: the ONNX model, the trained weights and the checkpoint.

Each file has notes in its metadata, under the key "fuzzcore harden". In the model and the weights,
the notes identify the campaign. They let `harden` replace its own files and no others.
"""

import hashlib
import io
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import safetensors.torch
import torch
from torch import Tensor, nn

from fuzzcore.campaign.loading import load_model
from fuzzcore.errors import PLUGIN_ERRORS, InputError, RunError, describe, only_errors_logged
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.calls import WatchedCall
from fuzzcore.target.executor import Executor
from fuzzcore.target.outputs import Output
from fuzzcore.target.torch_state import eval_mode
from fuzzcore.target.wrapping import takes_float32
from fuzzcore.util.files import atomic_write, edited_file_error, writing_to

#: The key of the notes, and the ONNX file's producer.
_SIGNATURE = "fuzzcore harden"
_EXPORT_HINT = "Pass --black-box for a denoiser alone, or export the model and fuzz that file."


class OutputFiles(NamedTuple):
    """The paths that `harden` writes to."""

    model: Path
    weights: Path
    checkpoint: Path

    @classmethod
    def claim(cls, path: Path, originals: Sequence[Path | None], campaign: str) -> "OutputFiles":
        """Return the paths for `-o path`. Raise if a file there must not be replaced.

        Args:
            path: The ONNX file.
            originals: The files of the model that is hardened.
            campaign: The campaign's id, as the notes have it.
        """
        if path.suffix.lower() != ".onnx":
            raise InputError(f"-o {path} is not named as an ONNX file.", "Let it end in .onnx.")
        files = cls(path, path.with_suffix(".safetensors"), path.with_suffix(".checkpoint"))
        for file in filter(Path.exists, files):
            if any(each and each.exists() and each.samefile(file) for each in originals):
                raise InputError(
                    f"{file} is the model's own file, which is never overwritten.",
                    "Pass another -o.",
                )
            notes = _onnx_notes(file) if file is files.model else tensor_notes(file)
            if notes is None:
                raise InputError(
                    f"{file} exists, and was not written by `fuzzcore harden`.",
                    "Pass another -o, or delete it first.",
                )
            # `Training` checks the checkpoint's notes. Files from older releases have empty notes,
            # and are accepted.
            if file is not files.checkpoint and notes not in ("", campaign):
                raise InputError(
                    f"{file} was trained on another campaign.",
                    "Pass another -o, or delete it first.",
                )
        return files


def save_tensors(tensors: Mapping[str, Tensor], path: Path, notes: str) -> None:
    """Write a safetensors file with notes."""
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(copies, {_SIGNATURE: notes}))


def tensor_notes(path: Path) -> str | None:
    """Return the notes of a file that `save_tensors` wrote, or None for any other file."""
    with suppress(Exception), safetensors.safe_open(path, "pt") as file:
        return str(file.metadata()[_SIGNATURE])
    return None


class Deployed(nn.Module):
    """A defence, the target's preprocessing and the target's model, as one module.

    The attributes `defence` and `model` give their names to the nodes of the exported graph.
    """

    def __init__(self, target: Executor, defence: nn.Module | None = None) -> None:
        super().__init__()
        self.defence, self.model, self.target = defence or nn.Identity(), target.module, target

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `[rows, *shape]` inputs to `[rows, outputs]` scores, or to a black box's labels."""
        inputs = self.defence(inputs)
        if self.target.traits.opaque:
            answer = self.target.run(inputs)
            return answer.scores if answer.labels is None else answer.labels
        returned = self.model(self.target.preprocess(inputs))
        output = Output(returned, len(inputs), self.target.traits.role, self.target.output_key)
        scores: Tensor = output.main
        scores = scores.flatten(1) if scores.ndim > 1 else scores.reshape(-1, 1)
        return scores.float() if scores.is_floating_point() else scores


def to_onnx(
    module: nn.Module, inputs: Tensor, notes: str, registry: Registry, takes_one_row: bool = False
) -> bytes:
    """Return the bytes of an ONNX file for `module`, with `notes` inside.

    The file takes any batch size, unless `takes_one_row`.

    Raise if the export fails, or if the file and the module answer differently on some of `inputs`.
    """
    stream, rows = io.BytesIO(), [0] if takes_one_row else [0, -1, 0]
    axes = None if takes_one_row else {"input": {0: "rows"}, "output": {0: "rows"}}
    try:
        # With gradients on, layers that were converted from ONNX use only plain operations.
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            torch.onnx.export(
                module.eval(),
                (inputs[rows].requires_grad_(),),
                stream,  # type: ignore[arg-type]
                input_names=["input"],
                output_names=["output"],
                dynamic_axes=axes,
                opset_version=17,
                dynamo=False,  # The newer exporter is far slower.
            )
    except PLUGIN_ERRORS as error:
        raise InputError(
            f"the model cannot be written as ONNX. {describe(error)}", _EXPORT_HINT
        ) from error
    proto = onnx.load_from_string(stream.getvalue())
    proto.producer_name = _SIGNATURE
    _clear_doc_strings(proto)  # These hold stack traces, with the user's paths.
    proto.metadata_props.add(key=_SIGNATURE, value=f"{_checksum(proto)} {notes}")
    data = bytes(proto.SerializeToString())
    # The check uses another batch size, which shows whether the exporter has fixed the size.
    _require_same_answers(module, data, inputs[[-1, 0]], registry)
    return data


def _clear_doc_strings(message: Any) -> None:
    """Clear each `doc_string` in an ONNX message, and in the messages that it holds.

    onnx has a helper for this, but before onnx 1.24 that helper raises with protobuf 7.
    """
    for field, value in message.ListFields():
        if field.name == "doc_string":
            message.ClearField(field.name)
        elif field.message_type is not None:
            for part in value if isinstance(value, Sequence) else [value]:
                _clear_doc_strings(part)


def _require_same_answers(
    module: nn.Module, data: bytes, batch: Tensor, registry: Registry
) -> None:
    """Raise unless the ONNX file, run as its user would run it, answers as the module does."""
    with writing_to("a temporary file"), tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "hardened.onnx")
        path.write_bytes(data)
        try:
            with only_errors_logged():  # Whether the file converts is of no interest here.
                model = load_model(registry, path, None)
            loaded = model.module if model.reference is None else model.reference
            with eval_mode(loaded, batch.device), WatchedCall("the model", is_loading=True):
                outputs = (
                    Output(each(batch), len(batch), "the model") for each in (module, loaded)
                )
                expected, actual = (output.main.cpu().float() for output in outputs)
        except PLUGIN_ERRORS as error:
            raise RunError(
                f"the model does not run once it is written as ONNX. {describe(error)}",
                _EXPORT_HINT,
            ) from error
    # onnxruntime lacks some operators in float64, and so cannot run the original either.
    if getattr(loaded, "name", None) != "onnxruntime" and takes_float32(module):
        raise RunError("onnxruntime refuses the model once it is written as ONNX.", _EXPORT_HINT)
    tolerance = 1e-3 * float(expected.nan_to_num(0, 0, 0).abs().max())
    if expected.shape != actual.shape or not expected.allclose(actual, 1e-3, tolerance):
        raise RunError(
            "the model answers otherwise once it is written as ONNX, so it was not written.",
            _EXPORT_HINT,
        )


def _onnx_notes(path: Path) -> str | None:
    """Return the notes in an ONNX file that `harden` wrote, or None for any other file.

    Raise if the file was edited since. Tools that edit a model keep its metadata, so only the
    checksum shows an edit.
    """
    try:
        proto = onnx.load(path, load_external_data=False)
    except Exception:
        return None
    for position, entry in enumerate(proto.metadata_props):
        if entry.key == _SIGNATURE:
            checksum, _, notes = entry.value.partition(" ")
            del proto.metadata_props[position]
            if checksum != _checksum(proto):
                raise edited_file_error(path)
            return str(notes)
    return "" if proto.producer_name == _SIGNATURE else None


def _checksum(proto: onnx.ModelProto) -> str:
    return hashlib.sha256(proto.SerializeToString()).hexdigest()
