"""The columns that an estimator was fitted on, and the data frames that it then expects."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.errors import InputError
from fuzzcore.inputs.classes import as_name
from fuzzcore.inputs.features import Feature, numeric_feature
from fuzzcore.inputs.text import is_missing, positions_of

#: Where scikit-learn and XGBoost, LightGBM, and CatBoost keep the names of their columns.
_NAME_ATTRIBUTES = ("feature_names_in_", "feature_name_", "feature_names_")
#: What LightGBM and CatBoost put before the numbers of columns that have no names.
_NAMELESS_PREFIXES = ("Column_", "")


def column_names(estimator: Any) -> list[str] | None:
    """Return the names of the columns that an estimator was fitted on, or None if they had none."""
    found = (getattr(estimator, attribute, None) for attribute in _NAME_ATTRIBUTES)
    names = next(
        (list(map(str, each)) for each in found if isinstance(each, np.ndarray | list)), []
    )
    defaults = ([f"{prefix}{n}" for n in range(len(names))] for prefix in _NAMELESS_PREFIXES)
    return None if names in defaults else names


class NamedInputs:
    """Gives an estimator its rows as it was fitted on them: with titles, and with text as text."""

    def __init__(self, estimator: Any, columns: Sequence[str]) -> None:
        self._all_columns = columns
        #: The columns that the estimator uses. Those that it drops may hold anything, such as text.
        used = _used_columns(estimator)
        self.columns = [name for name in columns if used is None or name in used]
        self.dropped = [name for name in columns if used is not None and name not in used]
        #: The numbers that the estimator's encoders have seen in each column that has numbers.
        self._numbers: dict[str, list[Any]] = {}
        #: The categories of each other column that they encode, by their texts.
        self._categories: dict[str, dict[str, Any]] = {}
        for name, categories in dict(_fitted_categories(estimator)).items():
            known = [each for each in categories if not is_missing(each)]
            if known and _fit_in_float32(known):
                self._numbers[name] = known
            elif known:
                texts = {each if isinstance(each, str) else as_name(each): each for each in known}
                for missing in filter(is_missing, categories):
                    texts.setdefault("", missing)
                self._categories[name] = texts
        #: For each of those columns: the number of its first category, and all its categories.
        self._texts = {
            name: (0, np.array(list(texts.values()), object))
            for name, texts in self._categories.items()
        }
        # An object that merely copies the names, and is not fitted itself, may need an array.
        self._takes_frames = hasattr(estimator, "fit") and find_spec("pandas") is not None
        if self._takes_frames:  # In the first call, the import would make the model look slow.
            import_module("pandas")

    def features(self) -> list[Feature]:
        """Return a feature for each column, with the categories that the estimator knows."""
        features = []
        for name in self.columns:
            if texts := self._categories.get(name):
                features.append(Feature(name, "categorical", 0, len(texts) - 1, list(texts)))
            elif numbers := self._numbers.get(name):
                features.append(numeric_feature(Feature(name, "categorical"), numbers))
            else:
                features.append(Feature(name))
        return features

    def use_numbering(self, features: Sequence[Feature], role: str) -> None:
        """Number the categories of text as the campaign's `features` do."""
        positions = positions_of(self._texts, [feature.name for feature in features])
        for name, position in zip(list(self._texts), positions, strict=True):
            feature = Feature(name) if position is None else features[position]
            if not feature.values:
                raise InputError(
                    f"{role} takes text in the column '{name}', and the seeds have numbers there.",
                    "List that column's `values` with --features.",
                )
            spellings, known = zip(*self._categories[name].items(), strict=True)
            spelt = zip(feature.values, positions_of(feature.values, spellings), strict=True)
            texts = [text if match is None else known[match] for text, match in spelt]
            self._texts[name] = int(feature.low or 0), np.array(texts, object)

    def wrap(self, method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return a function that calls one of the estimator's methods on a float32 array."""

        def call(inputs: NDArray[np.float32]) -> Any:
            if self._takes_frames:
                return method(self._frame(inputs))
            with warnings.catch_warnings():  # The columns were matched by name at the start.
                warnings.filterwarnings("ignore", "X does not have valid feature names")
                return method(inputs)

        return call

    def _frame(self, inputs: NDArray[np.float32]) -> Any:
        pandas = import_module("pandas")
        frame = pandas.DataFrame(inputs, columns=self.columns)
        for name, (first, texts) in self._texts.items():
            column = texts[frame[name].to_numpy().astype(np.int64) - first]
            # pandas would turn None into NaN, and a column with only NaN into numbers.
            has_missing = "" in self._categories[name]
            frame[name] = pandas.Series(column, dtype=object) if has_missing else column.tolist()
        for name, numbers in self._numbers.items():
            # An encoder compares exactly, and 0.1 in float32 is not its 0.1.
            exact = {float(np.float32(value)): value for value in numbers}
            frame[name] = [exact.get(number, number) for number in frame[name].tolist()]
        if self.dropped:
            return frame.reindex(columns=self._all_columns, fill_value=0)
        return frame


def _fit_in_float32(categories: Sequence[Any]) -> bool:
    """Return whether categories are numbers that float32 keeps apart, unlike 20240101."""
    try:
        numeric_feature(Feature(""), categories)
    except (TypeError, ValueError):
        return False
    return not any(isinstance(each, str) for each in categories)


def _inner_estimators(estimator: Any) -> list[Any]:
    """Return the estimators to which a search, a calibration or an ensemble passes its inputs."""
    inner = [getattr(estimator, name, None) for name in ("best_estimator_", "estimator_")]
    inner += [each.estimator for each in getattr(estimator, "calibrated_classifiers_", ())]
    inner += getattr(estimator, "named_estimators_", {}).values()
    inner += [transformer for _, transformer in getattr(estimator, "transformer_list", ())]
    return [each for each in inner if each is not None and not isinstance(each, str)]


def _used_columns(estimator: Any) -> set[str] | None:
    """Return the columns that a pipeline picks by name, or None if it may use any column."""
    if steps := getattr(estimator, "steps", None):
        return _used_columns(steps[0][1])
    if hasattr(estimator, "transformers_"):
        picks = [pick for _, step, pick in estimator.transformers_ if step != "drop"]
        names = [name for pick in picks for name in np.atleast_1d(pick).tolist()]
        return set(names) if names and all(isinstance(name, str) for name in names) else None
    used = list(map(_used_columns, _inner_estimators(estimator)))
    if not used or None in used or getattr(estimator, "passthrough", False):
        return None
    return set().union(*filter(None, used))


def _fitted_categories(estimator: Any) -> Iterator[tuple[str, list[Any]]]:
    """Yield the name and the categories of each input column that a pipeline encodes."""
    names = column_names(estimator) or []
    for inner in _inner_estimators(estimator):
        yield from _fitted_categories(inner)
    if hasattr(estimator, "_preprocessor"):  # Histogram gradient boosting has its encoder there.
        yield from _fitted_categories(estimator._preprocessor)
    steps = [step for _, step in getattr(estimator, "steps", ())] or [estimator]
    # An imputer leaves the categories as they are. Any other step changes the columns.
    first = next((step for step in steps if not hasattr(step, "statistics_")), None)
    for _, transformer, _ in getattr(first, "transformers_", ()):
        yield from _fitted_categories(transformer)
    if first is not estimator and (hasattr(first, "steps") or _inner_estimators(first)):
        yield from _fitted_categories(first)
    encoded = getattr(first, "categories_", ())
    if len(encoded) == len(names):
        yield from zip(names, (categories.tolist() for categories in encoded), strict=True)
