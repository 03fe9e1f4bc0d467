"""The classes of a classifier from scikit-learn or the like, and the outputs that refer to them.

Such a file returns a label for each row, and scores. The label is a class's own value, such as 7
or "cat". fuzzcore wants the number of that class's column, and the names of the columns.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

_CLASSIFIERS = ("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")
#: These operators leave a label as it is, apart from its type and its shape.
_KEEP_LABELS = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
#: These operators leave each class's score in its column.
_KEEP_COLUMNS = ("Cast", "Identity", "LogSoftmax", "Normalizer", "Softmax", "ZipMap")
#: The largest lead that `_with_label_on_top` gives a class. It is small, so that the search sees
#: the lead go on falling beyond the point where the scores alone would change class.
_MOST_LEAD = 0.008


@dataclass(frozen=True)
class Labels:
    """A file's classes, and the names of its outputs."""

    #: The classes as the file writes them, in the order of the score columns.
    values: list[Any]
    #: The output that gives each row's class, if there is one.
    label: str | None
    #: The output that has a score for each class, if there is one.
    scores: str | None
    #: Whether the label may not be the class with the highest score, as for an SVM.
    may_disagree: bool = False

    @property
    def names(self) -> list[str] | None:
        """The names of the classes, or None if they are only the numbers of their columns."""
        names = list(map(_as_name, self.values))
        return None if names == list(map(str, range(len(names)))) else names

    def by_column(
        self, outputs: Mapping[str, NDArray[Any]], keeps_scores: bool = False
    ) -> dict[str, NDArray[Any]]:
        """Return a batch's outputs with each label as a column number, which leads the scores.

        The label is the model's answer, so scores that cannot be matched to it are left out. With
        `keeps_scores`, no score is shifted or swapped to make the label lead.
        """
        if self.label is None:
            return dict(outputs)
        numbers = {_as_name(value): column for column, value in enumerate(self.values)}
        answers = outputs[self.label].ravel().tolist()
        columns = np.array([numbers[_as_name(answer)] for answer in answers], np.int64)
        if self.scores is None:
            return {self.label: columns}
        scores = outputs[self.scores].reshape(len(columns), -1)
        if scores.shape[1] == 1 and len(numbers) == 2:  # It is the second class's margin.
            scores = np.concatenate([-scores, scores], 1)
        if scores.shape[1] != len(numbers):
            return {self.label: columns}
        if keeps_scores:
            return {**outputs, self.label: columns, self.scores: scores}
        if len(numbers) == 2:  # An SVM gives its margin and the negative of it in the wrong order.
            is_reversed = (scores.sum(1) == 0) & (scores.argmax(1) != columns)
            scores = np.where(is_reversed[:, None], scores[:, ::-1], scores)
        return {**outputs, self.label: columns, self.scores: _with_label_on_top(scores, columns)}


def find_labels(graph: onnx.GraphProto) -> Labels | None:
    """Return the classes that a graph names, or None if it names none."""
    search = _Search(graph)
    outputs = [output.name for output in graph.output]
    labels = {name: values for name in outputs if (values := search.values_of_label(name))}
    tables = {name: values for name in outputs if (values := search.values_of_columns(name))}
    if len(labels) > 1 or len(tables) > 1 or not (labels or tables):
        return None
    label, scores = next(iter(labels), None), next(iter(tables), None)
    if label is None:
        (values,) = tables.values()
        return Labels(values, None, scores)
    is_svm = any(node.op_type == "SVMClassifier" for node in graph.node)
    if scores is None:
        scores = search.scores_beside(label)
    elif search.is_pairwise(scores):
        # A ZipMap may still give these columns the classes' names.
        return Labels(tables[scores], label, None)
    elif set(map(_as_name, tables[scores])) == set(map(_as_name, labels[label])):
        return Labels(tables[scores], label, scores, is_svm)
    elif search.producer(scores, ("Identity",)).op_type == "ZipMap":
        return Labels(tables[scores], None, scores)  # The label names other classes.
    return Labels(labels[label], label, scores, is_svm)


def with_column_numbers(graph: onnx.GraphProto, labels: Labels) -> onnx.GraphProto | None:
    """Return a graph of standard operators whose outputs are those of `Labels.by_column`.

    That is possible if the label only looks up the highest score's class. Otherwise return None.
    """
    search, nodes = _Search(graph), list(graph.node)
    if {output.name for output in graph.output} != {labels.label, labels.scores} - {None}:
        return None
    replacements = {}
    if labels.scores and search.producer(labels.scores, ()).op_type == "ZipMap":
        table = search.producer(labels.scores, ()).input[0]
        replacements[labels.scores] = onnx.helper.make_node("Identity", [table], [labels.scores])
    if labels.label:
        arg_max = search.arg_max_of(labels.label)
        if arg_max is None or search.values_of_label(labels.label) != labels.values:
            return None
        if labels.scores and not search.is_same_table(labels.scores, arg_max.input[0]):
            return None
        replacements[labels.label] = onnx.helper.make_node(
            "ArgMax", arg_max.input, [labels.label], axis=-1, keepdims=0
        )
    kept, needed = [], {output.name for output in graph.output}
    for node in reversed([replacements.get(node.output[0], node) for node in nodes]):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(node.input)
    weights = [tensor for tensor in graph.initializer if tensor.name in needed]
    return onnx.helper.make_graph(kept[::-1], graph.name, graph.input, graph.output, weights)


