"""Takes a state to the devices of a sharded network, and has each run its share."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jax_ops._arrays import is_concrete, is_float, is_traced
from jax_ops._parallel.shards import from_every_process
from jax_ops._sim import stepping
from jax_ops._sim.initial import initial_state, with_edge_values
from jax_ops._sim.lower import Plan, lower
from jax_ops._sim.model.circuit import Circuit
from jax_ops._sim.model.node import Node, static
from jax_ops._sim.model.probes import Probe, Weights
from jax_ops._sim.model.state import State, empty_sums
from jax_ops._sim.origins import hash_of, if_own, starting_weights
from jax_ops._sim.resolution import Resolution
from jax_ops._sim.runner import runner_of
from jax_ops._sim.shards import windows
from jax_ops._sim.shards.cutting import POSITIONS, Cuts, Part, with_part
from jax_ops._sim.shards.exchange import Exchange
from jax_ops._sim.shards.local import own_plan
from jax_ops._sim.shards.ranges import Ranges
from jax_ops._sim.shards.records import Columns, Entries
from jax_ops._sim.shards.state import ON_EDGES, SplitState, split
from jax_ops._sim.wiring import Indexes, Schedule, indexes_of
from jax_ops._surrogate import without_derivative

_ON_NEURONS = "variables", "residues", "pending"


class Shards(Node):
    """What a sharded network has beside its outline, a `Network` with no entries."""

    ranges: Ranges = static()
    # Of each plastic projection.
    entries: tuple[tuple[str, int], ...] = static()
    least_delay: int = static()
    parts: list[Part]
    # Of each projection, with a first axis over the devices.
    wirings: list[Any]
    origins: dict[str, jax.Array]
    schedules: dict[str, Schedule]

    def specs(self) -> "Shards":
        own = P(self.ranges.axis)
        return self._changed(parts=own, wirings=own, origins=P(), schedules=P())

    def of_plastic(self, outline: Circuit) -> dict[str, Part]:
        pairs = zip(outline.projections, self.parts, strict=True)
        return {projection.name: part for projection, part in pairs if projection.plasticity}

    def positions(self, outline: Circuit) -> dict[str, jax.Array]:
        return {name: part[POSITIONS] for name, part in self.of_plastic(outline).items()}

    def network(self, outline: Circuit) -> Circuit:
        """On a device, its own."""
        return outline._changed(projections=tuple(map(with_part, outline.projections, self.parts)))


def shards_of(outline: Circuit, cuts: Cuts, ranges: Ranges) -> Shards:
    pairs, resolution = (
        zip(outline.projections, cuts.entries, strict=True),
        runner_of(outline).resolution,
    )
    entries = tuple(
        (projection.name, count) for projection, count in pairs if projection.plasticity
    )
    schedules = indexes_of(outline._changed(projections=()), resolution).schedules
    shards = Shards(
        ranges, entries, cuts.least_delay, cuts.parts, [None] * len(cuts.parts), {}, schedules
    )
    if not entries:
        return shards
    wirings, origins = _wired(outline, shards, resolution)
    return shards._changed(wirings=wirings, origins=origins)


@partial(jax.jit, static_argnums=2)
def _wired(outline: Circuit, shards: Shards, resolution: Resolution) -> Any:
    def wire(outline: Circuit, shards: Shards) -> Any:
        network, origins = shards.network(outline), {}
        positions, entries = shards.positions(outline), dict(shards.entries)
        for each in filter(lambda each: each.plasticity, network.projections):
            weights, own = starting_weights(each, network.dtype), positions[each.name]
            total = hash_of(weights, own, own < entries[each.name])
            origins[each.name] = lax.psum(total, shards.ranges.axis) | 1
        # A rule's parameters come from its outline and its part in each call.
        whole: list[Any] = indexes_of(network, resolution).wirings
        wirings = [x and x._replace(rule=None) for x in whole]
        return jax.tree.map(lambda x: jnp.asarray(x)[None], wirings), origins

    return shards.ranges.on_each(wire, (P(), shards.specs()), (P(shards.ranges.axis), P()))(
        outline, shards
    )


@partial(jax.jit, static_argnums=3)
def first_edges(
    outline: Circuit, shards: Shards, values: Any, resolution: Resolution
) -> dict[str, Any]:
    """The fields of a state that are on edges. `values` has numbers for some of their variables."""

    def start(outline: Circuit, shards: Shards, values: Any) -> dict[str, Any]:
        network = shards.network(outline)
        state = initial_state(network, resolution, jnp.zeros(2, np.uint32))
        for each in network.projections:
            if each.plasticity and each.name in values:
                state = with_edge_values(network, state, each, each.plasticity, values[each.name])
        return {name: getattr(state, name) for name in ON_EDGES}

    ranges = shards.ranges
    return ranges.on_each(start, (P(), shards.specs(), P()), P(ranges.axis))(
        outline, shards, values
    )


class ShardRunner(NamedTuple):
    """It has the methods of a `Runner`."""

    outline: Circuit
    shards: Shards
    resolution: Resolution

    def with_edges(self, state: State, edges: dict[str, Any]) -> State:
        """On the devices. `edges` are there already."""
        remainder = jax.tree.map(lambda ring: empty_sums(ring, False), state.pending)
        state = state._changed(**edges, remainder=remainder)
        return self._public(self.shards.ranges.placed(state, _specs(state, self.shards.ranges)))

    def _public(self, state: State) -> State:
        if not (shards := self.shards).entries:
            return state
        more = {
            "positions": shards.positions(self.outline),
            "entries": shards.entries,
            "ranges": shards.ranges,
        }
        return object.__new__(SplitState)._changed(**vars(state), **more)

    def admitted(self, state: State) -> State:
        shards, positions = self.shards, self.shards.positions(self.outline)
        if isinstance(state, SplitState) and not self._is_cut_alike(state):
            state = state._whole()
        is_split, entries = isinstance(state, SplitState), dict(shards.entries)
        stored = state._as_stored() if isinstance(state, SplitState) else state
        edges = {name: getattr(stored, name) for name in ON_EDGES}
        empty = jax.tree.map(lambda x: np.zeros(0, x.dtype), edges)
        unknown = jax.tree.map(lambda x: np.zeros((), np.uint32), stored.origins)
        checked = runner_of(self.outline, stored).admitted(
            stored._changed(**empty, origins=unknown)
        )
        for field, values in () if is_split else edges.items():
            for name, own in values.items():
                if shapes := {x.shape for x in jax.tree.leaves(own)} - {(entries[name],)}:
                    raise ValueError(
                        f"state.{field}[{name!r}] has shape {shapes.pop()}, but this network has "
                        f"{entries[name]} such entries"
                    )
            placed = shards.ranges.placed(values, P())
            edges[field] = {k: split(x, positions[k], shards.ranges) for k, x in placed.items()}

        step = checked.step
        for each, part in zip(self.outline.projections, shards.parts, strict=True):
            if not each.plasticity:
                continue
            name, origin, own = each.name, stored.origins[each.name], shards.origins[each.name]
            if not (is_concrete(origin) and is_concrete(own) and int(origin) in (0, int(own))):
                start = part.get("data", each.W.data).astype(self.outline.dtype)
                are_same = (start == edges["weights"][name]) | (positions[name] == entries[name])
                origin = shards.ranges.placed(origin, P())
                is_own = (origin == own) | (origin == 0) | are_same.all()
                step = if_own(name, is_own, shards.ranges.placed(step, P()))
        return self.with_edges(checked._changed(step=step, origins=shards.origins), edges)

    def _is_cut_alike(self, state: SplitState) -> bool:
        own = self.shards.positions(self.outline)
        if (state.ranges, state.entries) != (self.shards.ranges, self.shards.entries):
            return False
        pairs = [(x, state.positions[k]) for k, x in own.items() if x is not state.positions[k]]
        # A traced state passes on the positions that it was given, and its origins are checked.
        are_traced = any(is_traced(x) for pair in pairs for x in pair)
        return all(a.shape == b.shape and (are_traced or (a == b).all()) for a, b in pairs)

    def run(
        self, state: State, steps: Any, probes: tuple[Probe, ...], capacity: int
    ) -> tuple[State, Any]:
        steps = np.int32(steps) if isinstance(steps, int) else steps
        return self._advanced(state, steps, (probes, capacity))

    def step(self, state: State, currents: dict[str, Any]) -> tuple[State, stepping.Fired]:
        return self._advanced(state, currents, None)

    def least_of_all(self, number: int) -> int:
        return int(from_every_process([number], self.shards.ranges.mesh).min())

    def _advanced(self, state: State, given: Any, record: Any) -> tuple[State, Any]:
        stored = state._as_stored() if isinstance(state, SplitState) else state
        after, results = _advance(self.outline, self.shards, stored, given, self.resolution, record)
        return self._public(after), results


def shard_runner(outline: Circuit, shards: Shards, state: State | None = None) -> ShardRunner:
    resolution = replace(runner_of(outline, state).resolution, least_delay=shards.least_delay)
    return ShardRunner(outline, shards, resolution)


def _specs(state: State, ranges: Ranges) -> State:
    specs = {x: jax.tree.map(ranges.spec, getattr(state, x)) for x in _ON_NEURONS}
    specs |= {x: jax.tree.map(lambda _: P(ranges.axis), getattr(state, x)) for x in ON_EDGES}
    return jax.tree.map(lambda _: P(), state)._changed(**specs)


def _plan(outline: Circuit, shards: Shards, resolution: Resolution) -> Plan:
    network, wirings = shards.network(outline), jax.tree.map(lambda x: x[0], shards.wirings)
    wirings = [
        x and x._replace(rule=p.plasticity)
        for x, p in zip(wirings, network.projections, strict=True)
    ]
    plan = lower(network, resolution, Indexes(wirings, shards.schedules))
    plan = plan._changed(least_delay=resolution.least_delay)
    return own_plan(plan, shards.ranges, shards.positions(outline))


@partial(jax.jit, static_argnums=(4, 5))
def _advance(
    outline: Circuit, shards: Shards, state: State, given: Any, resolution: Resolution, record: Any
) -> Any:
    """`given` is a number of steps, or with no `record` the currents of one."""
    ranges, sizes = shards.ranges, {x.name: x.size for x in outline.populations}

    def where_uneven(change: Any, state: State) -> State:
        def one(name: str, arrays: Any) -> Any:
            size = sizes[name]
            return (
                arrays if ranges.is_even(size) else jax.tree.map(lambda x: change(x, size), arrays)
            )

        return state._changed(
            **{x: {k: one(k, y) for k, y in getattr(state, x).items()} for x in _ON_NEURONS}
        )

    def on_device(outline: Circuit, shards: Shards, state: State, given: Any) -> Any:
        plan, state = _plan(outline, shards, resolution), where_uneven(ranges.own, state)
        binary = {cells.name for cells in plan.populations if not cells.is_graded}
        exchange = partial(Exchange, ranges, sizes, binary, plan.dtype)
        if record is None:
            currents = {name: ranges.own(jnp.asarray(x), sizes[name]) for name, x in given.items()}
            state, fired = stepping.step(plan, state, currents, share=exchange(np.uint32(0)))
            return where_uneven(ranges.whole, state), {
                k: ranges.whole(x, sizes[k]) for k, x in fired.items()
            }
        positions, entries = shards.positions(outline), dict(shards.entries)
        shares = [
            Entries(x, positions[x.projection], entries[x.projection], ranges)
            if isinstance(x, Weights)
            else Columns(x, sizes[x.group.population], ranges)
            for x in record[0]
        ]
        state, arrays = windows.run(
            plan, state, given.astype(np.int32), shares, record[1], exchange
        )
        return where_uneven(ranges.whole, state), [
            x.joined(y) for x, y in zip(shares, arrays, strict=True)
        ]

    refusal = (
        "a sharded network has no derivative, since its spikes travel as bits; differentiate the "
        "network on one device, or write the model with jax_ops.parallel"
    )
    arguments = jax.tree.map(
        lambda x: without_derivative(refusal, x) if is_float(x) else x,
        (outline, shards, state, given),
    )
    specs = _specs(state, ranges)
    return ranges.on_each(on_device, (P(), shards.specs(), specs, P()), (specs, P()))(*arguments)
