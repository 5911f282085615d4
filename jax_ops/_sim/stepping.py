"""A plan's step in public primitives, and a whole run as a loop of it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._arrays import nan_unless
from jax_ops._bits.pack import pack_bits
from jax_ops._program.random import poisson, random_words
from jax_ops._sim.dynamics import Dynamics, Feed
from jax_ops._sim.edges import decayed, loaded, stored
from jax_ops._sim.folds import fold_over_range
from jax_ops._sim.layers import joined
from jax_ops._sim.lower import Cells, Events, Link, Plan, RuleLink
from jax_ops._sim.model import wide
from jax_ops._sim.model.inputs import Timed
from jax_ops._sim.model.node import finite_or_nan
from jax_ops._sim.model.population import Group
from jax_ops._sim.model.probes import (
    MAX_STEPS,
    Counts,
    Probe,
    Spikes,
    Trace,
    Weights,
    counted,
    layout_of,
    stride_of,
)
from jax_ops._sim.model.scheme import ENDS, SPIKE
from jax_ops._sim.model.sources import INLET
from jax_ops._sim.model.state import State
from jax_ops._sim.visits import Scene, visit
from jax_ops._sim.wiring import Schedule, kernel_delays
from jax_ops._sparse.matrix import CSR
from jax_ops._surrogate import with_slope
from jax_ops._synapse.delay import deliver
from jax_ops._synapse.ring import take_arrivals

Fired = dict[str, jax.Array]


def _of(group: Group, values: jax.Array) -> jax.Array:
    return values[..., group._index]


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
        factor = 1 if signal.rates is None else _sample(signal.rates, state._clock, dtype)
        return poisson(_words(cells, signal.stream, state), signal.mean * factor)
    if signal is None:
        return None
    rows = [_sample(given, state._clock, dtype) for given in signal]
    return jnp.broadcast_to(joined(signal, rows, cells.size, dtype), cells.size)


def signals_of(plan: Plan, state: State) -> dict[str, list[Any]]:
    """Of each population, in the state's step. They depend only on its clock and its seed."""
    return {x.name: [_signal(x, signal, state) for signal in x.signals] for x in plan.populations}


def _scheduled(schedule: Schedule, state: State, arrived: jax.Array) -> jax.Array:
    """With the spikes of this step."""
    if not (count := len(schedule.steps)):
        return arrived
    now = jnp.where((state.laps == 0) & (state.step >= 0), state.step, MAX_STEPS)
    first, end = (jnp.searchsorted(schedule.steps, now, side) for side in ("left", "right"))

    def add(counts: jax.Array, numbers: jax.Array, is_used: jax.Array) -> jax.Array:
        return counts.at[schedule.ids.at[first + numbers].get(mode="clip")].add(
            is_used.astype(np.int32)
        )

    counts = fold_over_range(
        end - first, add, jnp.zeros(len(arrived), np.int32), schedule, min(count, 128)
    )
    return arrived + counts.astype(arrived.dtype)


def _visited(hooks: Sequence[str], link: RuleLink, scene: Scene, state: State) -> State:
    edges, name = loaded(state, link.name, link.scheme), link.target.population
    for hook in hooks:
        synapse = dict(link.synapses).get(hook)
        ring = None if synapse is None else _of(link.target, state.pending[name][synapse])
        edges, ring = visit(hook, link, scene, edges, ring)
        state = state if synapse is None else _with_ring(state, link.target, synapse, ring)
    return stored(state, link.name, link.scheme, edges)


def _delivered(link: Link, ring: jax.Array, step: jax.Array, spikes: jax.Array) -> jax.Array:
    if isinstance(link.W, CSR):
        return deliver(ring, step, spikes, link.W, link.delays, link.of_delays, link.timing)
    delay = kernel_delays(link.delays, link.timing).astype(np.int32)
    arrivals = spikes @ link.with_weights(nan_unless(delay > 0, link.weights)).W
    return ring.at[(step + jnp.maximum(delay, 1)) % len(ring)].add(arrivals)


def _with_ring(state: State, target: Group, synapse: str, part: Any) -> State:
    rings = state.pending[target.population]
    is_whole = part.shape == rings[synapse].shape and isinstance(target._index, slice)
    rings = rings | {synapse: part if is_whole else rings[synapse].at[:, target._index].set(part)}
    return state._changed(pending=state.pending | {target.population: rings})


def _scene(link: RuleLink, state: State, step: Any, pre: Any, post: Any) -> Scene:
    """With the link's history, if it has one."""
    if (history := state.history.get(link.name)) is None:
        return Scene(
            step, state.seed, state._clock, {channel: x[None] for channel, x in pre.items()}, post
        )
    slot = step % len(history[SPIKE])
    return Scene(
        step,
        state.seed,
        state._clock,
        history | {k: history[k].at[slot].set(x) for k, x in pre.items()},
        post,
    )


def refreshed(plan: Plan, link: RuleLink, state: State) -> Scene:
    """What `on_step` sees. It takes the variables from the state, where they may have been set."""
    shown: list[dict[str, Any]] = []
    for cells, k in (plan.end(link, side) for side in ENDS):
        channels = cells.dynamics.ends[k].at_rest(state.variables[cells.name], cells.size)
        is_kept = link.name in state.history and not shown
        shown.append({k: x for k, x in channels.items() if k.startswith("late") or not is_kept})
    return _scene(link, state, state.step - 1, *shown)


