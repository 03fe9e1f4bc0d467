"""When a class has shrunk or grown, and how near a prediction is to that.

Goal `2 * c` is that class `c` shrinks, and goal `2 * c + 1` that it grows.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore_plugins.tasks.segmentation import masks
from fuzzcore_plugins.tasks.segmentation.masks import NONE, Mask, Parts
from fuzzcore_plugins.tasks.segmentation.pixel_logits import PixelLogits

#: An object is lost if this share of its tested pixels is clearly wrong.
_LOST_SHARE = 0.95
#: An object can be lost only if the model finds this share of it on the seed, and if as much of it
#: is tested.
_FOUND_SHARE = 0.25
#: A large part is thin, as a wire or a vessel is, if less than this share is away from its edge.
_THIN_SHARE = 0.1
#: The smallest object has this many times fewer pixels than a change needs, and a large part this
#: many times more.
_SIZE_FACTOR = 4
_SMALLEST_OBJECT = 8
#: Pixels share a margin's gradient if their logits are within about this of the deciding pixel's.
_GRADIENT_WIDTH = 1.0


class Regions(NamedTuple):
    """What a batch of labels demands."""

    #: `[rows, pixels]`: each pixel's class, whether it is tested or not.
    truth: Tensor
    #: `[rows, pixels]` bool: the tested pixels that are away from edges.
    counted: Tensor
    #: `[rows, pixels]`: for a tested pixel of a small object, its number from 1. Otherwise 0.
    objects: Tensor
    #: `[rows, objects]` each: the class or `NONE`, and the wrong pixels with which it is lost.
    object_classes: Tensor
    object_needs: Tensor
    #: `[rows, classes]` each: the pixels of the class, and the wrong ones that make a finding.
    areas: Tensor
    needs: Tensor


@dataclass(frozen=True)
class Rule:
    """The limits of a clear change, for one image size and one number of classes."""

    classes: int
    #: In logits.
    margin: float
    share: float
    pixels: int
    edge: int

    @property
    def smallest_object(self) -> int:
        return min(self.pixels, max(_SMALLEST_OBJECT, self.pixels // _SIZE_FACTOR))

    def ground(self, areas: NDArray[np.int64]) -> int:
        """Return the class that is no object: 0 in a binary mask, and otherwise the largest."""
        return 0 if self.classes == 2 else int(areas.argmax())

    def areas(self, truth: Mask) -> NDArray[np.int64]:
        """Return `[classes]`: the pixels of each class."""
        return np.bincount(truth.ravel() + 1, minlength=self.classes + 1)[1:]

    def right_part(self, mask: Mask, predicted: Mask) -> Mask:
        """Return a label with the errors untested that would count: none at an object's edge."""
        truth = masks.classes_of(mask)
        is_wrong = masks.classes_of(predicted) != truth
        parts, is_object, is_inner = self._analyse(truth)
        is_missed = is_object & (parts.tally(~is_wrong) < _FOUND_SHARE * parts.sizes)
        return np.asarray(masks.untested(mask, (is_wrong & is_inner) | is_missed[parts.numbers]))

    def regions(self, labels: Tensor) -> Regions:
        """Return what `[rows, height, width]` labels demand."""
        rows = (_cached_region(self, row.tobytes(), row.shape) for row in labels.cpu().numpy())
        columns = zip(*rows, strict=True)
        tensors = (list(map(torch.from_numpy, column)) for column in columns)
        padded = (torch.nn.utils.rnn.pad_sequence(each, True, NONE) for each in tensors)
        return Regions._make(each.to(labels.device) for each in padded)

    def region(self, mask: Mask) -> tuple[NDArray[Any], ...]:
        """Return one row of each field of `Regions`."""
        truth, is_tested = masks.classes_of(mask), mask >= 0
        (parts, is_object, is_inner), areas = self._analyse(truth), self.areas(truth)
        needs = np.ceil(self.share * areas).astype(np.int64).clip(self.pixels)
        tested = parts.tally(is_tested)
        is_object &= tested >= (_FOUND_SHARE * parts.sizes).clip(self.smallest_object)
        # The loss of a larger object is a finding by its share of the class.
        is_object &= parts.tally(is_tested & is_inner) < needs[parts.classes]
        numbers = (is_object.cumsum(dtype=np.int32) * is_object)[parts.numbers] * is_tested
        classes = np.r_[NONE, parts.classes[is_object]]
        object_needs = np.ceil(np.r_[1, _LOST_SHARE * tested[is_object]]).astype(np.int64)
        pixels = truth, is_tested & is_inner, numbers
        return *(each.ravel() for each in pixels), classes, object_needs, areas, needs

    def _analyse(self, truth: Mask) -> tuple[Parts, NDArray[np.bool_], NDArray[np.bool_]]:
        """Return a mask's parts, which of those are objects, and the pixels away from edges.

        All pixels of a large and thin object count as away from edges, or none would be tested.
        """
        parts, is_inner = masks.parts_of(truth), masks.is_uniform(truth, self.edge)
        is_object = parts.classes != self.ground(self.areas(truth))
        is_object &= parts.sizes >= self.smallest_object
        is_thin = is_object & (parts.sizes >= _SIZE_FACTOR * self.pixels)
        is_thin &= parts.tally(is_inner) < _THIN_SHARE * parts.sizes
        return parts, is_object, is_inner | is_thin[parts.numbers] if is_thin.any() else is_inner


