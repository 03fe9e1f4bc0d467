"""What is known about a model's inside, and how a layer's tensor becomes one value per neuron."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

#: What a component can ask to have read from the layers. Each is an attribute of `Trial`.
Reading = Literal["values", "scaled_values", "pre_activations", "nonfinite"]

_FIRST_FEW = 256


@dataclass(frozen=True)
class Layer:
    """A place in the model whose neurons count for coverage."""

    name: str
    #: Units of a dense layer, or channels of a convolution.
    neurons: int
    #: The dimensions of its tensor that hold the batch's rows and the neurons.
    row_axis: int = 0
    neuron_axis: int = 1
    #: Whether it is an activation function, whose input is the pre-activation.
    activation: bool = False
    #: Whether it is a ReLU, and so never below 0.
    rectified: bool = False
    #: The parameter that leads here from the layer before, if one does.
    weights: str | None = None
    #: Whether that parameter sees the layer before flattened with its channels last.
    interleaved: bool = False

    def arranged(self, tensor: Tensor, rows: int) -> Tensor | None:
        """As `[rows, neurons, ...]`, or None if the tensor is not what the survey saw here."""
        if tensor.ndim <= max(self.row_axis, self.neuron_axis):
            return None
        if (axes := (self.row_axis, self.neuron_axis)) != (0, 1):
            tensor = tensor.movedim(axes, (0, 1))
        if tensor.shape[1] != self.neurons or len(tensor) % rows or not tensor.numel():
            return None
        if len(tensor) > rows:  # each row's windows or tokens were folded into the batch
            tensor = tensor.unflatten(0, (rows, -1)).transpose(1, 2)
        return tensor.float()


@dataclass(frozen=True)
class LayerMap:
    """The result of a survey. A corpus keeps it, so that resuming costs no queries."""

    layers: tuple[Layer, ...] = ()
    #: What the model returns. With "softmax", the logits that go into it can be seen.
    outputs: Literal["logits", "probabilities", "softmax"] = "logits"
    #: Why there are no gradients, or None if there are.
    no_gradients: str | None = "there is no model"

    def facts(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_facts(cls, facts: dict[str, Any]) -> Self:
        layers = tuple(Layer(**layer) for layer in facts["layers"])
        return cls(layers, facts["outputs"], facts["no_gradients"])


def means(arranged: Tensor) -> Tensor:
    """`[rows, neurons]`, never a view: the model may go on to overwrite its tensor."""
    return arranged.mean(tuple(range(2, arranged.ndim))) if arranged.ndim > 2 else arranged.clone()


def extremes(arranged: Tensor, rectified: bool) -> tuple[Tensor, Tensor]:
    """`[rows]` each: the least and the greatest value in each row's whole tensor."""
    # In memory order, or channels-last tensors take a slow path.
    order = sorted(range(1, arranged.ndim), key=arranged.stride().__getitem__, reverse=True)
    flat = arranged.detach().permute(0, *order).flatten(1)
    # After a ReLU any 0 is the least value, and one is usually among the first few.
    low = flat[:, : _FIRST_FEW if rectified else None].amin(1)
    if rectified and low.any():
        low = flat.amin(1)
    return low, flat.amax(1)


def nonfinite(arranged: Tensor) -> Tensor:
    """`[rows, 1]` bool: whether the row holds NaN or infinity."""
    # The sum is the quick test; it can also overflow, so the slow one has the last word.
    if arranged.sum().isfinite():
        return arranged.new_zeros((len(arranged), 1), dtype=torch.bool)
    return ~arranged.isfinite().flatten(1).all(1, keepdim=True)


def strengths(module: nn.Module, before: Layer, after: Layer) -> Tensor | None:
    """`[before.neurons, after.neurons]`: the sum of absolute weights between two neurons."""
    if after.weights is None:
        return None
    weights = module.get_parameter(after.weights).detach().float().abs()
    summed: Tensor
    if weights.ndim > 2:
        summed = torch.block_diag(
            *weights.flatten(2).sum(2).chunk(before.neurons // weights.shape[1])
        )
    elif after.interleaved:
        summed = weights.unflatten(1, (-1, before.neurons)).sum(1)
    else:
        summed = weights.unflatten(1, (before.neurons, -1)).sum(2)
    return summed.T
