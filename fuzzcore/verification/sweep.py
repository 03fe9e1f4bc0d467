"""VeriVis: running every distinct result of a transformation, the mildest first."""

import hashlib
import zlib
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fuzzcore.contracts.batches import Samples
from fuzzcore.contracts.transformation import Transformation
from fuzzcore.corpus.schema.proofs import ProofStatus
from fuzzcore.engine.budget import Limits, StopStep
from fuzzcore.engine.results import Candidates
from fuzzcore.errors import InputError, log
from fuzzcore.target.model import Model, definition_digest
from fuzzcore.verification.job import ProofRun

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
    def __init__(self, job: ProofRun, limits: Limits) -> None:
        self._job, self._engine, self._seeds = job, job.engine, job.claim.seeds
        self._mutator = job.mutator
        if not isinstance(self._mutator.component, Transformation):
            raise InputError(
                f"the mutator '{self._mutator.name}' is no transformation, so it cannot be swept.",
                "Name one such as rotate or brightness. For a ball, there is `fuzzcore verify`.",
            )
        if self._engine.target.traits.nondeterministic:
            raise InputError(
                "the model answers one input in several ways, so running each once proves nothing.",
                "Make it deterministic, and independent of the other rows of its batch.",
            )
        first = int(job.usable.argmax())
        require_complete(job, first, self._cases(first))
        job.claim.set_model(basis=rivals_digest(job))
        self._limits = limits.after(job.engine.usage())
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
            spent, target = self._engine.usage(), self._engine.target
            if stopped := self._limits.reached(spent):
                raise StopStep(stopped)
            target.budget.left = self._limits.left("queries", spent)
            rows = int(min(target.step_rows, self._limits.max_samples(spent, 1, 1)))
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
            is_broken = seeds["standing"][walk.seed] == ProofStatus.BROKEN
            self._done += len(walk.cases) - walk.cursor if is_broken else len(part)
            seeds["cursor"][walk.seed] = walk.cursor = walk.cursor + len(part)
            seeds["done"][walk.seed] = is_broken or walk.cursor >= len(walk.cases)
            if seeds["done"][walk.seed] and seeds["standing"][walk.seed] == ProofStatus.OPEN:
                # A mutator that admits none of its own cases has shown nothing.
                has_run = seeds["cases"][walk.seed] > 0
                seeds["standing"][walk.seed] = (
                    ProofStatus.PROVED if has_run else ProofStatus.UNDECIDED
                )

    def _distinct(self, owners: list[_Walk], parameters: Tensor) -> Samples | None:
        """The images that their seeds have not had, or had with another right answer."""
        if not owners:
            return None
        setup = self._engine.setup
        ids = torch.tensor([walk.seed for walk in owners], device=setup.device)
        images = setup.space.snap(self._mutator.apply(setup.seeds.inputs(ids), parameters))
        samples = self._job.samples(images, ids, parameters)
        samples = self._engine.evaluator.admit(samples, self._mutator)
        if not samples:
            return None
        compact, labels = setup.space.compact(samples.inputs).cpu(), samples.labels.cpu()
        answers = labels.reshape(len(samples), -1)
        if setup.task_plugin.answer_kind == "values":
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
        is_judged = np.zeros(len(batch), np.bool_)
        marks: list[tuple[int, int, ProofStatus]] = []
        for part in self._engine.evaluator.evaluate(batch):
            results, places = part.results, part.samples.mutant_rows.cpu().numpy()
            is_judged[places] = results.passed
            failures = _first_of_each_seed(results.significant, results.seed_ids)
            failures = job.confirm_and_keep(part, failures)
            thin = _first_of_each_seed(results.failed & ~results.significant, results.seed_ids)
            for own, standing in ((thin, ProofStatus.OFF_GRID), (failures, ProofStatus.BROKEN)):
                marks += ((places[r], results.seed_ids[r], standing) for r in own.rows.tolist())
        ids = batch.seed_ids.cpu().numpy()
        np.add.at(self._seeds["cases"], ids, 1)
        for place, seed, standing in sorted(marks):
            if standings[seed] < ProofStatus.OFF_GRID:
                self._seeds["parameters"][seed] = batch.notes[place].tolist()
            standings[seed] = max(standings[seed], standing)
        np.maximum.at(standings, ids[~is_judged], ProofStatus.UNDECIDED)


