"""Readers for NumPy's and SciPy's files, and for IDX. Headers are checked before data is read."""

import gzip
import io
import math
import os
import re
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

import fuzzcore
from fuzzcore_plugins.readers.tables.beside import with_labels_table

_SAVEZ_HINT = "Save the seeds with numpy.savez(FILE, x=inputs, y=labels)."
_IDX_NAME = re.compile(r"(idx\d[-.]?[a-z]*|\.idx)(\.gz)?$", re.IGNORECASE)
#: NumPy's type for each code in an IDX header.
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_CHUNK_BYTES = 2**24
#: NumPy refuses a header of over 10,000 bytes, but only after it has read all of it.
_MAX_HEADER_BYTES = 2**14
#: A campaign keeps records for each seed and for each feature, however few values those have.
_BYTES_PER_SEED, _BYTES_PER_FEATURE = 256, 2048


@contextmanager
def _reading(path: Path, hint: str) -> Iterator[None]:
    """Turn any other exception in the block into an `InputError` that names `path`, with `hint`."""
    try:
        yield
    except fuzzcore.InputError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy each raise their own kinds of error.
        raise fuzzcore.InputError(f"cannot read {path}: {str(error).rstrip('.')}.", hint) from error


class _Header(NamedTuple):
    """What a file says of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"] = "C"

    def bytes_in_memory(self) -> int:
        """Return the size of the array once fuzzcore has converted it."""
        values, dtype = math.prod(self.shape), self.dtype
        if dtype.names:
            return values * (dtype.itemsize + 2 * 8 * len(dtype.names))
        if dtype.kind in "US":  # Names are decoded, and sorted in further copies.
            return values * 4 * max(1, dtype.itemsize) * (4 if dtype.kind == "S" else 1)
        are_8_bit_images = len(self.shape) > 2 and dtype.kind in "bu" and dtype.itemsize == 1
        return values * (1 if are_8_bit_images else max(4, dtype.itemsize))


def _check(headers: Sequence[_Header], path: Path, options: fuzzcore.SeedOptions) -> None:
    """Raise unless the arrays that are to be read from one file are within the limits."""
    for header in headers:
        if min(header.shape, default=0) < 0:
            raise ValueError("its header has a negative size")
        options.check_size(header.shape, header.dtype.itemsize, path)
    options.check_expansion(sum(header.bytes_in_memory() for header in headers), path)
    first = headers[0]
    if math.prod(first.shape) * first.dtype.itemsize > path.stat().st_size:  # It is compressed.
        _check_records(first.shape, path, options)


def _check_records(shape: tuple[int, ...], path: Path, options: fuzzcore.SeedOptions) -> None:
    """Raise if a small file has so many seeds or features that their records would be too large."""
    count = shape[0] if shape else 1
    chosen = min(count, options.max_seeds or count)
    options.check_expansion(_BYTES_PER_SEED * chosen, path, "Use fewer rows, with --max-seeds.")
    if len(shape) == 2:
        hint = f"Save fewer than its {shape[1]:,} columns, or save it in full with numpy.savez."
        options.check_expansion(_BYTES_PER_FEATURE * shape[1], path, hint)


def _read_data(file: IO[bytes], header: _Header) -> NDArray[Any]:
    """Read the values that follow a header, which must fill the rest of the file.

    Memory is touched only as data arrives, so a header that overstates the size costs none.
    """
    data = np.empty(math.prod(header.shape) * header.dtype.itemsize, np.uint8)
    for start in range(0, len(data), _CHUNK_BYTES):
        part = data[start : start + _CHUNK_BYTES]
        chunk = file.read(len(part))
        if len(chunk) < len(part):
            raise ValueError("it is cut short")
        part[:] = np.frombuffer(chunk, np.uint8)
    if file.read(1):  # Reading to the end also makes an archive verify its checksum.
        raise ValueError("it is longer than its header says")
    return data.view(header.dtype).reshape(header.shape, order=header.order)


def _npy_header(file: IO[bytes]) -> _Header:
    """Read the header of an array in NumPy's format. Raise if the array holds Python objects.

    `numpy.load` is not used, because it offers no way to check the size before it reads the data.
    """
    start = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    is_version_1 = npy.read_magic(start)[0] == 1
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(start)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which are never loaded, as that could run code")
    file.seek(start.tell())
    return _Header(shape, dtype, "F" if fortran_order else "C")


def _idx_header(file: IO[bytes]) -> _Header:
    """Read the header of an array in the IDX format."""
    # The padding makes a file of under 4 bytes fail the check below.
    zero, code, dimensions = struct.unpack(">HBB", file.read(4).ljust(4, b"\xff"))
    sizes = file.read(4 * dimensions)
    if zero != 0 or code not in _IDX_TYPES or len(sizes) < 4 * dimensions:
        raise ValueError("it does not begin as an IDX file does")
    return _Header(struct.unpack(f">{dimensions}I", sizes), np.dtype(_IDX_TYPES[code]))


def _read_array_file(source: str | Path, role: str, options: fuzzcore.SeedOptions) -> NDArray[Any]:
    """Read a .npy file or an IDX file, gzipped or not, or a sparse array in a .npz file.

    Errors call a missing file `role`.
    """
    path = fuzzcore.existing_file(source, role)
    with _reading(path, "Save or download it again, as a plain array."), path.open("rb") as raw:
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(raw) as zipped:
                return np.asarray(_Archive(zipped, path, options).sparse(None).toarray())
        # Recognise gzip by the first bytes, because browsers unpack a download and keep its name.
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        header = _npy_header(file) if path.suffix.lower() == ".npy" else _idx_header(file)
        _check([header], path, options)
        return _read_data(file, header)


def _with_labels_file(x: Any, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
    """Return the inputs, with the labels in any file that `--label` names."""
    is_column = x.dtype.names and not os.path.isfile(options.label or "")  # noqa: PTH113
    if options.label and options.wants_labels and not is_column:
        return _labelled(x, options.label, options)
    return fuzzcore.SeedData(x)


def _labelled(x: Any, labels: str | Path, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
    """Return the inputs with the labels in a file, which holds an array or a table."""
    if Path(labels).suffix.lower() in (".csv", ".tsv"):
        return with_labels_table(x, Path(labels), options)
    return fuzzcore.SeedData(x, _read_array_file(labels, "labels file", options))


class _Archive:
    """The arrays in a .npz file."""

    def __init__(self, zipped: zipfile.ZipFile, path: Path, options: fuzzcore.SeedOptions) -> None:
        self._zipped, self._path, self._options = zipped, path, options
        self.members = {each.filename.removesuffix(".npy"): each for each in zipped.infolist()}
        #: Whether `scipy.sparse.save_npz` wrote the file.
        self.is_sparse = self.members.keys() >= {"format", "shape", "data"}

    def header(self, name: str) -> _Header:
        # Python unpacks other methods without a limit, and NumPy never writes them.
        if self.members[name].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is not compressed as NumPy does it")
        with self._zipped.open(self.members[name]) as file:
            return _npy_header(file)

    def read(self, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        """Return these arrays by name, unless they are too large together."""
        _check(list(map(self.header, names)), self._path, self._options)
        arrays = {}
        for name in names:
            with self._zipped.open(self.members[name]) as file:
                arrays[name] = _read_data(file, _npy_header(file))
        return arrays

    def sparse(self, rows: int | None) -> Any:
        """Return the sparse array in the file. Raise if `rows` of it are too many to fill in.

        None stands for all rows.
        """
        from scipy import sparse  # Imported here, because it is slow to import.

        if not self.is_sparse:
            raise ValueError("it holds no sparse array")
        parts = sum(max(0, self.header(name).bytes_in_memory()) for name in self.members)
        self._options.check_expansion(parts, self._path)
        matrix = sparse.load_npz(self._path)
        count, *sizes = matrix.shape
        filled = _Header((min(count, rows or count), *sizes), matrix.dtype)
        self._options.check_expansion(
            filled.bytes_in_memory(), self._path, "Fill in fewer of its rows, with --max-seeds."
        )
        _check_records(matrix.shape, self._path, self._options)
        if hasattr(matrix, "check_format"):  # SciPy would follow a wrong index out of its array.
            matrix.check_format(full_check=True)
        return matrix


class NpzFile(fuzzcore.Reader):
    """Reads inputs from the array `x`, and any labels and targets from `y` and `target`.

    It also reads a sparse array of SciPy's. `--label` then names a second file that has the labels.
    """

    form = "FILE.npz"

    def accepts(self, source: str) -> bool:
        return source.lower().endswith(".npz")

    def read(self, source: str, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
        path = fuzzcore.existing_file(source, "seeds file")
        with _reading(path, f"{_SAVEZ_HINT} Both must be plain arrays."):
            if not zipfile.is_zipfile(path):
                raise fuzzcore.InputError(f"{path} is cut short, or is no .npz file.", _SAVEZ_HINT)
            with zipfile.ZipFile(path) as zipped:
                archive = _Archive(zipped, path, options)
                if archive.is_sparse and "x" not in archive.members:
                    return _with_labels_file(archive.sparse(options.max_seeds), options)
                return _named_arrays(archive, path, options)


def _named_arrays(
    archive: _Archive, path: Path, options: fuzzcore.SeedOptions
) -> fuzzcore.SeedData:
    """Return the inputs, labels, targets and groups among the arrays of a .npz file."""
    names, label = archive.members, options.label or "y"
    titles = [name for name in names if name != "x"]
    asked = _group_arrays(archive, titles, path, options)
    usual = set(map(options.plain, fuzzcore.Columns.LABELS))
    may_be_labels = any(name not in asked or options.plain(name) in usual for name in titles)
    # A second array may be labels under another name. Ignoring it would silently make the model's
    # own answers the labels.
    needs_labels = options.wants_labels and bool(options.label or may_be_labels)
    if "x" in names and label not in names and archive.header("x").dtype.names:
        needs_labels = needs_labels and not options.label  # It names a column of `x`.
    if "x" not in names or (label not in names and needs_labels):
        raise fuzzcore.InputError(
            f"{path} has no array '{label if 'x' in names else 'x'}'; "
            f"it holds {', '.join(names) or 'nothing'}.",
            f"{_SAVEZ_HINT} --label names another array for the labels, or none.",
        )
    labels = [label] if needs_labels else []
    targets = ["target"] if "target" in names and label != "target" else []
    arrays = archive.read(list(dict.fromkeys(["x", *labels, *targets, *asked])))
    groups: dict[str, Any] = {name: arrays[name] if name in asked else () for name in titles}
    return fuzzcore.SeedData(
        arrays["x"],
        arrays[label] if labels else None,
        targets=arrays["target"] if targets else None,
        groups=groups,
    )


def _group_arrays(
    archive: _Archive, titles: list[str], path: Path, options: fuzzcore.SeedOptions
) -> list[str]:
    """Return the arrays among `titles` that `options.by` names. It may also name fields of `x`."""
    if not options.by or "x" not in archive.members:
        return []
    every_title = [*titles, *(archive.header("x").dtype.names or ())]
    # Each column's only cell is its title, because the arrays are not read yet.
    groups = fuzzcore.Columns(every_title, lambda n: [every_title[n]], path).groups(options)
    return [title for title in titles if groups.get(title)]


class NpyFile(fuzzcore.Reader):
    """Reads inputs from one array. `--label` names a second file that has their labels."""

    form = "FILE.npy"

    def accepts(self, source: str) -> bool:
        return source.lower().endswith(".npy")

    def read(self, source: str, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
        return _with_labels_file(_read_array_file(source, "seeds file", options), options)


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
        return _labelled(x, labels, options)
