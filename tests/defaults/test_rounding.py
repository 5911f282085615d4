"""Rounding and range: of sums, of times, of integers and of the clock."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import sim
from tests.defaults.networks import delays_seen, either_way, fan, ran, received, row, stepped
from tests.sim.networks import Summer, assert_identical
from tests.support import assert_close, assert_equal


def test_wide_bounds_of_plasticity_cost_no_precision():
    weights, rule = np.float32([0.1, 0.3, 2]), sim.STDP(potentiation=0, depression=0, high=1e9)
    assert_equal(received(fan(row(weights), plasticity=rule), 2), weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_weights_of_all_sizes_arrive_exactly(x64, dtype):
    limits = np.finfo(dtype)
    weights = np.array([1e6, 0.1, 1e-3, 1e-6, -1e-30, limits.tiny, limits.max / 3, 0], dtype)
    for some in weights[:4], weights:
        assert_equal(received(fan(row(some), dtype=dtype), 2), some)


@either_way
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spoils_its_own_target(advance, bad):
    got = jax.jit(lambda w: received(fan(row(w)), 2, advance))(np.float32([bad, 0.1, 2]))
    assert_equal(got, np.float32([np.nan, 0.1, 2]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_crowded_sums_are_accurate_and_repeat(rng, x64, dtype):
    """Each target has a size of its own, and terms over twelve decades below that."""
    sizes = 10.0 ** rng.uniform(-12, 0, (3000, 24)) * 10.0 ** np.arange(-12, 12)
    dense = (sizes * rng.choice([-1, 1], sizes.shape)).astype(dtype)
    network = fan(jo.CSR.fromdense(dense), dtype=dtype)
    got, exact = received(network, 2), [math.fsum(column) for column in np.float64(dense.T)]
    assert (abs(got - np.array(exact)) <= 8 * np.finfo(dtype).eps * abs(dense).sum(0)).all()
    delayed = fan(network.projections[0].W, dtype=dtype, delay_steps=rng.integers(1, 7, dense.size))
    state = delayed.init()
    for _ in range(9):
        state = ran(delayed, state, 1)
    assert_identical(state, ran(delayed, delayed.init(), 9))


@either_way
def test_a_delay_has_the_same_steps_in_every_form(advance):
    W = row([1.0])
    for delay in 0.35, np.array([0.35]), jnp.float32(0.35), W.with_data([0.35]):
        assert delays_seen(fan(W, 0.1, delay=delay), advance) == [4]
    traced = jax.jit(lambda d: received(fan(W, 0.1, 0.35, delay=d), 20, advance))
    assert_equal(traced(0.35), [16])
    assert fan(W, 0.1).steps(0.35) == 4


@either_way
def test_half_steps_round_up(advance):
    assert delays_seen(fan(row(np.ones(4)), delay=[1.5, 2.5, 3.5, 4.5]), advance) == [2, 3, 4, 5]


@pytest.mark.parametrize("dt", ["0.1", "0.01", "0.025", "0.3"])
def test_every_half_step_rounds_up_as_it_is_written(dt):
    halves = np.array([float(Fraction(dt) * k / 2) for k in range(1, 4000)])
    network = fan(row(np.ones(len(halves))), float(dt), delay=halves)
    expected = np.arange(2, 4001) // 2
    assert_equal(received(network, 2000), 2000 - expected)
    assert list(map(network.steps, halves)) == expected.tolist()


def first_spikes(advance, neuron, current, dt, steps):
    cells = sim.Population("cells", np.size(current), neuron)
    network = sim.Network([cells], inputs=[sim.Constant(cells, current)], dt=dt)
    if advance is ran:
        raster = network.run(network.init(), steps, sim.Spikes(cells))[1].unpack()
    else:
        raster = jax.lax.scan(lambda s, _: network.step(s), network.init(), length=steps)[1][
            "cells"
        ]
    return [np.flatnonzero(spikes)[:3] for spikes in np.asarray(raster).T]


@either_way
def test_a_refractory_period_is_rounded_down(advance):
    neuron = sim.LIF(refractory=[2.4, 2.5, 2.7, 3.5, 3])
    spikes = first_spikes(advance, neuron, np.full(5, 1e4), 1, 20)
    assert [np.diff(x)[0] for x in spikes] == [2, 2, 2, 3, 3]


class Leaky(sim.Neuron):
    def initial(self):
        return {"v": -65.0}

    def update(self, state, drive, clock):
        v = state["v"] - clock.dt / 20 * (state["v"] + 65 - drive.current)
        return {"v": jnp.where(v > -50, -65.0, v)}, v > -50


@either_way
@pytest.mark.many_launches
@pytest.mark.parametrize(
    ("neuron", "tau", "current", "dt"),
    [
        (sim.LIF(), 20, 15.002, 0.01),
        (sim.LIF(), 20, 15.02, 0.001),
        (sim.AdaptiveLIF(tau=200), 200, 15.002, 0.1),
        (Leaky(), 20, 15.002, 0.01),
    ],
)
def test_fine_steps_do_not_stall_a_neuron(advance, neuron, tau, current, dt):
    expected = tau * np.log(current / (current - 15))
    (spikes,) = first_spikes(advance, neuron, current, dt, int(1.02 * expected / dt))
    assert spikes * dt == pytest.approx([expected], rel=0.002)


def test_a_slow_synapse_decays_at_its_rate_however_a_run_is_split():
    cells = sim.Population("cells", 1, sim.LIF(), {"slow": sim.Current(tau=1e5)})
    network = sim.Network([cells], dt=0.001)
    start = network.init(values={"cells": {"slow": 1.0}})
    state = ran(network, start, 50_000)
    assert 1 - state.variables["cells"]["slow"][0] == pytest.approx(-np.expm1(-5e-4), rel=1e-3)
    assert_identical(ran(network, ran(network, start, 12_345), 37_655), state)


def integer_formulas(n, x):
    return [
        n + 1,
        n * 65_537 - n**2,
        jnp.where(n > 2**24, -n, abs(n - 3)),
        jnp.clip(n, -5, 2**24 + 1) + jnp.sign(n) + jnp.minimum(n, 7) + (n == 2**24 + 1) + (x > 0),
    ]


def float_formulas(n, x):
    return [
        jnp.sign(x),
        x * (n < 0),
        (n >= 2**24) * x.dtype.type(1) * x,
        jnp.maximum(x, 0),
        n.astype(x.dtype),
    ]


class Mixed(sim.Neuron):
    def initial(self):
        return dict.fromkeys("nabcd", 0) | dict.fromkeys("xefghi", 0.0)

    def update(self, state, drive, clock):
        results = integer_formulas(state["n"], state["x"]) + float_formulas(state["n"], state["x"])
        return state | dict(zip("abcdefghi", results, strict=True)), False


@either_way
@pytest.mark.parametrize(("dtype", "has_x64"), [("f4", False), ("f4", True), ("f8", True)])
def test_integers_and_special_values_are_those_of_jax(advance, dtype, has_x64):
    integers = [0, -7, 2**24, 2**24 + 1, 2**31 - 1, -(2**31)]
    n, x = np.meshgrid(np.int32(integers), np.array([np.nan, np.inf, -np.inf, 0, -2.5], dtype))
    with jax.enable_x64(has_x64):
        n, x = jnp.asarray(n.ravel()), jnp.asarray(x.ravel())
        network = sim.Network([sim.Population("cells", n.size, Mixed())], dtype=dtype)
        state = network.init(values={"cells": {"n": n}})
        state = state.replace(variables={"cells": state.variables["cells"] | {"x": x}})
        got = advance(network, state, 1).variables["cells"]
        expected = jax.jit(lambda n, x: integer_formulas(n, x) + float_formulas(n, x))(n, x)
        assert_identical([got[name] for name in "abcdefghi"], expected)


def test_an_integer_variable_is_recorded_as_one():
    cells = sim.Population("cells", 1, Mixed())
    network = sim.Network([cells])
    state = network.init(values={"cells": {"n": 2**24}})
    for run in network.run, lambda *args: network.simulate(*args, progress=False):
        assert_identical(run(state, 1, sim.Trace(cells, "a"))[1], np.int32([[2**24 + 1]]))
    with pytest.raises(ValueError, match="n must be whole numbers"):
        network.init(values={"cells": {"n": 0.5}})


@either_way
@pytest.mark.parametrize("edge", [2**31, 2**32])
def test_the_clock_goes_on(advance, edge):
    cells, noisy = (sim.Population(name, 40, Summer(threshold=np.inf)) for name in ("a", "b"))
    inputs = [sim.Timed(cells[:1], np.ones(9)), sim.Poisson(noisy, 1e4)]
    network = sim.Network([cells, noisy], inputs=inputs)
    first = network.init(jax.random.key(0))
    late = first.replace(step=jnp.asarray(np.uint32(edge - 2).view(np.int32)))
    at_edge = advance(network, late, 2).replace(variables=first.variables)
    early, after = (advance(network, state, 5).variables for state in (first, at_edge))
    assert (early["a"]["v"][0], after["a"]["v"][0]) == (5, 0)
    assert np.mean(early["b"]["v"] != after["b"]["v"]) > 0.5
    assert_identical(after, stepped(network, at_edge, 5).variables)

    timed = [
        sim.Timed(cells[:1], [1.0, 2, 4], start=edge + 1),
        sim.Timed(cells[1:2], [1.0, 2], start=late),
        sim.Timed(cells[2:3], np.arange(9.0), hold=2**30),
    ]
    state = advance(network.replace(inputs=timed), late, 5)
    assert state.steps_run == edge + 3
    assert_equal(state.variables["a"]["v"][:3], [3, 3, 5 * edge // 2**30 - 2])
    _, v = network.replace(inputs=[sim.Constant(cells, 1)]).run(state, 7, sim.Trace(cells, every=7))
    assert v[0, 5] == 7 - (edge + 3) % 7


def test_accumulate_loses_no_small_terms(preparation):
    W = jo.CSR((np.float32(1e-4), np.zeros(10_000, int), np.arange(10_001)), shape=(10_000, 1))
    for add in jo.accumulate, jax.jit(jo.accumulate):
        assert_close(add(np.float32([1e4]), np.ones(10_000, bool), W), np.array([10_001]), 1e-7)


@pytest.mark.parametrize("form", [np.array, jnp.array])
def test_nan_passes_through_a_binary_layer(form):
    y = jo.binary_linear(form([[np.nan, 1.0], [1, 1]]), form([[1.0, 1], [1, -1], [np.nan, 1]]))
    assert_equal(y, [[np.nan] * 3, [2, 0, np.nan]])
