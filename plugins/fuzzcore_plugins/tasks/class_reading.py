"""Reading classes in the forms that they come in: one-hot labels, names, and a single output."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fuzzcore

_IF_VALUES = "If they are values that the model predicts, pass --task regression."
_MOST_PROBES = 64
#: An output that stays between 0 and this could be a probability, or a logit on a small scale.
_TINY = 1e-3


def class_numbers(labels: NDArray[Any]) -> NDArray[np.int64]:
    """Return `[seeds]` classes for `[seeds, 1]` whole numbers, or for one-hot rows."""
    values = labels.astype(np.float64)
    if values.shape[1] > 1:
        if not (np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all()):
            raise fuzzcore.InputError(
                f"the labels have {values.shape[1]} columns, and are not one-hot.",
                f"Save y as one class number per seed. {_IF_VALUES}",
            )
        return np.asarray(values.argmax(1), np.int64)
    column = values[:, 0]
    is_class = (column >= 0) & (column < 2**31) & (column == column.round())
    if not is_class.all():
        raise fuzzcore.InputError(
            f"the label of row {is_class.argmin()} is {column[is_class.argmin()]:g}, "
            "which is no class number.",
            "Number the classes from 0, or list the labels in the model's order with --classes. "
            + _IF_VALUES,
        )
    return column.astype(np.int64)


def names_in(output: object) -> list[str] | None:
    """Return a model's output as class names, or None unless it holds only texts and integers."""
    if not isinstance(output, list | tuple) and not hasattr(output, "__array__"):
        return None
    try:
        labels = np.array(output).ravel().tolist()
    except ValueError:  # Its rows have different lengths.
        return None
    if not all(isinstance(label, str | bytes | int) for label in labels):
        return None
    return [label.decode() if isinstance(label, bytes) else str(label).strip() for label in labels]


def bare_labels(labels: Tensor, output: fuzzcore.Output) -> Tensor:
    """Return a model's `[rows]` labels as int64. Raise unless they are all class numbers."""
    numbers, most = labels.to(torch.int64, copy=True), fuzzcore.ClassNames.MOST
    is_invalid = (numbers != labels) | (numbers < 0) | (numbers >= most)
    if is_invalid.any():
        raise output.error(
            f"returned the label {labels[is_invalid][0]}.",
            f"Make it number its classes from 0, up to {most - 1:,}, or return names.",
        )
    return numbers


def choose_threshold(
    model: fuzzcore.ModelProbe,
    seeds: fuzzcore.Seeds,
    outputs: Tensor,
    labels: Tensor | None,
    given: float | None,
) -> fuzzcore.Threshold:
    """Return the threshold of a single output, by deciding whether it is a probability or a logit.

    If the seeds leave that open, other valid inputs are run. If those do too, raise `InputError`.

    Args:
        model: The model.
        seeds: The seeds, from which those other inputs are made.
        outputs: `[rows, 1]`: the model's outputs for some seeds.
        labels: `[rows]`: the classes of those seeds, if they are known.
        given: The user's threshold, if there is one.
    """
    is_finite = outputs[:, 0].isfinite()
    values = outputs[is_finite, 0]
    as_logit, as_probability = fuzzcore.Threshold(0.0, False), fuzzcore.Threshold(0.5, True)
    if given is not None:
        return fuzzcore.Threshold(given, _lie_in_unit_range(values) and 0 < given < 1)
    if not _lie_in_unit_range(values):
        return as_logit
    is_above = values > as_probability.threshold
    if labels is None:
        fits_logit, fits_probability = False, bool(is_above.any() and not is_above.all())
    else:
        is_one = labels[is_finite] == 1
        gain = int((is_above == is_one).sum() - ((values > 0) == is_one).sum())
        fits_logit, fits_probability = gain < 0 and not is_above.any(), gain > 0
    if fits_probability or not len(values):
        return as_probability
    values = torch.cat([values, _extreme_outputs(model, seeds)])
    if not _lie_in_unit_range(values):
        return as_logit
    if fits_logit or 0 < values.max() < _TINY:
        raise fuzzcore.InputError(
            f"{model.role} has a single output from {values.min():.3g} to {values.max():.3g}, "
            "and it is not plain whether that is a probability or a logit.",
            "Say above which value it means class 1, with --threshold or, for a second model, "
            "with threshold=. That is 0.5 for a probability, and 0 for a logit.",
        )
    return as_probability


def _lie_in_unit_range(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _extreme_outputs(model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds) -> Tensor:
    """Return the finite outputs for random corners of the input space, where a logit is extreme."""
    count = int(min(_MOST_PROBES, 4 * model.batch_size, model.queries_left / 4))
    inputs = seeds.inputs(torch.arange(count, device=seeds.compact.device) % len(seeds))
    if not count:
        return inputs.new_empty(0)
    rng, space = torch.Generator().manual_seed(0), model.space
    is_high = (torch.rand(inputs.shape, generator=rng, device="cpu") < 0.5).to(inputs.device)
    low, high = space.bounds
    try:
        corners = space.hold(space.snap(torch.where(is_high, high, low)), inputs)
        outputs = model.run(corners).scores.flatten()
    except fuzzcore.RunError:  # The campaign will meet that crash too, and will handle it.
        return inputs.new_empty(0)
    return outputs[outputs.isfinite()]
