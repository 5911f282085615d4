"""The values and dtypes of products. Inputs are small dyadic numbers, so sums are exact."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.support import (
    assert_close,
    assert_equal,
    entry_rows,
    random_spikes,
    random_structure,
    scipy_matrix,
)

pytestmark = pytest.mark.usefixtures("preparation")

f16, bf16, f32, f64 = np.float16, jnp.bfloat16, np.float32, np.float64


@jax.jit
def both_products(W, by_row, by_column):
    return by_row @ W, by_column @ W.T


@jax.jit
def weight_gradients(W, by_row, by_column):
    """The gradients of `s @ W` and of `W @ s`, each with the other's spikes as the cotangent."""
    pullback = lambda product: jax.vjp(lambda data: product(W.with_data(data)), W.data)[1]
    return (
        *pullback(lambda W: by_row @ W)(by_column.astype(W.dtype)),
        *pullback(lambda W: by_column @ W.T)(by_row.astype(W.dtype)),
    )


def check_all_kernels(rng, lengths, columns, batch, dtype=bool, rate=0.4, shared=False):
    shape = len(lengths), columns
    indices, indptr = random_structure(rng, lengths, columns)
    data = rng.integers(1, 3, () if shared else len(indices)).astype(f32)
    by_row, by_column = (random_spikes(rng, (*batch, size), dtype, rate) for size in shape)
    if shape[0] and rate:
        by_row[..., np.argmax(lengths)] = 1
    W, reference = (
        jo.CSR((data, indices, indptr), shape=shape),
        scipy_matrix(data, indices, indptr, shape),
    )

    scattered, gathered = both_products(W, by_row, by_column)
    assert_equal(scattered, by_row.astype(f64) @ reference)
    assert_equal(gathered, by_column.astype(f64) @ reference.T)
    terms = by_row[..., entry_rows(indptr)].astype(f64) * by_column[..., np.asarray(W.indices)]
    for gradient in weight_gradients(W, by_row, by_column):
        assert_equal(gradient, terms.sum(axis=None if shared else tuple(range(len(batch)))))


# Row lengths and the number of columns. Between them they cross every size at which a kernel
# changes its plan: warps, tiles, chunks, tasks, rounds and the filter.
LAYOUTS = {
    "even": lambda rng: (np.full(300, 40), 500),
    "tiny rows": lambda rng: (rng.integers(0, 3, 70_000), 1000),
    "mostly empty": lambda rng: ((rng.random(200_000) < 1e-3) * 90, 77),
    "empty ends": lambda rng: (np.r_[np.zeros(5000, int), 7000, 3, np.zeros(5000, int)], 64),
    "one row": lambda rng: ([300_001], 4099),
    "one column": lambda rng: (rng.integers(0, 50, 3000), 1),
    "half in one row": lambda rng: (np.r_[np.full(900, 100), 200_000, np.full(1100, 100)], 2000),
    "power law": lambda rng: (np.minimum(rng.zipf(1.5, 3000), 50_000), 3000),
    "chunk edges": lambda rng: ([2048, 2048, 4096, 1, 2047, 4097, 2047, 0, 6144, 255, 257], 90),
    "filtered": lambda rng: (rng.integers(0, 1500, 3000), 20_000),
    "folded filter": lambda rng: (rng.integers(0, 60, 80_000), 700_001),
    "many rows": lambda rng: (rng.integers(0, 2, 2_500_000), 300),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "options",
    [
        {"batch": (), "rate": 0.02},
        {"batch": (), "rate": 1, "dtype": f32},
        {"batch": (3,), "dtype": f32, "shared": True},
        {"batch": (2,)},
    ],
    ids=["quiet", "dense", "shared batch", "batch"],
)
def test_layouts(rng, layout, options):
    check_all_kernels(rng, *LAYOUTS[layout](rng), **options)


BATCH_LAYOUTS = {
    "even": LAYOUTS["even"],
    "tiny rows": lambda rng: (rng.integers(0, 3, 7000), 1000),
    "one column": lambda rng: (rng.integers(0, 50, 300), 1),
    "power law": lambda rng: (np.minimum(rng.zipf(1.5, 400), 5000), 3000),
    "chunk edges": LAYOUTS["chunk edges"],
    "several tiles": lambda rng: (rng.integers(0, 700, 160), 30_000),
    "several tiles of rows": lambda rng: (rng.integers(0, 5, 40_000), 208),
}


@pytest.mark.parametrize("layout", BATCH_LAYOUTS)
@pytest.mark.parametrize(
    "options",
    [
        {"batch": (70,), "rate": 0.005},
        {"batch": (33,), "rate": 0.6, "dtype": f32},
        {"batch": (16,), "rate": 0.05, "dtype": f32, "shared": True},
    ],
    ids=["quiet", "dense", "shared"],
)
def test_batch_layouts(rng, layout, options):
    check_all_kernels(rng, *BATCH_LAYOUTS[layout](rng), **options)


