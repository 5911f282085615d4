"""The COBA network of `examples/coba.py`, with each library delivering its spikes."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.harness import Case, Contender, Trial, WrongResult, check_close
from benchmarks.routes import Route, gather_routes, scatter_routes, transposed_by_hand
from examples import coba

# The network is chaotic: rounding changes single spikes later on, but not the rate.
EXACT_STEPS = 100
RATES_HZ = 15, 30


def check_rate(steps: int, result: Any) -> None:
    """The result ends with each neuron's count of spikes."""
    rate = float(result[-1].mean()) / (steps * coba.DT / 1000)
    if not RATES_HZ[0] < rate < RATES_HZ[1]:
        raise WrongResult(f"the network fired at {rate:.1f} Hz")


def _by_scipy(g: Any, spikes: jax.Array, W: Any) -> Any:
    return g + np.asarray(spikes) @ W


@lru_cache(1)
def drawn(neurons: int) -> tuple[list[Any], coba.State, coba.State]:
    """The two SciPy matrices, the start, and the state that SciPy reaches in `EXACT_STEPS`."""
    rng = np.random.default_rng(0)
    matrices = [W.to_scipy_sparse() for W in coba.connect(neurons, rng)]
    expected = start = coba.initial_state(neurons, rng)
    for _ in range(EXACT_STEPS):
        expected, _ = coba.step(expected, matrices[0], matrices[1], _by_scipy)
    return matrices, start, expected


def in_scans(neurons: int, steps: int, unroll: int) -> Trial:
    matrices, start, expected = drawn(neurons)

    def prepare(route: Route) -> Callable[[], Any]:
        @partial(jax.jit, static_argnums=0)
        def run(steps: int, state: coba.State, excitatory: Any, inhibitory: Any) -> Any:
            def advance(carry: Any, _: None) -> Any:
                state, spikes = coba.step(carry[0], excitatory, inhibitory, route.add)
                return (state, carry[1] + spikes), None

            return lax.scan(
                advance, (state, jnp.zeros(neurons, np.int32)), length=steps, unroll=unroll
            )[0]

        converted = [route.convert(matrix) for matrix in matrices]
        early, _ = route.in_context(partial(run, EXACT_STEPS, start, *converted))()
        check_close(np.stack([early.ge, early.gi]), np.stack([expected.ge, expected.gi]), 1e-2)
        return route.in_context(partial(run, steps, start, *converted))

    shape = neurons, neurons
    by_hand = [
        transposed_by_hand(route)
        for route in gather_routes(shape)
        if route.name in ("plain", "CSR") and route.library != "jax.sparse"
    ]
    routes = scatter_routes(shape) + by_hand
    contenders = [Contender(r.library, r.name, partial(prepare, r)) for r in routes]
    return Trial(steps, contenders, partial(check_rate, steps))


CASES = [
    Case("COBA, 4,000 neurons", ("cpu", "gpu"), partial(in_scans, 4000, 2000)),
    Case("COBA, 400,000 neurons", ("gpu",), partial(in_scans, 400_000, 1000)),
]
