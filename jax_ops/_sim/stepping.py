"""A plan's step in public primitives, and a whole run as a loop of it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._bits.pack import pack_bits
from jax_ops._program.random import poisson, random_words
from jax_ops._sim.dynamics import Dynamics, Feed
from jax_ops._sim.layers import joined
from jax_ops._sim.lower import Cells, Events, Plan
from jax_ops._sim.model import wide
from jax_ops._sim.model.inputs import Timed
from jax_ops._sim.model.node import finite_or_nan
from jax_ops._sim.model.population import Group
from jax_ops._sim.model.probes import MAX_STEPS, Counts, Probe, Trace, layout_of, stride_of
from jax_ops._sim.model.state import State
from jax_ops._surrogate import with_slope
from jax_ops._synapse.delay import deliver
from jax_ops._synapse.ring import take_arrivals
from jax_ops._synapse.update import update_on_post, update_on_pre

Fired = dict[str, jax.Array]


def _of(group: Group, values: jax.Array) -> jax.Array:
    return values[..., group.start : group.stop]


def _sample(timed: Timed, clock: jax.Array, dtype: np.dtype) -> jax.Array:
    """Its values in one step."""
    if not (rows := len(timed.values)):
        return jnp.zeros((), dtype)
    since = wide.minus(clock, timed._wide_start())
    is_given = wide.is_below(since, rows * timed.hold)
    is_narrow = rows * timed.hold < 2**32
    row = since[0] // timed.hold if is_narrow else wide.divided(since, timed.hold)[0]
    values = timed.values.at[row].get(mode="clip").astype(dtype)
    return finite_or_nan(jnp.where(is_given, values, 0))


def _words(cells: Cells, stream: int, state: State) -> jax.Array:
    return random_words(state.seed, cells.stream + stream, state._clock, cells.size)


def _signal(cells: Cells, signal: Events | list[Timed] | None, state: State) -> Any:
    dtype = cells.dynamics.dtype
    if isinstance(signal, Events):
        return poisson(_words(cells, signal.stream, state), signal.mean)
    if signal is None:
        return None
    rows = [_sample(given, state._clock, dtype) for given in signal]
    return jnp.broadcast_to(joined(signal, rows, cells.size, dtype), cells.size)


def step(
    plan: Plan, state: State, currents: dict[str, Any], forced: Fired | None = None
) -> tuple[State, Fired]:
    """Any `forced` spikes set off in place of its own, whose derivatives they have."""
    variables, residues, fired, changes = {}, {}, {}, {}
    pending = {name: dict(rings) for name, rings in state.pending.items()}
    for cells in plan.populations:
        name, dynamics, arrivals = cells.name, cells.dynamics, {}
        for synapse, ring in state.pending[name].items():
            arrivals[synapse], pending[name][synapse] = take_arrivals(ring, state.step)
        signals = [_signal(cells, signal, state) for signal in cells.signals]
        if name in currents:
            extra = Feed(finite_or_nan(jnp.asarray(currents[name], plan.dtype)), None)
            dynamics, signals = dynamics.replace(feeds=[*dynamics.feeds, extra]), [*signals, None]
        before = dynamics.spoil(state.variables[name])
        kept = {k: state.residues[name][k] for k in dynamics.keeps_residues(before)}
        axes = jax.tree.map(lambda leaf: 0 if leaf.ndim else None, dynamics)
        advance = jax.vmap(Dynamics.advance, (axes, 0, 0, 0, 0, 0), axis_size=cells.size)
        variables[name], kept, fired[name], changes[name] = advance(
            dynamics,
            before,
            kept,
            arrivals,
            signals,
            [_words(cells, k, state) for k in cells.draw_streams],
        )
        residues[name] = state.residues[name] | kept
        if forced:
            fired[name] = with_slope(forced[name], fired[name], 1.0)

    weights = {}
    for link in plan.links:
        source, target, rings = link.source, link.target, pending[link.target.population]
        data = state.weights[link.name] if link.rule else link.W.data.astype(plan.dtype)
        W, spikes = link.W.with_data(data), _of(source, fired[source.population])
        ring = _of(target, rings[link.synapse])
        ring = deliver(ring, state.step, spikes, W, link.delays, link.of_delays, link.timing)
        rings[link.synapse] = rings[link.synapse].at[:, target.start : target.stop].set(ring)
        if link.rule:
            (pre, post), (low, high) = link.traces, link.rule._bounds(plan.dtype)
            W = update_on_pre(W, spikes, _of(target, changes[target.population][post]), (low, high))
            on_post = _of(source, changes[source.population][pre])
            W = update_on_post(W, _of(target, fired[target.population]), on_post, (low, high))
            weights[link.name] = W.data
    changed = {"variables": variables, "residues": residues, "weights": weights, "pending": pending}
    return state._later(1)._changed(**changed), fired


def values_of(probe: Probe, state: State, fired: Fired) -> jax.Array:
    """What it sees at the end of a step."""
    name = probe.group.population
    own = state.variables[name][probe.variable] if isinstance(probe, Trace) else fired[name]
    return _of(probe.group, own)


def places_of(probe: Probe, first: State) -> Callable[[jax.Array], jax.Array]:
    """From a step of a run to its row in the record, which is past the end if it has none."""
    every = stride_of(probe)
    phase = wide.divided(first._clock, every)[1]

    def place(t: jax.Array) -> jax.Array:
        passed = phase + t.astype(np.uint32) + 1
        return jnp.where(passed % every == 0, passed // every - 1, MAX_STEPS)

    return place


def run_in_steps(
    plan: Plan, state: State, steps: jax.Array, probes: tuple[Probe, ...], capacity: int
) -> tuple[State, list[jax.Array]]:
    """What the engine computes, for platforms that it has no kernel for."""
    places = {probe: places_of(probe, state) for probe in probes}

    def noted(probe: Probe, array: jax.Array, t: Any, state: State, fired: Fired) -> jax.Array:
        values = values_of(probe, state, fired)
        if isinstance(probe, Counts) or not len(array):
            return array + values.astype(np.int32) if isinstance(probe, Counts) else array
        row = values if isinstance(probe, Trace) else pack_bits(values)
        return array.at[places[probe](t)].set(row, mode="drop")

    def advance(t: Any, carry: tuple[State, list[jax.Array]]) -> tuple[State, list[jax.Array]]:
        state, fired = step(plan, carry[0], {})
        return state, [noted(*pair, t, state, fired) for pair in zip(probes, carry[1], strict=True)]

    empty = [jnp.zeros_like(layout_of(probe, capacity, state)) for probe in probes]
    return lax.fori_loop(np.int32(0), steps, advance, (state, empty))
