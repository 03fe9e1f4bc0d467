"""The built-in components, offered through the same entry point and hooks as any other plugin."""

from collections.abc import Callable
from importlib.resources import files
from importlib.resources.abc import Traversable

import fuzzcore
from fuzzcore_plugins.loaders.huggingface import HuggingFace
from fuzzcore_plugins.loaders.nnet import NNetFile
from fuzzcore_plugins.loaders.onnx import OnnxFile
from fuzzcore_plugins.loaders.python import PythonFile, PythonModule
from fuzzcore_plugins.loaders.saved import OtherFile, TorchFile
from fuzzcore_plugins.loaders.timm import Timm
from fuzzcore_plugins.mutators.deepxplore import DeepXplore
from fuzzcore_plugins.mutators.gradient import Gradient
from fuzzcore_plugins.mutators.libraries.art import Art
from fuzzcore_plugins.mutators.libraries.foolbox import Foolbox
from fuzzcore_plugins.mutators.patch import Crossover, Patch, Splice
from fuzzcore_plugins.mutators.sampling import Box, Jitter, Sphere
from fuzzcore_plugins.mutators.transfer.mutator import METHODS, Transfer
from fuzzcore_plugins.mutators.transformations import affine, damage, filters, light, weather
from fuzzcore_plugins.mutators.transformations.chain import Chain
from fuzzcore_plugins.mutators.transformations.reflect import Reflect
from fuzzcore_plugins.oracles.adjacency import Adjacency
from fuzzcore_plugins.oracles.differential import Differential
from fuzzcore_plugins.oracles.label import ByTask, Label
from fuzzcore_plugins.oracles.metamorphic import Metamorphic
from fuzzcore_plugins.oracles.nonfinite import NonFinite
from fuzzcore_plugins.readers.arrays import IdxFile, NpyFile, NpzFile
from fuzzcore_plugins.readers.folder import Folder
from fuzzcore_plugins.readers.tables.reader import CsvFile
from fuzzcore_plugins.schedulers.baselines import Falling, Recent, Stack, Uniform
from fuzzcore_plugins.schedulers.promising import Promising
from fuzzcore_plugins.tasks.classification import Classification
from fuzzcore_plugins.tasks.regression import Regression
from fuzzcore_plugins.trackers import neurons, pairs
from fuzzcore_plugins.trackers.covariance import Covariance
from fuzzcore_plugins.trackers.margin import Margin
from fuzzcore_plugins.trackers.nearest import Nearest


@fuzzcore.hookimpl
def fuzzcore_mutators() -> dict[str, Callable[..., fuzzcore.Mutator]]:
    return {
        "sphere": Sphere,
        "gradient": Gradient,
        "patch": Patch,
        "splice": Splice,
        "crossover": Crossover,
        "jitter": Jitter,
        "box": Box,
        "translate": affine.Translate,
        "scale": affine.Scale,
        "shear": affine.Shear,
        "rotate": affine.Rotate,
        "reflect": Reflect,
        "brightness": light.Brightness,
        "contrast": light.Contrast,
        "blur": filters.Blur,
        "median": filters.Median,
        "erode": filters.Erode,
        "dilate": filters.Dilate,
        "motion": filters.Motion,
        "jpeg": filters.Jpeg,
        "occlude": damage.Occlude,
        "noise": damage.Noise,
        "pixels": damage.Pixels,
        "fog": weather.Fog,
        "rain": weather.Rain,
        "chain": Chain,
        "deepxplore": DeepXplore,
        "transfer": Transfer,
        **METHODS,
        "foolbox": Foolbox,
        "art": Art,
    }


@fuzzcore.hookimpl
def fuzzcore_oracles() -> dict[str, Callable[..., fuzzcore.Oracle]]:
    return {
        "label": Label,
        "adjacency": Adjacency,
        "metamorphic": Metamorphic,
        "differential": Differential,
        "nonfinite": NonFinite,
        "task": ByTask,
    }


@fuzzcore.hookimpl
def fuzzcore_tasks() -> dict[str, Callable[..., fuzzcore.Task]]:
    # Tasks are asked from last to first whether they recognise the labels. Classification
    # recognises any labels, so it is listed first, as the fallback.
    return {"classification": Classification, "regression": Regression}


@fuzzcore.hookimpl
def fuzzcore_schedulers() -> dict[str, Callable[..., fuzzcore.Scheduler]]:
    return {
        "promising": Promising,
        "uniform": Uniform,
        "falling": Falling,
        "recent": Recent,
        "stack": Stack,
    }


@fuzzcore.hookimpl
def fuzzcore_trackers() -> dict[str, Callable[..., fuzzcore.Tracker]]:
    return {
        "nc": neurons.NeuronCoverage,
        "kmnc": neurons.Sections,
        "nbc": neurons.Boundaries,
        "snac": neurons.StrongActivations,
        "tknc": neurons.TopNeurons,
        "nlc": Covariance,
        "ss": pairs.sign_sign,
        "sv": pairs.sign_value,
        "ds": pairs.distance_sign,
        "dv": pairs.distance_value,
        "nearest": Nearest,
        "margin": Margin,
    }


@fuzzcore.hookimpl
def fuzzcore_presets() -> dict[str, Traversable]:
    names = ("guided", "mul2", "deeptest", "deephunter", "deepxplore", "tensorfuzz", "taefuzz")
    return {name: files(__name__) / "presets" / f"{name}.toml" for name in names}


@fuzzcore.hookimpl
def fuzzcore_loaders() -> dict[str, fuzzcore.Loader]:
    # Loaders are asked from last to first whether they accept a source. So a specific form, such as
    # hf:NAME, is listed after the general form that also fits it, such as PACKAGE.MODULE:NAME.
    return {
        "other": OtherFile(),
        "module": PythonModule(),
        "python": PythonFile(),
        "onnx": OnnxFile(),
        "nnet": NNetFile(),
        "torch": TorchFile(),
        "hf": HuggingFace(),
        "timm": Timm(),
    }


@fuzzcore.hookimpl
def fuzzcore_readers() -> dict[str, fuzzcore.Reader]:
    return {
        "npz": NpzFile(),
        "npy": NpyFile(),
        "idx": IdxFile(),
        "csv": CsvFile(),
        "folder": Folder(CsvFile()),
    }
