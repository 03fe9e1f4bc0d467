"""`coverage` lists the uncovered neurons, and calls one unreachable only if it is."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from fuzzcore.inputs.space import UnitSpace
from fuzzcore.target.hooks import ForwardHooks
from fuzzcore.testsets import unreachable
from fuzzcore_plugins.trackers.neurons import Boundaries, NeuronCoverage, Sections
from support import DENSE, LENET, SEEDS, digits, offering

RAW = "nc:scale=none,threshold=0"
GREY = np.full((4, 1, 2, 2), 102, np.uint8)  # Each value is 0.4.
GREY[:, 0, 0, 0] = 102, 101, 100, 99


def planted(after=None):
    """Return a network whose neuron 1 is on above a sum of 2.4. Neuron 2 is never on."""
    first, last = nn.Linear(4, 3), nn.Linear(3, 1)
    first.weight.data = torch.tensor([[1.0] * 4, [1.0] * 4, [-1.0] * 4])
    first.bias.data = torch.tensor([0, -2.4, -0.1])
    last.weight.data.fill_(1)
    return nn.Sequential(nn.Flatten(), first, nn.ReLU(), after or nn.Identity(), last)


def measure(model, seeds=GREY, **settings):
    return fuzzcore.coverage(model, seeds, **{"task": "regression", "coverage": RAW} | settings)


@pytest.mark.parametrize(
    ("norm", "too_small", "enough"),
    [("linf", 0.199, 0.204), ("l2", 0.399, 0.41), ("l1", 0.799, 0.81), ("l0", 1, 2)],
)
@pytest.mark.parametrize("is_deep", [False, True])
def test_a_planted_neuron_is_unreachable_only_until_the_radius_reaches_it(
    norm, too_small, enough, is_deep
):
    model = planted()
    if is_deep:  # These layers change nothing, but intervals lose the shape of the ball in them.
        model[0] = nn.Sequential(nn.Flatten(), nn.ReLU(), nn.ReLU())
    near, far = (measure(model, norm=norm, radius=r) for r in (too_small, enough))
    assert near.uncovered == far.uncovered == {"nc": ["2[1]", "2[2]"]}
    assert (near.unreachable, far.unreachable) == ({"nc": ["2[1]", "2[2]"]}, {"nc": ["2[2]"]})


def test_one_ball_among_many_that_reaches_a_neuron_prevents_the_proof():
    seeds = np.repeat(GREY, 500, 0)
    assert "2[1]" in measure(planted(), seeds, norm="linf", radius=0.1).unreachable["nc"]
    seeds[1234] = 140
    assert measure(planted(), seeds, norm="linf", radius=0.1).unreachable["nc"] == ["2[2]"]


def test_the_ball_is_measured_before_the_normalisation():
    settings = {"mean": 0.2, "std": 0.5, "norm": "linf"}  # This maps 0.4 to itself.
    assert "2[1]" in measure(planted(), radius=0.09, **settings).unreachable["nc"]
    assert "2[1]" not in measure(planted(), radius=0.11, **settings).unreachable["nc"]


def test_the_rules_follow_each_criterions_options():
    def proved(spec, **settings):
        ball = {"norm": "linf", "radius": 0.3, "layers": "2"}
        return next(iter(measure(planted(), coverage=spec, **ball | settings).unreachable.values()))

    # Neuron 0 goes from 0.4 to 2.8, and neuron 1 up to 0.4.
    assert proved("nc:scale=none,threshold=0.41") == ["2[1]", "2[2]"]
    assert proved("nc:scale=none,threshold=0.39") == ["2[2]"]
    assert proved("nc:threshold=0.1") == ["2[2]"]
    assert proved("tknc:k=1") == ["2[2]"]
    assert proved("snac") == ["2[2]"]
    assert proved("snac", profile=np.full_like(GREY, 200)) == ["2[0]", "2[1]", "2[2]"]


def test_a_dead_neuron_that_can_win_a_tie_is_not_unreachable():
    model = planted()
    model[1].weight.data = torch.tensor([[-1.0] * 4, [-1.0] * 4, [1.0] * 4])
    model[1].bias.data = torch.tensor([-1, -1, -1.5])
    near, far = (
        measure(model, coverage="tknc:k=1", norm="linf", radius=r).unreachable["tknc"]
        for r in (0.01, 0.1)
    )
    assert (near, far) == (["2[0]", "2[1]"], ["2[1]"])


def test_a_neuron_that_only_rounding_switches_on_is_not_unreachable():
    class Rounds(nn.Module):
        def forward(self, x):
            x = x.flatten(1)
            return torch.relu((x + 2.0**23) - 2.0**23 - x - 0.05) + x

    assert Rounds()(torch.tensor([[0.6]])) > 0.6
    result = measure(Rounds(), norm="linf", radius=0.25)
    assert (len(result.uncovered["nc"]), result.unreachable["nc"]) == (4, [])


class Tangled(nn.Module):
    """A network with a reused module, functions, a side branch, work in place and a softmax."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.side = nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.Linear(36, 8)
        self.relu, self.hidden, self.last = nn.ReLU(True), nn.Linear(24, 8), nn.Linear(8, 5)
        self.norm.running_mean.normal_(0, 0.4)

    def forward(self, x):
        side = nn.functional.leaky_relu(self.side(x.flatten(1)))
        x = nn.functional.max_pool2d(self.relu(self.norm(self.conv(x))), 2)
        x = self.relu(self.hidden(x.flatten(1)))
        return self.last(nn.functional.relu6(x + side)).softmax(1)


