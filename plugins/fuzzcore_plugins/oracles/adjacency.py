"""The oracle that excuses a wrong class where a seed of another class is near."""

from dataclasses import replace
from typing import Literal

from torch import Tensor

import fuzzcore
from fuzzcore_plugins.oracles.label import Label
from fuzzcore_plugins.oracles.neighbours import Neighbours

_AS_NEAR = "as near to a seed of another class"
_WITHIN = {
    "different": "within the radius of a seed of another class",
    "same": "within the radius of another seed of its class",
    "all": "within the radius of another seed",
}
#: Equal distances may round apart in float32.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 1e-6, 2e-7


class Adjacency(Label):
    """Like `label`, but excuse a sample that is at least as near to a seed of another class.

    On transformations, which do not answer to the radius, it is the same as `label`.

    within: `radius` excuses every sample within the radius of such a seed, as MuL_2 does.
    reject: also drop samples before the model runs, if they lie within the radius of a second
    seed of a different class, of the same class, or of any. `none` finds the most in a given time.
    """

    replaces = ("label",)

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        within: Literal["distance", "radius"] = "distance",
        reject: Literal["none", "different", "same", "all"] = "none",
    ) -> None:
        super().__init__(setup)
        self._by_radius = within == "radius"
        self._rivals = Neighbours(setup, "different")
        self._unwanted = None if reject == "none" else Neighbours(setup, reject)
        self._rivals_are_rejected = reject in ("different", "all")
        if "ball" in setup.regions:
            excused = _WITHIN["different"] if self._by_radius else _AS_NEAR
            if reject == "same":
                excused = _WITHIN["all"] if self._by_radius else f"{excused}, or {_WITHIN[reject]}"
            elif reject != "none":
                excused = _WITHIN[reject]
            self.claim = f"{Label.claim}, unless it is {excused}"

    def screen(self, samples: fuzzcore.Samples) -> Tensor | None:
        if self._unwanted is None or samples.region != "ball":
            return None
        return ~self._unwanted.near(samples.inputs, samples.seed_ids)

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        verdict = super().judge(trial)
        rows = verdict.failed.nonzero().squeeze(1)
        are_screened = self._rivals_are_rejected and not trial.tight
        if are_screened or trial.region != "ball" or not len(rows):
            return verdict
        assert verdict.abstained is not None
        abstained, radii = verdict.abstained.clone(), None
        if trial.tight or not self._by_radius:
            radii = trial.distances[rows] * (1 + _RELATIVE_ERROR) + _ABSOLUTE_ERROR
        abstained[rows] |= self._rivals.near(trial.inputs[rows], trial.seed_ids[rows], radii)
        return replace(verdict, abstained=abstained)
