"""The derivative of a run: that of `step`, along the spikes that the engine fired.

A replay rounds differently, so left alone it would drift off. Each chunk of it starts from the
engine's state, and delivers the engine's spikes.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._arrays import is_float
from jax_ops._jax import SymbolicZero
from jax_ops._scan.chunks import even_chunk, in_chunks
from jax_ops._sim import engine
from jax_ops._sim.lower import Plan
from jax_ops._sim.model.population import Group
from jax_ops._sim.model.probes import Counts, Probe, Spikes
from jax_ops._sim.model.state import State
from jax_ops._sim.stepping import places_of, step, values_of
from jax_ops._surrogate import tied

Results = tuple[State, list[jax.Array]]


def run(
    plan: Plan, state: State, steps: Any, probes: engine.Probes, capacity: int, length: int | None
) -> Results:
    """`engine.run`, with a derivative. `length` is `steps`, if that is known."""

    def exact(plan: Plan, state: State, steps: jax.Array) -> Results:
        return engine.run(plan, state, steps, probes, capacity)

    def jvp(primals: Any, tangents: Any) -> Any:
        _check(probes, length)
        leaves, tree = jax.tree.flatten(primals)
        given = dict(enumerate(jax.tree.leaves(tangents)))
        active = {k: d for k, d in given.items() if not isinstance(d, SymbolicZero)}

        def of_active(own: dict[int, jax.Array]) -> Results:
            plan, state, steps = jax.tree.unflatten(tree, (dict(enumerate(leaves)) | own).values())
            results = exact(*lax.stop_gradient((plan, state, steps)))
            empty = list(map(jnp.zeros_like, results[1]))
            return tied(results, _replayed(plan, state, probes, empty, length or 0))

        return jax.jvp(of_active, [{k: leaves[k] for k in active}], [active])

    function = jax.custom_jvp(exact)
    function.defjvp(jvp, symbolic_zeros=True)
    return function(plan, state, steps)


def _check(probes: engine.Probes, length: int | None) -> None:
    if length is None:
        raise TypeError("steps must be concrete for a derivative of run")
    for probe in probes:
        if isinstance(probe, Counts | Spikes) and probe.dtype is None:
            raise TypeError(
                f"{type(probe).__name__} records integers, which have no derivative; give it "
                "dtype=float, or pass what run takes through jax.lax.stop_gradient"
            )


def _replayed(
    plan: Plan, first: State, probes: engine.Probes, empty: list[jax.Array], length: int
) -> Results:
    rasters = tuple(
        Spikes(Group(cells.name, 0, cells.size), plan.dtype) for cells in plan.populations
    )
    places = [places_of(probe, first) for probe in probes]

    def noted(probe: Probe, array: jax.Array, place: Any, state: State, fired: Any) -> jax.Array:
        if not (array.size and is_float(array)):
            return array
        values = values_of(probe, state, fired).astype(array.dtype)
        # Added, so that the backward pass only reads the record's cotangent.
        return array + values if array.ndim == 1 else array.at[place].add(values, mode="drop")

    def one(carry: Results, given: Any) -> tuple[Results, None]:
        t, spikes = given
        forced = {cells.name: own for cells, own in zip(plan.populations, spikes, strict=True)}
        state, fired = step(plan, carry[0], {}, forced)
        arrays = map(
            partial(noted, state=state, fired=fired), probes, carry[1], [f(t) for f in places]
        )
        return (state, list(arrays)), None

    def advance(steps: int, carry: Results, times: list[jax.Array]) -> tuple[Results, list[Any]]:
        exact, spikes = engine.run(*lax.stop_gradient((plan, carry[0])), steps, rasters, steps)
        (state, arrays), _ = lax.scan(one, carry, (times[0], spikes))
        return (tied(exact, state), arrays), []

    if not length:
        return first, empty
    times, chunk = [jnp.arange(length, dtype=np.int32)], even_chunk(length, math.isqrt(length))
    return in_chunks(advance, (first, empty), times, length, chunk)[0]
