"""`fuzzcore replay`: which findings still fail, on the campaign's model or on another.

Each stored example is run once, and judged by the campaign's oracles. The corpus is not changed.
A replay serves as a regression test, so a finding passes only if the model clearly gets it right.
The result can also be written as JUnit XML, with a test case for each finding.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, cast
from xml.etree import ElementTree

import numpy as np

from fuzzcore.campaign.loading import model_name
from fuzzcore.campaign.stored_answers import StoredAnswers, may_need_mutator
from fuzzcore.contracts.batches import Trial, with_answers
from fuzzcore.corpus.changes.counting import why_left_out
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.engine.evaluator import Results
from fuzzcore.engine.rebuild import stored_samples
from fuzzcore.errors import InputError, escape_controls, log
from fuzzcore.settings.parsing import parse_for_command
from fuzzcore.triage.stored_findings import Replayer, open_replayer
from fuzzcore.util.files import atomic_write, require_replaceable, with_checksum, writing_to
from fuzzcore.util.result import Progress, Result, no_progress

_OTHER_MODEL_NOTE = (
    "These examples lie close to the old model's boundary, so almost any other model gets many "
    "of them right. Only a fresh campaign measures a new model."
)
#: Two scores tie if they differ by at most this share of the higher one. With another batch size,
#: such scores may swap their order.
_TIE_TOLERANCE = 1e-6
#: The first bytes of a JUnit file that fuzzcore wrote, and the name that errors give such a file.
_JUNIT_START = b'<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="fuzzcore"'
_JUNIT_KIND = "JUnit file of fuzzcore's"


@dataclass(frozen=True)
class Replay(Result):
    """The result of `replay`. Each attribute is a key of the JSON output."""

    #: The name of the model that was run.
    model: str
    #: The number of findings that were replayed. Dismissed findings are not replayed.
    findings: int
    #: How many replayed findings fail, or give no evidence of a fix.
    still_failing: int
    #: How many replayed findings pass.
    not_reproduced: int
    #: The number of findings that were skipped because they are dismissed.
    dismissed: int
    #: A caution on how to read the result if the model is not the campaign's. Otherwise None.
    note: str | None
    #: For each finding: `id`, `seed_index`, `seed_name`, `status`, and its `symptom` on this model.
    results: list[dict[str, Any]] = field(repr=False)


def replay_corpus(
    junit: Path | None, corpus: Path, flags: Mapping[str, Any], progress: Progress = no_progress
) -> Replay:
    """Replay a corpus's findings. With `junit`, also write the result to that file."""
    if junit:
        require_replaceable(junit, _JUNIT_START, _JUNIT_KIND)
    overrides = parse_for_command("replay", flags) | {"new_model": True}
    # The examples are copied to a temporary file, so that the snapshot can close early. While a
    # snapshot is open, a running campaign cannot reuse the database's pages.
    with SpooledTemporaryFile(max_size=2**28) as examples:
        contents, findings = _read_findings(corpus, examples)
        has_other_inputs = "model" in overrides and overrides.keys() & {"mean", "std", "head"}
        if contents.header.settings.get("bgr") and has_other_inputs and "bgr" not in overrides:
            raise InputError(
                "the campaign's model takes blue first, and this one has other preprocessing.",
                "Pass --bgr, or --no-bgr as for a model from `harden`.",
            )
        helpful = {each.mutator for each in findings if may_need_mutator(each, contents)}
        command = "replay", corpus
        with open_replayer(contents, overrides, command, findings, (), helpful) as replayer:
            _warn_of_wrong_seeds(replayer, findings)
            # A retired and a current finding may have the same key, so `id` tells them apart.
            symptoms: dict[int, str | None] = {}
            for finding, symptom in _judge(replayer, findings, examples, contents):
                symptoms[id(finding)] = symptom
                progress("Replaying", len(symptoms), len(findings))
    result = _summarise(replayer, contents, symptoms)
    if not result.findings:
        log.warning(f"{corpus} has no finding to replay, so only its seeds were run.")
    if junit:
        _write_junit(result, junit)
    return result


