"""The black-box steps. They differ in what they put into their window."""

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.local import LocalStep, Site
from fuzzcore_plugins.mutators.windows import BLOB, COLUMNS, LINES, RIPPLE, SQUARE


class Patch(LocalStep):
    """Add a square, a blob, a ripple or stripes. It learns which shapes, sizes and places pay."""

    shapes = (SQUARE, BLOB, RIPPLE, COLUMNS, LINES)

    def filling(self, site: Site, rng: torch.Generator) -> Tensor:
        """A random sign for each channel, but none that pushes the centre into a bound."""
        centres = site.centres.view(-1, 1, 1).expand(-1, site.inputs.shape[1], 1)
        here = site.inputs.flatten(2).gather(2, centres)
        lean = torch.rand(here.shape, generator=rng, device=rng.device).sub_(0.5)
        lean += (here < 0.02).float() - (here > 0.98).float()
        if self.setup.norm == "linf":  # the ball is a bound too, and one channel must leave it
            change = here - site.seeds.flatten(2).gather(2, centres)
            held = (1.2 * change / site.parents.radii.view(-1, 1, 1)).trunc_()
            lean -= 2 * held * (lean.abs() == lean.abs().amax(1, keepdim=True))
        return lean.sign_()[..., None]


class Splice(LocalStep):
    """Move a part of the input towards a seed of its goal's class, or else towards any seed."""

    shapes = (SQUARE, BLOB)

    def __init__(self, setup: fuzzcore.Setup) -> None:
        super().__init__(setup)
        setup.require_classes()
        labels = setup.seeds.labels
        self._by_class = labels.argsort(stable=True)
        # One more class, without seeds, for a goal of -1.
        counts = labels.bincount(minlength=setup.classes + 1)
        self._starts = (counts.cumsum(0) - counts) * (counts > 0)
        self._counts = counts.where(counts > 0, len(labels))

    def filling(self, site: Site, rng: torch.Generator) -> Tensor:
        goals = site.parents.goals
        lots = torch.randint(2**31, goals.shape, generator=rng, device=rng.device)
        donors = self._by_class[self._starts[goals] + lots % self._counts[goals]]
        return self.as_grid(self.setup.seeds.inputs(donors)).sub_(site.inputs)


class Crossover(LocalStep):
    """Add a part of the change that has served another entry, if possible for the same classes."""

    shapes = (SQUARE, BLOB)

    def filling(self, site: Site, rng: torch.Generator) -> Tensor:
        parents = site.parents
        shuffled = torch.randperm(len(parents), generator=rng, device=rng.device)
        pairs = parents.goals * self.setup.outputs
        if self.setup.task == "classification":
            pairs += parents.labels
        order = shuffled[pairs[shuffled].argsort(stable=True)]
        donors = torch.empty_like(order).scatter_(0, order, order.roll(1))
        return (site.inputs - site.seeds).index_select(0, donors)
