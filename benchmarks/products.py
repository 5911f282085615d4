"""One sparse product a step, on fresh random spikes, with one f32 weight for each entry."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import matrices
from benchmarks.harness import Case, Contender, Trial, check_close
from benchmarks.matrices import FLY_SPEC, Spec
from benchmarks.routes import Route, gather_routes, scatter_routes

# TF32, which dense products use on a GPU by default, is this accurate.
TOLERANCE = 1e-3


def random_spikes(spec: Spec, active: float, steps: int, batch: int | None) -> jax.Array:
    shape = (steps, spec.size) if batch is None else (steps, batch, spec.size)
    spikes = jax.jit(jax.random.bernoulli, static_argnums=2)(jax.random.key(0), active, shape)
    return spikes.at[..., spec.size // 3].set(True) if spec.kind == "half in one row" else spikes


def ends(x: Any) -> np.ndarray:
    """The first and the last vector of a batch, which are those that are checked."""
    return np.atleast_2d(np.asarray(x, np.float64))[[0, -1]]


@partial(jax.jit, static_argnums=(0, 1))
def _run(add: Callable, unroll: int, W: Any, spikes: jax.Array) -> jax.Array:
    start = jnp.zeros(spikes.shape[1:], np.float32)
    return lax.scan(lambda y, s: (add(y, s, W), None), start, spikes, unroll=unroll)[0]


def trial(
    spec: Spec, scatter: bool, active: float, steps: int, batch: int | None, unroll: int
) -> Trial:
    matrix, spikes = matrices.build(spec), random_spikes(spec, active, steps, batch)
    by_source = matrix.scipy if scatter else matrix.scipy.T
    expected = np.stack([counts @ by_source for counts in ends(spikes.sum(axis=0))])

    def prepare(route: Route) -> Callable[[], jax.Array]:
        W = matrix.converted(route.convert)
        return route.in_context(partial(_run, route.add, unroll, W, spikes))

    routes = (scatter_routes if scatter else gather_routes)(matrix.scipy.shape)
    contenders = [Contender(route.library, route.name, partial(prepare, route)) for route in routes]
    return Trial(steps, contenders, lambda total: check_close(ends(total), expected, TOLERANCE))


def describe(work: str, spec: Spec, active: float, batch: int | None) -> str:
    return f"{work}, {spec}, {active * 100:g}% active" + (f", batch {batch}" if batch else "")


def _cases(
    platform: str, work: str, spec: Spec, *activities: float, steps: int, batch: int | None = None
) -> list[Case]:
    return [
        Case(
            describe(work, spec, active, batch),
            (platform,),
            partial(trial, spec, work == "s @ W", active, steps, batch),
        )
        for active in activities
        if spec.exists
    ]


CASES = [
    *_cases("gpu", "s @ W", Spec(1_000_000, 100), 0.001, 0.01, steps=500),
    *_cases("gpu", "s @ W", Spec(100_000, 1000), 0.01, 0.1, steps=1000),
    *_cases("gpu", "W @ s", Spec(100_000, 1000), 0.01, 0.1, steps=200),
    *_cases("gpu", "s @ W", Spec(100_000, 1000), 0.01, 0.1, steps=40, batch=64),
    *_cases("gpu", "s @ W", Spec(4096, 400), 0.01, 0.1, steps=1000, batch=128),
    *_cases("gpu", "W @ s", Spec(4096, 400), 0.01, 0.1, steps=500, batch=128),
    *_cases("gpu", "s @ W", Spec(100_000, 100, "half in one row"), 0.01, steps=200),
    *_cases("gpu", "W @ s", Spec(100_000, 100, "half in one row"), 0.01, steps=200),
    *_cases("gpu", "s @ W", Spec(100_000, 300, "power law"), 0.05, steps=500),
    *_cases("gpu", "s @ W", Spec(100_000, 300, "power law"), 0.05, steps=50, batch=64),
    *_cases("gpu", "s @ W", FLY_SPEC, 0.05, steps=1000),
    *_cases("gpu", "s @ W", FLY_SPEC, 0.05, steps=1000, batch=128),
    *_cases("cpu", "s @ W", Spec(20_000, 500), 0.01, steps=500),
    *_cases("cpu", "W @ s", Spec(20_000, 500), 0.01, steps=20),
    *_cases("cpu", "s @ W", Spec(2048, 100), 0.01, 0.1, steps=100, batch=32),
    *_cases("cpu", "W @ s", Spec(2048, 100), 0.01, 0.1, steps=100, batch=32),
    *_cases("cpu", "s @ W", Spec(2048, 100, "power law"), 0.05, steps=100, batch=32),
    *_cases("cpu", "s @ W", FLY_SPEC, 0.05, steps=100, batch=32),
]
