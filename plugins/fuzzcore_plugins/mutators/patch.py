"""Mutators that need no gradients: `patch`, `splice` and `crossover`. The method is fuzzcore's own.

Each changes one *window* of an input, and they differ in what they put there. A window is the
product of two one-dimensional *profiles*, a vertical and a horizontal one. All profiles are
computed once, so a batch of windows costs only a lookup and a product.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.bandit import Bandit
from fuzzcore_plugins.mutators.padding import content_masks

#: The kinds of profile.
_BOX, _BELL, _WAVE, _STRIPES = range(4)
#: The shapes of a window: the kinds of its vertical and its horizontal profile.
SQUARE, BLOB, RIPPLE = (_BOX, _BOX), (_BELL, _BELL), (_WAVE, _WAVE)
COLUMNS, LINES = (_BOX, _STRIPES), (_STRIPES, _BOX)
#: Each kind comes in this many widths, and each width in this many random variants.
SIZES, _VARIANTS = 7, 16


def _make_profiles(length: int) -> Tensor:
    """Return all profiles for an axis of this length, as `[kinds * sizes * variants, 2 * length]`.

    A profile's centre is in its middle. A profile is twice as long as the axis, so that it covers
    the whole axis wherever its centre is placed.
    """
    rng = torch.Generator().manual_seed(length)
    offsets = torch.arange(-length, length, dtype=torch.float32)
    widths = torch.logspace(0, math.log10(2 * length), SIZES).round().view(-1, 1, 1)
    box = (offsets >= -(widths // 2)) & (offsets < widths - widths // 2)
    bell = torch.exp(-((offsets / (widths / 2)) ** 2)).masked_fill_(offsets.abs() > widths, 0)
    phases, speeds = torch.rand((2, _VARIANTS, 1), generator=rng)
    frequencies = (2 * math.pi / widths * (0.5 + 3 * speeds)).clamp(max=math.pi * 0.9)
    wave = bell * torch.cos(frequencies * offsets + (phases - 0.5) * math.pi * 0.9)
    signs = torch.randint(2, (_VARIANTS, 2 * length), generator=rng) * 2.0 - 1
    signs[:, length] = 1  # Like every other profile, stripes are positive at the centre.
    kinds = torch.broadcast_tensors(box.float(), bell, wave, box * signs)
    return torch.stack(kinds).flatten(0, 2)


def _centre_profiles(profiles: Tensor, numbers: Tensor, centres: Tensor) -> Tensor:
    """Return `[rows, length]`: the profiles with these numbers, each moved to its row's centre."""
    length = profiles.shape[1] // 2
    starts = (2 * numbers + 1) * length - centres
    return profiles.view(-1).unfold(0, length, 1).index_select(0, starts)