class Values(ForwardHooks):
    """Keeps each layer's neurons, with their gradients."""

    def __init__(self):
        super().__init__()
        self.layers = {}

    def leave(self, name, tensor):
        self.layers[name] = tensor.mean((2, 3)) if tensor.ndim == 4 else tensor.clone()


def attack(model, seeds, neurons, norm, radius):
    """Return inputs in the seeds' balls that gradient steps have pushed towards the neurons."""
    ball = fuzzcore.Ball(UnitSpace(seeds.shape[1:], 255), norm, radius)
    centres = torch.from_numpy(seeds).repeat(len(neurons), 1, 1, 1) / 255
    inputs, found = centres + radius * torch.randn_like(centres) / 4, []
    for _ in range(8):
        inputs = ball.confine(inputs.detach(), centres)[0].requires_grad_()
        found.append((inputs.detach() * 255).round().byte())
        with (values := Values()).attached_to(model):
            model(inputs)
        values.layers["(logits)"], total = values.layers["last"], 0
        for number, neuron in enumerate(neurons):
            layer, _, index = neuron[:-1].rpartition("[")
            total += values.layers[layer].split(len(seeds))[number][:, int(index)].sum()
        # A ReLU that is off has no gradient, so some noise keeps those rows moving.
        step = torch.autograd.grad(total, inputs)[0] + 1e-6 * torch.randn_like(inputs)
        step = step.sign() if norm == "linf" else step / step.norm(2, (2, 3), keepdim=True)
        inputs = inputs + (1 if norm == "l0" else radius) * step
    return torch.cat(found).numpy()


@pytest.mark.parametrize("layers", [None, "*"])
@pytest.mark.parametrize(("norm", "radius"), [("linf", 0.04), ("l2", 0.3), ("l1", 0.9), ("l0", 1)])
def test_an_attack_covers_more_neurons_but_none_that_is_unreachable(norm, radius, layers):
    torch.manual_seed(0)
    model, seeds = Tangled().eval(), torch.randint(256, (5, 1, 6, 6), dtype=torch.uint8).numpy()
    criteria = ["nc:threshold=0.5", f"{RAW},as=raw", "tknc:k=2", "snac"]
    profile = torch.randint(256, (300, 1, 6, 6), dtype=torch.uint8).numpy()
    settings = {"coverage": criteria, "profile": profile, "layers": layers, "force": True}
    before = fuzzcore.coverage(model, seeds, norm=norm, radius=radius, **settings)
    inputs = attack(model, seeds, sorted(set().union(*before.uncovered.values())), norm, radius)
    after = fuzzcore.coverage(model, np.concatenate([seeds, inputs]), **settings)
    for name, proved in before.unreachable.items():
        assert set() < set(proved) <= set(after.uncovered[name])
    assert sum(map(len, after.uncovered.values())) < sum(map(len, before.uncovered.values()))
    proved_layers = {n.partition("[")[0] for each in before.unreachable.values() for n in each}
    assert proved_layers >= {"relu", "relu#2", "leaky_relu()", "relu6()"}
    assert "(logits)" in proved_layers or norm == "l0"


@pytest.mark.parametrize("model", [LENET, DENSE])
def test_samples_reach_no_unreachable_neuron_of_an_onnx_model(model):
    seeds = digits()[0][:2]
    before = fuzzcore.coverage(model, seeds, norm="linf", radius="2/255")
    noise = np.random.default_rng(0).choice([-2, 2], (300, *seeds.shape))
    samples = (seeds + noise).clip(0, 255).astype(np.uint8).reshape(-1, *seeds.shape[1:])
    after = fuzzcore.coverage(model, samples)
    for name in ("nc", "tknc"):
        assert len(before.unreachable[name]) > len(before.uncovered[name]) / 2
        assert set(before.unreachable[name]) <= set(after.uncovered[name])