@pytest.mark.parametrize("lengths", [[3, 0, 1], [9] * 30, [5, 700, 0, 40]], ids=len)
@pytest.mark.parametrize(("vectors", "dtype"), [(256, bool), (1001, f32), (9000, bool)])
def test_few_entries_and_many_vectors(rng, lengths, vectors, dtype):
    check_all_kernels(rng, lengths, 50, (vectors,), dtype, rate=0.1)


@given(
    lengths=st.lists(
        st.sampled_from([0, 0, 1, 2, 7, 33, 256, 2049, 5000]), min_size=1, max_size=40
    ),
    columns=st.integers(1, 200),
    batch=st.sampled_from([(), (1,), (5,)]),
    rate=st.sampled_from([0, 0.1, 1]),
)
def test_arbitrary_layouts(lengths, columns, batch, rate):
    check_all_kernels(np.random.default_rng(0), lengths, columns, batch, f32, rate)


@pytest.mark.parametrize(
    ("lengths", "columns", "batch"),
    [
        ([0, 0], 3, ()),
        (np.zeros(0, int), 3, ()),
        ([0, 0], 0, ()),
        ([2, 1], 3, (0,)),
        ([2, 1], 3, (70_000,)),
    ],
    ids=["no entries", "no rows", "no columns", "batch 0", "batch 70,000"],
)
@pytest.mark.parametrize("shared", [False, True])
def test_extreme_sizes_and_the_next_call(rng, lengths, columns, batch, shared):
    check_all_kernels(rng, lengths, columns, batch, shared=shared)
    assert_equal([1] @ jo.CSR.fromdense([[2]]), [2])


WEIGHTS = [f32, f64, f16, bf16, np.int8, np.int32]
RESULTS = {
    bool: [f32, f64, f16, bf16, np.int32, np.int32],
    np.int8: [f32, f64, f16, bf16, np.int32, np.int32],
    np.uint8: [f32, f64, f16, bf16, np.int32, np.int32],
    np.int64: [f32, f64, f16, bf16, np.int32, np.int32],
    f16: [f32, f64, f16, f32, f16, f16],
    bf16: [f32, f64, f32, bf16, bf16, bf16],
    f32: [f32, f64, f32, f32, f32, f32],
    f64: [f64] * 6,
}


