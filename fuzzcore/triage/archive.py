"""Findings as a file that NumPy loads without pickle."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fuzzcore.corpus.findings import Entry, Finding
from fuzzcore.corpus.listing import Listing
from fuzzcore.corpus.schema import Header
from fuzzcore.errors import InputError
from fuzzcore.files import replacing
from fuzzcore.quality.gauge import MEASURES, Gauge

_COLUMNS: dict[str, Any] = {
    "id": np.str_,
    "seed_index": np.int64,
    "seed_name": np.str_,
    "outcome": np.int64,
    "symptom": np.str_,
    "steps": np.str_,
    "distance": np.float64,
    "mutator": np.str_,
    "oracle": np.str_,
    "region": np.str_,
}
_ANSWERS = ("label", "predicted", "against")


def write_archive(listed: Listing, entries: Sequence[Entry], path: Path) -> None:
    if path.exists() and not _is_export(path):
        raise InputError(
            f"{path} exists, and is not an earlier export.", "Pass another -o, or delete it first."
        )
    findings = list(map(listed.finding, entries))
    shape = (len(findings), *listed.header.space["shape"])
    arrays: dict[str, Any] = {
        "inputs": np.array([finding.input for finding in findings], np.float32).reshape(shape),
        "seeds": np.array([finding.seed for finding in findings], np.float32).reshape(shape),
    }
    for name, dtype in _COLUMNS.items():
        arrays[name] = np.array([getattr(finding, name) for finding in findings], dtype)
    arrays |= _answers(listed.header, findings)
    arrays |= Gauge(listed.header.space)(arrays["inputs"], arrays["seeds"])
    if names := listed.class_names:
        arrays["class_names"] = np.array(names, np.str_)
    with replacing(path) as file:
        np.savez_compressed(file, **arrays)


def _answers(header: Header, findings: Sequence[Finding]) -> dict[str, Any]:
    """A class or a value for each, or a row of values where a regression has several."""
    is_class = header.settings["task"] == "classification"
    each = () if is_class or header.outputs == 1 else (header.outputs,)
    return {
        name: np.array(
            [getattr(finding, name) for finding in findings], np.int64 if is_class else np.float32
        ).reshape(len(findings), *[len(header.others["against"])] * (name == "against"), *each)
        for name in _ANSWERS
    }


def _is_export(path: Path) -> bool:
    """Only these are replaced: a slip of the hand must not cost the user their seeds."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            return set(archive.files) - {*MEASURES, "class_names"} == {
                "inputs",
                "seeds",
                *_COLUMNS,
                *_ANSWERS,
            }
    except Exception:
        return False
