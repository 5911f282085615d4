"""`Procedural` against its stored form, and that against its description."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32

import jax_ops as jo
from tests.support import (
    assert_close,
    assert_equal,
    large,
    packed,
    raises_each,
    random_spikes,
    saved_as,
)

KEY = np.uint32([0, 7])


def check_products(rng, W, batch=(), spikes=bool):
    stored = W.tocsr().to_scipy_sparse().astype(np.float64)
    by_row, by_column = (random_spikes(rng, (*batch, size), spikes) for size in W.shape)
    sent, gathered = np.float64(by_row) @ stored, stored @ np.float64(by_column).T
    assert_close([by_row @ W, W.T @ by_row.T, W @ by_column.T], [sent, sent.T, gathered], 1e-4)
    assert_close(jo.accumulate(np.ones(sent.shape, np.float32), by_row, W), sent + 1, 1e-4)
    if spikes is bool:
        assert_close([packed(by_row) @ W, packed(by_column) @ W.T], [sent, gathered.T], 1e-4)


@given(
    shape=st.tuples(st.integers(0, 300), st.integers(1, 300)),
    outdegree=st.integers(0, 70),
    batch=st.sampled_from([(), (0,), (3,)]),
)
def test_any_shape(shape, outdegree, batch):
    W = jo.Procedural(KEY, shape, outdegree, (-1.0, 2.0))
    check_products(np.random.default_rng(outdegree), W, batch, np.float32)


@pytest.mark.parametrize("weights", [0.5, (0.25, 1.0)])
@pytest.mark.parametrize(
    ("shape", "outdegree", "batch"),
    [((3000, 2000), 300, ()), ((20, 900), 4097, (3,)), ((600_000, 100_000), 2, (4,))],
)
def test_long_rows_and_many(rng, weights, shape, outdegree, batch):
    check_products(rng, jo.Procedural(KEY, shape, outdegree, weights), batch)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_kernels_draw_the_very_bits_of_the_stored_matrix(x64, dtype):
    W = jo.Procedural(KEY, (500, 999), 1, np.array([-0.3, 0.9], dtype))
    assert_equal(np.eye(500, dtype=bool) @ W, W.todense())
    assert_equal(W @ np.eye(999, dtype=dtype), W.todense())
    assert (np.ones(500, bool) @ W).dtype == W.tocsr().dtype == dtype


@pytest.mark.parametrize("columns", [1, 1000, 2**20 + 1, 2**31 - 1])
def test_entries_follow_their_description(columns):
    stored = jo.Procedural(KEY, (20, columns), 30, (-0.3, 0.9)).tocsr()
    seed = jax.random.bits(KEY, (2,), np.uint32)
    first, second = np.asarray(threefry_2x32(tuple(seed), np.indices((20, 30), np.uint32))).reshape(
        2, -1
    )
    fractions = [int(a) << 8 | int(b) >> 24 for a, b in zip(first, second, strict=True)]
    assert stored.indices.tolist() == [fraction * columns >> 40 for fraction in fractions]
    low, high = np.float32([-0.3, 0.9])
    assert_equal(stored.data, low + (high - low) * np.float32(second % 2**24 / 2**24))


@large
def test_columns_up_to_2_to_the_31():
    W = jo.Procedural(KEY, (1, 2**31 - 1), 1000)
    assert (W @ jnp.zeros(2**31 - 1, bool).at[W.tocsr().indices].set(True)).tolist() == [1000]


def test_columns_and_weights_are_uniform():
    stored = jo.Procedural(KEY, (2000, 500), 100, (2.0, 5.0)).tocsr()
    assert scipy.stats.chisquare(np.bincount(stored.indices)).pvalue > 1e-3
    assert scipy.stats.kstest(stored.data, scipy.stats.uniform(2, 3).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(stored.indices, stored.data)[0, 1]) < 0.01
    other = jo.Procedural(jax.random.key(8), (2000, 500), 100).tocsr()
    assert np.mean(other.indices == stored.indices) < 0.01


def test_ten_billion_synapses_take_no_memory():
    W, s = jo.Procedural(KEY, (10**6, 10**6), 10**4), jnp.arange(10**6) % 10**4 == 9999
    compiled = jax.jit(lambda s, W: s @ W).lower(s, W).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 40e6
    assert (W.nnz, compiled(s, W).sum()) == (10**10, 100 * 10**4)


def test_pickle_format():
    state = {
        "weights": jnp.float32([0, 2**24]),
        "seed": jnp.uint32([0, 0]),
        "drawn_shape": (1, 256),
        "outdegree": 1,
        "is_transposed": True,
    }
    W = pickle.loads(saved_as("Procedural", state))
    # Threefry's published answer for a key and a counter of zeros is 6b200159 99ba4efe.
    for loaded in W, pickle.loads(pickle.dumps(W)):
        assert_equal(loaded @ np.ones(1), 0xBA4EFE * (np.arange(256) == 0x6B))


def build(key=KEY, shape=(3, 2), outdegree=2, weights=1.0):
    return jo.Procedural(key, shape, outdegree, weights)


test_errors = raises_each(
    {
        ValueError: {
            "outdegree must be from 0 to 2147483647, got -1": lambda: build(outdegree=-1),
            "outdegree must be from 0 to 0, got 2": lambda: build(shape=(3, 0)),
            "weights must be a scalar or (low, high), got shape (3,)": lambda: build(
                weights=[1] * 3
            ),
            "weights must be finite with low <= high, got (2.0, 1.0)": lambda: build(
                weights=(2, 1)
            ),
            "got (0.0, inf)": lambda: build(weights=(0, np.inf)),
            "need a 64-bit indptr": lambda: build(shape=(10**6, 10**6), outdegree=10**4).tocsr(),
            "the seed must stay uint32": lambda: np.ones(3) @ jax.tree.map(jnp.float32, build()),
        },
        TypeError: {
            "key must be one key, such as jax.random.key(0), got int": lambda: build(key=0),
            "of shape (2,)": lambda: build(key=jax.random.split(jax.random.key(0))),
            "outdegree must be a concrete integer, got 0.1": lambda: build(outdegree=0.1),
        },
    }
)
