"""Attacks of other libraries, at a budget for each seed. Results need not be on the grid."""

import time

import torch
from torch import Tensor, nn

from reference import Case

_BATCH = 250


class Normalised(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.module = case.module().requires_grad_(False)
        self.mean, self.std = (
            torch.tensor(case.normalisation.get(name, [default])).view(-1, 1, 1)
            for name, default in (("mean", 0.0), ("std", 1.0))
        )

    def forward(self, inputs: Tensor) -> Tensor:
        scores: Tensor = self.module((inputs - self.mean) / self.std)
        return scores


def _as_tensors(case: Case, count: int) -> tuple[Tensor, Tensor]:
    x, y = map(torch.from_numpy, case.first_seeds(count))
    x = x[:, None] if x.ndim == 3 else x.permute(0, 3, 1, 2)
    return x.contiguous() / 255, y.long()


def pgd(model: nn.Module, x: Tensor, y: Tensor, norm: str, radius: float, queries: int) -> Tensor:
    import foolbox

    attack = {"l2": foolbox.attacks.L2PGD, "linf": foolbox.attacks.LinfPGD}[norm](steps=queries)
    clipped: Tensor = attack(foolbox.PyTorchModel(model, (0, 1)), x, y, epsilons=radius)[1]
    return clipped


def square(
    model: nn.Module, x: Tensor, y: Tensor, norm: str, radius: float, queries: int
) -> Tensor:
    import torchattacks

    attack = torchattacks.Square(model, norm.capitalize(), radius, n_queries=queries)
    attacked: Tensor = attack(x, y)
    return attacked


def art_pgd(
    model: nn.Module, x: Tensor, y: Tensor, norm: str, radius: float, queries: int
) -> Tensor:
    from art.attacks.evasion import ProjectedGradientDescentPyTorch
    from art.estimators.classification import PyTorchClassifier

    loss, order = nn.CrossEntropyLoss(), {"l2": 2, "linf": "inf"}[norm]
    wrapped = PyTorchClassifier(model, loss, x.shape[1:], 10, clip_values=(0, 1), device_type="cpu")
    # Its default step is in the input's units, whatever the radius. This is Madry et al.'s.
    step, options = 2.5 * radius / queries, {"batch_size": _BATCH, "verbose": False}
    attack = ProjectedGradientDescentPyTorch(
        wrapped, order, radius, step, max_iter=queries, **options
    )
    return torch.from_numpy(attack.generate(x.numpy(), y.numpy()))


#: Each with whether it uses only the outputs, and its queries for each seed.
PEERS = {
    "Foolbox PGD": (pgd, False, 100),
    "ART PGD": (art_pgd, False, 100),
    "torchattacks Square": (square, True, 400),
}


def attack(case: Case, count: int, peer: str, norm: str, radius: float) -> tuple[int, int, float]:
    """The seeds that the model gets right, those broken, and the seconds that the attack took."""
    torch.manual_seed(0)
    model, (x, y), (method, _, queries) = (
        Normalised(case).eval(),
        _as_tensors(case, count),
        PEERS[peer],
    )
    method(model, x[:2], y[:2], norm, radius, 2)  # imports it
    tried, broken, seconds = 0, 0, 0.0
    for inputs, labels in zip(x.split(_BATCH), y.split(_BATCH), strict=True):
        right = model(inputs).argmax(1) == labels
        inputs, labels, started = inputs[right], labels[right], time.perf_counter()
        attacked = method(model, inputs, labels, norm, radius, queries)
        seconds += time.perf_counter() - started
        broken += int((model(attacked).argmax(1) != labels).sum())
        tried += len(labels)
    return tried, broken, seconds
