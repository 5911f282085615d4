"""Noise that is drawn in the kernel, against its statistics."""

import pickle

import jax
import numpy as np
import pytest
import scipy.stats

from jax_ops import sim
from tests.support import assert_close, assert_equal, raises_each


class Meter(sim.Neuron):
    def initial(self):
        return {"v": 0.0}

    def update(self, state, drive, clock):
        return {"v": drive.current}, False


class Dice(sim.Neuron):
    def initial(self):
        return {"a": 0.0, "b": 0.0, "u": 0.0, "rolls": 0}

    def update(self, state, drive, clock):
        drawn = {"a": clock.normal(), "b": clock.normal(), "u": clock.uniform()}
        return drawn | {"rolls": state["rolls"] + 1}, False


def traces(network, steps, *probes, seed=0):
    return np.array(network.run(network.init(jax.random.key(seed)), steps, probes)[1], np.float64)


def assert_independent(rows):
    rows = np.reshape(rows, (len(rows), -1))
    assert abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4.5 / rows.shape[1] ** 0.5


def test_a_model_draws_for_each_call_neuron_step_population_and_key():
    one, two = (sim.Population(name, 501, Dice()) for name in ("one", "two"))
    network, probes = sim.Network([one, two]), [sim.Trace(one, name) for name in "abu"]
    a, b, u, other = traces(network, 400, *probes, sim.Trace(two, "a"))
    for x, name in (a, "norm"), (b, "norm"), (u, "uniform"):
        assert scipy.stats.kstest(x.ravel(), name).pvalue > 1e-3
    assert 4 < abs(a).max() < 6
    assert_independent([a, b, u, other, traces(network, 400, probes[0], seed=1)[0]])
    assert_independent([a[1:, 1:], a[:-1, 1:], a[1:, :-1]])


@pytest.mark.parametrize("dt", [1, 0.1, 0.02])
@pytest.mark.parametrize("tau", [None, 0.05, 0.5, 20])
def test_the_mean_over_a_millisecond_is_the_same_at_any_step(dt, tau):
    cells = sim.Population("cells", 4000, Meter())
    network, steps = sim.Network([cells], inputs=[sim.Noise(cells, 3, tau)], dt=dt), round(1 / dt)
    means = traces(network, 2 * steps, sim.Trace(cells))[0].reshape(2, steps, -1).mean(1)
    if tau is None:
        expected = 9 * np.eye(2)
    else:
        lost = -np.expm1(-1 / tau)
        expected = 9 * np.where(np.eye(2), 2 * tau * (1 - tau * lost), (tau * lost) ** 2)
    assert abs(means @ means.T / 4000 - expected).max() < 4 * (2 / 4000) ** 0.5 * expected[0, 0]


@pytest.mark.parametrize("dt", [1, 0.02])
def test_a_membrane_in_white_noise_has_the_closed_form_variance(dt):
    cells = sim.Population("cells", 10_000, sim.LI(tau=5))
    network = sim.Network([cells], inputs=[sim.Noise(cells, 2)], dt=dt)
    v = network.run(network.init(jax.random.key(0)), network.steps(30))[0].variables["cells"]["v"]
    assert float(v.var()) == pytest.approx(2**2 / (2 * 5), rel=0.05)


def test_noises_on_slices_add_up_in_any_order():
    cells = sim.Population("cells", 30, Meter())
    inputs = [
        sim.Noise(cells[:10], np.arange(10), 0.3),
        sim.Noise(cells[5:20], 2),
        sim.Noise(cells[8:15], 4, np.full(7, 0.2)),
    ]
    got, again = (
        traces(sim.Network([cells], inputs=x, dt=0.01), 100_000, sim.Trace(cells))[0]
        for x in (inputs, inputs[::-1])
    )
    variance = np.pad(np.arange(10.0) ** 2, (0, 20))
    variance[5:20] += 2**2 / 0.01
    variance[8:15] += 4**2
    np.testing.assert_allclose(got.var(0), variance, rtol=0.08)
    assert_equal(got, again)


def mixed(sigma=30.0, tau=2.0, **options):
    cells, dice = sim.Population("cells", 70, sim.LI(tau=80)), sim.Population("dice", 3, Dice())
    inputs = [sim.Noise(cells, sigma, tau), sim.Noise(cells[3:], 5), sim.Poisson(cells, 500)]
    return sim.Network([cells, dice], inputs=inputs, **options)


@pytest.mark.many_launches
def test_step_and_a_split_run_draw_the_same_numbers():
    network = mixed()
    first = network.init(jax.random.key(0))
    whole, half = network.run(first, 50)[0], network.run(first, 21)[0]
    network, half = pickle.loads(pickle.dumps((network, half)))
    jax.tree.map(assert_equal, network.run(half, 29)[0].variables, whole.variables)
    stepped = jax.lax.fori_loop(0, 50, lambda _, state: network.step(state)[0], first)
    jax.tree.map(assert_close, stepped.variables, whole.variables)


@pytest.mark.many_launches
def test_derivatives_equal_finite_differences(x64):
    def loss(x):
        network = mixed(*x, dtype=np.float64)
        return network.run(network.init(jax.random.key(0)), 30)[0].variables["cells"]["v"].var()

    x = np.array([30, 2.0])
    expected = [(loss(x + d) - loss(x - d)) / 2e-5 for d in 1e-5 * np.eye(2)]
    np.testing.assert_allclose(jax.grad(loss)(x), expected, rtol=1e-6)


@pytest.mark.parametrize("bad", [(-1.0, 2.0), (np.inf, 2.0), (1.0, 0.0)])
def test_traced_parameters_out_of_range_give_nan(bad):
    def v(sigma, tau):
        network = mixed(sigma, tau)
        return network.run(network.init(jax.random.key(0)), 2)[0].variables["cells"]["v"]

    assert np.isnan(jax.jit(v)(*bad)).all()


def started(update, inputs=lambda cells: [], key=0, variable="v"):
    methods = {"initial": lambda self: {variable: 0.0}, "update": lambda self, *x: update(*x)}
    cells = sim.Population("cells", 2, type("Model", (sim.Neuron,), methods)())
    network = sim.Network([cells], inputs=inputs(cells))
    return network.init(None if key is None else jax.random.key(key))


def in_a_loop(state, drive, clock):
    return {"v": jax.lax.fori_loop(0, 3, lambda _, v: v + clock.normal(), state["v"])}, False


def drawing(state, drive, clock):
    return {"v": clock.uniform()}, False


CELLS = sim.Population("cells", 2, sim.LIF())
test_errors = raises_each(
    {
        TypeError: {
            "noise needs a key": lambda: started(drawing, key=None),
            "needs a key": lambda: sim.Network([CELLS], inputs=[sim.Noise(CELLS, 1)]).init(),
            "draw it in update itself": lambda: started(in_a_loop),
            "only the clock that a network gives": lambda: sim.Clock(0.1, "exact").normal(),
        },
        ValueError: {
            "must not be negative": lambda: sim.Noise(CELLS, -1),
            "tau is 0": lambda: sim.Noise(CELLS, 1, 0),
            "must have shape": lambda: sim.Noise(CELLS, [1, 2, 3]),
            "name of its Noise": lambda: started(
                lambda state, *_: (state, False), lambda x: [sim.Noise(x, 1, 1)], variable="noise"
            ),
        },
    }
)
