"""The COBA network (Vogels and Abbott 2005): prints its rate and speed, and saves a raster plot.

Leaky integrate-and-fire neurons with conductance synapses and a constant drive. The first four
fifths are excitatory, and each neuron reaches 80 others at random. Units are ms and mV.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops as jo

DT = 0.1
REST, THRESHOLD, DRIVE, INHIBITORY_REVERSAL = -60.0, -50.0, 20.0, -80.0
TAU_MEMBRANE, TAU_EXCITATORY, TAU_INHIBITORY = 20.0, 5.0, 10.0
EXCITATORY_WEIGHT, INHIBITORY_WEIGHT = 0.6, 6.7
REFRACTORY_STEPS = 50
SYNAPSES_PER_NEURON = 80
PLOTTED_NEURONS = 400


class State(NamedTuple):
    v: jax.Array
    ge: jax.Array
    gi: jax.Array
    steps_since_spike: jax.Array


def fire(state: State) -> tuple[State, jax.Array]:
    """One step of the neurons alone, and their spikes."""
    v, ge, gi, steps_since_spike = state
    is_free = steps_since_spike >= REFRACTORY_STEPS
    current = (REST - v) - ge * v + gi * (INHIBITORY_REVERSAL - v) + DRIVE
    v = jnp.where(is_free, v + DT / TAU_MEMBRANE * current, v)
    spikes = is_free & (v > THRESHOLD)
    return State(
        v=jnp.where(spikes, REST, v),
        ge=ge * (1 - DT / TAU_EXCITATORY),
        gi=gi * (1 - DT / TAU_INHIBITORY),
        steps_since_spike=jnp.where(spikes, 1, steps_since_spike + 1),
    ), spikes


# Adds the spikes of one population to a conductance: `(g, spikes, W)` to `g + spikes @ W`.
Deliver = Callable[..., jax.Array]


def step(
    state: State, excitatory: jo.CSR, inhibitory: jo.CSR, deliver: Deliver = jo.accumulate
) -> tuple[State, jax.Array]:
    state, spikes = fire(state)
    split = spikes.size * 4 // 5
    return state._replace(
        ge=deliver(state.ge, spikes[:split], excitatory),
        gi=deliver(state.gi, spikes[split:], inhibitory),
    ), spikes


def initial_state(neurons: int, rng: np.random.Generator) -> State:
    return State(
        v=jnp.asarray(rng.uniform(REST, THRESHOLD, neurons), jnp.float32),
        ge=jnp.asarray(rng.normal(4, 1.5, neurons), jnp.float32),
        gi=jnp.asarray(rng.normal(20, 12, neurons), jnp.float32),
        steps_since_spike=jnp.full(neurons, REFRACTORY_STEPS, jnp.int32),
    )


def connect(neurons: int, rng: np.random.Generator) -> tuple[jo.CSR, jo.CSR]:
    def projection(sources: int, weight: float) -> jo.CSR:
        key, p = jax.random.key(rng.integers(2**31)), SYNAPSES_PER_NEURON / neurons
        return jo.connect.fixed_probability(key, (sources, neurons), p, np.float32(weight))

    split = neurons * 4 // 5
    return projection(split, EXCITATORY_WEIGHT), projection(neurons - split, INHIBITORY_WEIGHT)


@partial(jax.jit, static_argnames=["steps", "stride"])
def simulate(
    state: State, excitatory: jo.CSR, inhibitory: jo.CSR, *, steps: int, stride: int = 1
) -> tuple[jax.Array, jax.Array]:
    """Every neuron's spike count, and the spikes of every `stride`-th neuron at each step."""

    def advance(
        carry: tuple[State, jax.Array], _: None
    ) -> tuple[tuple[State, jax.Array], jax.Array]:
        state, spikes = step(carry[0], excitatory, inhibitory)
        return (state, carry[1] + spikes), spikes[::stride]

    (_, counts), raster = lax.scan(
        advance, (state, jnp.zeros(state.v.size, jnp.int32)), length=steps
    )
    return counts, raster


def plot(raster: np.ndarray, stride: int, neurons: int, path: Path) -> None:
    from matplotlib.figure import Figure

    steps, shown = np.nonzero(raster)
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    is_excitatory = shown * stride < neurons * 4 // 5
    for name, chosen in ("excitatory", is_excitatory), ("inhibitory", ~is_excitatory):
        axes.plot(steps[chosen] * DT, shown[chosen] * stride, ".", markersize=1.5, label=name)
    axes.set(xlabel="time (ms)", ylabel="neuron", xlim=(0, len(raster) * DT), ylim=(0, neurons))
    axes.set_title(f"COBA network: {raster.shape[1]:,} of {neurons:,} neurons")
    figure.legend(loc="outside right upper", markerscale=8)
    figure.savefig(path, dpi=150)


def add_network_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--neurons", type=int, default=4000)
    parser.add_argument("--duration", type=float, default=1000, help="model time, in ms")
    parser.add_argument("--seed", type=int, default=0)


def check_network_arguments(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if not SYNAPSES_PER_NEURON <= args.neurons <= 25_000_000:
        parser.error(f"--neurons must be from {SYNAPSES_PER_NEURON} to 25,000,000")
    if not DT <= args.duration <= 1e6:
        parser.error(f"--duration must be from {DT} to 1,000,000 ms")
    if args.seed < 0:
        parser.error("--seed must not be negative")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_network_arguments(parser)
    parser.add_argument("--plot", type=Path, default=Path("coba.png"))
    args = parser.parse_args()
    check_network_arguments(parser, args)
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")

    rng = np.random.default_rng(args.seed)
    excitatory, inhibitory = connect(args.neurons, rng)
    network = initial_state(args.neurons, rng), excitatory, inhibitory
    steps, stride = round(args.duration / DT), max(1, args.neurons // PLOTTED_NEURONS)
    jax.block_until_ready(simulate(*network, steps=1, stride=stride))  # Compiles the GPU kernels.
    compiled = simulate.lower(*network, steps=steps, stride=stride).compile()
    start = time.perf_counter()
    counts, raster = jax.block_until_ready(compiled(*network))
    seconds = time.perf_counter() - start

    model_seconds = steps * DT / 1000
    synapses = excitatory.nnz + inhibitory.nnz
    print(f"{args.neurons:,} neurons and {synapses:,} synapses on {jax.devices()[0].device_kind}")
    print(f"mean rate: {np.mean(np.asarray(counts)) / model_seconds:.1f} Hz")
    print(f"speed: {seconds / steps * 1e6:.1f} us a step, {model_seconds / seconds:.2f}x real time")
    try:
        plot(np.asarray(raster), stride, args.neurons, args.plot)
    except ModuleNotFoundError:
        print("no raster plot: it needs `pip install matplotlib`")
    else:
        print(f"raster plot: {args.plot}")


if __name__ == "__main__":
    main()
