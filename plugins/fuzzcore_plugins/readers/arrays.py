"""Readers for NumPy's files and for IDX. A header is checked before its data is read."""

import gzip
import math
import re
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

import fuzzcore

_SAVEZ_HINT = "Save the seeds with numpy.savez(FILE, x=inputs, y=labels)."
_IDX_NAME = re.compile(r"(idx\d[-.]?[a-z]*|\.idx)(\.gz)?$", re.IGNORECASE)
#: NumPy's type for each code in an IDX header.
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_CHUNK_BYTES = 2**24


@contextmanager
def _reading(path: Path, hint: str) -> Iterator[None]:
    """Turn any other exception in the block into an `InputError` that names `path`, with `hint`."""
    try:
        yield
    except fuzzcore.InputError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy each raise their own kinds of error.
        raise fuzzcore.InputError(f"cannot read {path}: {str(error).rstrip('.')}.", hint) from error


def _read_data(
    file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], order: Literal["C", "F"] = "C"
) -> NDArray[Any]:
    """Read the values that follow a header, which must fill the rest of the file.

    Memory is touched only as data arrives, so a header that overstates the size costs none.
    """
    data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    for start in range(0, len(data), _CHUNK_BYTES):
        part = data[start : start + _CHUNK_BYTES]
        chunk = file.read(len(part))
        if len(chunk) < len(part):
            raise ValueError("it is cut short")
        part[:] = np.frombuffer(chunk, np.uint8)
    if file.read(1):  # Reading to the end also makes an archive verify its checksum.
        raise ValueError("it is longer than its header says")
    return data.view(dtype).reshape(shape, order=order)


def _read_npy(file: IO[bytes], path: Path, options: fuzzcore.SeedOptions) -> NDArray[Any]:
    """Read an array in NumPy's format, unless it is too large or holds Python objects.

    `numpy.load` is not used, because it offers no way to check the size before it reads the data.
    """
    is_version_1 = npy.read_magic(file)[0] == 1
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which are never loaded, as that could run code")
    options.check_size(shape, dtype.itemsize, path)
    return _read_data(file, shape, dtype, "F" if fortran_order else "C")


def _read_idx(file: IO[bytes], path: Path, options: fuzzcore.SeedOptions) -> NDArray[Any]:
    """Read an array in the IDX format."""
    # The padding makes a file of under 4 bytes fail the check below.
    zero, code, dimensions = struct.unpack(">HBB", file.read(4).ljust(4, b"\xff"))
    sizes = file.read(4 * dimensions)
    if zero != 0 or code not in _IDX_TYPES or len(sizes) < 4 * dimensions:
        raise ValueError("it does not begin as an IDX file does")
    shape, dtype = struct.unpack(f">{dimensions}I", sizes), np.dtype(_IDX_TYPES[code])
    options.check_size(shape, dtype.itemsize, path)
    return _read_data(file, shape, dtype)


def _read_array_file(source: str | Path, role: str, options: fuzzcore.SeedOptions) -> NDArray[Any]:
    """Read a .npy file or an IDX file, gzipped or not. Errors call a missing file `role`."""
    path = fuzzcore.existing_file(source, role)
    with _reading(path, "Save or download it again, as a plain array."), path.open("rb") as raw:
        # Recognise gzip by the first bytes, because browsers unpack a download and keep its name.
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        read = _read_npy if path.suffix.lower() == ".npy" else _read_idx
        return read(file, path, options)


class NpzFile(fuzzcore.Reader):
    """Reads inputs from the array `x`, and any labels and targets from `y` and `target`."""

    form = "FILE.npz"

    def accepts(self, source: str) -> bool:
        return source.lower().endswith(".npz")

    def read(self, source: str, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
        path = fuzzcore.existing_file(source, "seeds file")
        label = options.label or "y"
        with _reading(path, f"{_SAVEZ_HINT} Both must be plain arrays."):
            if not zipfile.is_zipfile(path):
                raise fuzzcore.InputError(f"{path} is cut short, or is no .npz file.", _SAVEZ_HINT)
            with zipfile.ZipFile(path) as archive:
                names = {name.removesuffix(".npy"): name for name in archive.namelist()}
                # A second array may be labels under another name. Ignoring it would silently make
                # the model's own answers the labels.
                needs_labels = options.wants_labels and (options.label or len(names) > 1)
                if "x" not in names or (label not in names and needs_labels):
                    raise fuzzcore.InputError(
                        f"{path} has no array '{label if 'x' in names else 'x'}'; "
                        f"it holds {', '.join(names) or 'nothing'}.",
                        f"{_SAVEZ_HINT} --label names another array for the labels, or none.",
                    )

                def member(name: str) -> NDArray[Any]:
                    with archive.open(names[name]) as file:
                        return _read_npy(file, path, options)

                has_targets = "target" in names and label != "target"
                return fuzzcore.SeedData(
                    member("x"),
                    member(label) if needs_labels else None,
                    targets=member("target") if has_targets else None,
                )


class NpyFile(fuzzcore.Reader):
    """Reads inputs from one array. `--label` names a second file that has their labels."""

    form = "FILE.npy"

    def accepts(self, source: str) -> bool:
        return source.lower().endswith(".npy")

    def read(self, source: str, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
        x = _read_array_file(source, "seeds file", options)
        if options.label and options.wants_labels:
            return fuzzcore.SeedData(x, _read_array_file(options.label, "labels file", options))
        return fuzzcore.SeedData(x)


class IdxFile(fuzzcore.Reader):
    """Reads MNIST's format, gzipped or not. Labels come from `--label` or the file beside it."""

    form = "FILE-idx3-ubyte"

    def accepts(self, source: str) -> bool:
        return bool(_IDX_NAME.search(source))

    def read(self, source: str, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
        path = Path(source)
        x = _read_array_file(path, "seeds file", options)
        if x.ndim == 1:
            raise fuzzcore.InputError(f"{path} holds labels.", "Name the file with the images.")
        if not options.wants_labels:
            return fuzzcore.SeedData(x)
        stem = re.sub(r"idx\d", "idx1", path.name.replace("images", "labels")).removesuffix(".gz")
        candidates = (path.with_name(name) for name in (stem, f"{stem}.gz"))
        labels = options.label or next(
            (file for file in candidates if file != path and file.is_file()), None
        )
        if labels is None:
            raise fuzzcore.InputError(
                f"there is no labels file {path.with_name(stem)} beside the images.",
                "Name it with --label FILE, or pass --label none for the model's own answers.",
            )
        return fuzzcore.SeedData(x, _read_array_file(labels, "labels file", options))
