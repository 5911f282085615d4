"""Bits in place of bool spikes."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.support import assert_equal, entry_rows, packed, raises_each, random_structure, saved_as


@jax.jit
def products_and_gradients(W, by_row, by_column):
    products = lambda data: (by_row @ W.with_data(data), by_column @ W.with_data(data).T)
    results, pull = jax.vjp(products, W.data)
    return *results, *pull(tuple(jnp.ones_like(y) for y in results))


@pytest.mark.parametrize("batch", [(), (3,), (2, 17)])
@pytest.mark.parametrize(
    ("rows", "columns", "length"), [(1, 31, 40), (33, 64, 5000), (1025, 300_001, 2100)]
)
def test_products_and_gradients(rng, preparation, rows, columns, length, batch):
    indices, indptr = random_structure(rng, np.full(rows, length), columns)
    data = rng.integers(1, 5, len(indices)).astype(np.float32)
    W = jo.CSR((data, indices, indptr), shape=(rows, columns))
    reference = W.to_scipy_sparse()
    for rate in 0.01, 0.5:
        s, t = (rng.random((*batch, size)) < rate for size in W.shape)
        scattered, gathered, gradient = products_and_gradients(W, packed(s), packed(t))
        s, t = s.reshape(-1, rows), t.reshape(-1, columns)
        assert_equal(scattered, (s @ reference).reshape(*batch, columns))
        assert_equal(gathered, (t @ reference.T).reshape(*batch, rows))
        assert_equal(gradient, s.sum(0)[entry_rows(indptr)] + t.sum(0)[np.asarray(W.indices)])


@pytest.mark.parametrize("dtype", [np.int8, jnp.bfloat16, np.float32])
def test_every_way_to_multiply(rng, dtype):
    dense, s = rng.integers(0, 3, (40, 40)), rng.random((40, 40)) < 0.3
    W, bits = jo.CSR.fromdense(dense.astype(dtype)), packed(s)
    arrays = W.data, W.indices, W.indptr
    assert (bits @ W).dtype == (s @ W).dtype
    assert_equal(W @ bits, dense @ s)
    assert_equal(W @ packed(s[0]), dense @ s[0])
    assert_equal(jo.accumulate(dense, bits, W), dense + s @ dense)
    assert_equal(jo.event_csrmv(*arrays, bits, shape=W.shape, float_as_event=True), s @ dense.T)
    assert_equal(jo.event_csrmm(*arrays, bits, shape=W.shape), dense @ s)
    assert_equal(jax.vmap(lambda bits: W @ bits)(bits), s @ dense.T)


def test_a_packed_train_feeds_a_scan(rng):
    dense, counts = rng.integers(0, 3, (70, 9)).astype(np.float32), rng.integers(0, 5, (2, 70))
    train = jo.PackedSpikes(jo.encode_spikes(counts, "binary", packed=True), 70)
    assert train.shape == (4, 2, 70)
    assert_equal(train.unpack().sum(axis=0), counts)
    W = jo.CSR.fromdense(dense)
    total, _ = jax.lax.scan(lambda y, s: (jo.accumulate(y, s, W), None), jnp.zeros((2, 9)), train)
    assert_equal(total, counts @ dense)


def test_pickle_format():
    state = {"words": jnp.uint32([5]), "size": 3}
    saved = saved_as("PackedSpikes", state)
    for spikes in pickle.loads(saved), pickle.loads(pickle.dumps(pickle.loads(saved))):
        assert_equal(spikes.unpack(), [1, 0, 1])


def times_matrix(spikes):
    return spikes @ jo.CSR.fromdense(np.ones((3, 1)))


test_errors = raises_each(
    {
        TypeError: {
            "words must be uint32, got dtype int64": lambda: jo.PackedSpikes([5], 3),
            "size must be a concrete integer, got 3.0": lambda: jo.PackedSpikes(
                np.uint32([5]), 3.0
            ),
            "words must be uint32, got dtype float32": lambda: times_matrix(
                jax.tree.map(jnp.float32, packed(np.ones(3, bool)))
            ),
        },
        ValueError: {
            "words must have shape (..., 2) for 33 spikes, got (1,)": lambda: jo.PackedSpikes(
                np.uint32([5]), 33
            ),
            "s must have 3 values along axis -1, got (4,)": lambda: times_matrix(
                packed(np.ones(4, bool))
            ),
        },
    }
)
