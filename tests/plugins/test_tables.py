"""CSV, IDX and NumPy files, as people save them."""

import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

import fuzzcore
from support import LENET, SEEDS, digits, seeds_from, write

TABLE = "age,net worth,label\n39.5,1234,1\n50,-20.25,0\n28,7000.5,1\n"
ROWS = [[39.5, 1234], [50, -20.25], [28, 7000.5]]
LISTING = "file,label,target\nimages/a.png,1,2\nimages/caf\u00e9.png,0,1\n"
FEATURES = {
    "age": {"type": "integer", "min": 17, "max": 90},
    "job": {
        "type": "categorical",
        "values": ["Farmer", "Nurse, night", "Pilot"],
        "min": 0,
        "max": 2,
    },
}


def european(text):
    return text.replace(",", ";").replace(".5", ",5").replace(".25", ",25")


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


SAVED = {
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "utf-16 with tabs": lambda text: text.replace(",", "\t").encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "semicolons": european,
    "declared separator": lambda text: "sep=;\n" + european(text),
    "bars": lambda text: text.replace(",", "|"),
    "code fence": lambda text: f"```csv\n{text}```\n",
    "blank rows": lambda text: "\n" + text.replace("\n", "\n \n,,\n"),
    "title": lambda text: "Seeds, 2026\n\n" + text,
    "padded title": lambda text: "Seeds;;\nMade on;5.1.2026;\n;;\n" + european(text),
    "letter case": lambda text: text.replace("label", "LABEL").replace("file", "File "),
    "quoted": each_line(lambda line: ", ".join(f'"{cell}"' for cell in line.split(","))),
    "trailing": each_line(lambda line: line + ","),
    "index": lambda text: "".join(
        f"{n - 1 if n else ''},{line}\n" for n, line in enumerate(text.splitlines())
    ),
    "comment": lambda text: "# " + text,
    "backslashes": lambda text: text.replace("/", "\\"),
}


