"""`update_on_pre` and `update_on_post` against NumPy, and what a compiled step copies."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jax_ops as jo
from tests.support import (
    assert_close,
    assert_equal,
    entry_rows,
    packed,
    raises_each,
    random_matrix,
    random_spikes,
    traced_matrix,
)

both_updates = pytest.mark.parametrize("on_post", [False, True], ids=["pre", "post"])


def update(on_post):
    return jo.update_on_post if on_post else jo.update_on_pre


def check(rng, W, on_post, batch=(), spikes=bool, given_as=np.asarray, bounds=(-1, 1.25)):
    s = random_spikes(rng, (*batch, W.shape[on_post]), spikes)
    values = random_spikes(rng, (*batch, W.shape[not on_post]), np.float32)
    places = entry_rows(W.indptr), np.asarray(W.indices)
    places = places if isinstance(W, jo.CSR) else places[::-1]
    fired, axes = s[..., places[on_post]] != 0, tuple(range(len(batch)))
    data = np.broadcast_to(np.asarray(W.data).astype(np.float64), W.nnz)
    changed = data + (fired * values[..., places[not on_post]]).sum(axes)
    expected = np.where(fired.any(axes), np.clip(changed, *bounds or (-np.inf, None)), data)

    after = update(on_post)(W, given_as(s), values, bounds)
    assert (type(after), after.dtype) == (type(W), W.dtype)
    assert_equal(after.data, expected)
    assert_equal(jnp.broadcast_to(W.data, W.nnz), data)


@given(
    lengths=st.lists(st.integers(0, 200), max_size=40),
    columns=st.integers(1, 70),
    on_post=st.booleans(),
    batch=st.sampled_from([(), (), (0,), (2, 3)]),
    bounds=st.sampled_from([None, (0, None), (None, 0.5), (1, 1)]),
)
def test_any_shape(lengths, columns, on_post, batch, bounds):
    rng = np.random.default_rng(len(lengths))
    check(rng, random_matrix(rng, lengths, columns), on_post, batch, bounds=bounds)


@both_updates
def test_long_rows_and_long_columns(rng, preparation, on_post):
    for columns in 3, 1500:
        W = random_matrix(rng, [3, 90_000, 0, 5000, 70_000, *rng.integers(20, size=3000)], columns)
        check(rng, W, on_post)
        check(rng, W.T, on_post, given_as=packed)


@both_updates
def test_millions_of_entries(rng, on_post):
    check(rng, random_matrix(rng, [700] * 4000, 5000), on_post)


@both_updates
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_types_and_a_shared_weight(rng, x64, preparation, on_post, dtype):
    W = random_matrix(rng, rng.integers(9, size=30), 20, jnp.dtype(dtype))
    check(rng, W, on_post, spikes=np.int8)
    check(rng, W.with_data(W.data[0]), on_post, spikes=np.float32)
    check(rng, W, on_post, (40,), given_as=packed)


@pytest.mark.many_launches
def test_stdp_equals_a_dense_simulation(rng, preparation):
    is_linked, gain, bounds = rng.random((60, 60)) < 0.3, 0.25, (0.1, 0.9)
    dense = np.where(is_linked, rng.uniform(0.01, 1, is_linked.shape), 0)
    train, W = rng.random((200, 60)) < 0.1, jo.CSR.fromdense(dense)

    def advance(carry, s):
        W, trace = carry
        currents = s @ W, W @ s
        W = jo.update_on_post(
            jo.update_on_pre(W, s, -gain * trace, bounds), s, gain * trace, bounds
        )
        return (W, 0.9 * trace + s), currents

    (W, _), currents = lax.scan(advance, (W, jnp.zeros(60)), train)
    trace, expected = np.zeros(60), []
    for s in train:
        expected.append((s @ dense, dense @ s))
        dense = np.where(is_linked & s[:, None], np.clip(dense - gain * trace, *bounds), dense)
        dense = np.where(is_linked & s, np.clip(dense + gain * trace[:, None], *bounds), dense)
        trace = 0.9 * trace + s
    assert set(bounds) <= set(dense.ravel())
    assert_close((W.todense(), np.stack(currents, 1)), (dense, np.array(expected)))


@both_updates
@pytest.mark.parametrize("batch", [(), (1,)])
def test_nan_goes_only_where_a_spike_leads(preparation, on_post, batch):
    W, s = jo.CSR.fromdense(np.full((2, 2), 5.0)), np.reshape([True, False], (*batch, 2))
    run = jax.jit(lambda values, bounds: update(on_post)(W, s, values, bounds).todense())
    turn = np.transpose if on_post else np.asarray
    assert_equal(turn(run(np.array([np.nan, np.inf]), (0, 1))), [[np.nan, 1], [5, 5]])
    assert_equal(turn(run(0.0, (np.nan, 1))), [[np.nan, np.nan], [5, 5]])


@both_updates
def test_traced_entries_outside_the_matrix_stay_as_they_are(on_post):
    W = traced_matrix([1.0, 2, 3, 4, 5], [0, 2, -1, 1, 0], [1, 3, 4], (2, 2))
    assert_equal(update(on_post)(W, [True, True], 10.0).data, [1, 2, 3, 14, 5])


def test_a_damaged_index_stays_in_bounds(rng):
    W = random_matrix(rng, [20] * 20, 10).prepare(deterministic=True)
    for fill in -1, 2**31 - 1:
        damage = lambda path, x, fill=fill: (
            jnp.full_like(x, fill) if "positions" in str(path) else x
        )
        damaged = jax.tree.map_with_path(damage, W)
        assert_equal(jo.update_on_post(damaged, np.ones(10), 1.0).data, W.data)
        assert jnp.isfinite(jo.deliver_delayed(np.zeros((2, 10)), 0, np.ones(20), damaged, 1)).all()


def copied_in_loops(function, *arguments):
    """The shapes that the compiled program copies, outside its entry."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    return set(re.findall(r"(\w+\[[\d,]*\])\S* copy\(", text.split("\nENTRY")[0]))


@pytest.mark.parametrize("unroll", [1, 2])
@pytest.mark.parametrize("order", ["deliver, update", "update, deliver"])
def test_a_step_copies_neither_ring_nor_weights(rng, preparation, order, unroll):
    W = random_matrix(rng, [77] * 100, 100)

    def run(W, ring, delays):
        def advance(carry, step):
            W, ring, v = carry
            s = v > 0
            learned = (
                jo.update_on_post(jo.update_on_pre(W, s, v, (0, 1)), s, v, (0, 1))
                if order[0] == "u"
                else W
            )
            arrived, ring = jo.take_arrivals(
                jo.deliver_delayed(ring, step, s, learned, delays), step
            )
            after = jo.accumulate(arrived, s, learned) + learned @ s
            if order[0] == "d":
                learned = jo.update_on_post(jo.update_on_pre(W, s, v, (0, 1)), s, v, (0, 1))
            return (learned, ring, after), None

        return lax.scan(advance, (W, ring, ring[0]), jnp.arange(10), unroll=unroll)[0]

    copied = copied_in_loops(run, W, jnp.zeros((13, 100)), jnp.ones(W.nnz, np.uint8))
    assert not copied & {"f32[7700]", "f32[13,100]"}


def test_weights_that_are_read_after_their_update_are_copied(rng):
    def run(W, s):
        def advance(W, _):
            learned = jo.update_on_pre(W, s, 1.0)
            return learned, (s @ learned) @ W

        return lax.scan(advance, W, length=3)[1]

    W, s = random_matrix(rng, [77] * 100, 100), np.ones(100, bool)
    assert "f32[7700]" in copied_in_loops(run, W, s)
    dense, links = np.float64(W.todense()), np.float64(W.with_data(1.0).todense())
    assert_equal(
        jax.jit(run)(W, s), [s @ (dense + (k + 1) * links) @ (dense + k * links) for k in range(3)]
    )


def test_an_update_inside_a_branch(rng):
    W, s = random_matrix(rng, [5] * 8, 8), np.ones(8, bool)

    @jax.jit
    def run(W, learns):
        before = s @ W
        return before, lax.cond(learns, lambda: jo.update_on_pre(W, s, 1.0).data, lambda: W.data)

    assert_close(run(W, True), (s @ W.todense(), W.data + 1))


def on_pre(W=None, s=(1, 0, 1), values=(1, 2), bounds=None):
    return jo.update_on_pre(
        jo.CSR.fromdense(np.ones((3, 2))) if W is None else W, s, values, bounds
    )


test_errors = raises_each(
    {
        ValueError: {
            "pre_spikes must have 3 values": lambda: on_pre(s=[1, 0]),
            "post_values must have shape (2,), got (3,)": lambda: on_pre(values=[1, 2, 3]),
            "post_spikes must have 2 values": lambda: jo.update_on_post(
                on_pre(), [1, 0, 1], [1, 2]
            ),
            "bounds must be numbers with low <= high, got (1.0, 0.0)": lambda: on_pre(
                bounds=(1, 0)
            ),
            "got (nan, 1.0)": lambda: on_pre(bounds=(np.nan, 1)),
            "bounds must be two scalars": lambda: on_pre(bounds=(0, np.ones(6))),
        },
        TypeError: {
            "bounds must be (low, high), got 1.0": lambda: on_pre(bounds=1.0),
            "W must have float weights, got dtype int32": lambda: on_pre(on_pre().with_data(1)),
            "W must be a jax_ops.CSR or CSC, got ndarray": lambda: on_pre(np.ones((3, 2))),
        },
    }
)
