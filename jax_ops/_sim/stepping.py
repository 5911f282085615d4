"""A plan's step in public primitives, and a whole run as a loop of it."""

from collections.abc import Callable, Sequence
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
from jax_ops._sim.model.state import Arrays, State
from jax_ops._sim.visits import Scene, visit
from jax_ops._sim.wiring import Schedule, kernel_delays
from jax_ops._sparse.matrix import CSR
from jax_ops._surrogate import with_slope
from jax_ops._synapse.delay import deliver
from jax_ops._synapse.ring import take_arrivals

Fired = dict[str, jax.Array]
# By population and channel, what sources show to edges.
Shown = dict[tuple[str, str], jax.Array]
# From what a device's own neurons show to what all do.
Share = Callable[[Shown], Shown]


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
    first = 0 if cells.place is None else cells.place * cells.size
    return random_words(state.seed, cells.stream + stream, state._clock, cells.size, first)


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
    if link.columns is not None:
        arrivals = jnp.pad(arrivals, (0, 1))[link.columns]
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


def refreshed(plan: Plan, link: RuleLink, state: State, share: Share = dict) -> Scene:
    """What `on_step` sees. It takes the variables from the state, where they may have been set."""
    shown: list[dict[str, Any]] = []
    for cells, k in (plan.end(link, side) for side in ENDS):
        channels = cells.dynamics.ends[k].at_rest(state.variables[cells.name], cells.size)
        is_kept = link.name in state.history and not shown
        shown.append({k: x for k, x in channels.items() if k.startswith("late") or not is_kept})
    told = share({(link.source.population, k): x for k, x in shown[0].items()})
    pre = {k: x.astype(plan.dtype) for (_, k), x in told.items()}
    return _scene(link, state, state.step - 1, pre, shown[1])


def with_refreshed_history(plan: Plan, state: State, share: Share) -> State:
    links = [link for link in plan.rules if link.name in state.history]
    return state._changed(history={x.name: refreshed(plan, x, state, share).pre for x in links})


def arrivals_of(plan: Plan, state: State) -> tuple[Arrays, Arrays]:
    """By population and synapse, what arrives in the state's step, and the rings without it."""
    arrivals, pending = ({name: dict(x) for name, x in state.pending.items()} for _ in range(2))
    for cells in plan.populations:
        own = arrivals[name := cells.name]
        for synapse, ring in state.pending[name].items():
            own[synapse], pending[name][synapse] = take_arrivals(ring, state.step)
        if cells.schedule:
            own[INLET] = _scheduled(cells.schedule, state, own[INLET])
    return arrivals, pending


def with_delivered(plan: Plan, state: State, fired: Fired) -> State:
    """With the spikes of the state's step on their way, but for those that go through rules."""
    for link in plan.links:
        spikes, target = _of(link.source, fired[link.source.population]), link.target
        ring = _of(target, state.pending[target.population][link.synapse])
        ring = _delivered(
            link.with_weights(link.weights.astype(plan.dtype)), ring, state.step, spikes
        )
        state = _with_ring(state, target, link.synapse, ring)
    return state


def step(
    plan: Plan,
    state: State,
    currents: dict[str, Any],
    forced: Fired | None = None,
    given: dict[str, list[Any]] | None = None,
    *,
    share: Share = dict,
    is_refreshed: bool = False,
) -> tuple[State, Fired]:
    """Any `forced` spikes set off in place of its own, whose derivatives they have.

    Its signals may be `given`. After a step of its own, a state's history `is_refreshed`.
    """
    given = given or signals_of(plan, state)
    state = state if is_refreshed else with_refreshed_history(plan, state, share)
    for link in plan.rules:
        if "on_step" in dict(link.scheme.visits):
            state = _visited(["on_step"], link, refreshed(plan, link, state, share), state)
        elif link.scheme.is_lazy:
            edges = decayed(link.rule, link.scheme, loaded(state, link.name, link.scheme))
            state = stored(state, link.name, link.scheme, edges)

    variables, residues, fired, shown = {}, {}, {}, {}
    arrivals, pending = arrivals_of(plan, state)
    for cells in plan.populations:
        name, dynamics, signals = cells.name, cells.dynamics, given[cells.name]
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
            arrivals[name],
            signals,
            [_words(cells, k, state) for k in cells.draw_streams],
        )
        residues[name] = state.residues[name] | kept
        if forced:
            fired[name] = with_slope(forced[name], fired[name], 1.0)
    state = state._changed(variables=variables, residues=residues, pending=pending)

    sources = [link.source.population for link in plan.links] + [
        x.source.population for x in plan.rules
    ]
    own = {(name, SPIKE): fired[name] for name in sources}
    for link in plan.rules:
        cells, k = plan.end(link, "pre")
        own |= {(cells.name, f"{k}/{c}"): x for c, x in shown[cells.name][k].items() if c != SPIKE}
    told = share(own)
    state = with_delivered(plan, state, {name: told[name, SPIKE] for name in sources})
    for link in plan.rules:
        (source, j), (target, k) = (plan.end(link, side) for side in ENDS)
        pre = {c: told[source.name, f"{j}/{c}"] for c in shown[source.name][j] if c != SPIKE}
        pre[SPIKE] = told[source.name, SPIKE].astype(plan.dtype)
        post = shown[target.name][k] | {SPIKE: fired[target.name]}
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


class Recording:
    """Fills the arrays of probes step by step, in a run that starts from `state`."""

    def __init__(
        self, probes: tuple[Probe, ...], capacity: int, state: State, dtype: np.dtype
    ) -> None:
        self._probes, self._dtype = probes, dtype
        self._phases = {probe: wide.divided(state._clock, stride_of(probe))[1] for probe in probes}
        self._layouts = [layout_of(probe, capacity, state) for probe in probes]

    def empty(self) -> list[jax.Array]:
        return [
            jnp.zeros(
                x.shape, self._dtype if isinstance(p, Counts) and p.dtype is not None else x.dtype
            )
            for p, x in zip(self._probes, self._layouts, strict=True)
        ]

    def noted(self, arrays: list[jax.Array], t: Any, values: list[jax.Array]) -> list[jax.Array]:
        def one(probe: Probe, array: jax.Array, row: jax.Array) -> jax.Array:
            if isinstance(probe, Counts):
                return counted(array, row) if probe.dtype is None else array + row
            if not len(array):
                return array
            row = pack_bits(row != 0) if isinstance(probe, Spikes) and probe.dtype is None else row
            place = row_of(probe, self._phases[probe], t)
            return array.at[place].set(row.astype(array.dtype), mode="drop")

        return list(map(one, self._probes, arrays, values))

    def finished(self, arrays: list[jax.Array]) -> list[jax.Array]:
        return [x.astype(like.dtype) for x, like in zip(arrays, self._layouts, strict=True)]


def run_in_steps(
    plan: Plan, state: State, steps: jax.Array, probes: tuple[Probe, ...], capacity: int
) -> tuple[State, list[jax.Array]]:
    """What the engine computes, for platforms that it has no kernel for."""
    recording = Recording(probes, capacity, state, plan.dtype)

    def advance(t: Any, carry: tuple[State, list[jax.Array]]) -> tuple[State, list[jax.Array]]:
        state, fired = step(plan, carry[0], {})
        return state, recording.noted(carry[1], t, [values_of(x, state, fired) for x in probes])

    state, arrays = lax.fori_loop(np.int32(0), steps, advance, (state, recording.empty()))
    return state, recording.finished(arrays)
