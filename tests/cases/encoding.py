"""Cases of spike encoding and INT8 quantization."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.cases.case import Case, draws, floats, integers, scalar, scaled_case, straight_through


def dense_threshold(x, k):
    return jnp.maximum(abs(x).mean(-1, keepdims=True) / k, abs(x).max(-1, keepdims=True) / 5)


def float_counts(k, x):
    counts, threshold = jo.dynamic_spikes(x, k, max_count=5, dtype=x.dtype)
    return counts + counts * threshold


def dense_float_counts(k, x):
    threshold = dense_threshold(x, k)
    rounded = straight_through(jnp.round(x / threshold) * threshold, x)
    return rounded / threshold + rounded


def dense_int8(w):
    scales = abs(w.reshape(2, 2, 4)).max(-1, keepdims=True) / 127
    return (jnp.round(w.reshape(2, 2, 4) / scales) * scales).reshape(2, 8)


def dense_delta(threshold, x):
    level, train = x[0], []
    for value in x:
        train.append(1 * (value - level >= threshold) - 1 * (level - value >= threshold))
        level = level + train[-1] * threshold
    return jnp.stack(train) * threshold


def dense_signed_bits(counts):
    return jnp.stack([jnp.sign(counts) * (abs(counts) // bit % 2) for bit in (4, 2, 1)])


counts = integers(-7, 8, 2, 35)


ENCODING_CASES = [
    Case(
        "float counts",
        float_counts,
        dense_float_counts,
        draws(scalar(1.5, 3), floats(4, 9)),
        has_exact_derivative=False,
    ),
    Case(
        "threshold",
        lambda k, x: jo.dynamic_spikes(x, k, max_count=5)[1],
        lambda k, x: dense_threshold(x, k),
        draws(scalar(1.5, 3), floats(4, 9)),
    ),
    scaled_case(
        "encode",
        lambda counts: jo.encode_spikes(counts, "signed_bitwise", 3),
        dense_signed_bits,
        counts,
        has_checks=True,
    ),
    scaled_case(
        "packed round trip",
        lambda c: jo.decode_spikes(jo.encode_spikes(c, "ternary", 9, packed=True), "ternary", 35),
        lambda counts: counts,
        counts,
        has_checks=True,
    ),
    scaled_case(
        "decode",
        lambda train: jo.decode_spikes(train, "twos_complement"),
        lambda train: -4 * train[0] + 2 * train[1] + train[2],
        lambda rng: rng.integers(0, 2, (3, 2, 5), np.int8),
        has_checks=True,
    ),
    Case(
        "delta",
        lambda threshold, x: jo.delta_code(x, threshold) * threshold,
        dense_delta,
        draws(scalar(0.3, 0.9), floats(4, 3)),
        has_checks=True,
    ),
    scaled_case(
        "dequantize",
        lambda w: jo.quantize_int8(jax.lax.stop_gradient(w), 4).dequantize(w.dtype),
        lambda w: jax.lax.stop_gradient(dense_int8(w)),
        floats(2, 8),
        has_exact_derivative=False,
    ),
    scaled_case(
        "fake quantize",
        lambda w: jo.fake_quantize_int8(w, 4),
        lambda w: straight_through(dense_int8(w), w),
        floats(2, 8),
        has_exact_derivative=False,
    ),
]
