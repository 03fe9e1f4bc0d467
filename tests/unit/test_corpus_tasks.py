"""A corpus knows its task only by the header, and reads one of any task without its plugin.

The tests rewrite the records of the sample corpora, so that they hold a third party's task.
"""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fuzzcore
from fuzzcore.corpus.merge import union
from fuzzcore.corpus.schema.counters import SeedFlags
from fuzzcore.corpus.schema.header import FORMAT, TaskInfo
from fuzzcore.corpus.state import require_undamaged
from fuzzcore.corpus.storage.access import create, snapshot
from fuzzcore.corpus.storage.records import Record, decode, encode
from fuzzcore.util.paths import restore_spec
from support import overwrite, raw_records

SAMPLES = Path(__file__).parents[1] / "formats" / str(FORMAT)
BOXES = TaskInfo("boxes", "mine/boxes:iou=0.5", "other", {"scale": 2})
#: Some of these look like a class or like values, and must not be taken for them.
ANSWERS = [1, 1.0, True, None, 2, [1], [1.0, "nan"], [], "cat", {"box": [0, 1.0], "seen": False}]
SEEDS = 12


def state_of(corpus):
    with snapshot(Path(corpus)) as records:
        return require_undamaged(records)


def rewrite(name, sample="classifier", task=BOXES, is_unbroken=False, **table):
    """Write a sample as the corpus `name` with another task, and return its state."""
    shutil.copytree(SAMPLES / sample / "corpus", f"{name}-source")
    with snapshot(Path(f"{name}-source")) as records:
        state = require_undamaged(records)
        examples = {entry.key: entry.example(records, state.header) for entry in state.findings}
    state.header = replace(state.header, task=task, labelled=True)
    state.table = replace(state.table, **table)
    if task.answer_kind == "other":
        answers = ANSWERS * len(state.findings)
        state.findings = [
            replace(entry, label=answers[n], predicted=answers[n + 4], against=ANSWERS)
            for n, entry in enumerate(state.findings)
        ]
        state.seed_flags = replace(state.seed_flags, pairs=np.empty(0, np.int64))
        state.counters_by_stream = {
            key: replace(c, confusion=Counter()) for key, c in state.counters_by_stream.items()
        }
    if is_unbroken:
        state.seed_flags = SeedFlags.empty(len(state.header.components.mutators), SEEDS)
    create(Path(name), state.records(lambda entry: examples[entry.key]))
    return state


def answers_in(findings):
    """Return the answers as JSON text, in which 1, 1.0 and true differ."""
    return [json.dumps([f.label, f.predicted, list(f.against)]) for f in findings]


def change(corpus, key, **meta):
    old = decode(key, raw_records(corpus)[key])
    overwrite(corpus, key, encode(key, Record(old.meta | meta, old.arrays)))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), "int64"), ((), "float32"), ((3,), "bool"), ((6, 6), "uint8"), ((2, 4), "int32")],
)
def test_any_labels_and_answers_survive_reading_packing_merging_and_salvage(shape, dtype):
    labels = np.random.default_rng(0).integers(-9, 200, (SEEDS, *shape)).astype(dtype)
    expected = answers_in(rewrite("c", labels=labels).findings)
    assert len(expected) >= len(ANSWERS)
    fuzzcore.pack("c", "p")
    fuzzcore.merge(["c", "p"], "merged")
    assert fuzzcore.check("c", "saved").whole
    for name in ("c", "p", "merged", "saved"):
        assert answers_in(fuzzcore.open(name).findings()) == expected
        summary, state = fuzzcore.open(name).summary(), state_of(name)
        assert (summary.task, summary.classes, summary.class_pairs) == ("boxes", None, None)
        assert (state.header.task, len(state.seed_flags.pairs)) == (BOXES, 0)
        np.testing.assert_array_equal(state.table.labels, labels, strict=True)


def test_labels_of_an_unknown_type_count_as_damage():
    rewrite("c", labels=np.zeros(SEEDS, np.float64))
    assert fuzzcore.check("c").damage == ["the record 'seeds' makes no sense"]


