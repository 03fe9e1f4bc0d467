"""Generation by synthesis: an object of another seed is put into a free place of the scene.

A *source* is the rectangle around an object that may be copied. Notes name it by its checksum, and
not by its seed, since a merge gives the seeds other numbers.
"""

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import interpolate, pad

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Length, to_pixels

#: An object's middle goes to a point of a grid that has this many lines each way.
_GRID = 32
#: An object is not scaled down to a longer side below this many pixels.
_LEAST_SIDE = 8
#: A place's weight is the share of the object's size that fits there, to this power.
_SIZE_PREFERENCE = 8
#: The weight of a source that holds a part of another object, or lies at its image's border.
_LAST_RESORT = 1e-9
#: The shares of its size that an object keeps in the variants for `minimize`.
_SIMPLER_SHARES = (0.25, 0.5, 0.75, 0.9)
#: A float32 holds every whole number below this.
_CHECKSUMS = 2**24
_SEEDS_AT_ONCE = 32


class _Scenes(NamedTuple):
    """What the seeds hold. Corners are whole pixels."""

    #: `[seeds, 4]`: the part that is not padding.
    contents: Tensor
    #: `[seeds, count, 5]`, from `Task.objects`.
    objects: Tensor
    #: `[sources, 6]`: the corners, the class and the seed of each source.
    sources: Tensor
    #: `[sources]`: how often each is drawn.
    weights: Tensor


