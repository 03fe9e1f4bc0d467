"""Soft labels, and lists of classes as people save them."""

import numpy as np
import pytest

import fuzzcore
from support import seeds_from, write

X = np.random.default_rng(0).normal(size=(60, 2))
CLASSES = np.arange(60) % 3
ONE_HOT, SHARES = np.eye(3)[CLASSES], np.random.default_rng(0).dirichlet([1, 1, 1], 60)
NAMES = ["stop", "yield, give way", "30"]


@pytest.mark.parametrize(
    "y",
    [
        ONE_HOT * 0.91 + 0.03,
        ONE_HOT * 0.1 + 0.3,
        (ONE_HOT * 0.85 + 0.05).astype(np.float16),
        ONE_HOT * 0.9,
        ONE_HOT * 0.7 + SHARES * 0.3,
    ],
)
def test_rows_with_one_clear_class_are_labels_of_classes(y):
    seeds = seeds_from((X, y))
    assert (seeds.task, seeds.labels.tolist()) == ("classification", CLASSES.tolist())


@pytest.mark.parametrize("y", [SHARES, SHARES * 0.2 + [0.8, 0, 0]])
def test_shares_need_the_task_to_be_named(y):
    with pytest.raises(fuzzcore.InputError, match=r"--task classification.*--task regression"):
        seeds_from((X, y))
    np.testing.assert_allclose(seeds_from((X, y), task="regression").labels, y, 1e-6)
    np.testing.assert_array_equal(seeds_from((X, y), task="classification").labels, y.argmax(1))


def test_one_smoothed_column_is_read_as_classes_only_if_the_task_is_named():
    y = np.where(CLASSES == 1, 0.95, 0.05)
    assert seeds_from((X, y)).task == "regression"
    np.testing.assert_array_equal(seeds_from((X, y), task="classification").labels, CLASSES == 1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.csv", 'ClassId,SignName\n0,stop\n1,"yield, give way"\n2,30\n'),
        ("c.csv", "2,30\n0,stop\n1,yield, give way\n"),
        ("c.csv", "name,id\n30,3\nyield, give way,2\nstop,1\n"),
        ("c.csv", "Signs\n\nid;name;\n1;stop;\n2;yield, give way;\n;;\n3;30;\n"),
        ("c.tsv", "stop\t0\nyield, give way\t1\n30\t2\n"),
        ("c.txt", "0\tstop\n1\tyield, give way\n2\t30\n"),
        ("c.csv", ',label,name,colour\n0,0,stop,red\n1,1,"yield, give way",red\n2,2,30,red\n'),
        ("c.csv", 'name\nstop\n"yield, give way"\n30\n'),
        ("c.csv", 'wnid,name\nn1,stop\nn2,"yield, give way"\nn3,30\n'),
        ("c.csv", "stop\nyield, give way\n30\n"),
        ("c.txt", "stop\nyield, give way\n30\n"),
        ("c.json", '{"3": "30", "1": "stop", "2": "yield, give way"}'),
    ],
)
def test_a_list_of_classes_reads_the_same_however_it_is_saved(name, text):
    seeds = seeds_from((X[:2], ["Give way", "stop"]), classes=write(name, text))
    assert (seeds.classes.names, seeds.labels.tolist()) == (NAMES, [1, 0])


@pytest.mark.parametrize("name", ["c.txt", "c.csv"])
def test_lines_of_synonyms_are_not_taken_for_a_table(name):
    lines = ["n01440764 tench, Tinca tinca", "airliner, 747", "goldfish, Carassius auratus"]
    assert seeds_from(X, classes=write(name, "\n".join(lines))).classes.names == lines


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "has 0 of them"),
        ("id,name\n", "has 0 of them"),
        ("0,a\n1,b\n3,c\n", "there is no 2"),
        ("0,a\n1,b\n1,c\n", "the id 1 twice"),
        ("id,name\n0,a\n,b\n2,c\n3,d\n", "',b' in c.csv is not an id with a name"),
        ("id,de,en\n0,a,b\n1,c,d\n", "which column of c.csv has the names"),
    ],
)
def test_a_table_of_classes_that_is_ambiguous_is_refused(text, phrase):
    with pytest.raises(fuzzcore.InputError, match=phrase):
        seeds_from(X, classes=write("c.csv", text))


def test_labels_may_be_the_ids_of_a_list_that_counts_from_one():
    path = write("c.csv", "id,name\n1,a\n2,b\n3,c\n")
    for labels in (CLASSES, CLASSES + 1, (CLASSES + 1).astype(float)):
        np.testing.assert_array_equal(seeds_from((X, labels), classes=path).labels, CLASSES)
    with pytest.raises(fuzzcore.InputError, match="whether they count from 1 or from 0"):
        seeds_from((X, CLASSES.clip(1)), classes=path)


@pytest.mark.parametrize("classes", ["1..1000000000000", range(10**12)])
def test_a_huge_range_of_classes_meets_the_limit(classes):
    with pytest.raises(fuzzcore.InputError, match="2 to 65,536 names, and has more"):
        seeds_from(X, classes=classes)


@pytest.mark.parametrize(("label", "phrase"), [(10**9, "65,536 classes"), (60_000, "times seeds")])
def test_a_huge_label_does_not_become_huge_one_hot_rows(label, phrase):
    seeds = np.tile(X, (100, 1)), np.tile(CLASSES.clip(max=1) * label, 100)
    with pytest.raises(fuzzcore.InputError, match=phrase):
        fuzzcore.run(lambda rows: np.zeros(len(rows), int), seeds, corpus="c", samples=1)


RECORDS = '[{"id": 1, "name": "white"}, {"id": 0, "name": "red"}, {"id": 2, "name": "rose"}]'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.json", RECORDS),
        ("c.json", f'{{"images": [], "categories": {RECORDS}}}'),
        ("c.json", '[{"name": "red"}, {"name": "white"}, {"name": "rose"}]'),
        ("c.json", '{"classes": ["red", "white", "rose"]}'),
        ("c.csv", ",0\n0,red\n1,white\n2,rose\n"),
        ("c.csv", "0\nred\nwhite\nrose\n"),
    ],
)
def test_classes_are_read_from_records_and_from_a_series(name, text):
    seeds = seeds_from(np.eye(3), classes=write(name, text))
    assert seeds.classes.names == ["red", "white", "rose"]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [('[{"id": 0}, {"id": 1}]', "no name"), (RECORDS.replace("2", "1"), "same id twice")],
)
def test_records_that_do_not_name_each_class_once_are_refused(text, phrase):
    with pytest.raises(fuzzcore.InputError, match=phrase):
        seeds_from(np.eye(3), classes=write("c.json", text))
