"""`LowRank` against SciPy in float64."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.support import (
    assert_equal,
    entry_rows,
    packed,
    raises_each,
    random_matrix,
    random_spikes,
    saved_as,
    scipy_matrix,
    traced_matrix,
)


def draw(rng, lengths, columns, rank, dtype=np.float32):
    """A matrix, and the same in SciPy."""
    graph = random_matrix(rng, lengths, columns)
    U, V = (random_spikes(rng, (size, rank), dtype, rate=0.9) for size in graph.shape)
    data = (np.float64(U)[entry_rows(graph.indptr)] * np.float64(V)[graph.indices]).sum(axis=1)
    return jo.LowRank(graph, U, V), scipy_matrix(data, graph.indices, graph.indptr, graph.shape)


def check_products(rng, W, expected, batch=(), spikes=bool):
    by_row, by_column = (random_spikes(rng, (*batch, size), spikes) for size in W.shape)
    sent, gathered = np.float64(by_row) @ expected, expected @ np.float64(by_column).T
    assert_equal(by_row @ W, sent)
    assert_equal(W.T @ by_row.T, sent.T)
    assert_equal(W @ by_column.T, gathered)
    assert_equal(jo.accumulate(np.ones(sent.shape, np.float32), by_row, W), sent + 1)
    if spikes is bool:
        assert_equal(packed(by_row) @ W, sent)
        assert_equal(packed(by_column) @ W.T, gathered.T)


@given(
    lengths=st.lists(st.integers(0, 40), max_size=20),
    columns=st.integers(1, 40),
    rank=st.integers(0, 9),
    batch=st.sampled_from([(), (0,), (3,)]),
)
def test_any_shape(lengths, columns, rank, batch):
    rng = np.random.default_rng(len(lengths))
    W, expected = draw(rng, lengths, columns, rank)
    check_products(rng, W, expected, batch, np.float32)
    assert_equal(W.T.todense(), expected.toarray().T)


@pytest.mark.parametrize(("rank", "batch"), [(1, ()), (8, ()), (7, (5,))])
def test_long_rows_and_many(rng, preparation, rank, batch):
    lengths = [3, 9000, 0, 5000, 7000, *rng.integers(200, size=3000)]
    check_products(rng, *draw(rng, lengths, 1500, rank), batch)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_types(rng, x64, dtype):
    W, expected = draw(rng, rng.integers(4, size=9), 20, 3, jnp.dtype(dtype))
    check_products(rng, W, expected)
    check_products(rng, W, expected, (2,), np.float64)
    assert (np.ones(9, bool) @ W).dtype == W.tocsr().dtype == dtype


def test_nan_goes_only_where_a_spike_leads(preparation):
    W = jo.LowRank(jo.CSR.fromdense(np.eye(2)), [[np.nan], [2]], [[np.nan], [3]])
    assert_equal(np.array([0.0, 1]) @ W, [0, 6])
    assert_equal(W @ np.array([0.0, 1]), [0, 6])


def test_traced_columns_outside_the_matrix_are_padding():
    W = jo.LowRank(traced_matrix(1.0, [2, -1, 1, 2**31 - 1], [0, 4], (1, 2)), [[2]], [[3], [4]])
    assert_equal(np.ones(1) @ W, [0, 8])


def test_the_gradient_of_the_pytree_is_in_its_factors():
    W = jo.LowRank(jo.CSR.fromdense([[1, 1], [0, 1]]), [[2], [3]], [[1], [10]])
    gradient = jax.grad(lambda W: (np.ones(2) @ W).sum(), allow_int=True)(W)
    assert (gradient.U.tolist(), gradient.V.tolist()) == ([[11], [10]], [[2], [5]])
    assert sum(leaf.dtype == np.float32 for leaf in jax.tree.leaves(W)) == 2


def test_a_scan_keeps_no_array_for_each_rank_and_step(rng):
    W, _ = draw(rng, [10] * 500, 500, 32)

    def loss(U, V, train):
        step = lambda y, s: (jnp.tanh(y + s) @ jo.LowRank(W.graph, U, V), None)
        return jax.lax.scan(step, train[0], train)[0].sum()

    train = jnp.zeros((200, 500))
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(W.U, W.V, train).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * train.nbytes


def test_pickle_format():
    graph = jo.CSR.fromdense([[1, 1]]).with_data(np.int8(1))
    state = {"graph": graph, "U": jnp.float32([[2]]), "V": jnp.float32([[3], [4]])}
    W = pickle.loads(saved_as("LowRank", state))
    for loaded in W, pickle.loads(pickle.dumps(W)):
        assert_equal(np.ones(1) @ loaded, [6, 8])


def build(U=(3, 4), V=(2, 4)):
    return jo.LowRank(jo.CSR.fromdense(np.ones((3, 2))), np.ones(U), np.ones(V))


test_errors = raises_each(
    {
        ValueError: {
            "U must have shape (3, rank), got (3,)": lambda: build(U=3),
            "V must have shape (2, 4), got (4, 2)": lambda: build(V=(4, 2)),
            "the rank may be at most 65536": lambda: build((3, 65537), (2, 65537)),
            "s must have 3 values": lambda: np.ones(2) @ build(),
        },
        TypeError: {
            "graph must be a jax_ops.CSR, CSC or K2Tree": lambda: jo.LowRank(np.eye(1), 1, 1)
        },
    }
)
