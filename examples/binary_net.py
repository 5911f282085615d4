"""Trains a binarized network on scikit-learn's handwritten digits, and runs it from packed bits.

Every weight and activation counts as -1 or +1. Training keeps a float behind each weight, and
passes gradients straight through the signs. The trained network needs one bit for each weight.
"""

import argparse
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import jax_ops as jo

PIXELS, DIGITS, DARKEST = 64, 10, 16
# Bits for each pixel.
LEVELS = 8
BATCH, LEARNING_RATE = 64, 0.02
# The share of input bits that training flips, so that the network does not learn images by heart.
NOISE = 0.1


class Layer(NamedTuple):
    # Floats `[out, in]` in training, and then uint32 words.
    weights: Any
    bias: Any


def thermometer(images: Any) -> jax.Array:
    """A darker pixel sets more of its bits."""
    levels = jnp.arange(LEVELS) * DARKEST / LEVELS
    return (images[..., None] > levels).reshape(len(images), PIXELS * LEVELS)


def initial_layers(neurons: int, rng: np.random.Generator) -> list[Layer]:
    return [
        Layer(jnp.asarray(rng.uniform(-0.3, 0.3, (outputs, inputs))), jnp.zeros(outputs))
        for inputs, outputs in pairwise([PIXELS * LEVELS, neurons, neurons, DIGITS])
    ]


def logits(layers: list[Layer], x: jax.Array) -> jax.Array:
    for weights, bias in layers:
        # Gradients pass where |x| <= 1. Scaling by a power of two changes no sign and no order.
        scale = 2.0 ** -np.round(np.log2(weights.shape[1]) / 2)
        x = (jo.binary_linear(x, weights) + bias) * scale
    return x


def fit(
    layers: list[Layer], images: Any, labels: Any, epochs: int, rng: np.random.Generator
) -> list[Layer]:
    batches = len(images) // BATCH
    optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, epochs * batches))

    def loss(layers: list[Layer], bits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits(layers, bits), labels).mean()

    @jax.jit
    def update(layers: list[Layer], state: Any, images: Any, flips: Any, labels: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(layers, thermometer(images) ^ flips, labels)
        changes, state = optimizer.update(gradients, state)
        # A weight beyond 1 would get no gradient again.
        layers = [Layer(w.clip(-1, 1), bias) for w, bias in optax.apply_updates(layers, changes)]
        return layers, state, value

    state = optimizer.init(layers)
    for _ in (progress := tqdm(range(epochs), desc="training", unit="epoch")):
        losses = []
        for chosen in rng.permutation(len(images))[: batches * BATCH].reshape(batches, BATCH):
            flips = rng.random((BATCH, PIXELS * LEVELS)) < NOISE
            layers, state, value = update(layers, state, images[chosen], flips, labels[chosen])
            losses.append(value)
        progress.set_postfix_str(f"loss {np.mean(losses):.3f}")
    return layers


def pack(layers: list[Layer]) -> list[Layer]:
    return [Layer(jo.pack_bits(weights), bias) for weights, bias in layers]


@jax.jit
def predict_packed(layers: list[Layer], images: jax.Array) -> jax.Array:
    x = thermometer(images)
    for words, bias in layers:
        x = jo.bit_matmul(jo.pack_bits(x), words, k=x.shape[-1]) + bias
    return x.argmax(axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--neurons", type=int, default=256, help="in each of two hidden layers")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not 1 <= args.neurons <= 8192:
        parser.error("--neurons must be from 1 to 8,192")
    if not 1 <= args.epochs <= 100_000:
        parser.error("--epochs must be from 1 to 100,000")
    if args.seed < 0:
        parser.error("--seed must not be negative")

    digits, rng = load_digits(), np.random.default_rng(args.seed)
    images, held_images, labels, held_labels = train_test_split(
        digits.data, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    layers = fit(initial_layers(args.neurons, rng), images, labels, args.epochs, rng)
    predictions = logits(layers, thermometer(held_images)).argmax(axis=1)
    print(f"held-out accuracy: {(predictions == held_labels).mean():.1%}")

    packed = pack(layers)
    same = (predict_packed(packed, held_images) == predictions).sum()
    before, after = (sum(x.nbytes for x in jax.tree.leaves(each)) for each in (layers, packed))
    print(f"packed from {before:,} bytes to {after:,}")
    print(f"the same prediction for {same} of {len(predictions)} held-out digits")
    if same != len(predictions):
        raise SystemExit("the packed network differs from the trained one")


if __name__ == "__main__":
    main()
