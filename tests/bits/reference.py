"""Bits and their products in NumPy."""

import numpy as np

MODES = "xnor", "and", "spike"


def packed(bits):
    padded = np.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, -bits.shape[-1] % 32)])
    return np.ascontiguousarray(np.packbits(padded, axis=-1, bitorder="little")).view("<u4")


def unpacked(words, n):
    return np.unpackbits(np.ascontiguousarray(words).view(np.uint8), -1, bitorder="little")[..., :n]


def product(a, b, k, mode):
    """Exact, since f32 holds every integer up to 2^24."""
    a, b = (np.float32(unpacked(words, k)) for words in (a, b))
    return (2 * a - 1 if mode == "xnor" else a) @ (b if mode == "and" else 2 * b - 1).mT
