"""Rules of one's own, against a NumPy simulator in which each edge keeps everything for itself."""

import pickle
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from jax_ops import sim
from tests.sim.networks import assert_identical
from tests.support import assert_close, assert_equal, entry_rows, random_structure

DT, STEPS = 0.5, 48

pytestmark = pytest.mark.many_launches


class Puppet(sim.Neuron):
    """It fires what it is told, and keeps what it got from elsewhere."""

    def initial(self):
        return {"got": 0.0, "current": 0.0, "phase": 0.0}

    def update(self, state, drive, clock):
        told = drive.of("told").jump
        after = {"got": drive.jump - told, "current": drive.current, "phase": state["phase"] + 0.1}
        return after, self.spike(told)

    def spike(self, told):
        return told > 0


class GradedPuppet(Puppet):
    def spike(self, told):
        return told


class Tagging(sim.Rule):
    """With lazy variables on edges, and others at both ends, all of which reach the weight."""

    gain: float = 0.05
    tau: float = 4.0

    def initial(self, edge, pre, post):
        edge.tag, edge.first = sim.Decaying(2 * self.tau, rest=0.25), edge.w
        pre.supply, post.trace = sim.Decaying(self.tau, rest=1.0), sim.Decaying(3.0)

    def on_pre(self, edge, pre, post):
        pre.supply *= 0.7
        edge.tag += post.trace * pre.spike
        edge.w += self.gain * (edge.first - edge.tag * jnp.sin(pre.phase))
        return edge.w * pre.supply

    def on_post(self, edge, pre, post):
        edge.w -= self.gain * (pre.supply + post.trace + pre.spike) * edge.tag * jnp.cos(post.phase)
        post.trace += post.spike


class Drifting(Tagging):
    def on_step(self, edge, pre, post):
        term = edge.w * pre.supply * pre.phase
        edge.w += 0.01 * (edge.tag - post.trace)
        return term

    def drive(self, total, post):
        return sim.Drive(current=total * post.phase)


def in_numpy(c):
    """For each step, what targets got, their currents, and the edges' weights and tags."""
    pre, post = c.source_ids[entry_rows(c.indptr)], c.target_ids[c.indices]
    w, tag, supply, trace = c.weights.copy(), 0.25, np.ones(len(pre)), np.zeros(len(pre))
    got, currents = np.zeros((2, STEPS + 1, c.sizes[1]))
    weights, tags = [], []
    for step in range(STEPS):
        fired_in = step - (c.delays - 1) + 0 * pre
        if c.kind is Drifting:
            terms = w * supply * 0.1 * np.maximum(fired_in, 0)
            currents[step] = np.bincount(post, terms, c.sizes[1]) * 0.1 * step
            w = w + 0.01 * (tag - trace)
        tag = 0.25 + (tag - 0.25) * np.exp(-DT / (2 * c.tau)) + 0 * w
        supply, trace = 1 + (supply - 1) * np.exp(-DT / c.tau), trace * np.exp(-DT / 3)
        arriving, answer = c.told[0][fired_in, pre] * (fired_in >= 0), c.told[1][step, post]
        supply, tag = np.where(arriving, 0.7 * supply, supply), tag + trace * arriving
        w = w + (arriving != 0) * c.gain * (c.weights - tag * np.sin(0.1 * (fired_in + 1)))
        got[step + 1] = np.bincount(post, w * supply * arriving, c.sizes[1])
        w = w - (answer != 0) * c.gain * (supply + trace + arriving) * tag * np.cos(
            0.1 * step + 0.1
        )
        trace = trace + answer
        weights.append(w)
        tags.append(tag)
    return got[:-1], currents[:-1], np.array(weights), np.array(tags)


def drawn(
    rng,
    kind=Tagging,
    delays="each",
    by_entry=(),
    graded=False,
    chosen=False,
    sizes=(40, 30),
    length=9,
):
    c = SimpleNamespace(kind=kind, graded=graded, sizes=sizes)
    c.source_ids, c.target_ids = (
        rng.permutation(n)[: n - 9] if chosen else np.arange(3, n - 2) for n in sizes
    )
    lengths = rng.poisson(length, len(c.source_ids))
    c.indices, c.indptr = random_structure(rng, lengths, len(c.target_ids))
    count = len(c.indices)
    c.weights = rng.uniform(0, 1, count)
    c.delays = rng.integers(1, 14, count) if delays == "each" else delays
    c.gain = rng.uniform(0, 0.1, count) if "gain" in by_entry else 0.05
    c.tau = rng.uniform(2, 6, count) if "tau" in by_entry else 4.0
    c.told = [
        (rng.random((STEPS, n)) < 0.15) * (rng.choice([0.25, 1, 3], (STEPS, n)) if graded else 1.0)
        for n in sizes
    ]
    return c


