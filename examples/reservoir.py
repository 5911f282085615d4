"""Reservoir computing: a linear readout recalls past inputs, and their XOR, from a spiking network.

The input is a stream of random bits. The same readout is fitted to the input alone, and to the
neurons with their connections cut, which leaves only the memory of a leaky membrane.
"""

import argparse

import jax
import numpy as np

import jax_ops as jo
from jax_ops import sim

SIDE, TRAINING, TESTING, RIDGE = 24, 6000, 2000, 1e-3


def tasks(bits: np.ndarray) -> dict[str, np.ndarray]:
    """What the readout is to give at each tick."""
    ago = [np.roll(bits, ticks) for ticks in range(7)]
    return {
        "bit of 3 ticks ago": ago[3],
        "bit of 6 ticks ago": ago[6],
        "XOR of 1 and 2 ticks ago": ago[1] ^ ago[2],
        "XOR of 2 and 3 ticks ago": ago[2] ^ ago[3],
    }


def accuracies(features: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Of a ridge regression, on ticks that it was not fitted to."""
    seen, unseen = np.split(np.asarray(features, np.float64), [TRAINING])
    gram = seen.T @ seen + RIDGE * TRAINING * np.eye(seen.shape[1])
    readout = np.linalg.solve(gram, seen.T @ (2.0 * wanted[:TRAINING] - 1))
    return np.mean((unseen @ readout > 0) == wanted[TRAINING:], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not 0 <= args.seed < 2**31:
        parser.error("--seed must be from 0 to 2,147,483,647")

    rng = np.random.default_rng(args.seed)
    bits = rng.random(TRAINING + TESTING) < 0.5
    inputs = np.outer(2.0 * bits - 1, rng.normal(0, 1, SIDE**2)) + rng.uniform(0, 0.5, SIDE**2)
    weights = jax.nn.initializers.normal(1.0)
    W = jo.connect.small_world_torus(jax.random.key(args.seed), SIDE, weights=weights)
    reservoir = sim.Reservoir(W, leak=0.5, tau=2).scaled_to_bifurcation(0.5)

    def features(reservoir: sim.Reservoir) -> np.ndarray:
        return np.asarray(reservoir.run(reservoir.init(), inputs)[1])

    candidates = {
        "input alone": np.stack([bits, np.ones_like(bits)], axis=1),
        "unconnected": features(reservoir.scaled_to_rms(0)),
        "reservoir": features(reservoir),
    }
    wanted = tasks(bits)
    scores = [accuracies(x, np.stack(list(wanted.values()), axis=1)) for x in candidates.values()]
    print(f"{'test accuracy':<26}" + "".join(f"{name:>13}" for name in candidates))
    for task, row in zip(wanted, np.transpose(scores), strict=True):
        print(f"{task:<26}" + "".join(f"{score:>13.1%}" for score in row))


if __name__ == "__main__":
    main()
