"""Brian2's results for small networks. Every parameter is read from the files."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import sim
from tests.support import assert_equal


def linked(p, source, cells, synapse, rule=None, own=slice(None), gain=1.0):
    """Some of the file's edges. With a rule, their weights are the state's "edges"."""
    W, delays = (
        jo.CSR.from_edges(p.pre[own], p.post[own], x[own], shape=(source.size, p.n))
        for x in (p.weight * gain, p.delay + 1)
    )
    delays = delays if len(set(p.delay[own])) > 1 else p.delay[own][0] + 1
    return sim.Projection(
        source, cells, W, synapse, delay_steps=delays, plasticity=rule, name="edges"
    )


def leaky(p, **synapses):
    neuron = sim.LIF(
        tau=p.tau_m, rest=p.v_rest, threshold=p.v_th, reset=p.v_reset, refractory=p.ref_steps * p.dt
    )
    synapses = {"ge": sim.Current(tau=p.tau_e)} | synapses
    return sim.Population("cells", p.n, neuron, synapses, method="euler")


def stp(p, source):
    rule = sim.TsodyksMarkram(release=p.U, tau_recovery=p.tau_d, tau_facilitation=p.tau_f)
    return (cells := leaky(p)), [linked(p, source, cells, "ge", rule)]


def vogels(p, source):
    cells = leaky(
        p,
        ge=sim.Conductance(tau=p.tau_e, reversal=p.E_e),
        gi=sim.Conductance(tau=p.tau_i, reversal=p.E_i),
    )
    rate = 1000 * p.alpha / (2 * p.tau_stdp)
    rule = sim.InhibitorySTDP(learning_rate=p.eta, target_rate=rate, tau=p.tau_stdp, high=p.w_max)
    return cells, [
        linked(p, source, cells, "ge", own=p.pre < p.n_exc),
        linked(p, source, cells, "gi", rule, own=p.pre >= p.n_exc),
    ]


def triplet(p, source):
    rule = sim.TripletSTDP(
        potentiation=p.A2_plus,
        depression=p.A2_minus,
        triplet_potentiation=p.A3_plus,
        triplet_depression=p.A3_minus,
        tau_pre=p.tau_plus,
        tau_post=p.tau_minus,
        tau_pre_slow=p.tau_x,
        tau_post_slow=p.tau_y,
        high=p.w_max,
        nearest=bool(p.nearest),
    )
    return (cells := leaky(p)), [linked(p, source, cells, "ge", rule)]


def pairs(p):
    taus = {"tau_pre": p.tau_pre, "tau_post": p.tau_post}
    return {"potentiation": p.A_plus, "depression": p.A_minus, "high": p.w_max, **taus}


def dopamine(p, source):
    cells = leaky(p, dopamine=sim.Modulator(tau=p.tau_dopamine))
    rule = sim.RewardSTDP(**pairs(p), tau_eligibility=p.tau_c)
    rewards = sim.Timed(cells, p.reward * np.bincount(p.reward_step), "dopamine")
    return cells, [linked(p, source, cells, "ge", rule)], rewards


def stdp_delays(p, source):
    return (cells := leaky(p)), [linked(p, source, cells, "ge", sim.STDP(**pairs(p)))]


def nmda(p, source):
    cells = leaky(p, ge=sim.Conductance(tau=p.tau_e, reversal=p.E_e))
    rule = sim.NMDA(
        tau_rise=p.tau_rise, tau_decay=p.tau_decay, opening=p.alpha, magnesium=p.Mg, reversal=p.E_e
    )
    slow = linked(p, source, cells, None, rule, gain=p.nmda_ratio).replace(name="nmda")
    return cells, [linked(p, source, cells, "ge"), slow]


def gap(p, _):
    cells = leaky(p)
    spikelets = linked(p, cells, cells, "ge", gain=p.spikelet)
    return cells, [linked(p, cells, cells, None, sim.GapJunctions()), spikelets]


def hh(p, source):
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
    cells, projections = sim.Population("cells", p.n, neuron, synapses), []
    for name, own in ("ge", p.pre < p.n_exc), ("gi", p.pre >= p.n_exc):
        # Brian2 holds a conductance at its first value in a step, and not at its mean.
        step = p.dt / synapses[name].tau
        projections.append(linked(p, source, cells, name, None, own, step / -np.expm1(-step)))
    return cells, projections


MODELS = {x.__name__: x for x in (stp, vogels, triplet, dopamine, stdp_delays, nmda, gap, hh)}


def by_run(network, state, steps):
    cells = network.populations[0]
    return network.run(state, steps, (sim.Spikes(cells, dtype=float), sim.Trace(cells, "v")))


def by_step(network, state, steps):
    def step(state, _):
        state, fired = network.step(state)
        return state, (fired["cells"], state.variables["cells"]["v"])

    return jax.lax.scan(step, state, length=steps)


def gating_on_edges(p, state):
    """Each edge's `s`, which is its source's of a delay ago."""
    if not state.history:
        return np.asarray(state.variables["source"]["nmda_pre_s"])[p.pre]
    history = np.asarray(state.history["nmda"]["late/s"])
    return history[(p.steps - 1 - p.delay) % len(history), p.pre]


@pytest.mark.many_launches
@pytest.mark.parametrize("simulate", [by_run, by_step])
@pytest.mark.parametrize("name", [f"{model}_{variant}" for model in MODELS for variant in "ab"])
def test_it_equals_brian2(reference_data, x64, name, simulate):
    with np.load(reference_data(f"synapses/{name}.npz")) as file:
        p = SimpleNamespace(**{key: x if x.ndim else x.item() for key, x in file.items()})
    source = sim.SpikeSource("source", max(p.n_in, 1), p.in_step * p.dt, p.in_id)
    cells, projections, *inputs = MODELS[p.model](p, source)
    inputs.append(sim.Constant(cells, p.bias))
    network = sim.Network([cells, source], projections, inputs, dt=p.dt, dtype=np.float64)
    state, (spikes, v) = simulate(network, network.init(values={"cells": {"v": p.v0}}), p.steps)

    def assert_near(got, expected, tolerance=1e-8):
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance)

    assert_equal(np.argwhere(spikes), np.stack([p.spike_step, p.spike_id], 1))
    assert_near(v[-1], p.v_final)
    assert_near(v[:, p.trace_id], p.v_trace, 1e-6)
    learnt = np.asarray(state.weights.get("edges", []))
    assert_near(np.append(p.weight[: len(p.weight) - len(learnt)], learnt), p.weight_final)
    if p.model == "dopamine":
        assert_near(state.edges["edges"]["eligibility"], p.c_final)
    if p.model == "nmda":
        assert_near(gating_on_edges(p, state), p.s_final)
