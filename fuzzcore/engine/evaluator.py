"""Running samples, judging them, confirming their failures, and describing those as findings.

The loop, replay, minimize, sweep and verify all use `Evaluator`, so a failure means the same in
each of them. If the model raises, `CrashIsolator` tells an input that breaks it from an outage.

`Results` holds a judged batch in NumPy arrays, in which small vectors are cheaper than in torch.
"""

import zlib
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Samples, Trial, make_trial
from fuzzcore.contracts.setup import Setup
from fuzzcore.contracts.task import Task
from fuzzcore.corpus.schema.counters import PAIR_BASE
from fuzzcore.corpus.schema.explanations import Explanation
from fuzzcore.corpus.schema.findings import (
    NONFINITE,
    NONFINITE_AGAINST,
    OUTCOMES,
    FindingRecord,
    checksum_of,
)
from fuzzcore.corpus.schema.header import EXCEPTION
from fuzzcore.engine.crashes import CrashIsolator
from fuzzcore.engine.guards import GuardedOracle
from fuzzcore.engine.mutator_guard import GuardedMutator
from fuzzcore.engine.relabelling import relabellings_of
from fuzzcore.engine.task_guard import TaskError
from fuzzcore.errors import ModelError, ModelRaised, RunError, describe, log
from fuzzcore.inputs.scores import confidences
from fuzzcore.target.executor import Executor
from fuzzcore.target.layers import Reading
from fuzzcore.target.outputs import Answer
from fuzzcore.util.paths import without_folders

# A failure of less severity is not stored, since it may be rounding: batch size, memory layout and
# hardware move ordinary logits by up to about 4e-5. Oracles divide by the scores' unit, so that
# this holds at any scale.
LEAST_SEVERITY = 1e-3
#: The fields of `Results` that have one row for each oracle.
_VERDICT_FIELDS = ("failed", "abstained", "outcome", "severity", "triggers")


@dataclass(frozen=True)
class Results:
    """The verdicts on a batch, with what is needed to count and to store them."""

    #: `[rows]`.
    seed_ids: NDArray[np.int64]
    distances: NDArray[np.float32]
    #: `[rows, ...]`. A predicted class is -1 where the model gave none, as for NaN.
    labels: NDArray[Any]
    predicted: NDArray[Any]
    #: `[rows, models, ...]`: the predictions of the models of --against.
    against: NDArray[Any]
    #: `[rows, outputs]`, or NaN where the model raised or gave a bare label.
    scores: NDArray[np.float32]
    #: `[rows]`: the number that stands for the right and the predicted class together, or -1 if
    #: the row has no wrong class.
    pairs: NDArray[np.int64]
    #: `[rows]`: what the model raised, in words, or "" where it answered.
    raised: NDArray[np.object_]
    #: `[rows]`: the least `Verdict.slack`. It is 0 if an oracle has excused a failure, and
    #: infinite if the row fails or no oracle says.
    slacks: NDArray[np.float32]
    #: `[oracles, rows]`. A row on which the model raised is failed by an extra, last oracle.
    failed: NDArray[np.bool_]
    abstained: NDArray[np.bool_]
    outcome: NDArray[np.int64]
    severity: NDArray[np.float32]
    #: `[oracles, rows]`: the neuron that each failure depends on, or "". See `triggers.py`.
    triggers: NDArray[np.object_]

    @property
    def significant(self) -> NDArray[np.bool_]:
        """`[oracles, rows]`: the failures that are severe enough to be stored."""
        return self.failed & (self.severity >= LEAST_SEVERITY)

    @property
    def passed(self) -> NDArray[np.bool_]:
        """`[rows]`: the rows that every oracle has judged, and none has failed."""
        return np.asarray(~(self.failed | self.abstained).any(0))

    @classmethod
    def joined(cls, parts: Sequence[Self], order: NDArray[Any], oracles: int) -> Self:
        """Concatenate the parts' rows, and index them by `order`.

        Verdicts are padded to `oracles` rows, since only a crash has a row for the extra oracle.
        """
        columns = {}
        for name in vars(parts[0]):
            arrays = [getattr(part, name) for part in parts]
            if name in _VERDICT_FIELDS:
                arrays = [np.pad(array, [(0, oracles - len(array)), (0, 0)]) for array in arrays]
                columns[name] = np.concatenate(arrays, 1)[:, order]
            else:
                columns[name] = np.concatenate(arrays)[order]
        return cls(**columns)


