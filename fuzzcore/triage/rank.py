"""DeepGini: inputs in the order of how likely the model is to be wrong."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fuzzcore.campaign.groups import TEST_SET
from fuzzcore.campaign.opening import opening
from fuzzcore.campaign.settings import Settings, only
from fuzzcore.campaign.sources import model_name
from fuzzcore.engine.examiner import classes_of
from fuzzcore.errors import InputError
from fuzzcore.quality.confidence import probabilities
from fuzzcore.registry.discovery import Registry
from fuzzcore.result import Result
from fuzzcore.triage.ranking_file import COLUMNS, require_ranking, write_ranking
from fuzzcore.units import parse_count, parse_share


@dataclass(frozen=True)
class Ranking(Result):
    model: str
    inputs: int
    #: The most doubtful first. `label` is None without labels.
    ranking: list[dict[str, Any]] = field(repr=False)


def rank(
    flags: Mapping[str, Any],
    top: object = None,
    watchers: Sequence[object] = (),
    file: Path | None = None,
) -> Ranking:
    settings = Settings(**only("rank", TEST_SET, flags))
    _how_many(top, 1)
    if file:
        require_ranking(file)
    with opening(Registry([*settings.plugin, *watchers]), settings) as opened:
        seeds, table = opened.setup.seeds, opened.table
        if seeds.task != "classification" or opened.target.gives_labels:
            what = "returns bare labels" if opened.target.gives_labels else "is a regression"
            raise InputError(
                f"ranking needs a score for each class, and the model {what}.",
                "Name a classifier that returns logits or probabilities.",
            )
    shares = probabilities(table.scores, table.scores)
    # As the sum of p(1 - p), with the top class's 1 - p from the others: that does not round to 0.
    shares = np.sort(shares, 1)
    rest = shares[:, :-1]
    gini = np.nan_to_num((rest * (1 - rest)).sum(1) + shares[:, -1] * rest.sum(1), nan=1.0)
    order, count = np.argsort(-gini, kind="stable").tolist(), _how_many(top, len(gini))
    predicted = classes_of(seeds.scores).tolist()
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
