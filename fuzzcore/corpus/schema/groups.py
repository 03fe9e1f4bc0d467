"""The columns that group the seeds as they are stored, and how they follow their seeds."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from fuzzcore.inputs.text import plain

#: For each column, one text for each seed. The text is empty if the seed's value is unknown.
Groups = dict[str, list[str]]


def groups_at(groups: Groups, ids: NDArray[Any] | Sequence[int]) -> Groups:
    """Return the groups of only these seeds."""
    return {name: [cells[seed] for seed in ids] for name, cells in groups.items()}


def filled(ours: Groups, count: int, theirs: Groups, places: Sequence[int]) -> Groups:
    """Return the columns of both for `count` seeds, with `theirs` filling the gaps in `ours`.

    `ours` are those of the first seeds. `places` says which seed each row of `theirs` is.
    """
    united = {name: cells + [""] * (count - len(cells)) for name, cells in ours.items()}
    # Two campaigns may spell one column differently. The first spelling is kept.
    spellings = {plain(name): name for name in ours if name not in theirs}
    for name, cells in theirs.items():
        title = name if name in ours else spellings.pop(plain(name), name)
        column = united.setdefault(title, [""] * count)
        for place, cell in zip(places, cells, strict=True):
            column[place] = column[place] or cell
    return united
