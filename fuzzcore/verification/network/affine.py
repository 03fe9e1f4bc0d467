"""Sparse affine maps, and a builder that joins them into a ReLU network.

In a ReLU network, every value is an affine function of the *variables*: the inputs, followed by the
outputs of all earlier ReLUs. So any run of linear operations collapses into one `Affine`, and only
a ReLU adds variables. Tracing fills a `NetworkBuilder` in this way, and `layers` turns the result
into a `Network`, whose weights are held as `Matrix` objects.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

#: With more weights than this in one map, a single pass of bounds takes hours.
MAX_WEIGHTS = 30_000_000
#: A matrix with a larger share of nonzero entries is multiplied faster in dense form.
_DENSE_SHARE = 0.08


class TooLarge(Exception):
    """An affine map would not fit in memory."""


@dataclass(frozen=True)
class Affine:
    """The vector of values `matrix @ variables + bias`."""

    #: `[values, variables]`, a SciPy CSR array. Variables that were added later have no columns.
    matrix: Any
    #: `[values]`.
    bias: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.bias)

    @classmethod
    def constant(cls, values: NDArray[np.float64]) -> "Affine":
        """Return values that depend on no variable."""
        return cls(sparse.csr_array((len(values), 0)), values)

    @classmethod
    def concatenate(cls, parts: Sequence["Affine"]) -> "Affine":
        """Return the values of all the parts, one part after another."""
        width = max(part.matrix.shape[1] for part in parts)
        matrix = sparse.vstack([part.padded_matrix(width) for part in parts], format="csr")
        return cls(matrix, np.concatenate([part.bias for part in parts]))

    def padded_matrix(self, columns: int) -> Any:
        """Return the matrix as `[values, columns]`, with zeros for the later variables."""
        matrix = self.matrix
        return sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), (len(self), columns))

    def __getitem__(self, rows: NDArray[Any]) -> "Affine":
        return Affine(self.matrix[rows], self.bias[rows])

    def __add__(self, other: "Affine") -> "Affine":
        width = max(self.matrix.shape[1], other.matrix.shape[1])
        matrix = self.padded_matrix(width) + other.padded_matrix(width)
        return Affine(matrix, self.bias + other.bias)

    def __sub__(self, other: "Affine") -> "Affine":
        return self + other.scaled(-1.0)

    def scaled(self, factors: NDArray[Any] | float) -> "Affine":
        """Return `factors * values`, for one factor or for `[values]` factors."""
        return self.mapped(sparse.diags_array(np.ones(len(self)) * factors))

    def mapped(self, matrix: Any) -> "Affine":
        """Return `matrix @ values`, or raise `TooLarge` if the product may not fit in memory."""
        matrix = sparse.csr_array(matrix)
        if matrix.shape[0] * self.matrix.shape[1] > 4 * MAX_WEIGHTS:
            # A row of the product has no more entries than the rows that it sums have in all, and
            # no more than one for each column.
            entries = abs(matrix).sign() @ np.diff(self.matrix.indptr)
            if np.minimum(entries, self.matrix.shape[1]).sum() > 4 * MAX_WEIGHTS:
                raise TooLarge
        return Affine(matrix @ self.matrix, matrix @ self.bias)


class NetworkBuilder:
    """A ReLU network under construction. Each call of `relu` adds a layer."""

    def __init__(self, input_size: int) -> None:
        #: The pre-activations of each layer of ReLUs.
        self.layers: list[Affine] = []
        #: For each max-pool layer, by its number: the `[candidates, maxima]` neurons that it
        #: compares.
        self.pools: dict[int, NDArray[np.int64]] = {}
        self._variable_count = 0
        self.inputs = self._new_variables(input_size)

    def relu(self, values: Affine) -> Affine:
        """Add a layer of ReLUs on `values`, and return its outputs, which are new variables."""
        self.layers.append(values)
        if sum(layer.matrix.nnz for layer in self.layers) > 2 * MAX_WEIGHTS:
            raise TooLarge
        return self._new_variables(len(values))

    def maximum(self, values: Affine, windows: NDArray[np.int64], is_exact: bool) -> Affine:
        """Return the largest value in each window, by `max(a, b) = a + relu(b - a)`.

        `windows` is `[candidates, maxima]`, and holds indices into `values`. Each round halves the
        candidates, so that the ReLUs lie in few layers. `is_exact` says that the model computes
        `values` without rounding.
        """
        neurons = self._as_neurons(values[windows.ravel()]) if is_exact else None
        pool = None if neurons is None else neurons.reshape(windows.shape)
        while len(windows) > 1:
            half, count = len(windows) // 2, windows.shape[1]
            first, second = values[windows[:half].ravel()], values[windows[half : 2 * half].ravel()]
            unpaired = values[windows[2 * half :].ravel()]
            values = Affine.concatenate([first + self.relu(second - first), unpaired])
            windows = np.arange(len(values)).reshape(-1, count)
        if pool is None:
            return values[windows[0]]
        # Maxima of ReLU outputs are never negative, so one more ReLU changes nothing. That ReLU
        # turns each maximum into a neuron, which can take its bounds straight from its candidates'
        # bounds.
        self.pools[len(self.layers)] = pool
        return self.relu(values[windows[0]])

    def _as_neurons(self, values: Affine) -> NDArray[np.int64] | None:
        """Return each value's neuron number if all values are plain ReLU outputs, or else None."""
        matrix, neurons = values.matrix, values.matrix.indices.astype(np.int64) - len(self.inputs)
        is_copy = (np.diff(matrix.indptr) == 1).all() and (matrix.data == 1).all()
        return neurons if is_copy and (neurons >= 0).all() and not values.bias.any() else None

    def _new_variables(self, count: int) -> Affine:
        self._variable_count += count
        first = self._variable_count - count
        matrix = sparse.eye_array(count, self._variable_count, k=first, format="csr")
        return Affine(matrix, np.zeros(count))


