"""Exporting findings to a folder, and the filters of `export`."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fuzzcore
from support import LENET, RUN, SEEDS, onnx_scores, seeds_from

FEW = {"corpus": "c", "preset": "mul2", "samples": 500, "rng": 1}


def index(folder="out", name="index.csv"):
    with Path(folder, name).open(newline="") as file:
        return list(csv.DictReader(file))


def found():
    return list(fuzzcore.open("c").findings())


def test_every_png_still_fails_and_the_folder_serves_as_seeds(cli):
    cli(*RUN, "--samples", 2000)
    cli("minimize", "c")
    count, rows = cli("export", "c", "-o", "out", "--json").json["findings"], index()
    assert count == len(rows) > 300
    levels = np.stack([Image.open(Path("out", row["file"])) for row in rows])[:, None]
    answers = onnx_scores(LENET, levels / np.float32(255)).argmax(1)
    assert answers.tolist() == [int(row["predicted"]) for row in rows]
    assert all(row["file"].split("/")[0] == row["label"] != row["predicted"] for row in rows)
    seeds = seeds_from("out")
    np.testing.assert_array_equal(seeds.compact, levels)
    assert seeds.labels.tolist() == [finding.label for finding in found()]


@pytest.mark.parametrize(("channels", "dtype"), [(3, np.uint8), (2, np.uint8), (1, np.float32)])
def test_an_exported_folder_holds_any_image_exactly(channels, dtype):
    x = np.random.default_rng(0).random((9, channels, 5, 6)) * (255 if dtype is np.uint8 else 1)
    flags = {"task": "regression", "oracle": "metamorphic:tolerance=0.01"}
    fuzzcore.run(lambda x: x[:, 0, 0, :2], x.astype(dtype), **flags, **FEW)
    assert fuzzcore.export("c", "out") > 10
    for row, finding in zip(index(), found(), strict=True):
        file = Path("out", row["file"])
        if channels == 3:
            values = np.asarray(Image.open(file)).transpose(2, 0, 1) / np.float32(255)
        else:
            values = np.load(file)
        np.testing.assert_array_equal(values, finding.input)
        assert np.float32([row["label_0"], row["label_1"]]).tolist() == list(finding.label)


def test_exported_rows_of_a_table_are_read_back_exactly():
    features = {"id": {"min": -5, "max": 5}, "town": {"values": ["a", "b", "c"]}}
    x = np.float32([[-0.3, 1], [0.4, 2]])
    fuzzcore.run(
        lambda x: (x[:, 0] > 0).astype(int), x, features=features, radius=1.3, oracle="label", **FEW
    )
    fuzzcore.export("c", "out")
    inputs = np.stack([finding.input for finding in found()])
    np.testing.assert_array_equal(
        np.float32([[r["feature_id"], r["town"]] for r in index()]), inputs
    )
    assert [row["id"] for row in index()] == [finding.id for finding in found()]
    for described in (None, "out/features.json"):
        seeds = seeds_from("out", fuzzcore.Model(torch.nn.Linear(2, 2)), features=described)
        np.testing.assert_array_equal(seeds.compact, inputs)
        assert seeds.labels.tolist() == [0, 1]


def test_each_filter_selects_the_same_findings_for_a_folder_and_an_npz_file(cli, refused):
    names = "zero,one,two,three,four,five,six,seven,eight,nine"
    cli(*RUN, "--samples", 4000, "--mutator", "sphere", "--mutator", "rotate", "--classes", names)
    every = found()
    for flags, keeps in (
        ("--label One --label 7 --predicted 8", lambda f: f.label in (1, 7) and f.predicted == 8),
        ("--mutator rotate", lambda f: f.mutator == "rotate"),
        ("--region ball --oracle adjacency", lambda f: f.mutator == "sphere"),
        ("--max-distance 8", lambda f: f.distance <= 8),
        ("--closest 3", lambda f: f.distance <= sorted(g.distance for g in every)[2]),
    ):
        expected = [finding.id for finding in every if keeps(finding)]
        for output in ("out", "out.npz"):
            cli("export", "c", "-o", output, *flags.split())
        assert [row["id"] for row in index()] == np.load("out.npz")["id"].tolist() == expected != []
        assert len(list(Path("out").rglob("*.png"))) == len(expected) < len(every)
    refused(["export", "c", "-o", "x", "--label", "won"], "is no class", "one")
    refused(["export", "c", "-o", "x", "--mutator", "rotat"], "Did you mean 'rotate'")
    refused(["export", "c", "-o", "x", "--closest", "few"], "whole number")


def test_only_an_unchanged_export_is_replaced(cli, refused):
    fuzzcore.run(LENET, SEEDS, radius=9, **FEW)
    fuzzcore.export("c", "out")
    Path("out/1/mine.png").touch()
    for output in ("out", "c", ".", "out/index.csv/"):
        refused(["export", "c", "-o", output])
