"""How accurate sums are, and that they repeat. On a GPU, several kernels add in fixed point."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.support import assert_equal, entry_rows, needs_gpu, random_structure

ROWS, COLUMNS = 600, 2000
BATCHES = pytest.mark.parametrize("vectors", [1, 20])


def structure(rng):
    return random_structure(rng, np.full(ROWS, 500), COLUMNS)


def each_direction(data, indices, indptr):
    """The matrix, and one with the same values that is stored the other way."""
    W = jo.CSR((data, indices, indptr), shape=(ROWS, COLUMNS))
    return W, W.T.tocsr().T


WEIGHTS = {
    "1e-6 to 1e3": lambda rng, columns: 10 ** rng.uniform(-6, 3, len(columns)),
    "each target its own size": lambda rng, columns: 10.0 ** (columns % 10 - 6),
    "rare giants": lambda rng, columns: np.where(rng.random(len(columns)) < 1e-4, 1e3, 1e-6),
    "rare dwarfs": lambda rng, columns: np.where(columns % 97 == 5, 1e-6, 1e3),
    "1e-30 to 1e30": lambda rng, columns: 10.0 ** (columns % 61 - 30),
    "all tiny": lambda rng, columns: np.full(len(columns), 1e-28),
    "all huge": lambda rng, columns: np.full(len(columns), 1e35),
    "mostly zero": lambda rng, columns: rng.random(len(columns)) < 0.01,
}


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("is_graded", [False, True], ids=["bool", "graded"])
@BATCHES
def test_as_accurate_as_f32_summation(rng, preparation, weights, is_graded, vectors):
    indices, indptr = structure(rng)
    signs = rng.choice([-1, 1], len(indices)) * rng.uniform(1, 2, len(indices))
    data = np.float32(WEIGHTS[weights](rng, indices) * signs)
    for rate in 0.02, 0.4:
        s = rng.random((vectors, ROWS)) < rate
        s = np.float32(s * rng.uniform(0.01, 1, s.shape)) if is_graded else s
        terms = s[:, entry_rows(indptr)] * np.float64(data)
        exact, sizes, in_order = np.zeros((3, vectors, COLUMNS))
        in_order = in_order.astype(np.float32)
        for v, own in enumerate(terms):
            exact[v], sizes[v] = (np.bincount(indices, x, COLUMNS) for x in (own, abs(own)))
            np.add.at(in_order[v], indices, np.float32(own))
        errors = lambda got, exact=exact, sizes=sizes: abs(got - exact) / (sizes + 1e-300)

        for W in each_direction(data, indices, indptr):
            got = errors(np.float64(s @ W))
            # Another order of summing moves the mean by a few percent, and the worst case by more.
            assert got.mean() <= 1.15 * errors(in_order).mean()
            assert got.max() <= 2 * errors(in_order).max()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [1 - 2**-24, -(1 - 2**-24), 2.0**100])
def test_millions_of_the_largest_terms_do_not_overflow(x64, preparation, size, dtype):
    count = 1 << 21
    # Two targets share all entries, and a sample of the weights sees only the small ones.
    data = np.where(np.arange(count) % 1024 == 0, size / 2, size).astype(dtype)
    W = jo.CSR((data, np.arange(count) % 2, np.arange(0, count + 1, 16)), shape=(count // 16, 2))
    expected = np.float64(data).reshape(-1, 2).sum(axis=0)
    # f32 itself drifts by this much.
    np.testing.assert_allclose(np.ones(count // 16, bool) @ W, expected, rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@BATCHES
def test_nan_and_infinity_reach_their_own_targets_only(rng, x64, preparation, vectors, dtype):
    indices, indptr = structure(rng)
    data = rng.integers(1, 5, len(indices)).astype(dtype)
    data[rng.integers(len(data), size=3000)] = rng.choice([np.nan, np.inf, -np.inf], 3000)
    data[:: len(data) // 32] = np.inf  # Where the kernels take their sample.
    for rate in 0.02, 0.4:
        s = (rng.random((vectors, ROWS)) < rate).astype(dtype)
        s[0, :2] = np.inf, np.nan
        for spikes in s, s != 0:
            arriving = spikes[:, entry_rows(indptr)]
            with np.errstate(invalid="ignore"):
                terms = np.where(arriving != 0, arriving * data, 0)
            expected = [np.bincount(indices, own, COLUMNS) for own in terms]
            for W in each_direction(data, indices, indptr):
                assert_equal(spikes @ W, expected)


def test_a_sum_beyond_the_range_of_f32_is_infinite(preparation):
    W = jo.CSR.fromdense(np.tile(np.float32([3e38, -3e38, 1]), (40, 8)))
    assert_equal(np.ones(40, bool) @ W, [np.inf, -np.inf, 40] * 8)


def everything(W, by_row, by_column):
    def loss(data, by_row, by_column):
        results = by_row @ W.with_data(data), by_column @ W.with_data(data).T
        return sum(jnp.sin(y).sum() for y in results), results

    gradients = jax.grad(loss, (0, 1, 2), has_aux=True)(W.data, by_row, by_column)
    return gradients, (by_row != 0) @ W, (by_column != 0) @ W.T


def uneven_problem(vectors, rate, dtype=np.float32, shared=False):
    rng = np.random.default_rng(0)
    lengths = np.minimum(rng.pareto(1.2, 6000) * 200 + 1, 12_000).astype(int)
    indices, indptr = random_structure(rng, lengths, 12_000)
    data = rng.normal(size=() if shared else len(indices)).astype(dtype)
    spikes = [
        rng.normal(size=(vectors, n)) * (rng.random((vectors, n)) < rate) for n in (6000, 12_000)
    ]
    return jo.CSR((data, indices, indptr), shape=(6000, 12_000)), *(s.astype(dtype) for s in spikes)


def distinct_results(W, *spikes):
    run = jax.jit(everything)
    as_bytes = lambda: b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(run(W, *spikes)))
    return len({as_bytes() for _ in range(5)})


@needs_gpu
@pytest.mark.parametrize(
    ("dtype", "shared"), [(np.float32, False), (np.float32, True), (np.float64, False)]
)
@pytest.mark.parametrize("vectors", [1, 3, 40])
def test_deterministic_results_and_gradients_repeat(x64, vectors, dtype, shared):
    for rate in 0.005, 0.3:
        W, *spikes = uneven_problem(vectors, rate, dtype, shared)
        assert distinct_results(W.prepare(deterministic=True), *spikes) == 1
    assert distinct_results(W, *spikes) > 1, "this problem would not show a difference"


@needs_gpu
def test_a_deterministic_gradient_of_few_entries_and_many_vectors_repeats(rng):
    W = jo.CSR.fromdense(np.float32(rng.normal(size=(20, 30))))
    spikes = [np.float32(rng.normal(size=(5000, size))) for size in W.shape]
    assert distinct_results(W.prepare(deterministic=True), *spikes) == 1
    assert distinct_results(W, *(s[:100] for s in spikes)) > 1, "it would not show a difference"


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_cpu_results_do_not_depend_on_the_number_of_threads(python):
    code = """
        import hashlib, os, subprocess, jax, numpy as np
        from tests.sparse.test_sums import everything, uneven_problem
        digest = hashlib.sha256()
        for vectors, rate in (1, 0.02), (1, 0.6), (6, 0.3), (40, 0.01), (40, 0.6):
            W, *spikes = uneven_problem(vectors, rate)
            for x in jax.tree.leaves(jax.jit(everything)(W.prepare(), *spikes)):
                digest.update(np.asarray(x).tobytes())
        names = subprocess.getoutput(f"cat /proc/{os.getpid()}/task/*/comm")
        print(digest.hexdigest(), names.count("XLAEigen"))
    """
    options = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    runs = [python(code=code, PJRT_NPROC=count, **options) for count in ("1", "7")]
    (first, few), (second, many) = (run.stdout.split() for run in runs)
    assert (few, many) == ("1", "7")
    assert first == second