class Paste(fuzzcore.Mutator):
    """Put an object of another seed into a free place. The seed's own objects must stay.

    It copies the rectangle around the object, and scales it down if it would not fit otherwise.

    margin: the least gap to the seed's objects, in pixels or, if below 1 or with %, as a share of
      the image's shorter side.
    """

    region = "transform"
    unguided = any_task = True
    #: The pasted rectangle's corners, the object's class, and the checksum of its source.
    note_size = 6

    def __init__(
        self, setup: fuzzcore.Setup, *, margin: Annotated[Length, Field(ge=0)] = 0.02
    ) -> None:
        setup.require_images()
        task = setup.task_plugin
        if task.objects(setup.seeds.labels[:1]) is None:
            raise fuzzcore.NotApplicable(
                f"it copies objects, and the task {setup.task} knows of none. It is for tasks such "
                "as detection and segmentation."
            )
        if type(task).cover is fuzzcore.Task.cover:
            raise fuzzcore.NotApplicable(
                f"the task {setup.task} has no `cover`, so it cannot excuse a pasted object."
            )
        self._setup, self._margin = setup, to_pixels(margin, min(setup.shape[1:]), least=2)
        self.limits = f"an object of another seed, at least {self._margin} px from the seed's own"

    @cached_property
    def _scenes(self) -> _Scenes:
        setup, seeds = self._setup, self._setup.seeds
        parts = torch.arange(len(seeds), device=setup.device).split(_SEEDS_AT_ONCE)
        contents = torch.cat([setup.space.content(seeds.inputs(ids)) for ids in parts])
        lists = [self._objects_of(ids, contents[ids]) for ids in parts]
        most = max(each.shape[1] for each in lists)
        objects = torch.cat([pad(each, (0, 0, 0, most - each.shape[1])) for each in lists])
        is_source = _has_area(objects) & (objects[..., 4] >= 0)
        if seeds.dropped is not None:
            is_source &= ~seeds.dropped[:, None]
        is_whole = torch.cat([_are_whole(objects[ids], contents[ids]) for ids in parts])
        sources = torch.cat([objects[is_source], is_source.nonzero()[:, :1]], 1)
        return _Scenes(
            contents, objects, sources, torch.where(is_whole, 1, _LAST_RESORT)[is_source]
        )

    def _objects_of(self, seed_ids: Tensor, contents: Tensor) -> Tensor:
        """Return the task's `objects`, widened to whole pixels and cut to the seeds' contents."""
        objects = self._setup.task_plugin.objects(self._setup.seeds.labels[seed_ids])
        assert objects is not None
        objects = objects.float() * _has_area(objects)[..., None]
        corners = torch.cat([objects[..., :2].floor(), objects[..., 2:4].ceil()], 2).long()
        corners = corners.clamp(contents[:, None, [0, 1, 0, 1]], contents[:, None, [2, 3, 2, 3]])
        return torch.cat([corners, objects[..., 4:].long()], 2)

    def prepare(self, seed_ids: Tensor, step: fuzzcore.Step) -> Tensor:
        if not len(self._scenes.sources):
            raise fuzzcore.InputError(
                "the seeds have no object to copy.", "Give seeds that have some, or their labels."
            )
        is_usable = torch.cat([self._can_take(ids) for ids in seed_ids.split(_SEEDS_AT_ONCE)])
        if not is_usable.any():
            raise fuzzcore.InputError(
                f"no seed has {_LEAST_SIDE}x{_LEAST_SIDE} free pixels for an object of another.",
                "Give more seeds, or lower its margin, as in paste:margin=0.",
            )
        return is_usable

    def _can_take(self, seed_ids: Tensor) -> Tensor:
        """Return `[rows]` bool: the seeds that have a free place, and another seed's object."""
        _, shares = self._places(seed_ids, seed_ids.new_full((len(seed_ids), 2), _LEAST_SIDE))
        has_source = (self._scenes.sources[:, 5] != seed_ids[:, None]).any(1)
        return has_source & (shares >= 1).any(1)

    def _places(self, seed_ids: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Return `[rows, places, 2]` middles, and what share of `[rows, 2]` sizes fits there."""
        starts, ends = self._scenes.contents[seed_ids, None].split(2, 2)
        lines = (torch.arange(_GRID, device=sizes.device) + 0.5) / _GRID
        middles = starts + (torch.cartesian_prod(lines, lines) * (ends - starts)).long()
        halves = sizes[:, None] / 2
        shares = ((middles - starts).minimum(ends - middles) / halves).amin(2)
        objects = self._scenes.objects[seed_ids]
        for box in objects[:, _has_area(objects).any(0), None].unbind(1):
            gaps = (box[..., :2] - middles).maximum(middles - box[..., 2:4]) - self._margin
            shares = shares.minimum((gaps / halves).amax(2)).where(_has_area(box), shares)
        return middles, shares.clamp(0, 1)

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> fuzzcore.Mutants:
        scenes, (rows,) = self._scenes, self._can_take(parents.seed_ids).nonzero(as_tuple=True)
        seed_ids, images = parents.seed_ids[rows], parents.seeds[rows]
        if not len(rows):
            return fuzzcore.Mutants(images, rows, images.new_zeros((0, self.note_size)))
        weights = scenes.weights * (scenes.sources[:, 5] != seed_ids[:, None])
        sources = scenes.sources[torch.multinomial(weights, 1, generator=step.rng)[:, 0]]
        sizes = sources[:, 2:4] - sources[:, :2]
        middles, shares = self._places(seed_ids, sizes)
        longer = sizes.amax(1, keepdim=True)
        fits = (shares * longer).round() >= longer.clamp(max=_LEAST_SIDE)
        weights = shares.double() ** _SIZE_PREFERENCE * fits
        chosen = range(len(rows)), torch.multinomial(weights, 1, generator=step.rng)[:, 0]
        sizes = (sizes * shares[chosen][:, None]).long().clamp(min=1)
        starts = middles[chosen] - sizes // 2
        notes = self._paste(images, sources, torch.cat([starts, starts + sizes], 1))
        return fuzzcore.Mutants(images, rows, notes)

    def simplify(self, seeds: Tensor, notes: Tensor) -> fuzzcore.Mutants | None:
        """Shrink each pasted object about its middle, unless its source has been dropped."""
        sources = self._scenes.sources
        sources = sources[torch.isin(sources[:, 4], notes[:, 4].long())]
        known = {self._checksum(source): n for n, source in enumerate(sources.tolist())}
        numbers = notes.new_tensor([known.get(int(key), -1) for key in notes[:, 5]]).long()
        old = (notes[:, 2:4] - notes[:, :2])[:, None]
        least = (_LEAST_SIDE / old.amax(2)).clamp(max=1)
        shares = notes.new_tensor(_SIMPLER_SHARES).maximum(least)
        sizes = (old * shares[..., None]).round().clamp(min=1)
        starts = notes[:, None, :2] + (old - sizes) // 2
        is_offered = (sizes != old).any(2) & (numbers[:, None] >= 0)
        if not len(rows := is_offered.nonzero()[:, 0]):
            return None
        images, targets = seeds[rows], torch.cat([starts, starts + sizes], 2)[is_offered].long()
        return fuzzcore.Mutants(images, rows, self._paste(images, sources[numbers[rows]], targets))

    def _paste(self, images: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        """Copy each source to a `[rows, 4]` rectangle of its image, in place. Return the notes."""
        checksums, donors = [], self._setup.seeds.inputs(sources[:, 5])
        pairs = zip(sources.tolist(), targets.tolist(), strict=True)
        for image, donor, (source, target) in zip(images, donors, pairs, strict=True):
            place, crop = _crop(image, target), _crop(donor, source)[None]
            place[:] = interpolate(crop, place.shape[1:], mode="bilinear", antialias=True)[0]
            checksums.append(self._checksum(source))
        columns = targets, sources[:, 4:5], targets.new_tensor(checksums)[:, None]
        return torch.cat(columns, 1).float()

    def _checksum(self, source: Sequence[int]) -> int:
        crop = _crop(self._setup.seeds.compact[source[5]], source)
        return zlib.crc32(crop.cpu().numpy().tobytes(), source[4]) % _CHECKSUMS

    def covers(self, notes: Tensor) -> Tensor:
        return notes[:, None, :5]

    def describe(self, notes: Sequence[float]) -> str:
        x1, y1, x2, y2, number, _ = map(int, notes)
        name = self._setup.class_name(number)
        return f"paste an object of {name}, {x2 - x1} px wide and {y2 - y1} high, at x={x1} y={y1}"


def _crop(image: Tensor, box: Sequence[int]) -> Tensor:
    return image[:, box[1] : box[3], box[0] : box[2]]


def _has_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:4] > boxes[..., :2]).all(-1)


def _are_whole(objects: Tensor, contents: Tensor) -> Tensor:
    """Return `[rows, count]` bool: the boxes that touch neither another nor the image's border."""
    starts, ends = objects[..., :2], objects[..., 2:4]
    overlaps = ends[:, None].minimum(ends[:, :, None]) > starts[:, None].maximum(starts[:, :, None])
    is_inside = (starts > contents[:, None, :2]) & (ends < contents[:, None, 2:])
    return is_inside.all(2) & (overlaps.all(3).sum(2) == 1)
