"""Delays between whole steps, against a dense sum over every slot."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jax_ops as jo
from tests.support import assert_close, assert_equal, entry_rows, raises_each

SLOTS, SOURCES, TARGETS = 7, 6, 5


def uneven(rng):
    """With an empty row, a long one, and duplicates."""
    indptr = np.cumsum([0, 3, 0, 12, 1, 2, 4])
    arrays = rng.normal(size=indptr[-1]), rng.integers(TARGETS, size=indptr[-1]), indptr
    return jo.CSR(arrays, shape=(SOURCES, TARGETS))


def by_hand(ring, step, s, W, delays, width):
    heights = np.maximum(width - abs(np.arange(SLOTS)[:, None] - np.float64(delays)), 0)
    dense = np.zeros((SLOTS, *W.shape))
    entries = slice(None), entry_rows(W.indptr), np.asarray(W.indices)
    np.add.at(dense, entries, heights / heights.sum(0) * np.asarray(W.data))
    return ring + np.roll(np.einsum("bi,kij->bkj", s, dense), step, 1)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("width", [0.6, 1.0, 1.7, 2.5, 30.0])
def test_values_and_finite_differences(rng, x64, preparation, width, is_traced):
    W, ring, s = uneven(rng), rng.normal(size=(2, SLOTS, TARGETS)), rng.random((2, SOURCES))
    given = ring, s, np.asarray(W.data), rng.uniform(0, SLOTS - 1, W.nnz), np.float64(width + 1e-3)
    d = rng.normal(size=ring.shape)

    def delivered(deliver, ring, s, data, delays, own):
        return deliver(ring, 12, s, W.with_data(data), delays, own if is_traced else width)

    got, pull = jax.vjp(jax.jit(lambda *x: delivered(jo.deliver_delayed, *x)), *given)
    assert_close(got, delivered(by_hand, *given), 1e-12)
    for k, gradient in enumerate(pull(d)):
        along = 1e-7 * rng.normal(size=np.shape(given[k]))
        moved = [
            [x + sign * along if i == k else x for i, x in enumerate(given)] for sign in (1, -1)
        ]
        change = (d * (delivered(by_hand, *moved[0]) - delivered(by_hand, *moved[1]))).sum() / 2
        assert_close(1e7 * (gradient * along).sum(), 1e7 * change, 1e-6)


@pytest.mark.parametrize("delay", [0, 2, SLOTS - 1])
def test_a_whole_delay_is_one_slot_and_has_a_slope(delay):
    shares = lambda delay: jo.deliver_delayed(jnp.zeros((SLOTS, 1)), 0, [1], np.ones((1, 1)), delay)
    assert_equal(shares(float(delay)), shares(delay))
    assert jax.grad(lambda delay: np.arange(SLOTS) @ shares(delay)[:, 0])(float(delay)) == 1


def test_dense_weights_and_delays_with_a_width_for_integers(rng):
    weights, delays = rng.normal(size=(2, 3)) * [0, 1, 1], rng.integers(SLOTS, size=(2, 3))
    ring, s = np.zeros((1, SLOTS, 3), np.float32), np.ones((1, 2))
    W = jo.CSR((weights.ravel(), [0, 1, 2] * 2, [0, 3, 6]), shape=(2, 3))
    delivered = lambda weights: jo.deliver_delayed(ring, 1, s, weights, delays, 2)
    assert_close(delivered(weights), by_hand(ring, 1, s, W, delays.ravel(), 2))
    assert_close(jax.grad(lambda x: delivered(x).sum())(weights), np.ones((2, 3)))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_the_ring_keeps_its_dtype(x64, dtype):
    ring, W = jnp.zeros((3, 1), dtype), jnp.ones((1, 1), dtype)
    assert jo.deliver_delayed(ring, 0, [True], W, np.float64(0.5)).dtype == dtype


@pytest.mark.parametrize(
    ("delay", "width"), [(-0.1, 1), (2.1, 1), (np.nan, 1), (1.0, 0.4), (1.0, -1)]
)
def test_a_bad_traced_value_gives_nan(delay, width):
    ring, W = jnp.zeros((3, 2)), jnp.ones((1, 2))
    total = lambda delays, width: jo.deliver_delayed(ring, 0, [True], W, delays, width).sum(0)
    assert np.isnan(jax.jit(total)(jnp.array([delay, 1.5]), width)).tolist() == [True, width != 1]


def test_a_coincidence_detector_finds_the_lags():
    lags, steps = np.array([1.0, 7.0, 4.0]), 16
    spikes = np.arange(steps)[:, None] == lags

    def loss(delays, width):
        def step(ring, given):
            ring = jo.deliver_delayed(ring, *given, jnp.ones((3, 1)), delays, width)
            return jo.take_arrivals(ring, given[0])[::-1]

        arrived = jo.scan(step, jnp.zeros((12, 1)), (np.arange(steps), spikes))[1]
        return -arrived[9, 0]

    gradient, delays = jax.jit(jax.grad(loss)), jnp.full(3, 5.5)
    optimizer = optax.adam(optax.linear_schedule(0.3, 0, 60))
    state = optimizer.init(delays)
    for width in np.linspace(5, 1, 60):
        changes, state = optimizer.update(gradient(delays, width), state)
        delays = (delays + changes).clip(0, 11)
    assert abs(delays - (9 - lags)).max() < 0.1


def test_a_gradient_saves_no_ring(rng):
    W = jo.connect.fixed_outdegree(jax.random.key(0), (128, 128), 8, jax.nn.initializers.normal())
    delays = rng.integers(100, size=W.nnz)

    def loss(data, ring, spikes):
        def step(ring, given):
            ring = jo.deliver_delayed(ring, *given, W.with_data(data), delays)
            return jo.take_arrivals(ring, given[0])[::-1]

        return jnp.square(lax.scan(step, ring, (np.arange(200), spikes))[1]).sum()

    shapes = jnp.zeros((32, 100, 128)), jnp.zeros((200, 32, 128), bool)
    compiled = jax.jit(jax.grad(loss)).lower(W.data, *shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10e6


def delivering(delays=1.0, width=1.0, W=None):
    W = np.ones((1, 2)) if W is None else W
    return lambda: jo.deliver_delayed(jnp.zeros((3, 2)), 0, [True], W, delays, width)


test_errors = raises_each(
    {
        ValueError: {
            "delays is 2.5, but must be from 0 to 2": delivering(2.5),
            "delays is nan": delivering(np.nan),
            "width is 0.5, but must be above 0.5": delivering(width=0.5),
            "width must be one number": delivering(width=[1, 2]),
            "delays must have shape": delivering(np.ones((2, 1))),
        },
        TypeError: {"or an array with two axes": delivering(W=np.ones(2))},
    }
)
