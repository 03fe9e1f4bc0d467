"""Writing findings to a folder, which can serve as seeds or as training data.

File names are built from ids, class numbers and escaped identities, so no name from the user's data
can lead a path out of the folder.
"""

import hashlib
import io
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fuzzcore.corpus.reader import FindingReader
from fuzzcore.corpus.schema.explanations import Explanation, Overlay
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import Header
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.exports import FEATURES, IMAGES, INDEX, ROWS
from fuzzcore.inputs.features import features_file
from fuzzcore.inputs.frame import PADDING_LEVEL, Frame
from fuzzcore.inputs.reader import check_size
from fuzzcore.inputs.text import as_number
from fuzzcore.triage.export_boxes import in_file, write_boxes
from fuzzcore.triage.export_masks import write_masks
from fuzzcore.triage.export_tags import tag_cells, titled_columns
from fuzzcore.util.csv import csv_bytes
from fuzzcore.util.files import edited_file_error, escaped_name, writing_to

_PARTIAL, _CHECKSUMS = ".partial", ".checksums"
#: The attributes of a finding that follow the answers in the index.
_DETAILS = ("confidence", "distance", "symptom", "steps", "mutator", "oracle", "region", "trigger")

#: The values of each column of a CSV file, by the column's name.
_Columns = dict[str, Any]


def write_folder(reader: FindingReader, records: Sequence[FindingRecord], path: Path) -> None:
    """Write the findings into the folder `path`.

    An earlier export is removed only when the new export is complete, and only if the user has
    added or edited nothing in it.
    """
    if path.exists() and not _is_empty_or_export(path):
        raise InputError(
            f"{path} exists, and is not an empty folder or an unchanged earlier export.",
            "Pass another -o, or delete it first.",
        )
    # The new export is built inside the folder, because the folder may be a mount point.
    partial = path / _PARTIAL
    try:
        with writing_to(path):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            _write_findings(partial, reader, records)
            lines = [_checksum_line(partial, name) for name in _file_names(partial)]
            (partial / _CHECKSUMS).write_text("".join(lines))
            _require_unedited(path, partial)
            _replace_contents(path, partial)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _replace_contents(folder: Path, partial: Path) -> None:
    """Delete the old export in `folder`, and move the new export there from `partial`.

    The checksums and the index are deleted last and moved first. So a process that is killed here
    leaves part of a single export, which the next export can recognise and replace.
    """

    def importance(item: Path) -> tuple[bool, bool]:
        return item.name == _CHECKSUMS, item.name == INDEX

    for old in sorted(set(folder.iterdir()) - {partial}, key=importance):
        if old.is_dir():
            shutil.rmtree(old)
        else:
            old.unlink()
    for new in sorted(partial.iterdir(), key=importance, reverse=True):
        new.replace(folder / new.name)


def _file_names(folder: Path) -> list[str]:
    """Return the relative paths of a folder's files and links, without .checksums and .partial."""
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    names = (file.relative_to(folder).as_posix() for file in files)
    return sorted(name for name in names if name != _CHECKSUMS and name.split("/")[0] != _PARTIAL)


def _checksum_line(folder: Path, name: str) -> str:
    """Return a file's checksum in the format of `sha256sum`."""
    return f"{hashlib.sha256((folder / name).read_bytes()).hexdigest()}  {name}\n"


def _is_empty_or_export(path: Path) -> bool:
    if not path.is_dir():
        return False
    is_empty = {item.name for item in path.iterdir()} <= {_PARTIAL}
    return is_empty or (path / _CHECKSUMS).is_file() or (path / INDEX).is_file()


def _require_unedited(old: Path, new: Path) -> None:
    """Raise unless each file in the folder `old` has its recorded checksum, or `new` repeats it."""
    checksums = set()
    if (old / _CHECKSUMS).is_file():
        checksums = set((old / _CHECKSUMS).read_text(errors="replace").splitlines(keepends=True))
    for name in _file_names(old):
        is_safe_to_delete = (old / name).is_file() and (
            _checksum_line(old, name) in checksums or _is_contained(old / name, new / name)
        )
        if not is_safe_to_delete:
            verb = "was" if checksums else "may have been"
            raise edited_file_error(old, f"{name} in it {verb} added or edited")


def _is_contained(old: Path, new: Path) -> bool:
    """Return whether `new` equals the file `old` or, for CSV files, has all of its lines."""
    if not new.is_file():
        return False
    before, after = old.read_bytes(), new.read_bytes()
    is_csv = old.suffix == ".csv"
    return set(before.splitlines()) <= set(after.splitlines()) if is_csv else before == after


