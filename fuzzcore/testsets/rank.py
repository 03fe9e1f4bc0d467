"""`fuzzcore rank`: ordering inputs so that those which the model may get wrong come first.

The order is by the Gini impurity of the model's class probabilities, as in DeepGini (Feng et al.
2020). It needs no labels, so it shows which inputs are worth labelling.

A ranking can be written as a CSV file. People type labels into that file, so it is replaced only
if that loses none of their work.
"""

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

from fuzzcore.campaign.harness import open_harness
from fuzzcore.campaign.loading import load_models, model_name
from fuzzcore.errors import InputError, RunError
from fuzzcore.registry.discovery import Registry
from fuzzcore.settings.declarations import Settings
from fuzzcore.settings.parsing import parse_for_command
from fuzzcore.util.csv import csv_bytes
from fuzzcore.util.files import atomic_write, edited_file_error, state_folder
from fuzzcore.util.parsing import parse_count, parse_share, positive_count
from fuzzcore.util.result import Result

COLUMNS = ("seed_index", "seed_name", "gini", "predicted", "label")


@dataclass(frozen=True)
class Ranking(Result):
    """The result of `rank`. Each attribute is a key of the JSON output."""

    #: The model's name.
    model: str
    #: The number of inputs that were ranked, including those that --top leaves out.
    inputs: int
    #: The inputs, with the model's least certain first. Each has the keys `seed_index`,
    #: `seed_name`, `gini`, `predicted` and `label`. The label is None if the inputs have none.
    ranking: list[dict[str, Any]] = field(repr=False)


def rank(
    flags: Mapping[str, Any],
    top: object = None,
    listeners: Sequence[object] = (),
    file: Path | None = None,
) -> Ranking:
    """Rank a test set, least certain first, and keep the `top` inputs: a count or a percentage.

    With `file`, also write those inputs as CSV. `listeners` are added as plugins.
    """
    settings = Settings(**parse_for_command("rank", flags))
    # Refuse a bad --top or file before the model is loaded, which may take long.
    _top_count(top, 1)
    if file:
        _read_earlier_ranking(file)
    models = load_models(Registry([*settings.plugin, *listeners]), settings)
    with open_harness(settings, models, only_measures=True) as harness:
        task, seeds, table = harness.setup.task_plugin, harness.setup.seeds, harness.table
        probabilities = task.probabilities(table.scores)
        gives_labels = harness.target.traits.gives_labels
        if probabilities is None or gives_labels or not task.has_classes:
            problem = "returns bare labels" if gives_labels else f"has the task {task.name}"
            raise InputError(
                f"ranking needs a score for each class, and the model {problem}.",
                "Name a classifier that returns logits or probabilities.",
            )
    # The impurity is the sum of p(1 - p). For the top class, 1 - p would round to 0, so it is taken
    # as the sum of the other classes.
    ascending = np.sort(probabilities, 1)
    others = ascending[:, :-1]
    gini = np.nan_to_num((others * (1 - others)).sum(1) + ascending[:, -1] * others.sum(1), nan=1.0)
    predicted = seeds.scores.argmax(1).where(task.is_finite(seeds.scores), -1).tolist()
    rows = [
        (
            int(table.rows[seed]),
            table.name(seed),
            float(gini[seed]),
            predicted[seed],
            int(table.labels[seed]) if seeds.labelled else None,
        )
        for seed in np.argsort(-gini, kind="stable").tolist()
    ]
    count = _top_count(top, len(rows))
    if file:
        _write_ranking(file, rows, count)
    ranking = [dict(zip(COLUMNS, row, strict=True)) for row in rows[:count]]
    return Ranking(model_name(settings.model), len(rows), ranking)


def _top_count(top: object, inputs: int) -> int:
    """Return how many of the inputs --top asks for. It may be a count or a percentage."""

    def parse(value: object) -> int:
        is_share = str(value).endswith("%")
        return math.ceil(parse_share(value) * inputs - 1e-9) if is_share else parse_count(value)

    hint = "Write a number from 1, or a share such as 5%."
    return inputs if top is None else positive_count("top", top, parse, hint)


def _read_earlier_ranking(path: Path) -> list[list[str]]:
    """Return the rows of the ranking at `path`, if any. Raise if another kind of file is there."""
    if not path.exists():
        return []
    with suppress(OSError, ValueError, csv.Error):
        if path.is_file():
            header, *rows = _parse_csv(path.read_bytes()) or [list(COLUMNS)]
            if tuple(header) == COLUMNS:
                return rows
    raise InputError(
        f"{path} exists, and is not an earlier ranking as fuzzcore wrote it.",
        "Name another, or delete it first.",
    )


def _write_ranking(path: Path, rows: Sequence[Sequence[object]], count: int) -> None:
    """Write the first `count` rows as CSV. Raise if that would overwrite the user's edits.

    `rows` must have every input, so that each row of the old file can be compared with its new one.
    """
    old_rows = _read_earlier_ranking(path)
    # A label that the user typed looks like a label that came with the seeds, so a checksum is
    # needed to notice an edit. A CSV file has no place for a checksum, so it is kept in the user's
    # state folder.
    checksum_file = state_folder() / "rankings" / _checksum(bytes(path.resolve())).decode()
    is_known = os.path.isfile(checksum_file)  # noqa: PTH113 (Path.is_file may raise)
    if old_rows and not (is_known and checksum_file.read_bytes() == _checksum(path.read_bytes())):
        new_rows = {row[0]: row for row in _parse_csv(csv_bytes(COLUMNS, rows))}
        for row in old_rows:
            if not _is_replaceable(row, new_rows.get(row[0]), is_edited=is_known):
                raise edited_file_error(
                    path, f"its row '{','.join(row)}' has a label or a change of yours"
                )
    data = csv_bytes(COLUMNS, rows[:count])
    with atomic_write(path) as file:
        file.write(data)
    with suppress(RunError), atomic_write(checksum_file) as file:
        file.write(_checksum(data))


def _is_replaceable(old: list[str], new: list[str] | None, is_edited: bool) -> bool:
    """Return whether a row of an earlier ranking holds nothing that the user has typed.

    Args:
        old: The row in the file.
        new: The same input's row in the new ranking, if that has the input.
        is_edited: Whether the file is known to have changed since fuzzcore wrote it.
    """
    try:
        index, name, gini, predicted, label = old
        int(index), float(gini), int(predicted)
    except ValueError:
        return False
    if label and (new is None or [name, label] != [new[1], new[4]]):
        return False
    if is_edited or (new is not None and gini == new[2]):
        return new is not None and old[:4] == new[:4]
    return True  # The row may be another model's, with another `gini` and `predicted`.


def _parse_csv(data: bytes) -> list[list[str]]:
    """Return the rows of a CSV file that are not blank."""
    return list(filter(any, csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""))))


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
