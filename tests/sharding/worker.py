"""One of two processes that take gradients over a sharded batch, and over a sharded matrix."""

import sys

import jax
import numpy as np
import scipy.sparse
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops as jo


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


if __name__ == "__main__":
    main(*sys.argv[1:])
