"""64-bit counts of steps as two uint32, the low one first, since JAX may have no wider type."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def from_int(value: int) -> np.ndarray:
    return np.array([value & 0xFFFFFFFF, value >> 32 & 0xFFFFFFFF], np.uint32)


def from_words(low: jax.Array, high: jax.Array) -> jax.Array:
    """Of two int32."""
    return lax.bitcast_convert_type(jnp.stack([low, high]), np.uint32)


def minus(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.stack([a[0] - b[0], a[1] - b[1] - (a[0] < b[0]).astype(np.uint32)])


def is_below(count: jax.Array, limit: int) -> jax.Array:
    low, high = from_int(limit)
    return (count[1] < high) | ((count[1] == high) & (count[0] < low))


def divided(count: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """The low word of the quotient, and the rest, for a divisor below 2^31."""

    def next_bit(carry: Any, _: None) -> tuple[Any, None]:
        # The quotient's bits take the place of those that leave the low word.
        low, rest = carry
        rest = rest << 1 | low >> 31
        fits = (rest >= divisor).astype(np.uint32)
        return (low << 1 | fits, rest - fits * divisor), None

    return lax.scan(next_bit, (count[0], count[1] % divisor), length=32, unroll=True)[0]
