"""One transformation as `conditions` uses it: its levels, and the samples at a level."""

import math
import zlib
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.campaign.build import generator
from fuzzcore.contracts.batches import Samples, seed_samples
from fuzzcore.contracts.transformation import Transformation
from fuzzcore.corpus.schema.conditions import Level
from fuzzcore.engine.mutator_guard import GuardedMutator
from fuzzcore.errors import InputError
from fuzzcore.target.digests import class_digest
from fuzzcore.util.paths import without_folders

#: Each seed takes its random choices from one of this many draws.
_DRAWS = 2**16


def draw_numbers(compact: Tensor) -> Tensor:
    """Return `[seeds]`: the number of each seed's draw.

    It depends only on the seed's values. So a seed gets the same fog at every level, on every
    model, and whatever other seeds there are, which is what lets `compare` pair two models.
    """
    inputs: NDArray[np.generic] = compact.cpu().contiguous().numpy()
    numbers = [zlib.crc32(each.data) % _DRAWS for each in inputs]
    return torch.tensor(numbers, device=compact.device)


class Condition:
    """A transformation with its levels. The constructor refuses a mutator that has none."""

    def __init__(self, number: int, mutator: GuardedMutator, count: int, rng: int) -> None:
        if not isinstance(mutator.component, Transformation):
            raise InputError(
                f"the mutator '{mutator.name}' is no transformation, so it has no levels.",
                "Name one such as fog or rotate, or a subclass of fuzzcore.Transformation. "
                "`fuzzcore run` takes this one as it is.",
            )
        #: The mutator's number in the campaign.
        self.number, self.mutator, self._transformation = number, mutator, mutator.component
        self._rng = rng
        code = class_digest(type(self._transformation))
        with mutator.attribute_errors():
            self.levels = [
                Level(mutator.name, int(level), float(amount), self._text(amount), code)
                for level, amount in self._transformation.amounts_by_level(count).items()
            ]
        if not self.levels:
            raise InputError(
                f"the mutator '{mutator.name}' has no level that changes an image: its range is "
                f"{self._transformation.limits}.",
                "Widen the range with its options low= and high=.",
            )

    def is_in_range(self, level: Level) -> bool:
        """Return whether a level lies within `low` and `high`, which may exclude the mild ones."""
        low, high = self._transformation.low, self._transformation.high
        return math.isclose(min(max(level.amount, low), high), level.amount, rel_tol=1e-6)

    def parameters(self, level: Level, draws: Tensor) -> Tensor:
        """Return `[seeds, 3]`: the parameters at a level, given each seed's `draw_numbers`."""
        # Each transformation has its own random numbers, which `as=` does not change.
        salt = zlib.crc32(self._transformation.verb.encode())
        rng = generator(draws.device, self._rng << 32 | salt)
        with self.mutator.attribute_errors():
            drawn = self._transformation.draw(_DRAWS, rng)
            return self._transformation.at_amount(drawn[draws], level.amount)

    def samples(self, seed_ids: Tensor, parameters: Tensor) -> Samples:
        """Return the transformed seeds that the mutator admits, with their right answers."""
        setup = self.mutator.setup
        inputs = setup.space.snap(self.mutator.apply(setup.seeds.inputs(seed_ids), parameters))
        samples = replace(
            seed_samples(setup.seeds, seed_ids, inputs),
            distances=setup.ball.distances(inputs, setup.seeds.inputs(seed_ids)),
            region=self._transformation.region,
            mutant_rows=torch.arange(len(seed_ids), device=seed_ids.device),
            notes=parameters,
        )
        return self.mutator.admitted(samples)

    def _text(self, amount: float) -> str:
        return without_folders(self._transformation.words(float(np.float32(amount))))
