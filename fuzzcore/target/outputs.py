"""What a model returns, checked and brought into one form."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fuzzcore.errors import ModelError
from fuzzcore.inputs.classes import MOST_CLASSES, Index, as_name
from fuzzcore.util.parsing import shape_text

_NOT_YET = "Detectors and segmenters are not yet supported. Fuzz a classifier or a regression."
_BOXES = re.compile("box|detection", re.IGNORECASE)
_BOXES_OR_MASKS = re.compile("box|detection|(?<!attention_)(?<!padding_)mask", re.IGNORECASE)
_LEAST_SHARE = 2.0**-24


class BinaryThreshold(NamedTuple):
    """How a classifier's single output is read: above `threshold`, it means class 1."""

    threshold: float
    is_probability: bool

    @classmethod
    def of(cls, outputs: Tensor, threshold: float | None) -> "BinaryThreshold":
        """By the outputs for the seeds."""
        is_share = not (((outputs < 0) | (outputs > 1)) & outputs.isfinite()).any()
        if threshold is None:
            return cls(0.5 if is_share else 0.0, is_share)
        return cls(threshold, is_share and 0 < threshold < 1)

    def scores(self, output: Tensor) -> Tensor:
        """`[rows, 2]` logits. NaN and infinity stay as they are."""
        level = torch.full_like(output, self.threshold)
        if self.is_probability:
            # The bounds keep 0 and 1 finite, and on their own sides of any threshold.
            bounds = min(_LEAST_SHARE, self.threshold / 2), 1 - _LEAST_SHARE
            logits = output.clamp(*bounds).logit()
            output, level = logits.where(output.isfinite(), output), level.clamp(*bounds).logit()
        return torch.cat([torch.zeros_like(output), output - level], 1)


