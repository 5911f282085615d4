"""The primitive that runs a whole simulation. `gradient.py` gives it a derivative.

Its operands are the leaves of `(plan, state, steps)`. Each has a first axis over the
trials of a sweep, of length 1 if they share it.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._bridge import call_updating
from jax_ops._native import layout
from jax_ops._primitive import Op
from jax_ops._rules import Axes, aval_like, lost_derivative
from jax_ops._sim import packing
from jax_ops._sim.lower import Link, Plan
from jax_ops._sim.model.node import finite_or_nan
from jax_ops._sim.model.probes import Probe, layout_of
from jax_ops._sim.model.scheme import SPIKE
from jax_ops._sim.model.state import State, empty_sums
from jax_ops._sim.stepping import run_in_steps
from jax_ops._sim.wiring import View, kernel_delays
from jax_ops._synapse.procedural import Procedural

Probes = tuple[Probe, ...]

_MOST_TEAMS, _TASK, _LONGEST_LOCAL_ROW, _BARRIER_BYTES = (
    layout("engine", name) for name in ("MOST_TEAMS", "TASK", "LONGEST_LOCAL_ROW", "BARRIER_BYTES")
)
_RING_BYTES = layout("engine", "SCALE_BYTES") + layout("engine", "SURVEY_BYTES")


def run(
    plan: Plan, state: State, steps: Any, probes: Probes, capacity: int
) -> tuple[State, list[jax.Array]]:
    """Records into arrays with the capacity for so many steps."""
    leaves, tree = jax.tree.flatten((plan, state, jnp.asarray(steps, np.int32)))
    results = _simulate(
        *(jnp.asarray(x)[None] for x in leaves), tree=tree, probes=probes, capacity=capacity
    )
    results, split = [x[0] for x in results], len(results) - len(probes)
    return jax.tree.unflatten(jax.tree.structure(state), results[:split]), results[split:]


def _trials(operands: Sequence[Any]) -> int:
    return next((x.shape[0] for x in operands if x.shape[0] != 1), 1)


def _for_trials(function: Any, operands: Sequence[jax.Array], tree: Any) -> Any:
    """`function(plan, state, steps)` of each trial."""
    axes = [None if len(x) == 1 else 0 for x in operands]
    leaves = [x[0] if len(x) == 1 else x for x in operands]
    mapped = jax.vmap(lambda *x: function(*tree.unflatten(x)), axes, axis_size=_trials(operands))
    return mapped(*leaves)


def _abstract(*avals: Any, tree: Any, probes: Probes, capacity: int) -> list[Any]:
    _, state, steps = tree.unflatten(avals)
    arrays = [(x.shape[1:], x.dtype) for x in jax.tree.leaves(state)]
    arrays += [(x.shape, x.dtype) for x in (layout_of(p, capacity, state) for p in probes)]
    return [aval_like(steps, (_trials(avals), *shape), dtype) for shape, dtype in arrays]


def _reference(*operands: jax.Array, tree: Any, probes: Probes, capacity: int) -> list[jax.Array]:
    one = partial(run_in_steps, probes=probes, capacity=capacity)
    return jax.tree.leaves(_for_trials(one, operands, tree))


def _queued(link: Link, has_windows: bool) -> int:
    """The most tasks, of one step or of two windows."""
    rows, entries = link.source._span, link.W.nnz
    tasks = entries // _TASK + max(entries // _LONGEST_LOCAL_ROW, rows * has_windows)
    if link.outdegree is not None:
        tasks = rows * min(-(-link.outdegree // _TASK), layout("engine", "MOST_DRAWN_TASKS"))
    return tasks * (1 + has_windows)


def _scratch_words(plan: Plan, state: State, probes: Probes) -> tuple[int, int]:
    """The 16-byte words that a GPU needs for its tables, and for each team of blocks."""
    parts = [*plan.populations, *plan.links, *packing.timed_inputs(plan), *probes]
    tables = 32 * len(parts)
    team = 1 + sum(_queued(link, plan.least_delay != 1) for link in plan.links)
    for link in plan.rules:
        tables += 128 + 12 * len(link.scheme.keys("on_pre"))
        slots = state.history[link.name][SPIKE].shape[-2] if link.name in state.history else 2
        team += link.W.nnz // _LONGEST_LOCAL_ROW + 1
        team += 1 + (slots * (link.source._span + 1) + 2 * (link.target._span + 1)) // 4
    return tables, team


def _lists(platform: str, plan: Plan, entry_rows: list[jax.Array]) -> list[jax.Array]:
    """The arrays of links, rules and inputs, with a row for each trial or one for all."""
    lists, real, none = [], plan.dtype, jnp.zeros((1, 0), np.int32)
    for link in plan.links:
        if isinstance(W := link.W, Procedural):
            view = View(none, jax.lax.bitcast_convert_type(W._seed, np.int32))
        else:
            view = link.view or View(W.indptr.astype(np.int32), W.indices.astype(np.int32))
        is_ready = link.delays.dtype in (np.uint8, np.uint16)
        values = (
            link.delays if is_ready else kernel_delays(link.delays, link.timing),
            link.weights.astype(real),
        )
        lists += [view.indptr, view.others, *(_in_order(x, view.positions) for x in values)]
    for rule, rows in zip(plan.rules, entry_rows, strict=True):
        for view in rule.wiring.by_source, rule.wiring.by_target:
            lists += [
                view.indptr,
                view.others,
                view.delays,
                none if view.positions is None else view.positions,
            ]
        lists += [rows, (rule.W.data if platform == "cuda" else none).astype(real)]
    lists += [finite_or_nan(timed.values.astype(real)) for timed in packing.timed_inputs(plan)]
    lists += [x for cells in plan.populations for x in cells.schedule or ()]
    return [x.reshape(len(x), math.prod(x.shape[1:])) for x in lists]


def _in_order(values: jax.Array, positions: jax.Array | None) -> jax.Array:
    if positions is None or values.shape[1:] != positions.shape[1:]:
        return values
    return jnp.take_along_axis(values, positions, axis=1, mode="clip")


def _native(
    platform: str, *operands: jax.Array, tree: Any, probes: Probes, capacity: int
) -> list[jax.Array]:
    plan, state, _ = tree.unflatten(operands)
    trials = _trials(operands)

    def packer(plan: Plan, state: State) -> packing.Packer:
        return packing.Packer(plan, state, platform, probes, capacity)

    packed = _for_trials(lambda plan, state, steps: packer(plan, state).pack(steps), operands, tree)
    sums, scales, teams, words = jnp.zeros((trials, 0), np.uint32), 0, 0, 0
    state = jax.tree.map(lambda x: jnp.broadcast_to(x, (trials, *x.shape[1:])), state)
    saved, rings = (packing.in_order(plan, x) for x in (state.remainder, state.pending))
    if platform == "cuda":
        scales = trials * len(rings) * _RING_BYTES // 4
        tables, team = _scratch_words(plan, state, probes)
        teams = min(trials, _MOST_TEAMS)
        words = tables + teams * team
        given = [
            x if x.size else empty_sums(ring, True) for x, ring in zip(saved, rings, strict=True)
        ]
        sums = packing.joined_sums(given) if given else sums
    arrays = [x.array for x in packing.recorders(plan, state, probes, capacity)]
    are_shared = all(len(x) == 1 for x in jax.tree.leaves(plan.populations))
    rows = packed.rows[:1] if are_shared else packed.rows
    inputs = [packed.integers, packed.scalars, rows, packed.columns[:1]]
    sums, variables, pending, shown, *rest, _, _, _ = call_updating(
        "simulate",
        inputs + _lists(platform, plan, packed.entry_rows),
        [sums, *jax.tree.leaves(packed.updated)],
        [jax.ShapeDtypeStruct((trials, *x.shape), x.dtype) for x in arrays]
        + [
            jax.ShapeDtypeStruct(shape, np.uint32)
            for shape in ((scales,), (teams, _BARRIER_BYTES // 4), (words, 4))
        ],
        plan=packed.plan.text,
    )
    edges, records = rest[: len(packed.updated.edges)], rest[len(packed.updated.edges) :]
    results = *tree.unflatten(operands), packing.Updated(variables, pending, shown, edges), records
    after, records = _for_trials(
        lambda plan, state, *x: packer(plan, state).unpack(*x), *jax.tree.flatten(results)
    )
    if platform == "cuda":
        each = iter(packing.split_sums(sums, saved))
        remainder = {
            cells.name: jax.tree.map(
                lambda old: next(each)[:, : old.shape[1]], state.remainder[cells.name]
            )
            for cells in plan.populations
        }
        after = after._changed(remainder=remainder)
    return [*jax.tree.leaves(after), *records]


def _join(operands: Sequence[jax.Array], axes: Axes, **params: Any) -> list[jax.Array]:
    arrays = [x[None] if axis is None else x for x, axis in zip(operands, axes, strict=True)]
    outer, inner = (next((x.shape[k] for x in arrays if x.shape[k] != 1), 1) for k in (0, 1))
    if outer * inner == 0:
        avals = [jax.typeof(x[0] if len(x) else jnp.zeros(x.shape[1:], x.dtype)) for x in arrays]
        return [jnp.zeros((outer, *x.shape), x.dtype) for x in _abstract(*avals, **params)]

    def merged(x: jax.Array) -> jax.Array:
        lead = (1, 1) if x.shape[:2] == (1, 1) else (outer, inner)
        return jnp.broadcast_to(x, lead + x.shape[2:]).reshape(lead[0] * lead[1], *x.shape[2:])

    results = _simulate(*map(merged, arrays), **params)
    return [x.reshape(outer, inner, *x.shape[1:]) for x in results]


_simulate = Op(
    "simulate",
    abstract=_abstract,
    native=_native,
    reference=_reference,
    jvp=lost_derivative,
    join=_join,
    multiple_results=True,
)
