"""The random numbers of one neuron in one step, and the noise that is made of them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from jax_ops._jax import trace_state

MAX_DRAWS = 1024
# A population's lower streams are those of its Poisson inputs.
FIRST_STREAM = 2**15


def uniform(word: Any, dtype: np.dtype) -> jax.Array:
    """Strictly between 0 and 1, and the same number in either precision."""
    return ((word >> 9).astype(np.int32).astype(dtype) + 0.5) * 2.0**-23


def normal(word: Any, dtype: np.dtype) -> jax.Array:
    return ndtri(uniform(word, dtype))


class Draws:
    """Hands out words to one call of a model's `update`. Past their end, it only counts."""

    def __init__(self, words: Sequence[Any], dtype: np.dtype) -> None:
        self.dtype, self.count = dtype, 0
        self._words, self._trace = words, trace_state()

    def word(self) -> Any:
        if trace_state() != self._trace:
            raise TypeError(
                "a number that is drawn inside a loop, cond, jit or other transformation would be "
                "the same each time; draw it in update itself, and pass it in"
            )
        if self.count == MAX_DRAWS:
            raise ValueError(f"a model may draw {MAX_DRAWS} random numbers in a step")
        self.count += 1
        return self._words[self.count - 1] if self.count <= len(self._words) else jnp.uint32(0)


def ornstein_uhlenbeck(x: Any, step: Any, first: Any, second: Any) -> tuple[Any, Any]:
    """For unit variance, the value after a `step` in units of tau, and the mean over that step.

    Both are exact, given two standard normal numbers.
    """
    after = x + x * jnp.expm1(-step) + jnp.sqrt(-jnp.expm1(-2 * step)) * first
    # Between its ends it is a bridge, whose variance cancels in a short step.
    is_short, weight = step < 0.1, jnp.tanh(step / 2) / step
    short, long = jnp.where(is_short, step, 0), jnp.where(is_short, 1, step)
    variance = jnp.where(is_short, short / 6 - short**3 / 60, 2 * (1 - 2 * weight) / long)
    return after, (x + after) * weight + jnp.sqrt(variance) * second