@pytest.mark.parametrize(
    ("sample", "invalid"),
    [
        ("classifier", [None, True, 1.0, "1", [1.0]]),
        ("regression", [None, 1, 1.0, [True], ["1.0"], [None], [[1.0]]]),
    ],
)
def test_classes_and_values_must_have_their_own_form(sample, invalid):
    shutil.copytree(SAMPLES / sample / "corpus", "c")
    key, valid = next(item for item in raw_records("c").items() if item[0].startswith(b"finding/"))
    for answer in invalid:
        for meta in ({"label": answer}, {"predicted": answer}, {"against": [answer]}):
            change("c", key, **meta)
            assert fuzzcore.check("c").damage == [f"the record {key.decode()!r} makes no sense"]
            overwrite("c", key, valid)
    assert fuzzcore.check("c").whole


def test_a_queue_may_hold_any_goal_of_another_task():
    state = rewrite("c")
    table = decode(b"queue/main", raw_records("c")[b"queue/main"])
    goals = np.full_like(table.arrays["goals"], 100 * state.header.outputs)
    record = Record(table.meta, table.arrays | {"goals": goals})
    overwrite("c", b"queue/main", encode(b"queue/main", record))
    assert fuzzcore.check("c").whole


def doubts_with(task, sample, **table):
    return rewrite(task.answer_kind, sample, task, is_unbroken=True, **table).summary().doubts


def test_scores_of_0_and_1_are_only_a_label_in_another_task_too():
    one_hot = np.eye(3, dtype=np.float32)[np.arange(SEEDS) % 3]
    classes = replace(BOXES, answer_kind="class")
    assert doubts_with(classes, "classifier", scores=one_hot)["label_only"] == SEEDS
    assert doubts_with(BOXES, "classifier", scores=one_hot)["label_only"] == SEEDS
    one_hot[0, 0] = 0.5  # The other rows are one-hot, which means nothing without classes.
    mixed = rewrite("mixed", is_unbroken=True, scores=one_hot)
    assert mixed.summary().doubts["label_only"] == 0


def test_only_classes_count_the_same_highest_score_as_one_answer():
    scores = np.c_[np.full(SEEDS, 99), np.arange(SEEDS), np.zeros(SEEDS)].astype(np.float32)
    classes = replace(BOXES, answer_kind="class")
    assert doubts_with(classes, "classifier", scores=scores)["one_class"]
    assert not doubts_with(BOXES, "classifier", scores=scores)["one_class"]


def test_equal_scores_are_not_one_answer_in_another_task_since_they_may_be_a_digest():
    assert not doubts_with(BOXES, "classifier", scores=np.ones((SEEDS, 3), np.float32))["one_class"]


def test_only_values_are_compared_with_the_labels_for_skill():
    far_off = np.full((SEEDS, 2), 1e6, np.float32)
    values = replace(BOXES, answer_kind="values")
    assert doubts_with(values, "regression", scores=far_off)["no_skill"]
    assert not doubts_with(BOXES, "regression", scores=far_off)["no_skill"]


def test_campaigns_with_other_task_options_neither_merge_nor_replace_a_pack(refused):
    rewrite("a")
    rewrite("b", task=replace(BOXES, spec="mine/boxes:iou=0.7"))
    refused(["merge", "a", "b", "-o", "m"], "--task is", "iou=0.5", "iou=0.7")
    fuzzcore.pack("a", "p")
    refused(["pack", "b", "-o", "p"], "another campaign")


def test_labels_of_another_task_may_differ_in_a_merge_only_by_the_rounding_of_floats():
    state = rewrite("c")

    def merge(one, other):
        parts = (replace(state, table=replace(state.table, labels=y)) for y in (one, other))
        sources = dict(zip("ab", parts, strict=True))
        return union(sources, {}, lambda *_: None)[0]

    whole = np.arange(SEEDS * 8).reshape(SEEDS, 2, 4) + 10_000
    floats = whole.astype(np.float32)
    assert len(merge(floats, floats * np.float32(1 + 1e-6)).table) == SEEDS
    for one, other in [(whole, whole + 1), (floats, floats * 2), (whole, floats)]:
        with pytest.raises(fuzzcore.InputError, match=r"labels.* differ"):
            merge(one, other)


def test_a_path_in_the_task_options_is_stored_as_a_reference(tmp_path):
    (tmp_path / "anchors.json").write_text("[]")
    spec = f"mine/boxes:anchors={tmp_path / 'anchors.json'}"
    rewrite("c", task=replace(BOXES, spec=spec))
    assert tmp_path.name.encode() not in Path("c/data.mdb").read_bytes()
    assert restore_spec(fuzzcore.open("c").header.task.spec) == spec
