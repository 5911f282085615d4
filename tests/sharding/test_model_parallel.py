"""A network that is split by target neurons gives what one device gives."""

import pickle
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from examples import coba, distributed
from jax_ops.parallel import Partition
from tests.sharding.meshes import collectives, each_axis_type, mesh_of
from tests.support import (
    assert_close,
    assert_equal,
    assert_same_spikes,
    raises_each,
    random_matrix,
    random_spikes,
    scipy_matrix,
)


def dense(W):
    return scipy_matrix(W.data, W.indices, W.indptr, W.shape).toarray()


def delivered(partition, W, spikes, **options):
    last = P(*[None] * (spikes.ndim - 1), partition.axis)
    deliver = lambda spikes, W: partition.exchange(spikes, **options) @ W
    run = jax.shard_map(deliver, mesh=partition.mesh, in_specs=(last, W.specs), out_specs=last)
    # The padding fires too.
    return partition.join(jax.jit(run)(partition.split(spikes, fill=1), W))


def skewed(rng, neurons, entries):
    """Most synapses reach the first few neurons."""
    pre, post = (
        rng.integers(neurons, size=entries),
        (neurons * rng.random(entries) ** 2).astype(int),
    )
    return jo.CSR.from_edges(
        pre, post, random_spikes(rng, entries, np.float32, 1), shape=(neurons,) * 2
    )


@pytest.mark.parametrize(
    ("neurons", "entries", "devices"),
    [(1, 1, 4), (33, 0, 3), (128, 900, 4), (1001, 30_000, 4), (70, 99, 1)],
)
@pytest.mark.parametrize("is_shared", [False, True])
def test_products_equal_scipy(rng, neurons, entries, devices, is_shared):
    W, spikes = skewed(rng, neurons, entries), random_spikes(rng, (2, neurons), rate=0.6)
    W = W.with_data(0.5) if is_shared else W
    partition = Partition.balanced(mesh_of(n=devices), "n", [W])
    sharded, expected = partition.split_matrix(W), spikes @ dense(W)
    assert_equal(delivered(partition, sharded, spikes), expected)
    assert_equal(delivered(partition, sharded.prepare(True), spikes[0], packed=True), expected[0])
    assert_equal(sharded.prepare().to_scipy_sparse().toarray(), dense(W))


@each_axis_type
def test_every_source_of_a_matrix_on_a_mesh_of_two_axes(rng, kind):
    W, spikes = skewed(rng, 100, 900), random_spikes(rng, 100)
    partition, whole = Partition(mesh_of(kind, data=2, n=2), "n", 100), W.to_scipy_sparse()
    for source in W.T.tocsr().T, whole.tocoo(), lambda start, stop: whole[:, start:stop]:
        assert_equal(
            delivered(partition, partition.split_matrix(source), spikes), spikes @ dense(W)
        )


def test_synapses_are_balanced_and_no_device_holds_all(rng):
    whole = skewed(rng, 20_000, 2_000_000).to_scipy_sparse()
    before = {id(x): x for x in jax.live_arrays("cpu")}
    partition = Partition.balanced(mesh_of(n=4), "n", [whole])
    W = partition.split_matrix(whole)
    new = [x for x in jax.live_arrays("cpu") if id(x) not in before]
    assert (
        max(shard.data.size for x in new for shard in x.addressable_shards) < 1.08 * whole.nnz / 4
    )
    assert W.shape == whole.shape and np.diff(partition.bounds).min() < 2000


def test_loads_and_round_trips(rng):
    partition = Partition(mesh_of(n=2), "n", 200, loads=np.arange(200) < 64)
    assert (partition.bounds, partition.width) == ((0, 32, 200), 192)
    values = rng.integers(99, size=(3, 200))
    assert_equal(partition.join(partition.split(values)), values)


@each_axis_type
@pytest.mark.parametrize("is_shared", [False, True])
def test_training_gives_the_gradients_of_one_device(rng, kind, is_shared):
    W = random_matrix(rng, rng.poisson(8, 150), 150)
    W, inputs = (
        W.with_data(0.05 if is_shared else W.data / 8),
        np.float32(rng.uniform(0, 0.6, (15, 2, 150))),
    )
    partition = Partition.balanced(mesh_of(kind, n=4), "n", [W])
    sharded, last = partition.split_matrix(W), P(None, None, "n")

    def spikes_over_time(W, inputs, exchange=partition.exchange):
        def step(v, current):
            spikes = jo.spike(v - 1)
            return 0.9 * v - spikes + current + exchange(spikes) @ W, spikes

        return lax.scan(step, 0 * inputs[0], inputs)[1]

    def loss(data, inputs):
        specs = {"in_specs": (sharded.specs, last), "out_specs": last}
        run = jax.shard_map(spikes_over_time, mesh=partition.mesh, **specs)
        return (run(sharded.with_data(data), inputs).mean(0) ** 2).sum()

    def dense_loss(matrix, inputs):
        return (spikes_over_time(matrix, inputs, lambda spikes: spikes).mean(0) ** 2).sum()

    d_data, d_inputs = jax.jit(jax.grad(loss, (0, 1)))(sharded.data, partition.split(inputs))
    d_matrix, expected = jax.grad(dense_loss, (0, 1))(np.float32(dense(W)), inputs)
    assert_close(partition.join(d_inputs), expected, 1e-4)
    d_matrix = np.asarray(d_matrix) * dense(W.with_data(1))
    assert np.abs(d_matrix).max() > 0.1
    assert_close(np.asarray(d_data).sum(), d_matrix.sum(), 1e-4)
    if not is_shared:
        assert_close(sharded.with_data(d_data).to_scipy_sparse().toarray(), d_matrix, 1e-4)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_delays_and_plasticity_take_a_devices_own_columns(rng, is_prepared):
    W, spikes = skewed(rng, 100, 3000), random_spikes(rng, 100)
    partition = Partition(mesh_of(n=4), "n", 100)
    sharded = partition.split_matrix(W).prepare() if is_prepared else partition.split_matrix(W)

    def step(own, W):
        everyone = partition.exchange(own)
        learnt = jo.update_on_post(jo.update_on_pre(W.local, everyone, 1.0), own, 2.0)
        ring = jo.deliver_delayed(jnp.zeros((2, partition.width)), 0, everyone, learnt, 1)
        return ring[1], W.with_data(learnt.data)

    specs = partition.spec, sharded.specs
    run = jax.shard_map(step, mesh=partition.mesh, in_specs=specs, out_specs=specs)
    arrived, learnt = jax.jit(run)(partition.split(spikes), sharded)
    expected = dense(W) + dense(W.with_data(1)) * (spikes[:, None] + 2 * spikes)
    assert_equal(learnt.to_scipy_sparse().toarray(), expected)
    assert_equal(partition.join(arrived), spikes @ expected)


