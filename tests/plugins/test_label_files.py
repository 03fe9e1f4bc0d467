"""Boxes and masks as people save them: COCO, YOLO, Pascal VOC, mask images and Python objects."""

import codecs
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import fuzzcore
from fuzzcore.inputs.arrays import seeds_from_python
from fuzzcore.settings.parsing import resolve_paths
from fuzzcore.util.result import no_progress
from fuzzcore_plugins import fuzzcore_readers

HEIGHT, WIDTH = 20, 40
MASK = np.arange(HEIGHT * WIDTH, dtype=np.uint8).reshape(HEIGHT, WIDTH) % 3
BOX = "1 0.5 0.5 0.25 0.5\n"


def save(name, content=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    elif isinstance(content, dict | list):
        Path(name).write_text(json.dumps(content))
    else:
        content = np.zeros((HEIGHT, WIDTH, 3), np.uint8) if content is None else content
        image = content if isinstance(content, Image.Image) else Image.fromarray(content)
        image.save(name, **options)


def photos(*names):
    for name in names:
        save(f"images/{name}")


def read(label, seeds="images"):
    reader = fuzzcore_readers()["csv" if str(seeds).endswith(".csv") else "folder"]
    return reader.read(str(seeds), fuzzcore.SeedOptions(label=str(label)))


def classes_of(data):
    return {name: each["labels"].tolist() for name, each in zip(data.names, data.y, strict=True)}


def coco(names=("a.jpg",), **changes):
    box = {"image_id": 0, "category_id": 7, "bbox": [2, 4, 10, 6]} | changes
    return {
        "images": [
            {"id": number, "file_name": name, "width": WIDTH, "height": HEIGHT}
            for number, name in enumerate(names)
        ],
        "annotations": [box],
        "categories": [{"id": 7, "name": "cat"}, {"id": 3, "name": "dog"}],
    }


def voc(name="cat", difficult=0, xmax=12):
    box = f"<bndbox><xmin>2</xmin><ymin>4</ymin><xmax>{xmax}</xmax><ymax>10</ymax></bndbox>"
    return (
        f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size><object>"
        f"<part><name>head</name>{box}</part><name>{name}</name>"
        f"<difficult>{difficult}</difficult>{box}</object></annotation>"
    )


def test_coco_and_yolo_files_give_the_boxes_that_pycocotools_reads(data):
    reference = pytest.importorskip("pycocotools.coco").COCO(data / "coco/instances.json")
    ids = {image["file_name"]: id for id, image in reference.imgs.items()}
    ours, yolo = (
        read(data / "coco" / n, data / "coco/images") for n in ("instances.json", "labels")
    )
    names = dict(yolo.label_form["categories"])
    assert len(ours.y) == len(yolo.y) == len(ids)
    for name, own, shares in zip(ours.names, ours.y, yolo.y, strict=True):
        objects = reference.imgToAnns[ids[name]]
        boxes = np.array([each["bbox"] for each in objects]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        assert np.allclose(own["boxes"], boxes)
        assert own["labels"].tolist() == [each["category_id"] for each in objects]
        assert own["iscrowd"].tolist() == [each["iscrowd"] for each in objects]
        kept = ~own["iscrowd"]
        assert np.allclose(shares["boxes"] * (2 * own["size"][::-1]), boxes[kept], atol=0.01)
        theirs = [reference.cats[id]["name"] for id in own["labels"][kept]]
        assert [names[id] for id in shares["labels"]] == theirs


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_coco_file_keeps_its_ids_and_flags_however_it_was_saved(encoding, caplog):
    photos("x/a.jpg", "y/b.jpg", "y/unlisted.jpg")
    content = coco(["C:\\set\\A.JPG", "b.jpg"], image_id="0", category_id="7", ignore=1)
    save("labels.json", json.dumps(content, indent=1).replace("\n", "\r\n").encode(encoding))
    seeds = read("labels.json")
    assert classes_of(seeds) == {"x/a.jpg": [7], "y/b.jpg": []}
    assert seeds.y[0]["boxes"].tolist() == [[2, 4, 12, 10]]
    assert (seeds.y[0]["iscrowd"].tolist(), seeds.y[0]["size"]) == ([True], (HEIGHT, WIDTH))
    assert seeds.label_form == {"format": "coco", "categories": [[3, "dog"], [7, "cat"]]}
    assert "1 of the 3 images are left out" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([{"image_id": 0, "score": 0.5}], "a model's results"),
        (coco(score=0.7), "the score 0.7"),
        (coco(bbox=[0.1, 0.1, 0.5, 0.5]), "shares of their images"),
        (coco(bbox=[5, 5, -1, 2]), "the bbox"),
        (coco(bbox=[]), "bbox"),
        (coco(category_id=8), "not among its categories"),
        (coco(image_id=9), "no image with that id"),
        (coco(["b.jpg"]), "no labels for 1 of the 1 images"),
        (coco(["x/a.jpg", "y/a.jpg"]), "more than once"),
        (coco() | {"annotations": 3 * coco(bbox=[25, 10, 35, 18])["annotations"]}, "another form"),
        ({"images": coco()["images"]}, "annotations"),
        ("{", "not valid JSON"),
    ],
)
def test_what_is_no_coco_file_of_true_boxes_is_refused(content, cause):
    photos("a.jpg")
    save("labels.json", content)
    with pytest.raises(fuzzcore.InputError, match=cause):
        read("labels.json")


