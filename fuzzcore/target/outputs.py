"""What a model returns: as it came (`Output`), and as its task has decoded it (`Answer`)."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fuzzcore.errors import ModelError, RunError
from fuzzcore.target.layers import Reading
from fuzzcore.util.parsing import shape_text

_NEEDS_A_TASK = (
    "For a detector or a segmenter, pass --task. For a raw output, such as a YOLO's, pass --head. "
    "`fuzzcore plugins` lists the tasks and the heads."
)
_BOXES = re.compile("box|detection", re.IGNORECASE)
_BOXES_OR_MASKS = re.compile("box|detection|(?<!attention_)(?<!padding_)mask", re.IGNORECASE)
_LEAST_PROBABILITY = 2.0**-24


class Decoded(NamedTuple):
    """What `Task.decode` makes of a model's output for one batch."""

    #: `[rows, outputs]` float32, with the same width for every input. A task with a larger output
    #: gives a summary of it, such as each class's best confidence. The seeds' scores are stored,
    #: and tell whether a model is still the same.
    scores: Tensor
    #: `[rows, ...]`: whatever else the task needs to predict and to measure margins, such as a
    #: detector's boxes. Keep its gradients.
    details: Tensor | None = None
    #: `[rows]` int64, only from a model that returns bare labels. The scores then only stand in
    #: for the labels, and guide no search.
    labels: Tensor | None = None


class Answer(NamedTuple):
    """What one model gives for a batch."""

    #: `[rows, outputs]`: the model's scores.
    scores: Tensor
    #: `[rows, outputs]`: the scores or, where those are a classifier's probabilities, what went
    #: into the softmax.
    logits: Tensor
    #: `[rows, neurons]` for each kind of reading that was asked for.
    readings: dict[Reading, Tensor]
    #: `[rows]`, from a model that returns bare labels. Its scores are then one-hot.
    labels: Tensor | None = None
    #: `[rows, ...]`: what `Task.predict` made of the output.
    predicted: Tensor = torch.empty(0)
    #: `[rows, ...]`: the task's `Decoded.details`, if it has any.
    details: Tensor | None = None
    #: `[rows]` int64, only for `Task.score` and `Task.row_scores` in `conditions`: each row's seed.
    seed_ids: Tensor | None = None


def join_answers(parts: Sequence[Answer]) -> Answer:
    """Concatenate the answers for the pieces of a batch. The result has no gradients."""

    def join(column: Sequence[Any]) -> Any:
        if isinstance(column[0], dict):
            return {name: join([readings[name] for readings in column]) for name in column[0]}
        if column[0] is None:
            return None
        return (column[0] if len(column) == 1 else torch.cat(list(column))).detach()

    return Answer._make(map(join, zip(*parts, strict=True)))


class Threshold(NamedTuple):
    """The value above which a single output means "yes"."""

    #: In the output's own units.
    threshold: float
    #: Whether the output is a probability, and not a logit.
    is_probability: bool

    def scores(self, output: Tensor) -> Tensor:
        """Return the logits of "no" and "yes".

        Args:
            output: `[rows, 1]`, as the model returned it.

        Returns:
            `[rows, 2]`. NaN and infinity stay as they are.
        """
        level = torch.full_like(output, self.threshold)
        if self.is_probability:
            # The bounds keep 0 and 1 finite, and on their own sides of any threshold.
            bounds = min(_LEAST_PROBABILITY, self.threshold / 2), 1 - _LEAST_PROBABILITY
            logits = output.clamp(*bounds).logit()
            output = logits.where(output.isfinite(), output)
            level = level.clamp(*bounds).logit()
        return torch.cat([torch.zeros_like(output), output - level], 1)


