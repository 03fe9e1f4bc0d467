"""A model from an object in Python: a module, a function that makes one, or a black box."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fuzzcore.errors import InputError
from fuzzcore.inputs.classes import as_name
from fuzzcore.target.calls import WatchedCall, aborts_as_errors
from fuzzcore.target.estimator import Estimator
from fuzzcore.target.model import Model

_METHODS = "predict_proba", "predict"
#: The modules of the tree models that convert their inputs to float32.
_FLOAT32_ESTIMATORS = (
    "sklearn.tree.",
    "sklearn.ensemble._forest",
    "sklearn.ensemble._gb",
    "xgboost.",
)
_FORMS = (
    "Name a torch.nn.Module, a function of no arguments that returns one, "
    "or a function from a NumPy batch to scores or labels."
)


class BlackBox(nn.Module):
    def __init__(self, function: Callable[[Any], Any], rounds_inputs: bool = False) -> None:
        super().__init__()
        self.function = function
        #: Whether it is known to round its inputs to float32 itself.
        self.rounds_inputs = rounds_inputs

    def forward(self, inputs: Tensor) -> Any:
        return self.function(inputs.detach().cpu().contiguous().numpy())


def model_of(value: Any, name: str = "the model") -> Model:
    """`name` is for messages."""
    if not isinstance(value, nn.Module) and callable(value) and _needs(value, name) == 0:
        with aborts_as_errors(), WatchedCall(name, is_loading=True):
            value = value()
    if isinstance(value, nn.Module):
        return Model(_unwrapped(value))
    estimator = getattr(value, "__self__", value)
    methods = (getattr(value, method, None) for method in _METHODS)
    function = value if callable(value) else next(filter(callable, methods), None)
    if function is None:
        raise InputError(f"{name} is of the type {type(value).__name__}.", _FORMS)
    # scikit-learn's convention: its columns, and its answers, are those of `classes_`.
    classes = getattr(estimator, "classes_", None)
    names = list(map(as_name, classes.tolist())) if isinstance(classes, np.ndarray) else None
    if names and getattr(function, "__name__", "") == "predict":
        function = _naming(function)
    elif not callable(value) and all(callable(getattr(value, m, None)) for m in _METHODS):
        function = Estimator(value, names)
    size = getattr(estimator, "n_features_in_", None)
    module = BlackBox(function, type(estimator).__module__.startswith(_FLOAT32_ESTIMATORS))
    return Model(module, (size,) if size else None, black_box=True, classes=names)


def takes_float32(module: nn.Module) -> bool:
    """Whether the module is known to compute in float32, or in a coarser type."""
    if isinstance(module, BlackBox):
        return module.rounds_inputs
    tensors = [*module.parameters(), *module.buffers()]
    types = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    is_quantised = any(type(m).__module__.startswith("torch.ao.") for m in module.modules())
    return torch.float64 not in types and bool(types or is_quantised)


def _naming(predict: Callable[[Any], Any]) -> Callable[[Any], list[str]]:
    return lambda inputs: list(map(as_name, predict(inputs).tolist()))


def _needs(function: Callable[..., Any], name: str) -> int:
    """Its arguments: 0 for what makes a model, and 1 for a black box."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # written in C
        return 1
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    is_class, problem = inspect.isclass(function), None
    passes_all_on = kinds[:1] == [inspect.Parameter.VAR_POSITIONAL]
    for count in (0,) if is_class else (1,) if passes_all_on else (0, 1):
        try:
            signature.bind(*[None] * count)
        except TypeError as error:
            problem = problem or error
        else:
            return count
    raise InputError(f"{name} needs arguments ({problem}).", _FORMS)


def _unwrapped(module: nn.Module) -> nn.Module:
    """Without what spreads it over devices or compiles it: both would hide its layers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else _unwrapped(inner)