@lru_cache(maxsize=32)
def _cached_region(rule: Rule, data: bytes, shape: tuple[int, ...]) -> tuple[NDArray[Any], ...]:
    """Return `region` for a mask's bytes. A seed's mutants in the ball all have the same mask."""
    return rule.region(np.frombuffer(data, np.int16).reshape(shape))


class Comparison:
    """The model's logits for a batch, against what its labels demand."""

    def __init__(self, regions: Regions, logits: PixelLogits, margin: float) -> None:
        self.regions, self._logits = regions, logits
        #: `[rows, pixels]`: what another class must beat to make a pixel clearly wrong.
        self._bar = logits.at_most(regions.truth) + margin
        #: `[rows, pixels]`: above 0 where a pixel is clearly wrong.
        self.errors = logits.of_rival(regions.truth) - self._bar

    def progress(self) -> Tensor:
        """Return `[rows, goals]`: the wrong pixels, as a share of those that the goal needs."""
        regions, is_wrong = self.regions, self.errors > 0
        counted, classes = is_wrong & regions.counted, regions.needs.shape[1]
        lost, gained = (
            count_each(each, counted, classes) / regions.needs
            for each in (regions.truth, self._logits.best()[1])
        )
        objects = count_each(regions.objects, is_wrong, regions.object_needs.shape[1])
        objects = (objects / regions.object_needs).where(regions.object_classes != NONE, 0)
        lost = lost.scatter_reduce(1, regions.object_classes.clamp(min=0), objects, "amax")
        return torch.stack([lost, gained], 2).flatten(1)

    def candidates(self) -> Tensor:
        """Return `[rows, goals]`: how many pixels could count for each goal."""
        regions, classes = self.regions, self.regions.needs.shape[1]
        own = count_each(regions.truth, regions.counted | (regions.objects > 0), classes)
        rivals = self._logits.classes
        is_rival = regions.counted[:, None] & (rivals != regions.truth[:, None]) & (rivals >= 0)
        others = count_each(rivals.flatten(1), is_rival.flatten(1), classes)
        return torch.stack([own, others], 2).flatten(1)

    def margins(self, goals: Tensor) -> Tensor:
        """Return `[rows]`: above 0 if the row has reached its goal, and -inf if it cannot."""
        regions, classes, grows = self.regions, goals[:, None] // 2, goals[:, None] % 2 == 1
        values, is_own = self.errors, regions.truth == classes
        if grows.any():
            bar = self._bar.maximum(self._logits.of_rival(classes))
            values = values.where(~grows, self._logits.of_class(classes) - bar)
        needs = regions.needs.gather(1, classes)
        margins = _margin_of_most(values, regions.counted & (is_own != grows), needs)
        is_eligible = (regions.object_classes == classes) & ~grows
        return margins.maximum(self._loss_margins(is_eligible)) if is_eligible.any() else margins

    def _loss_margins(self, is_eligible: Tensor) -> Tensor:
        """Return `[rows]`: the margin for losing the weakest of `[rows, objects]` objects."""
        objects, needs, errors = (
            self.regions.objects,
            self.regions.object_needs,
            self.errors.detach(),
        )
        is_lost = count_each(objects, errors > 0, needs.shape[1]) >= needs
        sums = errors.new_zeros(needs.shape).scatter_add_(1, objects.long(), errors)
        nearness = (sums / needs).masked_fill(is_lost, torch.inf)
        chosen = nearness.where(is_eligible, -torch.inf).argmax(1, keepdim=True)
        is_chosen = (objects == chosen) & is_eligible.gather(1, chosen)
        return _margin_of_most(self.errors, is_chosen, needs.gather(1, chosen))


def count_each(numbers: Tensor, chosen: Tensor, count: int) -> Tensor:
    """Return `[rows, count]`: how many of each row's chosen places have each number from 0."""
    rows = torch.arange(len(numbers), device=numbers.device, dtype=torch.int32)[:, None]
    places = (numbers + count * rows).masked_select(chosen)
    return places.bincount(minlength=count * len(numbers)).view(-1, count)


def _margin_of_most(values: Tensor, chosen: Tensor, needs: Tensor) -> Tensor:
    """Return `[rows]`: a margin that is above 0 just if `[rows, 1]` `needs` chosen values are.

    It is -inf if there are too few. The last value that is needed decides. Below 0, those before it
    count too, so that a search by scores sees progress. The gradient is spread over the values near
    the deciding one, since one pixel's own gradient would soon mislead.
    """
    width = min(values.shape[1], 2 * int(needs.max()))
    top = values.where(chosen, -torch.inf).topk(width, 1).values
    ranks = torch.arange(width, device=top.device)
    last = top.detach().gather(1, needs.clamp(1, width) - 1).where(needs <= width, -torch.inf)
    is_valid = (ranks < 2 * needs) & top.isfinite() & last.isfinite()
    top = top.where(is_valid, 0)
    shortfall = (top.detach().clamp(max=0) * (ranks < needs)).sum(1, keepdim=True) / needs
    margins = last.where(last > 0, (last + shortfall) / 2)[:, 0]
    if not top.requires_grad:
        return margins
    weights = (-(top.detach() - last).abs() / _GRADIENT_WIDTH).exp().where(is_valid, 0)
    mean = (weights * top).sum(1) / weights.sum(1).clamp(min=1)
    return margins + (mean - mean.detach())