def saved(text, name="t.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def images(*names):
    Path("images").mkdir()
    for shade, name in enumerate(names or ("a.png", "caf\u00e9.png")):
        Image.new("L", (4, 4), shade).save(f"images/{name}")


@pytest.mark.parametrize("how", SAVED)
def test_a_table_of_rows_reads_the_same_however_it_is_saved(how):
    seeds = seeds_from(saved(SAVED[how](TABLE)))
    assert (seeds.compact.tolist(), seeds.labels.tolist()) == (ROWS, [1, 0, 1])
    assert [feature.name for feature in seeds.space.features] == ["age", "net worth"]


@pytest.mark.parametrize("how", SAVED)
def test_a_list_of_images_reads_the_same_however_it_is_saved(how):
    images()
    seeds = seeds_from(saved(SAVED[how](LISTING)))
    assert seeds.compact[:, 0, 0, 0].tolist() == [0, 1]
    assert (seeds.labels.tolist(), seeds.targets.tolist()) == ([1, 0], [2, 1])


@pytest.mark.parametrize(
    "text",
    [
        "images/a.png,1\nimages/b.png,0\n",
        "images/a.png 1\nimages/b.png 0\n",
        "image_id,kind\na,1\nb,0\n",
        "Made by,someone\nfile,label\nImages/A.PNG,1.0\n./images/b.png,0\n",
        "file,label,notes\nimages/a.png,1\nimages/b.png,0,blurred\n",
        'class,name,notes\n1,a.png,\n0,b.png,"two\nlines"\n',
    ],
)
def test_a_list_of_images_needs_no_usual_header(text):
    images("a.png", "b.png")
    seeds = seeds_from(saved(text))
    assert (seeds.compact[:, 0, 0, 0].tolist(), seeds.labels.tolist()) == ([0, 1], [1, 0])


def test_labels_with_commas_do_not_change_the_separator():
    images("a.png", "b.png")
    seeds = seeds_from(saved("images/a.png;tench, Tinca\nimages/b.png;hen, chicken\n"))
    assert seeds.classes.names == ["hen, chicken", "tench, Tinca"]


def test_a_missing_image_is_not_replaced_by_one_from_another_folder():
    images("a.png", "b.png")
    Path("images/a.png").rename("a.png")
    with pytest.raises(fuzzcore.InputError, match=r"line 3 of t.csv has 'b.png', which is no file"):
        seeds_from(saved("file,label\na.png,1\nb.png,0\n"))


def test_images_that_are_listed_by_id_get_a_note_and_must_be_unique(caplog):
    images("a.png", "b.png")
    with caplog.at_level("INFO", "fuzzcore"):
        seeds_from(saved("image_id,label\na,1\nb,0\n"))
    assert "'a' is images/a.png" in caplog.text
    Image.new("L", (4, 4)).save("b.jpg")
    with pytest.raises(fuzzcore.InputError, match="has 'b', which fits both"):
        seeds_from("t.csv")


def test_a_folder_takes_its_labels_from_its_labels_csv():
    images()
    saved(LISTING, "labels.csv")
    assert seeds_from(".").labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    "cells",
    [
        '"1,234.0";"7,000.5"',
        "1.234,0;7.000,5",
        "1\u00a0234;7 000,5",
        "1'234;7'000.5",
        "1.234E3;7000.5",
    ],
)
def test_numbers_may_have_marks_for_thousands(cells):
    assert seeds_from(saved(f"a;b;label\n{cells};1\n")).compact.tolist() == [[1234, 7000.5]]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("a;b;label\n1.234;5;1\n", r"line 2 of t.csv has '1.234', which may have a decimal mark"),
        ('a,b,label\n5,"1,234",1\n', "has '1,234', which may have"),
        ("a;b;label\n1.5;2,5;1\n", "a decimal point, and others with a decimal comma"),
        ("a,b,label\n1,2,1\n1,2,1\n1,5,2,1\n", "line 4 of t.csv has 4 values"),
        (
            "a,b,label\n1,2,1\n\n3,n/a,0\n",
            "line 4 of t.csv has 'n/a', which is no number, in column b",
        ),
        ("a,b,label\n1,,1\n", "line 2 of t.csv has nothing, in column b"),
        ("a,b,label\n1,2,1\n1,2\n", "line 3 of t.csv has nothing, in column label"),
        ("a,b,label\n1,2,1\n1,2,0\n1,2,?\n", "has '\\?', which is no number"),
        ("a,label\n1,(0.5)\n2,(0.25)\n", r"has '\(0.5\)', which is no number"),
        ("a,b,income\n1,2,1\n", "not plain which column"),
        ("a,b,label\n", "no rows of data"),
        ("", "no rows of data"),
        ("file,label\nnone.png,1\n", "has 'none.png', which is no file"),
        (b"\x00\x01\x02\xff" * 9, "is not text"),
    ],
)
def test_an_ambiguous_or_broken_table_is_refused_with_the_cause(text, phrase):
    with pytest.raises(fuzzcore.InputError, match=phrase):
        seeds_from(saved(text))


@pytest.mark.parametrize(
    ("label", "rows", "labels"),
    [("B", [[1, 0]], [2]), ("1", [[2, 0]], [1]), ("none", [[1, 2, 0]], None)],
)
def test_label_picks_a_column_by_name_or_number_or_picks_none(label, rows, labels):
    seeds = seeds_from(saved("a,b,c\n1,2,0\n"), label=label)
    assert seeds.compact.tolist() == rows
    assert labels == (None if seeds.labels is None else seeds.labels.tolist())


def test_the_exact_spelling_decides_between_two_label_columns():
    assert seeds_from(saved("a,label,Label \n1,2,1\n")).labels.tolist() == [2]


def test_a_column_of_notes_is_left_out_where_the_model_has_no_place_for_it():
    seeds = seeds_from(saved("a,notes,b,label\n1,fine,2,0\n"), fuzzcore.Model(nn.Linear(2, 2)))
    assert seeds.compact.tolist() == [[1, 2]]


