"""Spike encoding and INT8, beside the same formulas in jitted plain JAX and beside a plain copy.

These are bound by memory, so each call takes several inputs in turn, which no cache can hold
unless they are small.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from benchmarks.harness import OURS, Case, Contender, Trial, check_close, in_calls, in_loop

WIDTH, GROUP, STEPS = 3584, 128, 8
CHECKED_ROWS = 16

# Takes `numpy` or `jax.numpy` first, so that one formula is both the peer and the reference.
Formula = Callable[[Any, Any], Any]


def _counts(xp: Any, x: Any) -> Any:
    x = x.astype(np.float32)
    size = xp.abs(x)
    threshold = xp.clip(size.mean(-1, keepdims=True) / 3, 1e-5, 1e4)
    threshold = xp.maximum(threshold, size.max(-1, keepdims=True) / 32767)
    return xp.round(x / threshold).astype(np.int16), threshold


def _int8(xp: Any, w: Any) -> Any:
    groups = w.astype(np.float32).reshape(len(w), -1, GROUP)
    scales = xp.abs(groups).max(-1) / 127
    return xp.round(groups / scales[..., None]).astype(np.int8).reshape(w.shape), scales


def _dequantized(xp: Any, Q: jo.QuantizedInt8) -> Any:
    return Q.values * xp.repeat(Q.scales, GROUP, axis=-1)


def _train(xp: Any, counts: Any) -> Any:
    return (counts >> xp.arange(STEPS - 1, -1, -1, dtype=np.int16)[:, None, None] & 1).astype(
        np.int8
    )


def _packed(xp: Any, counts: Any) -> Any:
    bits = _train(xp, counts).reshape(STEPS, len(counts), -1, 32).astype(np.uint32)
    return (bits << xp.arange(32, dtype=np.uint32)).sum(-1, dtype=np.uint32)


def _decoded(xp: Any, train: Any) -> Any:
    weights = -128, 64, 32, 16, 8, 4, 2, 1
    return sum(weight * train[step].astype(np.int32) for step, weight in enumerate(weights))


def _unpacked(xp: Any, words: Any) -> Any:
    bits = words[..., None] >> xp.arange(32, dtype=np.uint32) & 1
    return _decoded(xp, bits.reshape(*words.shape[:2], WIDTH))


def _last_rows(arrays: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x[..., -CHECKED_ROWS:, :]), arrays)


def trial(draw: Callable[[jax.Array], Any], op: Any, formula: Formula, _unroll: int) -> Trial:
    keys, draw = jax.random.split(jax.random.key(0), 32), jax.jit(draw)
    example = jax.eval_shape(draw, keys[0])
    moved = jax.tree.leaves([example, jax.eval_shape(partial(formula, jnp), example)])
    size = sum(x.size * x.dtype.itemsize for x in moved)
    count = 4 if jax.default_backend() == "cpu" or op is None else 32 if size < 1e8 else 8
    # Starting a loop on a GPU takes most of a millisecond.
    repeats = 10 if count == 4 else 100
    inputs = [(draw(key),) for key in keys[:count]]
    expected = jax.tree.leaves(formula(np, _last_rows(inputs[-1][0])))
    # XLA makes a copy only if it is returned.
    prepare = partial(in_calls if op is None else in_loop, inputs=inputs, repeats=repeats)

    def check(result: Any) -> None:
        for got, exact in zip(jax.tree.leaves(_last_rows(result)), expected, strict=True):
            # XLA's approximate division rounds some ties the other way.
            check_close(got, exact.astype(np.float64), 2e-3)

    contenders = [Contender("dense", "plain JAX", partial(prepare, partial(formula, jnp)))]
    if op is not None:
        contenders.insert(0, Contender(OURS, "", partial(prepare, op)))
    if op in (_encode, _pack):
        unchecked = partial(op, overflow="saturate")
        contenders.insert(1, Contender(OURS, "saturating", partial(prepare, unchecked)))
    return Trial(len(inputs) * repeats, contenders, check, size)


def _floats(rows: int, key: jax.Array) -> jax.Array:
    return jax.random.normal(key, (rows, WIDTH), jnp.bfloat16)


def _small_counts(rows: int, key: jax.Array) -> jax.Array:
    return jax.random.randint(key, (rows, WIDTH), -128, 128, np.int16)


_encode = partial(jo.encode_spikes, coding="twos_complement", steps=STEPS)
_decode = partial(jo.decode_spikes, coding="twos_complement", width=WIDTH)
_pack = partial(_encode, packed=True)

# How to draw an input of some rows, our op, and its formula.
STAGES: dict[str, tuple[Callable[[int, jax.Array], Any], Any, Formula]] = {
    "copy bf16": (_floats, None, lambda xp, x: xp.copy(x)),
    "dynamic_spikes": (_floats, partial(jo.dynamic_spikes, dtype=np.int16), _counts),
    "quantize_int8": (_floats, jo.quantize_int8, _int8),
    "dequantize": (
        lambda *args: jo.quantize_int8(_floats(*args)),
        jo.QuantizedInt8.dequantize,
        _dequantized,
    ),
    "encode": (_small_counts, _encode, _train),
    "encode packed": (_small_counts, _pack, _packed),
    "decode": (lambda *args: _encode(_small_counts(*args)), _decode, _decoded),
    "decode packed": (lambda *args: _pack(_small_counts(*args)), _decode, _unpacked),
}


def _cases(platform: str, sweep: list[int], weight_rows: int) -> list[Case]:
    fixed = {"copy bf16": 8 * sweep[-1], "quantize_int8": weight_rows, "dequantize": weight_rows}
    return [
        Case(
            f"encoding: {stage}, {rows:,} x {WIDTH:,}",
            (platform,),
            partial(trial, partial(draw, rows), op, formula),
            None if stage in fixed else (stage, rows),
        )
        for stage, (draw, op, formula) in STAGES.items()
        for rows in ([fixed[stage]] if stage in fixed else sweep)
    ]


CASES = _cases("gpu", [1, 128, 1024, 16_384], 18_944) + _cases("cpu", [1, 16, 512], 1024)
