"""A matrix in the form, dense or sparse, that is faster to multiply."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
