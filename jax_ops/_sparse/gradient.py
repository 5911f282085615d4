"""What stands for the structure in the gradient of a whole matrix."""

from typing import Any

import jax
import numpy as np

from jax_ops._arrays import NO_GRADIENT, is_traced


class _NoGradient(np.ndarray):
    """JAX's float0 array, whose arithmetic fails with the remedy."""

    __array_priority__ = 10_000  # Above that of JAX's arrays.

    def __array_ufunc__(self, *_: Any, **__: Any) -> Any:
        raise TypeError(f"the structure of this matrix {NO_GRADIENT}")


def explained(leaf: Any) -> Any:
    if (isinstance(leaf, np.ndarray) or is_traced(leaf)) and leaf.dtype == jax.dtypes.float0:
        return np.zeros(leaf.shape, leaf.dtype).view(_NoGradient)
    return leaf
