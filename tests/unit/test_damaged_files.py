"""Each parser either reads a damaged file or refuses it, and never crashes."""

import gzip
import io
import json
import random
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fuzzcore
from fuzzcore.inputs.class_lists import read_classes
from fuzzcore.inputs.features import read_features
from fuzzcore.settings.parsing import parse_for_run
from fuzzcore_plugins.loaders.nnet import NNetFile
from support import seeds_from

PIECES = [
    b",",
    b";",
    b"\n",
    b'"',
    b"\t",
    b" ",
    b".",
    b"-",
    b"9" * 30,
    b"e999",
    b"nan",
    b"{}",
    b"[]",
    b"\xff",
    b"\0",
]
X = np.arange(48, dtype=np.uint8).reshape(3, 4, 4)
FEATURES = {
    "a": {"type": "integer", "min": 0, "max": 9},
    "b": {"values": ["x", "y"], "frozen": True},
}


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def damaged(data, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        end = rng.choice([start, start + 1, start + rng.randint(1, 9), len(data)])
        data = data[:start] + rng.choice([b"", rng.randbytes(1), rng.choice(PIECES)]) + data[end:]
    return data


IDX = struct.pack(">HBB3I", 0, 8, 3, *X.shape) + X.tobytes()
FILES = {
    "t.csv": (b"title\n\na,b,label\n1,2.5,0\n3,4,1\n5,6,cat\n", seeds_from),
    "e.csv": (b"a;b;label;target\n1;2,5;0;1\n1.000;4;1;0\n", seeds_from),
    "f.csv": (b"b,a,y\nx,1,0\ny,2,1\n", lambda name: seeds_from(name, features=FEATURES)),
    "l.csv": (b"file,label,target\na.png,1,0\na,0,1\n", seeds_from),
    "w.csv": ((b"200," * 100 + b"1\n") * 2, seeds_from),
    "a.idx": (IDX, lambda name: seeds_from(name, label="none")),
    "a.idx.gz": (gzip.compress(IDX, mtime=0), lambda name: seeds_from(name, label="none")),
    "a.npy": (saved(lambda file: np.save(file, X)), seeds_from),
    "a.npz": (saved(lambda file: np.savez(file, x=X, y=[0, 1, 2])), seeds_from),
    "f.json": (json.dumps(FEATURES).encode(), read_features),
    "c.json": (b'{"0": ["n1", "cat"], "1": "dog"}', read_classes),
    "m.nnet": (
        b"2,2,1,2,\n2,2,1,\n0,\n0,0,\n1,1,\n0,0,0,\n1,1,1,\n1,2,\n3,4,\n0,\n0,\n1,1,\n0,\n",
        NNetFile().load,
    ),
    "c.toml": (
        b'model = "m"\nsize = "4x4"\nrate = "9/s"\nmean = [1, 2]\nagainst = ["a,size=3"]\n',
        lambda name: parse_for_run({"model": name}),
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_read_or_refused_without_a_crash(name):
    (data, read), rng = FILES[name], random.Random(name)
    Image.new("L", (4, 4)).save("a.png")
    outcomes = set()
    for attempt in range(250):
        Path(name).write_bytes(damaged(data, rng) if attempt else data.replace(b"cat\n", b"1\n"))
        outcome = "refused"
        try:
            read(name)
            outcome = "read"
        except fuzzcore.InputError as error:
            # The registry turns a plugin's crash into this error, and names the plugin.
            assert "It was given to the" not in error.hint, Path(name).read_bytes()  # noqa: PT017
        outcomes.add(outcome)
    assert outcomes == {"read", "refused"}
