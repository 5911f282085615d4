"""One of two processes that take gradients over a sharded batch and matrix, and run a network."""

import pickle
import signal
import sys
from functools import partial

import jax
import numpy as np
import pytest
import scipy.sparse
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from jax_ops import sim
from jax_ops._sim import chunks


def main(address, process):
    jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    rng, mesh = np.random.default_rng(0), Mesh(jax.devices(), ["x"])
    lopsided = rng.random((128, 128)) < np.linspace(0, 0.3, 128)
    dense = np.float32(rng.normal(size=(128, 128)) * lopsided)
    spikes = rng.random((8, 128)) < 0.3
    expected = 2 * spikes.T @ (spikes @ np.float64(dense)) * lopsided

    def check(gradient):
        np.testing.assert_allclose(gradient.to_scipy_sparse().toarray(), expected, 1e-4, 1e-4)

    W = jo.CSR.fromdense(dense)
    batch = jax.device_put(spikes, NamedSharding(mesh, P("x")))
    run = jax.jit(jax.grad(lambda data, s: ((s @ W.with_data(data)) ** 2).sum()))
    assert "all-gather" not in run.lower(np.asarray(W.data), batch).compile().as_text()
    check(W.with_data(np.asarray(run(np.asarray(W.data), batch))))

    asked, partition = [], jo.parallel.Partition(mesh, "x", 128)

    def columns(start, stop):
        asked.append(start)
        return scipy.sparse.csr_array(dense[:, start:stop])

    sharded = partition.split_matrix(columns).prepare()
    assert asked == [64 * int(process), 64 * int(process) + 32]

    def loss(data, W, own):
        deliver = lambda W, own: partition.exchange(own) @ W
        specs = {"in_specs": (W.specs, P(None, "x")), "out_specs": P(None, "x")}
        return (jax.shard_map(deliver, mesh=mesh, **specs)(W.with_data(data), own) ** 2).sum()

    check(
        sharded.with_data(jax.jit(jax.grad(loss))(sharded.data, sharded, partition.split(spikes)))
    )
    print("gradients agree")
    simulate(mesh, abs(dense), int(process))


def simulate(mesh, W, process):
    cells, asked = sim.Population("cells", 128, sim.LIF(tau=3)), []

    def connect(own, rule):
        asked.append(own.start)
        part = jo.CSR.fromdense(W[:, own.start : own.stop])
        return [sim.Projection(cells, own, part, delay_steps=3 + part.rows % 4, plasticity=rule)]

    for rule in None, sim.STDP(potentiation=0.05, depression=0.06, high=9):
        bare = sim.Network([cells], inputs=[sim.Poisson(cells, 9000, 0.7)])
        whole, key = bare.replace(projections=connect(cells[:], rule)), jax.random.key(0)
        state, expected = whole.run(whole.init(key), 200, sim.Spikes(cells))
        built = bare.shard(mesh, "x", partial(connect, rule=rule))
        assert asked[-3:] == [0, 64 * process, 64 * process + 32] and expected.unpack().sum() > 300
        for sharded in built, whole.shard(mesh, "x"):
            after, got = sharded.simulate(sharded.init(key), 200, sim.Spikes(cells), progress=False)
            np.testing.assert_array_equal(got.words, expected.words)
        resumed = pickle.loads(pickle.dumps(after))
        later = [whole.run(x, 50, sim.Counts(cells))[1] for x in (resumed, state)]
        np.testing.assert_array_equal(*later)
    print("spikes agree")
    keep_in_step(built, cells, process)


def keep_in_step(network, cells, process):
    """Though their clocks would choose other chunks, and Ctrl-C reaches only one."""

    def interrupt(state, _):
        if process and state.steps_run > 10:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    chunks.CHUNK_SECONDS, state = (1e-9, 1e9)[process], network.init(jax.random.key(0))
    with pytest.raises(sim.Interrupted) as stop:
        network.simulate(state, 99, sim.Counts(cells), on_chunk=interrupt, progress=False)
    assert stop.value.steps == stop.value.state.steps_run == 11


if __name__ == "__main__":
    main(*sys.argv[1:])
