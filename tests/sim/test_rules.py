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
from jax_ops._jax import threefry_2x32
from jax_ops._program.random import threefry_word
from tests.sim.networks import assert_identical
from tests.support import assert_close, assert_equal, entry_rows, raises_each, random_structure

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


def test_a_large_record_of_weights_does_not_shorten_chunks(rng, monkeypatch):
    monkeypatch.setattr("jax_ops._sim.chunks.CHUNK_BYTES", 100)
    (network, _), chunks = built(drawn(rng), np.float32), []
    network.simulate(
        network.init(), 100, sim.Weights("a_to_b", 50), on_chunk=lambda _, x: chunks.append(x)
    )
    assert sum(map(len, chunks)) == 2 and len(chunks) < 100


CELLS, W = sim.Population("cells", 3, sim.LIF()), jo.CSR.fromdense(np.eye(3, dtype=np.float32))


def using(parameter=1.0, synapse=None, **methods):
    kind = type("Own", (sim.Rule,), {"__annotations__": {"p": float}, **methods})
    link = sim.Projection(CELLS, CELLS, W, synapse, plasticity=kind(p=parameter))
    network = sim.Network([CELLS], [link])
    return network.run(network.init(), 1)


def shared(self, edge, pre, post):
    pre.x = post.x = 0.0


def takes_the_weight(self, edge, pre, post):
    pre.x += edge.w
    return edge.w


def drifts(self, edge, pre, post):
    pre.x += edge.clock.normal()
    return edge.w


def jumps(self, edge, pre, post):
    post.v += edge.w


def sorts(self, edge, pre, post):
    return jnp.sort(jnp.stack([edge.w, post.v]))[0]


def delayed(delay):
    link = sim.Projection(
        CELLS, CELLS, W, delay=delay, plasticity=sim.TsodyksMarkram(release=1, tau_recovery=1)
    )
    network = sim.Network([CELLS], [link], max_delay=1)
    return network.run(network.init(), 3, sim.Trace(CELLS))[1].sum()


SHUFFLED = jo.CSR.from_edges([1, 0, 2], [0, 1, 2], np.ones(3), shape=(3, 3))
SORTS = f"sort at test_rules.py:{sorts.__code__.co_firstlineno + 1}"
SUMS = lambda self, edge, pre, post: edge.w

test_errors = raises_each(
    {
        TypeError: {
            "Own.on_pre must return what is delivered": lambda: using(on_pre=lambda *_: None),
            "Own.on_post must return nothing": lambda: using(on_post=SUMS),
            "Own.on_pre cannot assign post.v": lambda: using(on_pre=jumps),
            "pre.x depends on edge.w": lambda: using(initial=shared, on_pre=takes_the_weight),
            "its result must be one number": lambda: using(on_pre=lambda *_: jnp.ones(2)),
            "Own.drive must return a Drive": lambda: using(on_step=SUMS, drive=lambda *_: 1.0),
            "uses what differs by entry": lambda: using(
                np.ones(3), on_step=SUMS, drive=lambda self, total, post: sim.Drive(self.p * total)
            ),
            "pre.x depends on a random number": lambda: using(initial=shared, on_pre=drifts),
            "Own.on_spike is none of the hooks": lambda: using(on_spike=SUMS),
            "needs a key": lambda: using(on_pre=lambda self, edge, *_: edge.clock.normal()),
            "has no derivative": lambda: jax.grad(delayed)(0.5),
        },
        AttributeError: {
            "Own.on_pre reads post.u, but there it has only ['spike', 'v', 'wait']": lambda: using(
                on_pre=lambda self, edge, pre, post: post.u
            ),
        },
        ValueError: {
            "takes no synapse": lambda: using(synapse="delta", on_step=SUMS),
            "one for each of the 3 entries": lambda: using(np.ones(4)),
            "release is a bare array": lambda: sim.Projection(
                CELLS,
                CELLS,
                SHUFFLED,
                plasticity=sim.TsodyksMarkram(release=np.ones(3), tau_recovery=1),
            ),
            "timing must be one of": lambda: sim.STDP(
                potentiation=1, depression=1, high=1, timing="x"
            ),
            "must be in order": lambda: sim.TripletSTDP(low=2, high=1),
            "has no plasticity": lambda: sim.Weights(sim.Projection(CELLS, CELLS, W)),
        },
        NotImplementedError: {SORTS: lambda: using(on_pre=sorts)},
    }
)
