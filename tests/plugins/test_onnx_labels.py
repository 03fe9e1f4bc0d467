"""The classes that an ONNX file names belong to the right columns of its scores."""

import numpy as np
import pytest
import torch

import fuzzcore
from support_onnx_files import floats, load

INPUTS = 3 * floats(60, 3)
EYE = "coefficients=[1.,0.,0.,0.,1.,0.,0.,0.,1.], intercepts=[0.,0.,0.]"
#: For each kind of class: its values, their type, and the attributes of a classifier and a ZipMap.
CLASSES = {
    "numbers": ([7, 3, 5], "int64", "classlabels_ints=[7,3,5]", "classlabels_int64s=[7,3,5]"),
    "a permutation": ([2, 0, 1], "int64", "classlabels_ints=[2,0,1]", "classlabels_int64s=[2,0,1]"),
    "names": (["c", "a", "b"], "string", *['classlabels_strings=["c","a","b"]'] * 2),
}
SOURCES = {
    "classifier": "label, p = ai.onnx.ml.LinearClassifier<{classes}, " + EYE + ">(x)",
    "lookup": "p = Softmax(x) i = ArgMax<axis=1>(p) "
    "c = ai.onnx.ml.ArrayFeatureExtractor(table, i) label = Reshape(c, line)",
}
OUTPUTS = {
    "both": "{kind}[N] label, float[N,3] p",
    "both, zipped": "{kind}[N] label, seq(map({kind}, float)) z",
    "label": "{kind}[N] label",
    "zipped": "seq(map({kind}, float)) z",
}


def classifier(source, outputs, classes):
    values, kind, attribute, keys = CLASSES[classes]
    nodes = SOURCES[source].format(classes=attribute)
    if "zipped" in outputs:
        nodes += f" z = ai.onnx.ml.ZipMap<{keys}>(p)"
    graph = f"(float[N,3] x) => ({OUTPUTS[outputs].format(kind=kind)}) {{ {nodes} }}"
    return load(graph, table=np.array(values, object if kind == "string" else None), line=[-1])


@pytest.mark.parametrize("classes", CLASSES)
@pytest.mark.parametrize("outputs", OUTPUTS)
@pytest.mark.parametrize("source", SOURCES)
def test_each_class_has_the_column_that_the_file_gives_it(source, outputs, classes):
    model, values = classifier(source, outputs, classes), CLASSES[classes][0]
    assert model.classes == list(map(str, values))
    assert model.black_box == (source == "classifier")
    for module in filter(None, (model.module, model.reference)):
        result = module(torch.from_numpy(INPUTS))
        for output in result.values() if isinstance(result, dict) else [result]:
            columns = output.argmax(1) if output.is_floating_point() else output
            np.testing.assert_array_equal(columns, INPUTS.argmax(1))


@pytest.mark.parametrize("classes", CLASSES)
@pytest.mark.parametrize("outputs", ["both, zipped", "label"])
def test_seeds_that_are_labelled_with_the_files_classes_are_all_right(outputs, classes):
    classifier("classifier", outputs, classes)
    labels = np.take(CLASSES[classes][0], INPUTS.argmax(1))
    assert fuzzcore.run("m.onnx", (INPUTS, labels), corpus="c", samples=10).seeds == len(INPUTS)


def with_scores(nodes, classes="7,3,5", weights=EYE, **constants):
    source = f"label, p = ai.onnx.ml.LinearClassifier<classlabels_ints=[{classes}], {weights}>(x)"
    return load(
        f"(float[N,3] x) => (int64[N] label, float[N,K] s) {{ {source} {nodes} }}", **constants
    )


def test_classes_that_are_the_numbers_of_their_columns_need_no_names():
    assert with_scores("s = Identity(p)", "0,1,2").classes is None


def test_the_label_decides_where_the_probabilities_disagree_with_it():
    shift = np.float32([2, 0, 0])
    model = with_scores("a = Add(p, shift) s = Softmax(a)", shift=shift)
    scores, given = model.module(torch.from_numpy(INPUTS))["s"], torch.tensor(INPUTS + shift)
    np.testing.assert_array_equal(scores.argmax(1), INPUTS.argmax(1))
    np.testing.assert_allclose(scores.sum(1), 1, 1e-5)
    agrees = given.argmax(1) == scores.argmax(1)
    assert 0 < agrees.sum() < len(INPUTS)
    torch.testing.assert_close(scores[agrees], given.softmax(1)[agrees])


@pytest.mark.parametrize("nodes", ["s = Gather<axis=1>(p, second)", "s = Neg(p)"])
def test_the_margin_of_two_classes_leads_in_the_column_of_the_label(nodes):
    weights = "coefficients=[-1.,0.,0.,1.,0.,0.], intercepts=[0.,0.]"
    scores = with_scores(nodes, "7,3", weights, second=[1]).module(torch.from_numpy(INPUTS))["s"]
    np.testing.assert_array_equal(scores, INPUTS[:, :1] * [-1, 1])


def test_scores_that_are_not_one_for_each_class_are_left_out():
    outputs = with_scores("s = Concat<axis=1>(p, p)").module(torch.from_numpy(INPUTS))
    assert list(outputs) == ["label"]


def test_a_zipmap_in_another_order_than_the_classifier_names_the_columns():
    nodes = SOURCES["classifier"].format(classes="classlabels_ints=[7,3,5]")
    nodes += " r = Gather<axis=1>(p, order) z = ai.onnx.ml.ZipMap<classlabels_int64s=[5,7,3]>(r)"
    graph = f"(float[N,3] x) => (int64[N] label, seq(map(int64, float)) z) {{ {nodes} }}"
    model = load(graph, order=[2, 0, 1])
    outputs = model.module(torch.from_numpy(INPUTS))
    assert model.classes == ["5", "7", "3"]
    np.testing.assert_array_equal(outputs["z"], INPUTS[:, [2, 0, 1]])
    np.testing.assert_array_equal(outputs["label"], outputs["z"].argmax(1))
