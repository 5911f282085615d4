"""Times a sharded Brunel network on CPU devices, each a process with a core of its own."""

import argparse
import os
import socket
import subprocess
import sys
import time

import jax
import numpy as np

import jax_ops as jo
from benchmarks.brains import DT, NEURON
from jax_ops import sim

STEPS, INPUTS = 600, 1250


def measure(size: int) -> float:
    """Microseconds a step. Each device draws its own synapses."""
    cells = sim.Population("cells", size, NEURON)
    kinds = (cells[: size * 4 // 5], 0.1), (cells[size * 4 // 5 :], -0.5)

    def connect(own: sim.Group) -> list[sim.Projection]:
        rng, projections = np.random.default_rng(own.start), []
        for sources, weight in kinds:
            starts = np.r_[0, rng.poisson(INPUTS * own.size / size, sources.size).cumsum()]
            arrays = weight, rng.integers(own.size, size=starts[-1], dtype=np.int32), starts
            W = jo.CSR(arrays, shape=(sources.size, own.size))
            projections.append(sim.Projection(sources, own, W, delay_steps=15))
        return projections

    bare = sim.Network([cells], inputs=[sim.Poisson(cells, 20_000, 0.1)])
    network = (
        bare.shard(jax.sharding.Mesh(jax.devices(), ["neurons"]), "neurons", connect)
        if jax.distributed.is_initialized()
        else bare.replace(projections=connect(cells[:]))
    )
    state, _ = network.run(network.init(jax.random.key(0)), STEPS, sim.Counts(cells))
    start = jax.block_until_ready(state) and time.perf_counter()
    counts = np.asarray(network.run(state, STEPS, sim.Counts(cells))[1])
    seconds, rate = time.perf_counter() - start, counts.mean() / (STEPS * DT / 1000)
    if not 25 < rate < 50:
        raise RuntimeError(f"the rate is {rate:.1f} Hz, not from 25 to 50")
    return seconds / STEPS * 1e6


def main() -> None:
    cores, parser = sorted(os.sched_getaffinity(0)), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--neurons", type=int, default=50_000)
    parser.add_argument("--devices", type=int, nargs="+", default=[0, 1, 2], help="0 is unsharded")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        (address, place), (devices,) = (args.worker[0], int(args.worker[1])), args.devices
        os.sched_setaffinity(0, [cores[place % len(cores)]])
        jax.config.update("jax_platforms", "cpu")
        if devices:
            jax.distributed.initialize(address, devices, place, coordinator_bind_address=address)
        figure = measure(args.neurons)
        if not place:
            print(f"{devices or 'unsharded'}: {figure:.0f} us a step")
        return
    for devices in args.devices:
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        command = (
            f"-m benchmarks.scaling --neurons {args.neurons} --devices {devices} --worker {address}"
        )
        workers = [
            subprocess.Popen([sys.executable, *command.split(), str(k)])
            for k in range(devices or 1)
        ]
        if any(worker.wait() for worker in workers):
            sys.exit("a process failed")


if __name__ == "__main__":
    main()
