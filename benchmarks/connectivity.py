"""Building connectivity, and products with weights that are not stored for each synapse."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops as jo
from benchmarks.harness import OURS, Case, Contender, Trial, WrongResult, check_close

ACTIVE = 0.01
RANK = 8
# Procedural matrices with more entries are not also timed as stored ones.
MOST_STORED = 10**8


def _products(matrices: dict[str, Any], train: jax.Array, check: Callable, unroll: int) -> Trial:
    @jax.jit
    def run(W: Any, train: jax.Array) -> jax.Array:
        start = jnp.zeros(W.shape[1], np.float32)
        return lax.scan(lambda y, s: (y + s @ W, None), start, train, unroll=unroll)[0]

    contenders = [
        Contender(OURS, name, partial(partial, run, W, train)) for name, W in matrices.items()
    ]
    return Trial(len(train), contenders, check)


def _train(steps: int, neurons: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).random((steps, neurons), np.float32) < ACTIVE)


def _procedural(neurons: int, outdegree: int, steps: int, unroll: int) -> Trial:
    W = jo.Procedural(jax.random.key(0), (neurons, neurons), outdegree, (0.0, 1.0))
    train = _train(steps, neurons)
    counts = np.asarray(train).sum(axis=0)
    if W.nnz <= MOST_STORED:
        stored = W.tocsr()
        expected = counts.astype(np.float64) @ stored.to_scipy_sparse()
        check = partial(check_close, expected=expected, tolerance=1e-4)
        return _products({"procedural": W, "stored": stored}, train, check, unroll)

    def check_moments(y: jax.Array) -> None:
        """Each target sums a Poisson number of uniform weights."""
        sums, share = np.asarray(y, np.float64), outdegree / neurons
        expected = np.array([counts.sum() * share / 2, np.sum(counts**2) * share / 3])
        check_close(np.array([sums.mean(), sums.var()]) / expected, np.ones(2), 1e-2)

    return _products({"procedural": W}, train, check_moments, unroll)


def _low_rank(neurons: int, outdegree: int, steps: int, unroll: int) -> Trial:
    graph = jo.connect.fixed_outdegree(jax.random.key(0), (neurons, neurons), outdegree)
    U, V = np.random.default_rng(0).standard_normal((2, neurons, RANK), np.float32)
    W, train = jo.LowRank(graph, U, V), _train(steps, neurons)
    sent = np.asarray(train).sum(axis=0)[:, None] * U.astype(np.float64)
    expected = (graph.to_scipy_sparse().T @ sent * V).sum(axis=1)
    check = partial(check_close, expected=expected, tolerance=1e-4)
    return _products({"low-rank": W, "stored": W.tocsr()}, train, check, unroll)


def _building(neurons: int, degree: int, _unroll: int) -> Trial:
    key, shape, entries = jax.random.key(0), (neurons, neurons), neurons * degree
    rules: dict[str, Callable[[], jo.CSR]] = {
        "probability": lambda: jo.connect.fixed_probability(key, shape, degree / neurons),
        "outdegree": lambda: jo.connect.fixed_outdegree(key, shape, degree),
        "indegree": lambda: jo.connect.fixed_indegree(key, shape, degree),
        "total": lambda: jo.connect.fixed_total(key, shape, entries),
    }

    def check(W: jo.CSR) -> None:
        indegrees = np.asarray(jnp.ones(neurons, bool) @ W)
        if abs(W.nnz / entries - 1) > 1e-3 or abs(indegrees - degree).max() > 6 * degree**0.5:
            raise WrongResult(f"in-degrees are from {indegrees.min()} to {indegrees.max()}")

    return Trial(
        1, [Contender(OURS, name, partial(partial, f)) for name, f in rules.items()], check
    )


def _case(
    name: str, trial: Callable, platform: str, neurons: int, degree: int, *steps: int
) -> Case:
    return Case(
        f"connectivity: {name}, {neurons:,} x {degree:,}",
        (platform,),
        partial(trial, neurons, degree, *steps),
    )


CASES = [
    _case("procedural", _procedural, "gpu", 1_000_000, 10_000, 50),
    _case("procedural", _procedural, "gpu", 100_000, 1000, 200),
    _case("procedural", _procedural, "cpu", 20_000, 500, 100),
    _case("low-rank", _low_rank, "gpu", 100_000, 1000, 200),
    _case("low-rank", _low_rank, "cpu", 20_000, 500, 100),
    _case("building", _building, "cpu", 100_000, 3000),
]