def step(
    plan: Plan,
    state: State,
    currents: dict[str, Any],
    forced: Fired | None = None,
    given: dict[str, list[Any]] | None = None,
) -> tuple[State, Fired]:
    """Any `forced` spikes set off in place of its own, whose derivatives they have.

    Its signals may be `given`.
    """
    given = given or signals_of(plan, state)
    for link in plan.rules:
        scene = refreshed(plan, link, state)
        if link.name in state.history:
            state = state._changed(history=state.history | {link.name: scene.pre})
        if "on_step" in dict(link.scheme.visits):
            state = _visited(["on_step"], link, scene, state)
        elif link.scheme.is_lazy:
            edges = decayed(link.rule, link.scheme, loaded(state, link.name, link.scheme))
            state = stored(state, link.name, link.scheme, edges)

    variables, residues, fired, shown = {}, {}, {}, {}
    pending = {name: dict(rings) for name, rings in state.pending.items()}
    for cells in plan.populations:
        name, dynamics, arrivals = cells.name, cells.dynamics, {}
        for synapse, ring in state.pending[name].items():
            arrivals[synapse], pending[name][synapse] = take_arrivals(ring, state.step)
        if cells.schedule:
            arrivals[INLET] = _scheduled(cells.schedule, state, arrivals[INLET])
        signals = given[name]
        if name in currents:
            extra = Feed(finite_or_nan(jnp.asarray(currents[name], plan.dtype)), None)
            dynamics, signals = dynamics.replace(feeds=[*dynamics.feeds, extra]), [*signals, None]
        before = dynamics.spoil(state.variables[name])
        kept = {k: state.residues[name][k] for k in dynamics.keeps_residues(before)}
        axes = jax.tree.map(lambda leaf: 0 if leaf.ndim else None, dynamics)
        advance = jax.vmap(Dynamics.advance, (axes, 0, 0, 0, 0, 0), axis_size=cells.size)
        variables[name], kept, fired[name], shown[name] = advance(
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
    state = state._changed(variables=variables, residues=residues, pending=pending)

    for fixed in plan.links:
        source, target = fixed.source, fixed.target
        spikes = _of(source, fired[source.population])
        ring = _of(target, state.pending[target.population][fixed.synapse])
        ring = _delivered(
            fixed.with_weights(fixed.weights.astype(plan.dtype)), ring, state.step, spikes
        )
        state = _with_ring(state, target, fixed.synapse, ring)
    for link in plan.rules:
        ends = (plan.end(link, side) for side in ENDS)
        pre, post = (shown[cells.name][k] | {SPIKE: fired[cells.name]} for cells, k in ends)
        scene = _scene(link, state, state.step, pre, post)
        if link.name in state.history:
            state = state._changed(history=state.history | {link.name: scene.pre})
        state = _visited(["on_pre", "on_post"], link, scene, state)
    return state._later(1), fired


def values_of(probe: Probe, state: State, fired: Fired) -> jax.Array:
    """What it sees at the end of a step."""
    if isinstance(probe, Weights):
        name = probe.projection
        return state.weights[name] if probe.variable == "w" else state.edges[name][probe.variable]
    name = probe.group.population
    own = state.variables[name][probe.variable] if isinstance(probe, Trace) else fired[name]
    return _of(probe.group, own)


def row_of(probe: Probe, phase: jax.Array, t: jax.Array) -> jax.Array:
    """Of step `t` of a run that starts so long after a sample. Past the end if it has none."""
    every, passed = stride_of(probe), phase + t.astype(np.uint32) + 1
    return jnp.where(passed % every == 0, passed // every - 1, MAX_STEPS)


def run_in_steps(
    plan: Plan, state: State, steps: jax.Array, probes: tuple[Probe, ...], capacity: int
) -> tuple[State, list[jax.Array]]:
    """What the engine computes, for platforms that it has no kernel for."""
    phases = {probe: wide.divided(state._clock, stride_of(probe))[1] for probe in probes}

    def noted(probe: Probe, array: jax.Array, t: Any, state: State, fired: Fired) -> jax.Array:
        values = values_of(probe, state, fired)
        if isinstance(probe, Counts):
            return counted(array, values) if probe.dtype is None else array + values
        if not len(array):
            return array
        row = (
            pack_bits(values != 0) if isinstance(probe, Spikes) and probe.dtype is None else values
        )
        return array.at[row_of(probe, phases[probe], t)].set(row.astype(array.dtype), mode="drop")

    def advance(t: Any, carry: tuple[State, list[jax.Array]]) -> tuple[State, list[jax.Array]]:
        state, fired = step(plan, carry[0], {})
        return state, [noted(*pair, t, state, fired) for pair in zip(probes, carry[1], strict=True)]

    layouts = [layout_of(probe, capacity, state) for probe in probes]
    empty = [
        jnp.zeros(x.shape, plan.dtype if isinstance(p, Counts) and p.dtype is not None else x.dtype)
        for p, x in zip(probes, layouts, strict=True)
    ]
    state, arrays = lax.fori_loop(np.int32(0), steps, advance, (state, empty))
    return state, [x.astype(like.dtype) for x, like in zip(arrays, layouts, strict=True)]
