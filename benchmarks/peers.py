"""Compare the default search with Foolbox, ART and torchattacks, at equal queries and time.

The peers' results need not lie on the 8-bit grid.
"""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.support.arguments import make_parser
from benchmarks.support.data import CASES, Case, as_batch, stock_module
from benchmarks.support.networks import Normalised

_BATCH_SIZE = 250


def foolbox_pgd(
    model: nn.Module, x: Tensor, y: Tensor, norm: str, radius: float, queries: int
) -> Tensor:
    import foolbox

    attack = {"l2": foolbox.attacks.L2PGD, "linf": foolbox.attacks.LinfPGD}[norm](steps=queries)
    clipped: Tensor = attack(
        foolbox.PyTorchModel(model, (0, 1), device="cpu"), x, y, epsilons=radius
    )[1]
    return clipped


def art_pgd(
    model: nn.Module, x: Tensor, y: Tensor, norm: str, radius: float, queries: int
) -> Tensor:
    from art.attacks.evasion import ProjectedGradientDescentPyTorch
    from art.estimators.classification import PyTorchClassifier

    loss, order = nn.CrossEntropyLoss(), {"l2": 2, "linf": "inf"}[norm]
    wrapped = PyTorchClassifier(model, loss, x.shape[1:], 10, clip_values=(0, 1), device_type="cpu")
    # ART's default step does not depend on the radius, so take the step of Madry et al.
    step = 2.5 * radius / queries
    attack = ProjectedGradientDescentPyTorch(
        wrapped, order, radius, step, max_iter=queries, batch_size=_BATCH_SIZE, verbose=False
    )
    return torch.from_numpy(attack.generate(x.numpy(), y.numpy()))


def square(
    model: nn.Module, x: Tensor, y: Tensor, norm: str, radius: float, queries: int
) -> Tensor:
    import torchattacks

    attack = torchattacks.Square(model, norm.capitalize(), radius, n_queries=queries)
    attacked: Tensor = attack(x, y)
    return attacked


class Peer(NamedTuple):
    """An attack of another library."""

    attack: Callable[[nn.Module, Tensor, Tensor, str, float, int], Tensor]
    #: Whether the attack uses only the model's outputs.
    black_box: bool
    queries_per_seed: int


PEERS = {
    "Foolbox PGD": Peer(foolbox_pgd, black_box=False, queries_per_seed=100),
    "ART PGD": Peer(art_pgd, black_box=False, queries_per_seed=100),
    "torchattacks Square": Peer(square, black_box=True, queries_per_seed=400),
}


def run_peer(peer: Peer, case: Case, count: int, norm: str) -> tuple[int, int, float]:
    """Attack those of the first `count` seeds that the model gets right.

    Return how many were attacked, how many broke, and the seconds that the attack took.
    """
    torch.manual_seed(0)
    model = Normalised(stock_module(case.model), **case.normalisation).eval().requires_grad_(False)
    images, classes = case.first_seeds(count)
    x, y, radius = as_batch(images), torch.from_numpy(classes).long(), case.radii[norm]
    peer.attack(model, x[:2], y[:2], norm, radius, 2)  # keeps the library's import out of the time
    tried, broken, seconds = 0, 0, 0.0
    for inputs, labels in zip(x.split(_BATCH_SIZE), y.split(_BATCH_SIZE), strict=True):
        correct = model(inputs).argmax(1) == labels
        inputs, labels = inputs[correct], labels[correct]
        started = time.perf_counter()
        attacked = peer.attack(model, inputs, labels, norm, radius, peer.queries_per_seed)
        seconds += time.perf_counter() - started
        broken += int((model(attacked).argmax(1) != labels).sum())
        tried += len(labels)
    return tried, broken, seconds


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__, CASES, default=["lenet5", "deepxplore-lenet1", "resnet20"])
    parser.add_argument("--seeds", type=int, help="by default 500, or 50 in colour")
    parser.add_argument("--rng", type=int, default=1)
    options = parser.parse_args(arguments)
    print("| Model | Ball | Seeds | Peer | Broken | Its time | Equal queries | Equal time |")
    for name, peer_name in itertools.product(options.parts, PEERS):
        case, peer = CASES[name], PEERS[peer_name]
        count = options.seeds or (50 if case.normalisation else 500)
        for norm, radius in case.radii.items():
            tried, broken, seconds = run_peer(peer, case, count, norm)
            cells = [name, f"{norm} {radius:.3g}", tried, peer_name, broken, f"{seconds:.1f} s"]
            settings = {"norm": norm, "radius": radius, "black_box": peer.black_box}
            for limit in ({"queries": peer.queries_per_seed * tried}, {"time": seconds}):
                run = case.campaign(count, rng=options.rng, **settings, **limit)
                cells.append(f"{run.seeds_broken} ({run.findings:,})")
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
