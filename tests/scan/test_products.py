"""Cycles with dense products, against the same loop in NumPy or in float64."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops as jo
from tests.scan.models import lif
from tests.support import assert_close, assert_equal


def recurrent(scan, W, xs):
    return scan(lambda h, x: (h := jnp.tanh(x + h @ W), h), xs[0], xs)[1]


def both_ways(scan, W, xs, d):
    ys, pull = jax.vjp(partial(recurrent, scan), W, xs)
    return ys, *pull(d)


def by_hand(W, xs, d):
    W, xs, d = (np.float64(x) for x in (W, xs, d))
    hs, d_xs, d_h = [xs[0]], np.zeros_like(xs), 0
    for x in xs:
        hs.append(np.tanh(x + hs[-1] @ W))
    for t in reversed(range(len(xs))):
        d_xs[t] = (d[t] + d_h) * (1 - hs[t + 1] ** 2)
        d_h = d_xs[t] @ W.T
    d_W = np.reshape(hs[:-1], (-1, len(W))).T @ d_xs.reshape(-1, len(W))
    d_xs[0] += d_h
    return np.stack(hs[1:]), d_W, d_xs


def drawn(rng, shape, dtype=np.float32):
    W = rng.normal(0, shape[-1] ** -0.5, (shape[-1],) * 2)
    return [x.astype(dtype) for x in (W, *rng.normal(size=(2, *shape)))]


def assert_near(got, expected, tolerance):
    for x, own in zip(got, expected, strict=True):
        assert x.shape == own.shape
        assert abs(np.float64(x) - own).max() <= tolerance * abs(own).max()


# With more samples than a GPU takes at once, and more weights than its shared memory holds.
@pytest.mark.parametrize(
    "shape", [(5, 1), (19, 3, 17), (3, 2, 9, 65), (3, 2500, 3), (2, 50, 130), (2, 3, 1001)], ids=str
)
def test_any_width_and_batch(rng, shape):
    given = drawn(rng, shape)
    function = jax.jit(partial(both_ways, jo.scan))
    assert "stablehlo.while" not in function.lower(*given).as_text()
    assert_near(first := function(*given), by_hand(*given), 2e-5)
    jax.tree.map(assert_equal, function(*given), first)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(np.float32, 5e-3), (jnp.bfloat16, 0.1), (np.float16, 0.01), (np.float64, 1e-13)],
)
def test_each_float_at_the_default_precision(rng, x64, dtype, tolerance):
    given = drawn(rng, (6, 5, 40), dtype)
    with jax.default_matmul_precision("default"):
        got = jax.jit(partial(both_ways, jo.scan))(*given)
    assert [x.dtype for x in got] == [dtype] * 3
    assert_near(got, by_hand(*given), tolerance)


@pytest.mark.parametrize("kind", [bool, np.int8, np.float32])
@pytest.mark.parametrize("weight", [0.5, np.nan, np.inf])
def test_a_silent_neuron_s_weights_count_as_in_a_matmul(rng, kind, weight):
    W = np.float32(rng.integers(-8, 9, (40, 40)) / 32)
    xs = np.float32(rng.integers(0, 9, (9, 3, 40)) / 32)
    W[7, 11], xs[..., 7] = weight, -9

    def step(state, x):
        v, fired = lif(state[0], x + state[1] @ W, decay=1.0)
        return (v, (fired > 0).astype(kind)), v

    rest = xs[0], np.zeros(xs[0].shape, kind)
    assert jo.explain_scan(step, rest, xs).fused
    (_, fired), v = got = jo.scan(step, rest, xs)
    jax.tree.map(np.testing.assert_array_equal, got, lax.scan(step, rest, xs))
    assert fired.any() if weight == 0.5 else np.isnan(v).any()


# A GPU reads the rows that spiked, until there are too many.
@pytest.mark.parametrize("shape", [(24, 3, 70), (24, 2, 1100)], ids=str)
@pytest.mark.parametrize("busy_from", [24, 12, 0])
def test_spikes_at_any_rate(rng, shape, busy_from):
    W = np.float32(rng.integers(-8, 9, (shape[-1],) * 2) / 1024)
    xs = np.float32(rng.integers(0, 9, shape) / 64)
    xs[busy_from:, -1] += 1

    def step(state, x):
        v, fired = lif(state[0], x + state[1] @ W, decay=1.0)
        return (v, fired), v

    rest = np.float32(rng.integers(0, 64, shape[1:]) / 64), 0 * xs[0]
    expected = lax.scan(step, rest, xs)
    jax.tree.map(assert_equal, jo.scan(step, rest, xs), expected)
    assert expected[0][1].any()


def test_a_matrix_for_each_member_of_a_batch(rng):
    members = [drawn(rng, (4, 3, 6)) for _ in range(2)]
    stacked = lambda each: [np.stack(x) for x in zip(*each, strict=True)]
    got = jax.jit(jax.vmap(partial(both_ways, jo.scan)))(*stacked(members))
    assert_near(got, stacked(by_hand(*x) for x in members), 2e-5)


def assert_cell_is_fused(grad, cell, step, init, xs):
    loss = lambda scan: lambda cell: jnp.sin(scan(partial(step, cell), init, xs)[1]).sum()
    assert jo.explain_scan(partial(step, cell), init, xs).fused
    assert_close(grad(loss(jo.scan))(cell), grad(loss(lax.scan))(cell), 2e-4)


@pytest.mark.parametrize("name", ["GRUCell", "LSTMCell"])
def test_the_cells_of_equinox(rng, name):
    h, xs = jnp.zeros((3, 7)), np.float32(rng.normal(size=(4, 3, 5)))
    step = lambda cell, state, x: (state := jax.vmap(cell)(x, state), jax.tree.leaves(state)[0])
    cell = getattr(eqx.nn, name)(5, 7, key=jax.random.key(0))
    assert_cell_is_fused(eqx.filter_grad, cell, step, h if name == "GRUCell" else (h, h), xs)


@pytest.mark.parametrize("name", ["GRUCell", "LSTMCell", "OptimizedLSTMCell"])
def test_the_cells_of_flax(rng, name):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    h, xs = jnp.zeros((3, 7)), np.float32(rng.normal(size=(4, 3, 5)))
    cell, step = getattr(nnx, name)(5, 7, rngs=nnx.Rngs(0)), lambda cell, *x: cell(*x)
    assert_cell_is_fused(nnx.grad, cell, step, h if name == "GRUCell" else (h, h), xs)


@pytest.mark.parametrize(
    "formula", ["i,io->o", "bi,oi->bo", "aib,pio->abpo", "i,i->", "bi,bio->bo", "ai,aio->o"]
)
@pytest.mark.parametrize("order", [1, -1])
def test_products_on_no_cycle_keep_their_axes(rng, formula, order):
    sizes, (names, result) = {"a": 2, "b": 3, "i": 4, "o": 5, "p": 6}, formula.split("->")
    of_x, of_w = names.split(",")
    summed = [k for k in of_x if k not in result]
    batched = [k for k in of_x if k in of_w and k in result]
    numbers = [
        [[own.index(k) for k in some] for own in (of_x, of_w)][::order]
        for some in (summed, batched)
    ]
    xs = np.float32(rng.normal(size=[7, *map(sizes.get, of_x)]))
    W = np.float32(rng.normal(size=[*map(sizes.get, of_w)]))

    def results(scan):
        product = lambda x, W: lax.dot_general(*(x, W)[::order], numbers)
        ys, pull = jax.vjp(
            lambda xs, W: scan(lambda _, x: (None, product(x, W)), None, xs)[1], xs, W
        )
        return ys, *pull(jnp.cos(ys))

    assert_near(results(jo.scan), results(lax.scan), 1e-5)
