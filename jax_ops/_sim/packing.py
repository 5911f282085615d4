"""Lays a plan out as the handler takes it, which `src/ops/sim/plan.rs` describes."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._native import layout
from jax_ops._program.program import type_name
from jax_ops._program.words import from_words, to_words
from jax_ops._sim.edges import NOW, STAMP, kept_by_engine, lazily_loaded, lazily_stored
from jax_ops._sim.lower import Cells, Events, Link, Plan, RuleLink
from jax_ops._sim.model.inputs import Timed
from jax_ops._sim.model.population import Group
from jax_ops._sim.model.probes import Probe, Weights, stride_of
from jax_ops._sim.model.projection import MAX_DELAY_STEPS
from jax_ops._sim.model.rules import HOOKS, Key
from jax_ops._sim.model.scheme import ENDS, SPIKE
from jax_ops._sim.model.state import Arrays, State
from jax_ops._sim.programs import Channel, Described, Routine, compiler_of_cells, program_of_hook
from jax_ops._sim.recorders import Recorder, finished, recorders_of, tallies_of
from jax_ops._sim.stepping import refreshed
from jax_ops._sim.wiring import kernel_delays

# Arrays over a population are padded to a multiple of this.
BLOCK = layout("program", "BLOCK")
_MOST_FUSED = 2


class Updated(NamedTuple):
    """What the handler changes in place, less the sums."""

    variables: jax.Array
    pending: jax.Array
    shown: jax.Array
    edges: list[jax.Array]


class Packed(NamedTuple):
    """The small arrays of one trial, joined by kind."""

    plan: Described
    integers: jax.Array
    scalars: jax.Array
    rows: jax.Array
    columns: jax.Array
    # For each rule, what its programs take for each entry.
    entry_rows: list[jax.Array]
    updated: Updated


def _padded_size(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _joined(arrays: list[jax.Array], dtype: np.dtype) -> jax.Array:
    def padded(x: jax.Array) -> jax.Array:
        spare = _padded_size(x.shape[-1]) - x.shape[-1]
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)]).ravel()

    return jnp.concatenate([jnp.zeros(0, dtype), *map(padded, arrays)])


def _split(joined: jax.Array, like: list[Any]) -> list[Any]:
    """Undoes `_joined` of the leaves."""
    (leaves, tree), start = jax.tree.flatten(like), 0
    for k, array in enumerate(leaves):
        shape = (*array.shape[:-1], _padded_size(array.shape[-1]))
        piece = joined[start : (start := start + int(np.prod(shape)))]
        leaves[k] = from_words([piece.reshape(shape)[..., : array.shape[-1]]], array.dtype)
    return jax.tree.unflatten(tree, leaves)


def in_order(plan: Plan, arrays: Arrays) -> list[jax.Array]:
    return [x for each in plan.populations for x in jax.tree.leaves(arrays[each.name])]


def joined_sums(sums: list[jax.Array]) -> jax.Array:
    """Those of all rings, each `[trials, words, slots, targets, 2]`, with words as the planes."""

    def padded(x: jax.Array) -> jax.Array:
        spare = _padded_size(x.shape[3]) - x.shape[3]
        return jnp.pad(x, [(0, 0)] * 3 + [(0, spare), (0, 0)]).reshape(*x.shape[:2], -1)

    return jnp.concatenate(list(map(padded, sums)), axis=2)


def split_sums(joined: jax.Array, like: list[jax.Array]) -> list[jax.Array]:
    sums, start = [], 0
    for *_, slots, targets, _ in (x.shape for x in like):
        piece = joined[..., start : (start := start + 2 * slots * _padded_size(targets))]
        sums.append(piece.reshape(*joined.shape[:2], slots, -1, 2)[..., :targets, :])
    return sums


def timed_inputs(plan: Plan) -> list[Timed]:
    return [given for cells in plan.populations for layer in _layers(cells) for given in layer]


def _layers(cells: Cells) -> list[list[Timed]]:
    layers = (x.rates and [x.rates] if isinstance(x, Events) else x for x in cells.signals)
    return [layer for layer in layers if layer]


def recorders(plan: Plan, state: State, probes: Sequence[Probe], capacity: int) -> list[Recorder]:
    return [x for probe in probes for x in recorders_of(probe, plan, state, capacity)]


class _Carried(NamedTuple):
    """The state of a population's program."""

    variables: dict[str, Any]
    residues: dict[str, Any]
    tallies: dict[str, Any]


