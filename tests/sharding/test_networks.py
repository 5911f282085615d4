"""A network on four devices, against the same network on one."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from examples import coba_sim
from jax_ops import sim
from jax_ops._sim.shards.exchange import exchanged
from jax_ops._sim.shards.ranges import Ranges
from tests.sharding.meshes import each_axis_type, mesh_of
from tests.sim import networks
from tests.sim.test_rules import Drifting, built, drawn
from tests.sim.test_small_rules import Unreliable
from tests.support import assert_equal, raises_each

KEY = jax.random.key(0)


def assert_same(got, expected, tolerance=1e-11):
    """A state's leaves are compared as a pickle has them."""

    def leaves(tree):
        tree = pickle.loads(pickle.dumps(tree))
        is_state = lambda x: isinstance(x, sim.State)
        kept = lambda x: x._changed(remainder=None, lazy=None) if is_state(x) else x
        return jax.tree.leaves_with_path(jax.tree.map(kept, tree, is_leaf=is_state))

    for (path, a), (other, b) in zip(leaves(got), leaves(expected), strict=True):
        assert (path, a.shape, a.dtype) == (other, b.shape, b.dtype)
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=str(path))


def fixed(rng, dtype=np.float32):
    """With delays of five steps or more, and every kind of input, source and matrix."""
    synapses = {"kick": sim.Delta(), "slow": sim.Current(tau=rng.uniform(1, 3, 203))}
    a = sim.Population("a", 203, sim.LIF(tau=rng.uniform(5, 20, 203), refractory=1), synapses)
    b = sim.Population("b", 4000, sim.LIF(tau=5))
    tiny = sim.Population("tiny", 3, sim.Izhikevich())
    timed = sim.SpikeSource("timed", 9, rng.uniform(0, 9, 300), rng.integers(9, size=300))
    noisy = sim.PoissonSource("noisy", 13, rng.uniform(0, 9000, (4, 13)), hold=20)

    def joined(source, target, *synapse, **options):
        W = jo.CSR.fromdense(rng.normal(size=(source.size, target.size)).astype(dtype))
        if "delay" not in options:
            options["delay_steps"] = rng.integers(5, 12, W.nnz)
        return sim.Projection(source, target, W, *synapse, **options)

    projections = [
        joined(a[3:150], a[60:], "kick"),
        joined(b[rng.permutation(4000)[:70]], a[rng.permutation(203)[:50]], "slow"),
        joined(timed, tiny, delay=0.66, interpolate=True),
        joined(noisy, b[1990:2020]),
        joined(tiny, a, "kick", delay=0.5),
        sim.Projection(a, b[7:], jo.Procedural(KEY, (203, 3993), 40), delay_steps=6),
    ]
    inputs = [
        sim.Constant(a, rng.uniform(20, 90, 203)),
        sim.Poisson(b[5:], 9000, 0.5),
        sim.Noise(a[::2], 20, tau=2),
        sim.Timed(a[[9, 170, 4]], rng.uniform(0, 300, (30, 3)), hold=2),
        sim.Timed(tiny[1:], rng.uniform(0, 9, 70), "delta"),
        sim.Silence(a[50:56]),
    ]
    network = sim.Network([a, b, tiny, timed, noisy], projections, inputs, dtype=dtype)
    record = [sim.Spikes(a), sim.Spikes(b[990:3100]), sim.Counts(b), sim.Counts(noisy, float)]
    record += [sim.Trace(a[[200, 3, 101]], every=7), sim.Trace(tiny), sim.Spikes(timed, float)]
    return network, record


def test_a_run_gives_what_one_device_does_and_goes_on_there(rng, x64):
    network, record = fixed(rng, np.float64)
    sharded = network.shard(mesh_of(AxisType.Explicit, n=4), "n")
    first = network.init(KEY, values := {"a": {"v": rng.uniform(-65, -50, 203)}})
    assert_same(sharded.init(KEY, values), first)
    got, expected = sharded.run(first, 98, record), network.run(first, 98, record)
    assert_same(got, expected)
    assert all(np.any(x) for x in jax.tree.leaves(expected[1]))
    assert_same(network.run(got[0], 98, record), sharded.run(expected[0], 98, record))


