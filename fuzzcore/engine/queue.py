"""The inputs from which mutants are made."""

from torch import Tensor


class Queue:
    """One entry for each seed that the model gets right."""

    def __init__(self, seed_ids: Tensor) -> None:
        self._seed_ids = seed_ids

    def __len__(self) -> int:
        return len(self._seed_ids)

    def seed_ids(self, entries: Tensor) -> Tensor:
        """The seed that each of these entries comes from, as a position in `setup.seeds`."""
        return self._seed_ids[entries]