def _read_findings(corpus: Path, examples: IO[bytes]) -> tuple[CorpusState, list[FindingRecord]]:
    """Read a corpus, and return its state and its undismissed findings, sorted by mutator.

    Each finding's example is written to `examples`, in that order. Retired findings are included,
    since what an earlier model got wrong must not come back. So are those that wait to be judged.
    """
    with snapshot(corpus) as records, writing_to("a temporary file"):
        contents = CorpusState.read(records)
        left_out = why_left_out(contents.header, contents.table)
        contents.retired = [each for each in contents.retired if not left_out(each)]
        findings = sorted(
            (each for each in _replayed(contents) if each not in contents.dismissals),
            key=_batch_key,
        )
        examples.writelines(each.example(records, contents.header).tobytes() for each in findings)
        examples.seek(0)
    return contents, findings


def _batch_key(finding: FindingRecord) -> tuple[str, bool]:
    """Return the finding's mutator, and whether it waits to be judged."""
    return finding.mutator, bool(finding.uncounted)


def _replayed(contents: CorpusState) -> list[FindingRecord]:
    return [*contents.findings, *contents.retired, *contents.waiting_findings]


def _warn_of_wrong_seeds(replayer: Replayer, findings: Sequence[FindingRecord]) -> None:
    """Warn if a classifier gets most of the findings' seeds wrong, as with wrong preprocessing."""
    ids, seeds = sorted({finding.seed for finding in findings}), replayer.harness.current
    if replayer.harness.setup.task_plugin.has_classes:
        wrong = int((seeds.scores[ids].argmax(1) != seeds.labels[ids]).sum())
        if 2 * wrong > len(ids):
            log.warning(
                f"the model gets {wrong:,} of these findings' {len(ids):,} seeds wrong.\n"
                "Check its --weights, --mean and --std. The last two are the campaign's by default."
            )


def _judge(
    replayer: Replayer,
    findings: Sequence[FindingRecord],
    examples: IO[bytes],
    contents: CorpusState,
) -> Iterator[tuple[FindingRecord, str | None]]:
    """Yield each finding with its symptom on this model, or with None if it passes.

    `examples` has the bytes of the findings' examples, in order.
    """
    seed, evaluator = contents.seeds[0], replayer.evaluator
    answers = StoredAnswers(contents, replayer.harness.setup, replayer.harness.current)
    for (name, is_waiting), group in itertools.groupby(findings, _batch_key):
        while batch := list(itertools.islice(group, evaluator.target.step_rows)):
            values = np.frombuffer(examples.read(len(batch) * seed.nbytes), seed.dtype)
            inputs, mutator = list(values.reshape(-1, *seed.shape)), replayer.mutators.get(name)
            samples = stored_samples(replayer.harness.current, batch, inputs, mutator)
            if mutator is None:
                samples = answers.applied_to(samples, batch)
            if is_waiting:  # As in `resume`, the whole ball decides whether it is excused.
                samples = evaluator.admit(replace(samples, tight=False))
                batch = [batch[row] for row in samples.mutant_rows.tolist()]
                if not batch:
                    continue
            with evaluator.target.on_reference():
                results, trials = evaluator.evaluate_all(samples, alone=True)
            as_before = _outcomes_as_before(replayer, contents, batch, trials)
            for row, finding in enumerate(batch):
                is_unchanged = as_before.get(row) == finding.outcome and not finding.uncounted
                symptom = _symptom(replayer, finding, results, row)
                yield finding, symptom or (finding.symptom if is_unchanged else None)


def _outcomes_as_before(
    replayer: Replayer, contents: CorpusState, batch: Sequence[FindingRecord], trials: list[Trial]
) -> dict[int, int]:
    """Return the outcome of each row that fails by the old model's answers for unlabelled seeds.

    This is for a task whose answer is a list of things, such as objects. A model that misses one on
    the seed too would otherwise seem to have fixed its loss.
    """
    header, setup = contents.header, replayer.harness.setup
    if header.labelled or not setup.task_plugin.lists_things:
        return {}
    old, outcomes = StoredAnswers(contents, setup, setup.seeds), dict[int, int]()
    for trial in trials:
        rows = trial.mutant_rows.tolist()
        findings = [batch[row] for row in rows]
        before = with_answers(trial, setup.seeds.labels[trial.seed_ids], trial.seed_scores)
        verdict = setup.task_plugin.judge(cast(Trial, old.applied_to(before, findings)))
        found = setup.task_plugin.outcomes(trial) if verdict.outcome is None else verdict.outcome
        outcomes |= {row: int(found[n]) for n, row in enumerate(rows) if verdict.failed[n]}
    return outcomes