class Matrix:
    """An `[outputs, inputs]` matrix for torch. It is dense or sparse, whichever is faster."""

    def __init__(self, entries: Any) -> None:
        """`entries` is a SciPy CSR array."""
        self._entries = entries
        self._is_dense = entries.nnz > _DENSE_SHARE * np.prod(entries.shape)
        self._tensor = self._to_tensor(entries)

    def __call__(self, values: Tensor) -> Tensor:
        """Map `[batch, inputs]` values to `[batch, outputs]`."""
        return values @ self._tensor.T if self._is_dense else (self._tensor @ values.T).T

    def backward(self, coefficients: Tensor) -> Tensor:
        """Return `coefficients @ matrix`, which maps `[batch, outputs]` to `[batch, inputs]`."""
        if self._is_dense:
            return coefficients @ self._tensor
        return (self._transposed @ coefficients.T).T

    def rows(self, indices: Tensor) -> Tensor:
        """Return a dense `[indices, inputs]` copy of some rows."""
        if self._is_dense:
            return self._tensor.index_select(0, indices)
        return torch.from_numpy(self._entries[indices.numpy()].toarray())

    @cached_property
    def absolute(self) -> "Matrix":
        """The matrix of the entries' absolute values."""
        return Matrix(abs(self._entries))

    @cached_property
    def _transposed(self) -> Tensor:
        return self._to_tensor(self._entries.T.tocsr())

    def _to_tensor(self, entries: Any) -> Tensor:
        if self._is_dense:
            return torch.from_numpy(entries.toarray())
        entries.sum_duplicates()
        parts = entries.indptr.astype(np.int32), entries.indices.astype(np.int32), entries.data
        with warnings.catch_warnings(action="ignore"):  # Torch warns that CSR tensors are in beta.
            starts, columns, values = map(torch.from_numpy, parts)
            return torch.sparse_csr_tensor(starts, columns, values, entries.shape)