def test_a_table_lists_the_images_and_each_must_have_labels():
    photos("a.jpg", "b.jpg")
    save("labels.json", coco())
    save("one.csv", "file,label\nimages/a.jpg,indoor\n")
    save("both.csv", "file,label\nimages/a.jpg,indoor\nimages/b.jpg,outdoor\n")
    assert classes_of(read("labels.json", "one.csv")) == {"images/a.jpg": [7]}
    with pytest.raises(fuzzcore.InputError, match=r"such as images/b\.jpg"):
        read("labels.json", "both.csv")
    Path("label").mkdir()  # The table's column wins over a folder of that name.
    assert read("label", "both.csv").y.tolist() == ["indoor", "outdoor"]


@pytest.mark.parametrize(
    "row",
    [
        BOX,
        codecs.BOM_UTF8 + b"1.0\t0.5 0.5  0.25 0.5 \r\n\r\n",
        BOX.encode("utf-16"),
        "1 0.375 0.25 0.625 0.3 0.5 0.75",  # A polygon.
        "1 0.5 0.5 0.25 0.5 0.4 0.3 2 0 0 0",  # Keypoints with flags.
        "1 0.5 0.5 0.25 0.5 0.38 0.3 0.6 0.7",  # Keypoints without them.
    ],
)
def test_yolo_rows_give_their_boxes_and_an_image_without_one_is_empty(row):
    photos("a.jpg", "b.png", "c.jpg")
    save("images/a.txt", row)
    save("images/b.txt", "")
    seeds = read("images")
    assert classes_of(seeds) == {"a.jpg": [1], "b.png": [], "c.jpg": []}
    assert seeds.y[0]["boxes"].tolist() == [[0.375, 0.25, 0.625, 0.75]]
    assert seeds.y[0]["is_relative"]
    assert seeds.label_form == {"format": "yolo"}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1 0.5 0.5 0.2 0.2 0.93", "with their scores"),
        ("1 20 10 8 6", "in pixels"),
        ("cat 0.5 0.5 0.2 0.2", "line 1 .* no YOLO box"),
        ("1 0,5 0,5 0,2 0,2", "no YOLO box"),
        ("-1 0.5 0.5 0.2 0.2", "no YOLO box"),
        ("2 0.5 0.5 0.2 0.2", "does not name"),
        ("1 0.1 0.1 0.9 0.9\n" * 3, "another form"),
    ],
)
def test_other_text_is_not_taken_for_yolo_rows(row, cause):
    photos("a.jpg")
    save("labels/a.txt", row)
    save("classes.txt", "cat\ndog\n")
    with pytest.raises(fuzzcore.InputError, match=cause):
        read("labels")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels/val/classes.txt", "\ufeffyes \r\nno\r\n\r\n"),
        ("labels/obj.names", "0 yes\n1 no\n"),
        ("data.yaml", "nc: 2\nnames: [yes, no]\n"),
        ("pets.yml", "names:\n  1: no\n  0: yes\n"),
    ],
)
def test_yolo_names_are_found_in_or_beside_the_folder(name, text):
    photos("a.jpg")
    save("labels/val/a.txt", BOX)
    save(name, text)
    assert read("labels/val").label_form["categories"] == [[0, "yes"], [1, "no"]]


def test_an_image_never_gets_the_labels_of_its_namesake():
    photos("train/1.jpg", "train/2.jpg", "val/1.jpg", "val/2.jpg")
    for name, number in (("train/1", 0), ("train/2", 1), ("val/1", 2)):
        save(f"labels/{name}.txt", f"{number}{BOX[1:]}")
    expected = {"train/1.jpg": [0], "train/2.jpg": [1], "val/1.jpg": [2], "val/2.jpg": []}
    assert classes_of(read("labels")) == expected
    assert classes_of(read("labels", "images/train")) == {"1.jpg": [0], "2.jpg": [1]}
    for label, seeds in (("labels", "images/val"), ("labels/train", "images")):
        with pytest.raises(fuzzcore.InputError, match="not plain whether"):
            read(label, seeds)


def test_yolo_labels_for_nearly_no_image_are_refused():
    photos(*(f"{number}.png" for number in range(11)))
    save("labels/0.txt", BOX)
    with pytest.raises(fuzzcore.InputError, match="no file for 10 of the 11"):
        read("labels")
    save("labels/1.txt", BOX)
    assert len(read("labels").y) == 11
    photos("val/a.png")  # No image of this folder has labels, so they may be elsewhere.
    with pytest.raises(fuzzcore.InputError, match=r"such as val/a\.png"):
        read("labels")