@cache
def spikes_of_one_device():
    rng = np.random.default_rng(0)
    with jax.default_device(jax.devices("cpu")[0]):
        matrices = coba.connect(4000, rng)
        return np.asarray(coba.simulate(coba.initial_state(4000, rng), *matrices, steps=1000)[1])


def test_coba_on_four_devices_exchanges_bits_and_gives_the_same_spikes():
    partition, network = distributed.build(4000, 0, mesh_of(neurons=4))
    run = distributed.simulate.lower(
        network, partition=partition, steps=1000, records=True
    ).compile()
    assert_same_spikes(spikes_of_one_device(), np.argwhere(partition.join(run(network)[1])))
    assert collectives(run) == {"all-gather"}
    assert re.findall(r"(\w+\[\d+\])\S* all-gather\(", run.as_text()) == [
        f"u32[{partition.width // 8}]"
    ]


def test_memory_of_a_device_falls_with_their_number():
    def held(devices):
        partition, network = distributed.build(20_000, 0, mesh_of(neurons=devices))
        run = distributed.simulate.lower(network, partition=partition, steps=10).compile()
        memory = run.memory_analysis()
        return (
            memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
        )

    alone = held(1)
    assert held(2) < 1.1 * alone / 2 and held(4) < 1.1 * alone / 4


def in_two_processes(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run, [address] * 2, range(2)))
    assert [result.returncode for result in results] == [0, 0], [r.stderr[-2000:] for r in results]
    return results[0].stdout


def test_coba_in_two_processes_gives_the_same_spikes(python, tmp_path):
    options = "--cpu-devices", 2, "--duration", 100, "--processes", 2, "--save", tmp_path / "s.npy"
    run = lambda address, i: python(
        "-m", "examples.distributed", *options, "--coordinator", address, "--process", i
    )
    assert "devices: 4; processes: 2" in in_two_processes(run)
    assert_same_spikes(spikes_of_one_device(), np.load(tmp_path / "s.npy"))


def test_two_processes_give_the_gradients_and_the_spikes_of_one_device(python):
    run = lambda address, i: python(
        "-m", "tests.sharding.worker", address, i, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2"
    )
    assert "gradients agree\nspikes agree" in in_two_processes(run)


def halves():
    return Partition(mesh_of(n=2), "n", 64)


def eye(size=64):
    return scipy.sparse.eye_array(size, dtype=np.float32)


def sharded_eye():
    return halves().split_matrix(eye())


test_errors = raises_each(
    {
        TypeError: {
            "mesh must be a jax.sharding.Mesh": lambda: Partition(jax.devices(), "n", 9),
            "matrices must be a list": lambda: Partition.balanced(mesh_of(n=2), "n", eye()),
            "W must be a CSR, a CSC or a SciPy matrix": lambda: halves().split_matrix(np.eye(64)),
            "W must be concrete": lambda: jax.jit(halves().split_matrix)(
                jo.CSR.from_scipy_sparse(eye())
            ),
            "values must be concrete": lambda: jax.jit(halves().split)(np.ones(64)),
            "spikes must be bools": lambda: halves().exchange(np.ones(32, int)),
            "takes spikes on its left": lambda: sharded_eye() @ np.ones(64),
            "save its to_scipy_sparse()": lambda: pickle.dumps(sharded_eye()),
        },
        ValueError: {
            "axis must be one of the mesh's ('n',)": lambda: Partition(mesh_of(n=2), "m", 9),
            "loads[1] is nan": lambda: Partition(mesh_of(n=2), "n", 2, [1, np.nan]),
            "one number of columns": lambda: Partition.balanced(mesh_of(n=2), "n", [eye(), eye(3)]),
            "W must have 64 columns": lambda: halves().split_matrix(eye(63)),
            "W(0, 32) must have 32 columns": lambda: halves().split_matrix(lambda *_: eye()),
            "all share the same one": lambda: halves().split_matrix(
                lambda start, _: jo.CSR.from_scipy_sparse(eye(32)).with_data(start)
            ),
            "values must have shape (..., 64)": lambda: halves().split(np.ones(63)),
            "must fit int32": lambda: halves().split(np.full(64, 2**32)),
            "spikes must be one device's (..., 32)": lambda: halves().exchange(np.ones(64, bool)),
            "only inside shard_map": lambda: np.ones(64) @ sharded_eye(),
            "data must have shape (64,)": lambda: sharded_eye().with_data(np.ones(3)),
        },
    }
)