class Windows:
    """Makes windows of the given `shapes`, each in `SIZES` sizes, for one height and width.

    A window's number is its shape's index * SIZES + its size's index.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, int]], height: int, width: int, device: torch.device
    ) -> None:
        self._width = width
        with torch.device("cpu"):  # Made on the CPU, the profiles are the same for every device.
            self._profiles = [_make_profiles(length).to(device) for length in (height, width)]
        kinds = torch.tensor(shapes, device=device).T[:, :, None]
        #: `[2, windows]`: the number of the first variant of each window's two profiles.
        self._firsts = ((kinds * SIZES + torch.arange(SIZES, device=device)) * _VARIANTS).flatten(1)

    def at(self, windows: Tensor, centres: Tensor, rng: torch.Generator) -> Tensor:
        """Return `[rows, 1, height, width]`: a random variant of each window, around its centre.

        `windows` are `[rows]` window numbers, and `centres` are `[rows]` values of y * width + x.
        """
        variants = torch.randint(_VARIANTS, (2, len(windows)), generator=rng, device=rng.device)
        numbers = self._firsts.index_select(1, windows).add_(variants)
        down = _centre_profiles(self._profiles[0], numbers[0], centres // self._width)
        across = _centre_profiles(self._profiles[1], numbers[1], centres % self._width)
        return down[:, None, :, None] * across[:, None, None]


#: The possible lengths of a change, as shares of the radius. `_scales` has the exceptions.
_STRENGTHS = (0.1, 0.2, 0.4, 0.8, 1.6)
#: In L-infinity the best inputs are corners of the ball. So each length is multiplied by this,
#: and the engine then clips nearly every value of the window to the radius.
_LINF_OVERSHOOT = 400
#: Large changes work early in a search, and small ones later, so the bandit learns each *stage*
#: separately. An entry enters a new stage whenever the queries spent on it double. The last stage
#: is for entries that bring a finding closer to its seed.
_STAGES = 10
#: The rules for placing a window: anywhere, on an edge in the seed, or where the input has changed.
_ANYWHERE, _ON_EDGES, _ON_CHANGES = _PLACEMENTS = range(3)
#: A window's centre is the best of this many random points.
_CANDIDATES = 8


class WindowMutator(fuzzcore.Mutator):
    """Adds a change within a window, whose shape, size, strength and placement a bandit chooses.

    It sees every input as a *grid*: `[channels, height, width]` values in 0..1. A table's row or a
    signal is a grid with a height of 1.
    """

    shapes: tuple[tuple[int, int], ...] = (SQUARE, BLOB)

    def __init__(self, setup: fuzzcore.Setup) -> None:
        self.setup, self._grid_shape = setup, setup.shape
        if setup.space.kind != "image":
            self._grid_shape = (math.prod(setup.shape[:-1]), 1, setup.shape[-1])
        _, height, width = self._grid_shape
        self._windows = Windows(self.shapes, height, width, setup.device)
        self._strengths = torch.tensor(_STRENGTHS, device=setup.device)
        options = (len(self.shapes) * SIZES, len(_STRENGTHS), len(_PLACEMENTS))
        self._bandit = Bandit(_STAGES, options, setup.device)

    @abstractmethod
    def filling(self, parents: fuzzcore.Parents, centres: Tensor, rng: torch.Generator) -> Tensor:
        """Return what each row's window is multiplied by. It must broadcast to a batch of grids.

        The result's magnitude does not matter, since the change is scaled afterwards. `centres` are
        the `[rows]` positions of the windows, each as y * width + x.
        """

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> Tensor:
        rng = step.rng
        stages = (1 + parents.efforts / 2).log2_().long().clamp_(max=_STAGES - 2)
        stages.masked_fill_(parents.radii < self.setup.radius, _STAGES - 1)
        windows, strengths, placements = self._bandit.draw(stages, rng)
        space = self.setup.space
        is_free = content_masks(space, parents.seeds) if space.is_padded else None
        centres = self._choose_centres(parents, placements, is_free, rng)
        masks = self._windows.at(windows, centres, rng)
        if is_free is not None:
            masks *= is_free[:, :1]
        changes = (masks * self.filling(parents, centres, rng)).flatten(1)
        changes *= self._scales(changes, self._strengths[strengths], parents.radii)[:, None]
        mutants = parents.inputs.add_(space.unscale(changes.view(parents.inputs.shape)))
        return self._fit_l0(mutants, parents, changes, rng) if self.setup.norm == "l0" else mutants

    def as_grid(self, inputs: Tensor) -> Tensor:
        """Return inputs as a batch of grids. The result may share their memory."""
        return self.setup.space.to_unit(inputs).view(-1, *self._grid_shape)

    def _choose_centres(
        self,
        parents: fuzzcore.Parents,
        placements: Tensor,
        is_free: Tensor | None,
        rng: torch.Generator,
    ) -> Tensor:
        """Return the `[rows]` centres of the windows, each as y * width + x.

        Each row takes whichever of a few random points best fits its rule in `placements`. With
        padded seeds, `is_free` marks the values that may change.
        """
        (_, height, width), size = self._grid_shape, self.setup.space.size
        points = torch.randint(size, (len(parents), _CANDIDATES), generator=rng, device=rng.device)
        seeds = self.as_grid(parents.seeds).flatten(1)
        at_points = seeds.gather(1, points)
        # A point lies on an edge if it differs from its two diagonal neighbours.
        before = seeds.gather(1, (points - (width + 1)).clamp_(min=0))
        after = seeds.gather(1, (points + (width + 1)).clamp_(max=size - 1))
        edges = before.sub_(at_points).abs_().add_(after.sub_(at_points).abs_())
        changes = self.as_grid(parents.inputs).flatten(1).gather(1, points).sub_(at_points).abs_()
        ratings = edges.where(placements[:, None] == _ON_EDGES, 0)
        ratings = changes.where(placements[:, None] == _ON_CHANGES, ratings)
        if is_free is not None:
            ratings = ratings.where(
                is_free[:, 0].flatten(1).gather(1, points % (height * width)), -1
            )
        return points.gather(1, ratings.argmax(1, keepdim=True)).squeeze(1) % (height * width)

    def _scales(self, changes: Tensor, strengths: Tensor, radii: Tensor) -> Tensor:
        """Return the `[rows]` factors that scale each change to a length of strength * radius.

        In L-infinity that length is multiplied by `_LINF_OVERSHOOT`. In L0 the radius is a count,
        so the change's largest value is scaled to twice the strength instead.
        """
        norm = self.setup.norm
        if norm in ("l2", "l1"):
            sizes = changes.norm(dim=1) if norm == "l2" else changes.abs().sum(1)
            lengths = strengths * radii
        else:
            sizes = changes.abs().amax(1)
            lengths = strengths * (2 if norm == "l0" else _LINF_OVERSHOOT * radii)
        return lengths.clamp_(max=1e6).div_(sizes.clamp_(min=1e-6))

    def _fit_l0(
        self, mutants: Tensor, parents: fuzzcore.Parents, changes: Tensor, rng: torch.Generator
    ) -> Tensor:
        """Bring mutants into an L0 ball, by letting new changes displace random older ones.

        The engine would keep the largest changes, and so might undo the whole mutation.
        """
        totals = (self.setup.space.snap(mutants) - parents.seeds).flatten(1)
        novelty = changes.abs_().div_(changes.amax(1, keepdim=True).clamp_(min=1e-6))
        uniform = torch.rand(totals.shape, generator=rng, device=rng.device)
        priorities = uniform.add_(novelty, alpha=2).masked_fill_(totals == 0, 0)
        kept = fuzzcore.ChangeSpace.keep_best(totals, priorities, parents.radii[:, None])
        return parents.seeds + kept.view(mutants.shape)

    def learn(self, gains: Tensor) -> None:
        self._bandit.learn(gains)

    def state_dict(self) -> dict[str, Any]:
        return {"bandit": self._bandit.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._bandit.state = state["bandit"]


class Patch(WindowMutator):
    """Add a square, a blob, a ripple or stripes. It learns which shapes, sizes and places work."""

    shapes = (SQUARE, BLOB, RIPPLE, COLUMNS, LINES)

    def filling(self, parents: fuzzcore.Parents, centres: Tensor, rng: torch.Generator) -> Tensor:
        """Return a random sign for each channel, or the inward one for a centre near a bound."""
        inputs = self.as_grid(parents.inputs).flatten(2)
        centres = centres.view(-1, 1, 1).expand(-1, inputs.shape[1], 1)
        values = inputs.gather(2, centres)
        pushes = torch.rand(values.shape, generator=rng, device=rng.device).sub_(0.5)
        pushes += (values < 0.02).float() - (values > 0.98).float()
        if self.setup.norm == "linf":
            # The ball's surface is a bound too. If the channel with the strongest push is near
            # that surface, push that channel towards the seed, so that at least one can move.
            changes = values - self.as_grid(parents.seeds).flatten(2).gather(2, centres)
            near_side = (1.2 * changes / parents.radii.view(-1, 1, 1)).trunc_()  # -1, 0 or 1
            is_strongest = pushes.abs() == pushes.abs().amax(1, keepdim=True)
            pushes -= 2 * near_side.where(is_strongest, 0)
        return pushes.sign_()[..., None]


class Splice(WindowMutator):
    """Move a part of the input towards a seed of its goal's class or, without a goal, any seed."""

    def __init__(self, setup: fuzzcore.Setup) -> None:
        super().__init__(setup)
        setup.require_classes()
        labels = setup.seeds.labels
        #: The seeds' ids, sorted by class. Each class has a start and a count in this list.
        self._by_class = labels.argsort(stable=True)
        # A class without seeds gets the whole list. So does the goal -1, which indexes the extra
        # class at the end.
        counts = labels.bincount(minlength=setup.classes + 1)
        self._starts = (counts.cumsum(0) - counts).where(counts > 0, 0)
        self._counts = counts.where(counts > 0, len(labels))

    def filling(self, parents: fuzzcore.Parents, centres: Tensor, rng: torch.Generator) -> Tensor:
        goals = parents.goals
        draws = torch.randint(2**31, goals.shape, generator=rng, device=rng.device)
        donors = self._by_class[self._starts[goals] + draws % self._counts[goals]]
        targets = self.setup.seeds.inputs(donors)
        if self.setup.space.is_padded:  # A donor's padding shows nothing of its class.
            targets = targets.where(content_masks(self.setup.space, targets), parents.inputs)
        return self.as_grid(targets).sub_(self.as_grid(parents.inputs))


class Crossover(WindowMutator):
    """Add a part of another queue entry's change from its seed, preferring the same goal."""

    any_task = True

    def filling(self, parents: fuzzcore.Parents, centres: Tensor, rng: torch.Generator) -> Tensor:
        # Sort the rows by goal and, for a classifier, by label. Each row then takes the change of
        # the row before it. The shuffle varies the order among equal rows.
        keys = parents.goals
        if self.setup.task == "classification":
            keys = keys * self.setup.classes + parents.labels
        shuffled = torch.randperm(len(parents), generator=rng, device=rng.device)
        order = shuffled[keys[shuffled].argsort(stable=True)]
        donors = torch.empty_like(order).scatter_(0, order, order.roll(1))
        return (self.as_grid(parents.inputs) - self.as_grid(parents.seeds)).index_select(0, donors)
