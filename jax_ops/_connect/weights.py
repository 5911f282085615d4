"""Weights for a matrix's entries, from an initializer."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_ops._arrays import is_traced
from jax_ops._sparse.structure import Shape

Initializer = Callable[[jax.Array, tuple[int, ...]], Any]


def drawn_weights(initializer: Initializer, key: jax.Array, entries: int, shape: Shape) -> Any:
    """One that needs two axes draws blocks of the mean fan-in by the mean fan-out."""
    # JAX's own draw each place by itself, so more may be drawn, and few sizes compiled.
    is_from_jax = getattr(initializer, "__module__", "").startswith("jax.")
    try:
        if not is_from_jax:
            return initializer(key, (entries,))
        values = initializer(key, (_rounded_up(entries),))
    except ValueError:  # This is how variance scaling refuses one axis.
        fan_in, fan_out = (max(round(entries / max(size, 1)), 1) for size in shape[::-1])
        keys = jax.random.split(key, _rounded_up(-(-entries // (fan_in * fan_out))))
        values = jax.vmap(lambda key: initializer(key, (fan_in, fan_out)))(keys)
    return (values if is_traced(values) else np.asarray(values)).ravel()[:entries]


def _rounded_up(count: int) -> int:
    """To four bits."""
    unit = 1 << max(count.bit_length() - 4, 0)
    return -(-count // unit) * unit
