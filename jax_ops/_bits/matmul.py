"""The product of bits. Its primitive takes `[stack, ..., words]` and `[stack, N, words]`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ops._arrays import to_jax
from jax_ops._bits.pack import WORD, as_bit_count, as_words
from jax_ops._bridge import call, unfused
from jax_ops._primitive import Op
from jax_ops._rules import Axes, aval_like
from jax_ops._sharding.batch import Batch

# In the order of `Mode` in src/ops/bits/matmul.rs.
_MODES = "and", "spike", "xnor"
MOST_BITS, _MOST_WORDS, _MOST_ROWS = 2**31 - 1, 2**26, 2**30

# 0 is the fastest path. Tests force others. On a GPU, 1 is the popcount kernel, 2 `mma.sync` and 3
# `wgmma`; on CPU, 1 is portable code, 2 AVX2 and 3 AVX-512.
_TIER = 0
# Tensor cores need more than this: on the shorter side, in one result, and in all results.
_FEW_ROWS, _FEW_IN_ONE, _FEW_IN_ALL = 4, 1 << 9, 1 << 16


def bit_matmul(a: ArrayLike, b: ArrayLike, k: int, mode: str = "xnor") -> jax.Array:
    """The exact dot products of packed rows over their first `k` bits, as int32 `[..., M, N]`.

    Args:
        a: uint32 `[..., M, words]`, or `[words]` for one row, as from `pack_bits`.
        b: uint32 `[N, words]`.
        mode: "xnor" reads both sides as -1 or +1, "and" both as 0 or 1, and "spike" reads `a` as 0
            or 1 and `b` as -1 or +1.

    >>> a, b = jnp.uint32([[0b01011]]), jnp.uint32([[0b01001]])
    >>> [bit_matmul(a, b, 5, mode).item() for mode in ("xnor", "and", "spike")]
    [3, 2, 1]
    """
    a, b = as_words("a", a), as_words("b", b)
    words = a.shape[-1]
    if b.shape[1:] != (words,):
        raise ValueError(f"b must have shape (N, {words}), with as many words as a, got {b.shape}")
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"mode must be one of {list(_MODES)}, got {mode!r}")
    k, rows = as_bit_count("k", k, words), math.prod(a.shape[:-1])
    if k > MOST_BITS or words > _MOST_WORDS:
        raise ValueError(
            f"k may be at most {MOST_BITS}, in at most {_MOST_WORDS} words, got {k} in {words}"
        )
    check_rows(a=rows, b=len(b))
    return _of_one_pair(to_jax("a", a), to_jax("b", b), k=k, mode=mode, tier=_TIER)


# Outside `jit`, dropping the first axis would copy the result.
@partial(jax.jit, static_argnames=["k", "mode", "tier"], inline=True)
def _of_one_pair(a: jax.Array, b: jax.Array, *, k: int, mode: str, tier: int) -> jax.Array:
    result = _matmul(a[None], b[None], k=k, mode=mode, tier=tier)
    return result.reshape(result.shape[1:])


def check_rows(**counts: int) -> None:
    for name, rows in counts.items():
        if rows > _MOST_ROWS:
            raise ValueError(f"{name} may have at most {_MOST_ROWS} rows in all, got {rows}")


def _abstract(a: Any, b: Any, **_: Any) -> Any:
    # Again, since `vmap` adds rows.
    check_rows(a=math.prod(a.shape[:-1]), b=math.prod(b.shape[:-1]))
    return aval_like(a, (*a.shape[:-1], b.shape[1]), np.int32)


def _as_matrices(a: jax.Array) -> jax.Array:
    return a.reshape(len(a), math.prod(a.shape[1:-1]), a.shape[-1])


def _scratch(platform: str, a: jax.Array, b: jax.Array, k: int, tier: int) -> list[Any]:
    """For tensor cores: the ones of each row, and copies that are aligned and clear past `k`."""
    (batches, rows, words), columns = a.shape, b.shape[1]
    repay = min(rows, columns) > _FEW_ROWS and rows * columns > _FEW_IN_ONE
    repay = repay and batches * rows * columns > _FEW_IN_ALL
    if platform == "cpu" or not (tier > 1 if tier else repay):
        batches = 0
    is_smaller = rows <= columns, rows > columns
    copied = [words % 4 != 0 or (k < WORD * words and smaller) for smaller in is_smaller]
    return [
        jax.ShapeDtypeStruct((batches, rows + columns), np.int32),
        *(
            jax.ShapeDtypeStruct((batches * is_copied, count, -(-k // 128) * 4), np.uint32)
            for count, is_copied in zip((rows, columns), copied, strict=True)
        ),
    ]


def _native(platform: str, a: jax.Array, b: jax.Array, *, k: int, mode: str, tier: int) -> Any:
    shape, a = (*a.shape[:-1], b.shape[1]), _as_matrices(a)
    if k == 0 or 0 in shape:
        return jnp.zeros(shape, np.int32)
    results = [_abstract(jax.typeof(a), jax.typeof(b)), *_scratch(platform, a, b, k, tier)]
    options = {"k": k, "batches": len(a), "mode": _MODES.index(mode), "tier": tier}
    return call("bit_matmul", unfused(platform, a, b), results, **options)[0].reshape(shape)


def reference(a: jax.Array, b: jax.Array, *, k: int, mode: str, tier: int = 0) -> jax.Array:
    def ones(words: jax.Array) -> jax.Array:
        return lax.population_count(words).sum(axis=-1, dtype=np.int32)

    counted = np.clip(k - WORD * np.arange(a.shape[-1]), 0, WORD)
    mask = ((1 << counted) - 1).astype(np.uint32).reshape(*[1] * a.ndim, a.shape[-1])
    a, b = a[..., None, :] & mask, jnp.expand_dims(b, range(1, a.ndim - 1)) & mask
    if mode == "xnor":
        return k - 2 * ones(a ^ b)
    return ones(a & b) if mode == "and" else ones(a & b) - ones(a & ~b)


def _join(operands: Sequence[jax.Array], axes: Axes, **params: Any) -> jax.Array:
    """A mapped `b` becomes more of its rows, or with `a` a deeper stack."""
    a, b = operands
    if axes[0] is None:
        result = _matmul(a, lax.collapse(jnp.moveaxis(b, 0, 1), 1, 3), **params)
        return jnp.moveaxis(result.reshape(*a.shape[:-1], len(b), b.shape[2]), -2, 0)
    result = _matmul(lax.collapse(a, 0, 2), lax.collapse(b, 0, 2), **params)
    return result.reshape(*a.shape[:2], *result.shape[1:])


_matmul = Op(
    "bit_matmul",
    abstract=_abstract,
    native=_native,
    reference=reference,
    join=_join,
    split=lambda a, b, **_: Batch.of(a.ndim - 2, [1], [1]),
)
