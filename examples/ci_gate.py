"""Turn findings into a regression test: minimise them, export them, and replay them on a new model.

The script is a gate for CI: it exits with 1 if any finding still fails on the new model.
The new model is the ONNX file that you name as its argument, or else a bundled one.
"""

import sys
import tempfile
from pathlib import Path

import fuzzcore
from fuzzcore_corpora import DIGITS

released = DIGITS / "strided.onnx"
candidate = Path(sys.argv[1]) if len(sys.argv) > 1 else DIGITS / "lenet.onnx"

with tempfile.TemporaryDirectory() as folder:
    corpus, pack = Path(folder, "corpus"), Path(folder, "findings.pack")

    # Once: fuzz the released model, and move each finding as close to its seed as it will go.
    seeds = DIGITS / "seeds.npz"
    fuzzcore.run(released, seeds, corpus=corpus, max_seeds=100, radius=1, samples=1500, rng=1)
    minimized = fuzzcore.minimize(corpus)
    print(f"The median distance went from {minimized.before:.2f} to {minimized.after:.2f}.")

    # The pictures are for people to look at. The pack is one file, to keep beside your tests.
    exported = fuzzcore.export(corpus, Path(folder, "pictures"))
    print(f"Exported {exported} findings as PNG files, with an index.csv.")
    fuzzcore.pack(corpus, pack)

    # In CI: run every finding on the new model. Most CI systems can show the JUnit file.
    # In a pytest test, `fuzzcore.testing.assert_fixed(pack, candidate)` is the same gate.
    replay = fuzzcore.replay(pack, model=candidate, junit=Path(folder, "junit.xml"))

print(f"{replay.still_failing} of {replay.findings} findings still fail on {candidate.name}.")
sys.exit(1 if replay.still_failing else 0)
