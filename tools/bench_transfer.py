"""How many seeds each transfer method breaks on a target, with one sample a seed.

The photo cases download their models: pip install transformers
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fuzzcore
import networks
from reference import CASES as CASES_OF_DIGITS
from reference import data_folder

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_CT_RP = "rmi:target=own,ct=true"


def cifar(seeds: int) -> dict[str, Any]:
    folder = data_folder() / "cifar10"
    target, surrogate = (
        {
            "model": f"{networks.__file__}:{name}",
            "weights": folder / f"models/akamaster_{name}.safetensors",
            **IMAGENET,
        }
        for name in ("resnet56", "resnet20")
    )
    with np.load(folder / "test1000.npz") as archive:
        x, y = archive["x"][:seeds], archive["y"][:seeds]
    return target | {"surrogate": surrogate, "seeds": (x, y, _other_classes(y))}


def digits(seeds: int) -> dict[str, Any]:
    x, y = CASES_OF_DIGITS["lenet5"].first_seeds(seeds)
    target, surrogate = (CASES_OF_DIGITS[name].model for name in ("deepxplore-lenet5", "lenet5"))
    return {"model": target, "surrogate": surrogate, "seeds": (x, y, _other_classes(y))}


def _other_classes(labels: NDArray[Any]) -> NDArray[Any]:
    return np.asarray((labels + np.random.default_rng(0).integers(1, 10, len(labels))) % 10)


def photos(seeds: int, model: str = "hf:google/vit-base-patch16-224") -> dict[str, Any]:
    return {
        "model": model,
        "surrogate": {"model": networks.trained_resnet18(), **IMAGENET},
        "seeds": data_folder() / "imagenet/labels.csv",
        "size": 224,
        "max_seeds": seeds,
    }


#: By name: the models, the seeds to load, and each mutator with its radius in levels.
CASES: dict[str, tuple[Callable[[int], dict[str, Any]], int, list[tuple[str, int]]]] = {
    "cifar": (cifar, 200, [("mi", 4), ("vmi", 4), ("rmi", 4), ("rmi:rho=alpha", 4)]),
    "cifar-npc": (
        cifar,
        100,
        [
            ("rmi:neighbours=2", 16),
            ("rmi:neighbours=2,npc=true", 16),
            ("rmi:neighbours=2,npc=true", 32),
        ],
    ),
    "digits-targeted": (digits, 200, [("mi:target=own", 64), (_CT_RP, 64)]),
    "cifar-targeted": (cifar, 120, [("mi:target=own", 16), (f"{_CT_RP},neighbours=3", 16)]),
    "photos": (photos, 44, [("mi", 16), ("vmi:neighbours=11", 16), ("rmi:neighbours=2", 16)]),
    "photos-npc": (photos, 44, [("mi:npc=true", 16), ("mi:npc=true", 32)]),
    "photos-targeted": (
        partial(photos, model="hf:microsoft/resnet-50"),
        16,
        [("mi:target=own", 16), (f"{_CT_RP},neighbours=1", 16)],
    ),
}


def campaign(**settings: Any) -> tuple[fuzzcore.Summary, dict[str, dict[str, float]]]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"], corpus = folder, Path(folder, "c")
        summary = fuzzcore.run(corpus=corpus, preset="taefuzz", black_box=True, **settings)
        return summary, fuzzcore.open(corpus).quality()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--seeds", type=int, help="to load, with those that the target gets wrong")
    parser.add_argument("--only", nargs="+", metavar="SPEC@LEVELS", help="other mutators and radii")
    parser.add_argument("--rng", type=int, default=1)
    options = parser.parse_args()
    for name in options.cases:
        load, count, rows = CASES[name]
        if options.only:
            rows = [(spec, int(levels)) for spec, levels in (o.split("@") for o in options.only)]
        settings = load(options.seeds or count) | {"rng": options.rng}
        seeds = campaign(mutator="fgsm", samples=1, **settings)[0].seeds
        for spec, levels in rows:
            summary, quality = campaign(
                mutator=spec, radius=levels / 255, samples=seeds, **settings
            )
            (counts,) = summary.mutators.values()
            figures = {key: counts[key] for key in ("success_rate", "target_rate") if counts[key]}
            figures |= next(iter(quality.values()), {})
            print(
                f"{name}, {spec}, {levels}/255: {summary.seeds_broken} of {summary.seeds_tried}",
                *(f"{key} {value:.4g}" for key, value in figures.items()),
                f"{summary.surrogate_queries / summary.samples:.0f} passes a seed",
                sep=", ",
                flush=True,
            )


if __name__ == "__main__":
    main()
