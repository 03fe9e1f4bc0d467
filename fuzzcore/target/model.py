"""A loaded model, and how to tell whether it is the same one as before."""

import contextlib
import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fuzzcore.errors import InputError, ModelError
from fuzzcore.inputs.classes import as_name
from fuzzcore.inputs.features import Feature
from fuzzcore.inputs.images import Fit
from fuzzcore.target.calls import WatchedCall, abort, aborts_as_errors
from fuzzcore.target.digests import code_digests

#: None stands for a free dimension.
Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Model:
    """What a loader returns."""

    #: Maps a batch of inputs to scores, values or labels.
    module: nn.Module
    #: One input's shape, if the source declares it.
    input_shape: Shape | None = None
    #: The file that defines the model.
    file: Path | None = None
    #: Whether a row's scores are known to depend on that row alone: no chance, no state and no
    #: batch-mates. Otherwise a failure is run a second time before it is stored.
    repeatable: bool = False
    _: KW_ONLY
    #: Whether it has neither gradients nor layers to see.
    black_box: bool = False
    #: Its own preprocessing and class names. The user's flags take their place.
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    fit: Fit = field(default_factory=Fit)
    classes: Sequence[str] | None = None
    #: Its features, where it knows their bounds.
    features: Sequence[Feature] | None = None

    @property
    def takes_channels_last(self) -> bool:
        shape = self.input_shape or ()
        return len(shape) == 3 and shape[2] in (1, 3, 4) and shape[0] not in (1, 3, 4)

    def likely_shape(self) -> Shape | None:
        """One input's shape, channels first: as it is declared, or as the first layer suggests."""
        if (shape := self.input_shape) is not None:
            return (shape[2], *shape[:2]) if self.takes_channels_last else shape
        first = next((m for m in self.module.modules() if list(m.parameters(recurse=False))), None)
        if isinstance(first, nn.Conv2d):
            return first.in_channels, None, None
        return (first.in_features,) if isinstance(first, nn.Linear) else None


class Loader(ABC):
    """One form of MODEL."""

    #: How the form is written, for messages: "FILE.onnx".
    form: str

    @abstractmethod
    def accepts(self, source: str) -> bool:
        """Whether `source` is written in this form. The file need not exist."""

    @abstractmethod
    def load(self, source: str) -> Model:
        """Load the model, or raise `InputError`."""

    def load_for(self, source: str, weights: Mapping[str, Any]) -> Model:
        """The same, in sizes that fit this state dict, which is then loaded into it."""
        return self.load(source)


def weights_digest(model: Model) -> str:
    """The same for equal weights, whatever their device, memory layout and names."""
    digest = hashlib.sha256()
    for value in model.module.state_dict().values():
        # A quantised layer keeps its weights in a tuple.
        for tensor in filter(torch.is_tensor, value if isinstance(value, tuple) else [value]):
            plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
            digest.update(f"{plain.dtype}{tuple(plain.shape)}".encode())
            digest.update(plain.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def definition_digest(model: Model) -> str:
    """Changes when the model's layers or any of its code do. Harmless edits change it too."""
    digest = hashlib.sha256(repr(model.module).encode())
    if model.file:
        with model.file.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    for layer_type in dict.fromkeys(type(layer) for layer in model.module.modules()):
        if not layer_type.__module__.startswith("torch."):
            with contextlib.suppress(OSError, TypeError):  # typed at a prompt, or compiled
                digest.update(inspect.getsource(layer_type.forward).encode())
    digest.update(b"".join(code_digests(model.module, model.file)))
    return digest.hexdigest()


#: The most by which a corrected class leads. It is small, so that the search sees the margin go on
#: falling beyond the point where `predict_proba` alone would change class.
_LEAD = 0.008
_EITHER = "Name its `predict` or its `predict_proba` as the model, as in model.py:clf.predict."


class Estimator:
    """A threshold, a cost matrix or an SVM's own boundary can overrule the likeliest class."""

    def __init__(self, estimator: Any, classes: Sequence[str] | None) -> None:
        self._estimator, self._has_classes = estimator, bool(classes)
        self._columns = {name: column for column, name in enumerate(classes or ())}
        #: Whether some oracle judges the class, and whether some oracle judges the probabilities.
        self.class_is_judged, self.scores_are_judged = True, False

    def __call__(self, inputs: NDArray[np.float32]) -> Any:
        # Each method gets its own copy, since a pipeline may work in place.
        returned = self._estimator.predict_proba(inputs.copy())
        if not (self.class_is_judged and (shares := _as_table(returned, len(inputs))) is not None):
            return returned
        is_single = shares.shape[1] == 1
        shares = np.c_[1 - shares, shares] if is_single else shares
        answers, top = np.asarray(self._estimator.predict(inputs)), shares.argmax(1)
        if (columns := self._as_columns(answers, top, shares.shape[1])) is None:
            return returned
        if not len(rows := np.flatnonzero((columns != top) & np.isfinite(shares).all(1))):
            return returned
        if self.scores_are_judged:
            raise _refusal(
                "the model's `predict` is not the class with the highest `predict_proba`, "
                "so its class and its scores cannot be judged in one campaign."
            )
        shares[rows] = _led_by(shares[rows], columns[rows])
        return shares[:, 1:] if is_single else shares

    def _as_columns(
        self, answers: NDArray[Any], top: NDArray[np.int64], width: int
    ) -> NDArray[np.int64] | None:
        """The column of each answer, or None if `predict` returns scores and no classes."""
        if answers.size != len(top):
            return None
        distinct, places = np.unique(answers.ravel(), return_inverse=True)
        if not self._has_classes and distinct.dtype.kind in "buif":
            if (distinct % 1).any():
                return None
            if not self._columns and distinct.min() >= 0 and distinct.max() < width:
                return distinct.astype(np.int64)[places]
        names = [as_name(answer) for answer in distinct.tolist()]
        if not self._has_classes:  # a name's column is then known only while the two agree
            for place, name in enumerate(names):
                self._columns.setdefault(name, int(top[places == place][0]))
        if unknown := [name for name in names if self._columns.get(name, width) >= width]:
            raise _refusal(f"the model predicts '{unknown[0]}', which has no probability.")
        columns = np.array([self._columns[name] for name in names])[places]
        is_shared = len(set(self._columns.values())) < len(self._columns)
        if not self._has_classes and (is_shared or (columns != top).any()):
            raise _refusal(
                "the model's `predict` is not the class with the highest `predict_proba`, "
                "and it has no `classes_` to say which column each class has."
            )
        return np.asarray(columns)


def _as_table(returned: Any, rows: int) -> NDArray[np.float32] | None:
    """A copy as `[rows, classes]`, if it is one table of numbers."""
    try:
        shares = np.array(returned, np.float32)
    except (TypeError, ValueError):
        return None
    return shares.reshape(rows, -1) if shares.ndim in (1, 2) and len(shares) == rows else None


def _led_by(shares: NDArray[np.float32], columns: NDArray[np.int64]) -> NDArray[np.float32]:
    """Each row moved towards certainty of its column, until that column just leads."""
    rows = np.arange(len(shares))
    gaps = shares.max(1) - shares[rows, columns]
    weights = (gaps + _LEAD * (2 - gaps.clip(max=1)) / 2) / (1 + gaps)
    moved: NDArray[np.float32] = shares * (1 - weights[:, None])
    moved[rows, columns] += weights
    return moved


def _refusal(cause: str) -> BaseException:
    """An ordinary exception from within the model's call would become a finding."""
    return abort(ModelError(cause, _EITHER))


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
