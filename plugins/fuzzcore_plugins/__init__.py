"""The built-in components. They enter by the same entry point and hooks as anyone's."""

from collections.abc import Callable
from importlib.resources import files
from importlib.resources.abc import Traversable

import fuzzcore
from fuzzcore_plugins.loaders.onnx import OnnxFile
from fuzzcore_plugins.loaders.python_file import PythonFile
from fuzzcore_plugins.mutators.sphere import Sphere
from fuzzcore_plugins.oracles.adjacency import Adjacency
from fuzzcore_plugins.oracles.label import Label
from fuzzcore_plugins.readers.npz import NpzFile
from fuzzcore_plugins.schedulers.uniform import Uniform


@fuzzcore.hookimpl
def fuzzcore_mutators() -> dict[str, Callable[..., fuzzcore.Mutator]]:
    return {"sphere": Sphere}


@fuzzcore.hookimpl
def fuzzcore_oracles() -> dict[str, Callable[..., fuzzcore.Oracle]]:
    return {"label": Label, "adjacency": Adjacency}


@fuzzcore.hookimpl
def fuzzcore_schedulers() -> dict[str, Callable[..., fuzzcore.Scheduler]]:
    return {"uniform": Uniform}


@fuzzcore.hookimpl
def fuzzcore_presets() -> dict[str, Traversable]:
    return {"mul2": files(__name__) / "presets" / "mul2.toml"}


@fuzzcore.hookimpl
def fuzzcore_loaders() -> dict[str, fuzzcore.Loader]:
    return {"onnx": OnnxFile(), "python": PythonFile()}


@fuzzcore.hookimpl
def fuzzcore_readers() -> dict[str, fuzzcore.Reader]:
    return {"npz": NpzFile()}