def test_voc_files_keep_difficult_and_say_whether_their_ids_mean_anything():
    photos("a.jpg", "b.jpg", "c.jpg")
    save("voc/a.xml", voc("\n  r&amp;d\n", difficult=1).encode("utf-16"))
    save("voc/b.XML", voc())
    seeds = read("voc")
    assert classes_of(seeds) == {"a.jpg": [1], "b.jpg": [0]}
    assert [each["difficult"].tolist() for each in seeds.y] == [[True], [False]]
    assert seeds.y[0]["boxes"].tolist() == [[2, 4, 12, 10]]
    assert seeds.label_form["categories"] == [[0, "cat"], [1, "r&d"]]
    assert not seeds.label_form["has_ids"]
    save("classes.txt", "r&d\ndog\ncat\n")
    assert classes_of(read("voc")) == {"a.jpg": [0], "b.jpg": [2]}
    for text, cause in ((voc(xmax=1), "object 1"), ("<annotations/>", "no Pascal"), ("<a", "XML")):
        save("voc/c.xml", text)
        with pytest.raises(fuzzcore.InputError, match=cause):
            read("voc")


def with_palette(values, colours=(0, 0, 0, 128, 0, 0, 0, 128, 0)):
    image = Image.fromarray(values)
    image.putpalette(colours)
    return image


@pytest.mark.parametrize(
    ("saved", "values"),
    [
        (with_palette(MASK), MASK),
        (MASK.astype(np.uint16) * 300, MASK.astype(int) * 300),
        (MASK > 0, (MASK > 0).astype(int)),
        (np.dstack(3 * [MASK]), MASK),
        (np.dstack([MASK, MASK, MASK, np.full_like(MASK, 255)]), MASK),
    ],
)
def test_masks_keep_their_values(saved, values):
    photos("a.jpg")
    save("masks/a.png", saved)
    mask = np.asarray(read("masks").y[0])
    assert mask.dtype.kind in "ui"
    assert np.array_equal(mask, values)


@pytest.mark.parametrize(
    ("name", "saved", "cause"),
    [
        ("b.jpg", MASK, "JPEG"),
        ("b.png", np.dstack([MASK, MASK, 0 * MASK]), "colours"),
        ("b.png", np.dstack([0 * MASK, MASK]), "alpha"),
        ("b.tif", MASK / np.float32(2), "whole numbers"),
        ("b.png", with_palette(MASK, (0, 0, 0, 0, 128, 0, 128, 0, 0)), "same palette|one colour"),
        ("b.png", b"\x89PNG", "cannot be decoded"),
    ],
)
def test_masks_that_do_not_hold_classes_are_refused(name, saved, cause):
    photos("a.jpg", "b.jpg")
    save("masks/a.png", with_palette(MASK))
    save(f"masks/{name}", saved)
    with pytest.raises(fuzzcore.InputError, match=cause):
        np.asarray(read("masks").y[1])


@pytest.mark.parametrize("is_upright", [False, True])
def test_a_mask_is_turned_with_its_photo(is_upright):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save("images/a.jpg", exif=exif)
    upright = np.rot90(MASK, -1)
    save("masks/a.png", upright if is_upright else MASK)
    assert np.array_equal(read("masks").y[0], upright)


@pytest.mark.parametrize(
    ("photo", "mask", "folder"),
    [
        ("a.jpg", "a.png", "images"),
        ("a.png", "a_mask.png", "images"),
        ("a.png", "masks/a.png", "images/masks"),
    ],
)
def test_masks_among_the_images_are_no_seeds(photo, mask, folder):
    photos(photo)
    save(f"images/{mask}", MASK)
    seeds = read(folder)
    assert seeds.names == [photo]
    assert np.array_equal(seeds.y[0], MASK)


def test_a_folder_of_labels_in_a_settings_file_is_found_from_there():
    save("project/labels/a.txt", BOX)
    found = resolve_paths({"seeds": "images", "label": "labels"}, Path("project"))
    assert Path(found["label"]) == Path("project/labels")
    assert (
        resolve_paths({"seeds": "a.csv", "label": "labels"}, Path("project"))["label"] == "labels"
    )


@pytest.mark.parametrize("as_pairs", [False, True])
def test_python_gives_dicts_of_tensors_or_masks_of_several_sizes(as_pairs):
    def labels_of(labels):
        images = (torch.rand(3, 8, 6), torch.rand(3, 5, 9))
        source = list(zip(images, labels, strict=True)) if as_pairs else (images, labels)
        seeds = seeds_from_python(source, no_progress)
        assert (len(seeds.x), seeds.y.shape) == (2, (2,))
        return seeds.y

    target = {"boxes": torch.ones(1, 4, requires_grad=True), "labels": torch.tensor([3])}
    assert labels_of([target, target])[1]["boxes"].tolist() == [[1, 1, 1, 1]]
    masks = labels_of([torch.ones(1, 8, 6).long(), Image.new("P", (9, 5), 2)])
    assert [(each.shape, each.max()) for each in masks] == [((8, 6), 1), ((5, 9), 2)]
    other = {"boxes": SimpleNamespace(format=SimpleNamespace(name="XYWH"))}
    with pytest.raises(fuzzcore.InputError, match="XYWH"):
        labels_of([other, other])
