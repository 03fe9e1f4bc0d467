"""From inputs as mutators see them to the tensor that a model takes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fuzzcore.errors import InputError
from fuzzcore.inputs.space import EIGHT_BIT, Space
from fuzzcore.target.model import Model, Shape
from fuzzcore.target.table_inputs import column_order
from fuzzcore.util.parsing import shape_text

#: The mean and the standard deviation: one value, one for each channel or feature, or None.
Normalisation = tuple[Sequence[float] | None, Sequence[float] | None]


class Preprocessor:
    """Resizes, normalises, reshapes and casts a batch for one model."""

    def __init__(
        self,
        model: Model,
        space: Space,
        device: torch.device,
        mean: Sequence[float] | None,
        std: Sequence[float] | None,
        bgr: bool,
        size: tuple[int, int] | None,
        role: str,
    ) -> None:
        """Without `mean` or `std`, the model's own apply. Images are resized to `size`.

        With `bgr`, red and blue are swapped first, so `mean` and `std` are in the model's order.
        """
        is_image, bgr = space.kind == "image", bgr or model.bgr
        if size and not is_image:
            raise InputError(f"{role} has a size, but the seeds are no images.", "Leave size= out.")
        if bgr and not (is_image and space.shape[0] == 3):
            raise InputError(
                f"{role} is to get blue first, but each seed is {space}.",
                "Pass images with three channels."
                if model.bgr
                else "Leave --bgr out. It is for images with three channels.",
            )
        self._space, self.device, self.bgr = space, device, bgr
        self._size = None if size == space.shape[1:] else size
        resized = (space.shape[0], *size) if size else space.shape
        self._columns = column_order(model, space, role)
        if self._columns:
            resized = (len(self._columns),)
        self._moves_channels_last = is_image and model.takes_channels_last
        if self._moves_channels_last:
            resized = (*resized[1:], resized[0])
        #: The shape of one input, as the model gets it.
        self.shape = _shape_for(model.input_shape, resized, is_image, role)
        #: Whether the model gets images with all of their dimensions, and not flattened ones.
        self.gives_images = is_image and len(self.shape) == len(space.shape)
        #: Whether the model gets whole numbers.
        self.takes_integers = model.integer_range is not None
        floats = (p.dtype for p in model.module.parameters() if p.is_floating_point())
        self.dtype = next(floats, torch.float32)
        self.layout = torch.contiguous_format
        self._integer_range = model.integer_range
        self._normalise(model.mean if mean is None else mean, model.std if std is None else std)
        #: Whether the normalisation is the one that the model came with.
        self.has_own_normalisation = any(self.normalisation) and self.normalisation == (
            model.mean,
            model.std,
        )
        if model.integer_range and space.kind != "signal":  # A signal's bounds are not known.
            self._require_integers(*model.integer_range, role)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.bgr:
            inputs = inputs.flip(1)
        if self._size:
            inputs = interpolate(inputs, self._size, mode="bilinear", antialias=True)
        inputs = self._normalised(inputs)
        if self._columns:
            inputs = inputs[:, self._columns]
        if self._integer_range:
            inputs = inputs + (inputs.round() - inputs).detach()  # The gradient passes unchanged.
        layout = self.layout
        if self._moves_channels_last:
            inputs, layout = inputs.permute(0, 2, 3, 1), torch.contiguous_format
        # This is always a copy: a model may work in place, and we store what it was given.
        return inputs.reshape(-1, *self.shape).to(self.dtype, memory_format=layout, copy=True)

    @contextmanager
    def normalising(self, normalisation: Normalisation) -> Iterator[None]:
        """Use another mean and standard deviation within the block."""
        before = self.normalisation
        self._normalise(*normalisation)
        try:
            yield
        finally:
            self._normalise(*before)

    def _normalise(self, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
        self.normalisation: Normalisation = mean, std
        self._mean, self._std = self._per_channel("--mean", mean), self._per_channel("--std", std)
        # Whole numbers cannot hold data in 0..1, so such a model gets the levels 0..255.
        takes_levels = self._integer_range is not None and self._integer_range[1] > 1
        is_scaled = self._space.kind == "image" or self._space.levels is not None
        self._to_levels = takes_levels and is_scaled and min(std or [1]) >= 1

    def _normalised(self, inputs: Tensor) -> Tensor:
        if self._mean is not None:
            inputs = inputs - self._mean
        if self._std is not None:
            inputs = inputs / self._std
        return inputs * EIGHT_BIT if self._to_levels else inputs

    def _require_integers(self, least: int, most: int, role: str) -> None:
        """Refuse seeds whose values a model of whole numbers in this range would not get."""
        space = self._space
        names = [feature.name for feature in space.features or ()]
        if space.kind == "table" and not space.levels and self._std is None:
            whole = [False] if space.whole is None else space.whole.tolist()
            if not all(whole):
                column = f"the column '{names[whole.index(False)]}'" if names else "each seed"
                raise InputError(
                    f"{role} takes whole numbers, but {column} may hold fractions.",
                    'Save whole numbers, or give that column the type "integer" in --features.',
                )
        ones = torch.ones((1, *space.shape), device=self.device)
        low, high = (self._normalised(ones * bound).round()[0] for bound in space.bounds)
        outside = ((low < least) | (high > most)).flatten().nonzero().flatten().tolist()
        if outside:
            column = f"the column '{names[outside[0]]}'" if names else "each seed"
            ends = (f"{end.flatten()[outside[0]]:.0f}" for end in (low, high))
            raise InputError(
                f"{role} takes whole numbers from {least} to {most}, "
                f"but {column} would reach it as {' to '.join(ends)}.",
                "Narrow its bounds with --features."
                if names
                else "Bring it into that range: --mean 128/255 --std 1/255 gives -128 to 127.",
            )

    def _per_channel(self, flag: str, values: Sequence[float] | None) -> Tensor | None:
        if values is None:
            return None
        shape = self._space.shape
        if len(values) not in (1, shape[0]):
            part = "feature" if self._space.kind == "table" else "channel"
            raise InputError(
                f"{flag} has {len(values)} values, but the seeds have the shape "
                f"{shape_text(shape)}.",
                f"Pass one value, or one per {part} ({shape[0]}).",
            )
        # A float64 model is normalised in float64: a mean such as a Unix time would be rounded.
        dtype = torch.promote_types(self.dtype, torch.float32)
        tensor = torch.tensor(values, dtype=dtype, device=self.device)
        return tensor.view(-1, *[1] * (len(shape) - 1))


def _shape_for(
    declared: Shape | None, shape: tuple[int, ...], is_image: bool, role: str
) -> tuple[int, ...]:
    """Return the seeds' `shape` in the form that the model has `declared`.

    Dimensions of size 1 may be added or dropped, and a grey image may be flattened. Anything else
    raises `InputError`, since the order of the values would be a guess.
    """
    if declared is None:
        return shape
    has_same_rank = len(declared) == len(shape)
    if has_same_rank and all(d in (None, s) for d, s in zip(declared, shape, strict=True)):
        return shape
    wanted, given = [size for size in declared if size != 1], [size for size in shape if size != 1]
    is_flattened = wanted == [math.prod(given)]
    if len(wanted) == len(given) and all(
        w in (None, g) for w, g in zip(wanted, given, strict=True)
    ):
        sizes = iter(given)
        return tuple(1 if size == 1 else next(sizes) for size in declared)
    if is_flattened and len(given) <= 2:
        return tuple(size or 1 for size in declared)
    hint = "Pass seeds of the model's shape, or the model that was made for these."
    if is_image and has_same_rank:
        hint += " Images are resized by --size or, for a second model, by size=."
    elif is_image and is_flattened:
        hint = "Save the seeds as rows, flattened in the order that the model was trained on."
    raise InputError(
        f"{role} takes inputs of shape {shape_text(declared)}, "
        f"but each seed has the shape {shape_text(shape)}.",
        hint,
    )
