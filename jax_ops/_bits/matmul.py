"""The product of bits. Its primitive takes a stack of matrices on each side."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ops._arrays import to_jax
from jax_ops._bits.pack import WORD, as_bit_count, as_words
from jax_ops._bridge import call, unfused
from jax_ops._primitive import Axes, Op, aval_like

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
    stacks = to_jax("a", a).reshape(1, rows, words), to_jax("b", b)[None]
    return _matmul(*stacks, k=k, mode=mode, tier=_TIER).reshape(*a.shape[:-1], len(b))


def check_rows(**counts: int) -> None:
    for name, rows in counts.items():
        if rows > _MOST_ROWS:
            raise ValueError(f"{name} may have at most {_MOST_ROWS} rows in all, got {rows}")


def _abstract(a: Any, b: Any, **_: Any) -> Any:
    # Again, since `vmap` adds rows.
    check_rows(a=math.prod(a.shape[:2]), b=math.prod(b.shape[:2]))
    return aval_like(a, (*a.shape[:2], b.shape[1]), np.int32)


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
    result = _abstract(jax.typeof(a), jax.typeof(b))
    if k == 0 or result.size == 0:
        return jnp.zeros(result.shape, np.int32)
    results = [result, *_scratch(platform, a, b, k, tier)]
    options = {"k": k, "batches": len(a), "mode": _MODES.index(mode), "tier": tier}
    return call("bit_matmul", unfused(platform, a, b), results, **options)[0]


def reference(a: jax.Array, b: jax.Array, *, k: int, mode: str, tier: int = 0) -> jax.Array:
    def ones(words: jax.Array) -> jax.Array:
        return lax.population_count(words).sum(axis=-1, dtype=np.int32)

    counted = np.clip(k - WORD * np.arange(a.shape[-1]), 0, WORD)
    mask = ((1 << counted) - 1).astype(np.uint32).reshape(1, 1, -1)
    a, b = (a & mask)[:, :, None], (b & mask)[:, None]
    if mode == "xnor":
        return k - 2 * ones(a ^ b)
    return ones(a & b) if mode == "and" else ones(a & b) - ones(a & ~b)


def _batch(operands: Sequence[jax.Array], axes: Axes, **params: Any) -> tuple[jax.Array, int]:
    """One mapped side becomes more rows of that side, and two become a deeper stack."""
    side = None if None not in axes else int(axes[0] is None)
    first = 0 if side is None else 1
    stacks = [
        x if a is None else jnp.moveaxis(x, a, first) for x, a in zip(operands, axes, strict=True)
    ]
    result = _matmul(
        *(x if x.ndim == 3 else lax.collapse(x, first, first + 2) for x in stacks), **params
    )
    axis, sizes = (0, stacks[0].shape[:2]) if side is None else (1 + side, stacks[side].shape[1:3])
    return result.reshape(*result.shape[:axis], *sizes, *result.shape[axis + 1 :]), axis


_matmul = Op("bit_matmul", abstract=_abstract, native=_native, reference=reference, batch=_batch)
