"""The oracle for NaN and infinity."""

from contextlib import suppress

import torch

import fuzzcore


class NonFinite(fuzzcore.Oracle):
    """Fail a sample that gives NaN or infinity, in the outputs or in a layer on the way.

    It checks the layers that coverage measures, and none with --black-box. A finding's outcome is
    the first place where such a value occurs.
    """

    claim = "gives no NaN and no infinity"
    checks_seeds = any_task = True

    def __init__(self, setup: fuzzcore.Setup) -> None:
        #: The name of each outcome, in the order of the columns in `judge`.
        self._places = []
        with suppress(fuzzcore.Unavailable):
            self._places = [f"the layer {layer.name}" for layer in setup.layers]
            self.reads = ("nonfinite",)
        self._places += ["the outputs", *(f"the outputs of {m.name}" for m in setup.against)]

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        is_bad = [trial.nonfinite] if self.reads else []
        is_bad.append(~trial.scores.isfinite().all(1, keepdim=True))
        if trial.against.numel():
            is_bad.append(~trial.against.isfinite().all(2))
        failed, first = torch.cat(is_bad, 1).max(1)
        return fuzzcore.Verdict(failed, outcome=first)

    def describe(self, outcome: int) -> str:
        return f"NaN or infinity in {self._places[outcome]}"
