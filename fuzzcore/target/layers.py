"""The layers of a model that count for coverage, and the weights between them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

#: What a component can ask to have read from the layers. Each is an attribute of `Trial`.
Reading = Literal["values", "scaled_values", "pre_activations", "peaks", "nonfinite"]


@dataclass(frozen=True)
class Layer:
    """A place in the model whose neurons count for coverage.

    `Setup.layers` lists the layers in the order in which they run. `Trial.values` has the shape
    `[rows, neurons of all layers]`, with the layers side by side in that order.

    Attributes:
        name: The path of a module, such as `block.relu`. A later call of the same module is
            `block.relu#2`, a function is `block.gelu()`, and the model's output is `(logits)`.
        neurons: The number of units of a dense layer, or of channels of a convolution.
        row_axis: The dimension of the layer's tensor that holds the batch's rows.
        neuron_axis: The dimension of the layer's tensor that holds the neurons.
        activation: Whether the layer is an activation function. Its input is then what
            `Trial.pre_activations` holds.
        rectified: Whether the layer is a ReLU, and so never below 0.
        weights: The name of the parameter that connects the previous layer to this one, or None.
        interleaved: Whether that parameter takes the previous layer flattened with its channels
            last.
        sigmoid: Whether the layer is a sigmoid, which often gives a model's probabilities.
    """

    name: str
    neurons: int
    row_axis: int = 0
    neuron_axis: int = 1
    activation: bool = False
    rectified: bool = False
    weights: str | None = None
    interleaved: bool = False
    sigmoid: bool = False


@dataclass(frozen=True)
class LayerMap:
    """What layer discovery found. A corpus stores it, so that resuming costs no queries."""

    layers: tuple[Layer, ...] = ()
    #: What the model returns. "softmax" means probabilities whose logits a hook can read.
    outputs: Literal["logits", "probabilities", "softmax"] = "logits"
    #: Why there are no gradients, or None if there are.
    no_gradients: str | None = "there is no model"
    #: What gradients are passed straight through: nothing, rounding, or also dead zones or, for
    #: "all", thresholds. See `target/straight_through.py`.
    steps: Literal["none", "rounding", "dead_zones", "all"] = "none"
    #: If those steps make some 8-bit levels alike: the first level of each run of such levels.
    plateaus: tuple[int, ...] = ()
    #: Whether the gradient leaves out a part of the model, and whether the scores jump from class
    #: to class. See `target/guidance.py`.
    partial_gradient: bool = False
    scores_jump: bool = False
    #: The layers that are ReLUs by other means, such as a clamp. This is not stored.
    written: frozenset[str] = field(default=frozenset(), compare=False)

    def to_json(self) -> dict[str, Any]:
        """Return the map as JSON. The keys are part of the corpus format."""
        layers = [
            {
                "name": layer.name,
                "neurons": layer.neurons,
                "row_axis": layer.row_axis,
                "neuron_axis": layer.neuron_axis,
                "activation": layer.activation,
                "rectified": layer.rectified,
                "weights": layer.weights,
                "interleaved": layer.interleaved,
            }
            | ({"sigmoid": True} if layer.sigmoid else {})
            for layer in self.layers
        ]
        return {
            "layers": layers,
            "outputs": self.outputs,
            "no_gradients": self.no_gradients,
            "steps": self.steps,
            "plateaus": list(self.plateaus),
            "partial_gradient": self.partial_gradient,
            "scores_jump": self.scores_jump,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Read a map from the JSON that a corpus stores."""
        layers = tuple(
            Layer(
                name=layer["name"],
                neurons=layer["neurons"],
                row_axis=layer["row_axis"],
                neuron_axis=layer["neuron_axis"],
                activation=layer["activation"],
                rectified=layer["rectified"],
                weights=layer["weights"],
                interleaved=layer["interleaved"],
                sigmoid=layer.get("sigmoid", False),
            )
            for layer in stored["layers"]
        )
        # Format 1 did not look for steps, and passing through rounding suits any model.
        steps, plateaus = stored.get("steps", "rounding"), tuple(stored.get("plateaus", ()))
        checks = {key: stored.get(key, False) for key in ("partial_gradient", "scores_jump")}
        return cls(layers, stored["outputs"], stored["no_gradients"], steps, plateaus, **checks)


def neuron_names(layers: Sequence[Layer]) -> dict[str, int]:
    """Return the column in a reading of each neuron, by its name, such as `block.relu[17]`."""
    names = (f"{layer.name}[{index}]" for layer in layers for index in range(layer.neurons))
    return {name: column for column, name in enumerate(names)}


def strengths(module: nn.Module, before: Layer, after: Layer) -> Tensor | None:
    """Return the sum of the absolute weights between each two neurons of adjacent layers.

    The shape is `[before.neurons, after.neurons]`. It is None if no parameter connects the layers.
    """
    if after.weights is None:
        return None
    weights = module.get_parameter(after.weights).detach().float().abs()
    summed: Tensor
    if weights.ndim > 2:  # A convolution connects only the channels of the same group.
        groups = before.neurons // weights.shape[1]
        summed = torch.block_diag(*weights.flatten(2).sum(2).chunk(groups))
    elif after.interleaved:
        summed = weights.unflatten(1, (-1, before.neurons)).sum(1)
    else:
        summed = weights.unflatten(1, (before.neurons, -1)).sum(2)
    return summed.T
