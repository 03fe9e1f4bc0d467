"""The preset `conditions`, and plugins whose components have the names of its mutators."""

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.registry.discovery import Registry
from support import LENET, SEEDS, offering, write

CONDITIONS = """brightness contrast gamma saturation hue white_balance shadow glare fog rain snow
frost noise shot_noise impulse_noise blur defocus glass motion zoom_blur jpeg pixelate elastic
rotate scale translate"""
COLOUR = ("saturation", "hue", "white_balance")
RUN = {"corpus": "c", "samples": 300, "max_seeds": 20, "rng": 1}


@pytest.mark.parametrize("kind", ["colour", "grey", "grey in three channels"])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_the_preset_runs_every_condition_that_suits_the_seeds(kind, task, caplog):
    seeds = np.random.default_rng(0).integers(0, 256, (20, 3, 16, 16), np.uint8)
    if kind != "colour":
        seeds = seeds[:, :1].repeat(1 if kind == "grey" else 3, 1)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(seeds[0].size, 2))
    weights = torch.randn(model[1].weight.shape, generator=torch.Generator().manual_seed(0))
    model[1].weight.data = (weights - weights.mean(1, keepdim=True)) / 10
    outputs = model(torch.from_numpy(seeds) / 255).detach().numpy()
    labels = outputs.argmax(1) if task == "classification" else outputs + 0.01
    summary = fuzzcore.run(model, (seeds, labels), preset="conditions", task=task, **RUN)
    expected = [name for name in CONDITIONS.split() if kind == "colour" or name not in COLOUR]
    assert list(summary.mutators) == expected
    assert "goes on without" not in caplog.text
    oracles = {finding.oracle for finding in summary.corpus.findings()}
    assert oracles == {"label" if task == "classification" else "metamorphic"}


class Gamma(fuzzcore.Transformation):
    """A plugin's own gamma, which has the words of the built-in one and makes every digit black."""

    def __init__(self, setup, *, low: float = 0.4, high: float = 2.2):
        super().__init__(setup, low, high)

    def apply(self, images, parameters):
        return images * 0


def is_all_black(summary):
    findings = list(summary.corpus.findings())
    return bool(findings) and not any(finding.input.any() for finding in findings)


@pytest.mark.parametrize(
    ("kind", "name"), [("mutator", "texture"), ("mutator", "snow"), ("oracle", "task")]
)
def test_a_plugin_keeps_any_name_that_the_first_release_left_free(kind, name):
    registry = Registry(
        [offering(**{"mutators": {"fog": Gamma, name: Gamma}, "oracles": {name: Gamma}})]
    )
    assert registry.find(kind, name).value is Gamma
    assert registry.find(kind, name, prefer="fuzzcore").value is not Gamma
    with pytest.raises(fuzzcore.InputError, match="2 plugins offer"):
        registry.find("mutator", "fog")


@pytest.mark.parametrize("spec", ["gamma", "chain:rule=deeptest,of=gamma"])
@pytest.mark.parametrize(
    "plugin",
    [offering(mutators={"gamma": Gamma}), offering(mutators={"Gamma": Gamma}), Gamma],
    ids=["same name", "other case", "class"],
)
def test_a_plugin_keeps_the_name_of_a_corruption(spec, plugin):
    assert is_all_black(fuzzcore.run(LENET, SEEDS, mutator=spec, plugin=plugin, **RUN))
    assert is_all_black(fuzzcore.resume("c", plugin=plugin, samples=300))


@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "conditions"},
        {"mutator": "fuzzcore/gamma"},
        {"mutator": "chain:of=fuzzcore/gamma"},
    ],
    ids=str,
)
def test_the_preset_and_the_full_name_get_the_built_in_corruption(settings):
    plugin = offering(mutators={"gamma": Gamma})
    summary = fuzzcore.run(LENET, SEEDS, plugin=plugin, **settings, **RUN | {"samples": 3000})
    assert all(finding.input.any() for finding in summary.corpus.findings())


def test_a_plugin_keeps_the_name_of_the_preset():
    registry = Registry([offering(presets={"conditions": write("mine.toml", "radius = 1")})])
    assert registry.find("preset", "conditions").package != "fuzzcore"
    assert registry.find("preset", "fuzzcore/conditions").package == "fuzzcore"


@pytest.mark.parametrize("spec", ["gamma", "chain:rule=deeptest,of=gamma"])
def test_the_built_in_corruption_never_stands_for_a_stored_campaigns_plugin(spec):
    fuzzcore.run(LENET, SEEDS, mutator=spec, plugin=offering(mutators={"gamma": Gamma}), **RUN)
    with pytest.raises(fuzzcore.InputError, match="gamma"):
        fuzzcore.resume("c", samples=300)


def test_a_later_plugin_never_stands_for_a_stored_campaigns_corruption():
    plugin = offering(mutators={"gamma": Gamma})
    fuzzcore.run(LENET, SEEDS, mutator="gamma", **RUN)
    assert not is_all_black(fuzzcore.resume("c", plugin=plugin, samples=300))
    fuzzcore.run(LENET, SEEDS, mutator="chain:of=gamma", **RUN | {"corpus": "chain"})
    with pytest.raises(fuzzcore.InputError, match="built-in gamma"):
        fuzzcore.resume("chain", plugin=plugin, samples=300)
