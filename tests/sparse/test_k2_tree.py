"""The k2-tree, against SciPy and against a file that is written bit by bit."""

import pickle
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import jax_ops as jo
from jax_ops import sim
from jax_ops._k2 import primitives
from tests.support import assert_close, assert_equal, raises_each, random_structure

each_k = pytest.mark.parametrize("k", [2, 3, 4, 5])


def graph(rng, rows, columns, length):
    """With duplicates, empty rows and unsorted columns, and its adjacency."""
    indices, indptr = random_structure(rng, rng.poisson(length, rows), columns)
    W = jo.CSR((rng.normal(size=len(indices)), indices, indptr), shape=(rows, columns))
    return W, W.with_data(1.0).to_scipy_sparse().toarray() > 0


def assert_is(K, dense, rng):
    (rows, columns), expected = dense.shape, scipy.sparse.csr_array(dense)
    assert (K.shape, K.nnz) == (dense.shape, dense.sum())
    (
        assert_equal((W := K.tocsr()).indices, expected.indices),
        assert_equal(W.indptr, expected.indptr),
    )
    assert_equal(K.adjacent(np.arange(rows)[:, None], np.arange(columns)), dense)
    for i, j in [(0, 0), (rows - 1, columns - 1), *rng.integers(dense.shape, size=(5, 2))]:
        assert_equal(K.successors(i), np.flatnonzero(dense[i]))
        assert_equal(K.predecessors(j), np.flatnonzero(dense[:, j]))
    s, x = rng.random((3, rows)) < [[0.02], [0.3], [1]], np.float32(rng.integers(-3, 4, columns))
    assert_equal(s @ K, s.astype(int) @ dense)
    assert_equal(K @ x, dense @ x)


@each_k
@pytest.mark.parametrize(
    "size",
    [(1, 1, 9), (2, 2, 0), (9, 9, 0), (5, 3, 2), (64, 64, 40), (30, 700, 9), (900, 900, 50)],
    ids=str,
)
def test_it_equals_scipy(rng, k, size):
    W, dense = graph(rng, *size)
    assert_is(K := jo.K2Tree.from_csr(W, k), dense, rng)
    assert_is(pickle.loads(pickle.dumps(K.T)), dense.T, rng)
    assert_equal(jo.K2Tree.from_csr(W.T, k).todense(), dense.T)


@each_k
def test_the_larval_brain(rng, reference_data, k, tmp_path):
    brain = scipy.io.mmread(reference_data("drosophila_larva.mtx.gz"), spmatrix=False)
    jo.K2Tree.from_csr(jo.CSR.from_scipy_sparse(brain), k).save(tmp_path / "brain.k2")
    assert_is(K := jo.K2Tree.load(tmp_path / "brain.k2"), brain.toarray() != 0, rng)
    assert 8 * K.nbytes / K.nnz < 20


@pytest.mark.parametrize("size", [(2, 3, 2), (40, 70, 5)], ids=str)
@pytest.mark.parametrize("k", [2, 5])
def test_plain_jax_and_a_traced_tree(rng, monkeypatch, size, k):
    W, dense = graph(rng, *size)
    K, ids = jo.K2Tree.from_csr(W, k), np.arange(-2, 80)
    answers = np.zeros((82, 82), bool)
    answers[2 : 2 + size[0], 2 : 2 + size[1]] = dense
    assert_equal(jax.jit(jo.K2Tree.adjacent)(K, ids[:, None], ids), answers)
    assert_equal(jax.jit(jo.K2Tree.tocsr)(K).indices, np.nonzero(dense)[1])
    leaves, tree = jax.tree.flatten(K._tree)
    pairs = jnp.broadcast_arrays(jnp.int32(ids[:, None]), jnp.int32(ids))
    assert_equal(primitives._adjacent_reference(*pairs, *leaves, tree=tree), answers)
    s = jnp.float32(rng.integers(3, size=size[0]))
    assert_equal(primitives._reference(s, *leaves, tree=tree, scatter=True), s @ dense)


def test_the_longest_side():
    W = jo.CSR.from_edges([0, 1, 1], [2**31 - 2, 5, 2**31 - 3], 1, shape=(2, 2**31 - 1))
    for k in 2, 5:
        K = jo.K2Tree.from_csr(W, k)
        assert K.successors(1).tolist() == [5, 2**31 - 3]
        assert K.adjacent([0, 0, 1], [2**31 - 2, 2**31 - 3, 5]).tolist() == [True, False, True]


def test_low_rank_weights_and_their_gradients(rng):
    (W, dense), s = graph(rng, 20, 30, 4), np.float32(rng.random((3, 20)) < 0.3)
    K, (U, V) = jo.K2Tree.from_csr(W, 3), (np.float32(rng.normal(size=(n, 2))) for n in W.shape)

    def outcome(matrix):
        loss = lambda U, V, s: jnp.sin(matrix(U, V) @ jnp.sin(s @ matrix(U, V)).T).sum()
        return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(U, V, s)

    assert_close(
        outcome(lambda U, V: jo.LowRank(K, U, V)), outcome(lambda U, V: U @ V.T * dense), 1e-4
    )
    assert_close(jo.LowRank(K, U, V).T.todense(), (U @ V.T * dense).T)
    U[0], s[:, 0] = np.nan, 0
    assert np.isfinite(s @ jo.LowRank(K, U, V)).all()


