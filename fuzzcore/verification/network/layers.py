"""The traced network: affine layers in float64, with ReLUs between them.

Tracing produces a `Network`, and every method of bounds works on this one form. With `x[0]` as the
input, layer n computes `z[n] = sum(W[n][s] @ x[s] for s <= n) + b[n]`, and `x[n + 1] = relu(z[n])`.
The last layer has no ReLU, and gives the outputs.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from fuzzcore.verification.network.affine import Affine, Matrix, NetworkBuilder
from fuzzcore.verification.network.rounding import Tape


@dataclass(frozen=True)
class AffineLayer:
    """An affine map from the input and the earlier ReLUs' outputs to one layer's values."""

    #: A `[size, source size]` matrix for each source that the layer reads. It is never empty.
    weights: dict[int, Matrix]
    #: `[size]`.
    bias: Tensor
    #: The same map as one sparse matrix over all sources, for building other networks.
    affine: Affine

    def __len__(self) -> int:
        return len(self.bias)

    @classmethod
    def of(cls, affine: Affine, source_sizes: Sequence[int]) -> "AffineLayer":
        """Return the layer for `affine`, with its matrix split into one part for each source."""
        edges, matrix = [0, *accumulate(source_sizes)], affine.padded_matrix(sum(source_sizes))
        entries_per_source = np.bincount(np.searchsorted(edges[1:], matrix.indices, "right"))
        # A constant layer gets zero weights on the input, from which it takes its batch size.
        sources = np.flatnonzero(entries_per_source).tolist() or [0]
        weights = {n: Matrix(matrix[:, edges[n] : edges[n + 1]]) for n in sources}
        return cls(weights, torch.tensor(affine.bias), affine)

    def __call__(self, sources: Sequence[Tensor]) -> Tensor:
        """Return the layer's `[..., size]` values. Each source is `[..., source size]`."""
        return self.linear(sources).add_(self.bias)

    def linear(self, sources: Sequence[Tensor], absolute: bool = False) -> Tensor:
        """Return the layer's values without the bias. `absolute` uses `|W|` in place of `W`."""
        total = None
        for source, matrix in self.weights.items():
            values = sources[source]
            multiply = matrix.absolute if absolute else matrix
            part = multiply(values.reshape(-1, values.shape[-1]))
            total = part if total is None else total.add_(part)
        assert total is not None
        return total.reshape(*values.shape[:-1], len(self))


@dataclass(frozen=True)
class Network:
    """A ReLU network from flat `[batch, inputs]` to `[batch, outputs]`, in float64."""

    input_size: int
    #: A ReLU follows each layer but the last.
    layers: tuple[AffineLayer, ...]
    #: The pooling layers, by number. Each neuron of such a layer is the maximum of some earlier
    #: neurons' outputs. The tensor is `[candidates, layer size]`, and lists those neurons.
    pools: dict[int, Tensor]
    #: The list of the model's own operations, from which its rounding errors are bounded. A network
    #: from `without_stable_relus` has no tape, and uses the errors that were found for the whole
    #: box.
    tape: Tape | None

    @classmethod
    def of(cls, builder: NetworkBuilder, outputs: Affine, tape: Tape | None = None) -> "Network":
        """Finish the builder's network, with `outputs` as its last layer."""
        sizes = [len(builder.inputs), *map(len, builder.layers)]
        maps = enumerate([*builder.layers, outputs], 1)
        layers = tuple(AffineLayer.of(affine, sizes[:count]) for count, affine in maps)
        pools = {number: torch.from_numpy(pool) for number, pool in builder.pools.items()}
        return cls(sizes[0], layers, pools, tape)

    @cached_property
    def spans(self) -> list[slice]:
        """For each layer of ReLUs, the slice of neuron numbers that belongs to the layer."""
        return [slice(*ends) for ends in pairwise([0, *accumulate(map(len, self.layers[:-1]))])]

    @property
    def neuron_count(self) -> int:
        return self.spans[-1].stop if self.spans else 0

    @cached_property
    def weight_count(self) -> int:
        return sum(layer.affine.matrix.nnz for layer in self.layers)

    def span(self, number: int) -> slice:
        """Return a layer's slice of a `[neurons + outputs]` vector. -1 means the output layer."""
        if number in (-1, len(self.spans)):
            return slice(self.neuron_count, self.neuron_count + len(self.layers[-1]))
        return self.spans[number]

    def digest(self) -> str:
        """Return a hash of the layers. A corpus stores it, to tell which network was verified."""
        digest = hashlib.sha256()
        for layer in self.layers:
            matrix = layer.affine.matrix.sorted_indices()
            for part in (matrix.indptr, matrix.indices, matrix.data, layer.affine.bias):
                digest.update(part.astype("<f8").data)
        return digest.hexdigest()

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.layers[-1](self.sources(inputs))

    def sources(self, inputs: Tensor) -> list[Tensor]:
        """Return the inputs, followed by the `[batch, size]` outputs of each layer of ReLUs."""
        sources = [inputs]
        for layer in self.layers[:-1]:
            sources.append(layer(sources).relu_())
        return sources

    def magnitudes(self, inputs: Tensor) -> Tensor:
        """Return `[neurons + outputs]` upper bounds on the size of every value in the network.

        They come from running one `[inputs]` vector with all inputs, weights and biases made
        positive.
        """
        sources = [inputs.abs()[None]]
        for layer in self.layers:
            sources.append(layer.linear(sources, absolute=True) + layer.bias.abs())
        return torch.cat(sources[1:], 1)[0]

    def followed_by(self, weights: Tensor, offsets: Tensor) -> "Network":
        """Return the network that computes `weights @ outputs + offsets` in its last layer."""
        last = self.layers[-1].affine.mapped(weights.numpy()) + Affine.constant(offsets.numpy())
        sizes = [self.input_size, *map(len, self.layers[:-1])]
        layers = (*self.layers[:-1], AffineLayer.of(last, sizes))
        tape = self.tape.followed_by(weights) if self.tape else None
        return Network(self.input_size, layers, self.pools, tape)

    def without_stable_relus(self, kept: Tensor, active: Tensor) -> "Network":
        """Return a network that has only the `kept` ReLUs. Both masks are `[neurons]`.

        Each other ReLU is replaced by the identity if it is `active`, and otherwise by zero.
        """
        builder = NetworkBuilder(self.input_size)
        # The variables of this network so far, as functions of the new network's variables.
        variables = builder.inputs

        def in_new_variables(layer: AffineLayer) -> Affine:
            linear = variables.mapped(layer.affine.padded_matrix(len(variables)))
            return linear + Affine.constant(layer.affine.bias)

        for layer, span in zip(self.layers, self.spans, strict=False):
            pre_activations, rows = in_new_variables(layer), np.flatnonzero(kept[span].numpy())
            outputs = pre_activations.scaled((active[span] & ~kept[span]).numpy())
            if len(rows):
                # Append the new ReLUs' outputs, and move them to the places of the kept neurons.
                order = np.arange(len(layer))
                order[rows] = len(layer) + np.arange(len(rows))
                outputs = Affine.concatenate([outputs, builder.relu(pre_activations[rows])])[order]
            variables = Affine.concatenate([variables, outputs])
        return Network.of(builder, in_new_variables(self.layers[-1]))