@pytest.mark.parametrize("delay", [1, 40])
def test_float32_has_the_bits_of_one_cpu(delay):
    with jax.default_device(jax.devices("cpu")[0]):
        network, start = coba_sim.coba(KEY, 800)
        projections = [x.replace(delay_steps=delay) for x in network.projections]
        network = network.replace(projections=projections)
        first, (cells,) = network.init(values=start.variables), network.populations
        got = network.shard(mesh_of(n=4), "n").run(first, 1000, sim.Spikes(cells))
        assert_same(got, network.run(first, 1000, sim.Spikes(cells)), 0)
    assert got[1].unpack()[500:].sum() > 100


def test_plasticity_and_a_state_that_is_saved_on_four_devices(rng, x64):
    network, first = networks.everything(rng, np.float64)
    sharded = network.shard(mesh_of(n=4), "n")
    record = networks.all_spikes(network), sim.Weights("lif_to_lif", every=50)
    got, expected = sharded.run(first, 200, record), network.run(first, 200, record)
    assert_same(got, expected)
    assert np.mean(got[0].weights["lif_to_lif"] != first.weights["lif_to_lif"]) > 0.3
    later = network.run(expected[0], 200, record)
    assert_same(network.run(pickle.loads(pickle.dumps(got[0])), 200, record), later)
    assert_same(network.run(got[0], 200, record), later)
    assert_same(sharded.run(got[0], 200, record), later)


def learning(rule, size=30, **options):
    cells, rng = sim.Population("cells", size, sim.LIF(tau=3)), np.random.default_rng(0)
    W = jo.connect.fixed_outdegree(KEY, (size, size), 6)
    W = W.with_data(rng.uniform(0, 1, W.nnz))
    projection = sim.Projection(cells, cells, W, plasticity=rule, name="edges", **options)
    drive = sim.Constant(cells, rng.uniform(20, 60, size))
    return sim.Network([cells], [projection], [drive], dtype=jnp.result_type(float))


@pytest.mark.parametrize(
    "make",
    [
        lambda: learning(sim.GapJunctions()),
        lambda: learning(Unreliable(), delay_steps=np.arange(180) % 4 + 1),
        lambda: learning(
            sim.TsodyksMarkram(tau_recovery=9, release=np.linspace(0.1, 0.9, 180)), delay_steps=3
        ),
    ],
    ids=["a sum in each step", "random numbers", "a parameter for each entry"],
)
def test_rules(x64, make):
    sharded = (network := make()).shard(mesh_of(n=4), "n")
    assert_same(sharded.run(sharded.init(KEY), 100)[0], network.run(network.init(KEY), 100)[0])


@pytest.mark.parametrize("options", [{"by_entry": ["tau"], "graded": True}, {"kind": Drifting}])
def test_variables_on_edges_between_chosen_neurons(rng, x64, options):
    network, probes = built(drawn(rng, chosen=True, **options))
    sharded, values = network.shard(mesh_of(n=4), "n"), {"a_to_b": {"tag": 0.5}}
    state, expected = sharded.init(values=values), network.init(values=values)
    for _ in range(2):
        (state, got), (expected, records) = (
            sharded.run(state, 21, probes),
            network.run(expected, 21, probes),
        )
        assert_same((state, got), (expected, records))


STDP = sim.STDP(potentiation=0.05, depression=0.06, high=1)


@each_axis_type
def test_the_other_methods_under_a_mesh(x64, kind):
    network, mesh = learning(STDP, 32), mesh_of(kind, data=2, n=2)
    cells = network.populations[0]

    def outcomes(network):
        steps = lambda network, state: jax.lax.scan(
            lambda state, _: network.step(state, {"cells": jnp.arange(32.0)}), state, length=40
        )
        state, fired = jax.jit(steps)(network, network.init())
        other = network.frozen().replace(inputs=[sim.Constant(cells, 50)])
        return fired, other.simulate(state, 60, sim.Spikes(cells), progress=False)

    expected = outcomes(network)
    with jax.set_mesh(mesh):
        got = outcomes(network.shard(mesh, "n"))
    assert_same(got, expected)


def in_parts(W, asked):
    def connect(own):
        asked.append(own.start)
        part = jo.CSR.fromdense(W[:, own.start : own.stop])
        delays = 2 + np.asarray(part.rows) % 3
        return [sim.Projection(CELLS, own, part, delay_steps=delays, plasticity=STDP)]

    return connect


