"""Write a small corpus and pack of today's format to tests/formats. Old ones are never remade."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import fuzzcore
from fuzzcore.corpus import portable
from fuzzcore.corpus.schema import FORMAT

FOLDER = Path(__file__).resolve().parent.parent / "tests" / "formats"
_SIDE, _HIDDEN, _CLASSES = 6, 12, 3


def write_model(path: Path, rng: np.random.Generator) -> None:
    sizes = {"first": (_SIDE**2, _HIDDEN), "second": (_HIDDEN, _CLASSES)}
    drawn = {name: rng.normal(size=size).astype(np.float32) for name, size in sizes.items()}
    graph = helper.make_graph(
        [
            helper.make_node("Flatten", ["x"], ["flat"]),
            helper.make_node("MatMul", ["flat", "first"], ["sums"]),
            helper.make_node("Relu", ["sums"], ["hidden"]),
            helper.make_node("MatMul", ["hidden", "second"], ["y"]),
        ],
        "sample",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", 1, _SIDE, _SIDE])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", _CLASSES])],
        [numpy_helper.from_array(value - value.mean(0), name) for name, value in drawn.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def main() -> None:
    if (sample := FOLDER / str(FORMAT)).exists():
        sys.exit(f"{sample} exists. Once released, it must stay as it is.")
    sample.mkdir(parents=True)
    rng = np.random.default_rng(0)
    write_model(sample / "model.onnx", rng)
    seeds = rng.integers(0, 256, (12, _SIDE, _SIDE), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"], corpus = folder, Path(folder, "corpus")
        settings = {"mutator": ["gradient", "sphere", "chain"], "radius": 0.6, "rng": 1}
        fuzzcore.run(sample / "model.onnx", seeds, corpus=corpus, samples=2000, **settings)
        fuzzcore.resume(corpus, samples=1000, workers=2)  # more origins, and a queue in parts
        fuzzcore.pack(corpus, sample / "campaign.pack")
        portable.unpack(sample / "campaign.pack", Path(folder, "compact"))
        (sample / "corpus").mkdir()
        (sample / "corpus/data.mdb").write_bytes(Path(folder, "compact/data.mdb").read_bytes())
        found = list(fuzzcore.open(corpus).findings())
    (sample / "findings.txt").write_text(
        "".join(f"{f.seed_index} {f.region} {f.predicted} {f.distance}\n" for f in found)
    )


if __name__ == "__main__":
    main()
