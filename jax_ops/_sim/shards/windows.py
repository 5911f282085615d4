"""One device's run: a window of steps, an exchange, and the delivery of that window's spikes.

Without rules, a window is the least delay, and the engine takes the neurons through it. With rules,
it is one `step`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._bits.pack import unpack_bits
from jax_ops._sim import engine, stepping
from jax_ops._sim.dynamics import Feed
from jax_ops._sim.lower import Cells, Plan
from jax_ops._sim.model.inputs import Timed
from jax_ops._sim.model.population import Group
from jax_ops._sim.model.probes import Probe, Spikes, Trace, Weights
from jax_ops._sim.model.scheme import SPIKE
from jax_ops._sim.model.state import State
from jax_ops._sim.shards.exchange import Exchange
from jax_ops._sim.shards.records import Columns, Entries

# It bounds the memory of a window's arrivals and spikes.
LONGEST_WINDOW = 32

# From a step of the run, and a function that gives a probe's values in it, to the new records.
Note = Callable[[list[jax.Array], Any, Callable[[Any], jax.Array]], list[jax.Array]]


def run(
    plan: Plan,
    state: State,
    steps: jax.Array,
    shares: Sequence[Columns | Entries],
    capacity: int,
    exchange: Callable[[Any], Exchange],
) -> tuple[State, list[jax.Array]]:
    probes = tuple(share.probe for share in shares)
    recording = stepping.Recording(probes, capacity, state, plan.dtype)
    length = 1 if plan.rules else min(plan.least_delay or 1, LONGEST_WINDOW)

    def note(arrays: list[jax.Array], t: Any, seen: Callable[[Any], jax.Array]) -> list[jax.Array]:
        return recording.noted(arrays, t, [share.own(seen(share.probe)) for share in shares])

    def window(number: Any, carry: Any) -> Any:
        (state, arrays, busiest), first = carry, number * length
        share = exchange(busiest)
        if plan.rules:
            state, fired = stepping.step(plan, state, {}, share=share, is_refreshed=True)
            arrays = note(arrays, first, lambda probe: _values(probe, state, fired))
        else:
            count = jnp.minimum(length, steps - first)
            state, arrays = _window(
                plan, state, (first, count, length), probes, share, note, arrays
            )
        return state, arrays, share.busiest

    busiest = jnp.zeros((), np.uint32)
    state = stepping.with_refreshed_history(plan, state, exchange(busiest))
    windows = steps // length + (steps % length > 0)
    state, arrays, _ = lax.fori_loop(
        np.int32(0), windows, window, (state, recording.empty(), busiest)
    )
    return state, recording.finished(arrays)


def _values(probe: Probe, state: State, fired: stepping.Fired) -> jax.Array:
    """Of all the device's neurons."""
    if isinstance(probe, Weights):
        return stepping.values_of(probe, state, fired)
    name = probe.group.population
    return state.variables[name][probe.variable] if isinstance(probe, Trace) else fired[name]


def _window(
    plan: Plan, first: State, span: Any, probes: Any, share: Exchange, note: Note, arrays: Any
) -> tuple[State, list[jax.Array]]:
    (start, count, length), sources = span, sorted({x.source.population for x in plan.links})

    def of_all(name: str, variable: str | None) -> Probe:
        group, cells = Group(name, 0, plan.cells(name).size), plan.cells(name)
        return (
            Trace(group, variable)
            if variable
            else Spikes(group, plan.dtype if cells.is_graded else None)
        )

    def key_of(probe: Any) -> tuple[str, str | None]:
        return probe.group.population, getattr(probe, "variable", None)

    keys = dict.fromkeys([*((name, None) for name in sources), *map(key_of, probes)])
    pending, arrivals = _taken(plan, first, count, length)
    populations = [_fed(cells, arrivals[cells.name], first) for cells in plan.populations]
    no_rings: dict[str, Any] = {name: {} for name in pending}
    after, found = engine.run(
        plan._changed(populations=populations, links=[], least_delay=1),
        first._changed(pending=no_rings, remainder=no_rings),
        count,
        tuple(of_all(*key) for key in keys),
        length,
    )
    records = dict(zip(keys, found, strict=True))
    told = share({(name, SPIKE): records[name, None] for name in sources})

    def own_values(t: Any, probe: Any) -> jax.Array:
        (name, variable), row = key_of(probe), records[key_of(probe)][t]
        if variable or plan.cells(name).is_graded:
            return row
        return unpack_bits(row, plan.cells(name).size).astype(plan.dtype)

    def deliver(t: Any, carry: Any) -> Any:
        state = first._changed(step=first.step + t, pending=carry[0])
        state = stepping.with_delivered(
            plan, state, {name: told[name, SPIKE][t] for name in sources}
        )
        return state.pending, note(carry[1], start + t, lambda probe: own_values(t, probe))

    pending, arrays = lax.fori_loop(np.int32(0), count, deliver, (pending, arrays))
    return after._changed(pending=pending, remainder=first.remainder), arrays


def _taken(plan: Plan, state: State, count: Any, length: int) -> tuple[Any, Any]:
    """The rings without what arrives in so many steps, and that as `[length, neurons]` for each."""

    def take(t: Any, carry: Any) -> Any:
        arrivals, pending = stepping.arrivals_of(plan, state._changed(pending=carry[0])._later(t))
        return pending, jax.tree.map(lambda rows, row: rows.at[t].set(row), carry[1], arrivals)

    empty = jax.tree.map(lambda ring: jnp.zeros((length, ring.shape[1]), ring.dtype), state.pending)
    return lax.fori_loop(np.int32(0), count, take, (state.pending, empty))


def _fed(cells: Cells, arrivals: dict[str, jax.Array], state: State) -> Cells:
    """With its arrivals as its first inputs, which spares the engine a copy of the whole rings."""
    group, one = Group(cells.name, 0, cells.size), jnp.ones((), cells.dynamics.dtype)
    feeds = [Feed(one, synapse) for synapse in arrivals]
    signals = [[Timed._unchecked(group, x, k, 1, state._clock)] for k, x in arrivals.items()]
    dynamics = cells.dynamics._changed(feeds=feeds + cells.dynamics.feeds)
    return cells._changed(dynamics=dynamics, signals=signals + cells.signals, schedule=None)
