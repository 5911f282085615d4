"""Spikes that are given, and spikes that have a size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import sim
from jax_ops._sim.model.population import traits_of
from tests.sim.networks import assert_identical, whole_matrix
from tests.support import assert_close, assert_equal, raises_each

pytestmark = pytest.mark.many_launches


def by_run(network, state, steps):
    state, sizes = network.run(state, steps, sim.Spikes(network.populations[0], float))
    return state, sizes


def by_step(network, state, steps):
    state, fired = jax.lax.scan(lambda state, _: network.step(state), state, length=steps)
    return state, fired[network.populations[0].name]


each_way = pytest.mark.parametrize("advance", [by_run, by_step])


def into_a_sum(source, W, *inputs, **options):
    sums = sim.Population("sums", W.shape[1], sim.LI(tau=np.inf))
    return sim.Network([source, sums], [sim.Projection(source, sums, W)], inputs, **options)


class Quarter(sim.Neuron):
    def initial(self):
        return {}

    def update(self, state, drive, clock):
        return {}, 0.25


@each_way
def test_a_spike_delivers_its_size(advance):
    relay = sim.Population("source", 1, sim.Relay())
    for size, source, *inputs in (
        (0.25, relay.replace(neuron=Quarter())),
        (3, relay, sim.Constant(relay, 3)),
    ):
        network = into_a_sum(source, np.float32([[2, -1]]), *inputs)
        state, sizes = advance(network, network.init(), 2)
        assert_equal(state.variables["sums"]["v"], [2 * size, -size])
        assert_equal(sizes, [[size], [size]])


@pytest.mark.parametrize("length", [5, 700])
def test_sizes_multiply_rows_of_any_length(rng, length):
    relay, W = (
        sim.Population("source", 300, sim.Relay()),
        whole_matrix(rng, np.full(300, length), 90),
    )
    told = rng.choice([0, 0, -1, 0.25, 1, 3, 1000], (9, 300))
    network, sizes = into_a_sum(relay, W, sim.Timed(relay, told)), told.clip(0)
    probes = sim.Counts(relay[5:]), sim.Counts(relay, float), sim.Spikes(relay)
    state, (counts, totals, bits) = network.run(network.init(), 10, probes)
    assert_equal(state.variables["sums"]["v"], sizes.sum(0) @ np.float64(W.todense()))
    assert_equal(counts, np.ceil(sizes).sum(0)[5:])
    assert_equal(totals, sizes.sum(0))
    assert_equal(bits.unpack()[:9], sizes > 0)


def test_built_in_neurons_are_known_to_fire_spikes_of_one():
    neurons = (
        sim.LIF,
        sim.AdaptiveLIF,
        sim.AdEx,
        sim.Izhikevich,
        sim.HodgkinHuxley,
        sim.LI,
        sim.Relay,
    )
    populations = [sim.Population("cells", 1, kind()) for kind in neurons]
    graded = [traits_of(each, 0.1, np.dtype(np.float32)).is_graded for each in populations]
    assert graded == [False] * 6 + [True]


def test_counts_of_sizes_neither_wrap_nor_stall():
    relay = sim.Population("source", 2, sim.Relay())
    network = sim.Network([relay], inputs=[sim.Constant(relay, [1e6, 0.1])])
    record = sim.Counts(relay), sim.Counts(relay, float)
    for counts, totals in (
        f(network.init(), 100_000, record)[1] for f in (network.run, network.simulate)
    ):
        assert_equal(counts, [2**31 - 1, 100_000])
        assert_close(totals, np.array([1e11, 1e4]), 1e-6)


def test_the_derivative_in_a_size_is_the_weight():
    def total(size):
        relay = sim.Population("source", 1, sim.Relay())
        network = into_a_sum(relay, np.float32([[2]]), sim.Constant(relay, size))
        return network.run(network.init(), 4)[0].variables["sums"]["v"][0] ** 2

    assert_close(jax.value_and_grad(total)(0.5), (9.0, 36.0))


@each_way
@pytest.mark.parametrize("size", [7, 6000])
def test_listed_spikes_fire_in_the_nearest_step(rng, advance, size):
    times, ids = rng.uniform(0, 3, 20_000), rng.integers(size, size=20_000)
    times[:4], expected = [0, 0.05, 0.15, 1e6], np.zeros((40, size))
    np.add.at(
        expected, (np.floor(times * 10 + 0.5 + 1e-9).astype(int)[times < 4], ids[times < 4]), 1
    )
    network = sim.Network([sim.SpikeSource("source", size, times, ids)])
    state, first = advance(network, network.init(), 15)
    assert_equal(np.vstack([first, advance(network, state, 25)[1]]), expected)


@pytest.mark.parametrize("dt", [0.1, 0.03, 1 / 3])
def test_late_spikes_keep_their_steps_under_jit(dt):
    first = 1_999_999_011
    source = sim.SpikeSource("source", 3, (first + np.array([0.4, 1.6, 3])) * dt, [0, 1, 2])
    network = sim.Network([source], dt=dt)
    state = network.init().replace(step=jnp.int32(first))
    sizes = jax.jit(by_run, static_argnums=2)(network, state, 5)[1]
    assert_equal(np.argwhere(sizes), [[0, 0], [2, 1], [3, 2]])
    assert not by_run(network, state.replace(laps=jnp.int32(1)), 5)[1].any()


def test_a_batch_of_spike_lists_may_be_padded():
    def counts(times, ids):
        network = sim.Network([source := sim.SpikeSource("source", 2, times, ids)], dt=1)
        return network.run(network.init(), 5, sim.Counts(source))[1]

    times, ids = np.float32([[3, 1, 1], [9, 2, np.nan]]), np.int32([[0, 1, 1], [1, 0, -1]])
    assert_equal(jax.vmap(counts)(times, ids), [[1, 2], [1, 0]])
    with pytest.raises(Exception, match="the times of source must be"):
        jax.block_until_ready(jax.jit(counts)(-times[0], ids[0]))


def test_a_poisson_source_keeps_its_rate_when_spikes_share_a_step():
    source = sim.PoissonSource("source", 500, 1000)
    network = into_a_sum(source, np.ones((500, 1)), dt=1)
    state, counts = network.run(network.init(jax.random.key(0)), 1001, sim.Counts(source))
    # Each bound is about four standard errors.
    assert abs(counts.mean() - 1001) < 6 and abs(counts.var() / 1001 - 1) < 0.25
    assert abs(state.variables["sums"]["v"][0] / 500 - 1000) < 6


def test_a_poisson_rate_may_change_over_time():
    rates = np.array([[100], [0], [3000]]) * np.linspace(0.5, 1.5, 400)
    network = sim.Network([sim.PoissonSource("source", 400, rates, hold=50, start=10)])
    state = network.init(jax.random.key(0))
    sizes = np.asarray(by_run(network, state, 170)[1])
    assert_identical(np.asarray(by_step(network, state, 170)[1]), sizes)
    assert not sizes[:10].any() and not sizes[160:].any()
    got, expected = (
        sizes[10:160].reshape(3, 50, 2, 200).sum((1, 3)),
        rates.reshape(3, 2, 200).sum(2) / 200,
    )
    assert np.all(abs(got - expected) <= 4 * expected**0.5)


SOURCE, CELLS = sim.SpikeSource("source", 2, [1.0], [0]), sim.Population("cells", 2, sim.LIF())


def sizes_at(times):
    network = sim.Network([sim.SpikeSource("source", 2, times, [0])])
    return by_run(network, network.init(), 3)[1].sum()


test_errors = raises_each(
    {
        ValueError: {
            "times[0] is -1": lambda: sim.SpikeSource("s", 2, [-1], [0]),
            "ids[0] is 2": lambda: sim.SpikeSource("s", 2, [1], [2]),
            "must have the shape of ids": lambda: sim.SpikeSource("s", 2, [1, 2], [0]),
            "from 0 to 2000000000 steps": lambda: sizes_at([1e9]),
            "for a rate over time, give hold": lambda: sim.PoissonSource("s", 2, [1, 2, 3]),
            "at most 640000 Hz": lambda: sim.Network([sim.PoissonSource("s", 2, 1e6)]),
            "takes no input": lambda: sim.Network([SOURCE], inputs=[sim.Constant(SOURCE, 1)]),
            "does nothing": lambda: sim.Network(
                [SOURCE, CELLS], [sim.Projection(CELLS, SOURCE, np.eye(2))]
            ),
        },
        TypeError: {
            "needs a key": lambda: sim.Network([sim.PoissonSource("s", 2, 1)]).init(),
            "have no derivative": lambda: jax.grad(sizes_at)(jnp.array([0.1])),
        },
    }
)
