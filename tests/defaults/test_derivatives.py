"""No input that changes a result has a silent zero or a wrong derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_ops as jo
from jax_ops import sim
from tests.defaults.networks import fan, row, stepped
from tests.sim.networks import Summer, everything
from tests.support import assert_close, assert_equal


def potentials(network, state, steps):
    def advance(state, _):
        state, _ = network.step(state)
        return state, state.variables["cells"]["v"][0]

    return jax.lax.scan(advance, state, length=steps)[1]


@pytest.mark.parametrize("tau_synapse", [10.000001, 10, 10.01, 1.5])
def test_nearly_equal_time_constants(tau_synapse):
    def total(tau):
        cells = sim.Population(
            "cells", 1, sim.LIF(tau=tau, rest=0, threshold=99), {"i": sim.Current(tau=tau_synapse)}
        )
        network = sim.Network([cells], dt=1)
        return potentials(network, network.init(values={"cells": {"i": 1}}), 50).sum()

    def exact(tau, t=np.arange(1, 51)):  # noqa: B008
        return np.sum(
            tau_synapse / (tau_synapse - tau) * (np.exp(-t / tau_synapse) - np.exp(-t / tau))
        )

    assert jax.grad(total)(10.0) == pytest.approx((exact(10.003) - exact(9.997)) / 0.006, rel=1e-3)


def test_a_float32_step_has_the_same_gradient_with_x64():
    def gradient():
        network, state = everything(np.random.default_rng(0), np.float32)

        def total(v):
            variables = state.variables | {"lif": state.variables["lif"] | {"v": v}}
            after, fired = network.step(state.replace(variables=variables))
            return after.variables["lif"]["v"].sum() + fired["lif"].sum()

        return jax.grad(total)(state.variables["lif"]["v"])

    expected = gradient()
    with jax.enable_x64(True):
        assert_close(gradient(), expected)


def test_quantizing_refuses_a_derivative(rng):
    x, w = np.float32(rng.normal(size=(2, 8, 128)))
    with pytest.raises(TypeError, match="fake_quantize_int8"):
        jax.grad(lambda w: jo.spike_linear(x, jo.quantize_int8(w)).sum())(w)
    in_x = jax.jit(jax.grad(lambda x, w: jo.spike_linear(x, jo.quantize_int8(w)).sum()))(x, w)
    assert_close(in_x[0], jo.quantize_int8(w).dequantize().sum(0), 1e-4)


def test_a_poisson_rate_has_the_derivative_of_the_mean():
    def total(rate):
        cells = sim.Population("cells", 1, Summer(threshold=np.inf))
        network = sim.Network([cells], inputs=[sim.Poisson(cells, rate, 3.0)])
        return potentials(network, network.init(jax.random.key(0)), 100)[-1]

    assert jax.grad(total)(500.0) == pytest.approx(3 * 0.01)


def test_a_refractory_period_delays_the_rise():
    def last(refractory):
        cells = sim.Population("cells", 1, sim.LIF(refractory=refractory))
        network = sim.Network([cells], inputs=[sim.Constant(cells, 20)])
        return potentials(network, network.init(values={"cells": {"v": 0}}), 100)[-1]

    # v = rest + 20 (1 - exp(-(10 - refractory) / 20))
    assert jax.grad(last)(2.0) == pytest.approx(-np.exp(-8 / 20), rel=0.01)


def test_plastic_weights_have_a_derivative_through_their_own_state_alone():
    def total(weights, state=None):
        network = fan(row(weights), plasticity=sim.STDP(potentiation=0, depression=0, high=9))
        return stepped(network, state or network.init(), 4).variables["targets"]["v"].sum(), network

    gradient, network = jax.grad(total, has_aux=True)(jnp.array([1.0, 2.0]))
    assert_equal(gradient, [3, 3])
    with pytest.raises(TypeError, match="Call init inside"):
        jax.grad(total, has_aux=True)(jnp.array([1.0, 2.0]), network.init())


@pytest.mark.parametrize("on_post", [False, True])
def test_an_update_is_straight_through_in_its_spikes(on_post):
    W, values = jo.CSR.fromdense([[1.0, 2.0], [3.0, 8.0]]), jnp.array([0.5, 2.0])
    update = jo.update_on_post if on_post else jo.update_on_pre
    gradient = jax.grad(lambda s: update(W, s, values, (0, 9)).data.sum())(jnp.array([0.0, 1.0]))
    assert_equal(gradient, [2.5, 0.5])  # The last weight is clipped.


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_the_gradient_of_a_whole_matrix_says_how_to_use_it(preparation, transform):
    W = jo.CSR.fromdense([[1.0, 2.0], [0.0, 3.0]])
    gradient = transform(jax.grad(lambda W: (jnp.array([1.0, 5.0]) @ W).sum(), allow_int=True))(W)
    assert_equal(W.with_data(gradient.data).todense(), [[1, 1], [0, 5]])
    assert_equal(jax.jit(lambda gradient: gradient.data)(gradient), [1, 1, 5])
    with pytest.raises(TypeError, match="with_data"):
        gradient.todense()
    for optimizer in optax.sgd(0.1), optax.sgd(0.1, momentum=0.9), optax.adam(0.1):
        with pytest.raises(TypeError, match="with_data"):
            transform(optimizer.update)(gradient, optimizer.init(W))
