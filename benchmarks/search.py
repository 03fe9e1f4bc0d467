"""Measure the default search against the best attacks of other libraries, at equal queries.

`lenet5` counts seeds, pairs and findings. `photos` breaks 20 photos with few queries, and `scores`
does so without gradients. `distance` measures least distances, `labels` searches by bare labels,
and `robust` attacks adversarially trained models. Every row that a model runs is a query.
"""

import csv
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import fuzzcore
from benchmarks.support import networks
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import temporary_corpus
from benchmarks.support.data import (
    CASES,
    IMAGENET_NORMALISATION,
    Case,
    as_batch,
    converted_module,
    data_folder,
)
from benchmarks.support.runtime import export_onnx, onnx_classifier, pngs_that_hold

_TEST_DIGITS = "mnist/t10k-images-idx3-ubyte.gz"
_ORDERS = {"l2": 2, "linf": torch.inf, "l1": 1, "l0": 0}
_PHOTOS, _SIDE = 20, 224

#: Takes a model, inputs and labels, and returns the attacked inputs.
Attack = Callable[[nn.Module, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Subject:
    """A model with its seeds, as both a campaign and a peer can take it."""

    name: str
    #: What the campaign tests, and the same network as a module and as an ONNX file.
    model: Any
    module: nn.Module
    file: Path
    seeds: tuple[NDArray[Any], NDArray[Any]]
    normalisation: dict[str, Any]

    def campaign(self, **settings: Any) -> tuple[fuzzcore.Summary, str]:
        """Run a campaign. Return its totals, and how many findings hold as PNGs on onnxruntime."""
        with temporary_corpus() as corpus:
            settings = {"rng": 1, **self.normalisation, **settings}
            run = fuzzcore.run(self.model, self.seeds, corpus=corpus, **settings)
            held = pngs_that_hold(corpus, self.file, **self.normalisation)
        return run, f"{held:,} of {run.findings:,} findings hold"

    def attack(self, attack: Attack, norm: str) -> tuple[Tensor, Tensor, int]:
        """Run a peer on the seeds that the model gets right.

        Return its distances before and after rounding to the grid, and its queries. A distance is
        infinite where the input does not fail.
        """
        model = networks.Normalised(self.module, **self.normalisation).eval().requires_grad_(False)
        x, y = as_batch(self.seeds[0]), torch.from_numpy(self.seeds[1]).long()
        is_right, rows = model(x).argmax(1) == y, list[int]()
        x, y = x[is_right], y[is_right]
        with model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0]))):
            attacked = attack(model, x, y).detach()

        def distances(inputs: Tensor) -> Tensor:
            sizes: Tensor = torch.linalg.vector_norm((inputs - x).flatten(1), _ORDERS[norm], 1)
            return sizes.where(model(inputs).argmax(1) != y, torch.inf)

        return distances(attacked), distances((attacked * 255).round() / 255), sum(rows)


def of_case(case: Case, count: int) -> Subject:
    module, seeds = converted_module(case.model), case.first_seeds(count)
    return Subject(case.model.stem, case.model, module, case.model, seeds, case.normalisation)


def on_digits(model: str, count: int) -> Subject:
    return of_case(Case(f"{model}.onnx", _TEST_DIGITS, {}), count)


class _Logits(nn.Module):
    def __init__(self, name: str) -> None:
        from transformers import AutoModelForImageClassification

        super().__init__()
        self.network = AutoModelForImageClassification.from_pretrained(name)

    def forward(self, x: Tensor) -> Any:
        return self.network(x).logits


@cache
def on_photos(name: str, folder: Path) -> Subject:
    """Return an ImageNet model with the first photos that it gets right, stretched to its size."""
    module = networks.resnet18() if name == "resnet18" else _Logits(name).eval()
    normalisation = (
        {"mean": [0.5] * 3, "std": [0.5] * 3} if "vit" in name else IMAGENET_NORMALISATION
    )
    index = data_folder() / "imagenet/labels.csv"
    rows = list(csv.DictReader(index.read_text("utf-8").splitlines()))[: _PHOTOS + 10]
    images = (np.asarray(cv2.imread(str(index.parent / row["file"])))[..., ::-1] for row in rows)
    x = np.stack(
        [cv2.resize(each, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA) for each in images]
    )
    x, y = x.astype(np.uint8), np.array([int(row["label"]) for row in rows])
    with torch.no_grad():
        answers = networks.Normalised(module, **normalisation)(as_batch(x)).argmax(1)
    right, file = np.flatnonzero(answers.numpy() == y)[:_PHOTOS], folder / f"{Path(name).name}.onnx"
    export_onnx(module, (3, _SIDE, _SIDE), file)
    return Subject(name, module, module, file, (x[right], y[right]), normalisation)


def foolbox(name: str, steps: int, **options: Any) -> Attack:
    import foolbox

    attack = getattr(foolbox.attacks, name)(steps=steps, **options)
    return lambda model, x, y: attack.run(foolbox.PyTorchModel(model, (0, 1), device="cpu"), x, y)


def torchattacks(name: str, **options: Any) -> Attack:
    import torchattacks

    return lambda model, x, y: getattr(torchattacks, name)(model, **options)(x, y)