class Evaluated(NamedTuple):
    """Samples that were run and judged together."""

    samples: Samples
    #: The model's answers, as trackers see them. None for a sample on which the model raised.
    trial: Trial | None
    results: Results


@dataclass(frozen=True)
class Candidates:
    """Failures that may become findings, as positions in the `[oracles, rows]` of a `Results`."""

    oracles: NDArray[np.intp]
    rows: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: NDArray[Any] | slice) -> Self:
        return type(self)(self.oracles[chosen], self.rows[chosen])


#: A finding with its example, which is in the stored form of `Space.compact`.
Evidence = tuple[FindingRecord, NDArray[Any]]

_RUNS_IF_NONDETERMINISTIC = 4
#: What the size of a batch may do to a score by rounding, as a share of the largest score.
_BATCH_NOISE = 1e-3
#: Beyond this logit, a probability in float32 is too coarse to be compared.
_SATURATED = 8
#: One batch in this many is compared with the models' references, and of it one row in this many.
#: Confirming would never show a conversion that hides failures.
_SPOT_CHECK_SPACING = 16
_HINT_FOR_ONE_MODEL = (
    "The model is random, or depends on the other rows of its batch. "
    "Make it deterministic: until then, its findings may not reproduce."
)
_HINT_FOR_SEVERAL_MODELS = (
    "A model is random or, as in dynamic quantisation, depends on the other rows of its batch. "
    "To reproduce a finding, run its input alone."
)


