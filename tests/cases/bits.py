"""Cases of one-bit packing and products."""

import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.cases.case import Case, draws, floats, scalar, scaled_case, straight_through, words


def dense_bits(words, n):
    return (words[..., np.arange(n) // 32] >> np.arange(n, dtype=np.uint32) % 32 & 1).astype(int)


def dense_sign(x):
    return straight_through(jnp.where(x > 0, 1, -1), jnp.where(abs(x) <= 1, x, 0))


BIT_CASES = [
    scaled_case(
        "pack_bits",
        lambda x: jo.pack_bits(x) / 64,
        lambda x: ((x > 0) @ 2 ** np.arange(6))[:, None] / 64,
        floats(3, 6),
    ),
    scaled_case(
        "unpack_bits", lambda x: jo.unpack_bits(x, 40), lambda x: dense_bits(x, 40), words(3, 2)
    ),
    Case(
        "bit_matmul",
        lambda gain, b, a: gain * jo.bit_matmul(a, b, 40, "spike"),
        lambda gain, b, a: gain * (dense_bits(a, 40) @ (2 * dense_bits(b, 40) - 1).T),
        draws(scalar(0.1, 0.2), words(4, 2), words(2, 3, 2)),
    ),
    Case(
        "binary_linear",
        lambda w, x: jo.binary_linear(x, w),
        lambda w, x: dense_sign(x) @ dense_sign(w).T,
        draws(floats(3, 35), floats(2, 35)),
        has_exact_derivative=False,
    ),
]