@dataclass(frozen=True)
class Output:
    """What a model returned for one batch, with the usual ways to read it."""

    #: Exactly as the model returned it: a tensor, an array, a dict, a list, or any other object.
    value: Any
    #: The number of inputs in the batch.
    rows: int
    #: What messages call the model: "the model", or "--against other.onnx".
    role: str
    #: --output: the name or position of the part that the user means, if there are several.
    key: str | None = None
    #: The shape of one of the campaign's inputs. An image has its channels first.
    shape: tuple[int, ...] = ()

    @cached_property
    def main(self) -> Any:
        """The part of `value` that holds the scores: a tensor if numeric, or else unchanged."""
        if self.key is None and isinstance(self.value, Tensor):
            return self.value
        part = self._main_part()
        is_array = isinstance(part, list | tuple) or hasattr(part, "__array__")
        if is_array and not isinstance(part, Tensor):
            with suppress(ValueError):  # Rows of different lengths make no array.
                array = np.array(part)
                if array.dtype.kind in "biuf":
                    dtype = np.float32 if array.dtype.kind == "f" else np.int64
                    return torch.from_numpy(array.astype(dtype))
        return part

    def scores(self) -> Tensor:
        """Read the main part as one row of numbers for each input.

        Returns:
            `[rows, outputs]` float32. It is a copy, since a model may reuse its buffer.

        Raises:
            RunError: The output has another form.
        """
        output = self.main
        if isinstance(output, Tensor) and not output.is_complex():
            # A model that calls `squeeze()` loses the dimension of a single output or a single row.
            is_squeezed = output.ndim < 2 and self.rows in (1, output.numel())
            if is_squeezed or _has_one_row_each(output, self.rows):
                return output.reshape(self.rows, -1).to(torch.float32, copy=True)
        raise self._unreadable(output)

    def error(self, problem: str, hint: str) -> RunError:
        """Make an error that blames the model, for `Task.decode` to raise.

        Args:
            problem: The rest of a sentence that begins with "the model", such as "has no boxes."
            hint: What the user can do about it.
        """
        return ModelError(f"{self.role} {problem}", hint)

    def _main_part(self) -> object:
        parts = _named_parts(self.value)
        if parts is None:
            if self.key not in (None, "0"):
                raise self.error("has one output only.", "Leave --output out.")
            return self.value
        listing = ", ".join(f"{key} ({_describe(part)})" for key, part in list(parts.items())[:12])
        if _is_top_k(list(parts.values()), is_chosen=self.key is not None):
            raise self.error(
                f"returns only its highest scores and their classes: {listing}.",
                "Export it without that last step, so that it returns a score for each class.",
            )
        if self.key is not None:
            choices = {str(place): part for place, part in enumerate(parts.values())} | parts
            if self.key not in choices:
                raise self.error(
                    f"has no output '{self.key}'.", f"Give --output one of: {listing}."
                )
            return choices[self.key]
        inner_keys = [key for part in parts.values() if isinstance(part, Mapping) for key in part]
        # Beside one row of logits for each input, a mask is only an extra of a classifier.
        signs = _BOXES if _has_one_row_each(parts.get("logits"), self.rows) else _BOXES_OR_MASKS
        is_named = any(signs.search(str(key)) for key in [*parts, *inner_keys])
        if is_named or _has_scored_boxes(list(parts.values())):
            raise self.error(
                f"returns boxes or masks: {listing}.",
                f"{_NEEDS_A_TASK} If one of these holds its scores, name it with --output.",
            )
        if isinstance(self.value, list) and inner_keys:  # It returns a record for each row.
            raise self._unreadable(self.value)
        if parts.keys() == {"out", "aux"}:  # In torchvision, the second serves only training.
            return parts["out"]
        if "logits" in parts or len(parts) == 1:
            return parts.get("logits", next(iter(parts.values())))
        fitting = [
            part
            for part in parts.values()
            if _has_one_row_each(part, self.rows) and "float" in str(part.dtype)
        ]
        if len(fitting) == 1:
            return fitting[0]
        are_pairs = len(fitting) == len(parts) and all(part.shape[1:] == (2,) for part in fitting)
        raise self.error(
            f"has several outputs, and it is not plain which are its scores: {listing}.",
            ("If each is the 'no' and 'yes' of a tag, pass --task multilabel. " * are_pairs)
            + "Name one with --output or, for a second model, with output=. "
            + ("" if fitting else _NEEDS_A_TASK),
        )

    def _unreadable(self, output: object) -> RunError:
        if isinstance(output, torch.nn.Module):
            return self.error(
                "takes an argument, so it was given a batch, and returned a module.",
                "Add a function of no arguments that makes the module, and name that.",
            )
        is_map = isinstance(output, Tensor) and output.ndim > 2 and len(output) == self.rows
        return self.error(
            f"returned {_describe(output)} for {self.rows} inputs.",
            "It must return a row for each input: floating-point scores or values, or one class. "
            + (_NEEDS_A_TASK if is_map else "Wrap it in a module or a function that does."),
        )


class Decoder(Protocol):
    """The part of a `Task` that an executor needs."""

    threshold: Threshold | None

    @property
    def has_classes(self) -> bool: ...

    def decode(self, output: Output) -> Decoded: ...

    def predict(self, decoded: Decoded) -> Tensor: ...


def _named_parts(output: object) -> dict[str, Any] | None:
    """Return a model's outputs by name or position, or None if it returned a single output.

    A list of numbers, of names or of rows is one output.
    """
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


def _is_top_k(parts: Sequence[object], is_chosen: bool) -> bool:
    """Return whether two outputs are falling scores and their classes, as `topk` gives them.

    Neither has a column for each class. If the user has chosen one, a single column is accepted.
    """
    tables = [part for part in parts if isinstance(part, Tensor) and part.ndim == 2]
    if len(parts) != 2 or len(tables) != 2 or tables[0].shape != tables[1].shape:
        return False
    classes, scores = sorted(tables, key=Tensor.is_floating_point)
    if classes.is_floating_point() or not scores.is_floating_point() or not scores.numel():
        return False
    if is_chosen and scores.shape[1] == 1:
        return False
    are_distinct = classes.sort(1).values.diff(dim=1).all()
    return bool(classes.max() > 1 and are_distinct and (scores.diff(dim=1) <= 0).all())


def _has_scored_boxes(parts: Sequence[object]) -> bool:
    """Return whether one output has four numbers for each of another one's scores."""
    shapes = [tuple(part.shape) for part in parts if isinstance(part, Tensor | np.ndarray)]
    return any(len(shape) > 1 and (*shape[:2], 4) in set(shapes) - {shape} for shape in shapes)


def _has_one_row_each(output: object, rows: int) -> bool:
    """Return whether this is a `[rows, outputs]` array, apart from dimensions of size 1."""
    if not isinstance(output, Tensor | np.ndarray):
        return False
    sizes = [size for size in output.shape[1:] if size != 1]
    return output.shape[:1] == (rows,) and len(sizes) <= 1 and 0 not in sizes


def _describe(value: object) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.dtype} values of shape {shape_text(tuple(value.shape))}"
    return f"a {type(value).__name__}"