class Packer:
    """For one trial."""

    def __init__(
        self, plan: Plan, state: State, platform: str, probes: Sequence[Probe], capacity: int
    ) -> None:
        self._plan, self._state, self._platform = plan, state, platform
        self._probes, self._capacity = probes, capacity
        self._numbers = {cells.name: k for k, cells in enumerate(plan.populations)}
        self._carried = {cells.name: self._carried_by(cells) for cells in plan.populations}
        self._shown = {cells.name: self._shown_by(cells) for cells in plan.populations}
        self._chosen: list[Group] = []
        self._program_of_cells = compiler_of_cells(platform)

    def _carried_by(self, cells: Cells) -> _Carried:
        variables, residues = self._state.variables[cells.name], self._state.residues[cells.name]
        kept = {k: residues[k] for k in cells.dynamics.keeps_residues(variables)}
        tallies = tallies_of(cells, self._plan, self._probes)
        return _Carried(cells.dynamics.spoil(variables, self._apart), kept, tallies)

    def _apart(self, array: jax.Array) -> jax.Array:
        """XLA would fuse the arithmetic of all populations, in a time that grows as its square."""
        is_many = len(self._plan.populations) + len(self._plan.rules) > _MOST_FUSED
        return jax.lax.optimization_barrier(array) if is_many else array

    def _shown_by(self, cells: Cells) -> dict[Channel, jax.Array]:
        """The slots of each channel."""
        plan, shown = self._plan, dict[Channel, jax.Array]()
        if cells.is_graded and any(link.source.population == cells.name for link in plan.links):
            shown[None] = jnp.zeros((2, cells.size), plan.dtype)
        for k, end in enumerate(cells.dynamics.ends):
            scene = refreshed(plan, plan.rule(end.projection), self._state)
            is_kept = end.side == "pre" and end.projection in self._state.history
            for channel, x in sorted(getattr(scene, end.side).items()):
                # A CPU has the last step's spikes as bits.
                if is_kept or self._platform != "cpu" or channel in end.scheme.shown(end.side):
                    shown[k, channel] = x if is_kept else jnp.broadcast_to(x, (2, cells.size))
        return shown

    def pack(self, steps: jax.Array) -> Packed:
        plan, state, real = self._plan, self._state, self._plan.dtype
        cells = list(map(self._cells, plan.populations))
        rules = list(map(self._rule, plan.rules))
        described = {
            "real": type_name(real),
            "populations": [text for text, _ in cells],
            "links": list(map(self._link, plan.links)),
            "rules": [text for text, _ in rules],
            "least_delay": [plan.least_delay or 1, plan.least_delay or MAX_DELAY_STEPS],
            "probes": list(map(self._probe, recorders(plan, state, self._probes, self._capacity))),
        }
        programs = [program for _, program in cells] + [x for _, some in rules for x in some]
        numbers = steps, _least_delay(plan), 0 if (x := plan.populations[0].place) is None else x
        count, least, place = (jnp.pad(jnp.asarray(x, np.uint32)[None], (0, 1)) for x in numbers)
        starts = [timed._wide_start() for timed in timed_inputs(plan)]
        carried, edges = jax.tree.leaves(list(self._carried.values())), list[jax.Array]()
        for link in plan.rules:
            values = lazily_loaded(state, link.name, link.rule, link.scheme)
            edges += [to_words(values[key], real)[0] for key in kept_by_engine(link.scheme)]
        return Packed(
            Described(json.dumps(described, separators=(",", ":"))),
            jnp.concatenate([count, state._clock, state.seed, least, place, *starts]),
            jnp.concatenate([self._apart(program.scalars) for program in programs]),
            _joined([x for _, program in cells for x in program.rows], real),
            jnp.concatenate([jnp.zeros(0, np.int32), *map(_columns, self._chosen)]),
            [jnp.array([x for own in some for x in own.rows], real).ravel() for _, some in rules],
            Updated(
                _joined([to_words(x, real)[0] for x in carried], real),
                _joined(in_order(plan, state.pending), real),
                _joined([x for some in self._shown.values() for x in some.values()], real),
                edges,
            ),
        )

    def unpack(
        self, steps: jax.Array, updated: Updated, records: list[jax.Array]
    ) -> tuple[State, list[jax.Array]]:
        plan, first, names = self._plan, self._state, list(self._numbers)

        def split(joined: jax.Array, like: dict[str, Any]) -> dict[str, Any]:
            return dict(zip(names, _split(joined, [like[name] for name in names]), strict=True))

        carried = split(updated.variables, self._carried)
        shown = split(updated.shown, {name: [*x.values()] for name, x in self._shown.items()})
        state = first._later(steps)._changed(
            variables={name: x.variables for name, x in carried.items()},
            residues={name: first.residues[name] | x.residues for name, x in carried.items()},
            pending=split(updated.pending, first.pending),
        )
        words, history = iter(updated.edges), {}
        for link in plan.rules:
            values = {key: next(words) for key in kept_by_engine(link.scheme)}
            if STAMP in values:
                values[STAMP] = from_words([values[STAMP]], np.dtype(np.int32))
            state = lazily_stored(state, link.name, link.rule, link.scheme, values, steps)
            if link.name in first.history:
                own = shown[link.source.population]
                places = {k: self._channel(link, "pre", k) for k in first.history[link.name]}
                history[link.name] = {channel: own[k] for channel, k in places.items()}
        tallies, arrays, results = {k: x.tallies for k, x in carried.items()}, iter(records), []
        for probe in self._probes:
            own = [next(arrays) for _ in recorders_of(probe, plan, first, self._capacity)]
            results.append(finished(probe, plan, first, own, tallies))
        return state._changed(history=history), results

    def _group(self, group: Group) -> dict[str, int]:
        population = self._numbers[group.population]
        return {"population": population, "first": group.start, "count": group._span}

    def _selection(self, group: Group) -> dict[str, Any]:
        """For an array that has a column for each of its neurons."""
        place = sum(earlier._span for earlier in self._chosen) if group._chosen else None
        self._chosen += [group] * (place is not None)
        return {"group": self._group(group), "size": group.size, "columns": place}

    def _ring(self, target: Group, synapse: str | None) -> int | None:
        rings = sorted(self._state.pending[target.population])
        return None if synapse is None else rings.index(synapse)

    def _channel(self, link: RuleLink, side: str, channel: str) -> Any:
        cells, k = self._plan.end(link, side)
        return _place((k, channel), self._shown[cells.name])

    def _cells(self, cells: Cells) -> tuple[dict[str, Any], Routine]:
        def timed(given: Timed) -> dict[str, Any]:
            is_shared = given.values.ndim == 1
            return {
                "targets": self._selection(given.target),
                "is_shared": is_shared,
                "hold": given.hold,
            }

        rings, shown = self._state.pending[cells.name], self._shown[cells.name]
        carried = self._carried[cells.name]
        program = self._program_of_cells(cells, carried, sorted(rings), list(shown))
        return {
            "size": cells.size,
            "stream": cells.stream,
            "slots": [len(ring) for ring in jax.tree.leaves(rings)],
            "layers": [list(map(timed, layer)) for layer in _layers(cells)],
            "shown": list(map(len, shown.values())),
            "at_spikes": [k for k, x in enumerate(shown) if self._is_read_at_spikes(cells, x)],
            "sizes": _place(None, shown),
            "is_scheduled": cells.schedule is not None,
            "program": program.described,
        }, program

    def _is_read_at_spikes(self, cells: Cells, channel: Channel) -> bool:
        if channel is None:
            return True
        end = cells.dynamics.ends[channel[0]]
        reads = ((hook, key) for hook, visit in end.scheme.visits for key in visit.reads)
        hooks = {
            x[0] for x in reads if x[1][0] == end.side and end.scheme.channel(*x) == channel[1]
        }
        return hooks <= {f"on_{end.side}"} and len(self._shown[cells.name][channel]) == 2

    def _link(self, link: Link) -> dict[str, Any]:
        return {
            "source": self._group(link.source),
            "target": self._group(link.target),
            "ring": self._ring(link.target, link.synapse),
            "longest_delay": link.timing.most,
            "outdegree": link.outdegree,
        }

    def _rule(self, link: RuleLink) -> tuple[dict[str, Any], list[Routine]]:
        kept, hooks, programs = kept_by_engine(link.scheme), {}, []

        def read(hook: str, key: Key) -> Any:
            if key == NOW or key in kept:
                return "now" if key == NOW else {"edge": kept.index(key)}
            place = self._channel(link, key[0], link.scheme.channel(hook, key))
            return {"source" if key[0] == "pre" else "target": place}

        for hook in filter(dict(link.scheme.visits).__contains__, HOOKS):
            program, reads, writes = program_of_hook(self._platform, link, hook, self._state)
            programs.append(program)
            hooks[hook] = {
                "program": program.described,
                "reads": [read(hook, key) for key in reads],
                "writes": list(map(kept.index, writes)),
                "ring": self._ring(link.target, dict(link.synapses).get(hook)),
            }
        return {
            "source": self._group(link.source),
            "target": self._group(link.target),
            "variables": len(kept),
            "spikes": [self._channel(link, side, SPIKE) for side in ENDS],
            "waits": link.waits,
            "longest_delay": link.longest_delay,
            "delay_groups": link.delay_groups,
            "hooks": list(map(hooks.get, HOOKS)),
        }, programs

    def _probe(self, recorder: Recorder) -> dict[str, Any]:
        (probe, subject, _), every = recorder, stride_of(recorder.probe)
        if isinstance(probe, Weights):
            rule = [link.name for link in self._plan.rules].index(probe.projection)
            variable = kept_by_engine(self._plan.rules[rule].scheme).index(subject)
            return {"edges": {"rule": rule, "variable": variable, "every": every}}
        kind = subject
        if not isinstance(subject, str):
            parts = self._carried[probe.group.population]._asdict().items()
            names = [(part, name) for part, arrays in parts for name in sorted(arrays)]
            kind = {"trace": {"variable": names.index(subject), "every": every}}
        return {"neurons": {"selection": self._selection(probe.group), "kind": kind}}


def _least_delay(plan: Plan) -> Any:
    """A delay that is not valid counts as 0."""
    if plan.least_delay:
        return plan.least_delay
    delays = (kernel_delays(x.delays, x.timing).astype(np.int32) for x in plan.links)
    return jnp.stack([x.min(initial=MAX_DELAY_STEPS) for x in delays]).min()


def _place(channel: Channel, shown: dict[Channel, jax.Array]) -> int | None:
    return list(shown).index(channel) if channel in shown else None


def _columns(group: Group) -> jax.Array:
    """Of each neuron in its range, or -1."""
    columns = jnp.arange(group.size, dtype=np.int32)
    return jnp.full(group._span, -1, np.int32).at[group.ids - group.start].set(columns)
