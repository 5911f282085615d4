"""Rules on a few edges, against closed forms and known statistics."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import sim
from jax_ops._jax import threefry_2x32
from jax_ops._program.random import threefry_word
from tests.sim.networks import assert_identical, scanned, whole_matrix
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.many_launches


class Tiring(sim.Rule):
    tau: float

    def initial(self, edge, pre, post):
        pre.supply = sim.Decaying(self.tau, rest=1.0)

    def on_pre(self, edge, pre, post):
        pre.supply /= 2
        return edge.w * pre.supply


def test_a_slow_variable_returns_all_the_way_in_float32():
    source, cell = (
        sim.SpikeSource("source", 1, [0, 8000], [0, 0]),
        sim.Population("cell", 1, sim.LI(tau=np.inf)),
    )
    rule = Tiring(tau=800)
    network = sim.Network(
        [source, cell], [sim.Projection(source, cell, np.ones((1, 1)), plasticity=rule)]
    )
    v = network.run(network.init(), 80_002)[0].variables["cell"]["v"]
    assert_close(v, np.array([0.5 + 0.5 * (1 - 0.5 * np.exp(-10))]), 3e-7)


def test_a_bad_traced_matrix_spoils_a_step():
    source, cells = sim.SpikeSource("a", 2, [0], [0]), sim.Population("b", 2, sim.LI())
    sink, rule = sim.SpikeSource("c", 2, [], []), sim.STDP(potentiation=1, depression=1, high=9)

    def stepped(indptr):
        W = jo.CSR((np.ones(2, np.float32), np.arange(2), indptr), shape=(2, 2))
        links = [sim.Projection(source, target, W, plasticity=rule) for target in (cells, sink)]
        network = sim.Network([source, cells, sink], links)
        state = network.step(network.step(network.init())[0])[0]
        return state.variables["b"]["v"], state.weights["a_to_c"]

    good, bad = np.swapaxes(jax.vmap(stepped)(np.int32([[0, 1, 2], [0, 2, 1]])), 0, 1)
    assert_equal(good, [[1, 0], [1, 1]])
    assert np.isnan(bad).all()


class Unreliable(sim.Rule):
    def initial(self, edge, pre, post):
        edge.successes = edge.walk = 0.0

    def on_pre(self, edge, pre, post):
        is_released = edge.clock.uniform() < 0.3
        edge.successes += is_released
        return edge.w * is_released

    def on_step(self, edge, pre, post):
        edge.walk += edge.clock.normal() - edge.clock.normal()


def test_each_edge_draws_its_own_numbers_in_each_step():
    source, cells = (
        sim.Population("source", 40, sim.Relay()),
        sim.Population("cells", 50, sim.LI(tau=np.inf)),
    )
    links = [
        sim.Projection(source, cells, np.ones((40, 50)), plasticity=Unreliable(), name=x)
        for x in "ab"
    ]
    network = sim.Network([source, cells], links, [sim.Constant(source, 1)])
    start = network.init(jax.random.key(0)).replace(step=jnp.int32(-30))
    state = network.run(start, 100)[0]
    assert_identical(network.run(network.run(start, 45)[0], 55)[0], state)
    stepped = jax.lax.scan(lambda state, _: network.step(state), start, length=100)[0]
    assert_close((stepped.edges, stepped.variables), (state.edges, state.variables), 1e-4)
    samples = np.array(jax.tree.leaves(state.edges))
    # Each bound is about four standard errors.
    np.testing.assert_allclose(samples.mean(1), [30, 0, 30, 0], atol=1.3)
    np.testing.assert_allclose(samples.var(1), [21, 200, 21, 200], rtol=0.13)
    assert abs(np.corrcoef(samples) - np.eye(4)).max() < 0.09


def test_the_words_of_edges_are_those_of_threefry(rng):
    key, counters = (
        rng.integers(2**32, size=2, dtype=np.uint32),
        rng.integers(2**32, size=(2, 9), dtype=np.uint32),
    )
    assert_identical(
        threefry_word(jnp.asarray(key), *jnp.asarray(counters)), threefry_2x32(key, counters)[0]
    )


def test_a_faint_reward_still_moves_a_float32_weight():
    source, cell = sim.SpikeSource("source", 1, [], []), sim.Population("cell", 1, sim.LI(rest=1))
    rule = sim.RewardSTDP(potentiation=0, depression=0, high=2, tau_eligibility=1e9, signal="v")
    network = sim.Network(
        [source, cell], [sim.Projection(source, cell, np.ones((1, 1)), plasticity=rule, name="a")]
    )
    state = network.init(values={"a": {"eligibility": 1e-7}})
    stepped = jax.lax.scan(lambda state, _: network.step(state), state, length=10_000)[0]
    for after in network.run(state, 10_000)[0], stepped:
        assert_close(after.weights["a"], np.array([1.0001]), 2e-7)


@pytest.mark.parametrize("entries", [0, 1])
def test_projections_may_be_tiny_and_end_on_a_source(entries):
    source, target = (sim.SpikeSource(name, 2, [time], [1]) for name, time in (("a", 0), ("b", 1)))
    W = jo.CSR((np.ones(entries), np.ones(entries, int), [0, 0, entries]), shape=(2, 2))
    rule = sim.STDP(potentiation=np.full(entries, 2.0), depression=0, high=9, tau_pre=1)
    links = [
        sim.Projection(source, target, W, delay_steps=np.full(entries, 6), plasticity=rule),
        sim.Projection(source, target, W, plasticity=Tiring(tau=1), name="idle"),
    ]
    network, expected = sim.Network([source, target], links), np.full(entries, 1 + 2 * np.exp(-0.5))
    assert_close(network.run(network.init(), 20, sim.Weights(links[0], 10))[1][-1], expected)
    state = jax.lax.scan(lambda state, _: network.step(state), network.init(), length=20)[0]
    assert_close(state.weights["a_to_b"], expected)


@pytest.mark.parametrize("release", [0.6, 1.0])
def test_spikes_that_share_a_step_deplete_in_turn(release):
    source = sim.SpikeSource("source", 2, [0, 0, 0, 0.1, 0, 0.1, 0.2, 0.3], [0] * 4 + [1] * 4)
    cells = sim.Population("cells", 2, sim.LI(tau=np.inf))
    rule = sim.TsodyksMarkram(release=release, tau_recovery=1e9)
    network = sim.Network(
        [source, cells], [sim.Projection(source, cells, np.eye(2), plasticity=rule)]
    )
    stepped = jax.lax.scan(lambda state, _: network.step(state), network.init(), length=6)[0]
    for state in network.run(network.init(), 6)[0], stepped:
        assert_close(state.variables["cells"]["v"], np.full(2, 1 - (1 - release) ** 4), 1e-6)


@pytest.mark.parametrize("has_learning", [False, True])
def test_a_rule_that_needs_only_its_sources_takes_rows_of_any_length(rng, x64, has_learning):
    class Tiring(sim.Rule):
        def on_pre(self, edge, pre, post):
            edge.w *= 0.5
            return edge.w

    cells = sim.Population("cells", 1500, sim.LIF(tau=2))
    W = whole_matrix(rng, np.where(np.arange(1500) % 400, 5, 3000), 1500)
    projections = [sim.Projection(cells, cells, W, plasticity=Tiring(), name="tiring")]
    projections += [
        sim.Projection(cells, cells, W.with_data(0.01), plasticity=sim.TripletSTDP(high=2))
    ] * has_learning
    network = sim.Network(
        [cells], projections, [sim.Constant(cells, np.linspace(30, 60, 1500))], dtype=np.float64
    )
    state, weights = network.run(network.init(), 40, sim.Weights("tiring", every=20))
    halfway, expected = (scanned(network, network.init(), steps)[0] for steps in (20, 40))
    assert_close(state.variables, expected.variables, 1e-9)
    assert_equal(weights, np.stack([halfway.weights["tiring"], expected.weights["tiring"]]))
    assert abs(weights[-1]).max() < 2
