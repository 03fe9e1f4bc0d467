"""Seeds from NumPy's formats and from IDX. A header is checked before its data is read."""

import gzip
import math
import re
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

import fuzzcore

_HOW = "Save the seeds with numpy.savez(FILE, x=inputs, y=labels)."
_IDX_NAME = re.compile(r"(idx\d[-.]?[a-z]*|\.idx)(\.gz)?$", re.IGNORECASE)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_CHUNK = 2**24


@contextmanager
def _reading(path: Path, hint: str) -> Iterator[None]:
    try:
        yield
    except fuzzcore.InputError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy each have their own
        raise fuzzcore.InputError(f"cannot read {path}: {str(error).rstrip('.')}.", hint) from error


def _array(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Memory is touched only as data arrives, so a header that lies costs none."""
    data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    for start in range(0, len(data), _CHUNK):
        part = data[start : start + _CHUNK]
        if len(chunk := file.read(len(part))) < len(part):
            raise ValueError("it is cut short")
        part[:] = np.frombuffer(chunk, np.uint8)
    if file.read(1):  # which also makes an archive check its sum
        raise ValueError("it is longer than its header says")
    return data.view(dtype).reshape(shape)


def _npy(file: IO[bytes], path: Path, options: fuzzcore.SeedOptions) -> NDArray[Any]:
    is_first = npy.read_magic(file)[0] == 1
    header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, is_transposed, dtype = header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which are never loaded, as that could run code")
    options.check_size(shape, dtype.itemsize, path)
    return _array(file, shape[::-1], dtype).T if is_transposed else _array(file, shape, dtype)


def _idx(file: IO[bytes], path: Path, options: fuzzcore.SeedOptions) -> NDArray[Any]:
    zero, code, dimensions = struct.unpack(">HBB", file.read(4).ljust(4, b"\xff"))
    if zero or code not in _IDX_TYPES or len(sizes := file.read(4 * dimensions)) < 4 * dimensions:
        raise ValueError("it does not begin as an IDX file does")
    shape, dtype = struct.unpack(f">{dimensions}I", sizes), np.dtype(_IDX_TYPES[code])
    options.check_size(shape, dtype.itemsize, path)
    return _array(file, shape, dtype)


def _one_array(source: str | Path, role: str, options: fuzzcore.SeedOptions) -> NDArray[Any]:
    path = fuzzcore.existing_file(source, role)
    with _reading(path, "Save or download it again, as a plain array."), path.open("rb") as raw:
        # By its start, since browsers unpack a download and keep its name.
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        return (_npy if path.suffix.lower() == ".npy" else _idx)(file, path, options)


class NpzFile(fuzzcore.Reader):
    """Inputs under `x`, their labels, if known, under `y`, and classes to aim at under `target`."""

    form = "FILE.npz"

    def accepts(self, source: str) -> bool:
        return source.lower().endswith(".npz")

    def read(self, source: str, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
        path = fuzzcore.existing_file(source, "seeds file")
        label = options.label or "y"
        with _reading(path, f"{_HOW} Both must be plain arrays."):
            if not zipfile.is_zipfile(path):
                raise fuzzcore.InputError(f"{path} is cut short, or is no .npz file.", _HOW)
            with zipfile.ZipFile(path) as archive:
                names = {name.removesuffix(".npy"): name for name in archive.namelist()}
                # Labels under another name must not be passed over for the model's own answers.
                needs_labels = options.wants_labels and (options.label or len(names) > 1)
                if "x" not in names or (label not in names and needs_labels):
                    raise fuzzcore.InputError(
                        f"{path} has no array '{label if 'x' in names else 'x'}'; "
                        f"it holds {', '.join(names) or 'nothing'}.",
                        f"{_HOW} --label names another array for the labels, or none.",
                    )

                def member(name: str) -> NDArray[Any]:
                    with archive.open(names[name]) as file:
                        return _npy(file, path, options)

                has_targets = "target" in names and label != "target"
                return fuzzcore.SeedData(
                    member("x"),
                    member(label) if needs_labels else None,
                    targets=member("target") if has_targets else None,
                )


class NpyFile(fuzzcore.Reader):
    """Inputs alone. --label names a second file, with their labels."""

    form = "FILE.npy"

    def accepts(self, source: str) -> bool:
        return source.lower().endswith(".npy")

    def read(self, source: str, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
        x = _one_array(source, "seeds file", options)
        if options.label and options.wants_labels:
            return fuzzcore.SeedData(x, _one_array(options.label, "labels file", options))
        return fuzzcore.SeedData(x)


class IdxFile(fuzzcore.Reader):
    """MNIST's format, gzipped or not. The labels file is found beside it, or named by --label."""

    form = "FILE-idx3-ubyte"

    def accepts(self, source: str) -> bool:
        return bool(_IDX_NAME.search(source))

    def read(self, source: str, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
        path, x = Path(source), _one_array(source, "seeds file", options)
        if x.ndim == 1:
            raise fuzzcore.InputError(f"{path} holds labels.", "Name the file with the images.")
        if not options.wants_labels:
            return fuzzcore.SeedData(x)
        stem = re.sub(r"idx\d", "idx1", path.name.replace("images", "labels")).removesuffix(".gz")
        beside = (path.with_name(name) for name in (stem, f"{stem}.gz"))
        labels = options.label or next((p for p in beside if p != path and p.is_file()), None)
        if labels is None:
            raise fuzzcore.InputError(
                f"there is no labels file {path.with_name(stem)} beside the images.",
                "Name it with --label FILE, or pass --label none for the model's own answers.",
            )
        return fuzzcore.SeedData(x, _one_array(labels, "labels file", options))
