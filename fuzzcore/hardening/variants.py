"""The transformations that made the findings, spread over the clean inputs."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzcore.campaign.assembly import generator
from fuzzcore.engine.mutation import Step
from fuzzcore.engine.pool import Pool
from fuzzcore.hardening.material import Examples
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.triage.rig import Rig

#: So many in a row: what is trained a little beyond a range holds better within it.
_DEPTH = 3


class Drawn(NamedTuple):
    inputs: Tensor
    #: The right answers, and the clean inputs' rows.
    labels: Tensor
    rows: Tensor


class Variants:
    """A campaign keeps few findings for each seed: too few to learn a transformation from."""

    def __init__(self, rig: Rig, clean: Examples) -> None:
        self._mutators = [each for each in rig.mutators.values() if not each.component.queries]
        self._rig, self._clean = rig, clean

    def draw(self, count: int, rng: torch.Generator) -> Drawn:
        rows = self._clean.draw(count * bool(self._mutators), rng)
        drawn = Drawn(self._clean.inputs(rows), self._clean.labels[rows], rows)
        for _ in range(_DEPTH):
            if len(drawn.rows):
                drawn = self._changed(drawn, int(torch.randint(2**31, (), generator=rng)))
        return drawn

    @torch.no_grad()
    def _changed(self, drawn: Drawn, chance: int) -> Drawn:
        setup, target = self._rig.setup, self._rig.target
        mutator = self._mutators[chance % len(self._mutators)]
        seeds = Seeds(setup.space.compact(drawn.inputs), drawn.labels, drawn.labels)
        ids = torch.arange(len(seeds), device=setup.device)
        pool = Pool(replace(setup, seeds=seeds), ids, None, 0, mutator.component.note_size)  # type: ignore[arg-type]
        models = target.gradient, target.joint_gradient, target.logits, ()
        step = Step(generator(setup.device, chance), *models, lambda: None)
        mutants, rows, notes = mutator.mutate(pool.parents(ids, mutator.component.note_size), step)
        samples = mutator.admitted(pool.parents(rows).bear(mutants, notes, "transform", setup.ball))
        return Drawn(samples.inputs, samples.labels, drawn.rows[samples.seed_ids])
