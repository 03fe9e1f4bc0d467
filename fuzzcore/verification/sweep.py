"""The prover of `sweep`: it runs every distinct result of a transformation (VeriVis, Pei et al.).

An image has finitely many pixels and levels, so a transformation gives it finitely many results.
The transformation's `critical` method lists parameters for all of them, the mildest first. Each row
of that list is a *case*, and its first column is the *amount*, such as an angle.

The cases of several seeds fill one batch. A case is skipped if its seed has already had the same
image. A seed ends at its first finding, and is proved if it gets to the end with every case passed.
The proof stores how far each seed has come, so a sweep can be stopped and resumed.
"""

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
from fuzzcore.engine.evaluator import Candidates
from fuzzcore.errors import InputError, log
from fuzzcore.target.digests import definition_digest
from fuzzcore.target.model import Model
from fuzzcore.verification.context import ProofContext

#: The total of all cases is estimated from about this many seeds.
_SEEDS_COUNTED = 32
#: A sweep with more cases than this announces their number.
_FEW_CASES = 10_000
#: A campaign divides a continuous range into at least this many steps.
_MIN_STEPS = 100
#: To check that a list of cases is complete, random transformations are drawn until their images
#: have the first number of values in all. The other two numbers bound how many are drawn.
_DRAWN_VALUES, _MIN_DRAWS, _MAX_DRAWS = 2**20, 16, 2048
#: To test a stored proof, at most this many cases of each seed are run again.
_MAX_RERUNS = 8


@dataclass
class _ActiveSeed:
    """A seed whose cases are being run."""

    seed: int
    #: `[cases, parameters]`: the cases that have not been run yet.
    remaining: Tensor
    #: Digests of the images already run for this seed. They are long, since a collision would skip
    #: a case.
    seen: set[bytes] = field(default_factory=set)


