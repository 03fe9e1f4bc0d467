"""The right answers for stored findings on any model, worked out without their mutators."""

from collections.abc import Sequence

from torch import Tensor

from fuzzcore.contracts.batches import Samples, with_answers
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.findings import FindingRecord, Relabelling
from fuzzcore.corpus.state import CorpusState
from fuzzcore.engine.relabelling import recorded_motion
from fuzzcore.errors import InputError
from fuzzcore.inputs.seeds import Seeds

_UNCHANGED = Relabelling(None, None, [])
#: Another machine or batch size moves an answer by less than this share of its largest value.
_ROUNDING = 2e-5


def may_need_mutator(finding: FindingRecord, contents: CorpusState) -> bool:
    """Return whether, on some model, only the finding's mutator can tell the right answer."""
    header, record = contents.header, finding.relabelling
    if header.task.has_classes:
        return not header.labelled and record is None and contents.is_relabelled(finding)
    if record is None:
        return contents.is_relabelled(finding) or _is_unrecorded(finding, contents)
    if header.task.has_values:
        return record.answers is not None and record.slopes is None
    return record.answers is not None and not header.labelled


def _is_unrecorded(finding: FindingRecord, contents: CorpusState) -> bool:
    """Return whether a finding may be of format 1, and so hide a change of the expected scores."""
    header = contents.header
    is_old = f"mutator/{finding.mutator}" not in header.components.declared
    return is_old and header.task.has_values and finding.region == "transform"


class StoredAnswers:
    """Gives findings' examples the labels and the seeds' scores that their mutators would."""

    def __init__(self, contents: CorpusState, setup: Setup, current: Seeds) -> None:
        """`setup` has the seeds as stored, and `current` has them with this model's answers."""
        self._contents, self._task = contents, setup.task_plugin
        self._old, self._new = setup.seeds, current
        findings = contents.every_finding
        self._relabellers = {each.mutator for each in findings if contents.is_relabelled(each)}
        # A built-in oracle uses the seed's scores for a verdict only if it is given a tolerance.
        self._needs_scores = any(
            not spec.startswith("fuzzcore/") or "tolerance" in spec
            for spec in contents.header.settings["oracle"]
        )

    def applied_to(self, samples: Samples, findings: Sequence[FindingRecord]) -> Samples:
        """Return the findings' samples with their answers. Raise `InputError` if one is unknown."""
        labels, scores = samples.labels.clone(), samples.seed_scores.clone()
        for row, finding in enumerate(findings):
            if answers := self._changed_answers(finding):
                labels[row], scores[row] = answers
        return with_answers(samples, labels, scores)

    def knows(self, finding: FindingRecord) -> bool:
        """Return whether `applied_to` can tell the answers for a finding."""
        try:
            self._changed_answers(finding)
        except InputError:
            return False
        return True

    def _changed_answers(self, finding: FindingRecord) -> tuple[Tensor, Tensor] | None:
        """Return the label and the expected scores, or None if those are the seed's."""
        record = self._record(finding)
        if record is _UNCHANGED:
            return None
        label, scores = self._label(finding, record), self._new.scores[finding.seed]
        if not self._contents.header.task.has_values:
            return label, scores
        expected = self._expected(finding, record, scores)
        if expected is None and self._needs_scores:
            raise _unknown(finding)
        return label, scores if expected is None else expected

    def _record(self, finding: FindingRecord) -> Relabelling | None:
        """Return how the finding's answer was changed, or None if only its label is known."""
        if finding.relabelling:
            return finding.relabelling
        if self._contents.is_relabelled(finding):
            return None
        # A label of 0 stays the same when it is negated or scaled, and so shows nothing.
        is_in_doubt = _is_unrecorded(finding, self._contents) and (
            finding.mutator in self._relabellers or not any(finding.label)
        )
        return None if is_in_doubt else _UNCHANGED

    def _label(self, finding: FindingRecord, record: Relabelling | None) -> Tensor:
        """Return the right answer for the finding's example, given the seed's current label."""
        task = self._contents.header.task
        label, is_same = self._new.labels[finding.seed], self._has_same_label(finding)
        if task.answer_kind != "other" and label.equal(self._old.labels[finding.seed]):
            return label.new_tensor(finding.label)
        if record is None:
            if task.has_values and is_same:
                return label.new_tensor(finding.label)
            raise _unknown(finding)
        if record.answers is not None:
            if task.has_classes:
                # A model that gives bare labels may name a class that the campaign never saw.
                answers = record.answers[int(label) : int(label) + 1]
                expected = label.new_tensor(int(answers[0])) if answers else None
            elif task.has_values:
                expected = self._expected(finding, record, label)
            else:
                expected = label.new_tensor(record.answers).view_as(label) if is_same else None
            if expected is None:
                raise _unknown(finding)
            label = expected
        return recorded_motion(record, label.device).applied_to(label[None], self._task)[0]

    def _has_same_label(self, finding: FindingRecord) -> bool:
        return _is_close(self._new.labels[finding.seed], self._old.labels[finding.seed])

    def _expected(
        self, finding: FindingRecord, record: Relabelling | None, values: Tensor
    ) -> Tensor | None:
        """Return what the mutator would make of a seed's `[outputs]` values, or None if unknown."""
        old = self._old.scores[finding.seed]
        if not values.isfinite().all():  # The finding counts as failing for that reason.
            return values
        if record is None:  # Without labels, the label was made from the seed's scores.
            is_known = not self._contents.header.labelled and _is_close(values, old)
            return values.new_tensor(finding.label) if is_known else None
        if record.answers is None:
            return values
        expected = values.new_tensor(record.answers)
        if record.slopes is None:
            return expected if _is_close(values, old) else None
        for output, source, slope in record.slopes:
            expected[output] += slope * (values[source] - old[source])
        return expected


def _is_close(new: Tensor, old: Tensor) -> bool:
    if not old.is_floating_point():
        return new.equal(old)
    return bool(((new - old).abs() <= _ROUNDING * old.abs().max()).all())


def _unknown(finding: FindingRecord) -> InputError:
    return InputError(
        f"only the mutator '{finding.mutator}' can tell the right answer for the finding "
        f"{finding.id} on this model, and its plugin is not loaded.",
        "Install that plugin, or name its file with --plugin. Or dismiss the mutator's findings. "
        "Before --new-model, add a removed mutator again, with --mutator +NAME.",
    )
