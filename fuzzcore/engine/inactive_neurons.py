"""The neurons that no seed switches on, as goals for a search.

A neuron is *on* if the input of its activation is above 0 at any position. An *inactive* neuron is
on for no seed. It passes no gradient there, so no search on the model's outputs can see behind it.
"""

from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Trial
from fuzzcore.contracts.coverage_goals import CoverageGoals
from fuzzcore.contracts.setup import Setup
from fuzzcore.engine.evaluator import Evaluated
from fuzzcore.engine.finding_index import FindingIndex
from fuzzcore.target.layers import neuron_names

#: A search asks a neuron that it has switched on for this many times its value, since a fault may
#: grow with that value.
GROWTH = 4


class Known(IntEnum):
    """What `SeedFlags.neurons` says of a neuron. The numbers are stored, and a greater one wins."""

    NOTHING = 0
    #: A sample has switched it on, and `silent_neurons.py` has tested it.
    TESTED = 1
    SILENT = 2
    #: A seed switches it on.
    ACTIVE = 3


class InactiveNeurons(CoverageGoals):
    """A goal for each neuron: to switch it on near every seed, if no seed does so itself."""

    reads = ("peaks",)
    hides_faults = True

    def __init__(self, setup: Setup, findings: FindingIndex) -> None:
        self._setup, self._findings, self._flags = setup, findings, findings.seed_flags
        layers = setup.layers
        # An output hides nothing. A model with several of them, such as a detector, has sigmoids.
        has_several = setup.task_plugin.answer_kind == "other"
        can_trigger = [layer.activation and not (has_several and layer.sigmoid) for layer in layers]
        can_trigger[-1] &= layers[-1].neurons != setup.outputs
        can_trigger = np.repeat(can_trigger, [layer.neurons for layer in layers]).tolist()
        self._can_trigger = torch.tensor(can_trigger, device=setup.device)
        self.names = neuron_names(layers)

    @property
    def seeds_read(self) -> int:
        """How many seeds, from the first, `mask` is based on."""
        return int(self._flags.seeds_read[0])

    @property
    def mask(self) -> Tensor:
        """`[neurons]` bool: the neurons that are off for all seeds that were read so far."""
        return self._can_trigger & ~self.where(Known.ACTIVE)

    def where(self, known: Known) -> Tensor:
        """Return `[neurons]` bool: the neurons of which this is known."""
        return torch.from_numpy(self._known() == known).to(self._setup.device)

    def learn(self, neurons: Tensor, known: Known) -> None:
        """Record something about the neurons in these columns."""
        np.maximum.at(self._known(), neurons.cpu().numpy(), known.value)

    def read_seeds(self, trial: Trial) -> None:
        """Take in a batch of consecutive seeds, with their peaks."""
        self.learn((trial.peaks > 0).any(0).nonzero()[:, 0], Known.ACTIVE)
        if trial.seed_ids[0] <= self.seeds_read:
            self._flags.seeds_read[0] = max(self.seeds_read, int(trial.seed_ids[-1]) + 1)

    def suspects(self, part: Evaluated) -> Tensor:
        """Return `[rows, neurons]` bool: the inactive neurons that each sample may have on."""
        if part.trial is None:  # A model that raises shows no values.
            return self.mask.expand(len(part.samples), -1)
        return (part.trial.peaks > 0) & self.mask

    def remaining(self) -> Tensor:
        remaining = self.mask * len(self._setup.seeds)
        for trigger, seeds in self._findings.seeds_by_trigger.items():
            if trigger in self.names:
                remaining[self.names[trigger]] -= len(seeds)
        return remaining.clamp_(min=0)

    def distances(self, trial: Trial, goals: Tensor) -> Tensor:
        distances = -trial.peaks.gather(1, goals)
        if trial.parent is None:
            return distances
        lacking = (-trial.peaks).where(self._path(trial), 0).clamp(min=0).sum(1, keepdim=True)
        return distances.where(lacking == 0, distances.clamp(min=0) + lacking)

    def conditions(self, trial: Trial, goals: Tensor) -> Tensor:
        """Ask for the first neuron that is off, among the goal and the known input's path.

        A later neuron may have no gradient while an earlier one is off.
        """
        is_off = self._path(trial).scatter(1, goals[:, None], True) & (trial.peaks <= 0)
        neurons = torch.where(is_off.any(1), is_off.byte().argmax(1), goals)
        peaks = trial.peaks.gather(1, neurons[:, None])
        return GROWTH * peaks.detach().clamp(min=0) - peaks

    def _known(self) -> NDArray[np.uint8]:
        if not len(self._flags.neurons):
            self._flags.neurons = np.zeros(len(self.names), np.uint8)
        return self._flags.neurons

    def _path(self, trial: Trial) -> Tensor:
        """Return `[rows, neurons]` bool: the inactive neurons that are on in each known input."""
        assert trial.parent is not None
        return (trial.parent.peaks > 0) & self.mask
