"""Brian2's results for small networks. Every parameter is read from the files."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import sim
from tests.support import assert_equal


def sources(p):
    cells, raster = sim.Population("sources", p.n_in, sim.Relay()), np.zeros((p.steps, p.n_in))
    raster[p.in_step, p.in_id] = 1
    return cells, sim.Timed(cells, raster)


def hodgkin_huxley(p):
    neuron = sim.HodgkinHuxley(
        capacitance=p.C,
        g_leak=p.g_L,
        g_sodium=p.g_Na,
        g_potassium=p.g_K,
        rest=p.E_L,
        sodium_reversal=p.E_Na,
        potassium_reversal=p.E_K,
        offset=p.V_T,
        threshold=p.v_th,
        refractory=p.ref_steps * p.dt,
    )
    synapses = {
        "ge": sim.Conductance(tau=p.tau_e, reversal=p.E_e),
        "gi": sim.Conductance(tau=p.tau_i, reversal=p.E_i),
    }
    (source, spikes), cells = sources(p), sim.Population("cells", p.n, neuron, synapses)
    projections = []
    for name, own in ("ge", p.pre < p.n_exc), ("gi", p.pre >= p.n_exc):
        # Brian2 holds a conductance at its first value in a step, and not at its mean.
        step = p.dt / synapses[name].tau
        W, delays = (
            jo.CSR.from_edges(p.pre[own], p.post[own], x[own], shape=(p.n_in, p.n))
            for x in (p.weight * step / -np.expm1(-step), p.delay + 1)
        )
        projections.append(sim.Projection(source, cells, W, name, delay_steps=delays))
    return [cells, source], projections, [spikes, sim.Constant(cells, p.bias)]


MODELS = {"hh": hodgkin_huxley}


def by_run(network, state, steps):
    cells = network.populations[0]
    return network.run(state, steps, (sim.Spikes(cells, dtype=float), sim.Trace(cells, "v")))[1]


def by_step(network, state, steps):
    def step(state, _):
        state, fired = network.step(state)
        return state, (fired["cells"], state.variables["cells"]["v"])

    return jax.lax.scan(step, state, length=steps)[1]


@pytest.mark.many_launches
@pytest.mark.parametrize("name", [f"{model}_{variant}" for model in MODELS for variant in "ab"])
@pytest.mark.parametrize("simulate", [by_run, by_step])
def test_it_equals_brian2(reference_data, x64, name, simulate):
    with np.load(reference_data(f"synapses/{name}.npz")) as file:
        p = SimpleNamespace(**{key: x if x.ndim else x.item() for key, x in file.items()})
    network = sim.Network(*MODELS[p.model](p), dt=p.dt, dtype=np.float64)
    spikes, v = map(
        np.asarray, simulate(network, network.init(values={"cells": {"v": p.v0}}), p.steps)
    )
    assert_equal(np.argwhere(spikes), np.stack([p.spike_step, p.spike_id], 1))
    np.testing.assert_allclose(v[-1], p.v_final, rtol=0, atol=1e-8)
    np.testing.assert_allclose(v[:, p.trace_id], p.v_trace, rtol=0, atol=1e-6)
