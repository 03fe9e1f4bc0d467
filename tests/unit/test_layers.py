"""Which layers count for coverage, and which values are read from them, in common models."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fuzzcore
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.layer_discovery import discover_layers
from fuzzcore.target.layers import Layer, LayerMap
from support import LENET, SEEDS, executor_for

IMAGES = torch.randint(256, (40, 3, 8, 8), generator=torch.Generator(), dtype=torch.uint8)


class Block(nn.Module):
    """A residual block as in torchvision: one in-place ReLU used twice, and an in-place sum."""

    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norm, self.relu = nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        self.norm.running_mean.normal_(std=0.1)

    def forward(self, x):
        out = self.conv2(self.relu(self.norm(self.conv1(x))))
        out += x
        return self.relu(out)


class Swish(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block, self.clip = nn.Conv2d(3, 6, 3), Block(6), nn.ReLU6()
        self.hidden, self.head, self.swish = nn.Linear(54, 9), nn.Linear(9, 4), Swish()
        self.wide, self.narrow = nn.Linear(9, 12), nn.Linear(12, 9)

    def forward(self, x):
        x = self.block(functional.relu(self.stem(x), inplace=True))
        x = self.hidden(functional.max_pool2d(x, 2).flatten(1)).tanh()
        return self.head(self.clip(self.narrow(self.swish(self.wide(x)))))


class Transformer(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embed, self.head, self.batch_first = nn.Linear(64, 8), nn.Linear(8, 4), batch_first
        layer = nn.TransformerEncoderLayer(8, 2, 20, activation="gelu", batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, x):
        tokens = self.embed(x.flatten(2))
        if self.batch_first:
            return self.head(self.encoder(tokens).mean(1))
        return self.head(self.encoder(tokens.transpose(0, 1)).mean(0))


@pytest.fixture(autouse=True)
def _same_weights():
    torch.manual_seed(0)


def read(model, reading="values", layers=None):
    """Return each layer's reading on five images, by the layer's name."""
    target = executor_for(model.eval(), (3, 8, 8))
    target.use_channels_last(True)
    layer_map = discover_layers(
        target, Seeds(IMAGES, torch.zeros(40).long(), target.run(IMAGES / 255).scores), layers
    )
    values = target.run(IMAGES[:5] / 255, [reading]).readings[reading]
    parts = values.split([layer.neurons for layer in layer_map.layers], 1)
    return {layer.name: part for layer, part in zip(layer_map.layers, parts, strict=True)}


def test_every_activation_counts_once_under_its_own_name():
    widths = {name: values.shape[1] for name, values in read(Residual()).items()}
    assert list(widths.items()) == [
        *[("relu()", 6), ("block.relu", 6), ("block.relu#2", 6), ("tanh()", 9)],
        *[("swish", 12), ("clip", 9), ("(logits)", 4)],
    ]


def test_a_tensor_is_read_before_the_model_overwrites_it_in_place():
    model = Residual().eval()
    before, chosen = read(model, "pre_activations"), read(model, layers=["stem", "*.conv2"])
    block, stem = model.block, model.stem(IMAGES[:5] / 255)
    branch = block.conv2(block.norm(block.conv1(stem.relu())).relu())
    assert stem.min() < 0
    for got, expected in (
        (before["relu()"], stem),
        (before["block.relu#2"], branch + stem.relu()),
        (read(model)["block.relu#2"], (branch + stem.relu()).relu()),
        (chosen["stem"], stem),
        (chosen["block.conv2"], branch),
    ):
        torch.testing.assert_close(got, expected.mean((2, 3)))


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_transformers_neurons_are_its_features(batch_first):
    model, seen = Transformer(batch_first).eval(), []
    values = read(model)
    assert list(values) == ["encoder.layers.0.gelu()", "encoder.layers.1.gelu()", "(logits)"]
    attention = read(model, layers=["*.self_attn", "encoder.layers.1"])
    assert [part.shape for part in attention.values()] == [(5, 8)] * 3
    model.encoder.layers[1].linear1.register_forward_hook(lambda *call: seen.append(call[2]))
    model(IMAGES[:5] / 255)
    expected = functional.gelu(seen[0]).mean(1 if batch_first else 0)
    torch.testing.assert_close(values["encoder.layers.1.gelu()"], expected)


def test_windows_that_are_folded_into_the_batch_belong_to_their_row():
    class Windowed(nn.Linear):
        def forward(self, x):
            return super().forward(x.reshape(-1, 8, 8)).relu().reshape(len(x), -1)

    model = Windowed(8, 5)
    expected = model(IMAGES[:5] / 255).view(5, -1, 5).mean(1)
    torch.testing.assert_close(read(model)["relu()"], expected)


def test_the_logits_are_read_from_before_a_final_softmax():
    plain = Residual()
    soft = read(nn.Sequential(plain, nn.Softmax(1)))
    torch.testing.assert_close(soft["(logits)"], read(plain)["(logits)"])


def test_a_compiled_model_gives_the_same_readings_as_the_plain_one():
    model = Residual().eval()
    compiled = torch.compile(model, backend="eager")
    compiled(IMAGES[:2] / 255)
    for got, expected in zip(read(compiled).values(), read(model).values(), strict=True):
        torch.testing.assert_close(got, expected)


def test_a_layer_that_stops_running_is_reported(caplog):
    class SkipsReluInLargeBatches(nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1).relu() if len(x) < 9 else x.flatten(1))

    assert (
        fuzzcore.coverage(SkipsReluInLargeBatches(192, 3), IMAGES).layers["nc"]["relu()"]["covered"]
        == 0
    )
    assert caplog.text.count("relu() did not run") == 1


def test_a_model_without_visible_activations_is_reported(caplog):
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.trace(Residual().eval(), IMAGES[:2] / 255)
    assert list(fuzzcore.coverage(scripted, IMAGES).layers["nc"]) == ["(logits)"]
    assert "no activation function" in caplog.text


def test_a_campaign_leaves_no_hooks_or_frozen_weights_in_the_model():
    model = Residual()
    fuzzcore.run(model, IMAGES, corpus="c", samples=100)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_module_and_its_onnx_file_have_the_same_coverage():
    model = Residual().eval()
    with warnings.catch_warnings(action="ignore"):
        free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}}
        torch.onnx.export(model, (IMAGES[:2] / 255,), "net.onnx", dynamo=False, **free)
    criteria = ["nc", "kmnc:k=10", "nbc", "snac", "tknc", "nlc", "ss", "sv:strongest=3", "ds", "dv"]
    settings = {"coverage": criteria, "profile": IMAGES[30:]}
    module, file = (
        fuzzcore.coverage(form, IMAGES[:30], **settings) for form in (model, "net.onnx")
    )
    for name, layers in module.layers.items():
        figures = [[list(p.values()) for p in m.values()] for m in (layers, file.layers[name])]
        np.testing.assert_allclose(*np.array(figures, float), rtol=1e-4, err_msg=name)


def test_the_coverage_command_lists_each_layer_and_warns_of_saturation(cli):
    result = cli("coverage", LENET, SEEDS, "--coverage", "kmnc:k=2,as=coarse", "--coverage", "kmnc")
    assert "saturate 'coarse'" in result.err
    assert "'kmnc'" not in result.err
    assert all(name in result.out for name in ("relu1", "relu3", "(logits)"))
    chosen = cli("coverage", LENET, SEEDS, "--layers", "conv*,relu3", "--json").json
    assert list(chosen["layers"]["nc"]) == ["conv1", "conv2", "relu3"]
    assert chosen["coverage"]["kmnc"]["total"] == 100 * chosen["coverage"]["nc"]["total"]


def test_a_layer_map_is_stored_under_the_keys_of_the_first_release():
    layer = {
        "name": "relu",
        "neurons": 6,
        "row_axis": 1,
        "neuron_axis": 2,
        "activation": True,
        "rectified": False,
        "weights": "conv.weight",
        "interleaved": True,
    }
    stored = {"layers": [layer], "outputs": "softmax", "no_gradients": "it is a black box"}
    layers = (Layer("relu", 6, 1, 2, True, False, "conv.weight", True),)
    layer_map = LayerMap(layers, "softmax", "it is a black box")
    checks = {"partial_gradient": False, "scores_jump": False}
    assert layer_map.to_json() == stored | {"steps": "none", "plateaus": []} | checks
    assert LayerMap.from_json(stored | {"steps": "none"}) == layer_map
    assert LayerMap.from_json(stored).steps == "rounding"


def test_sign_sign_coverage_of_a_test_set_compares_all_pairs_of_inputs():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Linear(2, 2))
    model[0].weight.data = torch.eye(2)
    model[2].weight.data, model[2].bias.data = torch.eye(2), torch.tensor([-0.5, 9.0])
    # Only the first and the last differ in one sign alone, and that flips the first logit.
    x = np.array([[-1.5, 2], [2, -3], [2, 2]], np.float32)
    for rows, covered in ((x, 1), (x[:2], 0)):
        measured = fuzzcore.coverage(model, rows, coverage="ss", batch_size=2)
        assert measured.coverage["ss"] == {"covered": covered, "total": 4}