def built(c, dtype=np.float64):
    synapses, neuron = (
        {"told": sim.Delta(), "in": sim.Delta()},
        GradedPuppet() if c.graded else Puppet(),
    )
    a, b = (
        sim.Population(name, n, neuron, synapses) for name, n in zip("ab", c.sizes, strict=True)
    )
    W = jo.CSR((c.weights, c.indices, c.indptr), shape=(len(c.source_ids), len(c.target_ids)))
    rule = c.kind(gain=c.gain, tau=c.tau)
    link = sim.Projection(
        a[c.source_ids], b[c.target_ids], W, "in", delay_steps=c.delays, plasticity=rule
    )
    inputs = [sim.Timed(cells, told, "told") for cells, told in zip((a, b), c.told, strict=True)]
    probes = (
        sim.Trace(b, "got"),
        sim.Trace(b, "current"),
        sim.Weights(link),
        sim.Weights(link, variable="tag"),
    )
    return sim.Network([a, b], [link], inputs, dt=DT, dtype=dtype), probes


def by_step(network, state, steps):
    def step(state, _):
        state = network.step(state)[0]
        own = state.variables["b"]
        return state, (
            own["got"],
            own["current"],
            state.weights["a_to_b"],
            state.edges["a_to_b"]["tag"],
        )

    return jax.lax.scan(step, state, length=steps)