@pytest.mark.parametrize("spikes", RESULTS, ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.parametrize("weights", WEIGHTS, ids=lambda dtype: np.dtype(dtype).name)
def test_dtypes(rng, x64, weights, spikes):
    shape, result = (40, 30), RESULTS[spikes][WEIGHTS.index(weights)]
    indices, indptr = random_structure(rng, rng.integers(0, 20, 40), 30)
    each = rng.integers(-99, 99, len(indices))
    for data, offsets, vectors in (each, np.int32, 2), (each, np.int32, 17), (-7, np.int64, 2):
        data = np.array(data)
        by_row, by_column = (random_spikes(rng, (vectors, size), spikes) for size in shape)
        W = jo.CSR((data.astype(weights), indices, indptr.astype(offsets)), shape=shape)
        assert (W.dtype, W.indptr.dtype) == (weights, offsets)
        dense = scipy_matrix(data, indices, indptr, shape).toarray()
        expected = by_row.astype(f64) @ dense, by_column.astype(f64) @ dense.T
        for got, exact in zip(both_products(W, by_row, by_column), expected, strict=True):
            assert got.dtype == result
            assert_equal(got, exact.astype(result).astype(f64))


@pytest.mark.parametrize(("dtype", "tolerance"), [(f32, 1e-5), (f64, 1e-13)])
def test_arbitrary_floats(rng, x64, dtype, tolerance):
    indices, indptr = random_structure(rng, rng.integers(0, 200, 500), 500)
    data, s = rng.normal(size=len(indices)).astype(dtype), rng.normal(size=500).astype(dtype) / 8
    reference = scipy_matrix(data, indices, indptr, (500, 500))
    got = both_products(jo.CSR((data, indices, indptr), shape=(500, 500)), s, s)
    assert_close(got, (s @ reference, reference @ s), tolerance)


def onto_one_target(data):
    """The sum of all weights, through each direction's kernel."""
    count = len(data)
    column = jo.CSR((data, np.zeros(count, int), np.arange(count + 1)), shape=(count, 1))
    row = jo.CSR((data, np.arange(count), [0, count]), shape=(1, count))
    return lambda: (np.ones(count, bool) @ column, row @ np.ones(count, bool))


@pytest.mark.many_launches
def test_no_update_is_lost_under_contention():
    run = onto_one_target(np.ones(10_000, f32))
    assert_equal(np.array(jax.device_get([run() for _ in range(1000)])), np.full((1000, 2, 1), 1e4))


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_half_precision_is_summed_in_f32(dtype):
    for total in onto_one_target(np.full(100_000, 0.01, dtype))():
        assert total.dtype == dtype
        assert float(total[0]) == pytest.approx(1000, rel=0.005)


@pytest.mark.parametrize(
    ("data", "total", "dtype"),
    [(np.full(2, 100, np.int8), 200, np.int32), (np.ones(1024), 1024, f64)],
)
def test_sums_have_room(x64, data, total, dtype):
    for got in onto_one_target(data)():
        assert (got.tolist(), got.dtype) == ([total], dtype)


@pytest.mark.parametrize("dtype", [bool, f32])
@pytest.mark.parametrize("weight", [np.nan, np.inf])
def test_a_silent_source_adds_nothing_through_any_weight(dtype, weight):
    W = jo.CSR.fromdense(np.where(np.eye(20), 1, weight * np.ones((20, 1))))
    silent, first = np.zeros(20, dtype), np.eye(20, dtype=dtype)[0]
    for got in (
        *both_products(W, silent, silent),
        *both_products(W.with_data(weight), silent, silent),
    ):
        assert_equal(got, np.zeros(20))
    for got in both_products(W, first, first):
        assert_equal(got, [1] + [weight] * 19)
    batch = np.tile([silent, first], (9, 1))
    for got in both_products(W, batch, batch):
        assert_equal(got, np.tile([[0] * 20, [1] + [weight] * 19], (9, 1)))


def test_a_nan_spike_is_active_and_a_negative_zero_is_not():
    W = jo.CSR.fromdense(np.diag([2.0, np.nan, 3.0]))
    s = np.array([np.nan, -0.0, -1.0], f32)
    for got in both_products(W, s, s):
        assert_equal(got, [np.nan, 0, -3])
    as_events = jo.event_csrmv(W.data, W.indices, W.indptr, s, shape=(3, 3), float_as_event=True)
    assert_equal(as_events, [2, 0, 3])


@pytest.mark.parametrize("transpose", [False, True])
def test_counts_as_events(transpose):
    arrays = np.array([5, 7], np.int8), [0, 1], [0, 1, 2]
    got = jo.event_csrmv(
        *arrays, [2**40, 0], shape=(2, 2), transpose=transpose, float_as_event=True
    )
    assert (got.tolist(), got.dtype) == ([5, 0], np.int32)


def test_large_counts_reach_float_weights_unwrapped():
    assert_equal(np.array([2**40]) @ jo.CSR.fromdense([[2.0]]), [2**41])


@pytest.mark.parametrize(
    ("y", "s"),
    [((2,), (2,)), ((2,), (3, 2)), ((3, 2), (2,)), ((4, 1, 2), (3, 2))],
)
@pytest.mark.parametrize(
    ("y_dtype", "w_dtype"),
    [
        (f32, f32),
        (f16, f16),
        (f32, bf16),
        (np.int32, f32),
        (f32, np.int8),
        (np.int64, np.int8),
        (bool, np.int32),
    ],
)
def test_accumulate_is_addition(rng, x64, y, s, y_dtype, w_dtype):
    W = jo.CSR.fromdense(np.array([[1, 2], [0, 3]], w_dtype))
    y, s = jnp.asarray(random_spikes(rng, y, y_dtype, 1)), random_spikes(rng, s, rate=0.7)
    before = np.array(y)
    got = jo.accumulate(y, s, W)
    assert got.dtype == jnp.promote_types(y_dtype, np.int32 if W.dtype.kind == "i" else w_dtype)
    assert_equal(got, before.astype(f64) + s @ np.array([[1, 2], [0, 3]]))
    assert_equal(y, before)


@pytest.mark.parametrize("transposed", [False, True])
def test_accumulate_into_its_own_spikes(rng, transposed):
    dense = rng.integers(0, 2, (50, 50)).astype(f32)
    W = jo.CSR.fromdense(dense.T).T if transposed else jo.CSR.fromdense(dense)
    x = random_spikes(rng, 50, f32)
    once = jax.jit(lambda x: jo.accumulate(x, x, W), donate_argnums=0)
    twice = jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: jo.accumulate(x, x, W), x + 0))
    grow = np.eye(50) + dense
    assert_equal(once(jnp.array(x)), x @ grow)
    assert_equal(twice(x), x @ grow @ grow)


def test_transposed_and_sliced_operands(rng):
    dense, x = rng.integers(-2, 3, (7, 7)).astype(f32), random_spikes(rng, (15, 9), f32)
    run = lambda W, x: (x[1::2].T @ W, W @ x[3:10, 1:], x[1, 1:8] @ W)
    assert_close(jax.jit(run)(jo.CSR.fromdense(dense), x), run(dense, x), 0)


def test_calls_from_several_threads(rng):
    indices, indptr = random_structure(rng, np.full(2000, 150), 2000)
    W, reference = (
        jo.CSR((1.0, indices, indptr), shape=(2000, 2000)),
        scipy_matrix(1, indices, indptr, (2000, 2000)),
    )

    def check(s):
        assert_close(both_products(W, s, s), (s @ reference, reference @ s), 0)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(check, random_spikes(rng, (64, 2000), f32, rate=0.9)))