def _write_findings(folder: Path, reader: FindingReader, records: Sequence[FindingRecord]) -> None:
    """Write the index and the inputs: a table's rows as columns, and other inputs as files."""
    index = {
        "id": [record.id for record in records],
        "seed_index": [int(reader.table.rows[record.seed]) for record in records],
        "seed_name": [reader.table.name(record.seed) for record in records],
        **_answer_columns(reader, "label", [record.label for record in records]),
        **_answer_columns(reader, "predicted", [record.predicted for record in records]),
        **{key: [getattr(record, key) for record in records] for key in _DETAILS},
        **_explanation_columns(reader, records),
    }
    write_inputs = _write_rows if reader.header.input_kind == "table" else _write_files
    labels = [record.label for record in records]
    index |= titled_columns(reader.header.task.label_form, labels, {"file", *index})
    _write_csv(folder / INDEX, write_inputs(folder, reader, records, index))


def _answer_columns(reader: FindingReader, name: str, answers: list[Any]) -> _Columns:
    """Return CSV columns, named after `name`, for answers that are classes, values or JSON."""
    task, outputs = reader.header.task, reader.header.outputs
    if task.has_classes and reader.class_names:
        return {name: answers, f"{name}_name": list(map(reader.class_name, answers))}
    if task.has_classes:
        return {name: answers}
    if "tags" in task.label_form:
        return {name: tag_cells(task.label_form, answers)}
    if task.has_values:
        names = [name] if outputs == 1 else [f"{name}_{output}" for output in range(outputs)]
        return dict(zip(names, np.array(answers, np.float32).reshape(-1, outputs).T, strict=True))
    if task.has_gallery:  # These are identities. Seeds that came without any get none here.
        return {name: answers} if reader.header.labelled or name != "label" else {}
    # A number stays a number. As text, a negative one would be escaped as a spreadsheet formula.
    return {name: [each if type(each) in (int, float) else json.dumps(each) for each in answers]}


def _explanation_columns(reader: FindingReader, records: Sequence[FindingRecord]) -> _Columns:
    """Return the column `kind` and, if any finding is about one class, the column `subject`."""
    explanations = [record.explanation or Explanation() for record in records]
    columns = {"kind": [each.kind for each in explanations]}
    subjects = ["" if e.subject is None else reader.class_name(e.subject) for e in explanations]
    return columns | ({"subject": subjects} if any(subjects) else {})


def _write_rows(
    folder: Path, reader: FindingReader, records: Sequence[FindingRecord], index: _Columns
) -> _Columns:
    """Write a table's examples to rows.csv, and return the index with a column for each feature.

    rows.csv also has the labels, so that it can serve as SEEDS. Stored features go to
    features.json.
    """
    (width,), features = reader.header.space["shape"], reader.header.space.get("features", ())
    names = [feature["name"] for feature in features] or [f"x{column}" for column in range(width)]
    rows = np.array([reader.example(record) for record in records]).reshape(-1, width)
    columns = dict(zip(names, rows.T, strict=True))
    # Labels are in "label", or in "label_0", "label_1" and so on, but not in "label_name".
    labels = {name: index[name] for name in index if name.rstrip("_0123456789") == "label"}
    # Where a label could be taken for another class's name, even a copy of rows.csv must tell.
    numerals = enumerate(map(as_number, reader.class_names or ()))
    if "label_name" in index and any(name not in (None, number) for number, name in numerals):
        labels["label_name"] = index["label_name"]
    tags = [record.label for record in records]
    labels = titled_columns(reader.header.task.label_form, tags, columns) or labels
    _write_csv(folder / ROWS, _without_clashes(columns, labels) | labels)
    if features:
        (folder / FEATURES).write_text(json.dumps(features_file(features), indent=2))
    return index | _without_clashes(columns, index)


def _without_clashes(features: _Columns, taken: _Columns) -> _Columns:
    """Return the features' columns, with "feature_" before each name that is also in `taken`."""
    return {f"feature_{name}" if name in taken else name: features[name] for name in features}


