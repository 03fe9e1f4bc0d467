"""What the steps are to raise."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import cross_entropy

import fuzzcore

#: From logits, and the parent of each of their rows, to the sum that is to rise.
Loss = Callable[[Tensor, Tensor], Tensor]

#: Beyond this spread of logits, the gradient of a float32 cross-entropy would round to zero.
_WIDEST_LEAD = 60.0


def class_loss(classes: Tensor, towards: bool, temperature: float) -> Loss:
    def loss(logits: Tensor, parents: Tensor) -> Tensor:
        top = logits.detach().topk(2, dim=1).values
        softening = ((top[:, :1] - top[:, 1:]) / _WIDEST_LEAD).clamp_(min=temperature)
        total = cross_entropy(logits / softening, classes[parents], reduction="sum")
        return -total if towards else total

    return loss


def drift_loss(setup: fuzzcore.Setup, parents: fuzzcore.Parents) -> Loss:
    """In regression, a seed's rounds take turns to drive each output up and down."""
    goals = (parents.seed_ids + parents.rounds) % (2 * setup.outputs)
    outputs, signs = goals[:, None] // 2, 2 * (goals[:, None] % 2) - 1
    return lambda values, rows: (values.gather(1, outputs[rows]) * signs[rows]).sum()