@pytest.mark.parametrize(("kind", "options"), [(Boundaries, {}), (Sections, {"k": 4})])
def test_a_rule_for_ranges_holds_just_if_its_tracker_gains_nothing(kind, options):
    torch.manual_seed(0)
    setup = SimpleNamespace(layers=[fuzzcore.Layer("relu", 200)], device="cpu")
    tracker = kind(setup, **options)

    class Rows(SimpleNamespace):
        def __len__(self):
            return len(self.values)

    tracker.profile(Rows(values=torch.randn(3, 200).relu()))
    tracker.update(Rows(values=torch.randn(4, 200).relu()))
    lower, upper = torch.randn(2, 1, 200).relu().sort(0).values
    bounds = fuzzcore.LayerBounds(lower.double(), upper.double(), None, None)
    holds = tracker.rules_out(bounds, slice(None))[0]
    before = tracker.covered.clone()
    between = lower.lerp(upper, torch.linspace(0, 1, 999)[:, None])
    ends = torch.stack([tracker.low, tracker.high]).clamp(lower, upper)
    tracker.update(Rows(values=torch.cat([between, ends])))
    assert holds.equal((tracker.covered == before).view(200, -1).all(1))
    assert 10 < holds.sum() < 190


def test_a_final_sigmoid_is_not_taken_for_its_input():
    model = nn.Sequential(*planted()[:2], nn.Sigmoid())
    result = measure(model, coverage="nc:scale=none,threshold=0.4", norm="linf", radius=0.3)
    assert (result.uncovered["nc"], result.unreachable["nc"]) == (["2[1]", "2[2]"], [])
    assert "2 cannot be bounded" in result.note


def test_a_model_that_mixes_the_rows_of_a_batch_gets_no_proof():
    class Centred(nn.Module):
        def forward(self, x):
            return torch.relu(x - x.mean(0) - 0.01) + x

    result = measure(planted(Centred()), norm="linf", radius=0.3)
    assert result.unreachable["nc"] == []
    assert "other values than it was traced to" in result.note


def test_a_model_that_cannot_be_bounded_still_gets_its_list():
    result = measure(planted(nn.Tanh()))
    assert (result.uncovered["nc"][:2], result.unreachable["nc"]) == (["2[1]", "2[2]"], [])
    assert "uses tanh" in result.note


def test_a_large_model_is_not_traced(monkeypatch):
    monkeypatch.setattr("fuzzcore.verification.network.tracing._Tracer._record", None)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].bias.data[5] = -99
    result = measure(
        model, np.random.default_rng(0).integers(256, size=(2, 224, 224, 3), dtype="B")
    )
    assert "1[5]" in result.uncovered["nc"]
    assert "would take long" in result.note


def test_goals_that_take_too_much_work_are_given_up_and_not_proved(monkeypatch):
    monkeypatch.setattr(unreachable, "_MOST_WORK", 1)
    result = measure(planted(), norm="l2", radius=0.3)
    assert result.unreachable["nc"] == ["2[2]"]
    assert "Tighter bounds on 1 of the neurons would take long" in result.note


def test_a_subclass_that_covers_otherwise_gets_no_proof_from_its_base():
    class Inverted(NeuronCoverage):
        def update(self, trial):
            return self.cover_mask(trial.scaled_values < -1)

    plugin = offering(trackers={"nc": Inverted})
    result = measure(planted(), coverage="Mine/nc", plugin=plugin)
    assert (len(result.uncovered["nc"]), result.unreachable["nc"]) == (4, [])


def test_the_command_lists_neurons_by_layer_and_all_of_them_as_json(cli, refused):
    command = "coverage", DENSE, SEEDS, "--max-seeds", 20, "--norm", "linf", "--radius", "1/255"
    text, result = cli(*command).out, cli(*command, "--json").json
    for name in ("nc", "tknc"):
        counts = result["coverage"][name]
        assert len(result["uncovered"][name]) == counts["total"] - counts["covered"]
        assert (
            f"{name} leaves {len(result['uncovered'][name])} neurons uncovered:\n  relu1[" in text
        )
        assert f"{len(result['unreachable'][name])} of them are unreachable" in text
    assert result["uncovered"]["kmnc"]
    assert "relu1[42]" in result["unreachable"]["nc"]
    assert result["ball"] == "L-infinity distance 1/255"
    refused(["coverage", DENSE, SEEDS, "--radius", "8/255"], "--norm linf")
