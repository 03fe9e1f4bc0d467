"""Which findings still fail, on the campaign's model or on another."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from fuzzcore.campaign.flag_groups import REPLAY
from fuzzcore.campaign.loading import model_name
from fuzzcore.campaign.settings import only
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.engine.results import Results
from fuzzcore.errors import escape_controls, log
from fuzzcore.triage.rig import Rig, code_without_search, rigged
from fuzzcore.util.files import atomic_write, require_replaceable, with_checksum, writing_to
from fuzzcore.util.progress import Progress, no_progress
from fuzzcore.util.result import Result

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
    given = only("replay", REPLAY, flags) | {"new_model": True}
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
        header, table = contents.header, contents.table
        expecting = {entry.mutator for entry in entries if _may_expect(entry, contents)}
        settings, code = code_without_search(header, given, corpus, "replay", expecting)
        symptoms = dict[int, str | None]()
        with rigged(contents, settings, code, entries, bool(expecting)) as rig:
            _warn_of_wrong_seeds(rig, entries)
            for entry, symptom in _judged(rig, entries, examples, contents):
                symptoms[id(entry)] = symptom
                progress("Replaying", len(symptoms), len(entries))
    # A moot one was never shown to be fixed, so it is listed for as long as it fails.
    listed = [entry for entry in listed if entry.fate != "moot" or symptoms.get(id(entry))]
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
    counts = replayed, failing, replayed - failing, len(listed) - replayed
    return Replay(model_name(settings.model), *counts, None if rig.is_same else _NOTE, results)


def _status(symptoms: Mapping[int, str | None], key: int) -> str:
    if key not in symptoms:
        return "dismissed"
    return "not_reproduced" if symptoms[key] is None else "still_failing"


def _may_expect(entry: FindingRecord, contents: CorpusState) -> bool:
    """Whether its mutator may have changed the right answer."""
    is_class = contents.header.settings["task"] == "classification"
    return contents.is_relabelled(entry) or (entry.region == "transform" and not is_class)


def _warn_of_wrong_seeds(rig: Rig, entries: Sequence[FindingRecord]) -> None:
    ids = sorted({entry.seed for entry in entries})
    if rig.setup.task == "classification":
        wrong = int((rig.seeds.scores[ids].argmax(1) != rig.seeds.labels[ids]).sum())
        if 2 * wrong > len(ids):
            log.warning(
                f"the model gets {wrong:,} of these findings' {len(ids):,} seeds wrong.\n"
                "Check its --weights, --mean and --std. The last two are the campaign's by default."
            )


def _judged(
    rig: Rig, entries: Sequence[FindingRecord], examples: IO[bytes], contents: CorpusState
) -> Iterator[tuple[FindingRecord, str | None]]:
    """`examples` has the bytes of each one's, in order."""
    like, seed_scores = contents.seeds[0], rig.seeds.scores.cpu().numpy()
    for mutator, own in itertools.groupby(entries, lambda entry: entry.mutator):
        while part := list(itertools.islice(own, rig.target.step_rows)):
            inputs = np.frombuffer(examples.read(len(part) * like.nbytes), like.dtype)
            samples = rig.samples(part, list(inputs.reshape(-1, *like.shape)))
            results = rig.judge_firmly(samples, mutator)
            for row, entry in enumerate(part):
                failure = _failure(rig, results, row)
                yield entry, failure or _doubt(rig, entry, results, row, seed_scores[entry.seed])


def _failure(rig: Rig, results: Results, row: int) -> str | None:
    """Any oracle will do, and any outcome, however thin its margin."""
    for number, judge in enumerate(rig.judges):
        if results.failed[number, row]:
            return results.raised[row] or str(judge.describe(int(results.outcome[number, row])))
    return None


def _doubt(
    rig: Rig, entry: FindingRecord, results: Results, row: int, seed_scores: NDArray[np.float32]
) -> str | None:
    """Why an example that fails no oracle is still no evidence of a fix."""
    scores, is_class = results.scores[row], rig.setup.task == "classification"
    has_scores = not rig.target.gives_labels
    for values, place in ((scores, ""), (seed_scores, " for its seed")) if has_scores else ():
        # Minus infinity in a losing class is an answer.
        if not np.isfinite(values.max() if is_class else values).all():
            return f"the model returns {'NaN' if np.isnan(values).any() else 'infinity'}{place}"
    answers = np.concatenate([results.predicted[row, None], results.against[row]])
    if (answers < 0).any() if is_class else not np.isfinite(answers).all():
        return "a model gives no finite answer"
    for number, judge in enumerate(rig.judges):
        if judge.name == entry.oracle and results.abstained[number, row]:
            return f"the oracle '{judge.name}' cannot judge it"
    if is_class and has_scores and entry.predicted not in (-1, entry.label):
        second, first = np.sort(scores)[-2:]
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
