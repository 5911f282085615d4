"""Spike trains from intensities between 0 and 1. XLA fuses these well, so they are plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._arrays import as_array, as_floats, sum_dtype
from jax_ops._encode.trains import as_steps
from jax_ops._require import within


def _as_intensities(value: Any) -> jax.Array:
    x = as_floats("x", within("x", as_array("x", value), 0, 1, "must be from 0 to 1"))
    return x.astype(sum_dtype(x.dtype))


def rate_code(key: jax.Array, x: ArrayLike, steps: int) -> jax.Array:
    """An int8 train `[steps, *x.shape]` that fires in each step with probability `x`.

    >>> rate_code(jax.random.key(0), [0.0, 1.0], 2).tolist()
    [[0, 1], [0, 1]]
    """
    x = _as_intensities(x)
    shape = as_steps(steps, x.size), *x.shape
    return (jax.random.uniform(key, shape, x.dtype) < x[None]).astype(np.int8)


def latency_code(x: ArrayLike, steps: int) -> jax.Array:
    """An int8 train `[steps, *x.shape]` with one spike, at step `round((1 - x) * (steps - 1))`.

    An intensity of 0 never fires.

    >>> latency_code([1.0, 0.5, 0.0], 3).tolist()
    [[1, 0, 0], [0, 1, 0], [0, 0, 0]]
    """
    x = _as_intensities(x)
    steps = as_steps(steps, x.size)
    due = jnp.where(x > 0, jnp.round((1 - x) * (steps - 1)), -1).astype(np.int32)
    return jax.nn.one_hot(due, steps, dtype=np.int8, axis=0)
