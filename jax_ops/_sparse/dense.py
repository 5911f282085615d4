"""A dense array where a matrix is wanted. Its zeros are entries too, so that they can learn."""

from typing import Any

import jax
import numpy as np

from jax_ops._arrays import MAX_AXIS
from jax_ops._sparse.matrix import CSC, CSR


def _is_dense(value: Any) -> bool:
    return isinstance(value, np.ndarray | jax.Array) and value.ndim == 2


def as_matrix(name: str, value: Any) -> CSR:
    if isinstance(value, CSR):
        return value
    if not _is_dense(value):
        raise TypeError(
            f"{name} must be a jax_ops.CSR, which other matrices give with tocsr(), or an array "
            f"with two axes, got {type(value).__name__}"
        )
    if value.size > MAX_AXIS:
        raise ValueError(f"a dense {name} may have {MAX_AXIS} entries, got {value.size}")
    rows, columns = value.shape
    indices = np.tile(np.arange(columns, dtype=np.int32), rows)
    return CSR(
        (value.reshape(value.size), indices, np.arange(rows + 1) * columns), shape=value.shape
    )


def as_entries(name: str, values: Any, W: CSR | CSC) -> Any:
    """A dense array becomes a matrix, if `W` can have come from one. Anything else stays."""
    is_like = _is_dense(values) and values.shape == W.shape and values.size == W.nnz
    return as_matrix(name, values) if is_like else values
