"""Noticing a mutator whose work is undone when its mutants are pulled back into the ball.

A large step of noise, or along a gradient, is still such a step once it is scaled down, and many
mutators rely on that. But a shift that is scaled down is no shift: the model sees the seed with a
faint copy on top. Only changes of that second kind get a warning.
"""

import torch
from torch import Tensor

from fuzzcore.contracts.mutation import Parents
from fuzzcore.contracts.setup import Setup
from fuzzcore.engine.mutator_guard import GuardedMutator
from fuzzcore.errors import log

#: A mutator is judged by its first mutants: this many, or fewer if they hold more than this many
#: values, or if they take more than this many batches.
_MOST_ROWS, _MOST_VALUES, _MOST_BATCHES = 64, 2**21, 16
#: A change of more than this many radii loses over half of its size.
_RADII = 2
#: Noise adds all of its own roughness to an image, or about half if it is clipped. A change that
#: adds less than this share only moves or smooths what is there.
_ROUGHNESS_OF_NOISE = 0.25
#: Such a change also has at least this share of the image's roughness, unlike smooth noise.
_EDGES_MOVED = 0.4
#: Changes follow from the old values if a straight line explains this share of their squares.
_EXPLAINED = 0.85
#: A change is solid if this share of the changed values have a changed neighbour.
_SOLID = 0.7
#: A pattern in a table's changes counts once this many changes have repeated it.
_LEAST_REPEATS = 8


class ProjectionCheck:
    """Looks at one mutator's first mutants, and warns once if the ball undoes most of them."""

    def __init__(self, setup: Setup, mutator: GuardedMutator) -> None:
        self._setup, self._mutator, component = setup, mutator, mutator.component
        is_built_in = mutator.origin.startswith("fuzzcore ")
        declares_noise = mutator.implements("additive") and component.additive
        #: Whether there is nothing more to look at.
        self.is_done = component.region != "ball" or is_built_in or declares_noise
        self._rows_left = max(4, min(_MOST_ROWS, _MOST_VALUES // setup.space.size))
        self._batches_left = _MOST_BATCHES
        #: The number of mutants that differ from their parents.
        self._changed = 0
        #: The parents and the mutants of the changes that were too large, a batch in each pair.
        self._too_large: list[tuple[Tensor, Tensor]] = []

    def observe(self, parents: Parents, mutants: Tensor, took_gradients: bool) -> None:
        """Look at some mutants as the mutator returned them. `parents` has a row for each."""
        if took_gradients or self._mutator.component.uses_surrogates:
            self._finish()
            return
        space, ball = self._setup.space, self._setup.ball
        rows = slice(self._rows_left)
        before, seeds = parents.inputs[rows], parents.seeds[rows]
        after = space.snap(space.hold(mutants[rows], seeds))
        steps = ball.distances(after, before.clone())
        # A parent may lie at the edge of the ball, so a step must also end far from the seed.
        is_large = steps.minimum(ball.distances(after, seeds.clone())) > _RADII * ball.radius
        # Clipping to the bounds would give noise a pattern, so the mutants are kept as they came.
        self._too_large.append((before[is_large], mutants[rows][is_large]))
        changed = int(steps.count_nonzero())
        self._changed += changed
        self._rows_left -= changed
        self._batches_left -= 1
        before, after = (torch.cat(side) for side in zip(*self._too_large, strict=True))
        if 2 * len(before) > self._changed and not _is_noise(space.kind, before, after):
            # The text holds no count, so that every worker sends the same message.
            log.warning(
                f"most mutants of '{self._mutator.name}' lie far outside the ball ({ball}). They "
                "are pulled back into it, so the model never sees what the mutator made.\n"
                'To test them as they are, set region = "transform" in the mutator\'s class, or '
                "pass a larger --radius. If its changes are noise, which may be scaled down, set "
                "additive = True."
            )
            self._finish()
        elif min(self._rows_left, self._batches_left) <= 0:
            self._finish()

    def _finish(self) -> None:
        self.is_done = True
        self._too_large.clear()


def _is_noise(kind: str, before: Tensor, after: Tensor) -> bool:
    """Return whether the changes of some `[rows, *shape]` inputs show no pattern."""
    old, new = before.flatten(1), after.flatten(1)
    has_pattern = (old.sort(1).values == new.sort(1).values).all(1)  # The values changed places.
    if kind == "table":
        if _has_pattern_by_feature(old.double(), new.double()):
            return False
    else:
        has_pattern |= _has_pattern_in_space(before, after, (-2, -1) if kind == "image" else (-1,))
    return 2 * int(has_pattern.sum()) <= len(before)


def _has_pattern_by_feature(old: Tensor, new: Tensor) -> bool:
    """Return whether a table's features move one way each, or as their old values dictate."""
    change = new - old
    counts = change.count_nonzero(0)
    repeats = (counts - 1).clamp(min=0)
    is_one_way = change.sign().sum(0).abs() == counts
    # A line passes through any two points, so the first two changes show nothing.
    on_line = (counts - 2).clamp(min=0) * (_explained(old.T, change.T) > _EXPLAINED)
    in_pattern = int(repeats.where(is_one_way, on_line).sum())
    return in_pattern >= max(_LEAST_REPEATS, _EXPLAINED * int(repeats.sum()))


def _has_pattern_in_space(before: Tensor, after: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Return `[rows]` bool: whether a change moves or smooths an input, or repaints an area."""

    def roughness(values: Tensor) -> Tensor:
        squares = [values.diff(dim=axis).square().flatten(1).sum(1) for axis in axes]
        return torch.stack(squares).sum(0)

    change = after - before
    old, new, of_change = map(roughness, (before, after, change))
    is_moved = (new - old < _ROUGHNESS_OF_NOISE * of_change) & (of_change > _EDGES_MOVED * old)
    is_changed = (change != 0).float()
    # Each changed value has two neighbours on each axis, and the roughness counts unchanged ones.
    open_sides = roughness(is_changed) / (2 * len(axes) * is_changed.flatten(1).sum(1))
    is_repainted = _explained(before.flatten(1), change.flatten(1)) > _EXPLAINED
    return is_moved | (is_repainted & (1 - open_sides > _SOLID))


def _explained(old: Tensor, change: Tensor) -> Tensor:
    """Return `[rows]`: the share of each row's squared changes that a line in `old` explains.

    Values that have not changed are left out. The result is NaN for a row without changes.
    """
    is_changed = change != 0
    counts = is_changed.sum(1, keepdim=True)
    x, y = (
        (v - (v * is_changed).sum(1, keepdim=True) / counts) * is_changed for v in (old, change)
    )
    by_slope = ((x * y).sum(1).square() / x.square().sum(1)).nan_to_num(0, 0, 0)
    return 1 - (y.square().sum(1) - by_slope) / change.square().sum(1)
