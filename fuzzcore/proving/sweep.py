"""VeriVis: running every distinct result of a transformation, the mildest first."""

import hashlib
import zlib
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fuzzcore.corpus.claims import Standing
from fuzzcore.engine.batches import Samples
from fuzzcore.engine.findings import Leads
from fuzzcore.engine.limits import Limits
from fuzzcore.engine.pulse import Halt
from fuzzcore.engine.transformation import Transformation
from fuzzcore.errors import InputError, log
from fuzzcore.proving.audit import require_complete, rivals_digest
from fuzzcore.proving.job import Job

_SEEDS_COUNTED = 32
#: With more cases, their number is told beforehand.
_FEW_CASES = 10_000
#: A campaign divides a continuous range into at least so many steps.
_FEWEST_STEPS = 100


@dataclass
class _Walk:
    """One seed on its way through its cases."""

    seed: int
    cases: Tensor
    cursor: int
    #: Digests of the images that it has had. They must not collide, or a case would be missed.
    seen: set[bytes] = field(default_factory=set)


class Sweep:
    def __init__(self, job: Job, limits: Limits) -> None:
        self._job, self._engine, self._seeds = job, job.engine, job.claim.seeds
        self._mutator = job.mutator
        if not isinstance(self._mutator.component, Transformation):
            raise InputError(
                f"the mutator '{self._mutator.name}' is no transformation, so it cannot be swept.",
                "Name one such as rotate or brightness. For a ball, there is `fuzzcore verify`.",
            )
        if self._engine.examiner.target.is_unsteady:
            raise InputError(
                "the model answers one input in several ways, so running each once proves nothing.",
                "Make it deterministic, and independent of the other rows of its batch.",
            )
        first = int(job.usable.argmax())
        require_complete(job, first, self._cases(first))
        job.claim.renew(basis=rivals_digest(job))
        self._limits = limits.after(job.engine.spent())
        self._waiting = deque(np.flatnonzero(job.usable & ~self._seeds["done"]).tolist())
        some = list(self._waiting)[:: max(1, len(self._waiting) // _SEEDS_COUNTED)]
        counts = [len(self._cases(seed)) for seed in some or [first]]
        #: Before equal images are left out, and before a failure ends a seed's.
        self._total = round(sum(counts) / len(counts) * len(self._waiting))
        self._done = int(self._seeds["cursor"][list(self._waiting)].sum())
        if self._total - self._done > _FEW_CASES:
            about = "up to" if len(set(counts)) == 1 or len(some) == len(self._waiting) else "about"
            log.info(
                f"this sweep has {about} {self._total - self._done:,} cases to run, "
                f"for {len(self._waiting):,} seeds. Ctrl-C saves and stops."
            )

    def run(self) -> None:
        walks: list[_Walk] = []
        while walks or self._waiting:
            self._job.tick("Sweeping", min(self._done, self._total), self._total)
            spent, target = self._engine.spent(), self._engine.examiner.target
            if stopped := self._limits.reached(spent):
                raise Halt(stopped)
            target.allowance = self._limits.left("queries", spent)
            rows = int(min(target.step_rows, self._limits.room(spent, 1, 1)))
            while self._waiting and sum(len(w.cases) - w.cursor for w in walks) < rows:
                walks.append(self._walk(self._waiting.popleft()))
            self._step(walks, rows)
            walks = [walk for walk in walks if not self._seeds["done"][walk.seed]]

    def _cases(self, seed: int) -> Tensor:
        image = self._engine.setup.seeds.inputs(slice(seed, seed + 1))[0]
        return self._mutator.critical(image)

    def _walk(self, seed: int) -> _Walk:
        cases = self._cases(seed)
        if self._seeds["checksum"][seed] != (checksum := zlib.crc32(cases.cpu().numpy().data)):
            self._seeds[seed] = 0  # another machine or release lists them otherwise
            self._seeds["checksum"][seed] = checksum
        return _Walk(seed, cases, int(self._seeds["cursor"][seed]))

    def _step(self, walks: list[_Walk], rows: int) -> None:
        parts = []
        for walk in walks:
            parts.append(walk.cases[walk.cursor : walk.cursor + rows])
            rows -= len(parts[-1])
        owners = [walk for walk, part in zip(walks, parts, strict=True) for _ in range(len(part))]
        if samples := self._distinct(owners, torch.cat(parts)):
            self._judge(samples)
        seeds = self._seeds
        for walk, part in zip(walks, parts, strict=True):
            is_broken = seeds["standing"][walk.seed] == Standing.BROKEN
            self._done += len(walk.cases) - walk.cursor if is_broken else len(part)
            seeds["cursor"][walk.seed] = walk.cursor = walk.cursor + len(part)
            seeds["done"][walk.seed] = is_broken or walk.cursor >= len(walk.cases)
            if seeds["done"][walk.seed] and seeds["standing"][walk.seed] == Standing.OPEN:
                # A mutator that admits none of its own cases has shown nothing.
                has_run = seeds["cases"][walk.seed] > 0
                seeds["standing"][walk.seed] = Standing.PROVED if has_run else Standing.UNDECIDED

    def _distinct(self, owners: list[_Walk], parameters: Tensor) -> Samples | None:
        """The images that their seeds have not had, or had with another right answer."""
        if not owners:
            return None
        setup = self._engine.setup
        ids = torch.tensor([walk.seed for walk in owners], device=setup.device)
        images = setup.space.snap(self._mutator.apply(setup.seeds.inputs(ids), parameters))
        samples = self._job.samples(images, ids, parameters)
        samples = self._mutator.admitted(samples)
        if not samples:
            return None
        compact, labels = setup.space.compact(samples.inputs).cpu(), samples.labels.cpu()
        answers = labels.reshape(len(samples), -1)
        if setup.task == "regression":
            answers = torch.cat([answers, samples.seed_scores.cpu()], 1)
        fresh = []
        rows = samples.mutant_rows.tolist(), compact.numpy(), answers.contiguous().numpy()
        for place, (row, image, answer) in enumerate(zip(*rows, strict=True)):
            digest = hashlib.sha256(image.data).digest() + answer.tobytes()
            if digest not in owners[row].seen:
                owners[row].seen.add(digest)
                fresh.append(place)
        return samples.take(torch.tensor(fresh, dtype=torch.int64, device=setup.device))

    def _judge(self, batch: Samples) -> None:
        """Nothing is marked until the model has answered for all, so that a step can be redone."""
        job, standings = self._job, self._seeds["standing"]
        batch = replace(batch, mutant_rows=torch.arange(len(batch), device=batch.seed_ids.device))
        is_judged, parts = (
            np.zeros(len(batch), np.bool_),
            list(self._engine.isolator.examine(batch)),
        )
        marks: list[tuple[int, int, Standing]] = []
        for samples, trial, results in parts:
            places = samples.mutant_rows.cpu().numpy()
            is_judged[places] = ~results.abstained.any(0) & ~results.failed.any(0)
            leads = _first_of_each_seed(results.solid, results.seed_ids)
            if trial is not None:
                leads = self._engine.confirmer.confirm(samples, results, leads)
            job.keep(samples, results, leads)
            thin = _first_of_each_seed(results.failed & ~results.solid, results.seed_ids)
            for own, standing in ((thin, Standing.OFF_GRID), (leads, Standing.BROKEN)):
                marks += ((places[r], results.seed_ids[r], standing) for r in own.rows.tolist())
        ids = batch.seed_ids.cpu().numpy()
        np.add.at(self._seeds["cases"], ids, 1)
        for place, seed, standing in sorted(marks):
            if standings[seed] < Standing.OFF_GRID:
                self._seeds["parameters"][seed] = batch.notes[place].tolist()
            standings[seed] = max(standings[seed], standing)
        np.maximum.at(standings, ids[~is_judged], Standing.UNDECIDED)


def amounts_in_words(job: Job) -> str:
    """A sentence for the claim, if the cases are only steps through a continuous range."""
    component = job.mutator.component
    if not isinstance(component, Transformation):
        return ""
    cases = job.mutator.critical(job.engine.setup.seeds.inputs(slice(0, 1))[0])
    steps = component.every_amount()
    is_stepped = cases.dtype == steps.dtype and cases[:, 0].sort().values.equal(steps)
    if not is_stepped or len(steps) < _FEWEST_STEPS:
        return ""
    step = float(steps[-1] - steps[0]) / (len(steps) - 1)
    return f" The amounts are those that a campaign draws: multiples of {step:.4g}{component.unit}."


def _first_of_each_seed(verdicts: np.ndarray, seed_ids: np.ndarray) -> Leads:
    rows, oracles = verdicts.T.nonzero()
    return Leads(oracles, rows).take(np.unique(seed_ids[rows], return_index=True)[1])
