"""The entries of a procedural matrix. Saved matrices hold only a seed, so this must never change.

Entry `j` of row `i` comes from the two words of Threefry-2x32 for the counter `(i, j)`. The first
word and the top byte of the second are a fraction of 40 bits, which times the number of columns,
rounded down, is the column. The other 24 bits are a fraction `u`, and the weight is
`low + (high - low) * u`, rounded after each operation.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._jax import threefry_2x32
from jax_ops._sparse.structure import Shape


def entries(
    seed: jax.Array, weights: jax.Array, shape: Shape, outdegree: int
) -> tuple[jax.Array, jax.Array]:
    """All weights, or the shared one, and all columns, row after row."""
    columns, fractions = _draw(seed, shape, outdegree)
    if weights.ndim == 0:
        return weights, columns
    # Outside the jitted part, which could fuse the product and the sum.
    return weights[0] + (weights[1] - weights[0]) * fractions.astype(weights.dtype), columns


@partial(jax.jit, static_argnums=(1, 2))
def _draw(seed: jax.Array, shape: Shape, outdegree: int) -> tuple[jax.Array, jax.Array]:
    counters = [lax.broadcasted_iota(np.uint32, (shape[0], outdegree), axis) for axis in (0, 1)]
    first, second = threefry_2x32((seed[0], seed[1]), jnp.stack(counters).reshape(2, -1))
    high, low = _wide_product(first, shape[1])
    carries = low + _wide_product(second >> 24 << 24, shape[1])[0] < low
    return (high + carries).astype(np.int32), (second & 0xFFFFFF).astype(np.float32) / 2**24


def _wide_product(x: jax.Array, factor: int) -> tuple[jax.Array, jax.Array]:
    """The high and the low word, without 64-bit types, which JAX may not have."""
    (a, b), (c, d) = (x >> 16, x & 0xFFFF), divmod(factor, 1 << 16)
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + ((b * c + (middle & 0xFFFF)) >> 16), x * factor
