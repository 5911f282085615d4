"""Spikes that are packed into bits."""

from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_ops._arrays import MAX_AXIS, AnyArray, NotAnArray, as_size, to_jax
from jax_ops._bits.pack import as_words, unpack_reference
from jax_ops._bridge import unfused
from jax_ops._pickling import Pickled


class PackedSpikes(NotAnArray, Pickled):
    """Bool spikes `[..., size]` as bits, to stand in their place in a sparse product. A pytree.

    Args:
        words: uint32 `[..., ceil(size / 32)]`, as from `pack_bits` or in a packed train.
            Bits past `size` never count.

    >>> from jax_ops import CSR
    >>> (PackedSpikes(jnp.uint32([0b101]), 3) @ CSR.fromdense([[1.0], [2.0], [4.0]])).tolist()
    [5.0]
    """

    __module__ = "jax_ops"
    _densifier = "unpack()"
    _words: Any
    _size: int

    def __init__(self, words: ArrayLike, size: int) -> None:
        self._size = as_size("size", size, 0, MAX_AXIS)
        self._words = to_jax("words", _checked(words, self._size))

    @classmethod
    def _unchecked(cls, size: int, leaves: Any) -> Self:
        spikes = object.__new__(cls)
        (spikes._words,), spikes._size = leaves, size
        return spikes

    def _saved(self) -> dict[str, Any]:
        return {"words": self._words, "size": self._size}

    def _load(self, state: dict[str, Any]) -> None:
        self._words, self._size = state["words"], state["size"]

    @property
    def words(self) -> jax.Array:
        return self._words

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the spikes, not the words."""
        return (*self._words.shape[:-1], self._size)

    def unpack(self) -> jax.Array:
        """The spikes as bools."""
        return unpacked(words_of(self), self._size)

    def __repr__(self) -> str:
        return f"PackedSpikes({self._words!r}, {self._size})"


jax.tree_util.register_pytree_with_keys(
    PackedSpikes,
    lambda spikes: ([(jax.tree_util.GetAttrKey("words"), spikes._words)], spikes._size),
    PackedSpikes._unchecked,
)


def _checked(value: Any, size: int) -> AnyArray:
    words = as_words("words", value)
    if words.shape[-1:] != (count := -(-size // 32),):
        raise ValueError(
            f"words must have shape (..., {count}) for {size} spikes, got {words.shape}"
        )
    return words


def words_of(spikes: PackedSpikes) -> jax.Array:
    """Checked again, since `vmap` or `jax.tree.map` may have changed them."""
    return to_jax("words", _checked(spikes._words, spikes._size))


def unpacked(spikes: jax.Array, size: int) -> jax.Array:
    """Inside the sparse primitives, uint32 means packed. Other spikes stay as they are."""
    return unpack_reference(spikes, n=size) if spikes.dtype == np.uint32 else spikes


def kernel_spikes(platform: str, spikes: jax.Array, size: int) -> jax.Array:
    """As a handler takes them. Only GPU kernels read bits."""
    return unfused(platform, unpacked(spikes, size) if platform == "cpu" else spikes)[0]
