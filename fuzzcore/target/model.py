"""A loaded model, and how to tell whether it is the same one as before."""

import contextlib
import hashlib
import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn


@dataclass(frozen=True)
class Model:
    """What a loader returns."""

    #: Maps a batch of inputs to `[rows, outputs]` scores.
    module: nn.Module
    #: One input's shape, if the source declares it; None stands for a free dimension.
    input_shape: tuple[int | None, ...] | None = None
    #: The file that defines the model.
    file: Path | None = None
    #: Whether a row's scores are known to depend on that row alone: no chance, no state and no
    #: batch-mates. Otherwise a failure is run a second time before it is stored.
    repeatable: bool = False


class Loader(ABC):
    """One form of MODEL."""

    #: How the form is written, for messages: "FILE.onnx".
    form: str

    @abstractmethod
    def accepts(self, source: str) -> bool:
        """Whether `source` is written in this form. The file need not exist."""

    @abstractmethod
    def load(self, source: str) -> Model:
        """Load the model, or raise `InputError`."""


def weights_digest(model: Model) -> str:
    """The same for equal weights, whatever their device, memory layout and names."""
    digest = hashlib.sha256()
    for value in model.module.state_dict().values():
        # A quantised layer keeps its weights in a tuple.
        for tensor in filter(torch.is_tensor, value if isinstance(value, tuple) else [value]):
            plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
            digest.update(f"{plain.dtype}{tuple(plain.shape)}".encode())
            digest.update(plain.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def definition_digest(model: Model) -> str:
    """Changes when the model's layers or code do. Harmless edits change it too."""
    digest = hashlib.sha256(repr(model.module).encode())
    if model.file:
        with model.file.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    for layer_type in dict.fromkeys(type(layer) for layer in model.module.modules()):
        if not layer_type.__module__.startswith("torch."):
            with contextlib.suppress(OSError, TypeError):  # typed at a prompt, or compiled
                digest.update(inspect.getsource(layer_type.forward).encode())
    return digest.hexdigest()