class Evaluator:
    """Runs samples on the model, asks the oracles, and turns confirmed failures into findings.

    A sample passes through `admit`, `evaluate`, `confirm` and `evidence`, in that order.
    """

    def __init__(self, setup: Setup, target: Executor, oracles: Sequence[GuardedOracle]) -> None:
        self.setup, self.target, self.oracles = setup, target, oracles
        self.crashes = CrashIsolator(target)
        #: The name of each row of the verdicts. The last is for a model that raises.
        self.oracle_names = [*(oracle.name for oracle in oracles), EXCEPTION]
        #: What the oracles need from the model's layers.
        self.readings = sorted({reading for each in oracles for reading in each.component.reads})
        self._task = setup.task_plugin
        self._models = target, *target.against_models
        self._has_warned = False
        #: The batches that this process has evaluated. It times the checks of conversions.
        self.batches = 0

    @property
    def is_repeatable(self) -> bool:
        """Whether every model is certain to give an input the same answer again."""
        return all(model.traits.repeatable for model in self._models)

    @property
    def confirms_alone(self) -> bool:
        """Whether a failure counts only if it happens in a batch of its own.

        That holds for a batch-sensitive target. It also holds where models are compared, since a
        quantised or half-precision copy often depends on its batch by as much as it differs from
        the original.
        """
        return bool(self.target.against_models) or self.target.traits.batch_sensitive

    def admit(self, samples: Samples, mutator: GuardedMutator | None = None) -> Samples:
        """Return the samples that keep the mutator's limits and pass every oracle's `screen`."""
        if mutator:
            samples = mutator.admitted(samples)
        for oracle in self.oracles:
            samples = oracle.screen(samples)
        return samples

    def evaluate(
        self, samples: Samples, readings: Collection[Reading] = (), alone: bool = False
    ) -> list[Evaluated]:
        """Run and judge a batch. If the model raises, it is halved until the cause is found.

        Returns:
            The batch whole, or in pieces. A sample that makes the model raise is a piece without a
            trial. A sample on which it raises only sometimes is left out.
        """
        waiting, done = [samples], []
        self.batches += 1
        if self.batches % _SPOT_CHECK_SPACING == 0:
            self._check_conversions(samples.inputs[::_SPOT_CHECK_SPACING])
        while waiting:
            part, was_flaky = waiting.pop(), self.target.traits.flaky
            try:
                done.append(self.judge(part, readings, alone))
            except ModelRaised as error:
                # A conversion may raise where its model does not.
                if self._check_conversions(part.inputs):
                    waiting.append(part)
                    continue
                seed_answer = self.crashes.wait_for_recovery(error, part.seeds[:1])
                if len(part) > 1:
                    middle = len(part) // 2
                    waiting += part.take(slice(middle, None)), part.take(slice(middle))
                elif self.crashes.is_caused_by(part, error):
                    done.append(Evaluated(part, None, self._crash(part, error, seed_answer)))
                elif not was_flaky:  # From now on the executor repeats a call that raises.
                    waiting.append(part)
                else:
                    self.crashes.last_error = error
        return done

    def evaluate_all(self, samples: Samples, alone: bool = False) -> tuple[Results, list[Trial]]:
        """Like `evaluate`, but raise `ModelError` unless every row gets a verdict.

        Returns:
            The results in the order of `samples`, and the trials of the rows that were answered.
            A trial's `mutant_rows` are positions in `samples`.
        """
        positions = torch.arange(len(samples), device=self.setup.device)
        parts = self.evaluate(replace(samples, mutant_rows=positions), alone=alone)
        rows = [row for part in parts for row in part.samples.mutant_rows.tolist()]
        if len(rows) < len(samples):
            error = self.crashes.last_error
            cause = error.cause if error else "the model raised."
            raise ModelError(cause, "It does so only at times. Try again when it is steady.")
        results = [part.results for part in parts]
        trials = [part.trial for part in parts if part.trial is not None]
        return Results.joined(results, np.argsort(rows), len(self.oracle_names)), trials

    def judge(
        self,
        samples: Samples,
        readings: Collection[Reading] = (),
        alone: bool = False,
        held: Tensor | None = None,
    ) -> Evaluated:
        """Run a batch once, and ask every oracle. The arguments are those of `Executor.run`."""
        answer = self.target.run(samples.inputs, sorted({*self.readings, *readings}), alone, held)
        if answer.scores.shape[1] != self.setup.outputs:
            raise RunError(
                f"the model returned {answer.scores.shape[1]} scores for each mutant, "
                f"but {self.setup.outputs} for each seed.",
                "Make it return the same number, whatever the input and the batch size.",
            )
        return self.judge_answers(samples, answer, self.target.run_against(samples.inputs, alone))

    def judge_answers(
        self, samples: Samples, answer: Answer, against: Sequence[Answer]
    ) -> Evaluated:
        """Ask every oracle about the models' answers for a batch."""
        oracle_readings = {reading: answer.readings[reading] for reading in self.readings}
        trial = make_trial(samples, answer._replace(readings=oracle_readings), against)
        results = self._ask_oracles(trial, against)
        verdicts = {"failed": results.significant, "abstained": results.abstained}
        flags = {n: torch.from_numpy(v.any(0)).to(self.setup.device) for n, v in verdicts.items()}
        extras: dict[Any, Any] = answer.readings | flags
        return Evaluated(samples, replace(trial, **extras), results)

    def confirm(self, part: Evaluated, candidates: Candidates, runs_done: int = 0) -> Candidates:
        """Run the candidates again, and return those that fail in the same way each time.

        Candidates that the budget cannot pay for are dropped. `runs_done` is 1 if `part` is itself
        a second run. No run is needed if the models are repeatable, or if `part` is a crash, which
        `evaluate` has repeated already. A converted model is always confirmed on its reference,
        and a run that is made only for that reason costs no queries.
        """
        if part.trial is None or not candidates:
            return candidates
        runs = _RUNS_IF_NONDETERMINISTIC if self.target.traits.nondeterministic else 1
        runs = 0 if self.is_repeatable else runs - runs_done
        if not (runs or any(model.reference for model in self._models)):
            return candidates
        budget = self.target.budget
        # The margin is there to absorb another runtime's rounding, so that may use some of it up.
        least = LEAST_SEVERITY if runs else LEAST_SEVERITY / 2
        with self.target.on_reference(), nullcontext() if runs else budget.uncounted():
            for _ in range(runs or 1):
                candidates = candidates.take(slice(int(min(len(candidates), budget.left))))
                if candidates:
                    candidates = candidates.take(self._fail_again(part, candidates, least))
        return candidates

    def evidence(
        self,
        part: Evaluated,
        candidates: Candidates,
        mutator: GuardedMutator | None,
        model_id: str,
    ) -> list[Evidence]:
        """Return the record and the example that the corpus stores for each confirmed candidate."""
        if not candidates:
            return []
        setup, task, results, rows = self.setup, self._task, part.results, candidates.rows
        chosen = part.samples.take(torch.from_numpy(rows).to(setup.device))
        examples = setup.space.compact(chosen.inputs).cpu().numpy()
        changes = setup.space.changes(chosen.inputs, chosen.seeds)
        is_relabelled = chosen.labels != setup.seeds.labels[chosen.seed_ids]
        labels = task.labels_to_json(results.labels[rows])
        shares = task.probabilities(results.scores[rows])
        confidence = [None] * len(rows) if shares is None else confidences(shares)
        # The ball admitted its samples by exact arithmetic, but float32 may round the root up.
        farthest = setup.radius if chosen.region == "ball" else torch.inf
        relabellings = relabellings_of(chosen, mutator) if mutator else [None] * len(rows)
        extents: list[Any] = [None] * len(rows)
        if mutator and mutator.has_amount and chosen.region != "ball":
            extents = mutator.extents(chosen.notes).tolist()
        evidence = []
        for place, (oracle, row) in enumerate(zip(candidates.oracles, rows, strict=True)):
            notes = chosen.notes[place].tolist()
            predictions = np.concatenate([results.predicted[row, None], results.against[row]])
            predicted, *against = task.predictions_to_json(predictions)
            if results.raised[row] and task.answer_kind == "other":
                predicted, against = None, [None] * len(against)
            record = FindingRecord(
                oracle=self.oracle_names[oracle],
                region=chosen.region,
                seed=int(results.seed_ids[row]),
                outcome=int(results.outcome[oracle, row]),
                trigger=results.triggers[oracle, row],
                symptom=self.symptom(results, oracle, row),
                label=labels[place],
                relabelled=bool(is_relabelled[place].any()),
                relabelling=relabellings[place],
                predicted=predicted,
                against=against,
                confidence=confidence[place],
                distance=min(float(results.distances[row]), farthest),
                mutator=mutator.name if mutator else "",
                steps=changes[place] or (mutator.describe(notes) if mutator else ""),
                notes=notes,
                checksum=checksum_of(examples[place]),
                model=model_id,
                extent=extents[place],
                has_own_id=chosen.region != "ball",
                explanation=self._explanation(results, oracle, row),
            )
            evidence.append((record, examples[place].copy()))
        return evidence

    def symptom(self, results: Results, oracle: int, row: int) -> str:
        """Say in words why this oracle has failed this row."""
        if results.raised[row]:
            return str(results.raised[row])
        outcome, judge = int(results.outcome[oracle, row]), self.oracles[oracle]
        is_own = judge.component.has_task_outcomes and outcome not in (NONFINITE, NONFINITE_AGAINST)
        if is_own and type(self._task).symptom is not Task.symptom:
            predicted = torch.tensor(results.predicted[row], device=self.setup.device)
            return str(self._task.symptom(outcome, predicted))
        return judge.describe(outcome)

    def _explanation(self, results: Results, oracle: int, row: int) -> Explanation | None:
        """Return what the task says about a row that this oracle has failed."""
        if type(self._task).explain is Task.explain:
            return None
        outcome, device = int(results.outcome[oracle, row]), self.setup.device
        label, predicted = (
            torch.tensor(each[row], device=device) for each in (results.labels, results.predicted)
        )
        is_valid = outcome != NONFINITE and not results.raised[row] and predicted.isfinite().all()
        is_own = is_valid and self.oracles[oracle].component.has_task_outcomes
        explanation = self._task.explain(
            outcome if is_own and outcome != NONFINITE_AGAINST else None,
            self.setup.seeds.labels[results.seed_ids[row]],
            label,
            predicted if is_valid else None,
        )
        if explanation and not explanation.fits(self.setup.space.shape):
            raise TaskError(
                f"the task '{self._task.name}' returned a mask of the wrong size from `explain`.",
                "Give `Overlay.of_mask` the height and the width of the model's input.",
            )
        return explanation

    def _check_conversions(self, inputs: Tensor) -> bool:
        """Compare each converted model with its reference, and return whether one newly differs."""
        return sum(model.check_conversion(inputs) for model in self._models) > 0

    def _fail_again(
        self, part: Evaluated, candidates: Candidates, least_severity: float
    ) -> NDArray[np.bool_]:
        """Return, for each candidate, whether it fails in the same way in a new batch."""
        results, rows = part.results, torch.from_numpy(candidates.rows).to(self.setup.device)
        samples = part.samples.take(rows)
        try:
            again = self._judge_again(samples)
        except ModelRaised as error:  # It has answered these inputs before, so it is flaky.
            if not self._check_conversions(samples.inputs):
                self.crashes.drop_batch(error, samples.seeds[:1])
            return np.zeros(len(candidates), np.bool_)
        before = candidates.oracles, candidates.rows
        after = candidates.oracles, np.arange(len(candidates))
        is_same = again.failed[after] & (again.outcome[after] == results.outcome[before])
        if self._task.has_classes:  # Values may round differently, but a class must hold.
            is_same &= again.predicted == results.predicted[candidates.rows]
        if self._shows_batch_dependence(results.scores[candidates.rows[:1]], again.scores[:1]):
            is_same[1:] = False  # Only the first has run alone.
        was_clear = results.severity[before] > 100 * LEAST_SEVERITY
        has_new_cause = not is_same.all() and self._check_conversions(samples.inputs[~is_same])
        if not (self._has_warned or has_new_cause) and (was_clear & ~is_same).any():
            self._has_warned = True
            log.warning(
                "a failure did not repeat when its input was run again, so it was not stored.\n"
                + (_HINT_FOR_SEVERAL_MODELS if self.target.against_models else _HINT_FOR_ONE_MODEL)
            )
        return np.asarray(is_same & (again.severity[after] >= least_severity))

    def _judge_again(self, samples: Samples) -> Results:
        """Judge samples in a new batch. The first runs alone, to show whether that matters."""
        if self.is_repeatable or self.confirms_alone or len(samples) == 1:
            return self.judge(samples, alone=self.confirms_alone).results
        parts = [self.judge(samples.take(rows)).results for rows in (slice(1), slice(1, None))]
        return Results.joined(parts, np.arange(len(samples)), len(self.oracles))

    def _shows_batch_dependence(self, before: NDArray[Any], alone: NDArray[Any]) -> bool:
        """Return whether a sample's scores newly show that its batch matters, and warn if so.

        The seeds may hide that: a model that scales by its batch's range treats them all alike.
        """
        if self.is_repeatable or self.confirms_alone:
            return False
        if self._task.threshold:  # A probability near 1 is coarse, and its logit magnifies that.
            before, alone = (each.clip(-_SATURATED, _SATURATED) for each in (before, alone))
        scale = np.abs(before[np.isfinite(before)]).max(initial=self.setup.seeds.score_unit)
        if np.allclose(alone, before, rtol=0, atol=_BATCH_NOISE * scale, equal_nan=True):
            return False
        self.target.learn(nondeterministic=True)
        self._has_warned = True
        log.warning(
            "the model's answer for a mutant did not repeat without the other rows of its "
            f"batch. From now on, a failure must repeat alone.\n{_HINT_FOR_ONE_MODEL}"
        )
        return True

    def _ask_oracles(self, trial: Trial, against: Sequence[Answer]) -> Results:
        """Return every oracle's verdicts. A row with NaN or infinity in its scores always fails."""
        verdicts = [oracle.judge(trial) for oracle in self.oracles]
        failed, abstained, outcome, severity, slack = map(np.stack, zip(*verdicts, strict=True))
        answers: list[Trial | Answer] = [trial, *against]
        # Both are `[rows, models, ...]`, with the target first.
        is_finite = _by_model(list(map(self.is_finite, answers)))
        predicted = _by_model([each.predicted for each in answers])
        # If no oracle has clearly failed a row with NaN or infinity, the first oracle fails it.
        forced = ~is_finite.all(1) & ~(failed & (severity >= LEAST_SEVERITY)).any(0)
        if forced.any():
            failed[:, forced] = abstained[:, forced] = False
            failed[0, forced], severity[0, forced] = True, np.inf
            outcome[0, forced] = np.where(is_finite[forced, 0], NONFINITE_AGAINST, NONFINITE)
        labels, scores = trial.labels.cpu().numpy(), trial.scores.cpu().numpy()
        pairs = np.full(len(trial), -1)
        if self._task.has_classes:
            if not is_finite.all():
                # Such a row has no predicted class, unless an oracle has failed it by itself and
                # the target's scores hold no NaN.
                is_finite[:, 0] |= ~forced & ~np.isnan(scores).any(1)
                predicted[~is_finite] = -1
            is_pair = (predicted[:, 0] != labels) & (predicted[:, 0] >= 0)
            pairs = np.where(is_pair, labels * PAIR_BASE + predicted[:, 0], -1)
        return Results(
            seed_ids=trial.seed_ids.cpu().numpy(),
            distances=trial.distances.cpu().numpy(),
            labels=labels,
            predicted=predicted[:, 0],
            against=predicted[:, 1:],
            scores=np.full_like(scores, np.nan) if self.target.traits.gives_labels else scores,
            pairs=pairs,
            raised=np.full(len(trial), "", object),
            slacks=np.where(failed.any(0), np.inf, np.where(abstained, 0, slack).min(0)),
            failed=failed,
            abstained=abstained,
            outcome=outcome,
            severity=severity,
            triggers=np.full(failed.shape, "", object),
        )

    def is_finite(self, answer: Trial | Answer) -> Tensor:
        """Return `[rows]`: whether the task takes the scores as valid, and nothing else is NaN."""
        is_finite = self._task.is_finite(answer.scores)
        for values in (answer.predicted, answer.details):
            if values is not None and values.numel() and not self._task.suits_every_component:
                is_finite = is_finite & ~values.isnan().reshape(len(values), -1).any(1)
        return is_finite

    def _crash(self, sample: Samples, error: ModelRaised, seed_answer: Answer) -> Results:
        """Return the results for one sample that makes the model raise.

        The outcome stands for the type of the exception, so each type is a finding of its own.
        """
        raised = error.__cause__ or error
        like = seed_answer.predicted.cpu().numpy()
        unknown = np.full_like(like, {"f": np.nan, "i": -1}.get(like.dtype.kind, 0))
        failed = np.array(self.oracle_names)[:, None] == EXCEPTION
        return Results(
            seed_ids=sample.seed_ids.cpu().numpy(),
            distances=sample.distances.cpu().numpy(),
            labels=sample.labels.cpu().numpy(),
            predicted=unknown,
            against=unknown[:, None].repeat(len(self.target.against_models), 1),
            scores=np.full((1, self.setup.outputs), np.nan, np.float32),
            pairs=np.array([-1]),
            raised=np.array([f"the model raises {describe(raised, without_folders)}"], object),
            slacks=np.full(1, np.inf, np.float32),
            failed=failed,
            abstained=np.zeros_like(failed),
            outcome=np.where(failed, zlib.crc32(type(raised).__name__.encode()) % OUTCOMES, 0),
            severity=np.full(failed.shape, np.inf, np.float32),
            triggers=np.full(failed.shape, "", object),
        )


def _by_model(tensors: Sequence[Tensor]) -> NDArray[Any]:
    return np.stack([tensor.cpu().numpy() for tensor in tensors], 1)