def _write_files(
    folder: Path, reader: FindingReader, records: Sequence[FindingRecord], index: _Columns
) -> _Columns:
    """Write each image or signal to a file, and return the index with the files' paths added."""
    header, names, labels, frames = reader.header, [], {}, {}
    is_image = header.input_kind == "image"
    frame = _png_frame(header) if records and is_image else None
    # Class numbers are padded with zeros, so that the folders sort in the order of the classes.
    digits = len(str(header.outputs - 1))
    for record in records:
        subfolder = f"{record.label:0{digits}}" if header.task.has_classes else "inputs"
        if header.task.has_gallery and header.labelled:
            subfolder = escaped_name(str(record.label))
        name = f"{record.id}.{'png' if frame else 'npy'}"
        if is_image and record.explanation and record.explanation.expected:
            subfolder, labels[name] = IMAGES, record.explanation.expected
        names.append(f"{subfolder}/{name}")
        # The file is encoded in memory, because NumPy does not say why a write to disk failed.
        data = io.BytesIO()
        if frame:
            image, frames[name] = reader.example(record), frame
            if header.space.get("trimmed"):
                image = _without_padding(image)
                frames[name] = Frame(*image.shape[1:])
            _in_frame(image, frames[name]).save(data, "PNG")
        else:
            np.save(data, reader.finding(record).input)
        (folder / subfolder).mkdir(exist_ok=True)
        (folder / names[-1]).write_bytes(data.getbuffer())
    if is_image:
        frame = frame or Frame(*header.space["shape"][1:])
        covers = (cover for r in records if r.relabelling for cover in r.relabelling.covers)
        has_pasted = any(number >= 0 for *_, number in covers)
        _write_labels(folder, reader, labels, dict.fromkeys(labels, frame) | frames, has_pasted)
        boxes = [(record.explanation or Explanation()).box for record in records]
        if any(boxes):
            index["box"] = [json.dumps(in_file(box, frame)) if box else "" for box in boxes]
    return {"file": names} | index


def _write_labels(
    folder: Path,
    reader: FindingReader,
    labels: Mapping[str, Overlay],
    frames: Mapping[str, Frame],
    has_pasted: bool,
) -> None:
    """Write the masks or the boxes of the files that have these names."""
    masks = {name: overlay for name, overlay in labels.items() if overlay.mask}
    if masks:
        write_masks(folder, reader.header, masks, frames, has_pasted)
    if len(masks) < len(labels) or any(overlay.boxes for overlay in labels.values()):
        write_boxes(folder, reader, {name: each.boxes for name, each in labels.items()}, frames)


def _png_frame(header: Header) -> Frame | None:
    """Return the frame in which a PNG gives an image back exactly, or say why there is none."""
    channels, height, width = header.space["shape"]
    frame = header.frame or Frame(height, width)
    if header.space.get("levels") != 255 or channels not in (1, 3):
        log.info("no image format holds these inputs exactly, so each is a NumPy file.")
        return None
    if not frame.holds((height, width)):
        log.info(
            "the model's preprocessing pads or changes every image, so no image file can give it "
            "these inputs. Each is a NumPy file, which the model must get after that step."
        )
        return None
    check_size((1, channels, frame.height, frame.width), 1, "the export")
    if not header.frame:
        cause = "this corpus is from a release that did not store how the model crops images"
        hint = "Run `fuzzcore resume CORPUS --samples 1` to store that, or export to an .npz file."
        if header.model.startswith(("hf:", "timm:")):
            raise InputError(f"{cause}, so a PNG might not reproduce its finding.", hint)
        # This is a Python object, which crops nothing, or a folder. Their names look alike.
        log.warning(f"{cause}. If it crops them, these files will not reproduce.\n{hint}")
    return frame


def _without_padding(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return a `[channels, height, width]` image without the grey at its bottom and its right."""
    is_content = (image != PADDING_LEVEL).any(0)
    height, width = (len(line) - line[::-1].argmax() for line in map(is_content.any, (1, 0)))
    return image[:, :height, :width]


def _in_frame(image: NDArray[np.uint8], frame: Frame) -> Image.Image:
    """Return a `[channels, height, width]` image in its frame. Its edges fill the border."""
    below, right = frame.height - image.shape[1], frame.width - image.shape[2]
    border = (frame.top, below - frame.top), (frame.left, right - frame.left), (0, 0)
    pixels = np.pad(image.transpose(1, 2, 0), border, "edge")
    return Image.fromarray(pixels[..., 0] if len(image) == 1 else pixels)


def _write_csv(path: Path, columns: _Columns) -> None:
    path.write_bytes(csv_bytes(list(columns), zip(*columns.values(), strict=True)))
