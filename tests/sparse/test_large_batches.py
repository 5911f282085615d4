"""Shapes that have kernels of their own on a GPU, and batches of weights. None is prepared."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jax_ops as jo
from tests.support import assert_close, assert_equal, entry_rows, random_structure


def whole_numbers(rng, lengths, columns, is_sorted=True, dtype=np.float32):
    """Its sums are exact in any order."""
    indices, indptr = random_structure(rng, lengths, columns)
    if is_sorted:
        indices = indices[np.lexsort((indices, entry_rows(indptr)))]
    arrays, shape = (rng.integers(-9, 10, len(indices)), indices, indptr), (len(lengths), columns)
    W = jo.CSR((arrays[0].astype(dtype), *arrays[1:]), shape=shape)
    return W, scipy.sparse.csr_array(arrays, shape=shape)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
@pytest.mark.parametrize(("columns", "batch"), [(70_001, 2), (70_001, 19), (900, 3)])
def test_tiles_find_their_entries_in_rows_of_any_length(rng, columns, batch, dtype, is_sorted):
    lengths = np.r_[rng.integers(0, 3000, 1300), 0, 0, 1, 16_385, 200_000, 40_000, 2]
    lengths[-1] += (1 - lengths.sum()) % 4 + 2
    W, expected = whole_numbers(rng, lengths, columns, is_sorted, dtype)
    s = (rng.random((batch, len(lengths))) < 0.3) * rng.integers(1, 3, (batch, len(lengths)))
    s[0, -7:], s[1, -4:] = 1, (0, 2, 0, 0)
    assert_equal((s if dtype == np.int8 else s.astype(np.float32)) @ W, s @ expected)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_row_that_repeats_its_columns(rng, is_sorted):
    W, expected = whole_numbers(rng, [3, 0, 30_011, 5000], 700, is_sorted)
    s = np.float32([[1, 1, 2, 0], [0, 0, -1, 3], [1, 0, 0, 1]])
    assert_equal(s @ W, s @ expected)


@pytest.mark.parametrize("shape", [(200, 190), (1, 1), (701, 300), (33, 990)], ids=str)
@pytest.mark.parametrize("kind", ["floats", "bools", "bits", "one weight"])
def test_a_small_matrix_and_a_large_batch(rng, shape, kind):
    W, dense = whole_numbers(rng, np.r_[70, rng.integers(0, 20, shape[0] - 1)], shape[1], False)
    if kind == "one weight":
        W, dense.data[:] = W.with_data(2.0), 2
    s, d = rng.random((1037, shape[0])) < 0.1, np.float32(rng.integers(-3, 4, (1037, shape[1])))
    given = {"bools": s, "bits": jo.PackedSpikes(jo.pack_bits(s), shape[0])}.get(kind, 2.0 * s)
    s = 2.0 * s if kind in ("floats", "one weight") else 1.0 * s
    assert_equal(given @ W, s @ dense)
    assert_equal(d @ W.T, d @ dense.T)
    assert_equal(
        jax.grad(lambda x: ((given @ W.with_data(x)) * d).sum())(jnp.ones(W.nnz)),
        (s.T @ d)[W.rows, W.indices],
    )


def test_silent_sources_of_a_small_matrix_add_nothing_through_nan():
    W, s = jo.CSR.fromdense([[np.nan, 1.0], [2.0, 3.0]]), np.tile([[0.0, 1.0]], (1100, 1))
    assert_equal(s @ W, [[2, 3]] * 1100)
    assert_equal(s @ W.T, [[1, 3]] * 1100)


@pytest.mark.parametrize("product", [lambda s, W: s @ W, lambda s, W: s @ W.T], ids=["s W", "W s"])
@pytest.mark.parametrize(("batch", "axis"), [((), 0), ((3,), 0), ((2,), None)])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_batch_of_weights_is_no_loop(rng, product, batch, axis, is_shared):
    W, _ = whole_numbers(rng, rng.integers(0, 90, 70), 70, False)
    weights = np.float32(rng.normal(size=(5,) if is_shared else (5, W.nnz)))
    s = np.float32(rng.random((5, *batch, 70)) < 0.3)

    def of_members(densified):
        def loss(data, s):
            y = product(s, densified(W.with_data(data)))
            return jnp.sin(y).sum(), y

        return jax.jit(jax.vmap(jax.grad(loss, (0, 1), has_aux=True), (0, axis)))

    ours, arguments = of_members(lambda W: W), (weights, s if axis == 0 else s[0])
    assert "stablehlo.while" not in ours.lower(*arguments).as_text()
    assert_close(ours(*arguments), of_members(jo.CSR.todense)(*arguments), 1e-4)
