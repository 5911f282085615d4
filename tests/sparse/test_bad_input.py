"""Concrete mistakes raise. Traced ones cannot, so the kernels stay in bounds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jax_ops as jo
from jax_ops._sparse import outer, product
from jax_ops._sparse.index import Structure
from tests.support import (
    assert_equal,
    entry_rows,
    raises_each,
    random_spikes,
    random_structure,
    scipy_matrix,
)


def csr(data=(1.0, 2.0, 3.0), indices=(0, 2, 1), indptr=(0, 2, 3), shape=(2, 3)):
    return jo.CSR((data, indices, indptr), shape=shape)


def csrmv(v=(1, 1, 1), indices=(0, 2, 1), **options):
    return jo.event_csrmv(1.0, indices, (0, 2, 3), v, shape=(2, 3), **options)


def edges(pre=(0, 1), post=(0, 1), data=1.0):
    return jo.CSR.from_edges(pre, post, data, shape=(2, 3))


def damaged(form):
    matrix = scipy.sparse.csr_array(np.eye(3)).asformat(form)
    matrix.indptr[1] = 10**9
    return matrix


WRONG_VALUES = {
    "indices[1] is 3, but must be at least 0 and below 3": lambda: csr(indices=[0, 3, 1]),
    "indices[2] is -1": lambda: csr(indices=jnp.array([0, 1, -1])),
    "indices[0] is 2000000000": lambda: csrmv(indices=[2_000_000_000, 0, 1]),
    "indices[1] is 4294967297": lambda: csr(indices=np.array([0, 2**32 + 1, 1])),
    "indices[1] is 7": lambda: jax.jit(lambda v: csrmv(v, indices=[0, 7, 1]))(np.ones(3)),
    "indices must have one axis, got shape (1, 3)": lambda: csr(indices=[[0, 1, 2]]),
    "indices must be an array, but is not": lambda: csr(indices=[[0], 1, 2]),
    "indptr[2] is 1, but must not fall from 2": lambda: csr(indptr=[0, 2, 1, 3], shape=(3, 3)),
    "indptr[2] is 4": lambda: csr(indptr=[0, 2, 4]),
    "indptr[2] is 2, but must count the 3 entries": lambda: csr(indptr=[0, 2, 2]),
    "indptr[0] is 1, but must be 0": lambda: csr(indptr=[1, 2, 3]),
    "indptr[1] is 4294967298": lambda: csr(indptr=[0, 2**32 + 2, 3]),
    "indptr[1] is 1000000000": lambda: jo.CSR.from_scipy_sparse(damaged("csc")),
    "indptr must have shape (3,), got (2,)": lambda: csr(indptr=[0, 3]),
    "data must have shape (3,), or () or (1,)": lambda: csr(data=[1.0, 2.0]),
    "for one shared weight, got (3, 1)": lambda: csr().with_data(np.ones((3, 1))),
    "data[1] is 2147483648, but must fit int32": lambda: csr(data=[1, 2**31, 1]),
    "shape must be two sizes from 0 to 2147483647, got (2, -3)": lambda: csr(shape=(2, -3)),
    "got (2, 2147483648)": lambda: csr(shape=(2, 2**31)),
    "pre[1] is 2, but must be at least 0 and below 2": lambda: edges(pre=[0, 2]),
    "post[0] is -1": lambda: edges(post=[-1, 0]),
    "pre and post must be equally long": lambda: edges(pre=[0]),
    "data must have shape (2,)": lambda: edges(data=[1.0, 2.0, 3.0]),
    "a must have two axes, got shape (3,)": lambda: jo.CSR.fromdense([1, 2, 3]),
    "s must have 2 values along axis -1, got (3,)": lambda: np.ones(3) @ csr(),
    "s must have 3 values along axis -2, got (2, 3)": lambda: csr() @ np.ones((2, 3)),
    "s must have 3 values along axis -1, got ()": lambda: csr() @ 1.0,
    "s[0] is 4294967297, but must fit int32": lambda: [2**32 + 1, 0] @ csr(data=1),
    "s may hold at most 2147483647 vectors": lambda: np.broadcast_to(True, (2**31, 2)) @ csr(),
    "v must have 2 values": lambda: csrmv(transpose=True),
    "B must have at least two axes": lambda: jo.event_csrmm(1.0, [0], [0, 1], [1], shape=(1, 1)),
    "y must have the product's shape, (3,), got (1,)": lambda: jo.accumulate([0], [1, 1], csr()),
    "(4, 3), got (2, 3)": lambda: jo.accumulate(np.ones((2, 3)), np.ones((4, 2)), csr()),
    "got shape (2, 3)": lambda: [1, 1] @ jax.tree.map(lambda x: jnp.stack([x, x]), csr()),
    "2147483648 entries need a 64-bit indptr": lambda: csr(1.0, np.broadcast_to(0, 2**31)),
    "indices[2] is 9": lambda: jax.jit(csr)(indices=np.array([0, 0, 9])).to_scipy_sparse(),
}

WRONG_TYPES = {
    "arrays must be (data, indices, indptr), got ndarray": lambda: jo.CSR(np.eye(3), shape=(3, 3)),
    "got 2 items": lambda: jo.CSR(([1.0], ([0], [0])), shape=(1, 1)),
    "indices must be integers, got dtype float64": lambda: csr(indices=[0.0, 1.0, 2.0]),
    "indptr must be integers, got dtype bool": lambda: csr(indptr=[False, True, True]),
    "data must be an array of bools, integers or floats, got dtype complex": lambda: csr(data=1j),
    "has dtype float8_e4m3fn, but kernels take floats of 16": lambda: csr(
        data=np.ones(3, jnp.float8_e4m3fn)
    ),
    "data must not be a masked array": lambda: csr(data=np.ma.masked_equal([1, 2, 3], 2)),
    "traced integer data must fit int32": lambda: jax.jit(csr)(np.ones(3, np.uint32)),
    "shape must be two concrete integers, got (2.0, 3)": lambda: csr(shape=(2.0, 3)),
    "shape must be two concrete integers, got 6": lambda: csr(shape=6),
    "s must be an array of bools, integers or floats, got NoneType": lambda: csr() @ None,
    "s must be an array of bools, integers or floats, got CSC": lambda: csr() @ csr().T,
    "s must be an array of bools, integers or floats, got dtype key": lambda: (
        csr() @ jax.random.key(0)
    ),
    "y must be an array": lambda: jo.accumulate(None, [1, 1], csr()),
    "a LowRank or a Procedural, got ndarray": lambda: jo.accumulate([0], [1], np.eye(1)),
    "transpose must be True or False, got 'no'": lambda: csrmv(transpose="no"),
    "a must be a SciPy sparse array or matrix": lambda: jo.CSR.from_scipy_sparse(np.eye(2)),
    "a must be concrete": lambda: jax.jit(jo.CSR.fromdense)(np.eye(2)),
    "to_scipy_sparse needs a concrete matrix": lambda: jax.jit(jo.CSR.to_scipy_sparse)(csr()),
}


test_error_names_the_mistake = pytest.mark.usefixtures("preparation")(
    raises_each({ValueError: WRONG_VALUES, TypeError: WRONG_TYPES})
)


def test_errors_survive_optimised_python(python):
    result = python("-O", code="import jax_ops as jo; [1, 1] @ jo.CSR.fromdense([[2]])")
    assert "ValueError: s must have 1 values" in result.stderr


def every_kernel(data, indices, indptr, by_row, by_column):
    def scatter(data):
        W = jo.CSR((data, indices, indptr), shape=(by_row.shape[-1], by_column.shape[-1]))
        return by_row @ W, W

    scattered, pullback, W = jax.vjp(scatter, data, has_aux=True)
    return scattered, by_column @ W.T, *pullback(by_column)


def jitted_afresh(function):
    """No trace is reused, since a test may have matrices prepared as they are built."""
    return jax.jit(lambda *arrays: function(*arrays))


def every_reference(data, indices, indptr, by_row, by_column):
    """The plain JAX that other platforms run."""
    structure = Structure(indices, indptr, (by_row.shape[-1], by_column.shape[-1]))
    return (
        product.reference(data, structure, by_row, scatter=True, dtype=data.dtype),
        product.reference(data, structure, by_column, scatter=False, dtype=data.dtype),
        outer.reference(structure, by_row, by_column, data.dtype),
    )


SIZES = pytest.mark.parametrize(("rows", "length"), [(20, 9), (500, 9000)], ids=["small", "large"])


@SIZES
@pytest.mark.parametrize("vectors", [2, 17])
@pytest.mark.parametrize(
    ("run", "preparation"),
    [
        *((every_kernel, kind) for kind in ("plain", "prepared", "deterministic")),
        (every_reference, "plain"),
    ],
    indirect=["preparation"],
)
def test_traced_entries_outside_the_matrix_are_dropped(
    rng, rows, length, vectors, run, preparation
):
    shape = rows, 37
    indices, indptr = random_structure(rng, rng.integers(1, length, rows + 2), 37)
    row_of, indptr = entry_rows(indptr) - 1, indptr[1:-1]  # Leaves out entries at both ends.
    is_bad = rng.random(len(indices)) < 0.3
    stored = np.where(
        is_bad, rng.choice([37, 64, -1, -37, 2_000_000_000, -(2**31)], len(indices)), indices
    )
    is_kept = ~is_bad & (row_of >= 0) & (row_of < rows)
    data = np.where(is_kept, rng.integers(1, 4, len(indices)), np.nan).astype(np.float32)
    by_row, by_column = (random_spikes(rng, (vectors, size), np.float32) for size in shape)

    run = jitted_afresh(run)
    scattered, gathered, gradient = run(data, stored.astype(np.int32), indptr, by_row, by_column)
    kept = slice(indptr[0], indptr[-1])
    reference = scipy_matrix(np.nan_to_num(data[kept]), indices[kept], indptr - indptr[0], shape)
    assert_equal(scattered, by_row @ reference)
    assert_equal(gathered, by_column @ reference.T)
    assert_equal(gradient, is_kept * (by_row[:, row_of % rows] * by_column[:, indices]).sum(axis=0))


@SIZES
@pytest.mark.parametrize(
    ("batch", "offsets"), [((), np.int32), ((), np.int64), ((2,), np.int64), ((16,), np.int32)]
)
def test_any_traced_indptr_stays_in_bounds(
    rng, x64, monkeypatch, preparation, rows, length, batch, offsets
):
    entries, limits = rows * length // 2, np.iinfo(offsets)
    # Every entry is at column 0 with weight 1, so stray reads and writes show in the results.
    data, indices = np.ones(entries, np.float32), np.zeros(entries, np.int32)
    by_row, by_column = np.ones((*batch, rows), np.float32), np.ones((*batch, 3), np.float32)
    run = jitted_afresh(every_kernel)
    # As if its leaves had been changed under `jit`, where only the ends are checked.
    monkeypatch.setattr("jax_ops._sparse.structure.is_traced", lambda _: False)
    for indptr in (
        np.linspace(entries, 0, rows + 1),
        np.arange(rows + 1) % 2 * entries,
        rng.integers(-entries, 2 * entries, rows + 1),
        rng.choice([limits.min, -1, 0, entries, entries + 1, limits.max], rows + 1),
    ):
        indptr[[0, -1]] = 0, entries
        results = run(data, indices, indptr.astype(offsets), by_row, by_column)
        scattered, gathered, gradient = map(np.asarray, results)
        assert not scattered[..., 1:].any()
        for counts, most in (
            (scattered, rows * entries),
            (gathered, entries),
            (gradient, max(batch, default=1) * rows),
        ):
            assert ((counts >= 0) & (counts <= most) & (counts % 1 == 0)).all()


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_traced_wide_indices_do_not_wrap(x64, dtype):
    wide = np.array([2**32 + 1, 0], dtype)
    assert_equal(jax.jit(lambda i: csr(1.0, i, [0, 1, 2]).todense())(wide), [[0, 0, 0], [1, 0, 0]])
    assert_equal(jax.jit(lambda pre: edges(pre).todense())(wide), [[0, 1, 0], [0, 0, 0]])


def test_traced_edges_outside_the_matrix_are_dropped(preparation):
    W = jitted_afresh(edges)(
        np.array([2, 0, -1, 1, 1]), np.array([0, 1, 0, 3, 2]), np.arange(1.0, 6)
    )
    assert_equal(W.todense(), [[0, 2, 0], [0, 0, 5]])
    assert_equal([1, 1] @ W, [0, 2, 5])
    assert_equal(W @ [1, 1, 1], [2, 5])
