"""Trains a recurrent network of adaptive spiking neurons to name spoken digits.

The two HDF5 files have the layout of the Spiking Heidelberg Digits (Cramer et al. 2020): an array
for each recording in `spikes/times` (seconds) and in `spikes/units`, and its number in `labels`.
The network hears the first second. It is plain JAX, whose time loop `jo.scan` makes one kernel.

`--density 0.1 --delays 16` keeps a tenth of the recurrent connections, and learns a delay for each.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from tqdm import tqdm

import jax_ops as jo

STEPS, DT = 250, 0.004
BATCH, LEARNING_RATE = 128, 0.01
# Delays are learnt in units of this many steps, so that they move faster than weights.
DELAY_UNIT = 10
MOST_UNITS, MOST_LABELS, MOST_EVENTS = 1 << 16, 1 << 16, 1 << 30
# More takes XLA many minutes to compile for a CPU.
UNROLLS = (1, 2) if jax.default_backend() == "cpu" else (1, 10, 16)
Scan = Callable[..., Any]


class Recordings(NamedTuple):
    """A row for each, padded with the unit -1."""

    times: Any
    units: Any
    labels: Any

    def take(self, chosen: Any) -> "Recordings":
        return Recordings(*(x[chosen] for x in self))


class Design(NamedTuple):
    """What is not learnt."""

    scan: Scan = jo.scan
    graph: jo.CSR | None = None  # Of the recurrent connections, unless there are all of them.
    longest_delay: int = 0


class Network(NamedTuple):
    input: jax.Array
    recurrent: jax.Array
    delays: jax.Array | None
    output: jax.Array
    # The logits of what each neuron's potential and adaptation keep in a step.
    potential: jax.Array
    adaptation: jax.Array


def load(path: Path) -> Recordings:
    names = "spikes/times", "spikes/units", "labels"
    with h5py.File(path) as file:
        if lacking := [name for name in names if not isinstance(file.get(name), h5py.Dataset)]:
            raise ValueError(f"it has no dataset {lacking[0]}")
        times, units, labels = (np.atleast_1d(file[name][()]) for name in names)
    lengths = [np.size(x) for x in times]
    if not 0 < len(times) == labels.size or lengths != [np.size(x) for x in units]:
        raise ValueError("it needs recordings, each with one label and with a unit for each time")
    if len(times) * max(lengths) > MOST_EVENTS:
        raise ValueError(f"recordings times the events of the longest may be {MOST_EVENTS:,}")
    is_event = np.arange(max(lengths)) < np.array(lengths)[:, None]
    padded = np.zeros(is_event.shape, np.float32), np.full(is_event.shape, -1, np.int32)
    padded[0][is_event] = np.hstack(times)
    padded[1][is_event] = _numbers("units", np.hstack(units), MOST_UNITS)
    if not np.all(padded[0] >= 0) or not np.any(padded[0][is_event] < STEPS * DT):
        raise ValueError("times must be in seconds from the start of each recording")
    if np.median(padded[0][is_event]) > 10 * STEPS * DT:
        raise ValueError("most spikes come after ten seconds; times must be in seconds")
    return Recordings(*padded, _numbers("labels", labels.ravel(), MOST_LABELS))


def _numbers(name: str, values: np.ndarray, count: int) -> np.ndarray:
    if values.dtype.kind not in "iuf" or not np.isin(values, np.arange(count)).all():
        raise ValueError(f"{name} must be whole numbers from 0 to {count - 1:,}")
    return values.astype(np.int32)


def connect(
    design: Design, inputs: int, neurons: int, classes: int, rng: np.random.Generator
) -> Network:
    entries = (neurons, neurons) if design.graph is None else (design.graph.nnz,)
    longest = design.longest_delay / DELAY_UNIT
    drawn = (
        rng.normal(0, np.sqrt(128 / inputs), (inputs, neurons)),
        rng.normal(0, 1.6 / np.sqrt(np.prod(entries) / neurons), entries),
        rng.uniform(0, longest, entries) if longest else None,
        rng.normal(0, 0.8 / np.sqrt(neurons), (neurons, classes)),
        rng.uniform(0.5, 2.5, neurons),
        rng.uniform(2, 4, neurons),
    )
    return Network(*jax.tree.map(partial(jnp.asarray, dtype=float), drawn))


def logits(design: Design, network: Network, heard: Recordings) -> jax.Array:
    kept, remembered = jax.nn.sigmoid(network.potential), jax.nn.sigmoid(network.adaptation)
    W = network.recurrent if design.graph is None else design.graph.with_data(network.recurrent)

    def step(state: tuple[Any, ...], given: tuple[jax.Array, jax.Array]) -> Any:
        (v, w, spikes, ring), (t, current) = state, given
        if network.delays is None:
            arrived = spikes @ W
        else:
            delays = (DELAY_UNIT * network.delays).clip(0, design.longest_delay)
            arrived, ring = jo.take_arrivals(jo.deliver_delayed(ring, t, spikes, W, delays), t)
        w = remembered * w + (1 - remembered) * spikes
        v = kept * v * (1 - lax.stop_gradient(spikes)) + (1 - kept) * (current + arrived)
        spikes = jo.spike(v - 1 - 2 * w)
        return (v, w, spikes, ring), spikes

    counts = jo.bin_events(heard.times, heard.units, STEPS, len(network.input), DT)
    currents = jnp.moveaxis(counts, -2, 0).astype(float) @ network.input
    rest, ring = jnp.zeros_like(currents[0]), None
    if network.delays is not None:
        ring = jnp.zeros((*rest.shape[:-1], design.longest_delay + 1, rest.shape[-1]))
    spikes = design.scan(step, (rest, rest, rest, ring), (jnp.arange(STEPS), currents))[1]
    return spikes.sum(axis=0) @ network.output / 10


def loss(design: Design, network: Network, heard: Recordings) -> jax.Array:
    found = logits(design, network, heard)
    return optax.softmax_cross_entropy_with_integer_labels(found, heard.labels).mean()


def trainer(design: Design, optimizer: Any) -> Callable[..., Any]:
    @jax.jit
    def update(network: Network, state: Any, train: Recordings, chosen: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(partial(loss, design))(network, train.take(chosen))
        changes, state = optimizer.update(gradients, state)
        network = optax.apply_updates(network, changes)
        if network.delays is not None:
            delays = network.delays.clip(0, design.longest_delay / DELAY_UNIT)
            network = network._replace(delays=delays)
        return network, state, value

    return update


def batches(train: Recordings, rng: np.random.Generator) -> np.ndarray:
    order = rng.permutation(len(train.labels))
    size = min(BATCH, len(order))
    return order[: len(order) // size * size].reshape(-1, size)


def accuracy(design: Design, network: Network, test: Recordings) -> jax.Array:
    found = lax.map(partial(logits, design, network), test, batch_size=BATCH)
    return (found.argmax(axis=1) == test.labels).mean()


def fit(
    design: Design,
    network: Network,
    files: list[Recordings],
    epochs: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """For each epoch: the training loss, and the accuracy on the test file."""
    (train, test), tester = files, jax.jit(partial(accuracy, design))
    schedule = optax.linear_schedule(LEARNING_RATE, 0, epochs * len(batches(train, rng)))
    optimizer = optax.adam(schedule)
    update, state, curve = trainer(design, optimizer), optimizer.init(network), []
    for _ in (progress := tqdm(range(epochs), desc="training", unit="epoch")):
        losses = []
        for chosen in batches(train, rng):
            network, state, value = update(network, state, train, chosen)
            losses.append(value)
        curve.append([np.mean(losses), tester(network, test)])
        progress.set_postfix_str(f"loss {curve[-1][0]:.3f}, test {curve[-1][1]:.1%}")
    return np.array(curve)


def time_epoch(
    design: Design, network: Network, train: Recordings, rng: np.random.Generator
) -> float:
    """In seconds, without compiling."""
    optimizer, order = optax.adam(LEARNING_RATE), batches(train, rng)
    update, state = trainer(design, optimizer), optimizer.init(network)
    jax.block_until_ready(update(network, state, train, order[0]))
    start = time.perf_counter()
    for chosen in order:
        network, state, _ = update(network, state, train, chosen)
    jax.block_until_ready(network)
    return time.perf_counter() - start


def plot(curve: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    figure, epochs = Figure(figsize=(9, 3.5), layout="constrained"), np.arange(len(curve)) + 1
    left, right = figure.subplots(1, 2)
    left.semilogy(epochs, curve[:, 0], "o-")
    left.set(xlabel="epoch", title="Training loss")
    right.plot(epochs, 100 * curve[:, 1], "o-")
    right.set(xlabel="epoch", title="Test recordings named correctly (%)")
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--neurons", type=int, default=256)
    parser.add_argument("--density", type=float, default=1, help="of recurrent connections")
    parser.add_argument("--delays", type=int, default=0, help="learn them, up to this many steps")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-timing", action="store_true", help="skip the race with lax.scan")
    parser.add_argument("--plot", type=Path, default=Path("spoken_digits.png"))
    args = parser.parse_args()
    if not 1 <= args.neurons <= 8192:
        parser.error("--neurons must be from 1 to 8,192")
    if not 0 < args.density <= 1:
        parser.error("--density must be above 0, and at most 1")
    if not 0 <= args.delays < STEPS:
        parser.error(f"--delays must be from 0 to {STEPS - 1}")
    if not 1 <= args.epochs <= 100_000:
        parser.error("--epochs must be from 1 to 100,000")
    if args.seed < 0:
        parser.error("--seed must not be negative")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")
    both = []
    for path in args.train, args.test:
        try:
            both.append(jax.device_put(load(path)))
        except (OSError, ValueError, TypeError) as error:
            parser.error(f"{path} must be unpacked HDF5 in the layout that --help gives: {error}")

    design, rng = Design(longest_delay=args.delays), np.random.default_rng(args.seed)
    if args.density < 1:
        key, row = jax.random.key(rng.integers(2**31)), max(int(args.density * args.neurons), 1)
        graph = jo.connect.fixed_outdegree(key, (args.neurons, args.neurons), row)
        design = design._replace(graph=graph.prepare())
    inputs = max(int(x.units.max()) for x in both) + 1
    network = connect(design, inputs, args.neurons, max(int(x.labels.max()) for x in both) + 1, rng)
    curve = fit(design, network, both, args.epochs, rng)
    print(f"{inputs:,} inputs and {args.neurons:,} neurons on {jax.devices()[0].device_kind}")
    print(f"test accuracy: {curve[-1, 1]:.1%}")
    plot(curve, args.plot)
    print(f"learning curve: {args.plot}")
    if not args.no_timing:
        ours = time_epoch(design, network, both[0], rng)
        plain = [design._replace(scan=partial(lax.scan, unroll=k)) for k in UNROLLS]
        theirs = min(time_epoch(each, network, both[0], rng) for each in plain)
        print(f"an epoch: {ours:.3g} s with jo.scan, {theirs:.3g} s with lax.scan at its best")


if __name__ == "__main__":
    main()