class Sweep:
    """Runs the cases of each seed that is not done.

    The constructor raises `InputError` if a sweep of this mutator or this model proves nothing. So
    a refusal comes before a corpus is written.
    """

    def __init__(self, context: ProofContext, limits: Limits) -> None:
        self.context, self._engine = context, context.engine
        #: `[seeds]`: the proof's record of each seed, which is updated in place.
        self._states = context.proof.seeds
        mutator, usable = context.mutator, context.session.table.usable
        if not isinstance(mutator.component, Transformation):
            raise InputError(
                f"the mutator '{mutator.name}' is no transformation, so it cannot be swept.",
                "Name one such as rotate or brightness. For a ball, there is `fuzzcore verify`.",
            )
        if self._engine.target.traits.nondeterministic:
            raise InputError(
                "the model answers one input in several ways, so running each once proves nothing.",
                "Make it deterministic, and independent of the other rows of its batch.",
            )
        self._transformation = mutator.component
        _require_cases_cover_draws(context, self._transformation, int(usable.argmax()))
        context.proof.set_model(basis=_against_digest(context))
        self._limits = limits.after(self._engine.usage())
        waiting = np.flatnonzero(usable & ~self._states["done"]).tolist()
        self._waiting = deque(waiting)
        counted = waiting[:: max(1, len(waiting) // _SEEDS_COUNTED)]
        counts = [len(_cases(context, seed)) for seed in counted]
        #: For showing progress: the estimated cases of the waiting seeds, and how many are done.
        #: Both numbers include the cases that are skipped.
        self._total = round(sum(counts) / max(1, len(counts)) * len(waiting))
        self._done = int(self._states["cursor"][waiting].sum())
        if self._total - self._done > _FEW_CASES:
            about = "up to" if len(set(counts)) == 1 or counted == waiting else "about"
            log.info(
                f"this sweep has {about} {self._total - self._done:,} cases to run, "
                f"for {len(waiting):,} seeds. Ctrl-C saves and stops."
            )

    def claim(self) -> str:
        """Return the claim. It states the spacing if the cases only step through a real range."""
        component, header = self._transformation, self.context.session.header
        text = f"Every result of {component.limits} {header.components.claim}."
        cases, steps = _cases(self.context, 0), component.every_amount()
        is_stepped = cases.dtype == steps.dtype and cases[:, 0].sort().values.equal(steps)
        if is_stepped and len(steps) >= _MIN_STEPS:
            spacing = f"{float(steps[-1] - steps[0]) / (len(steps) - 1):.4g}{component.unit}"
            text += f" The amounts are those that a campaign draws: multiples of {spacing}."
        return text

    def run(self) -> None:
        """Run the cases until every seed is done. Raise `StopStep` at a limit or a signal."""
        active: list[_ActiveSeed] = []
        while active or self._waiting:
            self.context.tick("Sweeping", min(self._done, self._total), self._total)
            usage, target = self._engine.usage(), self._engine.target
            if stopped := self._limits.reached(usage):
                raise StopStep(stopped)
            target.budget.left = self._limits.left("queries", usage)
            rows = int(min(target.step_rows, self._limits.max_samples(usage, 1, 1)))
            while self._waiting and sum(len(each.remaining) for each in active) < rows:
                active.append(self._activate(self._waiting.popleft()))
            self._step(active, rows)
            active = [each for each in active if not self._states["done"][each.seed]]

    def _activate(self, seed: int) -> _ActiveSeed:
        """List a seed's cases, and leave out those that an earlier command has run.

        If the list differs from that command's, the seed's progress is reset.
        """
        cases = _cases(self.context, seed)
        checksum = zlib.crc32(cases.cpu().numpy().data)
        if self._states["checksum"][seed] != checksum:
            self._states[seed] = 0  # Another machine or release has listed other cases.
            self._states["checksum"][seed] = checksum
        return _ActiveSeed(seed, cases[int(self._states["cursor"][seed]) :])

    def _step(self, active: list[_ActiveSeed], rows: int) -> None:
        """Run the next `rows` cases as one batch, and record how far each seed has come."""
        parts, owners = [], list[_ActiveSeed]()
        for each in active:
            parts.append(each.remaining[: rows - len(owners)])
            owners += [each] * len(parts[-1])
        if owners and (samples := self._new_samples(owners, torch.cat(parts))):
            self._judge(samples)
        for each, part in zip(active, parts, strict=True):
            state = self._states[each.seed]  # A view, through which the proof is changed.
            is_broken = state["standing"] == ProofStatus.BROKEN
            self._done += len(each.remaining) if is_broken else len(part)
            each.remaining = each.remaining[len(part) :]
            state["cursor"] += len(part)
            state["done"] = is_broken or len(each.remaining) == 0
            if state["done"] and state["standing"] == ProofStatus.OPEN:
                # If the mutator admits none of a seed's cases, nothing was shown.
                state["standing"] = ProofStatus.PROVED if state["cases"] else ProofStatus.UNDECIDED

    def _new_samples(self, owners: list[_ActiveSeed], cases: Tensor) -> Samples | None:
        """Return the admitted samples of these cases, without images that a seed has already had.

        `owners` has each case's seed. A repeated image is kept if its right answer differs. A seed
        with a case that an oracle screens out is marked as undecided.
        """
        context, setup = self.context, self.context.setup
        seed_ids = torch.tensor([owner.seed for owner in owners], device=setup.device)
        in_limits = _samples_in_limits(context, seed_ids, cases)
        samples = self._engine.evaluator.admit(in_limits)
        # The claim covers a case that an oracle screens out, so its seed cannot be proved.
        unjudged = in_limits.seed_ids[~torch.isin(in_limits.mutant_rows, samples.mutant_rows)]
        np.maximum.at(self._states["standing"], unjudged.cpu().numpy(), ProofStatus.UNDECIDED)
        if not samples:
            return None
        answers = samples.labels.reshape(len(samples), -1)
        if setup.task_plugin.answer_kind == "values":
            answers = torch.cat([answers, samples.seed_scores], 1)
        images, is_new = _image_digests(context, samples.inputs), []
        for row, image, answer in zip(
            samples.mutant_rows.tolist(), images, answers.cpu().numpy(), strict=True
        ):
            digest = image + answer.tobytes()
            is_new.append(digest not in owners[row].seen)
            owners[row].seen.add(digest)
        return samples.take(torch.tensor(is_new, device=setup.device))

    def _judge(self, batch: Samples) -> None:
        """Run a batch, store its findings, and update the status of its seeds.

        The proof is changed only after the model has answered for the whole batch. So a step that
        was cut short can be run again.
        """
        batch = replace(batch, mutant_rows=torch.arange(len(batch), device=batch.seed_ids.device))
        has_passed = np.zeros(len(batch), np.bool_)
        # Each is a row of the batch, and the status that this row gives its seed.
        failures: list[tuple[int, ProofStatus]] = []
        with self._engine.target.on_reference():  # A case that passes is never confirmed.
            parts = self._engine.evaluator.evaluate(batch)
        for part in parts:
            results, rows = part.results, part.samples.mutant_rows.cpu().numpy()
            has_passed[rows] = results.passed
            candidates = _first_of_each_seed(results.significant, results.seed_ids)
            confirmed = self.context.confirm_and_keep(part, candidates)
            too_slight = _first_of_each_seed(
                self.context.refuting(results) & ~results.significant, results.seed_ids
            )
            failures += [(row, ProofStatus.OFF_GRID) for row in rows[too_slight.rows]]
            failures += [(row, ProofStatus.BROKEN) for row in rows[confirmed.rows]]
        seed_ids, statuses = batch.seed_ids.cpu().numpy(), self._states["standing"]
        np.add.at(self._states["cases"], seed_ids, 1)
        for row, status in sorted(failures):
            seed = seed_ids[row]
            if statuses[seed] < ProofStatus.OFF_GRID:  # The first failure is the mildest.
                self._states["parameters"][seed] = batch.notes[row].tolist()
            statuses[seed] = max(statuses[seed], status)
        # An abstention, or a failure that did not repeat, also rules out a proof.
        np.maximum.at(statuses, seed_ids[~has_passed], ProofStatus.UNDECIDED)


def sweep_is_outdated(context: ProofContext) -> bool:
    """Return whether a model of --against has other code, or a passed case fails to pass again.

    Other code also reopens the proof. No case is run again if the model is known to repeat, or is a
    black box with a limit on queries.
    """
    engine = context.engine
    if context.proof.set_model(basis=_against_digest(context)):
        return True
    # A black box's queries may cost money, so a search never exceeds its limit on them.
    is_limited = engine.target.traits.opaque and engine.limits.queries is not None
    return not (engine.evaluator.is_repeatable or is_limited or _cases_still_pass(context))


def _cases_still_pass(context: ProofContext) -> bool:
    """Run a few of the cases that each seed has passed, and return whether all pass again."""
    states, engine = context.proof.seeds, context.engine
    has_passed = np.isin(states["standing"], [ProofStatus.OPEN, ProofStatus.PROVED])
    seeds = np.flatnonzero(has_passed & (states["cases"] > 0) & context.session.table.usable)
    ids, chosen = [], []
    for seed in seeds.tolist():
        cases = _cases(context, seed)[: int(states["cursor"][seed])]
        count = min(_MAX_RERUNS, 1 + int(states["cases"][seed]) // 4)
        # The most extreme case is always chosen. The others are spread evenly over the amounts.
        ranks = torch.linspace(0, len(cases) - 1, count - 1, device=cases.device).round().long()
        chosen += [cases[-1:], cases[cases[:, 0].argsort()[ranks]]]
        ids += [seed] * count
    if not ids:
        return True
    id_batches = torch.tensor(ids, device=context.setup.device).split(engine.target.step_rows)
    case_batches = torch.cat(chosen).split(engine.target.step_rows)
    for seed_ids, cases in zip(id_batches, case_batches, strict=True):
        samples = engine.evaluator.admit(_samples_in_limits(context, seed_ids, cases))
        if samples and not all(p.results.passed.all() for p in engine.evaluator.evaluate(samples)):
            return False
    return True


def _require_cases_cover_draws(
    context: ProofContext, transformation: Transformation, seed: int
) -> None:
    """Raise if a random draw of the transformation gives the seed an image that no case gives.

    A sweep would miss that image, and so prove nothing. This is a spot check, on one seed.
    """
    setup, mutator, cases = context.setup, context.mutator, _cases(context, seed)
    count = max(_MIN_DRAWS, min(_MAX_DRAWS, _DRAWN_VALUES // setup.space.size))
    with mutator.attribute_errors():
        drawn = transformation.draw(count, torch.Generator(setup.device).manual_seed(0))
    listed = {tuple(row) for row in cases[torch.isin(cases[:, 0], drawn[:, 0])].tolist()}
    drawn = drawn[[tuple(row) not in listed for row in drawn.tolist()]]
    if not len(drawn):
        return

    def digests(parameters: Tensor) -> list[bytes]:
        seed_ids = torch.full((len(parameters),), seed, device=setup.device)
        return _image_digests(context, _transformed(context, seed_ids, parameters))

    missing = dict(zip(digests(drawn), drawn.tolist(), strict=True))
    # A draw usually gives the image of a case with a neighbouring amount, so those are tried first.
    amounts, order = cases[:, 0].double().sort()
    above = torch.searchsorted(amounts, drawn[:, 0].double().contiguous())
    neighbours = [cases[order[ranks.clamp(0, len(cases) - 1)]] for ranks in (above, above - 1)]
    for part in (*neighbours, *cases.split(len(drawn))):
        for digest in digests(part):
            missing.pop(digest, None)
        if not missing:
            return
    raise InputError(
        f"the mutator '{mutator.name}' cannot be swept: a campaign draws an image, at "
        f"{mutator.describe(next(iter(missing.values())))}, that none of its cases gives.",
        "Make its `critical` list every amount, and whatever else `apply` leaves to chance. "
        + mutator.how_to_sweep(),
    )


def _cases(context: ProofContext, seed: int) -> Tensor:
    """Return all of a seed's cases as `[cases, parameters]`, the mildest first."""
    return context.mutator.critical(context.seed_input(seed)[0])


def _transformed(context: ProofContext, seed_ids: Tensor, cases: Tensor) -> Tensor:
    """Return `[rows, *shape]`: each seed transformed by its row of `cases`, on the grid."""
    seeds = context.setup.seeds.inputs(seed_ids)
    return context.setup.space.snap(context.mutator.apply(seeds, cases))


def _samples_in_limits(context: ProofContext, seed_ids: Tensor, cases: Tensor) -> Samples:
    """Return the samples for those of the cases that the mutator admits."""
    samples = context.samples(_transformed(context, seed_ids, cases), seed_ids, cases)
    return context.mutator.admitted(samples)


def _image_digests(context: ProofContext, images: Tensor) -> list[bytes]:
    compact = context.setup.space.compact(images).cpu().contiguous().numpy()
    return [hashlib.sha256(image.data).digest() for image in compact]


def _against_digest(context: ProofContext) -> str | None:
    """Return a digest of the code of the models of --against, or None if there are none."""
    models = context.engine.target.against_models
    return "".join(definition_digest(Model(model.module)) for model in models) or None


def _first_of_each_seed(verdicts: np.ndarray, seed_ids: np.ndarray) -> Candidates:
    """Return the first failing row of each seed with its oracle, from `[oracles, rows]` bools."""
    rows, oracles = verdicts.T.nonzero()
    return Candidates(oracles, rows).take(np.unique(seed_ids[rows], return_index=True)[1])
