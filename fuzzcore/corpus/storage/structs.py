"""Reading many records of one stored dataclass quickly.

pydantic takes about ten times as long as msgspec to parse a record. Most of what remains is the
making of a frozen dataclass, so records that are only looked at stay msgspec's structs.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, fields
from typing import Any

import msgspec


def struct_like(cls: Any) -> type[msgspec.Struct]:
    """Return a frozen struct with the fields, stored keys, properties and methods of `cls`.

    `cls` is a stored dataclass with slots. The functions of `dataclasses` do not take the struct.
    """
    declared = []
    for each in fields(cls):
        defaults: Any = {"default": each.default, "default_factory": each.default_factory}
        defaults = {kind: value for kind, value in defaults.items() if value is not MISSING}
        declared.append(
            (each.name, each.type, msgspec.field(name=each.metadata["alias"], **defaults))
        )
    members = {
        name: member
        for name, member in vars(cls).items()
        if not name.startswith("__") and name not in cls.__slots__
    }
    return msgspec.defstruct(cls.__name__, declared, namespace=members, frozen=True, gc=False)


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the collector, which would go through a growing list of records again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
