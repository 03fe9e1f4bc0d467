"""The columns that group the seeds are read from every form of table, and stay with their seeds."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fuzzcore
from fuzzcore.campaign.seeds import SeedLoader
from fuzzcore.registry.discovery import Registry
from fuzzcore.settings.declarations import Settings
from fuzzcore.settings.parsing import parse_settings
from support import write

#: Every pixel of an image has its level, so the pixels show which seed is which.
LEVELS, LABELS = [200, 210, 220, 230, 240, 250], [1, 1, 1, 0, 0, 0]
CAMERAS = ["007", "7", "1.50", "2", "3", "4"]
NAMES = ["rear", "front, left", "", "caf\xe9", "None", "top"]
FILES = [f"{label}/{level}.png" for label, level in zip(LABELS, LEVELS, strict=True)]
X = np.array([np.full((10, 10), level, np.uint8) for level in LEVELS])
PIXELS = {f"pixel{n}": LEVELS for n in range(100)}


def load(source, by, shape=(1, 10, 10), plugins=(), **settings):
    settings = Settings(seeds=source, **parse_settings(settings))
    model = fuzzcore.Model(nn.Identity(), shape)
    return SeedLoader(Registry(plugins), settings, model).seeds(by)


def table(path, columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    lines = [",".join(f'"{c}"' if "," in str(c) else str(c) for c in row) for row in rows]
    Path(path).write_text("\n".join(lines) + "\n", "utf-8")
    return str(path)


def images():
    for file, image in zip(FILES, X, strict=True):
        Path("d", file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path("d", file))


def listing(columns, name="list.csv"):
    images()
    return table(f"d/{name}", {"file": FILES, **columns}), {}


def folder(columns):
    listing(columns, "labels.csv")
    return "d", {}


def class_folders(columns):
    listing({title: cells for title, cells in columns.items() if title != "label"}, "metadata.csv")
    return "d", {}


def pixels(columns):
    return table("t.csv", columns | PIXELS), {}


def numbered_pixels(columns):
    return table("t.csv", dict.fromkeys(map(str, range(100)), LEVELS) | columns), {}


def npz(columns):
    arrays = {"y" if title == "label" else title: cells for title, cells in columns.items()}
    np.savez("t.npz", x=X, **arrays)
    return "t.npz", {}


def npy(columns):
    np.save("t.npy", X)
    return "t.npy", {"label": table("t.csv", columns)}


WITH_OWN_TABLE = [listing, folder, class_folders, pixels, numbered_pixels, npz]


def rows_of(loaded):
    return [LEVELS.index(seed.max()) for seed in loaded.inputs.compact]


@pytest.mark.parametrize("form", [*WITH_OWN_TABLE, npy])
@pytest.mark.parametrize("cells", [CAMERAS, NAMES])
def test_groups_belong_to_the_chosen_seeds(form, cells):
    source, settings = form({"Camera_ID": cells, "label": LABELS})
    loaded = load(source, ["camera id", "camera id", "CameraID"], max_seeds=4, **settings)
    rows = rows_of(loaded)
    assert sorted(rows) == [0, 1, 3, 4]
    assert loaded.groups == {"camera id": [cells[row] for row in rows]}
    assert loaded.labels.tolist() == [LABELS[row] for row in rows]
    assert loaded.inputs.compact.shape == (4, 1, 10, 10)


@pytest.mark.parametrize("form", WITH_OWN_TABLE)
def test_groups_are_read_without_labels(form):
    loaded = load(form({"camera": CAMERAS, "label": LABELS})[0], ["camera"], label="none")
    assert loaded.labels is None
    assert loaded.groups == {"camera": [CAMERAS[row] for row in rows_of(loaded)]}


@pytest.mark.parametrize("form", [listing, folder, pixels, numbered_pixels, npz, npy])
@pytest.mark.parametrize("shape", [None, (1, 10, 10)])
def test_a_group_is_not_guessed_to_be_the_label_or_a_pixel(form, shape):
    source, settings = form({"camera": LABELS})
    loaded = load(source, ["camera"], shape, **settings)
    assert (loaded.labels, loaded.inputs.compact[0].size) == (None, 100)
    assert loaded.groups == {"camera": list("111000")}


@pytest.mark.parametrize("form", [listing, npy])
def test_a_group_does_not_make_the_label_ambiguous(form):
    source, settings = form({"camera": CAMERAS, "digit": LABELS})
    assert load(source, ["camera"], **settings).labels.tolist() == LABELS


def test_labels_and_files_can_be_groups():
    loaded = load(listing({"label": LABELS, "patient": NAMES})[0], ["label", "file"])
    assert loaded.groups == {"label": list("111000"), "file": FILES}
    assert loaded.labels.tolist() == LABELS
    assert load(npz({"label": LABELS})[0], ["y"]).labels.tolist() == LABELS


def as_csv(columns):
    return table("t.csv", columns)


def as_records(columns):
    return np.rec.fromarrays(list(columns.values()), names=list(columns))


@pytest.mark.parametrize("form", [as_csv, as_records])
@pytest.mark.parametrize(
    ("by", "extra", "shape"),
    [
        ("age", {}, (2,)),
        ("age", {}, None),
        ("age", {"user_id": [1, 1, 2, 2, 3, 3]}, (2,)),
        ("site", {"site": [5, 5, 6, 6, 5, 5]}, (2,)),
        ("site", {"site": NAMES}, None),
    ],
)
def test_a_group_stays_a_feature_only_if_the_model_takes_it(form, by, extra, shape):
    columns = extra | {"age": [30, 41, 30, 52, 19, 60], "pay": LEVELS, "label": LABELS}
    loaded = load(form(columns), [by], shape)
    assert [feature.name for feature in loaded.inputs.space.features] == ["age", "pay"]
    assert loaded.groups == {by: list(map(str, columns[by]))}


def test_a_data_frame_has_groups():
    class Frame:
        columns = ("pay", "site")

        def __array__(self, dtype=None, copy=None):
            return np.array([[1.5, "x"], [2, None], [3, "z"]], object)

    assert load(Frame(), ["site"], None).groups == {"site": ["x", "", "z"]}


def test_a_npz_file_has_groups_in_its_table_and_beside_it():
    np.savez("t.npz", x=as_records({"pay": LEVELS, "site": NAMES}), camera=CAMERAS)
    assert load("t.npz", ["site", "camera"], (1,)).groups == {"site": NAMES, "camera": CAMERAS}


def test_beside_described_features_a_group_is_no_label():
    features = write("f.json", '{"pay": {"type": "integer"}}')
    source = as_csv({"pay": LEVELS, "site": CAMERAS, "approved": LABELS})
    loaded = load(source, ["site", "pay"], None, features=features)
    assert (loaded.labels.tolist(), loaded.groups["site"]) == (LABELS, CAMERAS)


@pytest.mark.parametrize(
    "values",
    [
        [1, " 0.1 ", None, float("nan"), 2.0, b"3"],
        np.array([1, 0.1, np.nan, np.nan, 2, 3], np.float32),
        torch.tensor([[1, 0.1, np.nan, np.nan, 2, 3]]).T,
        list(torch.tensor([1, 0.1, np.nan, np.nan, 2, 3])),
    ],
)
def test_python_values_become_text(values):
    assert load(X, {"camera": values}).groups == {"camera": ["1", "0.1", "", "", "2", "3"]}
    assert load(X, {"camera": values}, max_seeds=3).groups == {"camera": ["1", "", "2"]}


@pytest.mark.parametrize("values", [CAMERAS[:3], [*CAMERAS, "8"], "camera", X, set(CAMERAS), 1])
def test_a_column_needs_one_value_for_each_row(values):
    with pytest.raises(fuzzcore.InputError, match="there are 6 seeds, but the column 'camera'"):
        load(X, {"camera": values}, max_seeds=3)


@pytest.mark.parametrize("form", [listing, class_folders, npz, npy])
def test_an_unknown_column_gets_a_suggestion(form):
    source, settings = form({"camera": CAMERAS, "site": NAMES, "label": LABELS})
    with pytest.raises(fuzzcore.InputError, match="has no column 'camra'") as error:
        load(source, ["camra"], **settings)
    assert "Did you mean 'camera'?" in error.value.hint
    assert "site" in error.value.hint


@pytest.mark.parametrize("cells", [CAMERAS, NAMES])
def test_an_unknown_column_beside_pixels_is_named(cells):
    with pytest.raises(fuzzcore.InputError, match="has no column 'camra'") as error:
        load(table("t.csv", PIXELS | {"label": LABELS, "camera": cells}), ["camra"])
    assert "Did you mean 'camera'?" in error.value.hint


def test_a_source_without_columns_says_how_to_give_some():
    images()
    for source in ("d", X, npz({"label": LABELS})[0]):
        with pytest.raises(fuzzcore.InputError, match="has no column 'camera'") as error:
            load(source, ["camera"])
        assert "file,label,camera" in error.value.hint


def test_a_reader_that_ignores_groups_works_until_one_is_asked_for():
    class Old(fuzzcore.Reader):
        def accepts(self, source):
            return source == "old:"

        def read(self, source, options):
            return fuzzcore.SeedData(X)

    class Plugin:
        @fuzzcore.hookimpl
        def fuzzcore_readers(self):
            return {"old": Old()}

    assert load("old:", (), plugins=[Plugin()]).groups == {}
    with pytest.raises(fuzzcore.InputError, match="has no column 'camera'") as error:
        load("old:", ["camera"], plugins=[Plugin()])
    assert "SeedData.groups" in error.value.hint


def test_metadata_may_omit_an_image_but_not_contradict_itself(caplog):
    images()
    table("d/metadata.csv", {"file_name": ["./1/200.png", "0\\230.png"], "camera": ["a", "b"]})
    assert load("d", ["camera"]).groups == {"camera": ["b", "", "", "a", "", ""]}
    assert "does not list 4 of the images" in caplog.text
    table("d/metadata.csv", {"file_name": FILES[:1] * 2, "camera": ["a", "b"]})
    with pytest.raises(fuzzcore.InputError, match="line 2 gives other values"):
        load("d", ["camera"])


def test_a_table_of_labels_needs_a_row_for_each_seed():
    source, settings = npy({"camera": CAMERAS[1:]})
    with pytest.raises(fuzzcore.InputError, match="has 5 rows"):
        load(source, ["camera"], **settings)
