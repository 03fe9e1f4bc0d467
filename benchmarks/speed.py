"""Measure a whole campaign's speed, as a share of a loop that only calls the model."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from benchmarks.support import networks
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import run_campaign
from benchmarks.support.data import CASES, IMAGENET_NORMALISATION, as_batch, photos, stock_module
from benchmarks.support.runtime import export_onnx
from benchmarks.support.timing import Alternation, Loop, forward_loop
from fuzzcore.target.process import keep_freed_memory

PRESETS = ("mul2", "guided", "deephunter", "deeptest", "tensorfuzz", "deepxplore", "taefuzz")
CAMPAIGNS: dict[str, dict[str, Any]] = {name: {"preset": name} for name in PRESETS} | {
    "mul2 with nc": {"preset": "mul2", "coverage": "nc"},
    "guided, black-box": {"black_box": True},
    "mul2, bfloat16": {"preset": "mul2", "bfloat16": True},
    "guided, bfloat16": {"bfloat16": True},
}
#: The setting by which a preset takes its second model. The same model serves again.
_SECOND_MODEL = {"deepxplore": "against", "taefuzz": "surrogate"}


class Network(NamedTuple):
    """One network, in the forms that the bare loop and the campaigns need."""

    #: The network in stock torch layers, and the shape of one input.
    module: nn.Module
    shape: tuple[int, ...]
    #: The settings that name its ONNX file and its normalisation, and those that name its seeds.
    model_settings: dict[str, Any]
    seed_settings: dict[str, Any]


def reference_network(name: str) -> Network:
    """Return a network of the reference data. One for colour images gets a third of the seeds."""
    case = CASES[name]
    shape = tuple(as_batch(case.first_seeds(1)[0]).shape[1:])
    model_settings = {"model": case.model, **case.normalisation}
    seed_settings = {"seeds": case.first_seeds(1000 // shape[0])}
    return Network(stock_module(case.model), shape, model_settings, seed_settings)


def resnet18(folder: Path) -> Network:
    """Return ResNet-18, after exporting it to an ONNX file in `folder`."""
    module, shape, file = networks.resnet18(), (3, 224, 224), folder / "resnet18.onnx"
    export_onnx(module, shape, file)
    return Network(module, shape, {"model": file, **IMAGENET_NORMALISATION}, photos(16))


def share_of_bare_loop(bare_loop: Loop, settings: dict[str, Any]) -> float:
    """Run a campaign. Return its rows a second through all models, over those of the bare loop."""
    alternation = Alternation([bare_loop], seconds=0.3)
    run = run_campaign(plugin=alternation, rng=1, **settings)
    assert alternation.startup_queries is not None
    rows = (run.queries - alternation.startup_queries) * (1 + len(run.against))
    rate = (rows + run.surrogate_queries) / (run.seconds - alternation.paused)
    return rate / alternation.mean_rates()[0]


def measure(name: str, network: Network, options: argparse.Namespace) -> dict[str, float]:
    """Return the median share of the bare loop that each campaign reaches on one network."""
    bare_loop = forward_loop(network.module, network.shape, options.device)
    print(f"{name}: the bare loop runs {bare_loop(1):,.0f} rows a second", flush=True)
    campaigns = {title: CAMPAIGNS[title] for title in options.campaigns}
    if "mul2" in campaigns:
        campaigns["mul2, as a module"] = campaigns["mul2"] | {"model": network.module}
    shares = {}
    for title, campaign in campaigns.items():
        settings = network.model_settings | network.seed_settings | campaign
        settings.update(time=options.seconds, device=options.device)
        if title in _SECOND_MODEL:
            settings[_SECOND_MODEL[title]] = network.model_settings
        rounds = [share_of_bare_loop(bare_loop, settings) for _ in range(options.rounds)]
        shares[title] = statistics.median(rounds)
    return shares


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__, [*CASES, "resnet18"], default=["lenet5", "resnet20", "resnet18"])
    parser.add_argument("--campaigns", nargs="+", default=list(CAMPAIGNS), choices=CAMPAIGNS)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=8, help="of a campaign, with its pauses")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(arguments)
    keep_freed_memory()  # the command does this, so both sides get the same advantage
    columns = []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts:
            network = resnet18(Path(folder)) if name == "resnet18" else reference_network(name)
            columns.append(measure(name, network, options))
    print(f"| Campaign | {' | '.join(options.parts)} |")
    for title in columns[0]:
        print(f"| {title} | {' | '.join(f'{shares[title]:.0%}' for shares in columns)} |")
