"""The gradient of `Network.run`. A "step" here is one whole gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops as jo
from benchmarks.engine import STEPS, coba_in_sim
from benchmarks.harness import OURS, Case, Contender, Trial, WrongResult
from benchmarks.networks import check_rate
from benchmarks.scans import Shape, check_samples, in_turn, samples, sparse_inputs
from jax_ops import sim


def _spikes(is_run: bool, W: jo.CSR, xs: jax.Array) -> jax.Array:
    """The recurrent network of `scans.sparse`, with a trial for each member of the batch."""
    neuron = sim.LIF(tau=10, rest=0, reset=0, threshold=1, resistance=10)
    cells = sim.Population("cells", W.shape[0], neuron, {"jump": sim.Delta()})

    def one(x: jax.Array) -> jax.Array:
        inputs = [sim.Timed(cells, x)] if is_run else []
        network = sim.Network([cells], [sim.Projection(cells, cells, W)], inputs, dt=1.0)
        if is_run:
            return network.run(network.init(), len(x), sim.Spikes(cells, float))[1]
        step = lambda state, x: network.step(state, {"cells": x})  # noqa: E731
        return lax.scan(step, network.init(), x)[1]["cells"]

    return jax.vmap(one)(xs)


def _trials(shape: Shape, _: int) -> Trial:
    def both_ways(is_run: bool, W: jo.CSR, xs: jax.Array, d: jax.Array) -> Any:
        ys, pull = jax.vjp(lambda data, xs: _spikes(is_run, W.with_data(data), xs), W.data, xs)
        return ys, pull(d)

    steps, batch, neurons = shape
    inputs = [sparse_inputs((batch, steps, neurons), seed) for seed in range(2)]
    by_run, by_step = (in_turn(partial(both_ways, x), inputs) for x in (True, False))
    contenders = [Contender(OURS, "run", lambda: by_run), Contender(OURS, "step", lambda: by_step)]
    return Trial(len(inputs), contenders, partial(check_samples, samples(by_step())))


def _coba(_: int) -> Trial:
    network, values = coba_in_sim(4000)
    state, probe = network.init(values=values), sim.Counts(network.populations[0], float)
    weights = [jnp.full(x.W.nnz, x.W.data) for x in network.projections]

    def counts(weights: list[jax.Array]) -> jax.Array:
        pairs = zip(network.projections, weights, strict=True)
        own = network.replace(projections=[x.replace(W=x.W.with_data(w)) for x, w in pairs])
        return own.run(state, STEPS, probe)[1]

    def gradient(weights: list[jax.Array]) -> Any:
        found, pull = jax.vjp(counts, weights)
        return *pull(found / STEPS), found

    def prepare(function: Callable[..., Any]) -> Callable[[], Any]:
        compiled = jax.jit(function).lower(weights).compile()
        print(f"  {compiled.memory_analysis().temp_size_in_bytes / 1e6:.0f} MB")  # type: ignore[union-attr]
        return partial(compiled, weights)

    def check(result: Any) -> None:
        check_rate(STEPS, result)
        if not all(np.mean(np.abs(x) > 0) > 0.5 for x in jax.tree.leaves(result[:-1])):
            raise WrongResult("most weights have no gradient")

    routes = {"run alone": lambda weights: [counts(weights)], "its gradient": gradient}
    return Trial(1, [Contender(OURS, k, partial(prepare, x)) for k, x in routes.items()], check)


CASES = [
    *(
        Case(
            "gradient of run, {:,} x {:,} x {:,}".format(*shape),
            (platform,),
            partial(_trials, shape),
        )
        for platform, shape in (
            ("gpu", (500, 32, 4096)),
            ("gpu", (500, 8, 65_536)),
            ("cpu", (100, 8, 4096)),
        )
    ),
    Case("gradient of run, COBA", ("cpu", "gpu"), _coba),
]
