"""A ranking as a CSV file. People type labels into it, so only an unedited one is replaced."""

import csv
import hashlib
import io
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fuzzcore.campaign.flag_groups import TEST_SET
from fuzzcore.campaign.harness import open_harness
from fuzzcore.campaign.loading import load_models, model_name
from fuzzcore.campaign.settings import Settings, parse_for_command
from fuzzcore.errors import InputError, RunError
from fuzzcore.registry.discovery import Registry
from fuzzcore.util.csv import csv_bytes
from fuzzcore.util.files import atomic_write, edited_file_error, state_folder
from fuzzcore.util.parsing import parse_count, parse_share
from fuzzcore.util.result import Result

COLUMNS = ("seed_index", "seed_name", "gini", "predicted", "label")

_Rows = Sequence[Sequence[object]]


def require_ranking(path: Path) -> list[list[str]]:
    """The rows of an earlier ranking, if there is one."""
    if not path.exists():
        return []
    with suppress(OSError, ValueError, csv.Error):
        if path.is_file():
            header, *rows = _parsed(path.read_bytes()) or [list(COLUMNS)]
            if tuple(header) == COLUMNS:
                return rows
    raise InputError(
        f"{path} exists, and is not an earlier ranking as fuzzcore wrote it.",
        "Name another, or delete it first.",
    )


def write_ranking(path: Path, rows: _Rows, count: int) -> None:
    """Write the first `count` of `rows`, which are those of all inputs."""
    old, note = require_ranking(path), _note_of(path)
    written = note.read_bytes() if os.path.isfile(note) else None  # noqa: PTH113 (it never raises)
    if old and written != _checksum(path.read_bytes()):
        present = {row[0]: row for row in _parsed(csv_bytes(COLUMNS, rows))}
        for row in old:
            if not _holds_no_more(row, present.get(row[0]), is_edited=written is not None):
                raise edited_file_error(
                    path, f"its row '{','.join(row)}' has a label or a change of yours"
                )
    data = csv_bytes(COLUMNS, rows[:count])
    with atomic_write(path) as file:
        file.write(data)
    with suppress(RunError), atomic_write(note) as file:
        file.write(_checksum(data))


def _parsed(data: bytes) -> list[list[str]]:
    return list(filter(any, csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""))))


def _note_of(path: Path) -> Path:
    """A CSV has no place for its checksum, and a typed label looks like one of the seeds'."""
    return state_folder() / "rankings" / _checksum(bytes(path.resolve())).decode()


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _holds_no_more(old: list[str], new: list[str] | None, is_edited: bool) -> bool:
    """`new` is the same input's row now. Another model gives another `gini` and `predicted`."""
    try:
        index, name, gini, predicted, label = old
        int(index), float(gini), int(predicted)
    except ValueError:
        return False
    if label and (new is None or [name, label] != [new[1], new[4]]):
        return False
    if is_edited or (new is not None and gini == new[2]):
        return new is not None and old[:4] == new[:4]
    return True


@dataclass(frozen=True)
class Ranking(Result):
    model: str
    inputs: int
    #: The most doubtful first. `label` is None without labels.
    ranking: list[dict[str, Any]] = field(repr=False)


def rank(
    flags: Mapping[str, Any],
    top: object = None,
    listeners: Sequence[object] = (),
    file: Path | None = None,
) -> Ranking:
    settings = Settings(**parse_for_command("rank", TEST_SET, flags))
    _how_many(top, 1)
    if file:
        require_ranking(file)
    models = load_models(Registry([*settings.plugin, *listeners]), settings)
    with open_harness(settings, models) as harness:
        task, seeds, table = harness.setup.task_plugin, harness.setup.seeds, harness.table
        shares, gives_labels = task.probabilities(table.scores), harness.target.traits.gives_labels
        if shares is None or gives_labels or not task.has_classes:
            what = "returns bare labels" if gives_labels else f"has the task {task.name}"
            raise InputError(
                f"ranking needs a score for each class, and the model {what}.",
                "Name a classifier that returns logits or probabilities.",
            )
    # As the sum of p(1 - p), with the top class's 1 - p from the others: that does not round to 0.
    shares = np.sort(shares, 1)
    rest = shares[:, :-1]
    gini = np.nan_to_num((rest * (1 - rest)).sum(1) + shares[:, -1] * rest.sum(1), nan=1.0)
    order, count = np.argsort(-gini, kind="stable").tolist(), _how_many(top, len(gini))
    predicted = seeds.scores.argmax(1).where(task.is_finite(seeds.scores), -1).tolist()
    rows = [
        (
            int(table.rows[n]),
            table.name(n),
            float(gini[n]),
            predicted[n],
            int(table.labels[n]) if seeds.labelled else None,
        )
        for n in order
    ]
    if file:
        write_ranking(file, rows, count)
    ranking = [dict(zip(COLUMNS, row, strict=True)) for row in rows[:count]]
    return Ranking(model_name(settings.model), len(gini), ranking)


def _how_many(top: object, inputs: int) -> int:
    try:
        if top is None:
            return inputs
        is_share = str(top).endswith("%")
        if (
            count := math.ceil(parse_share(top) * inputs - 1e-9) if is_share else parse_count(top)
        ) > 0:
            return count
    except ValueError:
        pass
    raise InputError(f"--top cannot be {top!r}.", "Write a number from 1, or a share such as 5%.")
