"""A loaded model, and how to tell whether it is the same one as before."""

import contextlib
import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fuzzcore.inputs.features import Feature
from fuzzcore.inputs.images import Fit
from fuzzcore.target.code_files import code_digests

#: None stands for a free dimension.
Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Model:
    """What a loader returns."""

    #: Maps a batch of inputs to scores, values or labels.
    module: nn.Module
    #: One input's shape, if the source declares it.
    input_shape: Shape | None = None
    #: The file that defines the model.
    file: Path | None = None
    #: Whether a row's scores are known to depend on that row alone: no chance, no state and no
    #: batch-mates. Otherwise a failure is run a second time before it is stored.
    repeatable: bool = False
    _: KW_ONLY
    #: Whether it has neither gradients nor layers to see.
    black_box: bool = False
    #: Its own preprocessing and class names. The user's flags take their place.
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    fit: Fit = field(default_factory=Fit)
    classes: Sequence[str] | None = None
    #: Its features, where it knows their bounds.
    features: Sequence[Feature] | None = None

    @property
    def takes_channels_last(self) -> bool:
        shape = self.input_shape or ()
        return len(shape) == 3 and shape[2] in (1, 3, 4) and shape[0] not in (1, 3, 4)

    def likely_shape(self) -> Shape | None:
        """One input's shape, channels first: as it is declared, or as the first layer suggests."""
        if (shape := self.input_shape) is not None:
            return (shape[2], *shape[:2]) if self.takes_channels_last else shape
        first = next((m for m in self.module.modules() if list(m.parameters(recurse=False))), None)
        if isinstance(first, nn.Conv2d):
            return first.in_channels, None, None
        return (first.in_features,) if isinstance(first, nn.Linear) else None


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

    def load_for(self, source: str, weights: Mapping[str, Any]) -> Model:
        """The same, in sizes that fit this state dict, which is then loaded into it."""
        return self.load(source)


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
    """Changes when the model's layers or any of its code do. Harmless edits change it too."""
    digest = hashlib.sha256(repr(model.module).encode())
    if model.file:
        with model.file.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    for layer_type in dict.fromkeys(type(layer) for layer in model.module.modules()):
        if not layer_type.__module__.startswith("torch."):
            with contextlib.suppress(OSError, TypeError):  # typed at a prompt, or compiled
                digest.update(inspect.getsource(layer_type.forward).encode())
    digest.update(b"".join(code_digests(model.module, model.file)))
    return digest.hexdigest()
