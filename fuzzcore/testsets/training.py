"""The user's training function: loading it, and calling it so that the same call repeats."""

import hashlib
import inspect
import os
import random
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from fuzzcore.campaign.loading import model_name
from fuzzcore.errors import PLUGIN_ERRORS, InputError, describe, existing_file
from fuzzcore.registry.discovery import import_file
from fuzzcore.target.digests import code_digests
from fuzzcore.testsets.network_faults import Edit

CONTRACT = (
    "NAME(x, y, edit) must build a network, replace it with edit(network), train it on x and y, "
    "and return it."
)


@dataclass(frozen=True)
class TrainingFunction:
    """The function of --train."""

    function: Callable[[Tensor, Tensor, Edit], object]
    #: What messages call the function.
    name: str

    @classmethod
    def load(cls, source: object) -> "TrainingFunction":
        """Return the function `source`, or the one that it names as FILE.py:NAME."""
        name = model_name(source)
        function = _import(os.fspath(source)) if isinstance(source, str | os.PathLike) else source
        if isinstance(function, nn.Module) or not callable(function):
            raise InputError(f"--train {name} is not a function.", CONTRACT)
        try:
            inspect.signature(function).bind(None, None, None)
        except TypeError as error:
            cause = f"--train {name} does not take (x, y, edit): {error}."
            raise InputError(cause, CONTRACT) from None
        return cls(function, name)

    def code_digests(self) -> list[bytes]:
        """Return digests of the function's code, and of the user's files that it imports."""
        return code_digests(cast(nn.Module, self.function), None)  # This walks any object.

    def digest_of_values(self) -> str:
        """Return a digest of what the function holds besides its code, such as a closure's values.

        If they cannot be read, the result is random, so that no saved result is reused.
        """
        if ".py:" in self.name:  # The file is run afresh, so its code decides them.
            return ""
        try:
            return hashlib.sha256(cloudpickle.dumps(self.function)).hexdigest()
        except Exception:
            return uuid.uuid4().hex

    def __call__(self, x: Tensor, y: Tensor, edit: Edit, seed: int) -> nn.Module:
        """Train a network from this random seed. The function's exceptions are passed on."""
        with _seeded(seed, x.device), torch.enable_grad():
            network = self.function(x, y, edit)
        if not isinstance(network, nn.Module):
            kind = "None" if network is None else f"a {type(network).__name__}"
            raise InputError(f"{self.name} returned {kind}, and not a torch.nn.Module.", CONTRACT)
        return network


def _import(source: str) -> Any:
    """Run the file of FILE.py:NAME, and return its NAME."""
    file, _, name = (source, "", "") if source.endswith(".py") else source.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(
            f"--train {source} does not name a function.",
            "Write --train FILE.py:NAME, and pass the training data as --profile.",
        )
    path = existing_file(os.path.expanduser(file), "training file")  # noqa: PTH111
    try:
        module = import_file(path)
    except PLUGIN_ERRORS as error:
        raise InputError(
            f"cannot load the training file {file}. {describe(error)}",
            "Add --debug to see where that failed.",
        ) from error
    if not hasattr(module, name):
        own = inspect.getmembers(module, lambda each: inspect.getmodule(each) is module)
        raise InputError(
            f"{file} defines no '{name}'." if name else f"which function in {file} is meant?",
            f"Write --train {file}:NAME. It defines: {', '.join(dict(own)) or 'no function'}.",
        )
    return getattr(module, name)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of Python, NumPy and torch within the block, and restore them after."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type):
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
