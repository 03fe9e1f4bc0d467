"""Wrapping a Python object as a `Model`: a torch module, an estimator or a NumPy function."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fuzzcore.errors import InputError, ModelError
from fuzzcore.inputs.classes import as_name
from fuzzcore.target.calls import WatchedCall, abort, aborts_as_errors
from fuzzcore.target.estimator_columns import NamedInputs, column_names
from fuzzcore.target.model import Model

#: The Python modules of the tree models that convert their inputs to float32.
_FLOAT32_ESTIMATORS = (
    "sklearn.tree.",
    "sklearn.ensemble._forest",
    "sklearn.ensemble._gb",
    "xgboost.",
)
_FORMS_HINT = (
    "Name a torch.nn.Module, a function of no arguments that returns one, "
    "or a function from a NumPy batch to scores or labels."
)
ONE_INPUT_HINT = (
    "A model gets one input, the batch of seeds. Wrap it in a module or a function that supplies "
    "the other arguments."
)
#: The largest margin that `_move_to_top` gives a class. It is small, so that the search sees the
#: margin go on falling beyond the point where `predict_proba` alone would change class.
_MAX_MARGIN = 0.008
#: The probabilities of one class among many add up to 1 within this.
_SUM_ERROR = 0.02
#: Rounding may decide on which side of 0.5 a probability lies, if it is this near.
_TIE = 1e-5


def model_of(value: Any, name: str = "the model") -> Model:
    """Wrap a torch module, an estimator or a NumPy function as a `Model`.

    Args:
        value: One of these, or a class or function of no arguments that returns one of these:
            a `torch.nn.Module`; an estimator with `predict_proba` or `predict`, as in scikit-learn;
            a function from a float32 array `[rows, ...]` to scores `[rows, outputs]` or to labels
            `[rows]`.
        name: What error messages call the value.

    Returns:
        The model, which is a black box unless the value is a torch module.

    Raises:
        InputError: If the value is none of those things, or needs more arguments.
    """
    if not isinstance(value, nn.Module) and callable(value) and _is_factory(value, name):
        with aborts_as_errors(), WatchedCall(name, is_loading=True):
            value = value()
    if isinstance(value, nn.Module):
        return Model(_unwrap(value))
    estimator = getattr(value, "__self__", value)
    methods = [getattr(value, method, None) for method in ("predict_proba", "predict")]
    function = next(filter(callable, [value, *methods]), None)
    if function is None:
        raise InputError(f"{name} is of the type {type(value).__name__}.", _FORMS_HINT)
    # In scikit-learn, `classes_` names the columns of `predict_proba` and the results of `predict`.
    classes = getattr(estimator, "classes_", None)
    names = list(map(as_name, classes.tolist())) if isinstance(classes, np.ndarray) else None
    fitted_on = column_names(estimator)
    named_inputs = NamedInputs(estimator, fitted_on) if fitted_on else None
    columns = named_inputs.columns if named_inputs else None
    is_predict = getattr(function, "__name__", "") == "predict"
    has_both = not callable(value) and all(map(callable, methods))
    wrap = named_inputs.wrap if named_inputs else lambda method: method
    if names and is_predict:
        function = _returning_names(wrap(function))
    elif has_both:
        function = Estimator(wrap(value.predict_proba), wrap(value.predict), names)
    else:
        function = wrap(function)
    size = len(columns) if columns else getattr(estimator, "n_features_in_", None)
    rounds_inputs = type(estimator).__module__.startswith(_FLOAT32_ESTIMATORS)
    return Model(
        BlackBox(function, rounds_inputs, named_inputs),
        (size,) if size else None,
        black_box=True,
        classes=names,
        columns=columns,
        features=named_inputs.features() if named_inputs else None,
    )


def _is_factory(function: Callable[..., Any], name: str) -> bool:
    """Return True if the function builds a model from no arguments, and False if it takes a batch.

    Raises:
        InputError: If it needs more arguments than that.
    """
    try:
        signature = inspect.signature(function)
    except ValueError:  # A function that is written in C may have no signature.
        return False
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    counts, errors = [0, 1], []
    if inspect.isclass(function):
        counts = [0]
    elif kinds[:1] == [inspect.Parameter.VAR_POSITIONAL]:  # A wrapper passes the batch on.
        counts = [1]
    for count in counts:
        try:
            signature.bind(*[None] * count)
            return count == 0
        except TypeError as error:
            errors.append(error)
    raise InputError(f"{name} needs arguments ({errors[0]}).", f"{_FORMS_HINT} {ONE_INPUT_HINT}")


def _unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside `DataParallel` or `torch.compile`, which would hide its layers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else _unwrap(inner)


def _returning_names(predict: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap `predict` to return class names, so that the class 7 is not taken for column 7."""

    def named(inputs: Any) -> Any:
        answers = predict(inputs)
        are_tags = answers.ndim == 2 and answers.shape[1] > 1
        return answers if are_tags else list(map(as_name, answers.tolist()))

    return named


