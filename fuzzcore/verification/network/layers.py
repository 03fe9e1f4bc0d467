"""A ReLU network in float64, in the one form that every method of bounds works on."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from fuzzcore.verification.network.affine import Affine, Circuit, Matrix
from fuzzcore.verification.network.rounding import Tape


@dataclass(frozen=True)
class Layer:
    #: By source: 0 is the input, and n + 1 the ReLUs that follow layer n.
    terms: dict[int, Matrix]
    bias: Tensor
    affine: Affine

    def __len__(self) -> int:
        return len(self.bias)

    @classmethod
    def of(cls, affine: Affine, sizes: Sequence[int]) -> "Layer":
        """`sizes` are those of its sources."""
        ends, matrix = [0, *accumulate(sizes)], affine.widened(sum(sizes))
        used = np.flatnonzero(
            np.bincount(np.searchsorted(ends[1:], matrix.indices, "right"))
        ).tolist()
        terms = {number: Matrix(matrix[:, ends[number] : ends[number + 1]]) for number in used}
        return cls(terms or {0: Matrix(matrix[:, : sizes[0]])}, torch.tensor(affine.bias), affine)

    def __call__(self, sources: Sequence[Tensor]) -> Tensor:
        return self.linear(sources).add_(self.bias)

    def linear(self, sources: Sequence[Tensor], absolute: bool = False) -> Tensor:
        """Without the bias. `sources` are `[..., size]`."""
        total = None
        for source, matrix in self.terms.items():
            values = sources[source]
            part = (matrix.absolute if absolute else matrix)(values.reshape(-1, values.shape[-1]))
            total = part if total is None else total.add_(part)
        assert total is not None
        return total.reshape(*values.shape[:-1], len(self))


@dataclass(frozen=True)
class Network:
    inputs: int
    #: A ReLU follows each but the last.
    layers: tuple[Layer, ...]
    #: As `Circuit.pools`.
    pools: dict[int, Tensor]
    #: The model's own operations. A reduced network has none, and keeps the errors of its root.
    tape: Tape | None

    @classmethod
    def of(cls, circuit: Circuit, outputs: Affine, tape: Tape | None = None) -> "Network":
        sizes = [len(circuit.inputs), *map(len, circuit.layers)]
        maps = enumerate([*circuit.layers, outputs], 1)
        layers = tuple(Layer.of(affine, sizes[:count]) for count, affine in maps)
        pools = {number: torch.from_numpy(pool) for number, pool in circuit.pools.items()}
        return cls(sizes[0], layers, pools, tape)

    @cached_property
    def spans(self) -> list[slice]:
        """Where each layer of ReLUs lies among all neurons."""
        return [slice(*ends) for ends in pairwise([0, *accumulate(map(len, self.layers[:-1]))])]

    @property
    def neurons(self) -> int:
        return self.spans[-1].stop if self.spans else 0

    def span(self, number: int) -> slice:
        """Where a layer lies among all neurons and then the outputs."""
        if number in (-1, len(self.spans)):
            return slice(self.neurons, self.neurons + len(self.layers[-1]))
        return self.spans[number]

    def digest(self) -> str:
        digest = hashlib.sha256()
        for layer in self.layers:
            matrix = layer.affine.matrix.sorted_indices()
            for part in (matrix.indptr, matrix.indices, matrix.data, layer.affine.bias):
                digest.update(part.astype("<f8").data)
        return digest.hexdigest()

    @cached_property
    def weights(self) -> int:
        return sum(layer.affine.matrix.nnz for layer in self.layers)

    def __call__(self, inputs: Tensor) -> Tensor:
        sources = [inputs]
        for layer in self.layers[:-1]:
            sources.append(layer(sources).relu_())
        return self.layers[-1](sources)

    def followed_by(self, weights: Tensor, offsets: Tensor) -> "Network":
        last = self.layers[-1].affine.mapped(weights.numpy()) + Affine.constant(offsets.numpy())
        sizes = [self.inputs, *map(len, self.layers[:-1])]
        tape = self.tape and self.tape.followed_by(weights)
        return Network(self.inputs, (*self.layers[:-1], Layer.of(last, sizes)), self.pools, tape)

    def magnitudes(self, inputs: Tensor) -> Tensor:
        """For each neuron and then each output: its value if no terms cancelled."""
        sources = [inputs.abs()[None]]
        for layer in self.layers:
            sources.append(layer.linear(sources, absolute=True) + layer.bias.abs())
        return torch.cat(sources[1:], 1)[0]

    def reduced(self, kept: Tensor, active: Tensor) -> "Network":
        """With only the `kept` ReLUs. Of the others, the `active` pass and the rest block."""
        circuit = Circuit(self.inputs)
        variables = circuit.inputs

        def through(layer: Layer) -> Affine:
            linear = variables.mapped(layer.affine.widened(len(variables)))
            return linear + Affine.constant(layer.affine.bias)

        for layer, span in zip(self.layers, self.spans, strict=False):
            entering, rows = through(layer), np.flatnonzero(kept[span].numpy())
            leaving = entering.scaled((active[span] & ~kept[span]).numpy())
            if len(rows):
                order = np.arange(len(layer))
                order[rows] = len(layer) + np.arange(len(rows))
                leaving = Affine.stacked([leaving, circuit.relu(entering[rows])])[order]
            variables = Affine.stacked([variables, leaving])
        return Network.of(circuit, through(self.layers[-1]))