class _Search:
    """Follows a graph's outputs back to the nodes that hold the classes."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._outputs = list(graph.output)
        self._producers: dict[str, onnx.NodeProto] = {
            name: node for node in graph.node for name in node.output
        }
        self._constants = {tensor.name: tensor for tensor in graph.initializer}

    def origin(self, name: str, through: tuple[str, ...]) -> str:
        """Return the value from which `name` is computed by the operators in `through` alone."""
        for _ in self._producers:  # The count ends the search in a damaged graph with a cycle.
            node = self._producers.get(name)
            if node is None or node.op_type not in through or not node.input:
                break
            name = node.input[0]
        return name

    def producer(self, name: str, through: tuple[str, ...]) -> onnx.NodeProto:
        """Return the node that computes `origin(name, through)`, or an empty node."""
        return self._producers.get(self.origin(name, through), onnx.NodeProto())

    def values_of_label(self, name: str) -> list[Any] | None:
        """Return the classes among which the value `name` chooses, or None if it is no label."""
        node = self.producer(name, _KEEP_LABELS)
        if node.op_type in _CLASSIFIERS and node.output[0] == self.origin(name, _KEEP_LABELS):
            return _class_attribute(node)
        if node.op_type not in ("ArrayFeatureExtractor", "Gather"):
            return None
        table = self._constant(node.input[0])
        if table is None or len(table.dims) != 1:
            return None
        is_text = table.data_type == onnx.TensorProto.STRING
        if not is_text and (node.op_type == "Gather" or self.arg_max_of(name) is None):
            return None  # A table of numbers may hold anything.
        return _distinct(onnx.numpy_helper.to_array(table).tolist())

    def values_of_columns(self, name: str) -> list[Any] | None:
        """Return the class of each column of the value `name`, or None if that is not known."""
        node = self.producer(name, ("Identity",))
        if node.op_type == "ZipMap":
            return _class_attribute(node)
        node = self.producer(name, _KEEP_COLUMNS)
        if node.op_type in _CLASSIFIERS and node.output[0] != self.origin(name, _KEEP_COLUMNS):
            return _class_attribute(node)
        return None

    def is_pairwise(self, name: str) -> bool:
        """Return whether a value is an SVM's scores for each pair of three or more classes."""
        node = self.producer(name, _KEEP_COLUMNS)
        given = {a.name for a in node.attribute if a.floats}
        has_pairs = "support_vectors" in given and "prob_a" not in given
        return has_pairs and len(_class_attribute(node) or ()) > 2

    def arg_max_of(self, label: str) -> onnx.NodeProto | None:
        """Return the ArgMax over each row's scores by which a label is looked up, or None."""
        lookup = self.producer(label, _KEEP_LABELS)
        if lookup.op_type in _CLASSIFIERS or len(lookup.input) != 2:
            return None
        node = self.producer(lookup.input[1], _KEEP_LABELS)
        settings = {a.name: a.i for a in node.attribute}
        is_usual = settings.get("axis") in (1, -1) and not settings.get("select_last_index")
        return node if node.op_type == "ArgMax" and is_usual else None

    def is_same_table(self, first: str, second: str) -> bool:
        """Return whether two values rank the classes alike, and have the same columns."""
        return self.origin(first, _KEEP_COLUMNS) == self.origin(second, _KEEP_COLUMNS)

    def scores_beside(self, label: str) -> str | None:
        """Return the output that holds the scores for a label, or None if that is not plain."""
        floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
        names = [o.name for o in self._outputs if o.type.tensor_type.elem_type in floats]
        names = [name for name in names if name != label]
        if len(names) > 1 and (arg_max := self.arg_max_of(label)):
            names = [name for name in names if self.is_same_table(name, arg_max.input[0])]
        return names[0] if len(names) == 1 else None

    def _constant(self, name: str) -> onnx.TensorProto | None:
        node = self.producer(name, ("Identity",))
        if node.op_type == "Constant":
            return next((a.t for a in node.attribute if a.name == "value"), None)
        return self._constants.get(self.origin(name, ("Identity",)))


def _class_attribute(node: onnx.NodeProto) -> list[Any] | None:
    """Return a node's `classlabels_ints`, `classlabels_int64s` or `classlabels_strings`."""
    for attribute in node.attribute:
        if attribute.name.startswith("classlabels_") and (attribute.ints or attribute.strings):
            texts = [text.decode(errors="replace") for text in attribute.strings]
            return _distinct([*attribute.ints, *texts])
    return None


def _distinct(values: list[Any]) -> list[Any] | None:
    """Return the values if there are several and they all differ, as classes do."""
    return values if len(set(map(_as_name, values))) == len(values) > 1 else None


def _as_name(value: object) -> str:
    """Return a class as text, so that a Cast to another type leaves its name the same."""
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return str(value).strip()


def _with_label_on_top(scores: NDArray[Any], columns: NDArray[np.int64]) -> NDArray[Any]:
    """Return the scores, with each row's column raised until it just leads.

    An SVM's label comes from its boundary, and need not have the highest probability. Rows of
    probabilities still add up to 1 afterwards.
    """
    rows = np.flatnonzero((scores.argmax(1) != columns) & np.isfinite(scores).all(1))
    if not len(rows):
        return scores
    before = scores[rows]
    raised, place = before.copy(), (np.arange(len(rows)), columns[rows])
    top = before.max(1)
    raised[place] = top + np.maximum(1, abs(top)) * _MOST_LEAD / (1 + np.tanh(top - before[place]))
    are_shares = (before.min(1) >= 0) & np.isclose(before.sum(1), 1, atol=1e-3)
    raised[are_shares] /= raised[are_shares].sum(1, keepdims=True)
    result = scores.copy()
    result[rows] = raised
    return result
