"""The COBA network of `coba.py`, split by target neurons over all of JAX's devices.

A step exchanges only bit-packed spikes. To try it on one CPU, pass `--cpu-devices 4`. For several
processes, give each the same `--coordinator` and `--processes`, and its own `--process`.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops as jo
from jax_ops.parallel import Partition, ShardedCSR

if TYPE_CHECKING or __package__:
    from examples import coba
else:
    import coba

Network = tuple[coba.State, ShardedCSR, ShardedCSR]


def build(neurons: int, seed: int, mesh: jax.sharding.Mesh) -> tuple[Partition, Network]:
    """Every process draws the same network in host memory, and keeps its devices' share."""
    rng = np.random.default_rng(seed)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        excitatory, inhibitory = coba.connect(neurons, rng)
        state = coba.initial_state(neurons, rng)
    partition = Partition.balanced(mesh, "neurons", [excitatory, inhibitory])
    state = jax.tree.map(partition.split, state)
    return partition, (
        state,
        partition.split_matrix(excitatory),
        partition.split_matrix(inhibitory),
    )


@partial(jax.jit, static_argnames=["partition", "steps", "records"])
def simulate(
    network: Network, *, partition: Partition, steps: int, records: bool = False
) -> tuple[jax.Array, jax.Array | None]:
    """Every neuron's spike count, and if it `records`, its spikes in each step."""
    excitatory_count = partition.neurons * 4 // 5

    def on_device(state: coba.State, excitatory: ShardedCSR, inhibitory: ShardedCSR) -> tuple:
        def step(carry: tuple[coba.State, jax.Array], _: None) -> tuple:
            state, own = coba.fire(carry[0])
            spikes = partition.exchange(own)
            ge = jo.accumulate(state.ge, spikes[:excitatory_count], excitatory)
            gi = jo.accumulate(state.gi, spikes[excitatory_count:], inhibitory)
            return (state._replace(ge=ge, gi=gi), carry[1] + own), own if records else None

        result: tuple = lax.scan(step, (state, jnp.zeros_like(state.v, int)), length=steps)
        return result[0][1], result[1]

    return jax.shard_map(
        on_device,
        mesh=partition.mesh,
        in_specs=(partition.spec, network[1].specs, network[2].specs),
        out_specs=(partition.spec, jax.P(None, partition.axis)),
    )(*network)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    coba.add_network_arguments(parser)
    parser.add_argument("--save", type=Path, help="a .npy file for each spike's step and neuron")
    parser.add_argument("--cpu-devices", type=int, help="run on so many CPU devices a process")
    parser.add_argument("--coordinator", help="HOST:PORT, at which process 0 listens")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process", type=int, default=0, help="this one's number, from 0")
    args = parser.parse_args()
    coba.check_network_arguments(parser, args)
    if not 0 <= args.process < args.processes:
        parser.error("--process must be from 0 to one less than --processes")
    if args.processes > 1 and not args.coordinator:
        parser.error("several processes need --coordinator")
    if args.cpu_devices is not None and not 1 <= args.cpu_devices <= 256:
        parser.error("--cpu-devices must be from 1 to 256")
    if args.save and not args.save.parent.is_dir():
        parser.error(f"--save: there is no folder {args.save.parent}")
    if args.save and args.neurons * args.duration / coba.DT > 2**32:
        parser.error("--save takes at most 2^32 neurons times steps")
    return args


def main() -> None:
    args = parse_arguments()
    if args.cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.processes > 1:
        address = args.coordinator
        jax.distributed.initialize(
            address, args.processes, args.process, coordinator_bind_address=address
        )

    mesh = jax.sharding.Mesh(jax.devices(), ["neurons"])
    partition, network = build(args.neurons, args.seed, mesh)
    steps = round(args.duration / coba.DT)
    run = simulate.lower(
        network, partition=partition, steps=steps, records=bool(args.save)
    ).compile()
    start = time.perf_counter()
    counts, raster = jax.block_until_ready(run(network))
    seconds = time.perf_counter() - start

    counts, raster = jax.tree.map(partition.join, (counts, raster))
    if jax.process_index() == 0:
        held = sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(network))
        print(f"{args.neurons:,} neurons; devices: {mesh.size}; processes: {jax.process_count()}")
        print(f"a device holds {held:,} bytes, and sends {partition.width // 8:,} in a step")
        print(f"mean rate: {counts.mean() / (steps * coba.DT / 1000):.1f} Hz")
        print(f"speed: {seconds / steps * 1e6:.1f} us a step")
        if args.save:
            np.save(args.save, np.argwhere(raster))


if __name__ == "__main__":
    main()
