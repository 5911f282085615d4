import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO

import jax_ops as jo
from tests.support import assert_close, assert_equal, raises_each

SHAPE = 7, 5
X, MASK = np.arange(1.0, 36).reshape(SHAPE), np.arange(7) % 3 == 0
KEEPING = {
    "scaled": lambda W, V: -(np.float32(2) * W * 3) / 4,
    "broadcast": lambda W, V: X[0] * W / X[:, :1] * X,
    "abs": lambda W, V: abs(W),
    "product": lambda W, V: W * V,
    "sum": lambda W, V: sum([W, V, W]) - V.T.T * 3,
    "sum with a transpose": lambda W, V: (W.T - V.T * 2).T + (W - W * 2),
    "dense sum": lambda W, V: X - W + V,
    "total": lambda W, V: W.sum(),
    "row sums": lambda W, V: W.sum(-1),
    "column sums": lambda W, V: W.sum(0),
    "a row": lambda W, V: W[-2],
    "a column": lambda W, V: W[[1, 1, 4], 2],
    "a value": lambda W, V: W[1, 2],
    "pairs": lambda W, V: W[[0, 6, 0], [1, 4, 1]],
}
CHOOSING = {
    "rows": lambda W, V: W[np.array([5, -1, 5, 0])],
    "columns": lambda W, V: W[:, [4, 0, 0]],
    "slices": lambda W, V: W[5:0:-2, 1:],
    "a mask": lambda W, V: W[MASK],
    "both": lambda W, V: W[np.ix_([1, 3, 1], [2, 2, 0])],
    "nothing": lambda W, V: W[2:2],
}
OPERATIONS = KEEPING | CHOOSING


def drawn(rng, entries):
    """With duplicates of both signs, empty rows and unsorted columns."""
    edges = rng.choice([0, 1, 3, 5, 6], entries), rng.integers(0, 5, entries)
    return jo.CSR.from_edges(*edges, rng.normal(size=entries), shape=SHAPE)


def dense(x):
    if isinstance(x, jo.CSR | jo.CSC):
        return x.todense()
    return x.toarray() if scipy.sparse.issparse(x) else x


@pytest.mark.parametrize("name", OPERATIONS)
def test_it_equals_scipy(rng, name):
    operation, V = OPERATIONS[name], drawn(rng, 9)
    for W in drawn(rng, 30), drawn(rng, 30).tocsc().with_data(-2), drawn(rng, 0):
        expected = dense(operation(W.to_scipy_sparse(), V.to_scipy_sparse()))
        assert_close(dense(operation(W, V)), expected, 1e-5)
        if name in KEEPING:
            assert_close(dense(jax.jit(operation)(W, V)), expected, 1e-5)


@pytest.mark.parametrize("name", OPERATIONS)
def test_gradients_equal_those_of_dense_arrays(rng, name):
    W, V = drawn(rng, 30), drawn(rng, 9)

    def gradients(form):
        def loss(w, v):
            matrices = form(W.with_data(w)), form(V.with_data(v))
            return jnp.sin(dense(OPERATIONS[name](*matrices)) / 30).sum()

        return jnp.concatenate(jax.jit(jax.grad(loss, (0, 1)))(W.data, V.data))

    assert_close(gradients(lambda x: x), gradients(dense), 1e-5)


def test_types_and_indexes_are_kept(rng):
    W = drawn(rng, 30).prepare()
    assert "prepared" in repr(abs(W * W + W)) and (W + W).nnz == W.nnz
    assert (W.astype(jnp.bfloat16) * 2.0).dtype == jnp.bfloat16
    assert_equal((W.with_data(np.int8(100)) * 2).data, 200)
    assert_equal((3 * W).astype(np.int32).todense(), (3 * W.todense()).astype(np.int32))
    for M in W, W.tocsc():
        assert_equal(M.rows, M.to_scipy_sparse().tocoo().row)
        assert_equal(jax.jit(lambda M: M.rows)(M), M.rows)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_bcoo_with_padding(rng, transform):
    W, V = drawn(rng, 30), drawn(rng, 9)
    padded = BCOO.fromdense(W.todense(), nse=34)
    M = transform(jo.CSR.from_bcoo)(padded)
    assert_close(M.todense(), W.todense())
    assert_close(transform(lambda M: M.to_bcoo())(M).todense(), W.todense())
    assert_close(transform(lambda M: M + V)(M).todense(), W.todense() + V.todense())


@pytest.mark.parametrize("batch", [(), (3, 20)])
def test_the_sampled_outer_product(rng, batch):
    # Their sums are exact in any order.
    a, b = (np.float32(rng.integers(-8, 9, (*batch, size)) / 4) for size in SHAPE)
    for W in drawn(rng, 30), drawn(rng, 30).tocsc():
        places = W.to_scipy_sparse().tocoo().coords
        ours = lambda a, b, W=W: jo.sampled_outer(W, a, b).data
        plain = lambda a, b, places=places: (a.reshape(-1, 7).T @ b.reshape(-1, 5))[places]
        assert_equal(ours(a > 0, b), plain(a > 0, np.float64(b)))
        got, expected = (
            jax.grad(lambda *x, f=f: (f(*x) ** 2).sum(), (0, 1))(a, b) for f in (ours, plain)
        )
        assert_equal(np.concatenate(got, -1), np.concatenate(expected, -1))


def eye():
    return jo.CSR.fromdense(np.eye(3))


test_errors = raises_each(
    {
        TypeError: {
            "fills a matrix": lambda: eye() + 1,
            "concrete structure": lambda: jax.jit(lambda W: W[:2])(eye()),
            "must be concrete": lambda: jax.jit(lambda k: eye()[k])(1),
            "not iterable": lambda: list(eye()),
            "BCOO": lambda: jo.CSR.from_bcoo(np.eye(3)),
        },
        ValueError: {
            "one shape": lambda: eye() * eye()[:2],
            "must broadcast": lambda: eye() * np.ones(2),
            "axis": lambda: eye().sum(2),
            "leading axes": lambda: jo.sampled_outer(eye(), np.eye(3), np.ones(3)),
        },
        IndexError: {
            "index 3 is out of range": lambda: eye()[[0, 3]],
            "a mask": lambda: eye()[[True]],
        },
    }
)
