"""Lays a plan out as the handler takes it, which `src/ops/sim/plan.rs` describes."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._native import layout
from jax_ops._program.compiler import Compiler, Program
from jax_ops._program.program import TooLong, Uncompilable, Value, type_name
from jax_ops._program.random import compiled_poisson
from jax_ops._program.trace import Fixed
from jax_ops._program.words import from_words, to_words
from jax_ops._sim.dynamics import Dynamics
from jax_ops._sim.lower import Cells, Events, Link, Plan
from jax_ops._sim.model.inputs import Timed
from jax_ops._sim.model.population import Group
from jax_ops._sim.model.probes import Counts, Probe, Trace
from jax_ops._sim.model.state import Arrays, State

# Arrays over a population are padded to a multiple of this.
BLOCK = layout("program", "BLOCK")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Described:
    text: str


class Packed(NamedTuple):
    """The small arrays of one trial, joined by kind."""

    plan: Described
    integers: jax.Array
    scalars: jax.Array
    rows: jax.Array
    variables: jax.Array
    pending: jax.Array


def _padded_size(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _joined(arrays: list[jax.Array], dtype: np.dtype) -> jax.Array:
    def padded(x: jax.Array) -> jax.Array:
        spare = _padded_size(x.shape[-1]) - x.shape[-1]
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)]).ravel()

    return jnp.concatenate([jnp.zeros(0, dtype), *map(padded, arrays)])


def in_order(plan: Plan, arrays: Arrays) -> list[jax.Array]:
    return [x for each in plan.populations for x in jax.tree.leaves(arrays[each.name])]


def split(plan: Plan, joined: jax.Array, like: Any) -> Any:
    """Undoes `_joined`. All arrays have the trials as their first axis."""
    arrays, start = {}, 0
    for population in plan.populations:
        leaves, tree = jax.tree.flatten(like[population.name])
        for k, array in enumerate(leaves):
            shape = (*array.shape[1:-1], _padded_size(population.size))
            piece = joined[:, start : (start := start + int(np.prod(shape)))]
            leaves[k] = piece.reshape(-1, *shape)[..., : population.size]
        arrays[population.name] = jax.tree.unflatten(tree, leaves)
    return arrays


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
    return [signal for signal in cells.signals if isinstance(signal, list)]


def carried(cells: Cells, state: State) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state of its program: the variables, and the residues of those that keep one."""
    variables, residues = state.variables[cells.name], state.residues[cells.name]
    return variables, {k: residues[k] for k in cells.dynamics.keeps_residues(variables)}


def _program(platform: str, cells: Cells, state: State) -> Program:
    real, (arrays, tree) = cells.dynamics.dtype, jax.tree.flatten(carried(cells, state))
    compiler = Compiler(platform, type(cells.dynamics.neuron).__name__, word=real)

    def fixed(array: jax.Array) -> Fixed:
        return Fixed(array, is_row=array.ndim > 0)

    def read(signal: Events | list[Timed] | None) -> Value | None:
        if isinstance(signal, Events):
            return compiled_poisson(compiler, compiler.random(signal.stream), fixed(signal.mean))
        return compiler.input(real) if signal else None

    def advance(dynamics: Dynamics, words: list[Any], *inputs: Any) -> tuple[list[Any], list[Any]]:
        before = (from_words([word], x.dtype) for word, x in zip(words, arrays, strict=True))
        *after, fired, changes = dynamics.advance(*jax.tree.unflatten(tree, before), *inputs)
        updates = [to_words(x, real)[0] for x in jax.tree.leaves(after)]
        return updates, [x.astype(real) for x in jax.tree.leaves((fired, changes))]

    words = [compiler.state(real) for _ in arrays]
    arrivals = {name: compiler.input(real) for name in sorted(state.pending[cells.name])}
    signals, draws = list(map(read, cells.signals)), list(map(compiler.random, cells.draw_streams))
    given = jax.tree.map(fixed, cells.dynamics), words, arrivals, signals, draws
    try:
        return compiler.finish(*compiler.call(advance, *given))
    except Uncompilable as error:
        kind = ValueError if isinstance(error, TooLong) else NotImplementedError
        raise kind(f"run {error}; scan over the network's step instead") from None


def _described_cells(cells: Cells, program: Program, state: State) -> dict[str, Any]:
    def timed(given: Timed) -> dict[str, Any]:
        return {**_range(given.target), "is_shared": given.values.ndim == 1, "hold": given.hold}

    return {
        "size": cells.size,
        "stream": cells.stream,
        "slots": [len(ring) for ring in jax.tree.leaves(state.pending[cells.name])],
        "layers": [list(map(timed, layer)) for layer in _layers(cells)],
        "program": program.described,
    }


def _range(group: Group) -> dict[str, int]:
    return {"first": group.start, "count": group.size}


def pack(plan: Plan, state: State, steps: jax.Array, platform: str, probes: Any) -> Packed:
    numbers = {cells.name: k for k, cells in enumerate(plan.populations)}

    def group(group: Group) -> dict[str, int]:
        return {"population": numbers[group.population], **_range(group)}

    def change(end: Group, trace: str) -> int:
        return sorted(plan.populations[numbers[end.population]].dynamics.traces).index(trace)

    def link(link: Link) -> dict[str, Any]:
        return {
            "source": group(link.source),
            "target": group(link.target),
            "ring": sorted(state.pending[link.target.population]).index(link.synapse),
            "longest_delay": link.timing.most,
            "changes": link.rule and list(map(change, (link.source, link.target), link.traces)),
        }

    def probe(probe: Probe) -> dict[str, Any]:
        kind: Any = "counts" if isinstance(probe, Counts) else "spikes"
        if isinstance(probe, Trace):
            variable = sorted(state.variables[probe.group.population]).index(probe.variable)
            kind = {"trace": {"variable": variable, "every": probe.every}}
        return {"group": group(probe.group), "kind": kind}

    programs, arrays = [_program(platform, cells, state) for cells in plan.populations], []
    for cells in plan.populations:
        variables, residues = carried(cells, state)
        arrays += jax.tree.leaves((cells.dynamics.spoil(variables), residues))
    described = {
        "real": type_name(plan.dtype),
        "populations": [
            _described_cells(*pair, state) for pair in zip(plan.populations, programs, strict=True)
        ],
        "links": list(map(link, plan.links)),
        "probes": list(map(probe, probes)),
    }
    count = jnp.pad(steps.astype(np.uint32)[None], (0, 1))
    starts = [timed._wide_start() for timed in timed_inputs(plan)]
    return Packed(
        Described(json.dumps(described, separators=(",", ":"))),
        jnp.concatenate([count, state._clock, state.seed, *starts]),
        jnp.array([x for program in programs for x in program.scalars], plan.dtype),
        _joined([x for program in programs for x in program.rows], plan.dtype),
        _joined([to_words(x, plan.dtype)[0] for x in arrays], plan.dtype),
        _joined(in_order(plan, state.pending), plan.dtype),
    )
