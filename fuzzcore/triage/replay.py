"""Which findings still fail, on the campaign's model or on another."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np

from fuzzcore.campaign.flag_groups import REPLAY
from fuzzcore.campaign.loading import model_name
from fuzzcore.campaign.settings import parse_for_command
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.engine.results import Results
from fuzzcore.errors import escape_controls, log
from fuzzcore.triage.stored_findings import Replayer, open_replayer
from fuzzcore.util.files import atomic_write, require_replaceable, with_checksum, writing_to
from fuzzcore.util.result import Progress, Result, no_progress

_NOTE = (
    "These examples lie close to the old model's boundary, so almost any other model gets many "
    "of them right. Only a fresh campaign measures a new model."
)
_EXAMPLE_BYTES_IN_MEMORY = 2**28
#: As a share of the scores' size. A lead below it may be lost at another batch size.
_LEAST_LEAD = 1e-6


@dataclass(frozen=True)
class Replay(Result):
    model: str
    #: Those that were replayed, which dismissed ones are not.
    findings: int
    still_failing: int
    not_reproduced: int
    dismissed: int
    #: For a model that is not the campaign's, what the result does not mean.
    note: str | None
    #: For each: `id`, `seed_index`, `seed_name`, `status`, and `symptom` as it is now.
    results: list[dict[str, Any]] = field(repr=False)


def replay(corpus: Path, flags: Mapping[str, Any], progress: Progress = no_progress) -> Replay:
    given = parse_for_command("replay", REPLAY, flags) | {"new_model": True}
    with SpooledTemporaryFile(_EXAMPLE_BYTES_IN_MEMORY) as examples:
        # The examples are copied, since a snapshot keeps a running campaign from reusing its pages.
        with snapshot(corpus) as records, writing_to("a temporary file"):
            contents = CorpusState.read(records)
            # What an earlier model got wrong must not come back either.
            listed = [*contents.entries, *contents.retired]
            entries = [entry for entry in listed if entry not in contents.dismissals]
            entries.sort(key=lambda entry: entry.mutator)
            examples.writelines(e.example(records, contents.header).tobytes() for e in entries)
            examples.seek(0)
        table = contents.table
        expecting = {entry.mutator for entry in entries if _may_expect(entry, contents)}
        symptoms = dict[int, str | None]()
        with open_replayer(contents, given, ("replay", corpus), entries, expecting) as replayer:
            _warn_of_wrong_seeds(replayer, entries)
            for entry, symptom in _judged(replayer, entries, examples, contents):
                symptoms[id(entry)] = symptom
                progress("Replaying", len(symptoms), len(entries))
    # A moot one was never shown to be fixed, so it is listed for as long as it fails.
    listed = [entry for entry in listed if entry.retired_as != "moot" or symptoms.get(id(entry))]
    replayed = sum(id(entry) in symptoms for entry in listed)
    if not replayed:
        log.warning(f"{corpus} has no finding to replay, so only its seeds were run.")
    failing = sum(symptom is not None for symptom in symptoms.values())
    results = [
        {
            "id": entry.id,
            "seed_index": int(table.rows[entry.seed]),
            "seed_name": table.name(entry.seed),
            "status": _status(symptoms, id(entry)),
            "symptom": symptoms.get(id(entry)),
        }
        for entry in listed
    ]
    return Replay(
        model=model_name(replayer.harness.settings.model),
        findings=replayed,
        still_failing=failing,
        not_reproduced=replayed - failing,
        dismissed=len(listed) - replayed,
        note=None if replayer.is_same else _NOTE,
        results=results,
    )


def _status(symptoms: Mapping[int, str | None], key: int) -> str:
    if key not in symptoms:
        return "dismissed"
    return "not_reproduced" if symptoms[key] is None else "still_failing"


def _may_expect(entry: FindingRecord, contents: CorpusState) -> bool:
    """Return whether the finding's mutator may have changed the right answer."""
    # Predicted values are also compared with the seed's scores, whose change is not stored.
    may_change_scores = entry.region == "transform" and contents.header.task.has_values
    return may_change_scores or contents.is_relabelled(entry)


