"""Trains a sparse recurrent spiking network on scikit-learn's handwritten digits.

Pixels fire at random, as often as they are dark. They drive leaky integrate-and-fire neurons, which
reach each other and ten outputs; the output that gets the most input names the digit. Gradients
pass back through time, and through each spike by its surrogate.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
from jax import lax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import jax_ops as jo

PIXELS, DIGITS, DARKEST = 64, 10, 16
STEPS, BATCH, LEARNING_RATE = 32, 64, 0.01
DECAY, THRESHOLD = 0.9, 1.0
# The entries of a row: from a pixel, from a neuron to others, and from a neuron to the outputs.
INPUT_SHARE, RECURRENT_SYNAPSES, OUTPUT_SYNAPSES = 0.25, 32, 5


class Network(NamedTuple):
    """Three matrices, or their weights."""

    input: Any
    recurrent: Any
    output: Any


def connect(neurons: int, rng: np.random.Generator, deterministic: bool = False) -> Network:
    def matrix(shape: tuple[int, int], density: float, gain: float) -> jo.CSR:
        links = scipy.sparse.random_array(shape, density=min(density, 1), format="csr", rng=rng)
        links.data = rng.normal(0, gain / np.sqrt(links.nnz / shape[1]), links.nnz)
        return jo.CSR.from_scipy_sparse(links).prepare(deterministic, only="s @ W")

    return Network(
        matrix((PIXELS, neurons), INPUT_SHARE, 0.3),
        matrix((neurons, neurons), RECURRENT_SYNAPSES / neurons, 0.2),
        matrix((neurons, DIGITS), OUTPUT_SYNAPSES / DIGITS, 1.0),
    )


def with_weights(network: Network, weights: Network) -> Network:
    return Network(*(W.with_data(data) for W, data in zip(network, weights, strict=True)))


def simulate(network: Network, train: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From pixel spikes `[steps, batch, pixels]` to logits, and the share of neurons active."""

    def step(state: tuple[jax.Array, jax.Array], pixels: jax.Array) -> Any:
        v, spikes = state
        v = DECAY * v + pixels @ network.input + spikes @ network.recurrent
        spikes = jo.spike(v - THRESHOLD)
        return (v - THRESHOLD * lax.stop_gradient(spikes), spikes), spikes

    rest = jnp.zeros((train.shape[1], network.recurrent.shape[0]), network.recurrent.dtype)
    rates = lax.scan(step, (rest, rest), train)[1].mean(axis=0)
    return rates @ network.output, rates.mean()


def loss(network: Network, train: jax.Array, labels: jax.Array) -> jax.Array:
    logits, activity = simulate(network, train)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean() + activity


@jax.jit
def evaluate(network: Network, images: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits, activity = simulate(network, jo.rate_code(jax.random.key(0), images, STEPS))
    return (logits.argmax(axis=1) == labels).mean(), activity


@partial(jax.jit, static_argnames="share")
def regrown(network: Network, state: Any, key: jax.Array, share: float) -> tuple[Network, Any]:
    """With random synapses in place of the weakest recurrent ones. `state` is the optimiser's."""
    W = network.recurrent
    weakest = lax.top_k(-abs(W.data), int(share * W.nnz))[1]
    W, move = W.rewire(weakest, *jax.random.randint(key, (2, len(weakest)), 0, W.shape[0]))

    def moved(part: Any) -> Any:
        return part._replace(recurrent=move(part.recurrent)) if isinstance(part, Network) else part

    state = jax.tree.map(moved, state, is_leaf=lambda part: isinstance(part, Network))
    return network._replace(recurrent=W), state


def fit(network: Network, epochs: int, rng: np.random.Generator, regrow: float = 0) -> np.ndarray:
    """For each epoch: the training loss, and the accuracy and activity on held-out digits."""
    digits = load_digits()
    images, held_images, labels, held_labels = train_test_split(
        digits.data / DARKEST, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    batches = len(images) // BATCH
    optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, epochs * batches))

    @jax.jit
    def update(network: Network, state: Any, key: jax.Array, images: Any, labels: Any) -> Any:
        train, weights = jo.rate_code(key, images, STEPS), Network(*(W.data for W in network))
        value, gradients = jax.value_and_grad(
            lambda weights: loss(with_weights(network, weights), train, labels)
        )(weights)
        changes, state = optimizer.update(gradients, state)
        return with_weights(network, optax.apply_updates(weights, changes)), state, value

    state, curve = optimizer.init(Network(*(W.data for W in network))), []
    for epoch in (progress := tqdm(range(epochs), desc="training", unit="epoch")):
        # Later, the learning rate is too low for new synapses to grow.
        if regrow and 0 < epoch < 2 * epochs / 3:
            network, state = regrown(network, state, jax.random.key(rng.integers(2**31)), regrow)
        losses = []
        for chosen in rng.permutation(len(images))[: batches * BATCH].reshape(batches, BATCH):
            key = jax.random.key(rng.integers(2**31))
            network, state, value = update(network, state, key, images[chosen], labels[chosen])
            losses.append(value)
        curve.append([np.mean(losses), *evaluate(network, held_images, held_labels)])
        progress.set_postfix_str(f"loss {curve[-1][0]:.3f}, held out {curve[-1][1]:.1%}")
    return np.array(curve)


def plot(curve: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    figure, epochs = Figure(figsize=(9, 3.5), layout="constrained"), np.arange(len(curve)) + 1
    left, right = figure.subplots(1, 2)
    left.semilogy(epochs, curve[:, 0], "o-")
    left.set(xlabel="epoch", title="Training loss")
    right.plot(epochs, 100 * curve[:, 1], "o-")
    right.set(xlabel="epoch", title="Held-out digits named correctly (%)")
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--neurons", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--regrow", type=float, default=0, help="share of synapses, each epoch")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--deterministic", action="store_true", help="repeat GPU sums bit for bit")
    parser.add_argument("--plot", type=Path, default=Path("train_snn.png"))
    args = parser.parse_args()
    if not 1 <= args.neurons <= 100_000:
        parser.error("--neurons must be from 1 to 100,000")
    if not 1 <= args.epochs <= 100_000:
        parser.error("--epochs must be from 1 to 100,000")
    if not 0 <= args.regrow <= 1:
        parser.error("--regrow must be from 0 to 1")
    if args.seed < 0:
        parser.error("--seed must not be negative")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")

    rng = np.random.default_rng(args.seed)
    network = connect(args.neurons, rng, args.deterministic)
    curve = fit(network, args.epochs, rng, args.regrow)
    synapses = sum(W.nnz for W in network)
    print(f"{args.neurons:,} neurons and {synapses:,} synapses on {jax.devices()[0].device_kind}")
    print(f"held-out accuracy: {curve[-1, 1]:.1%}, with {curve[-1, 2]:.1%} of neurons active")
    plot(curve, args.plot)
    print(f"learning curve: {args.plot}")


if __name__ == "__main__":
    main()
