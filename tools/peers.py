"""Foolbox's PGD and torchattacks' Square, with their own defaults, at a budget for each seed."""

import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.onnx import OnnxFile
from reference import Case

_BATCH = 250


class Normalised(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.module = OnnxFile().load(str(case.model)).module.requires_grad_(False)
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


def attack(
    case: Case, count: int, black_box: bool, norm: str, radius: float, queries: int
) -> tuple[int, int]:
    """The seeds that the model gets right, and those broken. Results need not be on the grid."""
    torch.manual_seed(0)
    model, (x, y) = Normalised(case).eval(), _as_tensors(case, count)
    tried = broken = 0
    for inputs, labels in zip(x.split(_BATCH), y.split(_BATCH), strict=True):
        right = model(inputs).argmax(1) == labels
        inputs, labels = inputs[right], labels[right]
        attacked = (square if black_box else pgd)(model, inputs, labels, norm, radius, queries)
        broken += int((model(attacked).argmax(1) != labels).sum())
        tried += len(labels)
    return tried, broken
