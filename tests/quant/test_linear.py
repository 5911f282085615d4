"""`int8_matmul` and `spike_linear`, on every path that the device has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from jax_ops._encode import round
from jax_ops._quant import functions, linear
from tests.conftest import jitted_with_options
from tests.quant.reference import assert_product, dense, rounded
from tests.support import assert_close, assert_equal, large, raises_each

FLOATS = [jnp.float16, jnp.bfloat16, jnp.float32]
TIERS = {"portable": 1, "fastest": 0}
if jax.default_backend() == "gpu":
    TIERS = {"plain": 1, "mma.sync": 2, "wgmma": 3}

# Rows, outputs, width and group size: each kernel, with whole and with ragged tiles.
SHAPES = [
    (1, 1, 1, 128),
    (1, 70, 1664, 128),
    (3, 33, 576, 64),
    (7, 50, 100, 32),
    (16, 64, 2304, 256),
    (17, 31, 288, 32),
    (32, 40, 9008, None),
    (5, 9, 1031, 7),
    (9, 35, 1200, 48),
    (45, 20, 1001, None),
    (33, 193, 16, 128),
    (128, 384, 1024, 128),
    (131, 201, 1616, 128),
    (260, 130, 704, 64),
    (70, 67, 608, 96),
    (2200, 1600, 144, None),
    (2, 19_001, 1040, 128),
    (13, 40_000, 96, 32),
]


@pytest.fixture(params=[*TIERS, "plain JAX"])
def path(request, monkeypatch):
    if request.param in TIERS:
        monkeypatch.setattr(functions, "_TIER", TIERS[request.param])
    else:
        monkeypatch.setattr(functions, "product", jitted_with_options(linear.product_reference))
        monkeypatch.setattr(functions, "layer", jitted_with_options(linear.layer_reference))
        monkeypatch.setattr(
            "jax_ops._encode.counts.round_groups", jitted_with_options(round.reference)
        )


def weights(rng, shape, group_size=128, scales=None):
    """Every int8 value, -128 included, and by default scales of all sizes."""
    groups = (*shape[:-1], -(-shape[-1] // (group_size or max(shape[-1], 1))))
    scales = rng.lognormal(-5, 1, groups) if scales is None else rng.choice(scales, groups)
    return jo.QuantizedInt8(rng.integers(-128, 128, shape, np.int8), scales, group_size)


def with_outliers(rng, x, sizes):
    """Leaves most blocks of 128 values without one."""
    x = x.copy()
    for size in sizes:
        x.flat[rng.integers(x.size)] = size
    return x


@pytest.mark.parametrize(("rows", "outputs", "width", "group_size"), SHAPES)
def test_counts_are_exact(rng, path, rows, outputs, width, group_size):
    # With these scales every partial sum is an integer below 2^24, which f32 holds.
    Q = weights(rng, (outputs, width), group_size, scales=[1.0, 2.0, -1.0])
    counts = rng.integers(-3, 4, (rows, width), np.int32)
    counts = with_outliers(rng, counts, [127, 128, -128, -129, 255, 256, 3672, -3672, 20_000])
    assert_equal(jo.int8_matmul(counts, Q), counts @ dense(Q).T)


@pytest.mark.parametrize(("rows", "outputs", "width", "group_size"), SHAPES)
def test_layer(rng, path, rows, outputs, width, group_size):
    Q, bias = weights(rng, (outputs, width), group_size), rng.normal(size=outputs)
    dtype = FLOATS[(rows + width) % 3]
    x = with_outliers(rng, rng.normal(size=(rows, width)), [90, -300]).astype(dtype)
    y = jo.spike_linear(x, Q, bias)
    assert y.dtype == dtype
    assert_product(y, rounded(x), Q, float(jnp.finfo(dtype).eps) / 2, bias)


@pytest.mark.parametrize(("rows", "outputs", "width", "group_size"), SHAPES)
@pytest.mark.parametrize("path", TIERS, indirect=True)
def test_floats(rng, path, rows, outputs, width, group_size):
    Q = weights(rng, (outputs, width), group_size)
    for dtype in FLOATS:
        a = rng.normal(size=(rows, width)).astype(dtype)
        assert_product(jo.int8_matmul(a, Q), a, Q)


@pytest.mark.parametrize("rows", [1, 16, 20, 200])
def test_the_path_chosen_for_a_large_layer_inside_a_scan(rng, rows):
    Q = weights(rng, (26_000, 640))
    xs = with_outliers(rng, rng.normal(size=(3, rows, 640)), [80, 500, 1e4]).astype(np.float32)
    ys = jax.lax.map(lambda x: jo.spike_linear(x, Q, k=100.0), xs)
    assert_product(ys, rounded(xs, 100.0), Q)


@pytest.mark.parametrize("rows", [12, 300])
def test_counts_at_the_edges_of_one_two_and_four_bytes(rng, path, rows):
    edges = [127, 128, 32_639, 32_640, 32_767, 32_768, 32_896, 32_897, 2**24, 2**31 - 128]
    edges = np.int32([*edges, *(-edge for edge in edges), -(2**31)])
    Q = jo.QuantizedInt8(np.eye(640, dtype=np.int8), np.ones((640, 5)))
    for some in np.array_split(edges, 3):
        counts = rng.integers(-9, 10, (rows, 640), np.int32)
        counts[rng.permutation(rows)[: len(some)], rng.integers(640, size=len(some))] = some
        assert_equal(jo.int8_matmul(counts, Q), counts)


@pytest.mark.parametrize("weight", [-128, 127])
@pytest.mark.parametrize(("copies", "stride"), [(1, 32), (3, 4)])
def test_counts_at_the_bounds_of_16_bit_sums(path, weight, copies, stride):
    # On CPU, pairs of counts at this stride share a 16-bit sum, and a few may be set aside.
    lane = np.arange(8) // 2 * stride + np.arange(8) % 2
    patterns = [[64, 63], [64, 64], [65, 64], [127, 0, 127, 0, 1], [127, 0, 127, 0, 2]]
    patterns = copies * [*patterns, [100] * 8, *([300] * n for n in range(1, 8))]
    counts = np.zeros((2 * len(patterns), 128), np.int32)
    for row, pattern in enumerate(patterns):
        counts[2 * row : 2 * row + 2, lane[: len(pattern)]] = np.outer([1, -1], pattern)
    Q = jo.QuantizedInt8(np.full((3, 128), weight, np.int8), np.ones((3, 1)))
    assert_equal(jo.int8_matmul(counts, Q), counts @ dense(Q).T)


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("count", [-128, 32_639, -32_768, 2**31 - 1])
@pytest.mark.parametrize("path", TIERS, indirect=True)
def test_the_largest_integer_sums_do_not_overflow(path, rows, count):
    Q = jo.QuantizedInt8(np.full((3, 4096), -128, np.int8), np.ones((3, 1)), None)
    counts = np.full((rows, 4096), count, np.int32)
    assert_product(jo.int8_matmul(counts, Q), counts, Q)


@pytest.mark.parametrize("rows", [1, 40])
def test_one_huge_value_in_a_row(rng, path, rows):
    Q, x = weights(rng, (40, 18_944)), rng.normal(size=(rows, 18_944)).astype(np.float32)
    x[-1, 5000] = 1e6
    assert jo.dynamic_spikes(x)[0].max() > 55_000
    assert_product(jo.spike_linear(x, Q), rounded(x), Q)
    x[0, 7] = 1e30  # Its threshold stops at 1e4, and then rises to keep the count in int32.
    assert_product(jo.spike_linear(x, Q), rounded(x), Q)


@pytest.mark.parametrize("rows", [1, 11, 150])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int16, np.uint32, *FLOATS])
def test_every_kind_of_input(rng, path, rows, dtype):
    Q = weights(rng, (37, 400))
    a = rng.normal(0, 50, (rows, 400))
    a = (a > 0 if dtype is bool else abs(a) if np.dtype(dtype).kind == "u" else a).astype(dtype)
    y = jo.int8_matmul(a, Q)
    assert y.dtype == np.float32
    assert_product(y, a, Q)


def test_counts_beyond_int32_do_not_wrap():
    assert_equal(jo.int8_matmul([2**40], jo.QuantizedInt8(np.int8([[3]]), [[1.0]])), [3 * 2**40])


@pytest.mark.parametrize("rows", [2, 70])
def test_floats_of_any_size_keep_every_bit(rng, path, rows):
    Q = jo.QuantizedInt8(np.eye(32, dtype=np.int8), np.ones((32, 1)))
    a = np.float32(rng.normal(size=(rows, 32)) * 10.0 ** rng.integers(-25, 31, (rows, 32)))
    assert_equal(jo.int8_matmul(a, Q), a)
    a[0, 3] = -np.inf
    assert jo.int8_matmul(a, Q)[0, 3] == -np.inf


def test_64_bits(rng, x64, path):
    Q, x = weights(rng, (9, 700)), rng.normal(size=(3, 700))
    assert_close(jo.int8_matmul(x, Q), x @ dense(Q).T, 1e-13)
    assert_close(jo.spike_linear(x, Q, np.arange(9)), rounded(x) @ dense(Q).T + np.arange(9), 1e-13)
    counts = rng.integers(-(2**40), 2**40, (3, 700))
    assert jo.int8_matmul(counts, Q).dtype == np.float32
    assert_product(jo.int8_matmul(counts, Q), counts, Q)


@pytest.mark.parametrize("options", [{"k": 0.5}, {"k": 400.0}, {"max_count": 7}])
@pytest.mark.parametrize("rows", [4, 50])
def test_k_and_max_count(rng, path, rows, options):
    Q, x = weights(rng, (24, 640)), rng.standard_t(2, (rows, 640)).astype(np.float32)
    assert_product(jo.spike_linear(x, Q, **options), rounded(x, **options), Q)


@pytest.mark.parametrize("rows", [4, 50])
def test_nan_spoils_only_its_row_or_output(rng, path, rows):
    w, x = rng.normal(size=(6, 256)), rng.normal(size=(rows, 256)).astype(np.float32)
    w[4, 200], x[1, 3], x[2, 255], x[3] = np.nan, np.nan, np.inf, 0
    y = np.asarray(jo.spike_linear(x, jo.quantize_int8(w), np.arange(6)))
    assert_equal(np.isnan(y), np.isin(np.arange(rows), [1, 2])[:, None] | (np.arange(6) == 4))
    assert_equal(y[3, :4], np.arange(4))


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 700), st.integers(1, 9), st.data())
def test_any_shape(rows, outputs, width, group_size, data):
    rng = np.random.default_rng(width)
    width, group_size = (n * data.draw(st.sampled_from([1, 32])) for n in (width, group_size))
    Q, x = weights(rng, (outputs, width), group_size), rng.standard_t(1, (rows, width))
    assert_product(jo.spike_linear(x, Q), rounded(x), Q)


@pytest.mark.parametrize(
    ("leading", "stack"),
    [((), ()), ((2, 3), ()), ((), (2,)), ((4,), (2,)), ((2, 4), (2,)), ((3, 1, 4), (1, 2))],
)
def test_leading_axes_and_stacks_of_weights(rng, leading, stack):
    Q, x = weights(rng, (*stack, 5, 40), 32), rng.normal(size=(*leading, 40)).astype(np.float32)
    assert_product(jo.int8_matmul(x, Q), x, Q)
    shape = jo.int8_matmul(x, Q).shape
    for bias in 2.0, rng.normal(size=5), rng.normal(size=shape), rng.normal(size=(*shape[:-1], 1)):
        assert_product(jo.spike_linear(x, Q, bias), rounded(x), Q, bias=bias)


@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8), (2, 3, 0)])
def test_empty(rng, shape):
    rows, outputs, width = shape
    Q, x = weights(rng, (outputs, width)), np.ones((rows, width))
    assert_equal(jo.int8_matmul(x, Q), np.zeros((rows, outputs)))
    assert_equal(jo.spike_linear(x, Q, np.ones(outputs)), np.ones((rows, outputs)))


def test_transposed_and_sliced_operands_under_jit(rng):
    stack, x = weights(rng, (3, 50, 144)), rng.normal(size=(150, 40)).astype(np.float32)
    ys = jax.jit(lambda x, stack: jax.lax.map(lambda Q: jo.spike_linear(x[3:147].T, Q), stack))
    assert_product(ys(x, stack), rounded(x[3:147].T), stack)


def test_trains_multiply_step_by_step(rng):
    Q, counts = weights(rng, (6, 64), scales=[1.0]), rng.integers(-5, 6, (3, 64))
    steps = jo.int8_matmul(jo.encode_spikes(counts, "ternary"), Q)
    assert_equal(steps.sum(0), counts @ dense(Q).T)


@pytest.mark.parametrize("rows", [3, 140])
def test_gradients_over_several_panels(rng, rows):
    Q, x = weights(rng, (1000, 900)), rng.normal(size=(rows, 900)).astype(np.float32)
    bias, c = np.zeros(1000, np.float32), rng.normal(size=(rows, 1000)).astype(np.float32)

    def loss(x, scales, bias):
        return (jo.spike_linear(x, jo.QuantizedInt8(Q.values, scales), bias) * c).sum()

    d_x, d_scales, d_bias = jax.jit(jax.grad(loss, (0, 1, 2)))(x, Q.scales, bias)
    terms = (np.float64(c).T @ rounded(x)) * np.asarray(Q.values)
    expected = np.add.reduceat(terms, np.arange(0, 900, 128), axis=1)
    assert_close(d_scales / expected.std(), expected / expected.std())
    assert_close([d_x, d_bias], [c @ dense(Q), c.sum(0)], 2e-4)
    assert_product(jax.jvp(lambda x: jo.spike_linear(x, Q), (x,), (x,))[1], x, Q)


def scratch_bytes(function, rows, outputs, width, dtype):
    x = jax.ShapeDtypeStruct((rows, width), dtype)
    Q = jax.eval_shape(jo.quantize_int8, jax.ShapeDtypeStruct((outputs, width), np.float32))
    memory = jax.jit(function).lower(x, Q).compile().memory_analysis()
    return memory.temp_size_in_bytes, x.size * x.dtype.itemsize + memory.output_size_in_bytes


@pytest.mark.parametrize("sides", [(18_944, 3584), (3584, 18_944)])
@pytest.mark.parametrize("rows", [1, 128, 1024])
@pytest.mark.parametrize(
    ("op", "dtype"),
    [(jo.spike_linear, jnp.bfloat16), (jo.int8_matmul, np.int16), (jo.int8_matmul, jnp.bfloat16)],
)
def test_scratch_is_within_activations_and_output(op, dtype, rows, sides):
    scratch, allowed = scratch_bytes(op, rows, *sides, dtype)
    assert scratch <= allowed


def test_gradients_do_not_make_the_weights():
    def gradients(x, Q):
        loss = lambda x, Q: jnp.sin(jo.spike_linear(x, Q)).sum()
        d_x, d_Q = jax.grad(loss, (0, 1), allow_int=True)(x, Q)
        return d_x, d_Q.scales

    assert scratch_bytes(gradients, 16, 18_944, 3584, np.float32)[0] < 18_944 * 3584 / 4


@large
def test_more_than_2_to_the_31_results(rng):
    Q = weights(rng, (2**15, 16), scales=[1.0])
    x = rng.normal(size=(2**16 + 3, 16)).astype(jnp.bfloat16)
    assert_product(jo.spike_linear(x, Q)[-5:], rounded(x[-5:]), Q, rounding=2**-8)


def small(*shape):
    return jo.quantize_int8(np.ones(shape))


def abstractly(x_shape, w_shape):
    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in (x_shape, w_shape))
    return jax.eval_shape(lambda x, w: jo.spike_linear(x, jo.quantize_int8(w)), *shapes)


test_errors = raises_each(
    {
        TypeError: {
            "Q must be what quantize_int8 returns, got ndarray": lambda: jo.int8_matmul(
                [1], np.ones((1, 1))
            ),
            "values must be int8, got dtype float32": lambda: jo.int8_matmul(
                [1], jax.tree.map(jnp.float32, small(1, 1))
            ),
            "a must be an array of bools": lambda: jo.int8_matmul(["a"], small(1, 1)),
            "bias must be an array of bools": lambda: jo.spike_linear([1], small(1, 1), "a"),
            "max_count must be a concrete integer": lambda: jo.spike_linear(
                [1], small(1, 1), max_count=1.5
            ),
        },
        ValueError: {
            "a must have 3 values along its last axis": lambda: jo.int8_matmul([1, 2], small(2, 3)),
            "x must have 1 values along its last axis": lambda: jo.spike_linear(1.0, small(2, 1)),
            "Q must have the shape [..., out, in], got (3,)": lambda: jo.int8_matmul([1], small(3)),
            "scales must have shape (2, 1)": lambda: jo.int8_matmul(
                [1], jax.tree.map(lambda x: jnp.tile(x, 2), small(2, 1))
            ),
            "leading axes of a and Q must broadcast": lambda: jo.int8_matmul(
                np.ones((3, 1, 1)), small(2, 1, 1)
            ),
            "bias must broadcast to the result's shape (2,), got (3,)": lambda: jo.spike_linear(
                [1], small(2, 1), np.ones(3)
            ),
            "k is 0, but must be positive": lambda: jo.spike_linear([1], small(1, 1), k=0),
            "at most 268435456 inputs and outputs": lambda: abstractly((1, 1), (2**28 + 1, 1)),
            "at most 1073741824 rows": lambda: abstractly((2**30 + 1, 1), (1, 1)),
        },
    }
)