class BlackBox(nn.Module):
    """A torch module that calls a NumPy function.

    Do not rename this class or edit `forward`, not even a comment there. Both are hashed into the
    model's digest, so existing corpora would lose their proofs.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        rounds_inputs: bool = False,
        named_inputs: NamedInputs | None = None,
    ) -> None:
        super().__init__()
        self.function = function
        #: Whether the function is known to round its inputs to float32 itself.
        self.rounds_inputs = rounds_inputs
        #: What `function` makes its data frames with, if it is an estimator with named columns.
        self.named_inputs = named_inputs

    def forward(self, inputs: Tensor) -> Any:
        return self.function(inputs.detach().cpu().contiguous().numpy())


def takes_float32(module: nn.Module) -> bool:
    """Return whether the module is known to compute in float32, or in a coarser type."""
    if isinstance(module, BlackBox):
        return module.rounds_inputs
    tensors = [*module.parameters(), *module.buffers()]
    types = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    is_quantised = any(type(m).__module__.startswith("torch.ao.") for m in module.modules())
    return torch.float64 not in types and bool(types or is_quantised)


class Estimator:
    """Calls an estimator's `predict_proba`, and makes the class that `predict` gives the likeliest.

    The two methods can disagree, because of a tuned threshold, a cost matrix or an SVM's boundary.
    """

    def __init__(
        self,
        predict_proba: Callable[[Any], Any],
        predict: Callable[[Any], Any],
        classes: Sequence[str] | None,
    ) -> None:
        self._predict_proba, self._predict = predict_proba, predict
        self._has_class_names = bool(classes)
        #: The column of each class name. Without `classes`, it is learned from the predictions.
        self._columns = {name: column for column, name in enumerate(classes or ())}
        #: Whether some oracle judges the class, and whether some oracle judges the probabilities.
        self.class_is_judged, self.scores_are_judged = True, False
        #: Whether each output is taken for a tag, which is given if its probability is above 0.5.
        self.tags_are_judged = False
        #: Whether the task is only guessed from the labels, so that the user may mean tags.
        self.refuses_tags = False

    def judged_by(self, classes: bool, scores: bool) -> None:
        self.class_is_judged, self.scores_are_judged = classes, scores

    def __call__(self, inputs: NDArray[np.float32]) -> Any:
        # Each method gets its own copy, since a pipeline may work in place.
        output = self._predict_proba(inputs.copy())
        if self.tags_are_judged:
            _require_same_tags(output, np.asarray(self._predict(inputs)))
            return output
        probabilities = _as_table(output, len(inputs)) if self.class_is_judged else None
        if probabilities is None:
            return output
        has_one_column = probabilities.shape[1] == 1
        if has_one_column:
            probabilities = np.c_[1 - probabilities, probabilities]
        predictions, top = np.asarray(self._predict(inputs)), probabilities.argmax(1)
        if self.refuses_tags and _are_tags(predictions, probabilities):
            cause = "the model was fitted on rows of tags, and may not give one class."
            hint = "Pass --task multilabel, or --task classification if only the best tag counts."
            raise abort(ModelError(cause, hint))
        columns = self._columns_of(predictions, top, probabilities.shape[1])
        if columns is None:
            return output
        disagrees = (columns != top) & np.isfinite(probabilities).all(1)
        if not disagrees.any():
            return output
        if self.scores_are_judged:
            raise _estimator_error(
                "the model's `predict` is not the class with the highest `predict_proba`, "
                "so its class and its scores cannot be judged in one campaign."
            )
        probabilities[disagrees] = _move_to_top(probabilities[disagrees], columns[disagrees])
        return probabilities[:, 1:] if has_one_column else probabilities

    def _columns_of(
        self, predictions: NDArray[Any], top: NDArray[np.int64], width: int
    ) -> NDArray[np.int64] | None:
        """Return the column of each row's predicted class, or None if `predict` gives scores.

        `top` holds each row's likeliest column, and `width` is the number of columns.
        """
        if predictions.size != len(top):
            return None
        distinct, inverse = np.unique(predictions.ravel(), return_inverse=True)
        if not self._has_class_names and distinct.dtype.kind in "buif":
            if (distinct % 1).any():
                return None
            if not self._columns and distinct.min() >= 0 and distinct.max() < width:
                return distinct.astype(np.int64)[inverse]
        names = [as_name(prediction) for prediction in distinct.tolist()]
        if not self._has_class_names:
            # Take the likeliest column for a new name. That holds only while the methods agree.
            for index, name in enumerate(names):
                self._columns.setdefault(name, int(top[inverse == index][0]))
        if unknown := [name for name in names if self._columns.get(name, width) >= width]:
            raise _estimator_error(f"the model predicts '{unknown[0]}', which has no probability.")
        columns = np.array([self._columns[name] for name in names])[inverse]
        names_share_a_column = len(set(self._columns.values())) < len(self._columns)
        if not self._has_class_names and (names_share_a_column or (columns != top).any()):
            raise _estimator_error(
                "the model's `predict` is not the class with the highest `predict_proba`, "
                "and it has no `classes_` to say which column each class has."
            )
        return np.asarray(columns)


def _require_same_tags(output: Any, predictions: NDArray[Any]) -> None:
    """End the run unless `predict` gives just the tags whose probability is above 0.5."""
    rows = len(predictions) if predictions.ndim else 0
    if isinstance(output, list) and all(np.shape(part) == (rows, 2) for part in output):
        output = np.stack(output, 1)[..., 1]  # Each tag has a table with its "no" and its "yes".
    table = _as_table(output, rows)
    if table is None or table.size != predictions.size or not np.isin(predictions, (0, 1)).all():
        return
    is_given = predictions.reshape(table.shape) == 1
    if (np.where(is_given, 0.5 - table, table - 0.5) > _TIE).any():
        cause = "the model's `predict` does not give the tags whose `predict_proba` is above 0.5."
        hint = (
            "Pass the thresholds that it uses with --threshold, or name its `predict` or its "
            "`predict_proba` as the model, as in model.py:clf.predict."
        )
        raise abort(ModelError(cause, hint))


def _are_tags(predictions: NDArray[Any], probabilities: NDArray[np.float32]) -> bool:
    """Return whether an estimator predicts rows of 0 and 1, from probabilities of their own."""
    if predictions.shape != probabilities.shape or not np.isin(predictions, (0, 1)).all():
        return False
    return bool((abs(probabilities.sum(1) - 1) > _SUM_ERROR).any())


def _as_table(output: Any, rows: int) -> NDArray[np.float32] | None:
    """Return a copy of `output` as `[rows, classes]`, or None if it is not a table of numbers."""
    try:
        table = np.array(output, np.float32)
    except (TypeError, ValueError):
        return None
    return table.reshape(rows, -1) if table.ndim in (1, 2) and len(table) == rows else None


def _move_to_top(
    probabilities: NDArray[np.float32], columns: NDArray[np.int64]
) -> NDArray[np.float32]:
    """Blend each row with a one-hot row for its column, until that column is barely the highest."""
    rows = np.arange(len(probabilities))
    gaps = probabilities.max(1) - probabilities[rows, columns]
    weights = (gaps + _MAX_MARGIN * (2 - gaps.clip(max=1)) / 2) / (1 + gaps)
    mixed: NDArray[np.float32] = probabilities * (1 - weights[:, None])
    mixed[rows, columns] += weights
    return mixed


def _estimator_error(cause: str) -> BaseException:
    """Return an `Aborted` that ends the run. An ordinary exception would become a finding."""
    hint = "Name its `predict` or its `predict_proba` as the model, as in model.py:clf.predict."
    return abort(ModelError(cause, hint))
