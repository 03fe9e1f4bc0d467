"""A model from an object in Python: a module, a function that makes one, or a black box."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from fuzzcore.errors import InputError
from fuzzcore.inputs.classes import as_name
from fuzzcore.target.model import Model

_FORMS = (
    "Name a torch.nn.Module, a function of no arguments that returns one, "
    "or a function from a NumPy batch to scores or labels."
)


class BlackBox(nn.Module):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: Tensor) -> Any:
        return self.function(inputs.detach().cpu().contiguous().numpy())


def model_of(value: Any, name: str = "the model") -> Model:
    """`name` is for messages."""
    if not isinstance(value, nn.Module) and callable(value) and _needs(value, name) == 0:
        value = value()
    if isinstance(value, nn.Module):
        return Model(_unwrapped(value))
    estimator = getattr(value, "__self__", value)
    methods = (getattr(value, method, None) for method in ("predict_proba", "predict"))
    function = value if callable(value) else next(filter(callable, methods), None)
    if function is None:
        raise InputError(f"{name} is of the type {type(value).__name__}.", _FORMS)
    # scikit-learn's convention: its columns, and its answers, are those of `classes_`.
    classes = getattr(estimator, "classes_", None)
    names = list(map(as_name, classes.tolist())) if isinstance(classes, np.ndarray) else None
    if names and getattr(function, "__name__", "") == "predict":
        function = _naming(function)
    size = getattr(estimator, "n_features_in_", None)
    return Model(BlackBox(function), (size,) if size else None, black_box=True, classes=names)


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