def test_the_graph_of_a_reservoir(rng):
    (W, dense), inputs = graph(rng, 40, 40, 4), rng.uniform(0, 0.5, (30, 40))
    K, (U, V) = jo.K2Tree.from_csr(W), np.float32(rng.integers(-2, 3, (2, 40, 2)) / 4)
    run = lambda reservoir: reservoir.run(reservoir.init(), inputs)[1]
    expected = run(sim.Reservoir(jo.CSR.fromdense(U @ V.T * dense)))
    assert_close(jax.jit(run)(sim.Reservoir(jo.LowRank(K, U, V))), expected)
    assert_close(sim.Reservoir(K).scaled_to_rms(0.25).W.todense(), dense / 4)


def file_of(dense, k, height):
    side = k**height
    levels, squares = [], [np.pad(dense, (0, side - len(dense)))]
    for _ in range(height):
        parts = [
            x for square in squares for band in np.split(square, k) for x in np.split(band, k, 1)
        ]
        levels.append([x.any() for x in parts])
        squares = [x for x in parts if x.any()]
    upper, leaves = [bit for level in levels[:-1] for bit in level], levels[-1]
    words = lambda bits: [
        sum(int(bit) << i for i, bit in enumerate(bits[at : at + 32]))
        for at in range(0, len(bits), 32)
    ]
    before = np.cumsum([0] + [word.bit_count() for word in words(upper)])[:-1]
    ranks = [count - before[at // 1024 * 1024] for at, count in enumerate(before)]
    arrays = words(upper), words(leaves), before[::1024], ranks
    header = struct.pack(
        "<I6i4Q", 0x4B325452, k, 1024, len(dense), side, height, len(upper), *map(len, arrays)
    )
    return header + b"".join(
        np.array(x, t).tobytes() for x, t in zip(arrays, ["<u4"] * 3 + ["<u2"], strict=True)
    )


@pytest.mark.parametrize(("size", "k", "height"), [(3, 4, 1), (20, 3, 3), (26, 5, 3), (500, 2, 9)])
def test_the_layout_of_a_file(rng, tmp_path, size, k, height):
    W, dense = graph(rng, size, size, 1 + size // 25)
    jo.K2Tree.from_csr(W.T, k).T.save(path := tmp_path / "graph")
    assert path.read_bytes() == file_of(dense, k, height)
    assert_equal(jo.K2Tree.load(str(path)).todense(), dense)


@pytest.mark.parametrize("size", [0, 3, 30])
def test_a_graph_with_no_edges_is_saved(tmp_path, size):
    jo.K2Tree.from_csr(jo.CSR.fromdense(np.zeros((size, size)))).save(path := tmp_path / "graph")
    assert_equal(np.ones(size) @ jo.K2Tree.load(path), np.zeros(size))


@pytest.mark.parametrize(("k", "height"), [(2, 5), (5, 2)])
def test_a_damaged_file_is_refused_or_is_another_whole_graph(rng, tmp_path, k, height):
    whole, path, loaded = file_of(graph(rng, 23, 23, 3)[1], k, height), tmp_path / "graph", 0
    for trial in range(1500):
        data, at = bytearray(whole), rng.integers(len(whole))
        data[at] ^= rng.integers(1, 256) if trial % 2 else 1 << rng.integers(8)
        path.write_bytes([data, data, data, whole[:at], whole + data[: at + 1]][trial % 5])
        try:
            K = jo.K2Tree.load(path)
        except ValueError as error:
            assert f"{path} is " in str(error)
            continue
        dense = np.zeros(K.shape, bool)
        for i in range(len(dense)):
            dense[i, K.successors(i)] = True
        assert trial % 5 < 3 and file_of(dense, k, height) == data
        loaded += 1
    assert 0 < loaded < 500


def eye(shape=(3, 3), k=4):
    return jo.K2Tree.from_csr(jo.CSR.fromdense(np.eye(*shape)), k)


test_errors = raises_each(
    {
        TypeError: {
            "W must be a jax_ops.CSR": lambda: jo.K2Tree.from_csr(np.eye(2)),
            "build it outside jit": lambda: jax.jit(jo.K2Tree.from_csr)(eye().tocsr()),
            "i must be integers": lambda: eye().adjacent(0.5, 1),
            "needs a concrete K2Tree": lambda: jax.jit(lambda K: K.successors(0))(eye()),
        },
        ValueError: {
            "k must be from 2 to 5": lambda: eye(k=6),
            "j[1] is 3, but": lambda: eye().adjacent(0, [1, 3]),
            "j must be from 0 to 2": lambda: eye().predecessors(-1),
            "s must have 3 values": lambda: np.ones(4) @ eye(),
            "holds a square graph": lambda: eye((2, 3)).save("unwritten"),
            "is not a k2-tree": lambda: jo.K2Tree.load(__file__),
        },
    }
)
