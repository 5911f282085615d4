"""The derivative of a run: that of `step`, along the spikes that the engine fired.

A replay rounds differently, so left alone it would drift off. Each chunk of it starts from the
engine's state, and delivers the engine's spikes. `scan` fuses it, and the engine gives all values.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._bits.pack import unpack_bits
from jax_ops._jax import SymbolicZero, checkpoint_name
from jax_ops._scan.chunks import even_chunk, in_chunks
from jax_ops._scan.functions import scan
from jax_ops._sim import engine
from jax_ops._sim.lower import Link, Plan
from jax_ops._sim.model import wide
from jax_ops._sim.model.population import Group
from jax_ops._sim.model.probes import Counts, Probe, Spikes, Weights, bytes_of, layout_of, stride_of
from jax_ops._sim.model.state import State
from jax_ops._sim.packing import timed_inputs
from jax_ops._sim.stepping import row_of, signals_of, step, values_of
from jax_ops._sim.wiring import View
from jax_ops._sparse.matrix import CSR
from jax_ops._surrogate import tied

Results = tuple[State, list[jax.Array]]

# The steps of a chunk may always take this much, or so many times what inputs and records take.
_FREE_BYTES, _TIMES_THE_JOB = 1 << 26, 16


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
            plan, state, _ = jax.tree.unflatten(tree, (dict(enumerate(leaves)) | own).values())
            return _replayed(plan, state, probes, capacity, length or 0)

        return jax.jvp(of_active, [{k: leaves[k] for k in active}], [active])

    function = jax.custom_jvp(exact)
    function.defjvp(jvp, symbolic_zeros=True)
    return function(plan, state, steps)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _held(plan: Plan, state: State, steps: int, probes: engine.Probes) -> Results:
    """As under `stop_gradient`, but it raises where JAX loses this rule, and so that of `tied`."""
    return engine.run(plan, state, steps, probes, steps)


@partial(_held.defjvp, symbolic_zeros=True)
def _held_jvp(steps: int, probes: engine.Probes, primals: Any, _: Any) -> Any:
    results = _held(*primals, steps, probes)
    return results, jax.tree.map(lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval()), results)


def _check(probes: engine.Probes, length: int | None) -> None:
    if length is None:
        raise TypeError("steps must be concrete for a derivative of run")
    for probe in probes:
        if isinstance(probe, Counts | Spikes) and probe.dtype is None:
            raise TypeError(
                f"{type(probe).__name__} records integers, which have no derivative; give it "
                "dtype=float, or pass what run takes through jax.lax.stop_gradient"
            )


def _whole(plan: Plan, name: str) -> Group:
    return Group(name, 0, plan.cells(name).size)


def _between_populations(plan: Plan, link: Link) -> Link:
    """The same entries, with no group to cut out of the spikes or the ring."""
    source, target = (_whole(plan, x.population) for x in (link.source, link.target))
    # The runner has compared the structures.
    if (source, target) == (link.source, link.target) or not isinstance(link.W, CSR):
        return link.replace(of_delays=None)
    indptr, others, positions, _ = link.view or View(link.W.indptr, link.W.indices)
    data, delays = (
        x if positions is None or x.shape != positions.shape else x[positions]
        for x in (link.W.data, link.delays)
    )
    indptr = jnp.pad(indptr, (link.source.start, source.stop - link.source.stop), "edge")
    others = jnp.where((others >= 0) & (others < link.target._span), others + link.target.start, -1)
    W = CSR._unchecked((source.size, target.size), data, others, indptr)
    return link.replace(source=source, target=target, W=W, delays=delays, of_delays=None, view=None)


def _chunk(plan: Plan, state: State, probes: engine.Probes, length: int) -> int:
    least = math.isqrt(length)
    if plan.rules:
        return even_chunk(length, least)
    # About what a replay holds for each step: spikes, arrivals, signals, and their cotangents.
    arrays = (
        2 + len(state.pending[x.name]) + len(state.variables[x.name]) + 2 * len(x.signals)
        for x in plan.populations
    )
    each = (
        sum(count * x.size for count, x in zip(arrays, plan.populations, strict=True))
        * plan.dtype.itemsize
    )
    job = bytes_of(probes, length, state) + sum(x.values.nbytes for x in timed_inputs(plan))
    most = max(least, max(_FREE_BYTES, _TIMES_THE_JOB * job) // each)
    return length if most >= length else even_chunk(length, most)


def _twins(
    plan: Plan, first: State, probes: engine.Probes, spikes: dict[str, jax.Array], steps: int
) -> Results:
    """What a run gives, up to rounding, if its neurons fire those spikes."""
    phases = {probe: wide.divided(first._clock, stride_of(probe))[1] for probe in probes}
    # Edges are too many to keep for every step.
    of_edges = {
        x: jnp.zeros_like(layout_of(x, steps, first)) for x in probes if isinstance(x, Weights)
    }
    of_neurons = [x for x in probes if x not in of_edges]

    def one(carry: Any, given: Any) -> Any:
        (state, arrays), (t, forced, signals) = carry, given
        state, fired = step(plan, state, {}, forced, signals)
        arrays = [
            array.at[row_of(probe, phases[probe], t)].add(
                values_of(probe, state, fired), mode="drop"
            )
            for probe, array in zip(of_edges, arrays, strict=True)
        ]
        return (state, arrays), [values_of(probe, state, fired) for probe in of_neurons]

    def sampled(probe: Probe, values: jax.Array) -> jax.Array:
        if (every := stride_of(probe)) == 1:
            return values.sum(0) if isinstance(probe, Counts) else values
        ends = jnp.arange(1, -(-steps // every) + 1, dtype=np.uint32) * every
        return values.at[ends - 1 - phases[probe]].get(mode="fill", fill_value=0)

    times = jnp.arange(steps, dtype=np.int32)
    given = times, spikes, jax.vmap(lambda t: signals_of(plan, first._later(t)))(times)
    carry = first, [*of_edges.values()]
    (state, arrays), values = (
        lax.scan(one, carry, given) if plan.rules else scan(one, carry, given, checkpoint=None)
    )
    found = dict(
        zip([*of_edges, *of_neurons], [*arrays, *map(sampled, of_neurons, values)], strict=True)
    )
    return state, [found[probe] for probe in probes]


def _replayed(
    plan: Plan, first: State, asked: engine.Probes, capacity: int, length: int
) -> Results:
    layouts = [layout_of(probe, capacity, first) for probe in asked]
    if not length:
        return first, list(map(jnp.zeros_like, layouts))
    probes = tuple(
        replace(x, dtype=plan.dtype) if isinstance(x, Counts | Spikes) else x for x in asked
    )
    rasters = tuple(
        Spikes(_whole(plan, x.name), plan.dtype if x.is_graded else None) for x in plan.populations
    )
    joined = plan.replace(links=[_between_populations(plan, link) for link in plan.links])
    chunk = _chunk(plan, first, probes, length)

    def noted(probe: Probe, array: jax.Array, piece: jax.Array, done: jax.Array) -> jax.Array:
        if isinstance(probe, Counts):
            return array + piece
        passed = wide.divided(first._clock, stride_of(probe))[1] + done.astype(np.uint32)
        return lax.dynamic_update_slice_in_dim(array, piece, passed // stride_of(probe), 0)

    def advance(steps: int, carry: Results, times: list[jax.Array]) -> tuple[Results, list[Any]]:
        exact, records = _held(plan, carry[0], steps, probes + rasters)
        spikes = {
            x.name: own
            if x.is_graded
            else unpack_bits(checkpoint_name(own, "bits"), x.size).astype(plan.dtype)
            for x, own in zip(plan.populations, records[len(probes) :], strict=True)
        }
        state, pieces = tied(
            (exact, records[: len(probes)]), _twins(joined, carry[0], probes, spikes, steps)
        )
        return (
            state,
            [noted(*each, times[0][0]) for each in zip(probes, carry[1], pieces, strict=True)],
        ), []

    def empty(probe: Probe) -> jax.Array:
        # A piece may have a last row that is not yet due.
        every = stride_of(probe)
        return jnp.zeros_like(layout_of(probe, max(capacity, length) + every * (every > 1), first))

    start, times = (first, list(map(empty, probes))), [jnp.arange(length, dtype=np.int32)]
    policy = jax.checkpoint_policies.save_only_these_names("bits")
    (state, arrays), _ = (
        advance(length, start, times)
        if chunk == length
        else in_chunks(advance, start, times, length, chunk, policy)
    )
    return state, [
        x[: len(like)].astype(like.dtype) for x, like in zip(arrays, layouts, strict=True)
    ]
