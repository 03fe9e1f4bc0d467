"""What Ultralytics' exporters write into an ONNX file about its classes, its size and its head."""

import ast
from dataclasses import replace
from typing import Any

import onnx

import fuzzcore

#: A longer entry is not parsed. A list of 20,000 classes is shorter.
_LONGEST_ENTRY = 2**20


def with_metadata(model: fuzzcore.Model, proto: onnx.ModelProto) -> fuzzcore.Model:
    """Return the model with what the metadata says, if that fits the shape of its output."""
    entries = {entry.key: entry.value for entry in proto.metadata_props}
    names = _class_names(_literal(entries.get("names")))
    if not names or "stride" not in entries or not proto.graph.output:
        return model
    shape = [size.dim_value for size in proto.graph.output[0].type.tensor_type.shape.dim]
    if len(shape) != 3:
        return model
    head = None
    # A size of 0 is one that the file leaves free.
    if entries.get("task") == "detect" and shape[1] in (0, 4 + len(names)) and shape[2] != 6:
        head = "yolov8"
    elif "task" not in entries and shape[2] == 5 + len(names):
        head = "yolov5"
    match _literal(entries.get("imgsz")):
        case [int(height), int(width)] if head and min(height, width) > 0:
            model = replace(model, fit=fuzzcore.Letterbox((height, width)))
    return replace(model, classes=names, head=head)


def _literal(text: str | None) -> Any:
    """Return the value that a Python literal stands for, or None. No code is run."""
    try:
        return ast.literal_eval(text) if text and len(text) <= _LONGEST_ENTRY else None
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def _class_names(names: object) -> list[str] | None:
    """Return the names of a list, or of a dict by class number."""
    if isinstance(names, dict) and set(names) == set(range(len(names))):
        names = [names[number] for number in range(len(names))]
    return list(map(str, names)) if isinstance(names, list) else None
