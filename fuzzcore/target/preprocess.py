"""From inputs as mutators see them to the tensor that a model takes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fuzzcore.errors import InputError
from fuzzcore.target.model import Model, Shape
from fuzzcore.util.parsing import shape_text


class Preprocessor:
    def __init__(
        self,
        model: Model,
        shape: tuple[int, ...],
        device: torch.device,
        mean: Sequence[float] | None,
        std: Sequence[float] | None,
        size: tuple[int, int] | None,
        role: str,
    ) -> None:
        if size and len(shape) != 3:
            raise InputError(f"{role} has a size, but the seeds are no images.", "Leave size= out.")
        self._seed_shape, self.device = shape, device
        self._size = None if size == shape[1:] else size
        resized = (shape[0], *size) if size else shape
        self._turns = model.takes_channels_last and len(shape) == 3
        if self._turns:
            resized = (*resized[1:], resized[0])
        #: Of one input, as the model gets it.
        self.shape = _shape_for(model.input_shape, resized, role)
        floats = (p.dtype for p in model.module.parameters() if p.is_floating_point())
        self.dtype = next(floats, torch.float32)
        self.normalise(mean, std)
        self.layout = torch.contiguous_format

    def normalise(self, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
        self.normalisation = mean, std
        self._mean, self._std = self._per_channel("--mean", mean), self._per_channel("--std", std)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._size:
            inputs = interpolate(inputs, self._size, mode="bilinear", antialias=True)
        if self._mean is not None:
            inputs = inputs - self._mean
        if self._std is not None:
            inputs = inputs / self._std
        layout = self.layout
        if self._turns:
            inputs, layout = inputs.permute(0, 2, 3, 1), torch.contiguous_format
        # Always a copy: a model may work in place, and what we store must be what it was given.
        return inputs.reshape(-1, *self.shape).to(self.dtype, memory_format=layout, copy=True)

    def _per_channel(self, flag: str, values: Sequence[float] | None) -> Tensor | None:
        if values is None:
            return None
        shape = self._seed_shape
        if len(values) not in (1, shape[0]):
            part = "channel" if len(shape) == 3 else "feature"
            raise InputError(
                f"{flag} has {len(values)} values, but the seeds have the shape "
                f"{shape_text(shape)}.",
                f"Pass one value, or one per {part} ({shape[0]}).",
            )
        # A float64 model is normalised in float64: a mean such as a Unix time would be rounded.
        dtype = torch.promote_types(self.dtype, torch.float32)
        tensor = torch.tensor(values, dtype=dtype, device=self.device)
        return tensor.view(-1, *[1] * (len(shape) - 1))


def _shape_for(declared: Shape | None, shape: tuple[int, ...], role: str) -> tuple[int, ...]:
    """The seeds' shape as the model takes it, where the order of the values is beyond doubt."""
    if declared is None:
        return shape
    if len(declared) == len(shape) and all(
        d in (None, s) for d, s in zip(declared, shape, strict=True)
    ):
        return shape
    wanted, given = [size for size in declared if size != 1], [size for size in shape if size != 1]
    is_flattened = len(given) <= 2 and wanted == [math.prod(given)]
    if wanted == given or is_flattened:
        return tuple(size or 1 for size in declared)
    hint = "Pass seeds of the model's shape, or the model that was made for these."
    if len(declared) == len(shape) == 3:
        hint += " Images are resized by --size or, for a second model, by size=."
    elif len(shape) == 3 and wanted == [math.prod(given)]:
        hint = "Save the seeds as rows, flattened in the order that the model was trained on."
    raise InputError(
        f"{role} takes inputs of shape {shape_text(declared)}, "
        f"but each seed has the shape {shape_text(shape)}.",
        hint,
    )
