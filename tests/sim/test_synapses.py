"""Synapses of one's own, and neurons that tell them apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from jax_ops import sim
from tests.support import assert_close, raises_each

SOURCE = sim.SpikeSource("source", 1, [0], [0])


class Blocked(sim.Synapse):
    """An alpha function, which opens with the potential."""

    tau: float = 2.0

    def initial(self):
        return {"x": 0.0, "g": 0.0}

    def update(self, state, arrived, neuron, clock):
        x, left = state["x"] + arrived, clock.decay(1 / self.tau)
        g = (state["g"] + x * clock.dt / self.tau) * left
        conductance = (state["g"] + g) / 2 * jax.nn.sigmoid(neuron["v"] / 20)
        return {"x": x * left, "g": g}, sim.Drive(conductance * 50, conductance)


@pytest.mark.many_launches
def test_a_voltage_dependent_synapse_follows_its_equations():
    cell = sim.Population("cell", 1, sim.LI(tau=5), {"slow": Blocked()})
    network = sim.Network(
        [SOURCE, cell], [sim.Projection(SOURCE, cell, np.float32([[3]]))], dt=0.01
    )
    state, (v, g) = network.run(
        network.step(network.init())[0], 1000, (sim.Trace(cell), sim.Trace(cell, "slow_g"))
    )
    times, alpha = 0.01 * np.arange(1, 1001), lambda t: 3 * t / 2 * np.exp(-t / 2)
    slope = lambda t, v: (-v + alpha(t) / (1 + np.exp(-v / 20)) * (50 - v)) / 5
    assert_close(g[:, 0], alpha(times), 1e-4)
    expected = solve_ivp(slope, (0, 10), [0.0], t_eval=times, rtol=1e-8).y[0]
    np.testing.assert_allclose(v[:, 0], expected, rtol=1e-3, atol=1e-4)
    stepped = jax.lax.scan(lambda state, _: network.step(state), network.init(), length=1001)[0]
    assert_close(stepped.variables, state.variables, 1e-4)


class Rate(sim.Neuron):
    def initial(self):
        return {"r": 0.0}

    def update(self, state, drive, clock):
        outer = drive.current - drive.of("loop").current
        return {"r": jnp.tanh(drive.of("loop").current) + outer}, False


class Graded(sim.Rule):
    def on_step(self, edge, pre, post):
        return edge.w * pre.r


@pytest.mark.parametrize("delay", [1, 4])
def test_a_rate_model_sums_over_its_edges(rng, delay):
    cells, W, first = (
        sim.Population("cells", 30, Rate()),
        rng.normal(size=(30, 30)) / 7,
        rng.normal(size=30),
    )
    loop = sim.Projection(cells, cells, W, delay_steps=delay, plasticity=Graded(), name="loop")
    network = sim.Network([cells], [loop], [sim.Constant(cells, 0.5)])
    rates = [first] * delay
    for _ in range(12):
        rates.append(np.tanh(rates[-delay] @ W) + 0.5)
    state = network.init(values={"cells": {"r": first}})
    assert_close(network.run(state, 12, sim.Trace(cells, "r"))[1], np.array(rates[delay:]), 1e-5)


class Wrapped(sim.AdaptiveLIF):
    def update(self, state, drive, clock):
        return jax.jit(super().update, static_argnums=2)(state, drive, clock)


def test_a_drive_may_pass_through_a_transformation():
    populations = [sim.Population(kind.__name__, 1, kind()) for kind in (Wrapped, sim.AdaptiveLIF)]
    network = sim.Network(populations, inputs=[sim.Constant(each, 10) for each in populations])
    got, expected = network.run(network.init(), 20, list(map(sim.Trace, populations)))[1]
    assert_close(got, expected)
    assert got[-1] > -64.5


def using(neuron=None, **methods):
    cell = sim.Population(
        "cell", 1, neuron or sim.LI(), {"own": type("Own", (sim.Synapse,), methods)()}
    )
    network = sim.Network([SOURCE, cell], [sim.Projection(SOURCE, cell, np.ones((1, 1)))])
    return network.run(network.init(), 1)


CURRENT = lambda self, state, arrived, *_: ({}, sim.Drive(arrived))

test_errors = raises_each(
    {
        ValueError: {
            "Own.update does not use what has arrived": lambda: using(
                update=lambda *_: ({}, sim.Drive(1.0))
            ),
            "drive.of takes one of ['own'], got 'loop'": lambda: using(Rate(), update=CURRENT),
            "Relay.update does not use drive.conductance": lambda: using(
                sim.Relay(), update=lambda self, state, arrived, *_: ({}, sim.Drive(0.0, arrived))
            ),
        },
        TypeError: {
            "and a Drive, got": lambda: using(update=lambda self, state, arrived, *_: ({}, arrived))
        },
        NotImplementedError: {"Own must define update": using},
    }
)