CELLS = sim.Population("cells", 10, sim.LIF(tau=3))
BARE = partial(sim.Network, [CELLS], inputs=[sim.Constant(CELLS, np.linspace(20, 60, 10))])


def test_each_device_builds_its_own_synapses(rng, x64):
    W, asked = rng.uniform(0, 1, (10, 10)) * (rng.random((10, 10)) < 0.5), []
    sharded = BARE(dtype=float).shard(mesh_of(n=4), "n", in_parts(W, asked))
    assert asked == [0, 4, 8, 9]
    whole = BARE(in_parts(W, [])(CELLS[:]), dtype=float)
    got, expected = (x.run(x.init(), 200, sim.Spikes(CELLS)) for x in (sharded, whole))
    assert_same(got[1], expected[1])
    order = np.argsort(np.asarray(whole.projections[0].W.indices) // 4, kind="stable")
    assert_same(got[0].weights, {k: x[order] for k, x in expected[0].weights.items()})


def test_a_device_holds_only_its_own_synapses():
    cells = sim.Population("cells", 400, sim.LIF())
    W = jo.CSR.fromdense(np.full((400, 400), 0.1, np.float32))
    network = sim.Network([cells], [sim.Projection(cells, cells, W, plasticity=STDP)])

    def on_one_device(devices):
        sharded = network.shard(mesh_of(n=devices), "n")
        arrays = [x for x in jax.tree.leaves((sharded, sharded.init())) if isinstance(x, jax.Array)]
        return sum(x.addressable_data(0).nbytes for x in arrays)

    assert on_one_device(4) < 0.26 * on_one_device(1)


@pytest.mark.parametrize(
    ("active", "expected", "sent"),
    [(3, 0, [33]), (20, 20, [129]), (20, 3, [33, 1025]), (300, 300, [1025])],
)
def test_traffic_follows_activity(rng, monkeypatch, active, expected, sent):
    words, lengths = np.zeros((4, 1024), np.uint32), []
    for row, count in zip(words, (0, active, 1, 2), strict=True):
        row[rng.permutation(1024)[:count]] = rng.integers(1, 2**32, count)
    gathered = Ranges.gathered

    def counting(ranges, own):
        note = lambda place: lengths.extend([len(own)] * (int(place) == 0))
        jax.debug.callback(note, ranges.place())
        return gathered(ranges, own)

    monkeypatch.setattr(Ranges, "gathered", counting)
    ranges = Ranges(mesh_of(n=4), "n")
    exchange = ranges.on_each(lambda x, most: exchanged(ranges, x[0], most), (P("n"), P()), P())
    assert_equal(jax.jit(exchange)(words, np.uint32(expected))[0], words)
    jax.effects_barrier()
    assert sorted(lengths) == sent


def sharded(network=None, connect=None):
    return (network or learning(STDP)).shard(mesh_of(n=2), "n", connect)


def slope(network):
    run = lambda v: network.run(network.init(values={"cells": {"v": v}}), 3, sim.Trace(CELLS))
    return jax.grad(lambda v: run(v)[1].sum())(0.0)


def halved(network):
    (projection,) = network.projections
    return network.replace(projections=[projection.replace(W=projection.W / 2)])


test_errors = raises_each(
    {
        TypeError: {
            "mesh must be a jax.sharding.Mesh": lambda: BARE().shard(jax.devices(), "n"),
            "shard needs a concrete network": lambda: jax.jit(sharded)(BARE()),
            "replace dt in the network": lambda: sharded().replace(dt=1),
            "tied to its devices": lambda: pickle.dumps(sharded()),
            "a sharded network has no derivative": lambda: slope(sharded(BARE())),
        },
        ValueError: {
            "started from others": lambda: sharded().run(halved(learning(STDP)).init(), 1),
            "state.variables": lambda: sharded().run(learning(STDP, 32).init(), 1),
            "returned a projection onto cells[0:10]": lambda: sharded(
                BARE(), lambda _: [sim.Projection(CELLS, CELLS, np.eye(10))]
            ),
            "the same projections for every range": lambda: sharded(
                BARE(), lambda own: [sim.Projection(own, own, np.eye(own.size))]
            ),
        },
    }
)
