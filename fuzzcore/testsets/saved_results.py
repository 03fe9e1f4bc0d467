"""The results of finished trainings, which let `adequacy --train` go on after an interruption."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fuzzcore.errors import RunError, log
from fuzzcore.util.files import atomic_write, state_folder


def digest_of(parts: Iterable[object]) -> str:
    """Return a digest of tensors, and of other values by their `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(f"{part.dtype}{tuple(part.shape)}".encode())
            digest.update(part.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            digest.update(repr(part).encode() + b"\0")
    return digest.hexdigest()


class SavedResults:
    """A folder with one small file for each result.

    The folder's name is a digest of all that the results depend on. So a changed run neither reads
    nor replaces the results of another, and two runs at once do each other no harm.
    """

    def __init__(self, depends_on: Iterable[object]) -> None:
        self.folder = state_folder() / "adequacy" / digest_of(depends_on)[:32]
        self._has_warned = False

    def get(self, name: str) -> Any:
        """Return a saved result, or None if it is missing or damaged."""
        try:
            return json.loads((self.folder / f"{name}.json").read_bytes())
        except (OSError, ValueError):
            return None

    def put(self, name: str, result: object) -> None:
        """Save a result. If that fails, warn, since the score can still be finished."""
        try:
            with atomic_write(self.folder / f"{name}.json") as file:
                file.write(json.dumps(result).encode())
        except RunError as error:
            if not self._has_warned:
                log.warning(f"{error.cause}\nThe run goes on, but could not be resumed.")
            self._has_warned = True
