"""Count the seeds that each transfer method breaks on a target, with one sample a seed.

The photo cases download their models, and need `pip install transformers`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import fuzzcore
from benchmarks.support import networks
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import run_campaign, temporary_corpus
from benchmarks.support.data import CASES, IMAGENET_NORMALISATION, photos

#: The settings of every transfer campaign.
TRANSFER: dict[str, Any] = {"preset": "taefuzz", "black_box": True}
_TARGETED_CT = "rmi:target=own,ct=true"


def _with_targets(images: NDArray[Any], labels: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """Return the seeds with a third array, which gives each seed a random wrong class."""
    shifts = np.random.default_rng(0).integers(1, 10, len(labels))
    return images, labels, (labels + shifts) % 10


def on_cifar(seeds: int) -> dict[str, Any]:
    """Return the settings for a transfer from ResNet-20 to ResNet-56."""
    return {
        "model": networks.cifar_resnet(56),
        **IMAGENET_NORMALISATION,
        "surrogate": {"model": networks.cifar_resnet(20), **IMAGENET_NORMALISATION},
        "seeds": _with_targets(*CASES["resnet20"].first_seeds(seeds)),
    }


def on_digits(seeds: int) -> dict[str, Any]:
    """Return the settings for a transfer from DeepHunter's LeNet-5 to DeepXplore's."""
    return {
        "model": CASES["deepxplore-lenet5"].model,
        "surrogate": CASES["lenet5"].model,
        "seeds": _with_targets(*CASES["lenet5"].first_seeds(seeds)),
    }


def on_photos(seeds: int, model: str = "hf:google/vit-base-patch16-224") -> dict[str, Any]:
    """Return the settings for a transfer from ResNet-18 to `model`."""
    surrogate = {"model": networks.resnet18(), **IMAGENET_NORMALISATION}
    return {"model": model, "surrogate": surrogate, **photos(seeds)}


class Comparison(NamedTuple):
    """Some methods, compared on one pair of models."""

    settings: Callable[[int], dict[str, Any]]
    #: How many seeds to load, including those that the target gets wrong.
    seeds: int
    #: Each as MUTATOR@RADIUS, with the radius in 8-bit levels.
    methods: list[str]


COMPARISONS = {
    "cifar": Comparison(on_cifar, 200, ["mi@4", "vmi@4", "rmi@4", "rmi:rho=alpha@4"]),
    "cifar-npc": Comparison(
        on_cifar,
        100,
        ["rmi:neighbours=2@16", "rmi:neighbours=2,npc=true@16", "rmi:neighbours=2,npc=true@32"],
    ),
    "digits-targeted": Comparison(on_digits, 200, ["mi:target=own@64", f"{_TARGETED_CT}@64"]),
    "cifar-targeted": Comparison(
        on_cifar, 120, ["mi:target=own@16", f"{_TARGETED_CT},neighbours=3@16"]
    ),
    "photos": Comparison(on_photos, 44, ["mi@16", "vmi:neighbours=11@16", "rmi:neighbours=2@16"]),
    "photos-npc": Comparison(on_photos, 44, ["mi:npc=true@16", "mi:npc=true@32"]),
    "photos-targeted": Comparison(
        partial(on_photos, model="hf:microsoft/resnet-50"),
        16,
        ["mi:target=own@16", f"{_TARGETED_CT},neighbours=1@16"],
    ),
}


def measure(method: str, settings: dict[str, Any]) -> str:
    """Run a campaign of one method, and return its figures as a line of text."""
    mutator, levels = method.split("@")
    with temporary_corpus() as corpus:
        run = fuzzcore.run(corpus=corpus, mutator=mutator, radius=int(levels) / 255, **settings)
        quality = fuzzcore.open(corpus).quality()
    ((name, counts),) = run.mutators.items()
    figures = {key: counts[key] for key in ("success_rate", "target_rate") if counts[key]}
    figures |= quality.get(name, {})
    phrases = [f"{mutator}, {levels}/255: {run.seeds_broken} of {run.seeds_tried}"]
    phrases += [f"{key} {value:.4g}" for key, value in figures.items()]
    phrases.append(f"{run.surrogate_queries / run.samples:.0f} passes a seed")
    return ", ".join(phrases)


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__, COMPARISONS)
    parser.add_argument("--seeds", type=int, help="to load, with those that the target gets wrong")
    parser.add_argument("--only", nargs="+", metavar="SPEC@LEVELS", help="other mutators and radii")
    parser.add_argument("--rng", type=int, default=1)
    options = parser.parse_args(arguments)
    for name in options.parts:
        comparison = COMPARISONS[name]
        settings = comparison.settings(options.seeds or comparison.seeds)
        settings |= TRANSFER | {"rng": options.rng}
        # A campaign of one sample tells how many seeds the target gets right.
        settings["samples"] = run_campaign(mutator="fgsm", samples=1, **settings).seeds
        for method in options.only or comparison.methods:
            print(f"{name}, {measure(method, settings)}", flush=True)
