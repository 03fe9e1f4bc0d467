"""Giving a model a table's rows in its own form: its order of columns, its text, its integers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from fuzzcore.errors import InputError, log
from fuzzcore.inputs.features import join_first
from fuzzcore.inputs.space import Space
from fuzzcore.inputs.text import positions_of
from fuzzcore.target.model import Model
from fuzzcore.target.wrapping import BlackBox

_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag
_NAMES_SHOWN = 30


def column_order(model: Model, space: Space, role: str) -> list[int] | None:
    """Return the position among the seeds' features of each column that the model takes by name.

    Return None if the model gets the rows as they are. Raise `InputError` if a column is missing.
    `role` is what messages call the model. For any but the target, it begins with the model's flag.
    """
    if not (model.columns and space.features):
        return None
    names = [feature.name for feature in space.features]
    positions = positions_of(model.columns, names)
    missing = [name for name, at in zip(model.columns, positions, strict=True) if at is None]
    if not missing:
        order = [position for position in positions if position is not None]
        return None if order == list(range(len(names))) else order
    if names == [f"x{column}" for column in range(len(names))]:
        return None
    # New seeds have the target's names. A stored campaign's may be those of an older model.
    if not role.startswith("--") and len(missing) == len(positions) == len(names):
        log.info(f"{role} has other names for all columns, so it gets them in the stored order.")
        return None
    raise InputError(
        f"{role} takes the column {join_first(missing, _NAMES_SHOWN)}, which the seeds lack.",
        f"Name a model that was fitted on their columns: {join_first(names, _NAMES_SHOWN)}.",
    )


def begins_with_embedding(module: nn.Module) -> bool:
    """Return whether the first layer that has weights looks its inputs up in a table."""
    first = next((m for m in module.modules() if list(m.parameters(recurse=False))), None)
    return isinstance(first, _EMBEDDINGS)


@contextmanager
def taking_rows(module: nn.Module, space: Space, role: str) -> Iterator[None]:
    """Within the block, let embeddings take whole floats, and tell an estimator the categories."""
    if isinstance(module, BlackBox) and module.named_inputs:
        module.named_inputs.use_numbering(space.features or (), role)
    with ExitStack() as stack:
        for layer in module.modules():
            if isinstance(layer, _EMBEDDINGS) and space.whole is not None:
                stack.enter_context(layer.register_forward_pre_hook(_as_indices))
        yield


def _as_indices(layer: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Return an embedding's arguments with whole floats as integers. Fractions stay, and fail."""
    indices = arguments[0] if arguments else None
    if isinstance(indices, Tensor) and indices.is_floating_point() and not indices.frac().any():
        return indices.long(), *arguments[1:]
    return None
