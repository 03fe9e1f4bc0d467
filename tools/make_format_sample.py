"""Write small corpora and packs in the current format to tests/formats.

A sample that exists is left alone: once its format is released, it must stay as it is.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

import fuzzcore
from fuzzcore.corpus import packing
from fuzzcore.corpus.schema.header import FORMAT

FOLDER = Path(__file__).resolve().parent.parent / "tests" / "formats" / str(FORMAT)
_IMAGE, _HIDDEN = (1, 6, 6), 12
_FINDING = ("id", "seed_index", "oracle", "region", "predicted", "distance", "steps", "dismissed")
_TOTALS = (
    *("seeds", "samples", "queries", "failures", "findings", "seeds_broken"),
    *("dismissed", "seeds_dismissed", "radius", "norm"),
)


def write_model(path: Path, shape: tuple[int, ...], outputs: int, rng: np.random.Generator) -> None:
    """Write a random ReLU network with one hidden layer as an ONNX file."""
    sizes = {"first": (int(np.prod(shape)), _HIDDEN), "second": (_HIDDEN, outputs)}
    drawn = {name: rng.normal(size=size).astype(np.float32) for name, size in sizes.items()}
    graph = helper.make_graph(
        [
            helper.make_node("Flatten", ["x"], ["flat"]),
            helper.make_node("MatMul", ["flat", "first"], ["sums"]),
            helper.make_node("Relu", ["sums"], ["hidden"]),
            helper.make_node("MatMul", ["hidden", "second"], ["y"]),
        ],
        "sample",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", *shape])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", outputs])],
        [numpy_helper.from_array(value - value.mean(0), name) for name, value in drawn.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def images(rng: np.random.Generator) -> Any:
    return rng.integers(0, 256, (12, *_IMAGE[1:]), dtype=np.uint8)


def classifier(model: Path, corpus: Path, rng: np.random.Generator) -> None:
    write_model(model, _IMAGE, 3, rng)
    mutators = ["gradient", "sphere", "chain"]
    fuzzcore.run(
        model, images(rng), corpus=corpus, samples=2000, mutator=mutators, radius=0.6, rng=1
    )
    # Workers add more origins, and leave the queue in parts.
    fuzzcore.resume(corpus, samples=1000, workers=2)


def regression(model: Path, corpus: Path, rng: np.random.Generator) -> None:
    write_model(model, _IMAGE, 2, rng)
    settings = {"task": "regression", "oracle": "metamorphic:tolerance=3", "radius": 0.3}
    fuzzcore.run(model, images(rng), corpus=corpus, samples=1000, rng=1, **settings)


def table(model: Path, corpus: Path, rng: np.random.Generator) -> None:
    write_model(model, (4,), 2, rng)
    features = {
        "load": {"type": "real"},
        "count": {"type": "integer", "min": 0, "max": 5},
        "colour": {"type": "categorical", "values": ["red", "green", "blue"]},
        "site": {"type": "integer", "frozen": True},
    }
    rows = np.c_[rng.normal(size=20), rng.integers(0, [6, 3, 2], (20, 3))].astype(np.float32)
    fuzzcore.run(model, rows, corpus=corpus, samples=1000, features=features, radius=0.4, rng=1)


def proof(model: Path, corpus: Path, rng: np.random.Generator) -> None:
    write_model(model, _IMAGE, 3, rng)
    seeds = images(rng)
    fuzzcore.verify(model, seeds, corpus=corpus, radius="10/255", time=5)
    fuzzcore.sweep(model, seeds, corpus=corpus, mutator="brightness")


def conditions(model: Path, corpus: Path, rng: np.random.Generator) -> None:
    write_model(model, _IMAGE, 3, rng)
    sites = {"site": ["north", "south"] * 6}
    fuzzcore.conditions(model, images(rng), corpus=corpus, mutator=["fog", "rotate"], by=sites)


def detector(model: Path, corpus: Path, rng: np.random.Generator) -> None:
    """Give each of two outputs a fixed box. Half of the images are lower, and get padding."""
    write_model(model, _IMAGE, 2, rng)
    file = onnx.load(model)
    constants = {"axis": np.array([2]), "zero": np.zeros(1, np.float32)}
    constants["corners"] = np.array([[0, 1, 3, 5], [3, 1, 6, 5]], np.float32)
    file.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    file.graph.node.extend(
        [
            helper.make_node("Unsqueeze", ["y", "axis"], ["logits"]),
            helper.make_node("Sigmoid", ["logits"], ["scores"]),
            helper.make_node("Mul", ["scores", "zero"], ["zeros"]),
            helper.make_node("Add", ["zeros", "corners"], ["boxes"]),
        ]
    )
    del file.graph.output[:]
    for name, width in (("boxes", 4), ("scores", 1)):
        shape: list[Any] = ["rows", 2, width]
        file.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    onnx.save(file, model)
    seeds = [Image.fromarray(image[: 6 - 2 * (n % 2)]) for n, image in enumerate(images(rng))]
    settings = {"task": "detection:objects=4", "mutator": ["sphere", "reflect"], "radius": 1}
    fuzzcore.run(model, seeds, corpus=corpus, samples=500, rng=1, **settings)


def write_sample(sample: Path, campaign: Callable[[Path, Path, np.random.Generator], None]) -> None:
    """Run a campaign, and save its model, corpus, pack and expected contents in `sample`."""
    sample.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"], corpus = folder, Path(folder, "corpus")
        campaign(sample / "model.onnx", corpus, np.random.default_rng(0))
        ids = [finding.id for finding in fuzzcore.open(corpus).findings()]
        fuzzcore.dismiss(corpus, ids[:4])
        fuzzcore.dismiss(corpus, ids[3], undo=True)
        fuzzcore.pack(corpus, sample / "campaign.pack")
        packing.unpack(sample / "campaign.pack", Path(folder, "compact"))
        (sample / "corpus").mkdir()
        shutil.copyfile(Path(folder, "compact/data.mdb"), sample / "corpus/data.mdb")
        opened = fuzzcore.open(corpus)
        expected = {
            "totals": {key: getattr(opened.summary(), key) for key in _TOTALS},
            "proofs": {claim["mutator"]: claim["seeds"] for claim in opened.claims()},
            "findings": [[getattr(f, key) for key in _FINDING] for f in opened.findings()],
        }
        if scores := opened.conditions():
            levels = scores.conditions.items()
            expected["scores"] = {name: [each["score"] for each in own] for name, own in levels}
    (sample / "expected.json").write_text(json.dumps(expected) + "\n")


def main() -> None:
    for campaign in (classifier, regression, table, proof, conditions, detector):
        if not (sample := FOLDER / campaign.__name__).exists():
            write_sample(sample, campaign)


if __name__ == "__main__":
    main()
