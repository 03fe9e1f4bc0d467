"""Labels and IDs never reach the model, and counts, flags and sparse arrays keep their values."""

import gzip
import io
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn

import fuzzcore
from support import digits, seeds_from, write

A, B, LABELS = [1.5, 2.5, 4, 8, 3, 9], [7, 3, 3, 5, 1, 2], [0, 1, 1, 0, 1, 0]
ROWS, IDS = np.c_[A, B].tolist(), [907, 12, 55, 3, 71, 40]


class Frame:
    """What fuzzcore uses of a data frame."""

    def __init__(self, columns):
        self.columns, self._rows = list(columns), list(zip(*columns.values(), strict=True))

    def __array__(self, dtype=None, copy=None):
        return np.array(self._rows, object)


def as_csv(columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return write("t.csv", "".join(",".join(map(str, row)) + "\n" for row in rows))


def as_records(columns):
    return np.rec.fromarrays(list(columns.values()), names=list(columns))


def as_npy(columns):
    np.save("t.npy", as_records(columns))
    return "t.npy"


def as_npz(columns):
    np.savez("t.npz", x=as_records(columns))
    return "t.npz"


def taking(*shape):
    return fuzzcore.Model(nn.Identity(), shape or None)


every_table = pytest.mark.parametrize("table", [as_csv, Frame, as_records, as_npy, as_npz])


@every_table
@pytest.mark.parametrize("model", [taking(), taking(2)])
@pytest.mark.parametrize("title", ["id", "PassengerId", "customer_id", "Unnamed: 0", "index"])
def test_ids_and_labels_are_no_features(table, model, title):
    seeds = seeds_from(table({title: IDS, "a": A, "Label": LABELS, "b": B}), model)
    assert (seeds.compact.tolist(), seeds.labels.tolist()) == (ROWS, LABELS)


@every_table
@pytest.mark.parametrize("label", [None, "none"])
@pytest.mark.parametrize(
    "columns", [{"id": IDS}, {"label": LABELS}, {"y": LABELS}, {"id": IDS, "target": LABELS}]
)
def test_an_id_or_a_label_does_not_make_up_for_a_missing_feature(table, columns, label):
    with pytest.raises(fuzzcore.InputError) as refusal:
        seeds_from(table({"a": A, "b": B} | columns), taking(3), label=label)
    assert f"features: a, b. Taken for labels or IDs: {', '.join(columns)}." in str(refusal.value)
    assert "--features" in refusal.value.hint


@every_table
@pytest.mark.parametrize("title", ["store_id", "paid", "class"])
def test_a_doubtful_column_stays_if_the_model_has_room_for_it(table, title):
    seeds = seeds_from(table({"a": A, title: B, "label": LABELS}), taking(2))
    assert seeds.compact.tolist() == ROWS


@every_table
@pytest.mark.parametrize("extra", [{"store_id": B}, {"sample": [1, 2, 3, 4, 5, 6]}])
def test_a_doubtful_column_is_left_out_if_the_model_has_no_room_for_it(table, extra):
    seeds = seeds_from(table(extra | {"a": A, "b": B, "label": LABELS}), taking(2))
    assert seeds.compact.tolist() == ROWS


@every_table
def test_coordinates_are_features(table):
    seeds = seeds_from(table({"x": A, "y": B}), taking(2))
    assert (seeds.compact.tolist(), seeds.labels) == (ROWS, None)


@every_table
def test_neither_labels_nor_targets_are_features_with_label_none(table):
    seeds = seeds_from(table({"a": A, "b": B, "label": LABELS, "target": LABELS}), label="none")
    assert (seeds.compact.tolist(), seeds.labels, seeds.targets) == (ROWS, None, None)


@every_table
def test_features_pick_columns_by_name_and_an_id_does_not_become_the_label(table):
    columns = {"id": IDS, "job": ["Nurse", "pilot"] * 3, "a": A}
    seeds = seeds_from(table(columns), features={"a": {}, "job": {"values": ["Pilot", "Nurse"]}})
    assert (seeds.compact.tolist(), seeds.labels) == (np.c_[A, [1, 0] * 3].tolist(), None)
    assert seeds_from(table(columns), features={"id": {}}, label="job").compact[0] == IDS[0]


@pytest.mark.parametrize("title", ["label", "class", "y", "target"])
def test_a_frame_that_still_holds_the_labels_given_beside_it_loses_that_column(title):
    frame = Frame({"a": A, title: ["no", "yes", "yes", "no", "yes", "no"], "b": B})
    seeds = seeds_from((frame, LABELS))
    assert (seeds.compact.tolist(), seeds.labels.tolist()) == (ROWS, LABELS)


def test_a_model_without_a_declared_width_that_fails_is_told_the_columns():
    seeds = as_csv({"id": IDS, "a": A, "b": B, "label": LABELS})
    with pytest.raises(fuzzcore.InputError, match=r"from the columns a, b\..*--features"):
        fuzzcore.run(lambda rows: rows @ np.ones((3, 2)), seeds, corpus="c", samples=10)


def test_a_column_that_numbers_the_rows_of_a_table_without_a_header_is_no_feature():
    np.savetxt("t.csv", np.c_[range(1, 25), ROWS * 4, LABELS * 4], "%g", ",")
    assert seeds_from("t.csv", taking(2), label="last").compact.tolist() == ROWS * 4
    with pytest.raises(fuzzcore.InputError, match=r"column 1 of t\.csv numbers the rows"):
        seeds_from("t.csv", taking(3))


def test_a_row_of_totals_is_not_read_as_a_seed():
    with pytest.raises(fuzzcore.InputError, match="has 'Total' in column id"):
        seeds_from(as_csv({"id": [*IDS[1:], "Total"], "a": A, "label": LABELS}))


def flags(width, most=1):
    random = np.random.default_rng(0)
    return (random.integers(1, most + 1, (50, width)) * (random.random((50, width)) < 0.2)).astype(
        "u1"
    )


@pytest.mark.parametrize(
    "x",
    [
        flags(300),
        flags(784),
        flags(400, 9),
        flags(64, 16),
        flags(300, 100),
        flags(5, 200),
        np.where(np.eye(50, 300), 250, flags(300, 3)).astype("u1"),
    ],
)
def test_flags_and_counts_in_uint8_keep_their_values(x):
    seeds = seeds_from(x)
    assert (seeds.compact.dtype, seeds.compact.tolist()) == (np.float32, x.tolist())
    assert {feature.kind for feature in seeds.space.features} == {"integer"}


@pytest.mark.parametrize("divisor", [1, 20])
def test_flattened_images_are_pixels_even_if_they_are_dark(divisor):
    assert seeds_from(digits()[0].reshape(-1, 784) // divisor).space.levels == 255


@pytest.mark.parametrize(("dtype", "level"), [("u1", 1), (bool, 255), ("f4", 255)])
def test_binarised_rows_are_images_for_a_model_that_takes_images(dtype, level):
    x = digits()[0][:20] > 127
    seeds = seeds_from(x.reshape(20, -1).astype(dtype), taking(1, 28, 28))
    np.testing.assert_array_equal(seeds.compact[:, 0], x * level)


@pytest.mark.parametrize("shape", [(20, 28, 28), (20, 784)])
def test_pixels_that_miss_their_bounds_by_rounding_are_the_8_bit_images(shape):
    x = digits()[0][:20].reshape(shape)
    restored = x / np.float32(255) + np.where(x < 128, -3e-8, 2e-7).astype("f4")
    assert restored.min() < 0 < 1 < restored.max()
    np.testing.assert_array_equal(seeds_from(restored).compact.reshape(shape), x)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr"])
def test_sparse_inputs_and_labels_are_read_from_objects_and_from_files(form):
    x, y = flags(300), np.arange(50) % 3
    inputs, labels = (sparse.coo_array(each).asformat(form) for each in (x, np.eye(3)[y]))
    sparse.save_npz("x.npz", inputs), sparse.save_npz("y.npz", labels), np.save("y.npy", y)
    for seeds in (
        seeds_from((inputs, labels)),
        seeds_from((torch.from_numpy(x).to_sparse(), y)),
        seeds_from("x.npz", label="y.npz"),
        seeds_from("x.npz", label="y.npy"),
    ):
        assert (seeds.compact.tolist(), seeds.labels.tolist()) == (x.tolist(), y.tolist())


def test_a_sparse_array_is_checked_before_it_is_filled_in():
    with pytest.raises(fuzzcore.InputError, match=r"sparse array would take 3,725.3 GiB"):
        seeds_from(sparse.csr_array((10**6, 10**6), dtype=bool))
    sparse.save_npz("x.npz", sparse.csr_array((10**4, 10**5), dtype=bool))
    with pytest.raises(fuzzcore.InputError, match=r"would expand to 3.73 GiB"):
        seeds_from("x.npz")
    np.savez("x.npz", format="csr", shape=(1, 2), data=[1.0], indices=[10**9], indptr=[0, 1])
    with pytest.raises(fuzzcore.InputError, match="indices"):
        seeds_from("x.npz")


def test_only_the_chosen_rows_of_a_sparse_array_are_filled_in_but_all_give_the_bounds():
    x = sparse.coo_array(([3, 9], ([0, 1], [1, 1])), (10**6, 1000), dtype="f4")
    sparse.save_npz("x.npz", x)
    for seeds in (seeds_from(x, max_seeds=2), seeds_from("x.npz", max_seeds=2)):
        assert (seeds.rows.tolist(), seeds.compact[:, 1].tolist()) == ([0, 500_000], [3, 0])
        assert (seeds.space.features[1].low, seeds.space.features[1].high) == (0, 9)


def header(shape, dtype):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": ((30_000, 224, 224), "|u1")},
        {"x": ((30_000, 10_000), "|b1")},
        {"x": ((1000, 1000, 1000), "|u1")},
        {"x": ((9_900_000, 2), "|u1")},
        {"x": ((2, 1_000_000), "|u1")},
        {"x": ((10, 2), "<f4"), "y": ((10, 10**8), "|u1")},
        {"x": ((10, 2), "<f4"), "y": ((10,), "|S10000000")},
        {"x": ((15_000, 10_000), "<f4"), "y": ((15_000, 10_000), "<f4")},
    ],
)
def test_an_archive_that_would_expand_is_refused_from_its_headers(arrays):
    with zipfile.ZipFile("s.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, (shape, dtype) in arrays.items():
            archive.writestr(f"{name}.npy", header(shape, dtype))
    with pytest.raises(fuzzcore.InputError, match="The limit is 256 MiB, or 100 times"):
        seeds_from("s.npz")


def test_other_small_files_that_would_expand_are_refused():
    Path("a.npy").write_bytes(header((30_000, 224, 224), "|u1"))
    Path("a.idx.gz").write_bytes(gzip.compress(struct.pack(">HBB3I", 0, 8, 3, 30_000, 224, 224)))
    write("a.csv", ",".join(["label", *(f"c{n}" for n in range(20_000))]) + "\n1,2" * 20_000)
    for name in ("a.npy", "a.idx.gz", "a.csv"):
        with pytest.raises(fuzzcore.InputError, match=f"{name} has .* would expand"):
            seeds_from(name, label="none")
    np.savez_compressed("wide.npz", x=np.zeros((1, 2**21), np.uint8))
    with pytest.raises(fuzzcore.InputError, match=r"would expand.*\n.*2,097,152 columns"):
        seeds_from("wide.npz")
    with pytest.raises(fuzzcore.InputError, match="2,097,152 features, and the limit"):
        seeds_from(np.zeros((1, 2**21), np.uint8))


@pytest.mark.parametrize("step", ["numpy.empty", "fuzzcore.campaign.seeds.prepare"])
def test_seeds_that_do_not_fit_in_memory_are_refused_as_such(step, monkeypatch):
    def fail(*arguments):
        raise MemoryError

    np.savez("s.npz", x=np.ones((3, 2)))
    seeds_from("s.npz")
    monkeypatch.setattr(step, fail)
    with pytest.raises(fuzzcore.InputError, match=r"do not fit in the memory.*\nSave fewer"):
        seeds_from("s.npz")


def test_masks_that_compress_very_well_are_read():
    masks = np.zeros((400, 256, 256), bool)
    masks[:, 9:12, 9:12] = True
    np.savez_compressed("m.npz", x=masks)
    assert masks.size > 500 * Path("m.npz").stat().st_size
    np.testing.assert_array_equal(seeds_from("m.npz", max_seeds=3).compact[:, 0], 255 * masks[:3])
