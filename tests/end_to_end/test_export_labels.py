"""Exports with boxes, which other programs can read and which serve as seeds again."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import globox
import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import fuzzcore
from support import offering, seeds_from

NAMES = ["=red <&>", "grün"]
IDS = [4, 9]
SIZE = 32
#: Each image's objects: the class, the corners, and whether it is a crowd or difficult.
SCENES = [
    [(0, (8, 8, 16, 18), False), (1, (18, 18, 26, 24), True)],
    [(1, (10, 12, 22, 20), False)],
    [(0, (12, 8, 20, 24), False)],
]
SEARCH = {"mutator": "brightness", "samples": 100, "rng": 1, "threads": 1, "coverage": "none"}


class Detector(torch.nn.Module):
    """Finds a red and a green rectangle, but only while they are bright."""

    def forward(self, images):
        planes = images[:, :2] - images[:, 2:]
        is_on, places = planes > 0.2, torch.arange(images.shape[-1]).float()
        spans = [is_on.any(axis) for axis in (2, 3)]
        lows = [places.where(span, len(places) - 1).amin(-1) for span in spans]
        highs = [(places + 1).where(span, 0).amax(-1) for span in spans]
        boxes = torch.stack([*lows, *map(torch.maximum, highs, lows)], -1)
        peaks = images[:, :2].amax((2, 3)) * is_on.any(3).any(2)
        return {"boxes": boxes, "scores": torch.diag_embed((60 * (peaks - 0.75)).sigmoid())}


def save_scenes(folder, form, scenes=SCENES):
    """Save images with their labels in one format, and return the value for --label."""
    for name in ("images", "labels"):
        Path(folder, name).mkdir(parents=True)
    content = {"images": [], "annotations": []}
    content["categories"] = [{"id": i, "name": n} for i, n in zip(IDS, NAMES, strict=True)]
    for number, objects in enumerate(scenes):
        image, name = np.zeros((SIZE, SIZE, 3), np.uint8), f"{number}.png"
        annotation = globox.Annotation(name, (SIZE, SIZE))
        content["images"].append({"id": number, "file_name": name})
        for label, (x1, y1, x2, y2), flag in objects:
            image[y1:y2, x1:x2, label] = 204
            annotation.add(globox.BoundingBox.create(label=NAMES[label], coords=(x1, y1, x2, y2)))
            own = {"category_id": IDS[label], "bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": flag}
            content["annotations"].append({"image_id": number} | own)
        Image.fromarray(image).save(Path(folder, "images", name))
        if form == "yolo":  # The file's order of the classes is not the model's.
            ids = {NAMES[0]: 1, NAMES[1]: 0}
            annotation.save_yolo_v5(Path(folder, f"labels/{number}.txt"), label_to_id=ids)
            Path(folder, "classes.txt").write_text("\n".join(NAMES[::-1]), "utf-8")
        elif form == "voc":
            root = annotation.to_xml()
            for node, (*_, flag) in zip(root.iter("object"), objects, strict=True):
                ElementTree.SubElement(node, "difficult").text = str(int(flag))
            Path(folder, f"labels/{number}.xml").write_bytes(ElementTree.tostring(root))
    Path(folder, "labels.json").write_text(json.dumps(content))
    return Path(folder, "labels.json" if form == "coco" else "labels")


def exported(form, **settings):
    label = save_scenes("set", form) if form else save_scenes("set", "coco") and "none"
    settings = {"classes": NAMES, "task": "detection"} | SEARCH | settings
    fuzzcore.run(Detector(), "set/images", corpus="corpus", label=label, **settings)
    assert fuzzcore.export("corpus", "out") >= len(SCENES) - 1
    with Path("out/index.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def loaded(form):
    """Return the export's labels as globox reads them, with the classes' names."""
    if form == "voc":
        return globox.AnnotationSet.from_pascal_voc("out/annotations")
    if form != "yolo":
        return globox.AnnotationSet.from_coco("out/annotations.json")
    names = yaml.safe_load(Path("out/data.yaml").read_text())["names"]
    assert names == Path("out/classes.txt").read_text("utf-8").splitlines() == NAMES[::-1]
    labels = globox.AnnotationSet.from_yolo_v5(
        "out/labels", image_folder="out/images", image_extension=".png"
    )
    return labels.map_labels({str(number): name for number, name in enumerate(names)})


@pytest.mark.parametrize("form", ["coco", "yolo", "voc", None])
def test_an_export_has_the_labels_in_their_own_form_and_serves_as_seeds(form):
    # A crop moves every box in the model's input, and the files must move it back.
    index = exported(form, resize=SIZE, crop=SIZE - 8)
    labels = loaded(form)
    assert len(labels) == len(index)
    for row in index:
        scene = SCENES[int(row["seed_index"])]
        boxes = sorted(labels[Path(row["file"]).name].boxes, key=lambda box: box.xmin)
        assert Image.open(Path("out", row["file"])).size == (SIZE, SIZE)
        assert [box.label for box in boxes] == [NAMES[label] for label, *_ in scene]
        assert np.allclose([box.ltrb for box in boxes], [each[1] for each in scene], atol=1e-3)
        assert row["kind"] == "vanished"
        subject = row["subject"].removeprefix("'")
        assert (subject, tuple(json.loads(row["box"]))) in [(NAMES[n], box) for n, box, _ in scene]
    own = {"yolo": "out/labels", "voc": "out/annotations"}.get(form, "out/annotations.json")
    ways = [("out", None), ("out", own), ("out/images", own), ("out/index.csv", None)]
    seeds = [seeds_from(source, label=label, classes=NAMES) for source, label in ways]
    assert {(each.task, len(each.labels)) for each in seeds} == {("detection", len(index))}
    assert fuzzcore.export("corpus", "out") == len(index)
    edited = Path(own) if form in ("coco", None) else next(Path(own).iterdir())
    edited.write_text("mine")
    with pytest.raises(fuzzcore.InputError, match="edited"):
        fuzzcore.export("corpus", "out")


def test_a_coco_export_keeps_ids_and_crowds_and_scores_perfectly_in_pycocotools():
    coco, evaluation = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    exported("coco", classes=None)
    truth = coco.COCO("out/annotations.json")
    assert {id: each["name"] for id, each in truth.cats.items()} == dict(
        zip(IDS, NAMES, strict=True)
    )
    flags = {(each["category_id"], each["iscrowd"]) for each in truth.anns.values()}
    assert flags == {(4, 0), (9, 0), (9, 1)}
    answers = [each | {"score": 1} for each in truth.anns.values() if not each["iscrowd"]]
    scoring = evaluation.COCOeval(truth, truth.loadRes(answers), "bbox")
    for step in (scoring.evaluate, scoring.accumulate, scoring.summarize):
        step()
    assert scoring.stats[0] == pytest.approx(1)


def test_new_seeds_bring_their_own_folder_of_labels_and_findings_are_filtered_by_class():
    exported("voc")
    assert any("<difficult>1" in file.read_text() for file in Path("out/annotations").iterdir())
    label = save_scenes("more", "yolo", [[(1, (4, 4, 12, 12), False)]])
    with pytest.raises(fuzzcore.InputError, match="have no labels"):
        fuzzcore.add("corpus", "more/images", model=Detector())
    fuzzcore.add("corpus", "more/images", model=Detector(), label=label)
    fuzzcore.resume("corpus", model=Detector(), samples=100, threads=1)
    green = fuzzcore.findings("corpus", label="GRÜN")
    assert {(each["seed_index"], each["kind"]) for each in green} == {
        (n, "vanished") for n in (1, 3)
    }
    assert fuzzcore.export("corpus", "green.npz", label=1) == len(green)
    arrays = np.load("green.npz")
    assert arrays["box"].tolist() == [each["box"] for each in green]
    assert set(arrays["kind"]) == {"vanished"}
    with pytest.raises(fuzzcore.InputError, match="not one class"):
        fuzzcore.findings("corpus", predicted=1)


class Masks(fuzzcore.Task):
    """A task of a plugin, which fails every dark image and keeps the masks' own values."""

    def __init__(self, options, *, ignore: int = -1):
        super().__init__(options)
        self._ignore = ignore

    def place_labels(self, labels, placements):
        masks = [np.asarray(mask, int) for mask in labels]
        values = sorted(set(np.unique(masks).tolist()) - {self._ignore})
        self.options.label_form.update(values=values, ignore=max(self._ignore, 0) or None)
        classes = [np.where(m == self._ignore, -1, np.searchsorted(values, m)) for m in masks]
        return np.stack([place.mask(m, -1) for m, place in zip(classes, placements, strict=True)])

    def predict(self, decoded):
        return decoded.scores

    def judge(self, trial):
        return fuzzcore.Verdict(trial.predicted.amax(1) < 0.7)

    def describe(self, outcome):
        return "is dark"

    def explain(self, outcome, seed_label, label, predicted):
        return fuzzcore.Explanation("dark", expected=fuzzcore.Overlay.of_mask(label.numpy()))


