"""Reading a segmenter's output: its layout, its size, and the meaning of its numbers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate

import fuzzcore
from fuzzcore_plugins.tasks import clear_change
from fuzzcore_plugins.tasks.segmentation.masks import MOST_CLASSES
from fuzzcore_plugins.tasks.segmentation.pixel_logits import (
    PixelLogits,
    details_of,
    details_of_mask,
)

Scores = Literal["auto", "logits", "probabilities"]
Channels = Literal["auto", "first", "last"]
#: A row's scores end with `LEADS` summaries of the winner's lead: these quantiles, its mean in
#: each cell of a grid with this many on a side, and its mean over all.
_QUANTILES, _GRID = (0.002, 0.016, 0.125), 8
LEADS = len(_QUANTILES) + _GRID**2 + 1
#: The classes of a bare mask, if no names tell. 255 would more likely be a binary mask's "yes".
_BARE_CLASSES = 255
_MOST_STRIDE = 32
#: Beyond this lead, runtimes round a probability so differently that its logit cannot be compared.
_SATURATED = 6
#: What rounding may do to a probability, and to a sum of them.
_ROUNDING, _SUM_ROUNDING = 1e-3, 0.02
#: Rows are resized and reduced in groups of about this many values, to save memory.
_GROUP_VALUES = 2**24
_LEAST_FLOAT = torch.finfo(torch.float32).tiny
_FORMS = (
    "It must return [rows, classes, height, width] scores, or a mask of [rows, height, width]. "
    "If another of its outputs has those, name that with --output."
)


class Reading(NamedTuple):
    """What a model's numbers mean. It is learnt from the seeds."""

    classes: int
    are_probabilities: bool
    #: Whether they say only which class wins, as whole numbers and scores of just 0 and 1 do.
    is_bare: bool


