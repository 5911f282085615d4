"""Random numbers that JAX and the kernels draw alike, so that a saved state resumes anywhere."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._arrays import nan_unless
from jax_ops._jax import threefry_2x32
from jax_ops._program.compiler import Compiler
from jax_ops._program.program import Value
from jax_ops._program.trace import Fixed
from jax_ops._surrogate import with_slope

# Beyond this, the chance of no event is too small for a float32.
MAX_POISSON_MEAN = 64


def random_words(
    key: jax.Array, stream: int, step: jax.Array, size: int, first: Any = 0
) -> jax.Array:
    """A uint32 for each element from an even `first`. The key and the step are two uint32 each.

    Threefry gives elements `2 i` and `2 i + 1` a word each, for the counter `(i, step[0])`. The
    rest of the step, and the stream, are added to the words of its key.
    """
    pairs = jnp.arange(-(-size // 2), dtype=np.uint32) + jnp.uint32(first // 2)
    counters = jnp.stack([pairs, jnp.broadcast_to(step[0], pairs.shape)])
    # Added as a pair, since JAX cannot lower a Threefry that has only one word of its key mapped.
    own = key + jnp.stack([step[1], np.uint32(stream)])
    return threefry_2x32((own[0], own[1]), counters).T.ravel()[:size]


def threefry_word(key: Any, x: Any, y: Any) -> jax.Array:
    """Threefry's first word for any counter, in operations that programs have."""
    keys = *key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    x, y = x + keys[0], y + keys[1]
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x += y
            y = (y << turn | y >> 32 - turn) ^ x
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return x


def _poisson_terms(words: Any, mean: Any) -> tuple[Any, Any, Any]:
    """The operands of the instruction, which are NaN for a bad mean.

    The distribution is inverted from its upper tail, where small uniform numbers are finest.
    """
    is_valid = (mean >= 0) & (mean <= MAX_POISSON_MEAN * (1 + 1e-6))
    mean = nan_unless(is_valid, lax.stop_gradient(mean))
    return mean, jnp.exp(-mean), -jnp.expm1(-mean) - words.astype(mean.dtype) * 2.0**-32


def poisson(words: jax.Array, mean: jax.Array) -> jax.Array:
    """A count of events for each word. In derivatives, it grows as its mean does."""
    given = jnp.broadcast_to(mean, words.shape)
    mean, chance, rest = jnp.broadcast_arrays(*_poisson_terms(words, mean))

    def draw_next(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        k, counts, chance, rest = carry
        counts, chance = counts + (rest > 0).astype(k.dtype), chance * (mean * (1 / k))
        is_open = (chance > 2.0**-32) | (k <= mean)
        return k + 1, counts, chance, jnp.where(is_open, rest - chance, 0)

    first: tuple[jax.Array, ...] = jnp.ones((), mean.dtype), rest * 0, chance + rest * 0, rest
    counts = lax.while_loop(lambda carry: jnp.any(carry[3] > 0), draw_next, first)[1]
    return with_slope(counts, given, 1.0)


def compiled_poisson(compiler: Compiler, words: Value, mean: Value | Fixed) -> Value:
    """The same in a program."""
    return compiler.poisson(*compiler.call(_poisson_terms, words, mean))