def _symptom(replayer: Replayer, finding: FindingRecord, results: Results, row: int) -> str | None:
    """Return why a finding does not count as fixed, or None if it does."""
    # Any failure counts, whatever its oracle, its outcome and its severity.
    if (failed := results.failed[:, row]).any():
        return replayer.evaluator.symptom(results, int(failed.argmax()), row)
    if finding.uncounted:  # It may be excused, so only a failure says anything.
        return None
    task = replayer.harness.setup.task_plugin
    # An example that gives NaN has failed above. A seed that gives NaN needs its own check, because
    # no example would fail a tolerance around that seed's answer.
    seed_scores = replayer.harness.current.scores[finding.seed, None]
    if not task.is_finite(seed_scores).all():
        value = "NaN" if seed_scores.isnan().any() else "infinity"
        return f"the model returns {value} for its seed"
    if results.abstained[replayer.evaluator.oracle_names.index(finding.oracle), row]:
        return f"the oracle '{finding.oracle}' cannot judge it"
    has_class_scores = task.has_classes and not replayer.harness.target.traits.gives_labels
    if has_class_scores and finding.predicted not in (-1, finding.label):
        second, first = np.sort(results.scores[row])[-2:]
        if first - second <= _TIE_TOLERANCE * abs(first):
            return "two classes tie"
    return None


def _summarise(
    replayer: Replayer, contents: CorpusState, symptoms: Mapping[int, str | None]
) -> Replay:
    """Return the result, given the symptom of each finding that was replayed, by its `id()`."""
    results = []
    for finding in _replayed(contents):
        symptom = symptoms.get(id(finding))
        status = "not_reproduced" if symptom is None else "still_failing"
        # A moot finding was retired without being shown to be fixed. It is listed only if it fails.
        if symptom or not (finding.retired_as == "moot" or finding.uncounted):
            results.append(
                {
                    "id": finding.id,
                    "seed_index": int(contents.table.rows[finding.seed]),
                    "seed_name": contents.table.name(finding.seed),
                    "status": status if id(finding) in symptoms else "dismissed",
                    "symptom": symptom,
                }
            )
    counts = Counter(result["status"] for result in results)
    return Replay(
        model=model_name(replayer.harness.settings.model),
        findings=len(results) - counts["dismissed"],
        still_failing=counts["still_failing"],
        not_reproduced=counts["not_reproduced"],
        dismissed=counts["dismissed"],
        note=None if replayer.is_same_model else _OTHER_MODEL_NOTE,
        results=results,
    )


def _write_junit(replay: Replay, path: Path) -> None:
    """Write a JUnit XML file with one test case for each finding."""
    require_replaceable(path, _JUNIT_START, _JUNIT_KIND)  # A file may have appeared meanwhile.
    counts = {
        "tests": str(len(replay.results)),
        "failures": str(replay.still_failing),
        "errors": "0",
        "skipped": str(replay.dismissed),
    }
    root = ElementTree.Element("testsuites", {"name": "fuzzcore"} | counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name=escape_controls(replay.model))
    for result in replay.results:
        seed = escape_controls(f"seed {result['seed_name']}")
        case = ElementTree.SubElement(suite, "testcase", classname=seed, name=result["id"])
        if result["status"] == "dismissed":
            ElementTree.SubElement(case, "skipped", message="dismissed")
        elif result["status"] == "still_failing":
            ElementTree.SubElement(case, "failure", message=escape_controls(result["symptom"]))
    ElementTree.indent(root)
    markup = ElementTree.tostring(root, "unicode").encode() + b"\n"
    with atomic_write(path) as file:
        file.write(with_checksum(_JUNIT_START.splitlines(keepends=True)[0] + markup))
