"""A batched product and both its gradients a step, each added to a running total.

Spikes are floats, as `jo.spike` gives them, and the loss is half the squared result.
"""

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
from benchmarks.products import TOLERANCE, describe, ends, random_spikes
from benchmarks.routes import Route, training_routes

# The weight gradient is checked in this many of the most active rows.
CHECKED_ROWS = 4


@partial(jax.jit, static_argnums=(0, 1))
def _run(route: Route, unroll: int, W: Any, spikes: jax.Array) -> Any:
    def step(s: jax.Array) -> Any:
        product = partial(route.with_weights, W)
        y, pull = jax.vjp(product, W if route.library == "dense" else W.data, s.astype(np.float32))
        return y, *pull(y)

    start = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, spikes[0]))
    add = partial(jax.tree.map, jnp.add)
    return lax.scan(lambda total, s: (add(total, step(s)), None), start, spikes, unroll=unroll)[0]


def trial(spec: Spec, active: float, steps: int, batch: int, unroll: int) -> Trial:
    matrix, spikes = matrices.build(spec), random_spikes(spec, active, steps, batch)
    W = matrix.scipy
    counts = np.asarray(spikes.sum(axis=0))
    y = ends(counts) @ W
    rows = np.argsort(counts.sum(axis=0) * (np.diff(W.indptr) > 0))[-CHECKED_ROWS:]
    chosen = W[rows].tocoo()
    entries = np.concatenate([np.arange(W.indptr[row], W.indptr[row + 1]) for row in rows])
    together = [(spikes & spikes[..., row, None]).sum(axis=(0, 1)) for row in rows]
    d_weights = (np.asarray(together, np.float64) @ W)[chosen.row, chosen.col]

    def check(totals: Any) -> None:
        got_y, got_weights, got_spikes = totals
        check_close(ends(got_y), y, TOLERANCE)
        check_close(ends(got_spikes), y @ W.T, TOLERANCE)
        is_dense = got_weights.ndim == 2
        own = got_weights[rows[chosen.row], chosen.col] if is_dense else got_weights[entries]
        check_close(own, d_weights, TOLERANCE)

    def prepare(route: Route) -> Callable[[], Any]:
        converted = matrix.converted(route.convert)
        return route.in_context(partial(_run, route, unroll, converted, spikes))

    routes = training_routes(W.shape)
    return Trial(steps, [Contender(r.library, r.name, partial(prepare, r)) for r in routes], check)


CASES = [
    Case(
        describe("training", spec, 0.05, batch),
        (platform,),
        partial(trial, spec, 0.05, steps, batch),
    )
    for platform, spec, batch, steps in [
        ("gpu", Spec(4096, 400), 128, 200),
        ("gpu", Spec(32_768, 328), 64, 50),
        ("gpu", Spec(32_768, 328, "power law"), 64, 50),
        ("gpu", FLY_SPEC, 128, 200),
        ("gpu", Spec(200, 20), 8192, 200),
        ("cpu", Spec(2048, 100), 32, 20),
        ("cpu", Spec(2048, 100, "power law"), 32, 20),
        ("cpu", FLY_SPEC, 32, 20),
    ]
    if spec.exists
]
