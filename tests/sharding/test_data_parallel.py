"""Under plain `jit`, an operand that is sharded over a batch axis stays so."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from jax_ops import sim
from tests.cases import every_case
from tests.cases.transforms import stack, value_and_gradients
from tests.sharding.meshes import collectives, each_axis_type, mesh_of, placed
from tests.support import assert_close, assert_equal, random_matrix, random_spikes


def run_without_gathering(function, *args):
    mesh = getattr(getattr(args[-1], "sharding", None), "mesh", None)
    with jax.set_mesh(mesh) if mesh and mesh.explicit_axes else nullcontext():
        compiled = jax.jit(function).lower(*args).compile()
    assert collectives(compiled) <= {"all-reduce"}
    assert "jax_ops_v" in compiled.as_text()
    return compiled(*args)


def with_gradients(function, args):
    return lambda *args: (function(*args), value_and_gradients(function, args)(*args))


@every_case
@each_axis_type
def test_a_mapped_axis_stays_sharded(case, kind, rng):
    """Once for the last operand, which is a batch, and once for the first, which is a sweep."""
    mesh, args, stacks = mesh_of(kind, data=4), case.draw(rng), stack(case, rng, 8)

    def both(function):
        def run(args, first, last):
            results = []
            for i, mapped in (0, first), (len(args) - 1, last):
                given = [*args[:i], mapped, *args[i + 1 :]]
                axes = [0 if j == i else None for j in range(len(args))]
                results.append(with_gradients(jax.vmap(function, axes), given)(*given))
            return results

        return run

    sharded = placed((stacks[0], stacks[-1]), mesh, "data")
    got = run_without_gathering(both(case.op), placed(args, mesh), *sharded)
    assert_close(got, jax.jit(both(case.dense))(args, stacks[0], stacks[-1]), 1e-4)
    assert len(got[1][0].addressable_shards[0].data) == 2


def delayed(W, x):
    ring = jnp.stack([x[..., :5], 2 * x[..., :5]], axis=-2)
    return jo.take_arrivals(jo.deliver_delayed(ring, 1, x, W, 1), (x[..., 0] > 0).astype(int))[0]


def round_trip(coding, packed):
    def run(W, x):
        train = jo.encode_spikes(jo.dynamic_spikes(x)[0], coding, 15, packed=packed)
        return x * jo.decode_spikes(train, coding, 40)

    return run


def low_rank(W, x):
    return x @ jo.LowRank(W, W.data[:80].reshape(40, 2), W.data[:10].reshape(5, 2) / 4)


def templates(W, x):
    times = jnp.broadcast_to(jnp.arange(4, 20), (*x.shape[:-1], 16))
    return jo.spike_templates(x[..., None], times, times % 2, 2, 1, 2, align=True).std()


# Each takes a 40 x 5 matrix and `[3, 8, 40]`, where only the second axis is sharded. Sums are kept
# small: the loss takes their sine, and near 100, f32 rounding alone would use up the tolerance.
def quantized(W, group):
    """Its scales carry a derivative."""
    Q = jo.quantize_int8(jax.lax.stop_gradient(W.data.reshape(3, 40)), group)
    return jo.QuantizedInt8(Q.values, Q.scales * (1 + W.data[0] ** 2), group)


TIME_MAJOR = {
    "s @ W": lambda W, x: jo.spike(x) @ W,
    "W @ s": lambda W, x: W.T @ x[..., None],
    "packed": lambda W, x: jo.PackedSpikes(jo.pack_bits(x), 40) @ W,
    "accumulate": lambda W, x: jo.accumulate(x[..., :5], x, W),
    "delays": delayed,
    "low rank": low_rank,
    "procedural": lambda W, x: x @ jo.Procedural(jax.random.key(0), W.shape, 3, W.data[:2]),
    "update_on_pre": lambda W, x: x @ jo.update_on_pre(W, x > 0, W.data[:5], (-1, 1)),
    "update_on_post": lambda W, x: x @ jo.update_on_post(W, x[..., :5] > 0, x / 10),
    "float counts": lambda W, x: jnp.multiply(*jo.dynamic_spikes(x, dtype=x.dtype)),
    "trains": round_trip("twos_complement", packed=False),
    "packed trains": round_trip("ternary", packed=True),
    "delta_code": lambda W, x: x * jo.delta_code(x, 0.3),
    "latency_code": lambda W, x: (jo.latency_code(abs(x) % 1, 3) @ W).sum(0),
    "rate_code": lambda W, x: (jo.rate_code(jax.random.key(0), abs(x) % 1, 3) @ W).sum(0),
    "fake_quantize_int8": lambda W, x: jo.fake_quantize_int8(x, 16),
    "int8_matmul": lambda W, x: jo.int8_matmul(x, quantized(W, 16)),
    "spike_linear": lambda W, x: jo.spike_linear(x, quantized(W, 128), W.data[:3]),
    "unpack_bits": lambda W, x: x * jo.unpack_bits(jo.pack_bits(x), 40),
    "binary_linear": lambda W, x: jo.binary_linear(x, W.data.reshape(3, 40)),
    "segment_moments": lambda W, x: jo.segment_moments(x, (x > 0).astype(int), 2).std(),
    "spike_templates": templates,
}


@pytest.fixture
def W(rng):
    W = random_matrix(rng, np.full(40, 3), 5)
    return W.with_data(np.float32(rng.normal(size=W.nnz)))


@pytest.mark.parametrize("name", TIME_MAJOR)
@each_axis_type
def test_a_batch_axis_behind_time_stays_sharded(name, kind, W, rng):
    mesh, x = mesh_of(kind, data=4), np.float32(rng.normal(size=(3, 8, 40)))
    run = with_gradients(lambda data, x: TIME_MAJOR[name](W.with_data(data), x), (W.data, x))
    got = run_without_gathering(run, placed(W.data, mesh), placed(x, mesh, None, "data"))
    assert_close(got, jax.jit(run)(W.data, x), 1e-4)
    assert got[0].addressable_shards[0].data.shape[:2] == (3, 2)


def squares(W):
    return jax.value_and_grad(lambda data, s: ((s @ W.with_data(data)) ** 2).sum(), (0, 1))


def assert_as_dense(got, W, s):
    dense, s = np.float64(W.to_scipy_sparse().toarray()), np.float64(s).reshape(-1, 40)
    y, rows = s @ dense, np.repeat(np.arange(40), 3)
    value, (d_data, d_s) = got
    expected = (y**2).sum(), 2 * (s.T @ y)[rows, np.asarray(W.indices)], 2 * y @ dense.T
    assert_close((value, d_data, np.reshape(np.asarray(d_s), (-1, 40))), expected, 1e-4)


@pytest.mark.parametrize(
    "names", [("a",), ("b",), (("b", "a"),), ("b", "a"), (None, ("a", "b"))], ids=str
)
@each_axis_type
def test_meshes_of_two_axes(names, kind, W, rng):
    mesh, s = mesh_of(kind, a=2, b=2), random_spikes(rng, (4, 4, 40), np.float32)
    assert_as_dense(run_without_gathering(squares(W), W.data, placed(s, mesh, *names)), W, s)


def test_a_mesh_with_both_types_of_axis(W, rng):
    mesh = mesh_of((AxisType.Explicit, AxisType.Auto), a=2, b=2)
    s = random_spikes(rng, (4, 4, 40), np.float32)
    for name in "ab":
        assert_as_dense(run_without_gathering(squares(W), W.data, placed(s, mesh, name)), W, s)
    assert_as_dense(jax.jit(squares(W))(W.data, placed(s, mesh, "a", "b")), W, s)


@each_axis_type
def test_int8_weights_in_several_panels_and_no_bias(kind, rng):
    Q, x = jo.quantize_int8(rng.normal(size=(2100, 256))), np.float32(rng.normal(size=(2, 4, 256)))
    layer = lambda scales, x: jo.spike_linear(x, jo.QuantizedInt8(Q.values, scales / 64))
    run = with_gradients(layer, (Q.scales, x))
    got = run_without_gathering(run, Q.scales, placed(x, mesh_of(kind, data=4), None, "data"))
    assert_close(got, jax.jit(run)(Q.scales, x), 1e-4)


def test_shardings_given_to_jit_alone(W, rng):
    s = random_spikes(rng, (8, 40), np.float32)
    shardings = None, NamedSharding(mesh_of(a=2, b=2), P("b"))
    run = jax.jit(squares(W), in_shardings=shardings)
    assert_as_dense(run_without_gathering(run, np.asarray(W.data), s), W, s)


@each_axis_type
def test_eagerly(kind, W, rng):
    s = random_spikes(rng, (8, 40), np.float32)
    with jax.set_mesh(mesh := mesh_of(kind, data=4)):
        data, sharded = placed(W.data, mesh), placed(s, mesh, "data")
        assert (sharded @ W).addressable_shards[0].data.shape == (2, 5)
        assert_as_dense(squares(W)(data, sharded), W, s)


@each_axis_type
def test_operands_sharded_along_other_axes_give_the_same(kind, W, rng):
    mesh, s = mesh_of(kind, data=4), random_spikes(rng, (8, 40), np.float32)
    got = jax.jit(squares(W))(placed(W.data, mesh, "data"), placed(s, mesh, None, "data"))
    assert_as_dense(got, W, s)


def test_padding_of_an_uneven_batch_never_counts(W, rng):
    mesh, s = mesh_of(data=4), random_spikes(rng, (8, 40), np.float32)
    got = jax.jit(lambda data, s: squares(W)(data, s[:7] + 1))(W.data, placed(s, mesh, "data"))
    assert_as_dense(got, W, s[:7] + 1)


@each_axis_type
def test_a_gradient_for_each_example_and_a_batch_around_a_sweep(kind, W, rng):
    mesh, s = mesh_of(kind, data=4), random_spikes(rng, (8, 40), np.float32)
    sweep = np.float32(rng.normal(size=(3, W.nnz)))

    def run(sweep, s):
        each = jax.vmap(jax.vmap(lambda data, s: s @ W.with_data(data), (0, None)), (None, 0))
        return jax.vmap(squares(W), (None, 0))(W.data, s), with_gradients(each, (sweep, s))(
            sweep, s
        )

    got = run_without_gathering(run, sweep, placed(s, mesh, "data"))
    assert_close(got, jax.jit(run)(sweep, s), 1e-4)


@each_axis_type
def test_training_through_time_gives_the_gradients_of_one_device(kind, rng):
    W = random_matrix(rng, np.full(40, 6), 40).prepare()
    inputs = np.float32(rng.uniform(0, 0.6, (20, 8, 40)))

    def loss(data, inputs, matrix):
        def step(v, current):
            spikes = jo.spike(v - 1)
            return 0.9 * v - spikes + current + spikes @ matrix(data), spikes

        return (lax.scan(step, 0 * inputs[0], inputs)[1].mean(0) ** 2).sum()

    mesh, data = mesh_of(kind, data=4), W.data / 8
    gradient = jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)
    sharded = placed(data, mesh), placed(inputs, mesh, None, "data")
    got = run_without_gathering(lambda *args: gradient(*args, W.with_data), *sharded)
    expected = gradient(data, inputs, lambda data: W.with_data(data).todense())
    assert np.abs(expected[0]).max() > 0.1
    assert_close(got, expected, 1e-4)


@each_axis_type
def test_snippets_sharded_among_devices_are_merged(kind, rng):
    mesh, ids = mesh_of(kind, data=4), np.sort(rng.integers(-1, 4, 400))
    snippets = np.float32(rng.normal(10_000, 1, (400, 3)))

    def run(snippets, ids):
        deviation = lambda x: jo.segment_moments(x, ids, 5).std()
        return jo.segment_moments(snippets, ids, 5), jax.grad(lambda x: deviation(x).sum())(
            snippets
        )

    moments, gradient = run_without_gathering(run, *placed((snippets, ids), mesh, "data"))
    assert_equal(moments.count, np.bincount(ids + 1, minlength=6)[1:])
    for segment in range(4):
        own = np.float64(snippets[ids == segment])
        assert_close(moments.mean[segment], own.mean(0), 1e-7)
        assert_close(moments.std()[segment], own.std(0))
        assert_close(
            np.asarray(gradient)[ids == segment], (own - own.mean(0)) / own.std(0) / len(own)
        )
    assert not np.any(moments.mean[4])


@each_axis_type
def test_spike_times_sharded_among_devices_are_merged(kind, rng):
    mesh, traces = mesh_of(kind, data=4), rng.integers(-99, 99, (500, 4), np.int16)
    spikes = rng.integers(500, size=80), rng.integers(3, size=80)
    run = lambda *spikes: jo.spike_templates(traces, *spikes, 3, 2, 3, [[0, 1]] * 3, align=True)
    got = run_without_gathering(run, *placed(spikes, mesh, "data"))
    assert_close(got, run(*spikes), 1e-4)


@each_axis_type
def test_a_sweep_of_the_engine_stays_sharded(kind, W):
    def spikes(drive):
        cells = sim.Population("cells", 40, sim.LIF())
        network = sim.Network(
            [cells], [sim.Projection(cells, cells[:5], W)], [sim.Constant(cells, drive)]
        )
        return network.run(network.init(), 300, sim.Counts(cells))[1]

    drives = np.linspace(20, 90, 8, dtype=np.float32)
    got = run_without_gathering(jax.vmap(spikes), placed(drives, mesh_of(kind, data=4), "data"))
    assert np.asarray(got).any()
    assert_equal(got, np.stack(list(map(jax.jit(spikes), drives))))


@each_axis_type
def test_a_network_is_built_and_run_in_shard_map_under_a_mesh(kind):
    def counts(drives):
        cells = sim.Population("cells", 40, sim.LIF())
        W = jo.connect.fixed_probability(key, (40, 40), 0.2, 0.5)
        link = sim.Projection(cells, cells, W, delay=np.linspace(0.1, 1, W.nnz))
        network = sim.Network([cells], [link], [sim.Constant(cells, drives[0])])
        return network.run(network.init(), 300, sim.Counts(cells))[1][None]

    key, drives = jax.random.key(0), np.linspace(30, 90, 4, dtype=np.float32)
    expected = np.concatenate([counts(drive[None]) for drive in drives])
    with jax.set_mesh(mesh := mesh_of(kind, data=4)):
        sharded = jax.shard_map(counts, in_specs=P("data"), out_specs=P("data"))
        assert_equal(jax.jit(sharded)(placed(drives, mesh, "data")), expected)
    assert expected.any()


@pytest.mark.parametrize("has_steps", [False, True])
def test_states_pass_through_shard_map(has_steps):
    cells = sim.Population("cells", 40, sim.LIF())
    link = sim.Projection(cells, cells, jo.connect.fixed_outdegree(jax.random.key(0), (40, 40), 4))
    network = sim.Network([cells], [link], [sim.Poisson(cells, 9000, 1.0)])
    advance = jax.vmap(network.step if has_steps else lambda state: network.run(state, 30))
    states, mesh = (
        jax.vmap(network.init)(jax.random.split(jax.random.key(0), 4)),
        mesh_of(data=4),
    )
    sharded = jax.shard_map(advance, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    got, expected = (f(states)[0].variables["cells"]["v"] for f in (jax.jit(sharded), advance))
    assert_close(got, expected)
    assert np.ptp(expected, axis=0).any()