@dataclass
class Outputs:
    role: str
    #: --output: which of several is meant.
    key: str | None = None
    cut: BinaryThreshold | None = None
    #: Whether its single floating-point output is a class number.
    are_whole: bool = False
    #: For answers that are names. New ones join them. None if classes are known by number only.
    names: list[str] | None = None
    _numbers: dict[str, int] = field(default_factory=dict)

    @property
    def has_seen_names(self) -> bool:
        return bool(self._numbers)

    def __call__(self, output: object, rows: int) -> Tensor:
        """A copy, as `[rows, outputs]` float32 scores or `[rows]` int64 labels."""
        if self.key is not None or not isinstance(output, Tensor):
            output = self._as_tensor(self.chosen(output, rows))
        if not isinstance(output, Tensor) or output.is_complex():
            raise self._unreadable(output, rows)
        if (self.are_whole or not output.is_floating_point()) and output.numel() == rows:
            return self._labels(output.reshape(rows))
        # `squeeze()` takes with it a single output's dimension, and that of a single row.
        is_squeezed = output.ndim < 2 and rows in (1, output.numel())
        if not (is_squeezed or _is_row_each(output, rows)):
            raise self._unreadable(output, rows)
        scores = output.reshape(rows, -1).to(torch.float32, copy=True)  # it may reuse its buffer
        return self.cut.scores(scores) if self.cut and scores.shape[1] == 1 else scores

    def chosen(self, output: object, rows: int) -> object:
        parts = _parts(output)
        if parts is None:
            if self.key not in (None, "0"):
                raise ModelError(f"{self.role} has one output only.", "Leave --output out.")
            return output
        shapes = ", ".join(f"{key} ({_kind_of(part)})" for key, part in list(parts.items())[:12])
        if self.key is not None:
            places = dict(zip(map(str, range(len(parts))), parts.values(), strict=True))
            if self.key not in places | parts:
                raise ModelError(
                    f"{self.role} has no output '{self.key}'.", f"Give --output one of: {shapes}."
                )
            return (places | parts)[self.key]
        inner = [key for part in parts.values() if isinstance(part, Mapping) for key in part]
        # Beside one row of logits for each input, a mask is an extra of a classifier.
        signs = _BOXES if _is_table(parts.get("logits"), rows) else _BOXES_OR_MASKS
        if any(signs.search(str(key)) for key in [*parts, *inner]):
            raise ModelError(
                f"{self.role} returns boxes or masks: {shapes}.",
                f"{_NOT_YET} If one of these holds its scores, name it with --output.",
            )
        if isinstance(output, list) and inner:  # a record for each row
            raise self._unreadable(output, rows)
        if "logits" in parts or len(parts) == 1:
            return parts.get("logits", next(iter(parts.values())))
        tensors = [part for part in parts.values() if isinstance(part, Tensor | np.ndarray)]
        scores = [part for part in tensors if "float" in str(part.dtype)]
        if len(fitting := [part for part in scores if _is_row_each(part, rows)]) == 1:
            return fitting[0]
        raise ModelError(
            f"{self.role} has several outputs, and it is not plain which are its scores: {shapes}.",
            "Name one with --output or, for a second model, with output=. "
            + ("" if fitting else _NOT_YET),
        )

    def _as_tensor(self, output: object) -> object:
        if not isinstance(output, list | tuple) and not hasattr(output, "__array__"):
            return output
        if isinstance(output, Tensor):
            return output
        try:
            array = np.array(output)
        except ValueError:  # rows of different lengths
            return output
        if array.dtype.kind in "biuf":
            return torch.from_numpy(
                array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
            )
        labels = array.ravel().tolist()
        if not all(isinstance(label, str | bytes | int) for label in labels):
            return output
        texts = (label.decode() if isinstance(label, bytes) else as_name(label) for label in labels)
        return torch.tensor([self._number(text) for text in texts], dtype=torch.int64, device="cpu")

    def _number(self, name: str) -> int:
        if name not in self._numbers:
            if fits := Index(self.names or ()).find(name):
                self._numbers[name] = fits[0]
            elif not self.names and re.fullmatch(r"\d{1,9}", name):
                self._numbers[name] = int(name)
            elif self.names is None:
                raise ModelError(
                    f"{self.role} answers with names, such as '{name}', but labels are numbers.",
                    "List the names in the order of those numbers with --classes.",
                )
            else:
                self._numbers[name] = len(self.names)
                self.names.append(name)
        return self._numbers[name]

    def _labels(self, labels: Tensor) -> Tensor:
        numbers = labels.to(torch.int64, copy=True)
        if (is_odd := (numbers != labels) | (numbers < 0) | (numbers >= MOST_CLASSES)).any():
            raise ModelError(
                f"{self.role} returned the label {labels[is_odd][0]}.",
                f"Make it number its classes from 0, up to {MOST_CLASSES - 1:,}, or return names.",
            )
        return numbers

    def _unreadable(self, output: object, rows: int) -> ModelError:
        if isinstance(output, torch.nn.Module):
            return ModelError(
                f"{self.role} takes an argument, so it was given a batch, and returned a module.",
                "Add a function of no arguments that makes the module, and name that.",
            )
        is_map = isinstance(output, Tensor) and output.ndim > 2 and len(output) == rows
        return ModelError(
            f"{self.role} returned {_kind_of(output)} for {rows} inputs.",
            "It must return a row for each input: floating-point scores or values, or one class. "
            + (_NOT_YET if is_map else "Wrap it in a module or a function that does."),
        )


def _parts(output: object) -> dict[str, Any] | None:
    """By name, if there are several outputs. A list of numbers, names or rows is one output."""
    if isinstance(output, Mapping):
        parts = {str(key): part for key, part in output.items()}
    elif isinstance(output, tuple) and hasattr(output, "_fields"):
        parts = dict(zip(output._fields, output, strict=True))
    elif isinstance(output, tuple | list) and output:
        ranks = [2 if isinstance(p, Mapping) else getattr(p, "ndim", 0) for p in output[:16]]
        if max(ranks) < (1 if isinstance(output, tuple) else 2):
            return None
        parts = {str(place): part for place, part in enumerate(output)}
    elif dataclasses.is_dataclass(output) or hasattr(output, "logits"):
        parts = dict(getattr(output, "__dict__", {})) | {"logits": getattr(output, "logits", None)}
    else:
        return None
    return {key: part for key, part in parts.items() if part is not None}


def _is_row_each(output: Any, rows: int) -> bool:
    """`[rows, outputs]`, with any number of dimensions of size 1."""
    sizes = [size for size in output.shape[1:] if size != 1]
    return output.shape[:1] == (rows,) and len(sizes) <= 1 and 0 not in sizes


def _is_table(output: object, rows: int) -> bool:
    return isinstance(output, Tensor | np.ndarray) and _is_row_each(output, rows)


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """Scores that stand in for bare labels. A label beyond `classes` has only zeros."""
    return (labels[:, None] == torch.arange(classes, device=labels.device)).float()


def _kind_of(value: object) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.dtype} values of shape {shape_text(tuple(value.shape))}"
    return f"a {type(value).__name__}"
