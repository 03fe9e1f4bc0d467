"""Reading classes in the forms that they come in: one-hot labels, names, and a single output."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fuzzcore

_IF_VALUES = "If they are values that the model predicts, pass --task regression."
_MOST_PROBES = 64
#: Soft labels are taken for classes unasked if each row's highest value is at least this.
_CLEAR_SHARE = 0.6
#: An output that stays between 0 and this could be a probability, or a logit on a small scale.
_TINY = 1e-3
#: Runtimes approximate the sigmoid, so a probability may lie this far outside 0..1.
_SIGMOID_ERROR = 2.0**-21


def class_numbers(labels: NDArray[Any], is_named: bool) -> NDArray[np.int64]:
    """Return `[seeds]` classes for `[seeds, 1]` whole numbers, or for one-hot or soft rows.

    `is_named` says that the user named the task, so that soft labels are known to be of classes.
    """
    if labels.shape[1] > 1:
        return _highest_classes(labels, is_named)
    column = labels[:, 0].astype(np.float64)
    if is_named and is_smoothed(np.c_[1 - column, column].round(6)):
        column = column.round()
    is_class = (column >= 0) & (column < 2**31) & (column == column.round())
    if not is_class.all():
        raise fuzzcore.InputError(
            f"the label of row {is_class.argmin()} is {column[is_class.argmin()]:g}, "
            "which is no class number.",
            "Number the classes from 0, or list the labels in the model's order with --classes. "
            + _IF_VALUES,
        )
    return column.astype(np.int64)


def are_shares(labels: NDArray[Any]) -> bool:
    """Return whether each of the `[seeds, columns]` rows could be the probabilities of classes."""
    return bool(labels.min() >= 0 and np.allclose(labels.sum(1, np.float64), 1, atol=1e-2))


def is_smoothed(labels: NDArray[Any]) -> bool:
    """Return whether `[seeds, columns]` rows in 0..1 each have one high value among low ones."""
    low, high = float(labels.min()), float(labels.max())
    if not (0 <= low < high <= 1 and (high > 0.5 or are_shares(labels))):
        return False
    noise = 1e-3 * (high - low)
    has_one_high = (labels > low + noise).sum(1) == 1
    return bool(has_one_high.all() and (labels.max(1) >= high - noise).all())


def _highest_classes(labels: NDArray[Any], is_named: bool) -> NDArray[np.int64]:
    """Return the class of each one-hot, smoothed or soft row. Raise unless each has a clear one."""
    classes, top = np.asarray(labels.argmax(1), np.int64), labels.max(1)
    if is_smoothed(labels):
        return classes
    problem = "are not one-hot"
    hint = f"Save y as one class number per seed. For tags, pass --task multilabel. {_IF_VALUES}"
    if labels.dtype.kind == "f" and are_shares(labels):
        is_clear = (labels >= top[:, None]).sum(1) == 1
        if not is_named:
            is_clear &= top >= _CLEAR_SHARE
        # If one column is always the highest, the rows tell no classes apart.
        if is_clear.all() and (is_named or classes.min() < classes.max()):
            fuzzcore.log.info(f"each label is the class with its row's highest value. {_IF_VALUES}")
            return classes
        if not is_clear.all():
            problem += f": row {is_clear.argmin()} has no clear class"
        if not is_named:
            hint = f"To take each row's highest class, pass --task classification. {_IF_VALUES}"
    raise fuzzcore.InputError(f"the labels have {labels.shape[1]} columns, and {problem}.", hint)


def check_class_count(classes: int) -> None:
    """Raise if the labels have too many classes for bare labels to become one-hot scores."""
    if classes > fuzzcore.ClassNames.MOST:
        raise fuzzcore.InputError(
            f"the labels go up to class {classes - 1:,}, and the limit is "
            f"{fuzzcore.ClassNames.MOST:,} classes.",
            "Number the classes from 0 without gaps.",
        )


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
        return fuzzcore.Threshold(given, lie_in_unit_range(values) and 0 < given < 1)
    if not lie_in_unit_range(values):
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
    values = torch.cat([values, extreme_outputs(model, seeds)])
    if not lie_in_unit_range(values):
        return as_logit
    if fits_logit or 0 < values.max() < _TINY:
        raise fuzzcore.InputError(
            f"{model.role} has a single output from {values.min():.3g} to {values.max():.3g}, "
            "and it is not plain whether that is a probability or a logit.",
            "Say above which value it means class 1, with --threshold or, for a second model, "
            "with threshold=. That is 0.5 for a probability, and 0 for a logit.",
        )
    return as_probability


def lie_in_unit_range(values: Tensor) -> bool:
    return bool(((values >= -_SIGMOID_ERROR) & (values <= 1 + _SIGMOID_ERROR)).all())


def extreme_outputs(model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds) -> Tensor:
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