@pytest.mark.parametrize(
    ("values", "ignore", "gap", "palette"),
    [
        ((0, 2, 200), 200, 200, 201 * [7, 8, 9]),
        ((0, 255), -1, 0, None),
        ((1, 900), -1, 255, None),
    ],
)
def test_masks_are_exported_with_their_own_values(values, ignore, gap, palette):
    save_scenes("set", "coco", SCENES[:1])
    mask = np.resize(np.array(values, np.uint8 if max(values) < 256 else np.uint16), (SIZE, SIZE))
    saved = Image.fromarray(mask)
    if palette:
        saved.putpalette(palette)
    saved.save("set/labels/0.png")
    settings = {"task": f"masks:ignore={ignore}", "resize": SIZE, "crop": SIZE - 8} | SEARCH
    settings["plugin"] = [offering(tasks={"masks": Masks})]
    model = torch.nn.Sequential(torch.nn.AdaptiveMaxPool2d(1), torch.nn.Flatten())
    fuzzcore.run(model, "set/images", label="set/labels", corpus="corpus", **settings)
    assert fuzzcore.export("corpus", "out") == 1
    (file,) = Path("out/masks").iterdir()
    with Image.open(file) as written:
        assert np.array_equal(written, np.pad(mask[4:-4, 4:-4], 4, constant_values=gap))
        assert not palette or written.getpalette()[: len(palette)] == palette
    fuzzcore.run(model, "out", corpus="again", force=True, **settings | {"std": 0.1})
    assert fuzzcore.open("again").summary().seeds == 1


def test_voc_names_in_sorted_order_must_suit_each_class_of_a_model_without_names():
    label = save_scenes("set", "voc", [SCENES[2], SCENES[2], SCENES[1]])

    def model(images):  # Its green class is the third, and the labels lack the second.
        answer = Detector()(torch.as_tensor(images))
        return answer | {"scores": answer["scores"][..., [0, 1, 1]] * torch.tensor([1, 0, 1])}

    with pytest.raises(fuzzcore.InputError, match="numbered its classes in another way"):
        fuzzcore.run(model, "set/images", label=label, corpus="corpus", **SEARCH)
