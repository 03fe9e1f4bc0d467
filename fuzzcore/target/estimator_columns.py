"""The columns that an estimator was fitted on, and the data frames that it then expects."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.errors import InputError
from fuzzcore.inputs.features import Feature, numeric_feature
from fuzzcore.inputs.text import positions_of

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
        self.columns = columns
        #: What the estimator's encoders have seen in each column that they encode.
        self._categories = dict(_fitted_categories(estimator))
        #: For each column of text: the number of its first category, and all its categories.
        self._texts = {
            name: (0, np.array(categories, object))
            for name, categories in self._categories.items()
            if isinstance(categories[0], str)
        }
        # An object that merely copies the names, and is not fitted itself, may need an array.
        self._takes_frames = hasattr(estimator, "fit") and find_spec("pandas") is not None
        if self._takes_frames:  # In the first call, the import would make the model look slow.
            import_module("pandas")

    def features(self) -> list[Feature]:
        """Return a feature for each column, with the categories that the estimator knows."""
        features = []
        for name in self.columns:
            categories = self._categories.get(name)
            if name in self._texts and categories:
                features.append(Feature(name, "categorical", 0, len(categories) - 1, categories))
            elif categories:
                features.append(numeric_feature(Feature(name, "categorical"), categories))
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
            known = self._categories[name]
            spelt = zip(feature.values, positions_of(feature.values, known), strict=True)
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
        frame = import_module("pandas").DataFrame(inputs, columns=self.columns)
        for name, categories in self._categories.items():
            numbers = frame[name].to_numpy()
            if name in self._texts:
                first, texts = self._texts[name]
                frame[name] = texts[numbers.astype(np.int64) - first]
            else:  # An encoder compares exactly, and 0.1 in float32 is not its 0.1.
                exact = {float(np.float32(value)): value for value in categories}
                frame[name] = [exact.get(number, number) for number in numbers.tolist()]
        return frame


def _fitted_categories(estimator: Any) -> Iterator[tuple[str, list[Any]]]:
    """Yield the name and the categories of each input column that a pipeline encodes."""
    names = column_names(estimator) or []
    # These belong to a search, to a tuned threshold, and to histogram gradient boosting.
    for inner in ("best_estimator_", "estimator_", "_preprocessor"):
        if hasattr(estimator, inner):
            yield from _fitted_categories(getattr(estimator, inner))
    for calibrated in getattr(estimator, "calibrated_classifiers_", ())[:1]:
        yield from _fitted_categories(calibrated.estimator)
    steps = [step for _, step in getattr(estimator, "steps", ())] or [estimator]
    # An imputer leaves the categories as they are. Any other step changes the columns.
    first = next((step for step in steps if not hasattr(step, "statistics_")), None)
    for _, transformer, _ in getattr(first, "transformers_", ()):
        yield from _fitted_categories(transformer)
    if first is not estimator and hasattr(first, "steps"):
        yield from _fitted_categories(first)
    encoded = getattr(first, "categories_", ())
    if len(encoded) == len(names):
        for name, categories in zip(names, encoded, strict=True):
            # None and NaN mark missing values, which no seed has.
            if known := [each for each in categories.tolist() if each == each and each is not None]:
                yield name, known
