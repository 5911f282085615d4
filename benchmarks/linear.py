"""The INT8 layer, beside a float matmul (bf16 on a GPU, f32 on CPU) and beside dequantizing first.

Steps take four matrices in turn, which no cache can hold, and each has its own input.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from benchmarks.harness import OURS, Case, Contender, Trial, check_close, in_loop

WIDTH, OUTPUTS = 3584, 18_944
MATRICES = 4
CHECKED = 64

Draw = Callable[[jax.Array, int], jax.Array]


def _dtype() -> Any:
    return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


def _activations(key: jax.Array, rows: int) -> jax.Array:
    """Normal, with two channels whose counts are mostly beyond 127, as language models have."""
    x = jax.random.normal(key, (rows, WIDTH), _dtype())
    return x.at[:, np.array([447, 2070])].multiply(200)


def _scattered_outliers(key: jax.Array, rows: int) -> jax.Array:
    """The slowest kind: a few such counts in every row, in any channel."""
    x, is_outlier = jax.random.split(key)
    gain = jnp.where(jax.random.bernoulli(is_outlier, 3 / WIDTH, (rows, WIDTH)), 200, 1)
    return jax.random.normal(x, (rows, WIDTH), _dtype()) * gain


def _counts(key: jax.Array, rows: int) -> jax.Array:
    return jo.dynamic_spikes(_activations(key, rows), dtype=np.int16)[0]


@cache
def _weights() -> list[tuple[jo.QuantizedInt8, jax.Array]]:
    keys = jax.random.split(jax.random.key(1), MATRICES)
    matrices = [
        jo.quantize_int8(jax.random.normal(key, (OUTPUTS, WIDTH), _dtype())) for key in keys
    ]
    return [(Q, Q.dequantize(_dtype())) for Q in matrices]


def _corner(x: jax.Array) -> np.ndarray:
    return np.asarray(x[-CHECKED:, -CHECKED:]).astype(np.float64)


def _trial(draw: Draw, op: Any, rows: int, _unroll: int) -> Trial:
    is_cpu = jax.default_backend() == "cpu"
    # A GPU's clock follows its power draw with a lag, so a run lasts long enough to set its own.
    steps, repeats = (
        (MATRICES, 1) if is_cpu else (64, 30) if rows <= 64 else (8, min(2**18 // rows, 256))
    )
    keys, draw = jax.random.split(jax.random.key(0), steps), jax.jit(draw, static_argnums=1)
    inputs = [(draw(key, rows), *_weights()[i % MATRICES]) for i, key in enumerate(keys)]

    x, Q, _ = inputs[-1]
    last = np.asarray(x[-CHECKED:]).astype(np.float64)
    weights = np.asarray(Q.values[-CHECKED:]) * np.repeat(np.float64(Q.scales[-CHECKED:]), 128, -1)
    threshold = np.abs(last).mean(-1, keepdims=True) / 3
    rounded = np.round(last / threshold) * threshold if op is jo.spike_linear else last

    def ours(x: jax.Array, Q: jo.QuantizedInt8, _: jax.Array) -> dict[str, jax.Array]:
        return {"rounded": op(x, Q)}

    def matmul(x: jax.Array, _: jo.QuantizedInt8, w: jax.Array) -> dict[str, jax.Array]:
        return {"exact": x.astype(w.dtype) @ w.T}

    def dequantized(x: jax.Array, Q: jo.QuantizedInt8, w: jax.Array) -> dict[str, jax.Array]:
        return matmul(x, Q, Q.dequantize(w.dtype))

    def check(result: dict[str, jax.Array]) -> None:
        ((kind, y),) = result.items()
        expected = (rounded if kind == "rounded" else last) @ weights.T
        check_close(_corner(y), expected, 1e-3 if is_cpu else 8e-3)

    routes = [(OURS, "", ours), ("dense", "matmul", matmul), ("dense", "dequantize", dequantized)]
    contenders = [
        Contender(library, route, partial(in_loop, function, inputs, repeats))
        for library, route, function in routes
    ]
    return Trial(steps * repeats, contenders, check)


def _cases(platform: str, stage: str, draw: Draw, op: Any, sweep: list[int]) -> list[Case]:
    return [
        Case(
            f"linear: {stage}, {rows:,} x {WIDTH:,} to {OUTPUTS:,}",
            (platform,),
            partial(_trial, draw, op, rows),
            (stage, rows) if len(sweep) > 1 else None,
        )
        for rows in sweep
    ]


CASES = [
    *_cases("gpu", "spike_linear", _activations, jo.spike_linear, [1, 16, 32, 64, 256, 1024, 4096]),
    *_cases(
        "gpu", "spike_linear, scattered outliers", _scattered_outliers, jo.spike_linear, [1024]
    ),
    *_cases("gpu", "int8_matmul of counts", _counts, jo.int8_matmul, [1, 16, 256, 1024]),
    *_cases("gpu", "int8_matmul of floats", _activations, jo.int8_matmul, [1, 16, 256, 1024]),
    *_cases("cpu", "spike_linear", _activations, jo.spike_linear, [1, 4, 16, 128]),
    *_cases("cpu", "int8_matmul of counts", _counts, jo.int8_matmul, [1, 16, 128]),
    *_cases("cpu", "int8_matmul of floats", _activations, jo.int8_matmul, [1, 16, 128]),
]
