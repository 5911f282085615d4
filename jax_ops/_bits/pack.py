"""From values to bits and back. Every packed array of the library has this layout."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._arrays import AnyArray, as_array, as_size, to_jax
from jax_ops._bridge import call, unfused
from jax_ops._primitive import Op
from jax_ops._rules import aval_like
from jax_ops._sharding.batch import Batch

WORD = 32


def pack_bits(x: ArrayLike) -> jax.Array:
    """`x > 0` along the last axis, as uint32 `[..., ceil(n / 32)]`.

    The least significant bit comes first, and the last word is padded with zeros. NaN gives 0.

    >>> pack_bits([0.5, -1.0, 0.0, 2.0]).tolist()
    [9]
    """
    x = as_array("x", x)
    if x.ndim == 0:
        raise ValueError("x must have an axis to pack, got shape ()")
    if isinstance(x, np.ndarray):  # JAX might narrow it.
        with np.errstate(invalid="ignore"):
            x = x > 0
    return _pack(jnp.asarray(x))


def unpack_bits(words: ArrayLike, n: int) -> jax.Array:
    """The first `n` bits along the last axis of uint32 `words`, as bools `[..., n]`.

    >>> unpack_bits(jnp.uint32([9]), 5).tolist()
    [True, False, False, True, False]
    """
    words = as_words("words", words)
    return _unpack(to_jax("words", words), n=as_bit_count("n", n, words.shape[-1]))


def as_words(name: str, value: Any) -> AnyArray:
    words = as_array(name, value)
    if words.dtype != np.uint32:
        raise TypeError(f"{name} must be uint32, got dtype {words.dtype}")
    if words.ndim == 0:
        raise ValueError(f"{name} must have an axis of words, got shape ()")
    return words


def as_bit_count(name: str, value: Any, words: int) -> int:
    count = as_size(name, value, 0, np.iinfo(np.int64).max)
    if count > WORD * words:
        raise ValueError(
            f"{name} is {count}, but must fit the last axis: {words} words hold {WORD * words} bits"
        )
    return count


def _places(ndim: int) -> np.ndarray:
    return np.arange(WORD, dtype=np.uint32).reshape(*[1] * ndim, WORD)


def pack_reference(x: jax.Array) -> jax.Array:
    bits = jnp.pad(x > 0, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % WORD)])
    bits = bits.reshape(*x.shape[:-1], bits.shape[-1] // WORD, WORD).astype(np.uint32)
    return (bits << _places(x.ndim)).sum(axis=-1, dtype=np.uint32)


def unpack_reference(words: jax.Array, *, n: int) -> jax.Array:
    bits = (words[..., None] >> _places(words.ndim)) & 1
    return jnp.reshape(bits != 0, (*words.shape[:-1], WORD * words.shape[-1]))[..., :n]


def _along_last_axis(name: str, abstract: Any, reference: Any) -> Op:
    def native(platform: str, x: jax.Array, **params: int) -> jax.Array:
        return call(name, unfused(platform, x), abstract(jax.typeof(x), **params))

    def split(x: Any, **_: int) -> Batch:
        return Batch.of(x.ndim - 1, [0])

    return Op(name, abstract=abstract, native=native, reference=reference, split=split)


_pack = _along_last_axis(
    "pack_bits",
    lambda x: aval_like(x, (*x.shape[:-1], -(-x.shape[-1] // WORD)), np.uint32),
    pack_reference,
)
_unpack = _along_last_axis(
    "unpack_bits", lambda words, n: aval_like(words, (*words.shape[:-1], n), bool), unpack_reference
)
