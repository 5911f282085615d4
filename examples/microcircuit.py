"""The cortical microcircuit of Potjans and Diesmann (2014): prints its rates and its speed.

At full scale it has 77,169 neurons and 299 million synapses. Parameters and reference rates are
those of the reference model, INM-6/microcircuit-PD14-model. Units are ms, mV and pA.
"""

import argparse
import os
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from statistics import NormalDist

import jax
import numpy as np

import jax_ops as jo
from jax_ops import sim

NAMES = "L23E", "L23I", "L4E", "L4I", "L5E", "L5I", "L6E", "L6I"
NEURONS = np.array([20683, 5834, 21915, 5479, 4850, 1065, 14395, 2948])
EXTERNAL_INPUTS = np.array([1600, 1500, 2100, 1900, 2000, 1900, 2900, 2100])
V_MEAN = -68.28, -63.16, -63.33, -63.45, -63.11, -61.66, -66.72, -61.43
V_SD = 5.36, 4.57, 4.74, 4.94, 4.94, 4.55, 5.46, 4.48
REFERENCE_HZ = np.array([0.903, 2.965, 4.414, 5.876, 7.569, 8.633, 1.105, 7.829])
# Targets by sources, as are the next two.
PROBABILITY = np.array(
    [
        [0.1009, 0.1689, 0.0437, 0.0818, 0.0323, 0, 0.0076, 0],
        [0.1346, 0.1371, 0.0316, 0.0515, 0.0755, 0, 0.0042, 0],
        [0.0077, 0.0059, 0.0497, 0.135, 0.0067, 0.0003, 0.0453, 0],
        [0.0691, 0.0029, 0.0794, 0.1597, 0.0033, 0, 0.1057, 0],
        [0.1004, 0.0622, 0.0505, 0.0057, 0.0831, 0.3726, 0.0204, 0],
        [0.0548, 0.0269, 0.0257, 0.0022, 0.06, 0.3158, 0.0086, 0],
        [0.0156, 0.0066, 0.0211, 0.0166, 0.0572, 0.0197, 0.0396, 0.2252],
        [0.0364, 0.001, 0.0034, 0.0005, 0.0277, 0.008, 0.0658, 0.1443],
    ]
)
SYNAPSES = np.log1p(-PROBABILITY) / np.log1p(-1 / np.outer(NEURONS, NEURONS))
WEIGHT = 87.81
WEIGHTS = WEIGHT * np.tile([1, -4], (8, 4))
WEIGHTS[NAMES.index("L23E"), NAMES.index("L4E")] *= 2
DT, TAU_SYNAPSE, EXTERNAL_HZ, SETTLING = 0.1, 0.5, 8, 500
PIECE, QUANTILES = 1 << 20, 1 << 16


def key_of(rng: np.random.Generator) -> jax.Array:
    return jax.random.key(int(rng.integers(2**31)))


def delay_table(mean: float) -> np.ndarray:
    """Equally likely delays in steps, from a normal distribution with half its mean as deviation.

    As in NEST, none is below half a step, and `v` first moves a step after it.
    """
    normal = NormalDist(mean, mean / 2)
    shares = np.linspace(normal.cdf(DT / 2), 1, 2 * QUANTILES + 1)[1::2]
    return np.array([normal.inv_cdf(share) / DT + 1.5 for share in shares.tolist()], np.uint8)


def project(
    pool: Executor,
    rng: np.random.Generator,
    source: sim.Population,
    target: sim.Population,
    count: int,
    weight: float,
    delays: np.ndarray,
) -> sim.Projection:
    """The pool draws its weights and delays, in pieces."""
    weights, steps = np.empty(count, np.float32), np.empty(count, np.uint8)

    def draw(start: int, rng: np.random.Generator) -> None:
        own = rng.standard_normal(out=weights[start:][:PIECE], dtype=np.float32)
        own *= weight / 10
        own += weight
        steps[start:][:PIECE] = delays[rng.integers(QUANTILES, size=len(own), dtype=np.uint16)]

    starts = range(0, count, PIECE)
    drawing = pool.map(draw, starts, rng.spawn(len(starts)))
    W = jo.connect.fixed_total(key_of(rng), (source.size, target.size), count, allow_repeats=True)
    list(drawing)
    return sim.Projection(source, target, W.with_data(weights), delay_steps=steps)


