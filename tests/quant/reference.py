"""The INT8 layer in NumPy float64."""

import numpy as np

import jax_ops as jo


def dense(Q):
    return np.asarray(Q.values) * np.float64(Q.scales)[..., np.arange(Q.shape[-1]) // Q.group_size]


def assert_product(got, a, Q, rounding=0.0, bias=0):
    """To f32's accuracy for the size of the terms, and then the result's own rounding."""
    a, w = np.asarray(a).astype(np.float64), np.swapaxes(dense(Q), -1, -2)
    expected = a @ w + bias
    assert got.shape == expected.shape
    allowed = 2e-6 * (abs(a) @ abs(w) + abs(bias)) + rounding * abs(expected)
    np.testing.assert_array_less(abs(np.asarray(got).astype(np.float64) - expected), allowed + 1e-7)


def rounded(x, k=3.0, **options):
    counts, threshold = jo.dynamic_spikes(x, k, **options)
    return np.float64(counts) * np.float64(threshold)
