"""The one-bit product, beside XLA's matmul of the same values: int8 on a GPU, and f32 on CPU."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops as jo
from benchmarks import encoding
from benchmarks.harness import OURS, Case, Contender, Trial, check_close, in_loop

INPUTS = 4
CHECKED = 64


def _bits(xp: Any, words: Any, k: int) -> Any:
    bits = words[..., None] >> xp.arange(32, dtype=np.uint32) & 1
    return bits.astype(np.int8).reshape(len(words), -1)[:, :k]


def _values(xp: Any, a: Any, b: Any, k: int, mode: str) -> tuple[Any, Any]:
    a, b = _bits(xp, a, k), _bits(xp, b, k)
    return 2 * a - 1 if mode == "xnor" else a, b if mode == "and" else 2 * b - 1


def _trial(rows: int, columns: int, k: int, mode: str, repeats: int, _unroll: int) -> Trial:
    words, is_cpu = -(-k // 32), jax.default_backend() == "cpu"
    inputs = [
        (jax.random.bits(for_a, (rows, words)), jax.random.bits(for_b, (columns, words)))
        for for_a, for_b in jax.random.split(jax.random.key(0), (INPUTS, 2))
    ]
    # Some rows from all over each operand.
    down, across = (slice(None, None, -(n // CHECKED | 1)) for n in (rows, columns))
    a, b = _values(np, np.asarray(inputs[-1][0][down]), np.asarray(inputs[-1][1][across]), k, mode)
    expected = a.astype(np.float64) @ b.T

    @jax.jit
    def widened(a: jax.Array, b: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(
            x.astype(np.float32 if is_cpu else np.int8) for x in _values(jnp, a, b, k, mode)
        )

    def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
        return lax.dot(a, b.T, preferred_element_type=np.float32 if is_cpu else np.int32)

    ours = partial(jo.bit_matmul, k=k, mode=mode)
    contenders = [
        Contender(OURS, "", partial(in_loop, ours, inputs, repeats)),
        Contender(
            "dense", "matmul", lambda: in_loop(matmul, [widened(*x) for x in inputs], repeats)
        ),
    ]
    return Trial(
        INPUTS * repeats,
        contenders,
        lambda y: check_close(y[down, across], expected, 0),
        4 * ((rows + columns) * words + rows * columns) if rows <= CHECKED else None,
    )


def _products(
    platform: str, rows: int, columns: int, k: int, repeats: int, *modes: str
) -> list[Case]:
    return [
        Case(
            f"bits: {mode}, {rows:,} x {columns:,}, k = {k:,}",
            (platform,),
            partial(_trial, rows, columns, k, mode, repeats),
        )
        for mode in modes or ["xnor"]
    ]


def _packed(xp: Any, x: Any) -> Any:
    bits = xp.pad(x > 0, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    return (bits.astype(np.uint32) << xp.arange(32, dtype=np.uint32)).sum(-1, dtype=np.uint32)


def _packing(platform: str, rows: int, width: int, dtype: Any) -> Case:
    def draw(key: jax.Array) -> jax.Array:
        return jax.random.randint(key, (rows, width), -1, 2, np.int8).astype(dtype)

    name = f"bits: pack_bits, {rows:,} x {width:,} of {np.dtype(dtype)}"
    return Case(name, (platform,), partial(encoding.trial, draw, jo.pack_bits, _packed))


def _unpacking(platform: str, rows: int, width: int) -> Case:
    trial = partial(
        encoding.trial,
        partial(jax.random.bits, shape=(rows, -(-width // 32))),
        partial(jo.unpack_bits, n=width),
        lambda xp, words: _bits(xp, words, width) != 0,
    )
    return Case(f"bits: unpack_bits, {rows:,} x {width:,}", (platform,), trial)


EVERY_MODE = "xnor", "and", "spike"

CASES = [
    *_products("gpu", 8192, 8192, 32_768, 100, *EVERY_MODE),
    *_products("gpu", 8192, 8192, 32_730, 100),
    *_products("gpu", 8192, 8192, 1024, 100),
    *_products("gpu", 1024, 1024, 8192, 500),
    *_products("gpu", 1, 65_536, 65_536, 50, *EVERY_MODE),
    *_products("gpu", 64, 65_536, 65_536, 50),
    *(_packing("gpu", 16_384, 16_384, dtype) for dtype in (bool, jnp.bfloat16, np.float32)),
    _packing("gpu", 16_384, 16_383, bool),
    _packing("gpu", 16_384, 16_383, np.float32),
    _unpacking("gpu", 16_384, 16_384),
    *_products("cpu", 1024, 1024, 8192, 1, *EVERY_MODE),
    *_products("cpu", 1024, 1024, 256, 4),
    *_products("cpu", 1, 8192, 8192, 4),
    _packing("cpu", 1024, 8192, np.float32),
    _unpacking("cpu", 1024, 8192),
]
