"""`deliver_delayed` and `take_arrivals` against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.support import (
    assert_equal,
    entry_rows,
    packed,
    raises_each,
    random_matrix,
    random_spikes,
    traced_matrix,
)


def delivered(ring, step, s, W, delays):
    ring, s, steps = np.array(ring, np.float64), np.float64(s), np.broadcast_to(step, s.shape[:-1])
    data, rows = np.asarray(W.data).astype(np.float64), entry_rows(W.indptr)
    for vector in np.ndindex(s.shape[:-1]):
        slots = (int(steps[vector]) % ring.shape[-2] + np.int64(delays)) % ring.shape[-2]
        np.add.at(ring[vector], (slots, np.asarray(W.indices)), s[vector][rows] * data)
    return ring


def check(rng, W, slots, batch=(), spikes=bool, ring=np.float32, delays=np.int32, step=11):
    s = random_spikes(rng, (*batch, W.shape[0]), spikes)
    start = random_spikes(rng, (*batch, slots, W.shape[1]), ring)
    delays = jnp.asarray(rng.integers(slots, size=W.nnz), delays)
    got = jo.deliver_delayed(start, step, s, W, delays)
    assert_equal(got, delivered(start, step, s, W, delays))
    return got


@given(
    lengths=st.lists(st.integers(0, 200), max_size=40),
    columns=st.integers(1, 70),
    slots=st.integers(1, 9),
    batch=st.sampled_from([(), (0,), (1,), (2, 3)]),
    step=st.integers(-(2**70), 2**70),
)
def test_any_shape(lengths, columns, slots, batch, step):
    rng = np.random.default_rng(len(lengths))
    check(rng, random_matrix(rng, lengths, columns), slots, batch, step=step)


@pytest.mark.parametrize("batch", [(), (5,)])
@pytest.mark.parametrize("shared", [False, True])
def test_long_rows_and_many(rng, preparation, batch, shared):
    W = random_matrix(rng, [3, 9000, 0, 5000, 7000, *rng.integers(20, size=3000)], 1500)
    check(rng, W.with_data(0.5) if shared else W, 7, batch, np.float32)


@pytest.mark.parametrize(
    ("weights", "spikes", "ring", "result"),
    [
        ("float32", "int8", "float32", "float32"),
        ("float64", "bool", "float32", "float64"),
        ("float16", "float16", "float16", "float16"),
        ("bfloat16", "bool", "float32", "float32"),
        ("int8", "float64", "float64", "float64"),
        ("int8", "bool", "int32", "int32"),
        ("int32", "int16", "int64", "int64"),
        ("float32", "bool", "int32", "float32"),
    ],
)
def test_types(rng, x64, preparation, weights, spikes, ring, result):
    W = random_matrix(rng, rng.integers(9, size=30), 20, jnp.dtype(weights))
    assert check(rng, W, 4, (2,), jnp.dtype(spikes), jnp.dtype(ring)).dtype == result


INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_steps_and_delays_of_every_integer_type(rng, x64, dtype):
    limits, W = np.iinfo(dtype), random_matrix(rng, [40] * 6, 9)
    steps = np.array([limits.min, limits.max, 5], dtype)
    for step in steps, jnp.asarray(steps):
        check(rng, W, 100, (3,), delays=dtype, step=step)
        arrived, _ = jo.take_arrivals(np.tile(np.arange(300.0)[:, None], (3, 1, 1)), step)
        assert_equal(arrived[:, 0], [int(step) % 300 for step in steps])


def test_one_delay_for_all_and_packed_spikes(rng, preparation):
    W, s = random_matrix(rng, rng.integers(30, size=70), 20), random_spikes(rng, (3, 70))
    ring = np.zeros((3, 400, 20), np.float32)
    for delay in 399, [300], jnp.uint16(256):
        assert_equal(
            jo.deliver_delayed(ring, 7, packed(s), W, delay), delivered(ring, 7, s, W, delay)
        )


@pytest.mark.parametrize("delay", range(4))
def test_a_spike_arrives_once_after_its_delay(delay):
    W = jo.CSR.fromdense([[2.0]])

    def advance(ring, step):
        return jo.take_arrivals(jo.deliver_delayed(ring, step, [step == 3], W, delay), step)[::-1]

    ring, arrived = jax.lax.scan(advance, jnp.zeros((4, 1)), jnp.arange(15))
    assert_equal(arrived[:, 0], 2 * (np.arange(15) == 3 + delay))
    assert not ring.any()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32", "int64"])
@pytest.mark.parametrize("targets", [0, 3, 2500])
def test_taking_clears_one_slot(rng, x64, dtype, targets):
    ring = jnp.asarray(random_spikes(rng, (2, 5, targets), jnp.dtype(dtype)))
    expected = np.asarray(ring).astype(np.float64)
    arrived, rest = jo.take_arrivals(ring, jnp.array([-1, 7]))
    assert arrived.dtype == rest.dtype == dtype
    assert_equal(ring, expected)
    assert_equal(arrived, expected[[0, 1], [4, 2]])
    expected[[0, 1], [4, 2]] = 0
    assert_equal(rest, expected)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("slots", [5, 70_000])
def test_traced_delays_outside_the_ring_give_nan(x64, preparation, dtype, slots):
    limits = np.iinfo(dtype)
    outside = [slots, slots + 2, -1, limits.min, limits.max, 2**32 + 1]
    outside = [d for d in outside if limits.min <= d <= limits.max and not 0 <= d < slots]
    delays, W = np.array([1, *outside], dtype), jo.CSR.fromdense(np.ones((1, len(outside) + 1)))

    def total(data, s, delays):
        ring = jo.deliver_delayed(jnp.zeros((slots, W.shape[1])), 0, s, W.with_data(data), delays)
        return ring.sum(), ring

    (d_data, d_s), ring = jax.jit(jax.grad(total, (0, 1), has_aux=True))(W.data, np.ones(1), delays)
    spoiled = [np.nan] * len(outside)
    assert_equal(ring[:2], [[0, *spoiled], [1] + [0] * len(outside)])
    assert not ring[2:].any()
    assert_equal(d_data, [1, *spoiled])
    assert_equal(d_s, spoiled[:1] or [1])


def test_a_traced_column_outside_the_matrix_reaches_no_other_slot():
    W = traced_matrix([1.0, 2, 4, 8], [2, -1, 1, 2**31 - 1], [0, 4], (1, 2))
    ring = jo.deliver_delayed(np.zeros((3, 2)), 0, [True], W, 1)
    assert_equal(ring, [[0, 0], [0, 4], [0, 0]])


def test_a_silent_source_sends_no_nan(preparation):
    W = jo.CSR.fromdense([[np.nan], [1.0]])
    assert_equal(jo.deliver_delayed(np.zeros((2, 1)), 0, [0.0, 3.0], W, 1), [[0], [3]])


def test_a_deterministic_matrix_repeats_every_bit(rng):
    W = random_matrix(rng, [300] * 2000, 50).prepare(deterministic=True)
    data, s = np.float32(rng.normal(size=W.nnz)), np.float32(rng.normal(size=(2, 2000)))
    delays = rng.integers(3, size=W.nnz)

    @jax.jit
    def run(data, s):
        deliver = lambda data, s: jo.deliver_delayed(
            jnp.zeros((2, 3, 50)), 1, s, W.with_data(data), delays
        )
        ring, pull = jax.vjp(deliver, data, s)
        return ring, *pull(ring)

    assert len({b"".join(np.asarray(x).tobytes() for x in run(data, s)) for _ in range(5)}) == 1


def deliver(ring=(5, 2), step=0, s=(3,), W=None, delays=1):
    W = jo.CSR.fromdense(np.ones((3, 2))) if W is None else W
    return jo.deliver_delayed(np.zeros(ring), step, np.ones(s), W, delays)


test_errors = raises_each(
    {
        ValueError: {
            "delays is 7, but must be from 0 to 4 for a ring of 5 slots": lambda: deliver(delays=7),
            "delays is 5,": lambda: jax.jit(lambda: deliver(delays=5))(),
            "delays[2] is -1,": lambda: deliver(delays=jnp.array([0, 1, -1, 2, 3, 4])),
            "delays must have shape (6,), () or (1,), got (3,)": lambda: deliver(delays=[1, 1, 1]),
            "ring must have shape (5, 2) for these spikes, got (5, 3)": lambda: deliver((5, 3)),
            "ring must have shape (4, 5, 2) for these spikes": lambda: deliver(s=(4, 3)),
            "and a slot, got (0, 2)": lambda: deliver((0, 2)),
            "ring must have shape (..., slots, targets)": lambda: jo.take_arrivals(np.zeros(3), 0),
            "at most 2147483647 slots times targets": lambda: jo.take_arrivals(
                np.broadcast_to(0.0, (2**16, 2**15)), 0
            ),
            "step must have shape () or the ring's (), got (2,)": lambda: deliver(step=[0, 1]),
            "s must have 3 values": lambda: deliver(s=(2,)),
        },
        TypeError: {
            "delays must be integers, in steps, got dtype bool": lambda: deliver(delays=True),
            "step must be an integer, got dtype float64": lambda: deliver(step=0.1),
            "ring must hold floats, int32 or int64": lambda: jo.take_arrivals([[True]], 0),
            "two axes, got CSC": lambda: deliver(W=jo.CSR.fromdense([[1.0]]).T),
        },
    }
)


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4])
def test_delays_of_less_than_a_byte(dtype):
    W, delays = jo.CSR.fromdense([[2.0, 3.0]]), jnp.array([1, 0], dtype)
    assert_equal(jo.deliver_delayed(np.zeros((2, 2)), 0, [True], W, delays), [[0, 3], [2, 0]])
