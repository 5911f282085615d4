"""Networks whose neurons need not meet in every step, and those whose weights are not stored."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import sim
from tests.sim.networks import (
    all_spikes,
    assert_identical,
    expected_of,
    scanned,
    summers,
    unpacked,
    whole_matrix,
)
from tests.support import assert_close, assert_equal, raises_each


def delayed(rng, least, size=150, period=6):
    """Neurons fire several times in a window. Some rows are long, and some empty."""
    (a, drive), (b, other) = summers(rng, "a", size, period), summers(rng, "b", 37, period)
    projections = []
    for source, target in (a, a), (a[5:-3], b[2:]), (b, a[1:]):
        lengths = np.where(
            rng.random(source.size) < 3 / source.size, 700, rng.poisson(3, source.size)
        )
        W = whole_matrix(rng, lengths, target.size)
        delays = least if target.size == 35 else rng.integers(least, 2 * least, W.nnz)
        projections.append(sim.Projection(source, target, W, delay_steps=delays))
    return sim.Network([a, b], projections, [drive, other])


@pytest.mark.parametrize(
    ("least", "size"), [(2, 150), (3, 5000), (8, 150), (70, 150), (8, 150_000)]
)
def test_any_least_delay_equals_numpy(rng, least, size):
    network, steps = delayed(rng, least, size), 3 * least + 31
    record = all_spikes(network), sim.Trace(network.populations[1], every=steps)
    state, (spikes, trace) = network.run(network.init(), steps, record)
    rasters, v = expected_of(network, steps)
    assert_identical(unpacked(spikes), rasters)
    assert_equal(state.variables["a"]["v"], v["a"])
    assert_equal(trace[0], v["b"])


def noisy(rng, W, delay_steps, size=300):
    cells = sim.Population("cells", size, sim.LIF(tau=5, refractory=0.3))
    source = sim.SpikeSource("source", 3, rng.uniform(0, 8, 40), rng.integers(3, size=40))
    projections = [sim.Projection(cells[20:], cells[:-7], W, delay_steps=delay_steps)]
    projections.append(sim.Projection(source, cells, rng.normal(size=(3, size)), delay_steps=9))
    drive = sim.Poisson(cells, np.where(np.arange(size) % 200 < 70, 9000, 0), 2)
    return sim.Network([cells, source], projections, [drive], max_delay=1.5)


def random_weights(rng, shape=(280, 293)):
    W = jo.connect.fixed_outdegree(jax.random.key(0), shape, 40)
    return W.with_data(rng.normal(0.3, 1, W.nnz) * 10.0 ** rng.integers(-9, 1, W.nnz))


@pytest.mark.parametrize("has_source", [False, True])
@pytest.mark.many_launches
def test_a_run_gives_the_same_bits_in_single_steps(rng, has_source):
    network = noisy(rng, random_weights(rng), 7)
    if not has_source:
        network = network.replace(
            populations=network.populations[:1], projections=network.projections[:1]
        )
    state, probe = network.init(jax.random.key(0)), sim.Counts(network.populations[0])
    whole, counts = network.run(state, 90, probe)
    assert counts.sum() > 100
    for steps in [1] * 20 + [5, 2, 63]:
        state, _ = network.run(state, steps, probe)
    assert_identical(state, whole)


def test_each_trial_has_its_own_least_delay(rng):
    network = delayed(rng, 5).replace(max_delay=1.5)

    def counts(delay):
        first, second, third = network.projections
        own = network.replace(projections=[first, second.replace(delay_steps=delay), third])
        return own.run(own.init(), 60, sim.Counts(own.populations[1]))[1]

    delays = 4, 1, 15, 2
    assert_equal(jax.vmap(counts)(np.array(delays)), np.stack(list(map(counts, delays))))


KINDS = {
    "procedural": lambda rng: jo.Procedural(jax.random.key(3), (280, 293), 1500, (-0.03, 0.04)),
    "short and shared": lambda rng: jo.Procedural(jax.random.key(3), (280, 293), 9, 0.5),
    "low rank": lambda rng: jo.LowRank(
        random_weights(rng), rng.random((280, 3)), rng.normal(size=(293, 3))
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("delay_steps", [1, 6])
def test_weights_that_are_not_stored_act_as_stored_ones(x64, kind, delay_steps):
    def outcome(W, advance):
        network = noisy(np.random.default_rng(0), W, delay_steps).replace(dtype=np.float64)
        state = advance(network, network.init(jax.random.key(0)))[0]
        return state.variables["cells"], state.pending["cells"]

    W, run = KINDS[kind](np.random.default_rng(1)), lambda network, state: network.run(state, 80)
    expected = outcome(W.tocsr(), run)
    assert np.count_nonzero(expected[1]["delta"]) > 50
    assert_close(outcome(W, run), expected, 1e-11)
    assert_close(outcome(W, lambda *x: scanned(*x, 80)), expected, 1e-11)


@pytest.mark.parametrize("kind", ["short and shared", "low rank"])
def test_their_parameters_have_derivatives(x64, kind):
    W = KINDS[kind](np.random.default_rng(1))
    leaves, tree = jax.tree.flatten(W)

    def loss(store, scale):
        own = tree.unflatten(
            x * scale if jnp.issubdtype(x.dtype, jnp.floating) else x for x in leaves
        )
        network = noisy(np.random.default_rng(0), store(own), 3).replace(dtype=np.float64)
        return network.run(network.init(jax.random.key(0)), 40)[0].variables["cells"]["v"].sum()

    got, expected = (jax.grad(loss, 1)(store, 1.0) for store in (lambda x: x, lambda x: x.tocsr()))
    assert got == pytest.approx(float(expected), rel=1e-9) and abs(expected) > 1


def test_ten_billion_synapses_take_little_memory():
    cells = sim.Population("cells", 10**6, sim.LIF())
    W = jo.Procedural(jax.random.key(0), (10**6, 10**6), 10_000, (-0.25, 0.05))
    network = sim.Network([cells], [sim.Projection(cells, cells, W)])
    compiled = jax.jit(lambda x: x.run(x.init(), 100)[0]).lower(network).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 5e8


def projecting(W=None, source=slice(None), **options):
    cells = sim.Population("cells", 4, sim.LIF())
    return lambda: sim.Projection(cells[source], cells, W or PROCEDURAL, **options)


PROCEDURAL = jo.Procedural(jax.random.key(0), (4, 4), 2)
test_errors = raises_each(
    {
        TypeError: {
            "plasticity needs a weight for each entry": projecting(
                plasticity=sim.TripletSTDP(high=1)
            ),
            "must not be transposed": projecting(PROCEDURAL.T),
            "must join populations or slices": projecting(source=[3, 1, 2, 0]),
        },
        ValueError: {"a Procedural has one delay, got shape": projecting(delay=np.ones(8))},
    }
)
