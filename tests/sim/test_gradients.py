"""The derivative of `run`, and the parts that a trainable network needs."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops as jo
from jax_ops import sim
from tests.support import (
    assert_close,
    assert_equal,
    entry_rows,
    raises_each,
    where_scans_keep_custom_derivatives,
)

SIZE, STEPS, SLOTS = 12, 38, 8


def drawn(rng):
    """A structure with empty rows, a long one and duplicates, and values for a network on it."""
    indptr = np.cumsum([0, *np.minimum(rng.pareto(0.8, SIZE - 2), 9).astype(int), 0, 30])
    W = jo.CSR((1.0, rng.integers(SIZE, size=indptr[-1]), indptr), shape=(SIZE, SIZE))
    return W, {
        "weights": rng.normal(0, 0.3, W.nnz),
        "delays": rng.uniform(1, SLOTS - 1, W.nnz),
        "tau": rng.uniform(3, 16, SIZE),
        "threshold": np.float64(1),
        "inputs": rng.uniform(0, 4, (STEPS, SIZE)),
        "v": rng.uniform(0, 1, SIZE),
    }


def by_run(W, p):
    neuron = sim.LIF(tau=p["tau"], rest=0, reset=0, threshold=p["threshold"])
    cells = sim.Population("cells", SIZE, neuron, {"jump": sim.Delta()}, method="euler")
    own = sim.Projection(
        cells, cells, W.with_data(p["weights"]), delay=p["delays"], interpolate=True
    )
    inputs, options = [sim.Timed(cells, p["inputs"])], {"dtype": np.float64, "max_delay": SLOTS - 1}
    network = sim.Network([cells], [own], inputs, dt=1, **options)
    record = sim.Counts(cells, float), sim.Spikes(cells[2:], float), sim.Trace(cells, every=5)
    state, records = network.run(network.init(values={"cells": {"v": p["v"]}}), STEPS, record)
    return state.variables["cells"]["v"], *records


def by_dense_scan(W, p):
    shares = jnp.maximum(1 - abs(np.arange(1, SLOTS)[:, None] - p["delays"]), 0)
    dense = jnp.zeros((SLOTS - 1, SIZE, SIZE))
    dense = dense.at[:, entry_rows(W.indptr), W.indices].add(shares * p["weights"])
    area = np.mean(1 / (1 + 10 * (np.arange(64) + 0.5) / 64) ** 2)

    def step(state, x):
        v, earlier = state
        share = jnp.minimum(jnp.maximum(abs(x - v), 1) / (area * p["tau"]), 1)
        v = v + (x - v) / p["tau"] + jnp.einsum("ki,kij->j", earlier, dense)
        fired = jo.spike(v - p["threshold"], lambda x: share / (1 + 10 * abs(x)) ** 2)
        v = jnp.where(fired > 0, 0, v)
        return (v, jnp.vstack([fired, earlier[:-1]])), (fired, v)

    (v, _), (fired, trace) = lax.scan(step, (p["v"], jnp.zeros((SLOTS - 1, SIZE))), p["inputs"])
    return v, fired.sum(0), fired[:, 2:], trace[4::5]


def loss_of(function, W):
    weighted = lambda x: (jnp.sin(x) * np.cos(np.arange(x.size)).reshape(x.shape)).sum()
    return lambda p: sum(map(weighted, function(W, p)))


def test_it_equals_a_dense_twin_s(rng, x64, preparation):
    W, p = drawn(rng)
    got, expected = (jax.jit(jax.value_and_grad(loss_of(f, W)))(p) for f in (by_run, by_dense_scan))
    assert min(abs(x).max() for x in expected[1].values()) > 1e-2
    assert_close(got, expected, 1e-8)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda p: jax.jvp(f, [p], [jax.tree.map(jnp.cos, p)]),
        lambda f: jax.grad(
            lambda p: jax.vmap(lambda x: f(p | {"inputs": x * p["inputs"]}))(
                jnp.array([1, 0.8])
            ).sum()
        ),
    ],
    ids=["jvp", "grad of vmap"],
)
def test_transformations(rng, x64, transform):
    W, p = drawn(rng)
    assert_close(*(jax.jit(transform(loss_of(f, W)))(p) for f in (by_run, by_dense_scan)), 1e-8)


def test_it_equals_that_of_step_with_noise_and_plasticity(rng, x64):
    W, p = drawn(rng)
    p = {"weights": abs(p["weights"]), "rate": 3000.0, "tau": 5.0, "gain": 0.01, "refractory": 2.0}

    def loss(is_run, p):
        neuron = sim.AdaptiveLIF(refractory=p["refractory"])
        cells = sim.Population(
            "cells", SIZE, neuron, {"g": sim.Conductance(tau=p["tau"], reversal=0)}
        )
        rule = sim.STDP(potentiation=p["gain"], depression=0.01, high=2)
        own = sim.Projection(
            cells, cells, W.with_data(p["weights"]), delay_steps=3, plasticity=rule
        )
        noise = [sim.Poisson(cells, p["rate"], 0.1)]
        network = sim.Network([cells], [own], noise, dt=0.5, dtype=np.float64)
        state = network.init(jax.random.key(0))
        if is_run:
            state, counts = network.run(state, 49, sim.Counts(cells, dtype=float))
        else:
            state, fired = lax.scan(lambda state, _: network.step(state), state, length=49)
            counts = fired["cells"].sum(0)
        return jnp.sin(counts).sum() + jnp.square(state.weights["cells_to_cells"]).sum()

    got, expected = (jax.jit(jax.value_and_grad(partial(loss, x)))(p) for x in (True, False))
    assert min(abs(x).max() for x in expected[1].values()) > 1e-6
    assert_close(got, expected, 1e-8)


def driven(neuron, current, steps, dt=0.1, probe=lambda cells: sim.Counts(cells, dtype=float)):
    cells = sim.Population("cells", np.size(current), neuron)
    network = sim.Network([cells], inputs=[sim.Constant(cells, current)], dt=dt)
    return network.run(network.init(), steps, probe(cells))[1]


@pytest.mark.parametrize(
    ("neuron", "current"),
    [
        (sim.LIF(refractory=2), 20.0),
        (sim.LIF(surrogate="triangle", tau=5), 20.0),
        (sim.LIF(soft_reset=True), 30.0),
        (sim.LIF(), 60.0),
        (sim.Izhikevich(), 10.0),
        (sim.Izhikevich(a=0.1, d=2), 10.0),
        (sim.Izhikevich(c=-50, d=2), 10.0),
        (sim.AdEx(), 800.0),
        (sim.AdEx(increment=0, coupling=0, threshold=0), 700.0),
    ],
)
def test_a_surrogate_has_the_size_of_the_true_slope(neuron, current):
    change = max(1, current / 60)
    low, high = driven(neuron, current + np.array([-change, change]), 100_000, 0.02) / 2 / change
    rate = lambda dt: lambda current: driven(neuron, current, round(400 / dt), dt)[0] / 0.4
    slopes = np.array([jax.grad(rate(dt))(current) for dt in (1, 0.1, 0.02)])
    assert abs(np.log(slopes / ((high - low) / 2))).max() < np.log(3), (slopes, (high - low) / 2)
    assert slopes.max() < 2 * slopes.min()


def test_the_spikes_of_hodgkin_and_huxley_have_the_slope_of_their_rate():
    rates = lambda currents: driven(sim.HodgkinHuxley(), currents, 20_000, 0.02) / 0.4
    low, high = driven(sim.HodgkinHuxley(), np.array([180, 220]), 400_000, 0.02) / 8
    assert jax.grad(lambda x: rates(x)[0])(200.0) == pytest.approx(float(high - low) / 40, rel=0.2)


def test_a_silent_hodgkin_huxley_cell_has_a_slope_that_grows_toward_firing():
    counts = lambda currents: driven(sim.HodgkinHuxley(), currents, 500)
    currents = np.float32([-300, -100, -50])
    assert not counts(currents).any()
    slopes = jax.grad(lambda x: counts(x).sum())(currents)
    assert (np.diff(slopes, prepend=0) > 0).all()


@pytest.mark.parametrize("dt", [1, 0.1])
def test_no_current_makes_the_slope_of_an_izhikevich_cell_explode(dt):
    # Regular, bursting and chattering cells.
    c, d = np.repeat([[-65.0, -55, -50], [8, 4, 2]], 97, axis=1)
    neuron, currents = sim.Izhikevich(c=c, d=d), np.tile(np.linspace(6, 30, 97), 3)
    low, high = (driven(neuron, currents + change, 50_000, 0.02) for change in (-2, 2))
    true = (high - low) / 4
    ratios = jax.grad(lambda x: driven(neuron, x, round(1000 / dt), dt).sum())(currents) / true
    assert abs(np.log(ratios)).max() < np.log(3)


def test_a_leaky_integrator():
    trace = driven(sim.LI(tau=4, resistance=2), 50.0, 30, probe=sim.Trace)
    assert_close(trace[:, 0], 100 * (1 - np.exp(-np.arange(1, 31) / 40)))


def relayed(values, weights, neuron, steps=6, probe=sim.Trace, **options):
    source = sim.Population("source", len(weights), sim.Relay())
    target = sim.Population("target", weights.shape[1], neuron, {"jump": sim.Delta()})
    own, inputs = sim.Projection(source, target, weights, **options), [sim.Timed(source, values)]
    network = sim.Network([source, target], [own], inputs, dt=1, max_delay=4)
    return network.run(network.init(), steps, probe(target))[1]


def test_a_soft_reset_without_a_leak_keeps_the_excess():
    neuron = sim.LIF(tau=np.inf, rest=0, reset=0, threshold=1, soft_reset=True)
    assert_equal(relayed(np.ones(9), np.array([[0.625]]), neuron)[:, 0] * 8, [0, 5, 2, 7, 4, 1])


def test_a_relay_and_dense_weights_pass_gradients(rng):
    values, weights = np.float32(rng.random((5, 3)) < 0.5), np.float32([[0, 1], [2, 3], [4, 0]])
    got = jax.grad(lambda *x: relayed(*x, sim.LI(tau=np.inf))[-1].sum(), (0, 1))(values, weights)
    assert_close(got, jax.grad(lambda x, W: (x @ W).sum(), (0, 1))(values, weights))


def test_dense_delays_share_a_spike():
    options = {"delay": np.array([[1, 2.25, 4]]), "interpolate": True}
    trace = relayed(np.ones(1), np.ones((1, 3)), sim.LI(tau=np.inf), **options)
    assert_equal(
        np.diff(trace, axis=0).T, [[1, 0, 0, 0, 0], [0, 0.75, 0.25, 0, 0], [0, 0, 0, 1, 0]]
    )


def test_float_records_of_a_long_simulation():
    cells = sim.Population("cells", 40, sim.LIF())
    network = sim.Network([cells], inputs=[sim.Constant(cells, np.arange(40))])
    record = [[sim.Counts(cells, x), sim.Spikes(cells, x)] for x in (None, np.float32)]
    (counts, packed), floats = network.simulate(network.init(), 999, record, progress=False)[1]
    assert [x.dtype for x in floats] == [np.float32] * 2 and counts.any()
    assert_equal(floats[0], counts)
    assert_equal(floats[1], packed.unpack())


def test_a_long_gradient_takes_little_memory():
    cells = sim.Population("cells", 4000, sim.LIF(), {"g": sim.Conductance(tau=5, reversal=0)})
    W = jo.connect.fixed_outdegree(jax.random.key(0), (4000, 4000), 80)

    def loss(data, W):
        network = sim.Network([cells], [sim.Projection(cells, cells, W.with_data(data))])
        return network.run(network.init(), 10_000, sim.Counts(cells, float))[1].sum()

    compiled = jax.jit(jax.grad(loss)).lower(jnp.ones(W.nnz), W).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200e6


def differentiating(**options):
    total = lambda x: jax.tree.leaves(relayed(np.ones(3), x, sim.LIF(), **options))[0].sum() * 1.0
    return lambda: jax.grad(total)(np.ones((1, 1)))


with_delay = lambda delay, **x: relayed(
    np.ones(3), np.ones((1, 1)), sim.LI(), delay=delay, **x
).sum()
test_errors = raises_each(
    {
        TypeError: {
            "Counts records integers, which have no derivative; give it dtype": differentiating(
                probe=sim.Counts
            ),
            "Spikes records integers, which have no derivative; give it dtype": differentiating(
                probe=sim.Spikes
            ),
            "steps must be concrete for a derivative": lambda: jax.jit(
                lambda n: differentiating(steps=n, probe=partial(sim.Counts, dtype=float))()
            )(3),
            "interpolate=True": lambda: jax.grad(with_delay)(2.0),
            "interpolate needs a delay": lambda: with_delay(None, interpolate=True),
            "dtype must be a float type": lambda: sim.Counts(sim.Group("a", 0, 1), int),
            "soft_reset must be True or False": lambda: sim.LIF(soft_reset=1),
        },
        ValueError: {"must be from 1 to 4": lambda: with_delay(0.9, interpolate=True)},
    }
)


def test_the_second_order_through_chunks(rng, monkeypatch):
    cells = sim.Population("cells", 5, sim.LIF(tau=10, rest=0, reset=0, threshold=1))
    weights, drive = np.float32(rng.normal(size=(5, 5))), sim.Constant(cells, np.linspace(3, 6, 5))

    def loss(is_run, gain):
        network = sim.Network(
            [cells], [sim.Projection(cells, cells, gain * weights)], [drive], dt=1
        )
        if is_run:
            return jnp.sin(network.run(network.init(), 8, sim.Trace(cells))[1]).sum()
        state, total = network.init(), 0
        for _ in range(8):
            state, _ = network.step(state)
            total += jnp.sin(state.variables["cells"]["v"]).sum()
        return total

    monkeypatch.setattr("jax_ops._sim.gradient._chunk", lambda *_: 4)
    second = lambda is_run: jax.jit(jax.grad(jax.grad(partial(loss, is_run))))(0.3)
    with where_scans_keep_custom_derivatives():
        assert_close(second(True), second(False), 1e-3)
