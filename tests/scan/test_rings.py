"""Cycles through sparse matrices and delays, against dense twins in plain JAX."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops as jo
from jax_ops._scan import kernel, recurrence
from jax_ops._scan.needs import needs
from tests.scan.models import lif
from tests.sharding.meshes import each_axis_type, mesh_of, placed
from tests.support import assert_close

STEPS, SLOTS = 11, 5


def graph(rng, sources, targets, longest=40):
    """With power-law rows, empty rows and duplicates."""
    lengths = np.minimum(rng.pareto(0.7, sources).astype(int), longest)
    lengths[-1] = longest
    indices = rng.integers(targets, size=lengths.sum())
    data = rng.normal(0, 0.4, len(indices))
    return jo.CSR((data, indices, np.r_[0, np.cumsum(lengths)]), shape=(sources, targets))


class Sparse:
    scan = staticmethod(jo.scan)
    take = staticmethod(jo.take_arrivals)

    def product(self, s, W, w):
        return s @ W.with_data(w)

    def deliver(self, ring, step, s, W, w, delays):
        return jo.deliver_delayed(ring, step, s, W.with_data(w), delays)


class Dense:
    scan = staticmethod(lax.scan)

    def product(self, s, W, w):
        rows = np.repeat(np.arange(W.shape[0]), np.diff(W.indptr))
        return s @ jnp.zeros(W.shape, w.dtype).at[rows, np.asarray(W.indices)].add(w)

    def deliver(self, ring, step, s, W, w, delays):
        for delay in range(slots := ring.shape[-2]):
            share = jax.nn.relu(1 - abs(delays - delay))
            ring = ring.at[..., (step + delay) % slots, :].add(self.product(s, W, w * share))
        return ring

    def take(self, ring, step):
        slot = step % ring.shape[-2]
        return ring[..., slot, :], ring.at[..., slot, :].set(0)


def networks(rng, batch=(3,), size=21, longest=40):
    """Each is a step of `(ops, parameters, carry, x)`, and its floats."""
    drawn = lambda *shape: rng.uniform(0, 1, shape)
    narrow = size // 3 + 2
    R, up, down = (graph(rng, *x, longest) for x in ((size, size), (narrow, size), (size, narrow)))
    whole, between = rng.integers(SLOTS, size=R.nnz), drawn(R.nnz) * (SLOTS - 1)
    v, u, ring = drawn(*batch, size), drawn(*batch, narrow), drawn(*batch, SLOTS, size) / 4
    xs, few = drawn(STEPS, *batch, size), drawn(STEPS, *batch, narrow)

    def recurrent(ops, p, carry, x):
        v, fired = lif(carry[0], x[1] + ops.product(carry[1], R, p["w"]), p["decay"])
        return (v, fired), fired

    def compact(ops, p, carry, x):
        v = p["decay"] * carry[0] * (1 - carry[1]) + x[1] + ops.product(carry[1], R, p["w"])
        return (v, fired := jo.spike(4 * (v - 1), "triangle")), fired

    def delayed(ops, p, carry, x):
        arrived, ring = ops.take(carry[1], x[0])
        fired = jo.spike((v := 0.9 * carry[0] + x[1] + arrived) - 1, "triangle")
        return (v - fired, ops.deliver(ring, x[0], fired, R, p["w"], whole)), (fired, arrived)

    def learnt_delays(ops, p, carry, x):
        v, fired, ring, step = carry
        arrived, ring = ops.take(ops.deliver(ring, step, fired, R, p["w"], p["delays"]), step)
        v, fired = lif(v, x[1] + arrived)
        return (v, fired, ring, step - 2), v

    def feed_forward(ops, p, ring, x):
        ring = ops.deliver(ring, x[0], jnp.tanh(x[1]), up, p["w"], 2)
        return ops.take(ring, x[0])[::-1]

    def two_layers(ops, p, carry, x):
        u, inner = lif(carry[0], ops.product(carry[2], down, p["down"]) / p["gain"], p["decay"])
        current = ops.product(inner, up, p["up"]) + ops.product(carry[2], R, R.data)
        v, fired = lif(carry[1], x[1] + current * p["gain"])
        return (u, v, fired), (inner, v)

    def sliced(ops, p, carry, x):
        fired = jo.spike((v := carry[0] + x[1] + carry[1]) - 1)
        first, _ = jnp.split(fired, [narrow], -1)
        terms = (ops.product(s, up, p["w"]) for s in (first, fired[..., -narrow:]))
        return (v - fired, next(terms) - ops.product(fired, R, p["shared"]) - next(terms)), fired

    def draining(ops, p, carry, x):
        arrived, ring = ops.take(carry[1], x[0])
        return (v := p["decay"] * carry[0] + arrived * x[1], ring), v

    layers = {"up": up.data, "down": down.data, "gain": 0.7, "decay": drawn(narrow)}
    return {
        "recurrent": (recurrent, {"w": R.data, "decay": drawn(size)}, (v, v.round()), xs),
        "compact": (compact, {"w": R.data, "decay": drawn(size)}, (v, v.round()), xs),
        "delayed": (delayed, {"w": R.data}, (v, ring), xs),
        "learnt delays": (learnt_delays, {"w": R.data, "delays": between}, (v, v, ring, 3), xs),
        "feed forward": (feed_forward, {"w": up.data}, ring, few),
        "draining": (draining, {"decay": 0.9}, (v, ring), xs),
        "two layers": (two_layers, layers, (u, v, v.round()), xs),
        "sliced": (sliced, {"w": up.data, "shared": np.float64(0.1)}, (v, v), xs),
    }


NAMES = list(networks(np.random.default_rng(0)))


def loss(ops, step, parameters, init, xs, **options):
    results = ops.scan(partial(step, ops, parameters), init, (jnp.arange(STEPS), xs), **options)
    return sum(jnp.sin(x + k).sum() for k, x in enumerate(jax.tree.leaves(results))), results


def assert_as_dense(network, tolerance=1e-10, transform=lambda f: f, **options):
    step, *floats = network

    def outcome(ops):
        gradient = jax.grad(partial(loss, ops, step, **options), (0, 1, 2), True, allow_int=True)
        found = jax.jit(transform(gradient))(*floats)
        return [x for x in jax.tree.leaves(found) if x.dtype != jax.dtypes.float0]

    for got, expected in zip(outcome(Sparse()), outcome(Dense()), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        assert abs(got - expected).max() <= tolerance * abs(expected).max()


@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients(rng, x64, name):
    step, parameters, init, xs = network = networks(rng)[name]
    assert jo.explain_scan(partial(step, Sparse(), parameters), init, (jnp.arange(STEPS), xs)).fused
    gradient = jax.jit(jax.grad(partial(loss, Sparse(), step), has_aux=True))
    assert "stablehlo.while" not in gradient.lower(parameters, init, xs).as_text()
    assert_as_dense(network, reverse=name == "delayed")


# With rows that a whole block shares, teams of several blocks, and more samples than teams.
@pytest.mark.parametrize(
    ("name", "batch", "size", "longest"),
    [
        ("recurrent", (), 700, 30_000),
        ("compact", (11,), 900, 300),
        ("delayed", (2, 5), 300, 9000),
        ("two layers", (37,), 150, 200),
        ("delayed", (601,), 4, 9),
    ],
    ids=str,
)
@pytest.mark.parametrize("tier", [0, 1])
def test_any_width_and_batch(rng, x64, monkeypatch, name, batch, size, longest, tier):
    monkeypatch.setattr(kernel, "_TIER", tier)
    assert_as_dense(networks(rng, batch, size, longest)[name], 1e-8)


@pytest.mark.parametrize("name", ["learnt delays", "two layers"])
def test_float32(rng, name):
    assert_as_dense(networks(rng, (9,))[name], 1e-4)


@pytest.mark.parametrize("slots", [2, 4, 7])
@pytest.mark.parametrize("tier", [0, 1])
def test_the_taps_of_a_delay_share_a_transfer(rng, x64, monkeypatch, slots, tier):
    W, kinds = graph(rng, 21, 21), set()

    def in_kernel(platform, step, wiring, *operands, **options):
        kinds.add(tuple(each.kind for each in wiring.transfers))
        return kernel.in_kernel(platform, step, wiring, *operands, **options)

    def step(ops, parameters, carry, x):
        arrived, ring = ops.take(carry[1], x[0])
        v, fired = lif(carry[0], x[1] + arrived)
        return (v, ops.deliver(ring, x[0], fired, W, *parameters)), fired

    monkeypatch.setattr(kernel, "_TIER", tier)
    monkeypatch.setattr(recurrence, "in_kernel", in_kernel)
    parameters = W.data, rng.uniform(0, slots - 1, W.nnz)
    init, xs = (np.zeros((3, 21)), rng.random((3, slots, 21))), rng.random((STEPS, 3, 21))
    assert_as_dense((step, parameters, init, xs))
    assert kinds == {("take", "deliver"), ("learn", "put")}


def over_trials(gradient):
    return lambda p, init, xs: jax.vmap(gradient, (None, None, 0))(p, init, jnp.stack([xs, -xs]))


def over_parameters(gradient):
    doubled = partial(jax.tree.map, lambda x: jnp.stack([x, 0.9 * x]))
    return lambda p, *rest: jax.vmap(gradient, (0, None, None))(doubled(p), *rest)


@pytest.mark.parametrize("transform", [over_trials, over_parameters])
def test_a_mapped_gradient(rng, x64, transform):
    assert_as_dense(networks(rng)["delayed"], transform=transform)


def summed_over(loss, axes):
    """Over two members, which differ in the arguments that have an axis."""

    def total(*arguments):
        doubled = partial(jax.tree.map, lambda x: jnp.stack([x, 0.9 * x]))
        given = [x if axis is None else doubled(x) for x, axis in zip(arguments, axes, strict=True)]
        return (jax.vmap(loss, axes)(*given) * jnp.array([1, -2])).sum()

    return total


TRIALS, MODELS = (None, None, 0), (0, None, None)
GRADIENTS_OF_MAPS = {
    "trials": lambda f: jax.grad(summed_over(f, TRIALS)),
    "trials of trials": lambda f: jax.grad(summed_over(summed_over(f, TRIALS), TRIALS)),
    "models of trials": lambda f: jax.grad(summed_over(summed_over(f, TRIALS), MODELS)),
    "trials of models": lambda f: jax.grad(summed_over(summed_over(f, MODELS), TRIALS)),
    "mapped again": lambda f: over_trials(jax.grad(summed_over(f, TRIALS))),
}


@pytest.mark.parametrize("name", GRADIENTS_OF_MAPS)
def test_the_gradient_of_a_map(rng, x64, name):
    step, *floats = networks(rng)["recurrent"]

    def gradient(ops):
        return jax.jit(GRADIENTS_OF_MAPS[name](lambda *x: loss(ops, step, *x)[0]))(*floats)

    got, expected = gradient(Sparse()), gradient(Dense())
    for key in expected:
        assert abs(got[key] - expected[key]).max() <= 1e-10 * abs(expected[key]).max()


@each_axis_type
def test_the_gradient_of_sharded_trials(rng, x64, kind):
    (step, parameters, init, xs), mesh = networks(rng)["recurrent"], mesh_of(kind, data=4)
    trials = xs * rng.uniform(0.5, 1, (8, 1, 1, 1))

    def gradient(ops, *arguments):
        each = jax.vmap(lambda p, xs: loss(ops, step, p, init, xs)[0], (None, 0))
        return jax.jit(jax.grad(lambda *x: each(*x).sum()))(*arguments)

    with jax.set_mesh(mesh):
        got = gradient(Sparse(), placed(parameters, mesh), placed(trials, mesh, "data"))
    assert_close(got, gradient(Dense(), parameters, trials), 1e-10)


def test_trials_add_to_one_gradient_of_the_weights(rng):
    step, parameters, init, xs = networks(rng, (), 8, 50_000)["recurrent"]
    each = jax.vmap(lambda p, xs: loss(Sparse(), step, p, init, xs)[0], (None, 0))
    gradient = jax.jit(jax.grad(lambda *x: each(*x).sum()))
    trials = 32 * (os.cpu_count() or 1)
    memory = gradient.lower(parameters, np.stack([xs] * trials)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < trials * parameters["w"].nbytes / 4


@pytest.mark.parametrize("name", ["learnt delays", "two layers"])
def test_the_plain_jax_of_other_platforms(rng, x64, monkeypatch, name):
    monkeypatch.setattr(recurrence, "_recurrence", recurrence._reference)
    assert_as_dense(networks(rng)[name])


def test_chunks_and_forward_mode(rng, x64):
    step, parameters, init, xs = networks(rng)["learnt delays"]

    def outcome(ops, **options):
        own = lambda p: loss(ops, step, p, init, xs, **options)[0]
        return jax.grad(own)(parameters), jax.jvp(own, (parameters,), (parameters,))

    assert_close(jax.jit(lambda: outcome(Sparse(), checkpoint=4))(), outcome(Dense()), 1e-10)


def as_loop(step, init, xs, is_fused):
    assert jo.explain_scan(step, init, xs).fused == is_fused
    got, expected = (jax.jit(partial(scan, step))(init, xs) for scan in (jo.scan, lax.scan))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), got, expected)
    return got


@pytest.mark.parametrize("kind", ["rows", "columns", "bools", "accumulate", "deterministic"])
def test_each_way_to_multiply(rng, kind):
    W = graph(rng, 9, 9)
    W = W if kind == "rows" else W.prepare(deterministic=kind == "deterministic")
    products = {
        "columns": lambda x, s: x + W @ s,
        "bools": lambda x, s: x + (s > 0) @ W,
        "accumulate": lambda x, s: jo.accumulate(x, s, W),
    }

    def step(carry, x):
        v, fired = lif(carry[0], products.get(kind, lambda x, s: x + s @ W)(x, carry[1]))
        return (v, fired), v

    xs = np.float32(rng.uniform(0, 1, (STEPS, 9)))
    as_loop(step, (xs[0], xs[1]), xs, kind != "deterministic")


@pytest.mark.parametrize("use", ["read", "scaled", "a step each"])
def test_a_ring_that_is_used_otherwise_stays_a_loop(rng, use):
    W, xs = graph(rng, 9, 9), np.float32(rng.uniform(0, 1, (STEPS, 2, 9)))

    def step(carry, x):
        now = carry[1] + jnp.arange(2) if use == "a step each" else carry[1]
        arrived, ring = jo.take_arrivals(carry[0], now)
        ring = jo.deliver_delayed(ring / 2 if use == "scaled" else ring, now, x + arrived, W, 1)
        return (ring, carry[1] + 1), ring if use == "read" else arrived

    as_loop(step, (jnp.zeros((2, 3, 9)), 0), xs, False)


@pytest.mark.parametrize("fault", ["delay", "indptr", "column"])
def test_a_bad_traced_matrix_shows(rng, fault):
    W, xs = graph(rng, 9, 9), np.float32(rng.uniform(0.5, 1, (STEPS, 9)))
    given = {"delay": np.ones(W.nnz, np.int32), "indptr": W.indptr, "column": W.indices}
    given[fault] = jnp.asarray(given[fault]).at[-1].set(10**6)

    def run(scan, given):
        own = jo.CSR((W.data, given["column"], given["indptr"]), shape=W.shape)

        def step(ring, x):
            arrived, ring = jo.take_arrivals(ring, x[0])
            return jo.deliver_delayed(ring, x[0], x[1], own, given["delay"]), arrived

        return scan(step, jnp.zeros((3, 9)), (jnp.arange(STEPS), xs))[1][1:]

    got = jax.jit(partial(run, jo.scan))(given)
    expected = np.nan if fault == "indptr" else jax.jit(partial(run, lax.scan))(given)
    np.testing.assert_allclose(got, expected, 1e-5, 1e-6)
    assert np.isnan(got).any() == (fault != "column")


@pytest.mark.parametrize("add", [lambda x, s, W: x + s @ W, jo.accumulate])
def test_the_row_of_a_neuron_far_from_threshold_is_not_read(add):
    """Its weight is NaN, and its spikes are carried to the next step."""
    W = jo.CSR(([0.5, np.nan], [0, 0], [0, 1, 2]), shape=(2, 2))

    def count(scan, W, xs):
        step = lambda fired, x: (jo.spike(add(x, fired, W), "triangle"),) * 2
        return scan(step, jnp.zeros(2), xs)[1].sum()

    xs, finite = np.float32([[0.25, -9]] * 4), W.with_data(np.float32([0.5, 3]))
    expected = jax.grad(partial(count, lax.scan, finite))(xs)
    assert_close(jax.grad(partial(count, jo.scan, W))(xs), expected)


def test_only_neurons_near_threshold_need_a_cotangent():
    def backward(v, is_awake, d, other):
        slope = jax.nn.relu(1 - abs(v))
        return lax.select(is_awake, d * slope, 0.0) + jnp.sign(other) * other

    def needed(v, is_awake):
        return [bool(x) for x in needs(backward, (v, is_awake, 1.0, 0.0), [2, 3])]

    assert needed(0.5, True) == needed(np.nan, True) == [True, True]
    assert needed(-1.5, True) == needed(0.5, False) == [False, True]
