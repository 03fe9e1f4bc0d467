"""Running the model of --generator, which maps codes to inputs."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fuzzcore.errors import PLUGIN_ERRORS, InputError, ModelError, describe, log
from fuzzcore.inputs.space import Space
from fuzzcore.target.calls import WatchedCall
from fuzzcore.target.executor import default_batch_size
from fuzzcore.target.model import Model
from fuzzcore.target.outputs import Output
from fuzzcore.target.reference import Reference
from fuzzcore.util.outputs import same_outputs
from fuzzcore.util.parsing import shape_text

#: The scale of the codes is unknown, so the checks draw `_TRIAL_ROWS` codes at each of these.
_TRIAL_SCALES, _TRIAL_ROWS = (0.1, 1.0, 10.0), 4
#: The number of output values by which a corpus recognises its generator.
_SAMPLE_VALUES = 256
#: A decoder may overshoot the bounds a little. Its units are wrong if over `_MOST_OUTSIDE` of its
#: values lie more than `_OVERSHOOT` of the range beyond them.
_OVERSHOOT, _MOST_OUTSIDE = 0.25, 0.1


class Generator:
    """The model of --generator, as `setup.generator`. Call `start` before anything else.

    Its rows do not count as queries.
    """

    #: The number of values in a code.
    size: int
    #: Whether gradients pass through `decode`.
    has_gradients = False

    def __init__(
        self,
        model: Model,
        space: Space,
        device: torch.device,
        name: str,
        options: dict[str, Any],
        sample: list[float],
    ) -> None:
        """Wrap a model that is in eval mode on `device`. Only fuzzcore calls this.

        Args:
            model: The generator.
            space: The seeds' space.
            device: Where codes and inputs lie.
            name: The name of the model's file.
            options: What the user wrote after that name: `mean`, `std`, `bgr` and `output`.
            sample: The `sample` that a corpus has stored, or [].
        """
        self._model, self._space, self._device, self._options = model, space, device, options
        self._name, self._role = name, f"--generator {name}"
        self._module: Callable[[Tensor], object] = model.module
        floats = (each.dtype for each in model.module.parameters() if each.is_floating_point())
        self._dtype = next(floats, torch.float32)
        self._mean, self._std = self._per_channel("mean", 0), self._per_channel("std", 1)
        #: The most rows that the model is given in one call.
        self.batch_size = default_batch_size(space.size, device)
        #: Some of its outputs for fixed codes. They show a change that the weights do not.
        self.sample = sample

    def start(self, size: int | None = None) -> None:
        """Settle the size of a code, and check that the model returns inputs like the seeds.

        Args:
            size: The number of values in a code. By default the model must say it.

        Raises:
            InputError: The model does not fit the seeds, or is not the campaign's generator.
        """
        self._code_shape = self._shape_of_code(size)
        self.size, rng = math.prod(self._code_shape), torch.Generator().manual_seed(0)
        draws = [
            scale * torch.randn(_TRIAL_ROWS, self.size, generator=rng) for scale in _TRIAL_SCALES
        ]
        codes = torch.cat(draws).to(self._device)
        try:
            with torch.no_grad():
                self._check_conversion(codes)
                outputs = self._space.to_unit(self.decode(codes))
                alone = self._space.to_unit(self.decode(codes[:1]))
        except ModelError as error:
            raise InputError(error.cause, error.hint) from error
        if not same_outputs(alone.cpu().numpy(), outputs[:1].cpu().numpy()):
            raise InputError(
                f"{self._role} answers one code differently in another call.",
                "Fix its noise, so that an input depends only on its own code.",
            )
        self._check_range(outputs)
        self._check_sample(outputs[: 2 * _TRIAL_ROWS].flatten().nan_to_num(0, 0, 0), rng)
        with suppress(ModelError, RuntimeError), torch.enable_grad():
            outputs = self.decode(codes.requires_grad_())
            (gradient,) = torch.autograd.grad(outputs.square().sum(), codes)
            self.has_gradients = bool(gradient.nan_to_num().any())

    def decode(self, codes: Tensor) -> Tensor:
        """Return the inputs that some codes stand for, with their graph if there are gradients.

        Args:
            codes: `[rows, size]`.

        Returns:
            `[rows, *shape]` in the seeds' units. They are neither clipped nor rounded.

        Raises:
            RunError: The model raised, or returned something else.
        """
        outputs = torch.cat([self._run(batch) for batch in codes.split(self.batch_size)])
        if self._options.keys() & {"mean", "std"}:
            outputs = outputs * self._std + self._mean
        return outputs.flip(1) if self._options.get("bgr") else outputs

    def _per_channel(self, key: str, default: float) -> Tensor:
        """Return the option `mean` or `std`, shaped to broadcast over `[rows, *shape]`."""
        values, shape = self._options.get(key, [default]), self._space.shape
        if len(values) not in (1, shape[0]):
            raise InputError(
                f"{self._role} has {len(values)} values in {key}=, and a seed is {self._space}.",
                f"Give one value, or {shape[0]}.",
            )
        return torch.tensor(values, device=self._device).view(-1, *[1] * (len(shape) - 1))

    def _shape_of_code(self, size: int | None) -> tuple[int, ...]:
        """Return the shape in which the model takes one code, such as `(N,)` or `(N, 1, 1)`."""
        declared = self._model.input_shape or (None,)
        if all(declared):
            shape = tuple(side or 1 for side in declared)
            if math.prod(shape) == self._space.size and math.prod(shape) not in shape:
                raise InputError(
                    f"{self._role} takes inputs of {shape_text(shape)}, and not codes.",
                    "If it is a whole autoencoder, name its decoder alone.",
                )
            if size not in (None, math.prod(shape)):
                raise InputError(
                    f"{self._role} takes codes of {math.prod(shape)} values, and not of {size}.",
                    "Leave size= out.",
                )
            return shape
        layers = (m for m in self._model.module.modules() if list(m.parameters(recurse=False)))
        first = next(layers, None)
        if isinstance(first, nn.ConvTranspose2d):
            # A DCGAN takes a code as one pixel, unless its own `forward` reshapes the code.
            self._code_shape = (size or first.in_channels, 1, 1)
            with suppress(ModelError), torch.no_grad():
                self._run(torch.zeros(2, self._code_shape[0], device=self._device))
                return self._code_shape
        if size := size or getattr(first, "in_features", getattr(first, "in_channels", None)):
            return (size, *[1] * (len(declared) - 1))
        raise InputError(
            f"{self._role} does not say how many values a code has.",
            "Give the mutator the option size=N.",
        )

    def _check_conversion(self, codes: Tensor) -> None:
        """Go on with the model as its user runs it, if its conversion to torch differs."""
        if self._model.reference is not None:
            reference = Reference(self._model.reference)
            with WatchedCall(self._role), suppress(Exception):  # `decode` reports it.
                reference.compare(self._model.module, self._as_taken(codes))
            if reference.difference:
                self._module = reference
                log.warning(
                    f"the conversion of {self._role} to torch {reference.difference}.\n"
                    f"It goes on through {reference.name}, without gradients."
                )

    def _check_range(self, outputs: Tensor) -> None:
        """Refuse outputs in other units. A table's are not checked, as its bounds may be tight."""
        if self._space.features or self._options.keys() & {"mean", "std"}:
            return
        outputs = outputs.nan_to_num(0)
        low, high = float(outputs.min()), float(outputs.max())
        is_outside = (outputs - 0.5).abs() > 0.5 + _OVERSHOOT
        shares = is_outside.reshape(len(_TRIAL_SCALES), -1).float().mean(1)
        is_tanh = -1 <= low < -0.5 and high <= 1
        if is_tanh or shares.min() > _MOST_OUTSIDE:
            start = f"--generator {self._name}"
            raise InputError(
                f"{self._role} returns values from {low:.3g} to {high:.3g}, "
                f"and a seed is {self._space}.",
                f"Say how to convert them. For -1 to 1, write {start},mean=0.5,std=0.5\n"
                "For 0 to 255, write std=1/255 there. To clip them as they are, write std=1.",
            )

    def _check_sample(self, values: Tensor, rng: torch.Generator) -> None:
        """Set `sample` from these outputs, or compare them with the one that was stored."""
        places = torch.randperm(len(values), generator=rng)[:_SAMPLE_VALUES]
        sample = [round(value, 4) for value in values.cpu()[places].tolist()]
        if self.sample and not same_outputs(sample, self.sample):
            raise InputError(
                f"{self._role} gives other outputs than when the campaign began.",
                "Restore it as it was then, or start a new campaign with `run`.",
            )
        self.sample = self.sample or sample

    def _as_taken(self, codes: Tensor) -> Tensor:
        """Return a copy of the codes in the model's own shape and type. It may work in place."""
        return codes.reshape(-1, *self._code_shape).to(self._dtype, copy=True)

    def _run(self, codes: Tensor) -> Tensor:
        """Run one batch, and return the output as `[rows, *shape]`."""
        batch, shape = self._as_taken(codes), self._space.shape
        try:
            with WatchedCall(self._role):
                value = self._module(batch)
        except PLUGIN_ERRORS as error:
            raise ModelError(
                f"{self._role} raised on codes of {shape_text(tuple(batch.shape))}. "
                + describe(error),
                "It must take a batch of codes and nothing else. If they have another size, give "
                "the mutator the option size=N.",
            ) from error
        output = Output(value, len(codes), self._role, self._options.get("output")).main
        if isinstance(output, Tensor):
            output = output.to(self._device, torch.float32, copy=True)
            if _long_axes(output.shape) == _long_axes((len(codes), *shape)):
                return output.reshape(-1, *shape)
            if self._space.kind == "image":
                if output.shape == (len(codes), *shape[1:], shape[0]):
                    return output.movedim(3, 1)
                # A flat image has only one likely order if it has one channel.
                if shape[0] == 1 and output.shape == (len(codes), self._space.size):
                    return output.reshape(-1, *shape)
        got = shape_text(tuple(output.shape)) if isinstance(output, Tensor) else "no array"
        raise ModelError(
            f"{self._role} returns {got} for {len(codes)} codes, and a seed is {self._space}.",
            "Make it return one input of the seeds' shape for each code.",
        )


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]