def amounts_in_words(job: ProofRun) -> str:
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


def _first_of_each_seed(verdicts: np.ndarray, seed_ids: np.ndarray) -> Candidates:
    rows, oracles = verdicts.T.nonzero()
    return Candidates(oracles, rows).take(np.unique(seed_ids[rows], return_index=True)[1])


#: The values in all the images that are drawn, which bound their number.
_DRAWN_VALUES, _FEWEST_DRAWS, _MOST_DRAWS = 2**20, 16, 2048
_CASES_RUN_AGAIN = 8


def require_complete(job: ProofRun, seed: int, cases: Tensor) -> None:
    """Refuse a list of cases that lacks an image which a campaign draws for this seed."""
    setup, component = job.engine.setup, job.mutator.component
    assert isinstance(component, Transformation)
    count = max(_FEWEST_DRAWS, min(_MOST_DRAWS, _DRAWN_VALUES // setup.space.size))
    with job.mutator.attribute_errors():
        drawn = component.draw(count, torch.Generator(setup.device).manual_seed(0))
    listed = {tuple(row) for row in cases[torch.isin(cases[:, 0], drawn[:, 0])].tolist()}
    drawn = drawn[[tuple(row) not in listed for row in drawn.tolist()]]
    if not len(drawn):
        return

    def digests(parameters: Tensor) -> list[bytes]:
        ids = torch.full((len(parameters),), seed, device=setup.device)
        images = setup.space.snap(job.mutator.apply(setup.seeds.inputs(ids), parameters))
        compact = setup.space.compact(images).cpu().contiguous().numpy()
        return [hashlib.sha256(image.data).digest() for image in compact]

    missing = dict(zip(digests(drawn), drawn.tolist(), strict=True))
    # A draw usually equals a case with a neighbouring amount, so those are tried first.
    amounts, order = cases[:, 0].double().sort()
    above = torch.searchsorted(amounts, drawn[:, 0].double().contiguous())
    neighbours = [cases[order[(above - step).clamp(0, len(cases) - 1)]] for step in (0, 1)]
    for part in (*neighbours, *cases.split(len(drawn))):
        for digest in digests(part):
            missing.pop(digest, None)
        if not missing:
            return
    raise InputError(
        f"the mutator '{job.mutator.name}' cannot be swept: a campaign draws an image, at "
        f"{job.mutator.describe(next(iter(missing.values())))}, that none of its cases gives.",
        "Make its `critical` list every amount, and whatever else `apply` leaves to chance. "
        + job.mutator.how_to_sweep(),
    )


def rivals_digest(job: ProofRun) -> str | None:
    """Of the code of the models of --against, if there are any."""
    against_models = job.engine.target.against_models
    return "".join(definition_digest(Model(rival.module)) for rival in against_models) or None


def passed_cases_still_pass(job: ProofRun) -> bool:
    """Run a few of each seed's finished cases again, spread over its range."""
    setup, seeds, target = job.engine.setup, job.claim.seeds, job.engine.target
    has_passed = np.isin(seeds["standing"], [ProofStatus.OPEN, ProofStatus.PROVED]) & (
        seeds["cases"] > 0
    )
    ids, parameters = [], []
    for seed in np.flatnonzero(has_passed & job.usable).tolist():
        cases = job.mutator.critical(setup.seeds.inputs(slice(seed, seed + 1))[0])
        cases = cases[: int(seeds["cursor"][seed])]
        count = min(_CASES_RUN_AGAIN, 1 + int(seeds["cases"][seed]) // 4)
        # The most extreme case is always among them, and for more cases both ends of the range.
        places = torch.linspace(0, len(cases) - 1, count - 1, device=cases.device).round().long()
        parameters += [cases[-1:], cases[cases[:, 0].argsort()[places]]]
        ids += [seed] * count
    if not ids:
        return True
    every = torch.tensor(ids, device=setup.device), torch.cat(parameters)
    for own, notes in zip(*(each.split(target.step_rows) for each in every), strict=True):
        images = setup.space.snap(job.mutator.apply(setup.seeds.inputs(own), notes))
        samples = job.engine.evaluator.admit(job.samples(images, own, notes), job.mutator)
        for _, _, results in job.engine.evaluator.evaluate(samples) if samples else ():
            if not results.passed.all():
                return False
    return True
