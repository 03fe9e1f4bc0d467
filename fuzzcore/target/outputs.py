"""What a model returns, checked and brought into one form."""

import torch
from torch import Tensor

from fuzzcore.errors import ModelError
from fuzzcore.units import shape_text

MOST_CLASSES = 2**16


def checked(output: object, rows: int, role: str) -> Tensor:
    """A copy, as `[rows, outputs]` float32 scores or `[rows]` int64 labels."""
    if isinstance(output, Tensor) and not output.is_complex():
        if not output.is_floating_point() and output.numel() == rows:
            return _labels(output.reshape(rows).to(torch.int64, copy=True), role)
        # `squeeze()` takes with it a single output's dimension, and that of a single row.
        is_squeezed = output.ndim < 2 and rows in (1, output.numel())
        scores = output.reshape(rows, -1) if is_squeezed else output
        if (
            scores.is_floating_point()
            and scores.ndim == 2
            and len(scores) == rows
            and scores.numel()
        ):
            return scores.to(torch.float32, copy=True)  # the model may reuse its output buffer
    raise ModelError(
        f"{role} returned {_kind_of(output)} for {rows} inputs.",
        "It must return one tensor with a row for each input: floating-point scores or values, "
        "or one whole class number. Wrap it in a module that does.",
    )


def _labels(labels: Tensor, role: str) -> Tensor:
    if (is_odd := (labels < 0) | (labels >= MOST_CLASSES)).any():
        raise ModelError(
            f"{role} returned the label {labels[is_odd][0]}.",
            f"Make it number its classes from 0, up to {MOST_CLASSES - 1:,}.",
        )
    return labels


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """Scores that stand in for bare labels. A label beyond `classes` has only zeros."""
    return (labels[:, None] == torch.arange(classes, device=labels.device)).float()


def _kind_of(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} values of shape {shape_text(tuple(value.shape))}"
    return f"a {type(value).__name__}"
