"""An export that is given back as SEEDS keeps the meaning of its labels and its categories."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fuzzcore
from support import LENET, digits, seeds_from

SETTINGS = {"corpus": "c", "samples": 800, "rng": 1, "oracle": "label"}


def thirds(rows):
    return -abs(rows[:, :1] - np.arange(3))


def knowing(classes=None, **keywords):
    return fuzzcore.Model(torch.nn.Identity(), classes=classes, **keywords)


def export_rows(classes):
    """Export findings of the second and third class, and return their positions."""
    x = np.array([[1.2, 0], [1.4, 1], [1.6, 2], [1.9, 3]])
    labels = np.array(classes or range(3))[[1, 1, 2, 2]]
    fuzzcore.run(thirds, (x, labels), classes=classes, radius=1, **SETTINGS)
    fuzzcore.export("c", "out")
    positions = np.array([finding.label for finding in fuzzcore.open("c").findings()])
    assert set(positions) == {1, 2}
    return positions


@pytest.mark.parametrize("source", ["out", "out/rows.csv", "out/index.csv", "copy.csv"])
@pytest.mark.parametrize("classes", [["1", "2", "3"], ["-1", "1", "2"], ["2", "1", "-5"]])
def test_exported_labels_are_not_taken_for_names_that_are_numbers(classes, source):
    positions = export_rows(classes).tolist()
    shutil.copy("out/rows.csv", "copy.csv")
    assert seeds_from(source, knowing(classes)).labels.tolist() == positions
    assert seeds_from(source, classes=classes, label="label").labels.tolist() == positions
    assert seeds_from(source).labels.tolist() == positions


def test_an_export_whose_rows_have_no_names_takes_them_from_its_index():
    positions = export_rows(["1", "2", "3"])
    lines = Path("out/rows.csv").read_text().splitlines()
    Path("out/rows.csv").write_text("\n".join(line.rpartition(",")[0] for line in lines))
    assert seeds_from("out", knowing(["1", "2", "3"])).labels.tolist() == positions.tolist()


def test_exported_labels_follow_their_names_to_a_model_with_other_classes():
    positions = export_rows(["a", "b", "c"])
    assert Path("out/rows.csv").read_text().startswith("x0,x1,label\n")
    assert seeds_from("out", knowing(["c", "b", "a"])).labels.tolist() == (2 - positions).tolist()
    assert seeds_from("out", knowing(["1", "2", "3"])).labels.tolist() == positions.tolist()
    with pytest.raises(fuzzcore.InputError, match="'c' is not among"):
        seeds_from("out", knowing(["a", "b", "d"]))


def test_exported_labels_without_names_are_refused_if_they_could_be_names():
    positions = export_rows(None)
    with pytest.raises(fuzzcore.InputError, match=r"label 1 may mean.*\n.*--classes"):
        seeds_from("out", knowing(["1", "2", "3"]))
    assert seeds_from("out", classes="1..3").labels.tolist() == positions.tolist()


def test_a_model_that_fails_its_own_export_is_not_told_to_swap_its_classes():
    export_rows(["1", "2", "3"])
    with pytest.raises(fuzzcore.InputError, match=r"none of the.*\n.*exported findings.*replay"):
        fuzzcore.run(thirds, "out", corpus="d", classes="1..3", samples=10, fail_above="0")


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize(("classes", "first"), [("1..10", 1), ("-1..8", -1)])
def test_exported_images_keep_their_classes(classes, first, has_index):
    x, y = digits()
    is_kept = (y > 0) & (y < 9)
    fuzzcore.run(LENET, (x[is_kept], y[is_kept] + first), classes=classes, radius=9, **SETTINGS)
    fuzzcore.export("c", "out")
    if not has_index:
        Path("out/index.csv").unlink()
    seeds = seeds_from("out", classes=classes)
    by_id = {finding.id: finding.label for finding in fuzzcore.open("c").findings()}
    assert seeds.labels.tolist() == [by_id[Path(name).stem] for name in seeds.names] != []


@pytest.mark.parametrize("source", ["out", "out/rows.csv", "out/index.csv"])
@pytest.mark.parametrize("values", [["LA", "NY", "SF"], ["1", "2", "3"], ["01234", "02", "9"]])
def test_exported_categories_are_matched_by_their_text(values, source):
    features = {"distance": {"values": values}, "-b": {"min": 0, "max": 9}}
    seeds = np.array([[2, 7]] * 5), [0] * 5
    fuzzcore.run(lambda r: r[:, 0] == 1, seeds, features=features, norm="l0", radius=1, **SETTINGS)
    fuzzcore.export("c", "out")
    assert json.loads(Path("out/features.json").read_text())["distance"]["values"] == values
    more = ["0", *values]
    known = [fuzzcore.Feature("distance", "categorical", 0, 3, more), fuzzcore.Feature("-b")]
    model = knowing(features=known, columns=list(features))
    for again, number in (
        (seeds_from(source), 1),
        (seeds_from(source, model), 2),
        (seeds_from(source, features=features | {"distance": {"values": more}}), 2),
    ):
        assert again.compact.tolist() == [[number, 7]] * 5
        assert again.space.features[0].text(number) == values[1]
        assert again.space.features[1].high == 9
    with pytest.raises(fuzzcore.InputError, match=f"'{values[1]}' in column distance"):
        seeds_from(source, features=features | {"distance": {"values": values[::2]}})
