"""Comparing a converted model with its reference: the model as its user runs it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fuzzcore.errors import PLUGIN_ERRORS, describe, is_out_of_memory
from fuzzcore.util.parsing import shape_text

#: What rounding may do to an output, as a share of the largest value that the output has had.
_ROUNDING = 5e-4
#: Runtimes approximate sigmoid and tanh with about this error, however small the result is.
_LEAST_ERROR = 3e-7


class Reference:
    """A `Model.reference`, and what comparing it with the conversion has shown."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        #: What messages call the reference.
        self.name = str(getattr(module, "name", "its reference"))
        #: The first difference that was seen, as the rest of a sentence about the conversion.
        self.difference: str | None = None
        #: The usual size of each output, from the first batch. A later row may be near zero.
        self._scales: dict[str, float] = {}

    def __call__(self, batch: Tensor) -> Any:
        """Return the reference's output for a preprocessed batch, on that batch's device."""
        output = self.module(batch)
        parts = {
            name: part.to(batch.device) if isinstance(part, Tensor) else part
            for name, part in _by_name(output).items()
        }
        return parts if isinstance(output, Mapping) else parts[""]

    def compare(self, conversion: nn.Module, batch: Tensor) -> Any:
        """Run a preprocessed batch on both models, and record a difference if there is one.

        Returns:
            The conversion's output or, once the two have differed, the reference's.

        Raises:
            Exception: Whatever the reference raises.
        """
        if self.difference:
            return self(batch)
        try:
            ours = conversion(batch.clone())  # It may work in place.
        except PLUGIN_ERRORS as error:
            if is_out_of_memory(error):
                raise
            theirs = self(batch)
            self.difference = f"raises {describe(error)} where {self.name} answers"
            return theirs
        try:
            theirs = self(batch)
        except PLUGIN_ERRORS as error:
            if not is_out_of_memory(error):
                self.difference = f"answers where {self.name} raises {describe(error)}"
            raise
        self.difference = self._difference(_by_name(ours), _by_name(theirs))
        return theirs if self.difference else ours

    def _difference(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
        """Say how the outputs of one batch differ by more than rounding, or return None."""
        if ours.keys() != theirs.keys():
            return f"has other outputs than {self.name}"
        for name, part in theirs.items():
            actual, expected = _as_array(ours[name]), _as_array(part)
            if actual.shape != expected.shape:
                shapes = shape_text(actual.shape), shape_text(expected.shape)
                return f"returns {shapes[0]} values where {self.name} returns {shapes[1]}"
            if expected.dtype.kind != "f":
                if not np.array_equal(actual, expected):
                    return f"gives other labels than {self.name}"
            elif gap := self._gap(name, actual, expected):
                return f"answers otherwise than {self.name}, by up to {gap:.2g}"
        return None

    def _gap(self, name: str, actual: np.ndarray, expected: np.ndarray) -> float:
        """Return the largest difference that rounding cannot explain, or 0."""
        actual, expected = (np.atleast_1d(each).astype(np.float64) for each in (actual, expected))
        sizes = np.nan_to_num(np.abs(expected), nan=0, posinf=0)
        sizes = sizes.max(tuple(range(1, sizes.ndim)), keepdims=True, initial=0)
        scale = self._scales.setdefault(name, float(sizes.mean()))
        allowed = _ROUNDING * np.maximum(sizes, scale) + _LEAST_ERROR
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.abs(actual - expected), nan=np.inf, posinf=np.inf)
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        return float(gaps[~is_same & (gaps > allowed)].max(initial=0))


def _by_name(output: Any) -> dict[str, Any]:
    return dict(output) if isinstance(output, Mapping) else {"": output}


def _as_array(part: Any) -> np.ndarray:
    return part.detach().cpu().numpy() if torch.is_tensor(part) else np.asarray(part)
