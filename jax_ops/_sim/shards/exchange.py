"""Tells every device what the others' neurons have done, in one all-gather."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._bits.pack import pack_bits, unpack_bits
from jax_ops._sim.model.scheme import SPIKE
from jax_ops._sim.shards.ranges import Ranges, side_by_side
from jax_ops._sim.stepping import Shown

# Each capacity of a list is this many times the one before.
_GROWTH, _LEAST_CAPACITY = 4, 8


def capacities(words: int) -> list[int]:
    """Of lists that are at most half as long as the words themselves."""
    most = words // _GROWTH
    return [*capacities(most), most] if most >= _LEAST_CAPACITY else []


def exchanged(ranges: Ranges, words: jax.Array, expected: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Every device's words, and the most that are not zero on any one.

    Where few are `expected`, only those travel, with their places. A list has a fixed capacity, so
    if one overflows, all words are sent after it.
    """
    count, sizes = jnp.count_nonzero(words).astype(np.uint32)[None], capacities(len(words))

    def as_words() -> tuple[jax.Array, jax.Array]:
        told = ranges.gathered(jnp.concatenate([count, words]))
        return told[:, 1:], told[:, 0].max()

    def as_list(size: int) -> tuple[jax.Array, jax.Array]:
        (places,) = jnp.nonzero(words, size=size, fill_value=len(words))
        chosen = words.at[places].get(mode="clip")
        told = ranges.gathered(jnp.concatenate([count, places.astype(np.uint32), chosen]))
        devices, (places, chosen) = jnp.arange(len(told))[:, None], jnp.split(told[:, 1:], 2, 1)
        found = (
            jnp.zeros((len(told), len(words)), np.uint32)
            .at[devices, places]
            .set(chosen, mode="drop")
        )
        return lax.cond((most := told[:, 0].max()) <= size, lambda: (found, most), as_words)

    too_small = jnp.sum(np.array(sizes, np.uint32) < expected + expected // 2 + 4)
    return lax.switch(too_small, [*(partial(as_list, size) for size in sizes), as_words])


class Exchange:
    """A `stepping.Share`. Carry `busiest` from one to the next.

    Args:
        binary: The populations whose spikes are 0 or 1. They travel as bits, and may come so.
    """

    def __init__(
        self, ranges: Ranges, sizes: dict[str, int], binary: set[str], dtype: np.dtype, busiest: Any
    ) -> None:
        self._ranges, self._sizes, self._binary, self._dtype = ranges, sizes, binary, dtype
        self.busiest = busiest

    def __call__(self, shown: Shown) -> Shown:
        if not shown:
            return shown
        words = {key: self._words(key, x) for key, x in shown.items()}
        joined = jnp.concatenate([x.ravel() for x in words.values()])
        if all(channel == SPIKE for _, channel in shown):
            told, self.busiest = exchanged(self._ranges, joined, self.busiest)
        else:
            told = self._ranges.gathered(joined)
        pieces = jnp.split(told, np.cumsum([x.size for x in words.values()])[:-1], 1)
        return {
            key: self._values(key, piece.reshape(len(told), *x.shape))
            for (key, x), piece in zip(words.items(), pieces, strict=True)
        }

    def _is_bits(self, key: tuple[str, str]) -> bool:
        return key[0] in self._binary and key[1] == SPIKE

    def _words(self, key: tuple[str, str], values: jax.Array) -> jax.Array:
        if self._is_bits(key) and values.dtype != np.uint32:
            return pack_bits(values != 0)
        return lax.bitcast_convert_type(values, np.uint32)

    def _values(self, key: tuple[str, str], words: jax.Array) -> jax.Array:
        size = self._sizes[key[0]]
        if self._is_bits(key):
            return side_by_side(unpack_bits(words, self._ranges.width(size)))[..., :size]
        return side_by_side(lax.bitcast_convert_type(words, self._dtype))[..., :size]