def test_features_pick_their_columns_and_map_text():
    write("f.json", json.dumps(FEATURES))
    seeds = seeds_from(
        saved('id,Job,income,AGE\n7,pilot,>50K,30\n8,"Nurse, night",<=50K,41\n'),
        features="f.json",
        label="income",
    )
    assert (seeds.compact.tolist(), seeds.labels.tolist()) == ([[30, 2], [41, 1]], [1, 0])
    assert seeds_from(saved("30,Pilot,1\n41,Farmer,0\n"), features=FEATURES).compact.tolist() == [
        [30, 2],
        [41, 0],
    ]


@pytest.mark.parametrize(
    ("text", "features", "phrase"),
    [
        ("age,job,label\n30,Cook,1\n", FEATURES, "'Cook', which is no category"),
        ("age,job,label\n0.3,1,1\n", FEATURES, "'age' is 0.3 in row 0.*17 to 90"),
        ("age,label\n30,1\n", FEATURES, "no column 'job'"),
        ("age,label\n30,1\n", {"age": {"frozn": True}}, "'frozn'"),
        ("age,label\n30,1\n", {"age": {"min": 5, "max": 2}}, "min is above max"),
        ("age,job,label\n30,Cook,1\n", None, "Text needs its feature's `values`"),
    ],
)
def test_rows_that_do_not_fit_the_features_file_are_refused(text, features, phrase):
    with pytest.raises(fuzzcore.InputError, match=phrase):
        seeds_from(saved(text), features=features)


@pytest.mark.parametrize("form", ["last", "header", "scaled", "spaces", "crlf"])
@pytest.mark.parametrize("shape", [(1, 28, 28), (1, None, None)])
def test_rows_of_pixels_become_the_models_images(form, shape):
    x, y = (part[:20] for part in digits())
    rows, options = np.column_stack([x.reshape(len(x), -1), y]), {"fmt": "%d", "delimiter": ","}
    if form == "header":
        rows = np.roll(rows, 1, 1)
        options |= {
            "header": ",".join(["label", *(f"pixel{n}" for n in range(784))]),
            "comments": "",
        }
    if form == "scaled":
        rows, options["fmt"] = rows / np.r_[[255] * 784, 1], "%.8g"
    options |= {"spaces": {"delimiter": " "}, "crlf": {"delimiter": ";", "newline": "\r\n"}}.get(
        form, {}
    )
    np.savetxt("t.csv", rows, **options)
    seeds = seeds_from("t.csv", fuzzcore.Model(nn.Identity(), shape))
    np.testing.assert_array_equal(seeds.compact[:, 0], x)
    np.testing.assert_array_equal(seeds.labels, y)


def test_pixels_with_the_label_first_are_not_misread():
    x, y = (part[:20] for part in digits())
    np.savetxt("t.csv", np.column_stack([y, x.reshape(len(x), -1)]), "%d", ",")
    with pytest.raises(fuzzcore.InputError, match="--label"):
        seeds_from("t.csv")
    np.testing.assert_array_equal(seeds_from("t.csv", label="first").labels, y)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_rows_of_colour_pixels_are_read_in_either_order(data, order):
    x = np.load(data / "cifar10/test1000.npz")["x"][:20]
    model = fuzzcore.Model(nn.Identity(), (3, 32, 32))
    seeds = seeds_from(x.transpose(order).reshape(20, -1), model)
    np.testing.assert_array_equal(seeds.compact, x.transpose(0, 3, 1, 2))


def idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        + array.astype("u1").tobytes()
    )


def test_idx_finds_its_labels_gzipped_or_not():
    x, y = digits()
    saved(gzip.compress(idx(x)), "t10k-images-idx3-ubyte.gz")
    with pytest.raises(
        fuzzcore.InputError, match="labels file t10k-labels-idx1-ubyte beside the images"
    ):
        seeds_from("t10k-images-idx3-ubyte.gz")
    saved(idx(y), "t10k-labels-idx1-ubyte")
    seeds = seeds_from("t10k-images-idx3-ubyte.gz")
    np.testing.assert_array_equal(seeds.compact[:, 0], x)
    np.testing.assert_array_equal(seeds.labels, y)


