"""The columns that group the seeds stay with their seeds through every change to a corpus."""

from dataclasses import replace

import numpy as np
import pytest

import fuzzcore
from fuzzcore.corpus.schema.seeds import StoredSeeds
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from support import DENSE, LENET, digits

X, Y = digits()


def cameras(rows):
    return [f"c{row}" for row in rows]


def saved(rows, **columns):
    np.savez("seeds.npz", x=X[rows], y=Y[rows], **columns)
    return "seeds.npz"


def start(corpus, rows, **columns):
    seeds = saved(rows, patient=["private"] * len(rows), **columns)
    fuzzcore.conditions(DENSE, seeds, corpus=corpus, mutator="fog", by=list(columns))


def state_of(corpus):
    with snapshot(fuzzcore.open(corpus).path) as records:
        return CorpusState.read(records)


def groups_of(corpus):
    return state_of(corpus).table.groups


def test_groups_survive_changes_and_copies(cli):
    start("c", range(12), camera=cameras(range(12)))
    for *command, result in [
        ("drop", "c", 3, "c"),
        ("resume", "c", "--new-model", "--model", LENET, "--samples", 100, "c"),
        ("pack", "c", "-o", "c.pack", "c.pack"),
        ("check", "c", "--salvage", "saved", "saved"),
    ]:
        assert cli(*command).code == 0, command
        assert groups_of(result) == {"camera": cameras(range(12))}, command


def test_added_seeds_bring_their_groups_or_a_warning(cli):
    start("c", range(12), camera=cameras(range(12)), site=["a"] * 12)
    rows = [5, 20, 20, 21]
    result = cli("add", "c", saved(rows, Camera=cameras(rows)))
    assert "has no column 'site'" in result.err
    assert "no column 'camera'" not in result.err
    expected = {"camera": cameras([*range(12), 20, 21]), "site": ["a"] * 12 + ["", ""]}
    assert groups_of("c") == expected


def test_a_merge_unites_the_columns_seed_by_seed():
    later = [14, 11, 13, 10, 12, 9, *range(15, 21)]
    start("a", range(12), camera=[*cameras(range(11)), ""])
    start("b", later, Camera=[f"b{row}" for row in later], site=later)
    fuzzcore.merge(["a", "b"], "both")
    rows = [*range(12), 14, 13, 12, *range(15, 21)]
    np.testing.assert_array_equal(state_of("both").seeds[:, 0], X[rows])
    assert groups_of("both") == {
        "camera": [f"c{row}" if row < 11 else f"b{row}" for row in rows],
        "site": [str(row) if row in later else "" for row in rows],
    }


@pytest.mark.parametrize("groups", [{"camera": ["a"]}, {"camera": [1] * 12}, ["a"] * 12])
def test_stored_groups_are_checked(groups):
    start("c", range(12), camera=cameras(range(12)))
    state = state_of("c")
    record = state.table.records(state.header, 8)["seeds"]
    assert StoredSeeds(record, state.header).table.groups == state.table.groups
    with pytest.raises(ValueError):  # noqa: PT011
        StoredSeeds(replace(record, meta=record.meta | {"groups": groups}), state.header)
