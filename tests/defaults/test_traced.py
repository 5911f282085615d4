"""What raises when it is concrete gives NaN or an error when it is traced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import sim
from tests.defaults.networks import (
    assert_nan_or_error,
    either_way,
    fan,
    received,
    row,
)
from tests.support import RUN_TIME_ERROR, assert_equal


@either_way
@pytest.mark.parametrize("plasticity", [None, sim.STDP(potentiation=0, depression=0, high=9)])
@pytest.mark.parametrize(
    ("name", "delays"),
    [
        ("delay", np.float32([2, 0.4, 3, 9, -1, np.nan])),
        ("delay_steps", np.int32([2, 0, 3, 258, -254, 2**31 - 1])),
        ("delay_steps", np.uint8([2, 0, 3, 4, 6, 255])),
    ],
)
def test_a_bad_delay_spoils_its_own_target(advance, plasticity, name, delays):
    def outcome(delays):
        network = fan(row(np.ones(6)), max_delay=2, plasticity=plasticity, **{name: delays})
        return received(network, 5, advance)

    assert_equal(jax.jit(outcome)(delays), [3, *[np.nan] * 5])


def test_a_bad_delay_into_integers_is_an_error():
    W = row(np.int32([1, 2]))
    deliver = jax.jit(lambda d: jo.deliver_delayed(np.zeros((2, 2), np.int32), 0, [True], W, d))
    assert_equal(deliver(np.array([0, 1])), [[1, 0], [0, 2]])
    with pytest.raises(RUN_TIME_ERROR, match="delays must be from 0 to 1"):
        np.asarray(deliver(np.array([0, 2])))


@pytest.mark.parametrize("indptr", [[0, 3, 1, 4], [0, 1, 2, 5], [-1, 1, 2, 4]])
@pytest.mark.parametrize("data", [np.ones(4, np.float32), np.ones(4, np.int32)])
def test_a_bad_indptr(preparation, indptr, data):
    s, indices = np.array([True, False, False]), np.array([0, 1, 2, 0])
    build = lambda indptr: jo.CSR((data, indices, indptr), shape=(3, 3))
    for use in (
        lambda indptr: s @ build(indptr),
        lambda indptr: build(indptr) @ s,
        lambda indptr: build(indptr).T.tocsr().todense(),
        lambda indptr: jo.event_csrmv(data, indices, indptr, s, shape=(3, 3)),
    ):
        assert_nan_or_error(lambda use=use: jax.jit(use)(np.array(indptr)), "indptr must not fall")


def test_a_bad_indptr_among_the_leaves_of_integer_weights():
    W = row(np.int32([1, 2]))
    (data, indices, _), tree = jax.tree.flatten(W)
    product = jax.jit(lambda indptr: [True] @ tree.unflatten([data, indices, indptr]))
    assert_equal(product(W.indptr), [1, 2])
    with pytest.raises(RUN_TIME_ERROR, match="indptr must not fall"):
        np.asarray(product(np.int32([0, 3])))


@pytest.mark.parametrize(
    "use",
    [
        lambda W, doubled: jax.jit(lambda W: [True] @ W)(doubled(W)),
        lambda W, doubled: jax.jit(lambda W: jax.jit(lambda W: [True] @ W)(doubled(W)))(W),
        lambda W, doubled: jax.jit(lambda V: [True] @ V.with_data(W.data))(doubled(1.0 * W)),
    ],
)
def test_integer_weights_on_a_structure_that_was_replaced_as_a_whole(use):
    W = row(np.int32([1, 2]))
    assert_equal(use(W, lambda W: jax.tree.map(lambda x: x * 1, W)), [1, 2])
    with pytest.raises(RUN_TIME_ERROR, match="indptr must not fall") as error:
        np.asarray(use(W, lambda W: jax.tree.map(lambda x: x * 2, W)))
    assert "csr_product" not in str(error.value)


def test_integer_weights_that_are_passed_along_wait_for_no_check():
    W = row(np.int32([1, 2]))
    step = lambda W, s: (W.with_data(W.data + 1), s @ W)
    loop = jax.make_jaxpr(lambda W: jax.lax.scan(step, W, np.ones((3, 1), bool)))(W).eqns[0]
    assert "csr_product" in str(loop) and "require" not in str(loop)


KEY = jax.random.key(0)
# What the error says, a call, and a good and a bad value for it.
ERRORS = [
    ("from 0 to 7", lambda x: jo.encode_spikes(x, "bitwise", 3), 7, 100),
    ("from 0 to 7", lambda x: jo.encode_spikes(x, "bitwise", 3, packed=True), 0, -3),
    ("from -4 to 3", lambda x: jo.encode_spikes(x.astype(np.int8), "twos_complement", 3), -4, 4),
    ("must fit int32", lambda x: jo.encode_spikes(x.astype(np.uint32), "bitwise", 32), 5, -1),
    ("no negative count", lambda x: jo.steps_needed(x, "binary"), 0, -1),
    ("from 0 to 1", lambda x: jo.decode_spikes(x[None], "binary"), 1, 257),
    ("from 0 to 1", lambda x: jo.decode_spikes(x.astype(np.int8)[None], "bitwise"), 1, -1),
    ("from -1 to 1", lambda x: jo.decode_spikes(x.astype(np.int8)[None], "ternary"), -1, -2),
    ("once shifted", lambda x: jo.shift_counts(x.at[0].set(9), "offset"), -9, 5 - 2**31),
    ("from 0 to 1", lambda x: jo.rate_code(KEY, x, 2), 1.0, 1.5),
    ("from 0 to 1", lambda x: jo.latency_code(x, 2), 0.0, np.nan),
    ("must be finite", lambda x: jo.delta_code(x, 1.0), -3.0, np.inf),
    ("must be positive", lambda x: jo.delta_code(jnp.ones((2, 70)), x), 0.1, 0.0),
    ("must fit int32", lambda x: x.astype(np.uint32) @ row([1] * 70).T, 3, -1),
    ("steps is out of range", lambda x: fan(row([1.0])).run(fan(row([1.0])).init(), x[-1]), 2, -5),
]


@pytest.mark.parametrize(("message", "call", "good", "bad"), ERRORS)
def test_what_no_nan_can_show_is_an_error(message, call, good, bad):
    values = jnp.full(70, good)
    expected = jax.tree.leaves(call(values))
    with pytest.raises(RUN_TIME_ERROR, match=message):
        jax.device_get(jax.jit(call)(values.at[-1].set(bad)))
    for got, concrete in zip(jax.tree.leaves(jax.jit(call)(values)), expected, strict=True):
        assert_equal(got, np.asarray(concrete))


def test_an_error_in_one_step_of_one_member_is_raised():
    counts = np.zeros((2, 50, 9), np.int32)
    counts[1, 20, 3] = 8
    encode = lambda counts: jax.lax.map(lambda c: jo.encode_spikes(c, "bitwise", 3), counts)
    with pytest.raises(RUN_TIME_ERROR, match="saturate"):
        np.asarray(jax.jit(jax.vmap(encode))(counts))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_counts_saturate_on_request(transform):
    encode = transform(lambda c: jo.encode_spikes(c, "bitwise", 3, overflow="saturate"))
    assert_equal(jo.decode_spikes(encode(np.array([100, -3, 5])), "bitwise"), [7, 0, 5])


def cell(advance, neuron=None, synapse=None, given=lambda _: []):
    cells = sim.Population("cells", 1, neuron or sim.LIF(), {"in": synapse or sim.Delta()})
    network = sim.Network([cells], inputs=given(cells))
    return advance(network, network.init(KEY), 2).variables["cells"]["v"]


def learning(advance, weight=1.0, high=2.0):
    rule = sim.STDP(potentiation=1, depression=1, high=high)
    return received(fan(row([weight]), plasticity=rule), 2, advance)


@either_way
@pytest.mark.parametrize(
    ("call", "bad"),
    [
        (lambda advance, x: cell(advance, sim.LIF(tau=x)), -1),
        (lambda advance, x: cell(advance, sim.LIF(threshold=x)), np.nan),
        (lambda advance, x: cell(advance, sim.LIF(refractory=x)), -1),
        (lambda advance, x: cell(advance, synapse=sim.Current(tau=x)), -1),
        (lambda advance, x: cell(advance, given=lambda c: [sim.Constant(c, x)]), np.inf),
        (lambda advance, x: cell(advance, given=lambda c: [sim.Timed(c, x[None])]), np.inf),
        (lambda advance, x: learning(advance, weight=x), 3),
        (lambda advance, x: learning(advance, high=x), -1),
    ],
)
def test_a_bad_parameter_spoils_its_own_member(advance, call, bad):
    with pytest.raises(ValueError):
        call(advance, jnp.float32(bad))
    results = jax.vmap(lambda x: call(advance, x))(jnp.array([1.5, bad]))
    assert np.isnan(results).tolist() == [[False], [True]]


@pytest.mark.parametrize(
    ("call", "bad"),
    [
        (lambda k: jo.dynamic_spikes(jnp.ones(3), k)[1], -1.0),
        (lambda k: jo.spike_linear(jnp.ones(3), jo.quantize_int8(np.ones((1, 3))), k=k), 0.0),
        (lambda low: jo.update_on_pre(row([1.0]), [1], [1.0], (low, 3)).data, 4.0),
        (lambda low: jnp.ones(1) @ jo.Procedural(KEY, (1, 1), 1, (low, 3.0)), 4.0),
        (lambda x: jo.segment_moments(x.astype(np.int32)[None], [0], 1).mean, 2.0**30),
        (
            lambda x: (r := sim.Reservoir(row([1.0]), leak=x / 9)).run(r.init(), [[0]])[1][:, 1],
            10.0,
        ),
    ],
)
def test_other_bad_values_give_nan(call, bad):
    with pytest.raises(ValueError):
        call(jnp.float32(bad))
    assert np.isfinite(jax.jit(call)(2.0)).all() and np.isnan(jax.jit(call)(bad)).all()