VARIANTS = {
    "a delay for each": {},
    "no delay": {"delays": 1, "graded": True},
    "one delay": {"delays": 7, "chosen": True},
    "parameters by entry": {"by_entry": ["gain", "tau"], "graded": True, "chosen": True},
    "every step": {"kind": Drifting, "by_entry": ["gain"], "chosen": True},
    "every step, on edges": {"kind": Drifting, "by_entry": ["tau"], "delays": 1},
    "several threads": {"sizes": (700, 5200), "length": 40, "graded": True},
    "long rows and columns": {"kind": Drifting, "sizes": (20, 15), "length": 1500, "delays": 3},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_run_and_step_equal_numpy(rng, x64, variant):
    c = drawn(rng, **VARIANTS[variant])
    (network, probes), expected = built(c), in_numpy(c)
    assert_close(network.run(network.init(), STEPS, probes)[1], expected, 1e-9)
    assert_close(by_step(network, network.init(), STEPS)[1], expected, 1e-9)


@pytest.mark.parametrize("kind", [Tagging, Drifting])
def test_a_split_or_saved_run_gives_the_same_bits(rng, kind):
    network, _ = built(drawn(rng, kind, graded=True), np.float32)
    state = network.init()
    for steps in 1, 0, 7, 1, 20, 19:
        network, state = pickle.loads(pickle.dumps((network, network.run(state, steps)[0])))
    assert_identical(state, network.run(network.init(), STEPS)[0])


def test_run_and_step_take_turns_and_samples_follow_the_clock(rng, x64):
    c = drawn(rng)
    (network, _), (*_, weights, tags) = built(c), in_numpy(c)
    state = by_step(network, network.run(network.init(), 9)[0], 8)[0]
    record = sim.Weights("a_to_b", every=5), sim.Weights("a_to_b", 7, "tag")
    state, got = network.simulate(state, STEPS - 17, record, progress=False)
    assert_close(got, (weights[19::5], tags[20::7]), 1e-9)
    assert_close(state.edges["a_to_b"]["tag"], tags[-1], 1e-9)


def test_a_sweep_of_parameters_and_delays_equals_its_members(rng, x64):
    c = drawn(rng)
    gains, delays = np.array([0.01, 0.07]), rng.integers(1, 14, (2, len(c.indices)))
    network, probes = built(c)
    (link,) = network.projections

    def outcome(gain, delays):
        own = link.replace(plasticity=Tagging(gain=gain), delay_steps=delays)
        own = network.replace(projections=[own], max_delay=13 * DT)
        return own.run(own.init(), STEPS, probes)[1]

    results = jax.vmap(outcome)(gains, delays)
    for k in range(2):
        c.gain, c.delays = gains[k], delays[k]
        assert_close(jax.tree.map(lambda x: x[k], results), in_numpy(c), 1e-9)  # noqa: B023


@pytest.mark.parametrize("kind", [Tagging, Drifting])
def test_derivatives_equal_finite_differences_of_numpy(rng, x64, kind):
    c = drawn(rng, kind)
    mix = [rng.normal(size=x.shape) for x in in_numpy(c)]
    direction = rng.normal(size=len(c.weights))

    def changed(x):
        own = {"gain": c.gain + x[0], "tau": c.tau + x[1], "weights": c.weights + x[2] * direction}
        return SimpleNamespace(**vars(c) | own)

    def loss(x):
        network, probes = built(changed(x))
        state, first = network.run(network.init(), 20, probes)
        parts = jax.tree.map(
            lambda *x: jnp.concatenate(x), first, network.run(state, STEPS - 20, probes)[1]
        )
        return sum(map(jnp.vdot, parts, mix))

    exact = lambda x: sum(map(np.vdot, in_numpy(changed(x)), mix))
    expected = [(exact(x) - exact(-x)) / 2e-6 for x in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(jnp.zeros(3)), expected, 1e-6)


def test_frozen_weights_stay_while_the_rest_goes_on(rng, x64):
    c = drawn(rng)
    network, probes = built(c)
    got, _, weights, tags = network.frozen().run(network.init(), STEPS, probes)[1]
    assert_equal(weights, np.tile(c.weights, (STEPS, 1)))
    c.gain = 0.0
    assert_close((got, tags), in_numpy(c)[::3], 1e-9)
    early = network.frozen().run(network.init(), 10)[0]
    assert_equal(by_step(network.frozen(), early, 10)[0].weights["a_to_b"], c.weights)
    assert np.any(network.frozen().frozen(False).run(early, 10)[0].weights["a_to_b"] != c.weights)


def test_a_lazy_variable_or_its_time_constant_may_be_changed_between_runs(rng):
    c = drawn(rng)
    c.told = [0 * x for x in c.told]
    network, _ = built(c, np.float32)
    tags = lambda state: state.edges["a_to_b"]["tag"]
    state = network.run(network.init(values={"a_to_b": {"tag": 1.25}}), 16)[0]
    assert_close(tags(state), np.full(len(c.weights), 0.25 + np.exp(-1)))
    edges = {"a_to_b": state.edges["a_to_b"] | {"tag": jnp.asarray(c.weights, np.float32)}}
    assert_close(
        tags(network.run(state.replace(edges=edges), 16)[0]), 0.25 + (c.weights - 0.25) / np.e
    )
    c.tau = 1.0
    assert_close(tags(built(c, np.float32)[0].run(state, 4)[0])[0], 0.25 + np.exp(-2))


def test_a_network_may_be_an_argument_and_a_sweep_spread_over_devices(rng):
    c = drawn(rng, by_entry=["gain"], chosen=True)
    (network, probes), count = built(c, np.float32), jax.device_count()
    mesh = jax.make_mesh((count,), ("sweep",), axis_types=(jax.sharding.AxisType.Auto,))

    def outcomes(network):
        state, records = network.run(network.init(), STEPS - 1, probes)
        return records[2][-1], network.step(state)[0].weights["a_to_b"]

    sweep = jax.shard_map(jax.vmap(outcomes), mesh=mesh, in_specs=P("sweep"), out_specs=P("sweep"))
    results = jax.jit(sweep)(jax.tree.map(lambda x: jnp.stack([x] * count), network))
    assert_close([x[-1] for x in results], list(in_numpy(c)[2][-2:]), 1e-4)


def test_a_large_record_of_weights_does_not_shorten_chunks(rng, monkeypatch):
    monkeypatch.setattr("jax_ops._sim.chunks.CHUNK_BYTES", 100)
    (network, _), chunks = built(drawn(rng), np.float32), []
    network.simulate(
        network.init(), 100, sim.Weights("a_to_b", 50), on_chunk=lambda _, x: chunks.append(x)
    )
    assert sum(map(len, chunks)) == 2 and len(chunks) < 100