def lenet5(_: Path) -> None:
    subject = of_case(CASES["lenet5"], 1000)
    for settings in ({}, {"black_box": True}, {"preset": "mul2"}):
        run, held = subject.campaign(radius=2, queries=370_000, **settings)
        figures = f"{run.seeds_broken} seeds, {run.class_pairs} pairs, {run.seconds:.0f} s"
        print(f"{settings}: {figures}; {held}", flush=True)


def photos(folder: Path) -> None:
    for name in ("resnet18", "microsoft/resnet-50", "google/vit-base-patch16-224"):
        run, held = on_photos(name, folder).campaign(queries=15 * _PHOTOS)
        median = run.median_least_distance
        print(f"{name}: {run.seeds_broken} of {run.seeds}, median {median}; {held}", flush=True)


def scores(folder: Path) -> None:
    subject = on_photos("resnet18", folder)
    for levels in (13, 5):
        for rng in range(1, 6):
            square = torchattacks("Square", eps=levels / 255, n_queries=100, seed=rng)
            distances, _, queries = subject.attack(square, "linf")
            settings = {"norm": "linf", "radius": levels / 255, "black_box": True}
            run, held = subject.campaign(queries=queries, rng=rng, **settings)
            broken = f"Square {distances.isfinite().sum()}, ours {run.seeds_broken}"
            print(f"{levels}/255, {queries} queries: {broken}; {held}", flush=True)


def distance(folder: Path) -> None:
    lenet, resnet = on_digits("mnist/models/deephunter_lenet5", 200), of_case(CASES["resnet20"], 50)
    # The radii of the digits are wide enough for nearly all to break. The others are the defaults.
    cases: list[tuple[Subject, str, float | None, int]] = [
        (lenet, "l2", 4, 100),
        (on_digits("robust/mnist_ddn_l2", 100), "l2", 4, 100),
        (resnet, "l2", None, 100),
        (on_photos("resnet18", folder), "l2", None, 40),
        *((lenet, norm, radius, 100) for norm, radius in (("linf", 0.3), ("l1", 20), ("l0", 20))),
        *((resnet, norm, None, 100) for norm in ("linf", "l1", "l0")),
    ]
    for subject, norm, radius, each in cases:
        peers = {
            "l2": {"DDN": foolbox("DDNAttack", each)},
            "linf": {
                "FMN": foolbox("LInfFMNAttack", each),
                "DeepFool": foolbox("LinfDeepFoolAttack", each // 10),
                "FAB": torchattacks("FAB", eps=1, steps=each // 2),
            },
            "l1": {
                "FMN": foolbox("L1FMNAttack", each),
                "EAD": foolbox("EADAttack", each // 6, binary_search_steps=3, initial_const=10),
            },
            "l0": {"FMN": foolbox("L0FMNAttack", each)},
        }[norm]
        figures = []
        for name, attack in peers.items():
            exact, rounded, queries = subject.attack(attack, norm)
            medians = (statistics.median(values.tolist()) for values in (exact, rounded))
            figures.append("{} {:.4g}, rounded {:.4g}, in {}".format(name, *medians, queries))
        run, held = subject.campaign(norm=norm, radius=radius, queries=each * len(exact))
        ours = f"ours {run.median_least_distance} in {run.queries}"
        print(f"{subject.name}, {norm}: {ours}; {'; '.join(figures)}; {held}", flush=True)


def labels(_: Path) -> None:
    subject = on_digits("mnist/models/deephunter_lenet5", 200)
    subject = replace(subject, model=onnx_classifier(subject.file))
    for norm, radius in (("l2", 2), ("linf", 38 / 255)):
        run, held = subject.campaign(norm=norm, radius=radius, queries=200_000)
        print(f"{norm} {radius:.3g}: {run.seeds_broken} of {run.seeds}; {held}", flush=True)


def robust(_: Path) -> None:
    for model, seeds, levels, queries in (
        ("mnist_cnn_a_adv_linf", "robust/mnist_sdp200.npz", 76, 200_000),
        ("cifar_cnn_a_adv_linf", "robust/cifar_sdp200.npz", 2, 50_000),
        ("mnist_trades_linf", _TEST_DIGITS, 76, 60_000),
        ("mnist_fastfgsm_linf", _TEST_DIGITS, 76, 60_000),
    ):
        subject = of_case(Case(f"robust/{model}.onnx", seeds, {}), 200)
        run, held = subject.campaign(norm="linf", radius=levels / 255, queries=queries)
        attacks = (torchattacks(name, eps=levels / 255, steps=100) for name in ("APGD", "APGDT"))
        first, second = (subject.attack(attack, "linf") for attack in attacks)
        broken = (first[0].isfinite() | second[0].isfinite()).sum()
        peers = f"APGD with targeted APGD {broken} in {first[2] + second[2]:,}"
        print(f"{model}: ours {run.seeds_broken} in {queries:,}; {peers}; {held}", flush=True)


def main(arguments: list[str]) -> None:
    parts = {part.__name__: part for part in (lenet5, photos, scores, distance, labels, robust)}
    parser = make_parser(__doc__, parts)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder:
        for part in options.parts:
            parts[part](Path(folder))
