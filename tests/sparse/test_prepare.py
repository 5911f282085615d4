"""What `prepare` builds, and what it leaves as it was. Other files run products on its result."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from jax_ops._sparse.dispatch import ALWAYS, NEVER, Dispatch
from jax_ops._sparse.index import Index
from tests.support import (
    assert_close,
    assert_equal,
    entry_rows,
    raises_each,
    random_spikes,
    random_structure,
    scipy_matrix,
)


def random_matrix(rng, lengths, columns):
    indices, indptr = random_structure(rng, lengths, columns)
    data = rng.integers(1, 9, len(indices)).astype(np.float32)
    return jo.CSR((data, indices, indptr), shape=(len(lengths), columns))


def assert_multiplies_as(rng, W, reference, batch=(), rate=0.1):
    by_row, by_column = (random_spikes(rng, (*batch, size), rate=rate) for size in W.shape)
    assert_equal(by_row @ W, by_row @ reference)
    assert_equal(by_column @ W.T, by_column @ reference.T)


def index_bytes(W):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(W)[3:])


@pytest.mark.parametrize("columns", [1, 50, 3000, 70_000, 5_000_000])
def test_rows_are_sorted_and_duplicates_keep_their_order(rng, columns):
    W = random_matrix(rng, rng.integers(0, 900, 40), columns)
    W = W.with_data(np.arange(W.nnz, dtype=np.float32))
    order = np.lexsort((W.indices, entry_rows(W.indptr)))
    with jax.numpy_rank_promotion("raise"):
        prepared, traced = W.sorted_indices().prepare(), jax.jit(lambda W: W.sorted_indices())(W)
    assert_equal(prepared.data, order)
    assert_equal(prepared.indices, np.asarray(W.indices)[order])
    assert_equal(prepared.indptr, W.indptr)
    assert_close(traced.prepare(), prepared, 0)


def test_sorted_rows_keep_their_arrays(rng):
    W = random_matrix(rng, np.full(30, 60), 100).prepare()
    again = W.prepare(deterministic=True)
    assert again.data is W.data
    assert again.indices is W.indices


def test_new_weights_need_no_new_index(rng):
    W = random_matrix(rng, np.full(300, 80), 2000).prepare()
    for data in rng.integers(-9, 9, W.nnz).astype(np.float32), np.float32(3):
        changed = W.with_data(data)
        pairs = zip(jax.tree.leaves(changed)[1:], jax.tree.leaves(W)[1:], strict=True)
        assert all(new is old for new, old in pairs)
        assert_multiplies_as(rng, changed, scipy_matrix(data, W.indices, W.indptr, W.shape))


def test_preparing_under_jit_and_grad_keeps_concrete_structure_concrete(rng):
    W = random_matrix(rng, np.full(30, 60), 100)
    loss = lambda data: (jnp.arange(30.0) @ W.with_data(data).prepare()).sum()
    assert "sort" not in str(jax.make_jaxpr(loss)(W.data)).replace("indices_are_sorted", "")
    assert_equal(jax.jit(jax.grad(loss))(W.data), entry_rows(W.indptr))


@pytest.mark.parametrize(
    ("rows", "length", "columns"),
    [(1000, 8, 1000), (2000, 520, 66_000), (64_000, 9, 2048), (1, 9000, 9000), (9, 1, 10**6)],
)
def test_an_index_takes_at_most_12_bytes_an_entry(rng, rows, length, columns):
    W = random_matrix(rng, np.full(rows, length), columns)
    assert index_bytes(W.prepare()) <= 12 * W.nnz
    assert index_bytes(W.prepare(only="s @ W")) <= 3 * W.nnz


@pytest.mark.parametrize("transposed", [False, True])
def test_one_direction_takes_less_and_both_still_work(rng, transposed):
    W = random_matrix(rng, np.full(3000, 50), 3000)
    W = W.T if transposed else W
    along, across = ("W @ s", "s @ W") if transposed else ("s @ W", "W @ s")
    sizes = []
    for only in along, across, None:
        prepared = W.prepare(only=only)
        assert type(prepared) is type(W)
        assert_multiplies_as(rng, prepared, W.to_scipy_sparse(), (20,))
        sizes.append(index_bytes(prepared))
    assert 0 < 3 * sizes[0] < sizes[1] < sizes[2]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("batch", [(), (5,), (40,)])
@pytest.mark.parametrize("columns", [65_535, 65_536, 140_001])
def test_a_large_matrix_at_every_activity(rng, columns, batch, deterministic):
    W = random_matrix(rng, rng.poisson(1100, 4000), columns)
    prepared, reference = W.prepare(deterministic), W.to_scipy_sparse()
    for rate in 0, 0.002, 0.05, 0.7:
        assert_multiplies_as(rng, prepared, reference, batch, rate)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("vectors", [1, 64])
def test_activity_chooses_the_kernel_only_if_there_is_a_view(platform, vectors):
    def busy_from(index):
        sizes = vectors, 10**5, 10**5, 10**8
        return Dispatch(
            platform, *sizes, np.dtype(np.float32), False, False, False, index
        ).busy_from

    assert busy_from(Index()) == ALWAYS < busy_from(Index(view_indptr=0)) < NEVER


def test_is_a_pytree_whose_shapes_do_not_depend_on_the_values(rng):
    matrices = [random_matrix(rng, rng.permutation(100), 300).prepare() for _ in range(2)]
    assert repr(matrices[0]) == "CSR(shape=(100, 300), nnz=4950, dtype=float32, prepared)"
    stacked, s = jax.tree.map(lambda *x: jnp.stack(x), *matrices), random_spikes(rng, 300)
    assert_equal(jax.vmap(lambda W: W @ s)(stacked), [W.to_scipy_sparse() @ s for W in matrices])
    assert_multiplies_as(rng, jax.device_get(matrices[0]), matrices[0].to_scipy_sparse())
    gradient = jax.grad(lambda W: (W @ s).sum(), allow_int=True)(matrices[0])
    assert_equal(gradient.data, s[matrices[0].indices])


def test_the_index_is_on_the_matrix_s_device(rng):
    device = jax.devices("cpu")[-1]
    W = jax.device_put(random_matrix(rng, np.full(30, 60), 100), device).prepare()
    assert {leaf.device for leaf in jax.tree.leaves(W)} == {device}


def test_pickle_round_trip(rng):
    W = random_matrix(rng, np.full(30, 60), 100).prepare(deterministic=True).T
    loaded = pickle.loads(pickle.dumps(W))
    assert b"jax_ops._" not in pickle.dumps(W)
    assert jax.tree.structure(loaded) == jax.tree.structure(W)
    assert_close(loaded, W, 0)
    assert repr(loaded).endswith("prepared, deterministic)")


def test_the_first_index_format_is_still_built_and_still_loads(rng):
    """Users save these arrays, in pickles and as leaves. Each is worked out from its meaning."""
    shape = rows, columns = 1500, 70_000
    plain = random_matrix(rng, np.full(rows, 3000), columns)
    indices = np.sort(np.reshape(plain.indices, (rows, -1)))
    flat, row_of = indices.ravel(), entry_rows(plain.indptr)
    positions = np.argsort(flat, kind="stable")
    view_indptr = np.searchsorted(flat[positions], np.arange(columns + 1))
    before = np.transpose([np.searchsorted(row, range(1024, columns, 1024)) for row in indices])
    index = {
        "short_indices": flat.astype(np.uint16),
        "high_bits": ((flat >> 16).reshape(-1, 8) @ 4 ** np.arange(8)).astype(np.uint16),
        "cuts": np.int32(before + 3000 * np.arange(rows)),
        "view_indices": np.int32(row_of[positions]),
        "view_indptr": np.int32(view_indptr),
        "view_positions": np.int32(positions),
        "view_cuts": np.int32(
            [view_indptr[:-1] + np.bincount(flat[row_of < 1024], minlength=columns)]
        ),
    }
    arrays = {"data": plain.data, "indices": jnp.asarray(flat), "indptr": plain.indptr}
    built = jo.CSR(tuple(arrays.values()), shape=shape).prepare()
    assert_close(jax.tree.leaves(built)[3:], list(index.values()), 0)

    state = {**arrays, "shape": shape, "index": {**index, "deterministic": False}}
    saved = b"\x80\x02cjax_ops\nCSR\n)\x81%bb." % pickle.dumps(state, 3)[2:-1]
    assert_multiplies_as(rng, pickle.loads(saved), built.to_scipy_sparse(), rate=0.02)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("batch", [(), (20,)])
def test_any_traced_index_stays_in_bounds(rng, batch, deterministic):
    W = random_matrix(rng, np.full(3000, 1500), 20_000).with_data(np.ones(4_500_000, np.float32))
    leaves, tree = jax.tree.flatten(W.prepare(deterministic))

    def scrambled(leaf):
        limits, leaf = np.iinfo(leaf.dtype), np.array(leaf)
        chosen = rng.integers(leaf.size, size=12)
        leaf.flat[chosen] = rng.choice([limits.min, limits.max, 0, min(W.nnz, limits.max)], 12)
        return leaf

    W = tree.unflatten([*leaves[:3], *map(scrambled, leaves[3:])])
    for rate in 0.01, 0.9:
        by_row, by_column = (random_spikes(rng, (*batch, size), rate=rate) for size in W.shape)
        y, pull = jax.vjp(lambda data, s=by_row: s @ W.with_data(data), W.data)
        z, pull_z = jax.vjp(lambda data, s=by_column: s @ W.with_data(data).T, W.data)
        # Every weight is 1, so a stray read would show.
        for counts in map(np.asarray, (y, z, *pull(jnp.ones_like(y)), *pull_z(jnp.ones_like(z)))):
            assert counts.any()
            assert ((counts >= 0) & (counts % 1 == 0)).all()


def small(**options):
    return jo.CSR.fromdense(np.ones((20, 3))).prepare(**options)


def too_many_entries():
    shapes = [((), np.float32), ((2**31,), np.int32), ((2,), np.int64)]
    with jax.enable_x64(True):
        arrays = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
        jax.eval_shape(lambda *arrays: jo.CSR(arrays, shape=(1, 1)).prepare(), *arrays)


def damaged(change):
    leaves, tree = jax.tree.flatten(small())
    return np.ones(20) @ tree.unflatten([*leaves[:3], *map(change, leaves[3:])])


test_errors = raises_each(
    {
        TypeError: {"deterministic must be True or False, got 1": lambda: small(deterministic=1)},
        ValueError: {
            "only must be 's @ W', 'W @ s' or None, got 'forward'": lambda: small(only="forward"),
            "prepare takes at most 2147483647 entries": too_many_entries,
            "indices[0] is 9": lambda: jax.jit(
                lambda indices: jo.CSR((1.0, indices, [0, 1]), shape=(1, 2))
            )(np.array([9])).prepare(),
            "short_indices must be uint16 of shape (60,), got float32": lambda: damaged(
                jnp.float32
            ),
            "got uint16 of shape (59,)": lambda: damaged(lambda leaf: leaf[1:]),
        },
    }
)
