"""Values as sparse affine functions of a network's inputs and of its ReLUs' outputs."""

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

#: Beyond so many weights in one map, a single pass of bounds takes hours.
MOST_WEIGHTS = 30_000_000


class TooLarge(Exception):
    """A map would not fit in memory."""


@dataclass(frozen=True)
class Affine:
    """`matrix @ variables + bias`. The matrix has no columns for variables that came later."""

    matrix: Any
    bias: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.bias)

    @classmethod
    def constant(cls, values: NDArray[np.float64]) -> "Affine":
        return cls(sparse.csr_array((len(values), 0)), values)

    @classmethod
    def stacked(cls, parts: Sequence["Affine"]) -> "Affine":
        width = max(part.matrix.shape[1] for part in parts)
        matrix = sparse.vstack([part.widened(width) for part in parts], format="csr")
        return cls(matrix, np.concatenate([part.bias for part in parts]))

    def widened(self, columns: int) -> Any:
        own = self.matrix
        return sparse.csr_array((own.data, own.indices, own.indptr), (len(self), columns))

    def __getitem__(self, rows: NDArray[Any]) -> "Affine":
        return Affine(self.matrix[rows], self.bias[rows])

    def __add__(self, other: "Affine") -> "Affine":
        width = max(self.matrix.shape[1], other.matrix.shape[1])
        return Affine(self.widened(width) + other.widened(width), self.bias + other.bias)

    def __sub__(self, other: "Affine") -> "Affine":
        return self + other.scaled(-1.0)

    def scaled(self, factors: NDArray[Any] | float) -> "Affine":
        return self.mapped(sparse.diags_array(np.ones(len(self)) * factors))

    def mapped(self, matrix: Any) -> "Affine":
        matrix = sparse.csr_array(matrix)
        if matrix.shape[0] * self.matrix.shape[1] > 4 * MOST_WEIGHTS:
            # A row of the product has no more entries than its terms have, or than it has columns.
            terms = abs(matrix).sign() @ np.diff(self.matrix.indptr)
            if np.minimum(terms, self.matrix.shape[1]).sum() > 4 * MOST_WEIGHTS:
                raise TooLarge
        return Affine(matrix @ self.matrix, matrix @ self.bias)


class Circuit:
    """A network while it is built. Its variables are its inputs, and then each ReLU's output."""

    def __init__(self, inputs: int) -> None:
        #: What enters each layer of ReLUs.
        self.layers: list[Affine] = []
        #: By layer, for one that only passes on maxima: `[candidates, maxima]` neurons.
        self.pools: dict[int, NDArray[np.int64]] = {}
        self._variables = 0
        self.inputs = self._new(inputs)

    def relu(self, values: Affine) -> Affine:
        self.layers.append(values)
        if sum(layer.matrix.nnz for layer in self.layers) > 2 * MOST_WEIGHTS:
            raise TooLarge
        return self._new(len(values))

    def maximum(self, one: Affine, other: Affine) -> Affine:
        return one + self.relu(other - one)

    def largest(self, values: Affine, windows: NDArray[np.int64], is_exact: bool) -> Affine:
        """Of each column of `windows`, by halves, so that the ReLUs lie in few layers."""
        neurons = self._neurons_of(values[windows.ravel()]) if is_exact else None
        candidates = None if neurons is None else neurons.reshape(windows.shape)
        while len(windows) > 1:
            half, count = len(windows) // 2, windows.shape[1]
            pairs = values[windows[:half].ravel()], values[windows[half : 2 * half].ravel()]
            values = Affine.stacked([self.maximum(*pairs), values[windows[2 * half :].ravel()]])
            windows = np.arange(len(values)).reshape(-1, count)
        if candidates is None:
            return values[windows[0]]
        # This ReLU changes nothing. It gives the maxima bounds of their own, from the candidates'.
        self.pools[len(self.layers)] = candidates
        return self.relu(values[windows[0]])

    def _neurons_of(self, values: Affine) -> NDArray[np.int64] | None:
        """If each value is the output of a ReLU: of which."""
        matrix, neurons = values.matrix, values.matrix.indices.astype(np.int64) - len(self.inputs)
        is_plain = (np.diff(matrix.indptr) == 1).all() and (matrix.data == 1).all()
        return neurons if is_plain and (neurons >= 0).all() and not values.bias.any() else None

    def _new(self, count: int) -> Affine:
        self._variables += count
        matrix = sparse.eye_array(count, self._variables, k=self._variables - count, format="csr")
        return Affine(matrix, np.zeros(count))


#: With more of its entries in use, a matrix is multiplied faster in dense form.
_DENSE_SHARE = 0.08


class Matrix:
    """`[outputs, inputs]`, for batches of rows."""

    def __init__(self, entries: Any) -> None:
        self._entries = entries
        self._is_dense = entries.nnz > _DENSE_SHARE * np.prod(entries.shape)
        self._plain = self._tensor(entries)

    def __call__(self, rows: Tensor) -> Tensor:
        return rows @ self._plain.T if self._is_dense else (self._plain @ rows.T).T

    def back(self, rows: Tensor) -> Tensor:
        """Coefficients on its outputs, as coefficients on its inputs."""
        return rows @ self._plain if self._is_dense else (self._transposed @ rows.T).T

    def rows(self, chosen: Tensor) -> Tensor:
        if self._is_dense:
            return self._plain.index_select(0, chosen)
        return torch.from_numpy(self._entries[chosen.numpy()].toarray())

    @cached_property
    def absolute(self) -> "Matrix":
        return Matrix(abs(self._entries))

    @cached_property
    def _transposed(self) -> Tensor:
        return self._tensor(self._entries.T.tocsr())

    def _tensor(self, entries: Any) -> Tensor:
        if self._is_dense:
            return torch.from_numpy(entries.toarray())
        entries.sum_duplicates()
        parts = entries.indptr.astype(np.int32), entries.indices.astype(np.int32), entries.data
        with warnings.catch_warnings(action="ignore"):  # that the layout is in beta
            starts, columns, values = map(torch.from_numpy, parts)
            return torch.sparse_csr_tensor(starts, columns, values, entries.shape)