class OutputReader:
    """Decodes one model's outputs. Until `settle`, it goes by all that it has seen so far."""

    def __init__(self, options: fuzzcore.TaskOptions, scores: Scores, channels: Channels) -> None:
        self._options, self._scores, self._channels = options, scores, channels
        self.reading, self.is_settled = Reading(0, False, False), False
        #: Whether the reading has changed, so that some earlier output was decoded wrongly.
        self.has_changed = False
        self._low, self._high, self._is_single = math.inf, -math.inf, False
        self._add_up = self._are_hard = True

    def decode(self, output: fuzzcore.Output) -> fuzzcore.Decoded:
        """Return the details, and as scores each channel's mean and the `LEADS`."""
        planes = _planes(output, self._channels)
        is_mask = planes.shape[1] == 1 and not planes.is_floating_point()
        planes, size = planes.float(), output.shape[1:]
        if not self.is_settled:
            reading = self._learn(planes.detach(), is_mask, output)
            self.has_changed |= self.reading.classes > 0 and reading != self.reading
            self.reading = reading
        if is_mask:
            details, means = self._read_mask(planes, output)
        else:
            rows = max(1, _GROUP_VALUES // (planes.shape[1] * math.prod(size)))
            details = torch.cat([details_of(self._logits(p, size)) for p in planes.split(rows)])
            means = planes.mean((2, 3))
        scores = torch.cat([means, self._summary_of_leads(details)], 1)
        # The labels only tell the engine that these scores cannot guide a search.
        return fuzzcore.Decoded(scores, details, means.argmax(1) if self.reading.is_bare else None)

    def settle(self, role: str) -> None:
        """Keep the present reading. Raise `InputError` if what was seen leaves it open."""
        was_settled, self.is_settled = self.is_settled, True
        is_plain = self.reading.are_probabilities or self.reading.is_bare or self._low < 0
        if was_settled or is_plain or self._scores != "auto" or self._low > self._high:
            return
        if self._is_single and self._high > 1 + _ROUNDING:
            raise fuzzcore.InputError(
                f"{role} has one channel from {self._low:.3g} to {self._high:.3g}, which looks "
                "like neither probabilities nor logits.",
                "Make it return probabilities from 0 to 1, or class numbers as integers. If they "
                "are logits, pass --task segmentation:scores=logits.",
            )
        if not self._is_single and self._high <= 1 + _ROUNDING:
            raise fuzzcore.InputError(
                f"the scores of {role} lie from 0 to 1, and a pixel's do not add up to 1. They may "
                "be masks that overlap.",
                "If the highest is the pixel's class, pass --task segmentation:scores=probabilities"
                " or scores=logits. Otherwise make it return the one channel to test.",
            )

    def _learn(self, planes: Tensor, is_mask: bool, output: fuzzcore.Output) -> Reading:
        """Take in a batch of outputs, and return the reading that fits all so far."""
        channels, threshold = planes.shape[1], self._options.threshold
        if threshold is not None and (is_mask or channels > 1):
            problem = "returns class numbers" if is_mask else f"has {channels:,} channels"
            raise output.error(f"{problem}, and --threshold is for one of scores.", "Leave it out.")
        if channels > MOST_CLASSES:
            raise output.error(f"has {channels:,} classes.", f"The limit is {MOST_CLASSES:,}.")
        if is_mask:
            return Reading(
                max(2, len(self._options.classes.names or ()) or _BARE_CLASSES), False, True
            )
        self._is_single = channels == 1
        if len(valid := planes[planes.isfinite().flatten(1).all(1)]):
            self._low = min(self._low, float(valid.min()))
            self._high = max(self._high, float(valid.max()))
            self._are_hard &= bool(((valid == 0) | (valid == 1)).all())
            sums = valid.sum(1)
            self._add_up &= any(
                (sums / total - 1).abs().max() < _SUM_ROUNDING for total in (1, 100)
            )
        are_probabilities = self._low >= -_ROUNDING and self._add_up
        if self._is_single:
            are_probabilities = self._low >= -_ROUNDING and self._high <= 1 + _ROUNDING
            are_probabilities &= threshold is None or 0 < threshold < 1
        if self._scores != "auto":
            are_probabilities = self._scores == "probabilities"
        if are_probabilities and threshold is not None and not 0 < threshold < 1:
            raise fuzzcore.InputError(
                f"--threshold is {threshold:g}, and the scores are probabilities.",
                "Pass a value between 0 and 1.",
            )
        return Reading(max(2, channels), are_probabilities, self._are_hard and are_probabilities)

    def _logits(self, planes: Tensor, size: Sequence[int]) -> Tensor:
        """Return `[rows, classes, height, width]` logits at the input's size."""
        if planes.shape[2:] != tuple(size):
            planes = interpolate(planes, tuple(size), mode="bilinear")
        are_probabilities, threshold = self.reading.are_probabilities, self._options.threshold
        if planes.shape[1] > 1:
            return planes.clamp(min=_LEAST_FLOAT).log() if are_probabilities else planes
        level = 0.5 * are_probabilities if threshold is None else threshold
        if are_probabilities:
            planes, level = clear_change.as_logits(planes), clear_change.logit(level)
        return torch.cat([torch.zeros_like(planes), planes - level], 1)

    def _summary_of_leads(self, details: Tensor) -> Tensor:
        """Return `[rows, LEADS]`."""
        leads = PixelLogits.of(details).leads()[0]
        if self.reading.are_probabilities:
            leads = leads.clamp(max=_SATURATED)
        cells = adaptive_avg_pool2d(leads.unflatten(1, details.shape[-2:]), _GRID).flatten(1)
        ranks = [int(share * leads.shape[1]) for share in _QUANTILES]
        lowest = np.sort(leads.detach().cpu().numpy(), 1)[:, ranks]  # NumPy sorts far faster.
        # The engine tests the gradient of the last score, so that depends on every pixel.
        return torch.cat([torch.from_numpy(lowest).to(cells), cells, cells.mean(1, True)], 1)

    def _read_mask(self, planes: Tensor, output: fuzzcore.Output) -> tuple[Tensor, Tensor]:
        """Return the details of `[rows, 1, height, width]` classes, and each class's share."""
        count = self.reading.classes
        if len(invalid := planes[(planes < 0) | (planes >= count)]):
            raise output.error(
                f"returned a mask with the value {invalid[0]:.0f}, and its classes are 0 to "
                f"{count - 1}.",
                "Make it return class numbers, such as 0 and 1 for a binary mask, or floating-point"
                " scores. If it has more classes, list them with --classes.",
            )
        areas = torch.stack([row.flatten().long().bincount(minlength=count) for row in planes])
        resized = interpolate(planes, output.shape[1:], mode="nearest-exact")
        return details_of_mask(resized), areas.float() / planes[0].numel()


def _planes(output: fuzzcore.Output, channels: Channels) -> Tensor:
    """Return the output as `[rows, channels, height, width]`, in its own size and type."""
    if len(output.shape) != 3:
        raise fuzzcore.InputError(
            "the task segmentation is for images, and the seeds are none.",
            "Save them as image files, or as NxHxW or NxHxWxC.",
        )
    part = _main_part(output)
    if not isinstance(part, Tensor) or part.is_complex():
        raise output.error(f"returned a {type(part).__name__}.", _FORMS)
    # A model that calls `squeeze()` loses the dimension of a single row.
    planes = part[None] if output.rows == 1 and part.ndim > 1 and len(part) > 1 else part
    forms = {}
    if planes.ndim == 3:
        forms = {channels: planes[:, None]}
    elif planes.ndim == 4:
        forms = {"first": planes, "last": planes.permute(0, 3, 1, 2)}
    fitting = [
        form
        for name, form in forms.items()
        if channels in ("auto", name) and _fits(form.shape[2:], output.shape[1:])
    ]
    fitting = [form for form in fitting if form.shape[2:] == output.shape[1:]] or fitting
    if len(fitting) == 1 and len(planes) == output.rows:
        return fitting[0]
    shape, size = ("x".join(map(str, sizes)) for sizes in (part.shape, output.shape[1:]))
    hint = f"{_FORMS} Their size must be the input's, or that divided by a whole number."
    if len(fitting) > 1:
        hint = "Say where its classes are: --task segmentation:channels=first or channels=last."
    raise output.error(f"returned {shape} values for {output.rows} images of {size}.", hint)


def _fits(sides: Sequence[int], image: Sequence[int]) -> bool:
    """Return whether an output has the image's size but for a stride, or is a multiple of it.

    Another size may show only a crop, as in a U-Net without padding, so resizing it could be wrong.
    """
    pairs = [sorted(pair) for pair in zip(sides, image, strict=True)]
    return tuple(sides) == tuple(image) or any(
        all(small > 1 and abs(large / stride - small) < 1 for small, large in pairs)
        for stride in range(2, _MOST_STRIDE + 1)
    )


def _main_part(output: fuzzcore.Output) -> Any:
    """Return the part of the output that has the masks: a tensor, if it is numeric."""
    value = output.value
    if output.key is not None:
        return output.main
    if isinstance(value, Mapping):
        key = "0" if len(value) == 1 else next((k for k in ("logits", "out") if k in value), None)
        return replace(output, key=key).main
    is_list = isinstance(value, list) and len(value) == output.rows
    if is_list and {getattr(each, "shape", ()) for each in value} == {output.shape[1:]}:
        stack: Any = torch.stack if isinstance(value[0], Tensor) else np.stack
        return replace(output, value=stack(value)).main
    return output.main
