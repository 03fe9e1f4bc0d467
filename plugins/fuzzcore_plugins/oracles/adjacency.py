"""MuL_2's oracle: where the balls of two classes overlap, no answer is wrong."""

from dataclasses import replace
from typing import Literal

from torch import Tensor

import fuzzcore
from fuzzcore_plugins.oracles.label import Label
from fuzzcore_plugins.oracles.neighbours import Neighbours


class Adjacency(Label):
    """Like `label`, but abstain on a sample within the radius of a seed of another class.

    On transformations, which do not answer to the radius, it is the same as `label`.

    reject: also drop samples before the model runs, if they lie within the radius of a second
    seed of a different class, of the same class, or of any. `none` finds the most in a given time.
    """

    claim = "keeps the seed's class, unless it is as near to a seed of another class"
    replaces = ("label",)

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        reject: Literal["none", "different", "same", "all"] = "none",
    ) -> None:
        super().__init__(setup)
        if "ball" not in setup.regions:
            self.claim = Label.claim
        self._rivals = Neighbours(setup, "different")
        self._unwanted = None if reject == "none" else Neighbours(setup, reject)
        self._rivals_are_rejected = reject in ("different", "all")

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
        abstained = verdict.abstained.clone()
        radii = trial.distances[rows] if trial.tight else None
        abstained[rows] |= self._rivals.near(trial.inputs[rows], trial.seed_ids[rows], radii)
        return replace(verdict, abstained=abstained)
