"""The oracle for NaN and infinity."""

from contextlib import suppress

import torch

import fuzzcore


class NonFinite(fuzzcore.Oracle):
    """Fail a sample that gives NaN or infinity, in the outputs or in a layer on the way.

    The layers are those of coverage, and there are none with --black-box. A finding is named for
    the first place where it shows.
    """

    claim = "gives no NaN and no infinity"
    checks_seeds = True

    def __init__(self, setup: fuzzcore.Setup) -> None:
        self._places = []
        with suppress(fuzzcore.Unavailable):
            self._places = [f"the layer {layer.name}" for layer in setup.layers]
            self.reads = ("nonfinite",)
        self._places += ["the outputs", *(f"the outputs of {m.name}" for m in setup.against)]

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        places = [trial.nonfinite] if self.reads else []
        places.append(~trial.scores.isfinite().all(1, keepdim=True))
        if trial.against.numel():
            places.append(~trial.against.isfinite().all(2))
        failed, first = torch.cat(places, 1).max(1)
        return fuzzcore.Verdict(failed, outcome=first)

    def describe(self, outcome: int) -> str:
        return f"NaN or infinity in {self._places[outcome]}"
