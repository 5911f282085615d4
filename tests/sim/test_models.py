"""Neurons, synapses and inputs against their equations, and models that users write."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.stats

import jax_ops as jo
from jax_ops import sim
from tests.sim.networks import Summer, all_spikes, unpacked
from tests.support import assert_close, assert_equal


def traced(cells, inputs, steps, variable="v", **options):
    network = sim.Network([cells], inputs=inputs, **options)
    return network.run(network.init(jax.random.key(0)), steps, sim.Trace(cells, variable))[1]


def test_exact_lif_fires_at_the_closed_form_rate(rng, x64):
    tau, current, pause = rng.uniform(5, 30, 50), rng.uniform(16, 60, 50), rng.integers(1, 40, 50)
    cells = sim.Population("cells", 50, sim.LIF(tau=tau, refractory=0.1 * pause))
    network = sim.Network([cells], inputs=[sim.Constant(cells, current)], dtype=np.float64)
    raster = unpacked(network.run(network.init(), 3000, all_spikes(network))[1])["cells"]
    rise = np.ceil(tau * np.log(current / (current - 15)) / 0.1).astype(int)
    for spikes, first, period in zip(raster.T, rise - 1, rise + pause - 1, strict=True):
        assert_equal(np.flatnonzero(spikes), np.arange(first, 3000, period))


def test_a_current_gives_the_closed_form_potential_at_any_ratio_of_taus(x64):
    taus, t = np.array([0.01, 0.5, 10, 50]), 0.1 * np.arange(1, 201)[:, None]
    neuron = sim.LIF(tau=10, rest=0, threshold=np.inf, resistance=2)
    cells = sim.Population("cells", 4, neuron, {"i": sim.Current(tau=taus)})
    v = traced(cells, [sim.Timed(cells, [3.0], "i")], 200, dtype=np.float64)
    expected = 6 * taus / np.where(taus == 10, 1, taus - 10) * (np.exp(-t / taus) - np.exp(-t / 10))
    expected[:, 2:3] = 6 * t / 10 * np.exp(-t / 10)
    assert_close(v, expected, 1e-12)


def test_conductance_and_adaptation_follow_their_equations():
    neuron = sim.AdaptiveLIF(threshold=np.inf, tau_w=30, coupling=2)
    cells = sim.Population("cells", 1, neuron, {"g": sim.Conductance(tau=5, reversal=10)})
    v = traced(cells, [sim.Timed(cells, [4.0], "g"), sim.Constant(cells, 5)], 5000, dt=0.01)

    def slopes(t, y):
        v, w = y
        return (-65 - v + 4 * np.exp(-t / 5) * (10 - v) + 5 - w) / 20, (2 * (v + 65) - w) / 30

    times = 0.01 * np.arange(1, 5001)
    exact = scipy.integrate.solve_ivp(slopes, (0, 50), [-65, 0], t_eval=times, rtol=1e-9).y[0]
    assert np.ptp(exact) > 30
    np.testing.assert_allclose(v[:, 0], exact, atol=0.02)


def test_each_spike_adds_to_the_adaptation():
    cells = sim.Population("cells", 1, sim.AdaptiveLIF(tau_w=10, increment=3))
    w = traced(cells, [sim.Timed(cells, [0, 50.0, 0, 50.0], "delta")], 5, "w")
    decay = np.exp(-0.01)
    assert_close(w[:, 0], 3 * np.array([0, 1, decay, decay**2 + 1, decay**3 + decay]))


def test_izhikevich_cells_equal_numpy(x64):
    a, c, d = np.array([0.02, 0.02, 0.1]), np.array([-65, -50, -65.0]), np.array([8, 2, 2.0])
    cells = sim.Population("cells", 3, sim.Izhikevich(a=a, c=c, d=d))
    v, u, expected = c, 0.2 * c, []
    for _ in range(600):
        v, u = v + 0.1 * (0.04 * v**2 + 5 * v + 140 - u + 10), u + 0.1 * a * (0.2 * v - u)
        v, u = np.where(v > 30, c, v), u + d * (v > 30)
        expected.append(v)
    assert (np.sum(np.array(expected) == c, axis=0) >= 2).all()
    assert_close(
        traced(cells, [sim.Constant(cells, 10)], 600, dtype=np.float64), np.array(expected)
    )


@pytest.mark.parametrize(("sharpness", "threshold"), [(2, -40.4), (0.5, 20)])
def test_adex_fires_when_its_equations_do(sharpness, threshold):
    cells = sim.Population("cells", 1, sim.AdEx(sharpness=sharpness, threshold=threshold))
    network = sim.Network([cells], inputs=[sim.Constant(cells, 1000)], dt=0.002)
    spikes = network.run(network.init(), 50_000, sim.Spikes(cells, dtype=float))[1]

    def slopes(t, y):
        v, w = y
        upstroke = sharpness * np.exp(min((v + 50.4) / sharpness, 20))
        return (30 * (-70.6 - v + upstroke) - w + 1000) / 281, (4 * (v + 70.6) - w) / 144

    fires, times, w = lambda t, y: y[0] - threshold, [0], 0
    fires.terminal = True
    while (
        found := scipy.integrate.solve_ivp(
            slopes, (times[-1], 100), [-70.6, w], events=fires, rtol=1e-8
        )
    ).status:
        times, w = [*times, found.t[-1]], found.y[1, -1] + 80.5
    assert len(times) > 4
    np.testing.assert_allclose(0.002 * np.flatnonzero(spikes), times[1:], atol=0.1)


class Rotor(sim.Neuron):
    def initial(self):
        return {"v": 1.0, "w": 0.0, "kept": 7.0}

    def update(self, state, drive, clock):
        return clock.runge_kutta(lambda x: {"v": -x["w"], "w": x["v"]}, state), False


def test_runge_kutta_is_of_the_fourth_order(x64):
    cells, errors = sim.Population("cells", 1, Rotor()), []
    for dt in 0.1, 0.05:
        v = traced(cells, [], round(5 / dt), dt=dt, dtype=np.float64)
        errors.append(abs(v[-1, 0] - np.cos(5)))
    assert errors[0] < 1e-5
    assert errors[0] / errors[1] == pytest.approx(16, rel=0.1)
    assert_equal(traced(cells, [], 2, "kept"), [[7], [7]])


class Gate(sim.Neuron):
    rate: float

    def initial(self):
        return {"v": 1.0, "g": 0.0}

    def update(self, state, drive, clock):
        slopes = lambda x: {"v": 3 - self.rate * x["g"] * x["v"], "g": 10}
        return clock.exponential_euler(slopes, state), False


def test_exponential_euler_holds_the_other_variables_and_is_stable(x64):
    rate, expected = np.array([0.1, 1, 1e4]), [np.full(3, 1.3)]
    for g in range(1, 9):
        goal = 3 / (rate * g)
        expected.append(goal + (expected[-1] - goal) * np.exp(-0.1 * rate * g))
    cells = sim.Population("cells", 3, Gate(rate=rate))
    assert_close(traced(cells, [], 9, dtype=np.float64), np.array(expected), 1e-12)
    with pytest.raises(TypeError, match=r"some of \['v'\], got \['u'\]"):
        sim.Clock(0.1, "exact").exponential_euler(lambda x: {"u": 0.0}, {"v": 0.0})


def test_timed_rows_are_held_from_their_start(rng):
    cells = sim.Population("cells", 300, Summer(threshold=np.inf))
    values = rng.integers(9, size=(4, 200))
    inputs = [
        sim.Timed(cells[70:270], values, hold=3, start=2),
        sim.Timed(cells[:5], [1, 2, 3], "delta", start=-1),
        sim.Timed(cells, np.zeros((0, 300))),
    ]
    expected = np.zeros((20, 300))
    expected[2:14, 70:270], expected[:2, :5] = values.repeat(3, axis=0), [[2], [3]]
    assert_equal(traced(cells, inputs, 20), expected.cumsum(0))


def test_poisson_events_have_their_distribution_and_are_independent():
    means = np.repeat([0, 0.003, 1.3, 64], 500)
    cells = sim.Population("cells", 2000, Summer(threshold=np.inf))
    v = traced(cells, [sim.Poisson(cells, means * 1e4)], 400)
    events = np.diff(v, axis=0, prepend=0).reshape(400, 4, 500)
    assert not events[:, 0].any()
    for counts, mean in zip(events.transpose(1, 0, 2)[1:], means[500::500], strict=True):
        ks = np.arange(130)
        seen = np.searchsorted(np.sort(counts, axis=None), ks, side="right") / counts.size
        chances = scipy.stats.poisson.cdf(ks, mean)
        assert (
            abs(seen - chances) <= 4.5 * np.sqrt(chances * (1 - chances) / counts.size) + 1e-5
        ).all()
    x = events[:, 2]
    for a, b in (x[1:], x[:-1]), (x[:, 1:], x[:, :-1]):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01


def test_inputs_populations_and_keys_draw_their_own_events():
    a, b = (sim.Population(name, 500, Summer(threshold=np.inf)) for name in "ab")
    inputs = [sim.Poisson(a, 1e4), sim.Poisson(a, 1e4, weight=1000), sim.Poisson(b, 1e4)]
    network, draws = sim.Network([a, b], inputs=inputs), []
    for seed in 0, 1:
        variables = network.run(network.init(jax.random.key(seed)), 10)[0].variables
        draws += [*np.divmod(variables["a"]["v"], 1000), variables["b"]["v"]]
    assert abs(np.corrcoef(draws) - np.eye(6)).max() < 0.2


def formulas(xp, x, y):
    return [
        xp.sin(x) * xp.cos(y) + xp.tanh(-x),
        xp.exp(x) / xp.sqrt(y) - xp.expm1(x / 9),
        xp.log(y) + xp.log1p(abs(x)) + y**x,
        x**3 + y**-2 + xp.square(x) + xp.floor(x) + xp.sign(x),
        xp.clip(x, -1, y) + xp.minimum(x, 0.5) - xp.maximum(x, y),
        xp.where((x > 0) & ~(y <= 1) | (x < -1) ^ (y >= 2), x, y),
        (x != y) * 1.0 + (x == x) + x.astype(bool),
    ]


class Calculator(sim.Neuron):
    def initial(self):
        return dict.fromkeys(["x", "y", *"0123456"], 0.0)

    def update(self, state, drive, clock):
        results = {str(k): z for k, z in enumerate(formulas(jnp, state["x"], state["y"]))}
        return {"x": state["y"], "y": state["x"], **results}, jax.nn.sigmoid(state["x"]) > 0.7


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_a_custom_model_compiles_to_what_numpy_computes(rng, x64, dtype, tolerance):
    x, y = rng.uniform(-2, 2, 300).astype(dtype), rng.uniform(0.2, 3, 300).astype(dtype)
    x[:2] = 0, y[1]
    cells = sim.Population("cells", 300, Calculator())
    network = sim.Network([cells], dtype=dtype)
    state, counts = network.run(
        network.init(values={"cells": {"x": x, "y": y}}), 1, sim.Counts(cells)
    )
    expected = dict(zip("0123456", formulas(np, np.float64(x), np.float64(y)), strict=True))
    assert_close(state.variables["cells"], expected | {"x": y, "y": x}, tolerance)
    assert_equal(counts, x > np.log(0.7 / 0.3))


def test_a_synapse_that_is_replaced_in_its_dict_takes_effect():
    cells = sim.Population("cells", 1, sim.LIF(), {"in": sim.Current(tau=1)})
    network = sim.Network([cells])
    for tau in 1, 5:
        cells.synapses["in"] = sim.Current(tau=tau)
        state, _ = network.run(network.init(values={"cells": {"in": 1}}), 10)
        assert_close(state.variables["cells"]["in"], np.exp([-1 / tau]))


def test_step_takes_a_model_that_run_cannot_compile():
    class Unusual(sim.Neuron):
        def initial(self):
            return {"v": 0.5}

        def update(self, state, drive, clock):
            return {"v": jax.scipy.special.gammaln(state["v"] + drive.current + 2)}, False

    network = sim.Network([sim.Population("cells", 1, Unusual())])
    with pytest.raises(NotImplementedError, match=r"lgamma at test_models.py:\d+.*, which Unusual"):
        network.run(network.init(), 1)
    state, _ = network.step(network.init(), {"cells": 0.5})
    assert_close(state.variables["cells"]["v"], np.log([2]))


@pytest.mark.many_launches
def test_step_has_the_gradient_of_a_dense_network(rng):
    W, drive = rng.normal(0, 0.4, (2, 12, 12)).astype(np.float32)

    def ours(data, tau):
        neuron = sim.LIF(tau=tau, rest=0, threshold=1, reset=0)
        cells = sim.Population("cells", 12, neuron, method="euler")
        links = sim.Projection(cells, cells, jo.CSR.fromdense(W).with_data(data))
        network = sim.Network([cells], [links], [sim.Timed(cells, 2 + drive)], dt=1)
        _, fired = jax.lax.scan(lambda state, _: network.step(state), network.init(), length=12)
        return fired["cells"].sum()

    def dense(data, tau):
        v, fired, total = jnp.zeros(12), jnp.zeros(12), 0
        for current in 2 + drive:
            v = v + (current - v) / tau + fired @ data.reshape(12, 12)
            fired = jo.spike(v - 1, "superspike")
            v, total = jnp.where(fired > 0, 0, v), total + fired.sum()
        return total

    got, expected = (jax.jit(jax.grad(f, (0, 1)))(W.ravel(), 3.0) for f in (ours, dense))
    assert np.count_nonzero(expected[0]) > 100
    assert_close(got, expected, 1e-4)
