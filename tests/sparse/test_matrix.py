"""Building, converting and saving matrices."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jax_ops as jo
from tests.support import assert_equal

DENSE = np.array([[0, 2, 0, 1], [0, 0, 0, 0], [3, 0, 0, 4]], np.float32)


def duplicated_edge(a, b):
    """Every way to build the edge from 0 to 1 twice."""
    data, shape = np.array([a, b]), (2, 2)
    return [
        jo.CSR((data, [1, 1], [0, 2, 2]), shape=shape),
        jo.CSC((data, [0, 0], [0, 0, 2]), shape=shape),
        jo.CSC((data, [0, 0], [0, 0, 2]), shape=shape).tocsr(),
        jo.CSR.from_edges([0, 0], [1, 1], data, shape=shape),
        jax.jit(jo.CSR.from_edges, static_argnames="shape")([0, 0], [1, 1], data, shape=shape),
        jo.CSR.from_scipy_sparse(scipy.sparse.coo_array((data, ([0, 0], [1, 1])), shape=shape)),
        jo.CSR.from_scipy_sparse(scipy.sparse.csr_array((data, [1, 1], [0, 2, 2]), shape=shape)),
        jo.CSR.from_scipy_sparse(scipy.sparse.csc_array((data, [0, 0], [0, 0, 2]), shape=shape)),
    ]


@pytest.mark.parametrize(("a", "b", "total"), [(1.0, 2.0, 3), (np.int8(100), np.int8(100), 200)])
def test_duplicates_are_kept_and_add_up(preparation, a, b, total):
    for W in duplicated_edge(a, b):
        assert W.nnz == W.to_scipy_sparse().nnz == 2
        assert_equal([True, False] @ W, [0, total])
        assert_equal(W.todense(), [[0, total], [0, 0]])


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_scipy_round_trip(preparation, form, kind):
    W = jo.CSR.from_scipy_sparse(kind(DENSE).asformat(form))
    assert (W.shape, W.dtype) == ((3, 4), np.float32)
    assert_equal(W.todense(), DENSE)
    assert_equal(W.to_scipy_sparse().toarray(), DENSE)


def test_transpose_shares_the_arrays(preparation):
    W = jo.CSR.fromdense(DENSE)
    assert (W.T.shape, W.T.nnz) == ((4, 3), 4)
    assert W.T.indices is W.indices
    assert type(W.T.T) is type(W.T.tocsr()) is jo.CSR
    for dense in W.T.todense(), W.T.to_scipy_sparse().toarray(), W.T.tocsr().todense():
        assert_equal(dense, DENSE.T)
    assert_equal(jax.jit(lambda W: W.T.tocsr().todense())(W), DENSE.T)
    assert_equal(W.T.with_data(5.0).todense(), 5 * (DENSE.T != 0))


@pytest.mark.parametrize("rows", [50, 200_000])
@pytest.mark.parametrize("traced", [False, True])
def test_from_edges_keeps_the_order_within_a_row(rng, rows, traced):
    pre, post = rng.choice(rng.integers(rows, size=40), 500), rng.integers(9, size=500)
    build = lambda *edges: jo.CSR.from_edges(*edges, shape=(rows, 9))
    W = (jax.jit(build) if traced else build)(pre, post, np.arange(500.0))
    order = sorted(range(500), key=lambda edge: pre[edge])
    assert_equal(W.data, order)
    assert_equal(W.indices, post[order])
    assert_equal(np.diff(W.indptr), np.bincount(pre, minlength=rows))


def test_from_edges_is_differentiable_and_takes_a_shared_weight_or_no_edges():
    build = lambda data: jo.CSR.from_edges([1, 0], [0, 1], data, shape=(2, 2))
    assert_equal(jax.grad(lambda data: ([3, 4] @ build(data)).sum())(jnp.ones(2)), [4, 3])
    assert_equal(build(0.5).to_scipy_sparse().toarray(), [[0, 0.5], [0.5, 0]])
    assert_equal(jo.CSR.from_edges([], [], [], shape=(2, 3)).todense(), np.zeros((2, 3)))


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (bool, np.int8),
        (np.uint8, np.int32),
        (np.int64, np.int32),
        (">f4", np.float32),
        (float, np.float32),
    ],
)
def test_other_weights_get_the_nearest_dtype(given, stored):
    W = jo.CSR.fromdense(DENSE.astype(given))
    assert W.dtype == stored
    assert_equal(W.todense(), DENSE.astype(given))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_converts(dtype):
    W = jo.CSR.fromdense(DENSE.astype(dtype))
    assert W.dtype == W.todense().dtype == dtype
    assert_equal(W.to_scipy_sparse().toarray(), DENSE)


def test_no_memory_is_shared_with_numpy(preparation):
    source = scipy.sparse.csr_array(np.ones((64, 64), np.float32))
    W = jo.CSR.from_scipy_sparse(source)
    for matrix in source, W.to_scipy_sparse():
        matrix.data[:], matrix.indices[:] = 7, 0
    assert_equal(W.todense(), np.ones((64, 64)))


def test_is_a_pytree():
    W = jo.CSR.fromdense(DENSE)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(W)]
    assert paths == [".data", ".indices", ".indptr"]
    assert (
        repr(jax.eval_shape(lambda W: W, W)) == repr(W) == "CSR(shape=(3, 4), nnz=4, dtype=float32)"
    )
    assert repr(jax.tree.map(lambda _: 0, W)) == "CSR((0, 0, 0), shape=(3, 4))"
    assert_equal(np.ones(3) @ jax.device_get(W), DENSE.sum(axis=0))

    stacked = jax.vmap(W.with_data)(jnp.stack([W.data, 2 * W.data]))
    assert_equal(jax.vmap(lambda W: jnp.ones(3) @ W)(stacked), np.outer([1, 2], DENSE.sum(axis=0)))


def test_pickle_round_trip(preparation):
    for W in jo.CSR.fromdense(DENSE), jo.CSR.fromdense(DENSE.T).T:
        assert_equal(pickle.loads(pickle.dumps(W)).todense(), DENSE)


@pytest.mark.parametrize(
    ("name", "expected"), [("CSR", [[0, 5], [0, 0]]), ("CSC", [[0, 0], [5, 0]])]
)
def test_the_first_pickle_format_loads(name, expected):
    state = {
        "data": jnp.array([5.0]),
        "indices": jnp.array([1]),
        "indptr": jnp.array([0, 1, 1]),
        "shape": (2, 2),
    }
    # Protocol 2: look up the class, make an empty instance, and give it the state.
    saved = b"\x80\x02cjax_ops\n%b\n)\x81%bb." % (name.encode(), pickle.dumps(state, 2)[2:-1])
    assert_equal(pickle.loads(saved).todense(), expected)
    assert b"jax_ops._" not in pickle.dumps(pickle.loads(saved))