def test_npy_takes_its_labels_from_a_second_file():
    x, y = digits()
    np.save("x.npy", np.asfortranarray(x)), np.save("y.npy", y)
    seeds = seeds_from("x.npy", label="y.npy")
    np.testing.assert_array_equal(seeds.compact[:, 0], x)
    np.testing.assert_array_equal(seeds.labels, y)


@pytest.mark.parametrize(
    ("shape", "phrase"),
    [
        ((2**31, 28, 28), "the limit is 10,000,000"),
        ((9, 2**16, 2**16), "values"),
        ((10**6, 224, 224), "GiB"),
        ((9, 9, 9), "cut short"),
    ],
)
def test_an_array_header_is_checked_before_its_data_is_read(shape, phrase):
    saved(struct.pack(">HBB3I", 0, 8, 3, *shape), "a.idx")
    with Path("a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": shape}
        )
    for name in ("a.idx", "a.npy"):
        with pytest.raises(fuzzcore.InputError, match=f"{name}.*{phrase}"):
            seeds_from(name, label="none")


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("max_seeds", "Max-Seeds").replace("linf", "LInf"),
        lambda text: text + "preset = 'MuL2'\nmutator = ['Sphere']\n",
        lambda text: text.replace("'in/s.npz'", "'in\\s.npz'"),
    ],
)
def test_a_campaign_file_reads_the_same_however_it_is_saved(cli, change):
    write("job/in/s.npz", "").write_bytes(SEEDS.read_bytes())
    text = f"model = '{LENET}'\nseeds = 'in/s.npz'\ncorpus = 'c'\n"
    text += "norm = 'linf'\nmax_seeds = 20\nsamples = 5\n"
    saved(change(text), "job/campaign.toml")
    summary = cli("run", "job/campaign.toml", "--json").json
    assert (summary["norm"], summary["seeds"] + summary["seeds_skipped"]) == ("linf", 20)


@pytest.mark.parametrize("width", [3, 70])
def test_categories_that_are_numerals_are_read_alike_in_narrow_and_wide_tables(width):
    features = {"size": {"values": ["2", "1", "0"]}} | {f"x{n}": {} for n in range(1, width)}
    rows = [[*features, "label"], [0, *[3] * (width - 1), 0], [2, *[4] * (width - 1), 1]]
    text = "".join(",".join(map(str, row)) + "\n" for row in rows)
    assert seeds_from(saved(text), features=features).compact[:, 0].tolist() == [2, 0]


ROWS_UNDER_NUMBERS = [[10.5 + n, 3, 0.25 * n * n, n % 2] for n in range(8)]


@pytest.mark.parametrize(
    "header",
    ["0,1,2,label", "2019,2020,2021,label", "7,3,40,label", "2019,2020,2021,2022", "1,2,3,4"],
)
def test_a_header_of_numbers_is_no_seed(header):
    path = write("t.csv", "\n".join([header, *(str(row)[1:-1] for row in ROWS_UNDER_NUMBERS)]))
    has_labels = header.endswith("label")
    seeds = seeds_from(path, label=None if has_labels else "none")
    assert seeds.compact.tolist() == [row[: 3 if has_labels else 4] for row in ROWS_UNDER_NUMBERS]
    assert not has_labels or seeds.labels.tolist() == [0, 1] * 4


def test_a_first_row_that_rises_like_any_other_is_a_seed():
    rows = [[1, 2, 3], [4, 1, 3], [0, 9, 2], [2, 2, 7], [1, 0, 3], [5, 4, 1], [3, 3, 3]]
    path = write("t.csv", "\n".join(str(row)[1:-1] for row in rows))
    assert seeds_from(path, label="none").compact.tolist() == rows


def test_categories_that_differ_only_in_spaces_are_not_confused():
    path = write("t.csv", "k,label\n a,0\nb,1")
    with pytest.raises(fuzzcore.InputError, match=r"differ only in spaces, in column k"):
        seeds_from(path, features={"k": {"values": [" a", "a", "b"]}})
    seeds = seeds_from(path, features={"k": {"values": [" a", " A", "b"]}})
    assert seeds.compact.tolist() == [[0], [2]]
