"""Values of any type as words of one float type, for a kernel whose arrays all have that type."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def to_words(array: Any, word: np.dtype) -> list[jax.Array]:
    """Bools and floats keep their values, and integers their bits. A wider type takes two."""
    array = jnp.asarray(array)
    if array.dtype.itemsize > word.itemsize:
        bits = lax.bitcast_convert_type(array, np.uint64)
        return [lax.bitcast_convert_type(x.astype(np.uint32), word) for x in (bits, bits >> 32)]
    if jnp.issubdtype(array.dtype, jnp.integer):
        return [lax.bitcast_convert_type(array.astype(f"i{word.itemsize}"), word)]
    return [array.astype(word)]


def from_words(words: Sequence[jax.Array], dtype: np.dtype) -> jax.Array:
    if len(words) == 2:
        low, high = (lax.bitcast_convert_type(x, np.uint32).astype(np.uint64) for x in words)
        return lax.bitcast_convert_type(high << 32 | low, dtype)
    (word,) = words
    if jnp.issubdtype(dtype, jnp.integer):
        word = lax.bitcast_convert_type(word, np.dtype(f"i{word.dtype.itemsize}"))
    return word.astype(dtype)
