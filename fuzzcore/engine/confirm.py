"""A failure is stored only if it happens again, or is certain to."""

import numpy as np
import torch

from fuzzcore.engine.batches import Samples
from fuzzcore.engine.examiner import Examiner
from fuzzcore.engine.findings import Leads
from fuzzcore.engine.results import LEAST_SEVERITY, Results
from fuzzcore.errors import log

_RUNS_IF_UNSTEADY = 4
_IF_ALONE = (
    "The model is random, or depends on the other rows of its batch. "
    "Make it deterministic: until then, its findings may not reproduce."
)
_IF_COMPARED = (
    "A model is random or, as in dynamic quantisation, depends on the other rows of its batch. "
    "To reproduce a finding, run its input alone."
)


class Confirmer:
    def __init__(self, examiner: Examiner) -> None:
        self._examiner = examiner
        self._warned = False

    def confirm(self, samples: Samples, results: Results, leads: Leads) -> Leads:
        """The leads that fail in the same way among other batch-mates, as far as queries last.

        Where models are compared they have none: a quantised or half-precision copy often depends
        on its batch by as much as it differs from the original. Nor have they for a touchy model.
        """
        target = self._examiner.target
        if all(model.repeatable for model in (target, *target.rivals)):
            return leads
        for _ in range(_RUNS_IF_UNSTEADY if target.is_unsteady else 1):
            leads = self._again(samples, results, leads)
        return leads

    def _again(self, samples: Samples, results: Results, leads: Leads) -> Leads:
        target = self._examiner.target
        leads = leads.take(slice(int(min(len(leads), target.allowance))))
        if not leads:
            return leads
        rows = torch.from_numpy(leads.rows).to(samples.inputs.device)
        alone = bool(target.rivals) or target.is_touchy
        _, again = self._examiner.examine(samples.take(rows), alone=alone)
        before, after = (leads.oracles, leads.rows), (leads.oracles, np.arange(len(leads)))
        same = again.failed[after] & (again.outcome[after] == results.outcome[before])
        if again.predicted.ndim == 1:  # values may round otherwise, but a class must hold
            same &= again.predicted == results.predicted[leads.rows]
        if not self._warned and (~same & (results.severity[before] > 100 * LEAST_SEVERITY)).any():
            self._warned = True
            log.warning(
                "a failure did not repeat when its input was run again, so it was not stored.\n"
                + (_IF_COMPARED if target.rivals else _IF_ALONE)
            )
        return leads.take(same & again.solid[after])