def _warn_of_wrong_seeds(replayer: Replayer, entries: Sequence[FindingRecord]) -> None:
    """Warn if a classifier gets most seeds wrong, as it does with the wrong preprocessing."""
    ids, seeds = sorted({entry.seed for entry in entries}), replayer.harness.current
    if replayer.harness.setup.task_plugin.has_classes:
        wrong = int((seeds.scores[ids].argmax(1) != seeds.labels[ids]).sum())
        if 2 * wrong > len(ids):
            log.warning(
                f"the model gets {wrong:,} of these findings' {len(ids):,} seeds wrong.\n"
                "Check its --weights, --mean and --std. The last two are the campaign's by default."
            )


def _judged(
    replayer: Replayer, entries: Sequence[FindingRecord], examples: IO[bytes], contents: CorpusState
) -> Iterator[tuple[FindingRecord, str | None]]:
    """Yield each finding with what is wrong with its example now, or with None if nothing is.

    `examples` has the bytes of the findings' examples, in order.
    """
    like, evaluator = contents.seeds[0], replayer.evaluator
    for _, of_mutator in itertools.groupby(entries, lambda entry: entry.mutator):
        while part := list(itertools.islice(of_mutator, evaluator.target.step_rows)):
            inputs = np.frombuffer(examples.read(len(part) * like.nbytes), like.dtype)
            samples = replayer.samples(part, list(inputs.reshape(-1, *like.shape)))
            results, _ = evaluator.evaluate_all(samples, alone=evaluator.confirms_alone)
            for row, entry in enumerate(part):
                # Any oracle will do, and any outcome, however thin its margin.
                (oracles,) = results.failed[:, row].nonzero()
                if len(oracles):
                    yield entry, evaluator.symptom(results, oracles[0], row)
                else:
                    yield entry, _why_not_fixed(replayer, entry, results, row)


def _why_not_fixed(
    replayer: Replayer, entry: FindingRecord, results: Results, row: int
) -> str | None:
    """Return why an example that fails no oracle is still no evidence of a fix, if it is not."""
    harness, names = replayer.harness, replayer.evaluator.oracle_names
    task, seed_scores = harness.setup.task_plugin, harness.current.scores[entry.seed]
    # The evaluator fails the example's own NaN. But a tolerance around NaN holds for anything.
    if not task.is_finite(seed_scores[None]).all():
        return (
            f"the model returns {'NaN' if seed_scores.isnan().any() else 'infinity'} for its seed"
        )
    if results.abstained[names.index(entry.oracle), row]:
        return f"the oracle '{entry.oracle}' cannot judge it"
    has_scores = not harness.target.traits.gives_labels
    if task.has_classes and has_scores and entry.predicted not in (-1, entry.label):
        second, first = np.sort(results.scores[row])[-2:]
        if first - second <= _LEAST_LEAD * abs(first):
            return "two classes tie"
    return None


_START = b'<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="fuzzcore"'
_KIND = "JUnit file of fuzzcore's"


def replay_into(
    file: Path | None, corpus: Path, flags: Mapping[str, Any], progress: Progress = no_progress
) -> Replay:
    if file:
        require_replaceable(file, _START, _KIND)
    result = replay(corpus, flags, progress)
    if file:
        require_replaceable(file, _START, _KIND)  # again, since a replay may take long
        _write(result, file)
    return result


def _write(replay: Replay, path: Path) -> None:
    counts = {
        "tests": str(len(replay.results)),
        "failures": str(replay.still_failing),
        "errors": "0",
        "skipped": str(replay.dismissed),
    }
    root, name = ElementTree.Element("testsuites", {"name": "fuzzcore"} | counts), replay.model
    suite = ElementTree.SubElement(root, "testsuite", counts, name=escape_controls(name))
    for result in replay.results:
        seed = escape_controls(f"seed {result['seed_name']}")
        case = ElementTree.SubElement(suite, "testcase", classname=seed, name=result["id"])
        if result["status"] == "dismissed":
            ElementTree.SubElement(case, "skipped", message="dismissed")
        elif result["status"] == "still_failing":
            ElementTree.SubElement(case, "failure", message=escape_controls(result["symptom"]))
    ElementTree.indent(root)
    markup = _START.splitlines(True)[0] + ElementTree.tostring(root, "unicode").encode() + b"\n"
    with atomic_write(path) as file:
        file.write(with_checksum(markup))