def microcircuit(key: jax.Array, scale: float = 1.0) -> tuple[sim.Network, sim.State]:
    """`scale` shrinks both the populations and each neuron's inputs.

    Weights then grow and a current is added, to keep the variance and the mean of the input (van
    Albada et al. 2015).
    """
    gain = float(scale**-0.5)
    # NEST counts its refractory 2 ms from the end of the step that fired.
    neuron = sim.LIF(
        tau=10, rest=-65, threshold=-50, reset=-65, refractory=2 + DT, resistance=10 / 250
    )
    synapses = {"current": sim.Current(tau=TAU_SYNAPSE)}
    sizes = np.round(NEURONS * scale).astype(int)
    layers = [sim.Population(*pair, neuron, synapses) for pair in zip(NAMES, sizes, strict=True)]
    # JAX's own generator would compile anew for each size.
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))

    counts = np.round(SYNAPSES * scale**2).astype(int)
    delays = delay_table(1.5), delay_table(0.75)
    jobs = [
        (
            rng.spawn(1)[0],
            layers[j],
            layers[i],
            counts[i, j],
            gain * float(WEIGHTS[i, j]),
            delays[j % 2],
        )
        for i, j in np.argwhere(counts)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool, ThreadPoolExecutor(8) as builders:
        largest_first = sorted(enumerate(jobs), key=lambda pair: -pair[1][3])
        started = {k: builders.submit(project, pool, *job) for k, job in largest_first}
    projections = [started[k].result() for k in range(len(jobs))]
    external = EXTERNAL_INPUTS * EXTERNAL_HZ
    mean = ((SYNAPSES * WEIGHTS) @ REFERENCE_HZ / NEURONS + external * WEIGHT) * TAU_SYNAPSE / 1000
    inputs: list[sim.Poisson | sim.Constant] = []
    start = {}
    for i, layer in enumerate(layers):
        inputs.append(sim.Poisson(layer, scale * external[i], gain * WEIGHT))
        inputs.append(sim.Constant(layer, (1 - 1 / gain) * mean[i]))
        start[layer.name] = {"v": rng.normal(V_MEAN[i], V_SD[i], layer.size)}
    network = sim.Network(layers, projections, inputs, dt=DT)
    return network, network.init(key_of(rng), start)


def plot(network: sim.Network, state: sim.State, path: Path) -> None:
    from matplotlib.figure import Figure

    record = [sim.Spikes(layer[: layer.size // 4]) for layer in network.populations]
    _, rasters = network.run(state, network.steps(400), record)
    figure = Figure(figsize=(9, 9), layout="constrained")
    rows = figure.subplots(len(NAMES), sharex=True, height_ratios=np.sqrt(NEURONS).tolist())
    for name, spikes, ax in zip(NAMES, rasters, rows, strict=True):
        sim.plot_raster(spikes, DT, ax=ax, color="C0" if name.endswith("E") else "C3", ms=1.5)
        ax.set(ylabel=name, yticks=[])
        ax.label_outer()
    figure.suptitle("Cortical microcircuit: a quarter of each population")
    figure.savefig(path, dpi=150)


def main() -> None:
    is_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scale", type=float, default=1 if is_gpu else 0.1, help="(default: 1 on a GPU, else 0.1)"
    )
    parser.add_argument("--duration", type=float, default=10_000, help="model time, in ms")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, help="where to save a raster plot")
    args = parser.parse_args()
    if not 0.01 <= args.scale <= 1:
        parser.error("--scale must be from 0.01 to 1")
    if not 1 <= args.duration <= 1e7:
        parser.error("--duration must be from 1 to 10,000,000 ms")
    if not 0 <= args.seed < 2**31:
        parser.error("--seed must be from 0 to 2,147,483,647")
    if args.plot and not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")

    start, device = time.perf_counter(), jax.devices()[0]
    network, state = microcircuit(jax.random.key(args.seed), args.scale)
    neurons = sum(layer.size for layer in network.populations)
    synapses = sum(projection.W.nnz for projection in network.projections)
    print(f"{neurons:,} neurons and {synapses:,} synapses on {device.device_kind}")
    print(f"built in {time.perf_counter() - start:.1f} s")

    record = [sim.Counts(layer) for layer in network.populations]
    state, _ = network.simulate(state, network.steps(SETTLING), record, progress=False)
    start = time.perf_counter()
    state, counts = network.simulate(state, network.steps(args.duration), record)
    seconds, model_seconds = time.perf_counter() - start, args.duration / 1000

    print("population  rate (Hz)  reference")
    for name, spikes, reference in zip(NAMES, counts, REFERENCE_HZ, strict=True):
        print(f"{name:<10}{np.mean(spikes) / model_seconds:>11.3f}{reference:>11.3f}")
    print(f"wall time over model time: {seconds / model_seconds:.3f}")
    if memory := device.memory_stats():
        print(f"peak device memory: {memory['peak_bytes_in_use'] / 1e9:.2f} GB")
    if args.plot:
        plot(network, state, args.plot)
        print(f"raster plot: {args.plot}")


if __name__ == "__main__":
    main()
