"""Each form of an ONNX operator is converted to the right result, or is refused."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from fuzzcore_plugins.loaders.onnx.node import Unsupported
from fuzzcore_plugins.loaders.onnx.operators import OPERATORS
from support import needs_gpu
from support_onnx_forms import FORMS, Draw
from support_onnx_nodes import as_list, assert_gives, build, node_tests, one_node, runtime_outputs

#: These tests ask for more digits near 0 than their formulas give in their own type, so that torch
#: misses them by one rounding. Each has the absolute tolerance that it gets instead.
FINER_THAN_ROUNDING = {
    "test_logsoftmax_small_log_probability_float32": 2.0**-24,
    "test_logsoftmax_small_log_probability_float64": 2.0**-53,
    "test_geglu_": 2.0**-21,
}


pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")


@pytest.fixture(scope="module")
def cases():
    return node_tests()


def passing(cases, free_inputs):
    """Return the cases that pass with each of `free_inputs(case)`. Fail if any result is wrong."""
    passed, wrong = [], []
    for case in cases:
        looser = [atol for name, atol in FINER_THAN_ROUNDING.items() if case.name.startswith(name)]
        try:
            for inputs, expected in case.data_sets:
                for free in free_inputs(case):
                    assert_gives(
                        case.model, inputs, expected, free, case.rtol, *looser or [case.atol]
                    )
            passed.append(case)
        except Unsupported:
            pass
        except Exception as error:
            wrong.append(f"{case.name}: {error!r}")
    assert wrong == []
    return passed


def test_no_node_test_of_onnx_is_wrong(cases):
    assert len(passing(cases, lambda case: [0])) >= 1390


def with_first_output(case):
    """Return a copy of a node test in which the graph has only its first output."""
    model = copy.deepcopy(case.model)
    del model.graph.output[1:]
    data_sets = [(inputs, expected[:1]) for inputs, expected in case.data_sets]
    return dataclasses.replace(case, model=model, data_sets=data_sets)


def test_each_operator_passes_a_node_test_once_outputs_for_training_are_dropped(cases):
    cases = [with_first_output(case) for case in cases if len(case.model.graph.node) == 1]
    passed = passing(cases, lambda case: [0])
    assert {case.model.graph.node[0].op_type for case in passed} == set(OPERATORS)


def test_node_tests_pass_when_all_inputs_are_constant(cases):
    assert len(passing(cases, lambda case: [None])) >= 1390


def test_node_tests_pass_when_a_weight_or_a_setting_is_computed_at_run_time(cases):
    cases = [case for case in cases if len(case.model.graph.input) > 1]
    assert len(passing(cases, lambda case: range(1, len(case.model.graph.input)))) >= 800


def drawn(name, count):
    """Yield the first `count` forms of this name, except those that the converter refuses."""
    for seed in range(count):
        model, inputs = FORMS[name](Draw(seed))
        try:
            build(model, inputs)
        except Unsupported:
            continue
        yield model, inputs


@pytest.mark.parametrize("name", FORMS)
def test_random_forms_agree_with_onnxruntime(name):
    compared = 0
    for model, inputs in drawn(name, 100):
        if (expected := runtime_outputs(model, inputs)) is not None:
            compared += 1
            for free in range(len(inputs)):
                assert_gives(model, inputs, expected, free)
    assert compared >= 90


@pytest.mark.parametrize("name", sorted(set(FORMS) - {"whole_numbers", "not_finite", "ties"}))
def test_gradients_in_float64_agree_with_finite_differences(name):
    checked = 0
    for model, inputs in drawn(name, 12):
        if inputs[0].dtype != np.float32:
            continue
        module, x = build(model, [inputs[0].astype(np.float64), *inputs[1:]])
        module = copy.deepcopy(module).double()
        with torch.inference_mode():  # The tables that this call caches must serve the next too.
            assert as_list(module(x))[0].dtype == torch.float64
        assert torch.autograd.gradcheck(
            lambda x, module=module: as_list(module(x))[0], x.requires_grad_(), fast_mode=True
        )
        checked += 1
    assert checked >= 5


@pytest.mark.parametrize("name", FORMS)
def test_tensors_are_created_on_the_device_of_the_input(name):
    """A tensor that is created without a device lands on `meta` here, which spoils the result."""
    for model, inputs in drawn(name, 12):
        module, x = build(model, inputs)
        with torch.device("meta"):
            outputs = as_list(module(x))
        for ours, expected in zip(outputs, as_list(module(x)), strict=True):
            torch.testing.assert_close(ours, expected, equal_nan=True)


@needs_gpu
@pytest.mark.parametrize(
    "node",
    [
        one_node("MatMul", [np.int64([[1, 2]]), np.int64([[3], [4]])]),
        one_node("Gemm", [np.int32([[1, 2]]), np.int32([[3], [4]])]),
        one_node("Einsum", [np.int64([[1, 2]]), np.int64([[3], [4]])], equation="ij,jk"),
        one_node("BitwiseXor", [np.uint64([5]), np.uint64([3])]),
        one_node("TopK", [np.uint64([1, 3, 2]), np.int64([2])], outputs=2),
    ],
)
def test_whole_numbers_give_the_same_results_on_a_gpu(node):
    module, x = build(*node)
    expected = as_list(module(x))
    outputs = as_list(module.cuda()(x.cuda()))
    assert all(output.is_cuda for output in outputs)
    assert [output.tolist() for output in outputs] == [output.tolist() for output in expected]


FLOATS = Draw(0).floats
IMAGE, STEPS = FLOATS(1, 4, 5, 5), FLOATS(5, 2, 4)
LAYERS = {
    nn.ConvTranspose2d: one_node("ConvTranspose", [IMAGE, FLOATS(4, 2, 3, 3)], pads=[0, 1, 1, 0]),
    nn.GroupNorm: one_node("GroupNormalization", [IMAGE, FLOATS(4), FLOATS(4)], num_groups=2),
    nn.LayerNorm: one_node("LayerNormalization", [IMAGE, FLOATS(5)], axis=1),
    nn.Linear: one_node("Gemm", [FLOATS(4, 2), FLOATS(4, 3), FLOATS(1)], transA=1, alpha=2.0),
    nn.LSTM: one_node("LSTM", [STEPS, FLOATS(1, 12, 4), FLOATS(1, 12, 3)]),
    nn.GRU: one_node("GRU", [STEPS, FLOATS(1, 9, 4), FLOATS(1, 9, 3)], linear_before_reset=1),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_an_ordinary_layer_becomes_a_torch_module_whose_hooks_fire(kind):
    module, x = build(*LAYERS[kind])
    fired = []
    for layer in module.modules():
        layer.register_forward_hook(lambda layer, *_: fired.append(type(layer)))
    module(x)
    assert kind in fired


@pytest.mark.parametrize("kind", LAYERS)
def test_a_conversion_draws_no_random_numbers(kind):
    before = torch.get_rng_state()
    build(*LAYERS[kind])
    assert torch.equal(torch.get_rng_state(), before)


def test_a_query_that_sees_no_key_has_a_gradient_of_zero():
    mask = np.array([[True, False], [False, False]])
    module, x = build(*one_node("Attention", [*FLOATS(3, 1, 1, 2, 4), mask], 23))
    module(x.requires_grad_()).sum().backward()
    assert x.grad.isfinite().all()
    assert not x.grad[0, 0, 1].any()


def test_a_computed_padding_value_has_a_gradient():
    module, value = build(*one_node("Pad", [FLOATS(2), np.int64([1, 2]), np.float32(5)]), free=2)
    module(value.requires_grad_()).sum().backward()
    assert value.grad == 3


@pytest.mark.parametrize(
    ("node", "phrase"),
    [
        (one_node("Add", [np.uint64([2**63]), np.uint64([1])]), "int64 cannot hold"),
        (one_node("Cast", [IMAGE], to=16), "the type bfloat16"),
        (one_node("Conv", [IMAGE, FLOATS(1, 4, 1, 1)], pads=[-1, 0, 0, 0]), "negative pads"),
        (one_node("Gemm", [np.int32([[3]]), np.int32([[3]])], alpha=0.5), "by a fraction"),
        (one_node("RNN", [STEPS, FLOATS(1, 3, 4), FLOATS(1, 3, 3)], activations=["Elu"]), "elu"),
        (one_node("Resize", [np.uint8([1]), None, np.float32([2])], mode="linear"), "whole"),
    ],
)
def test_a_form_that_torch_cannot_compute_is_refused_with_the_reason(node, phrase):
    with pytest.raises(Unsupported, match=phrase):
        build(*node, free=None)
