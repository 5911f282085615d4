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

from jax_ops._arrays import is_within
from jax_ops._bridge import call_updating
from jax_ops._native import layout
from jax_ops._primitive import Op
from jax_ops._program.words import from_words
from jax_ops._rules import Axes, aval_like
from jax_ops._sim import packing
from jax_ops._sim.lower import Link, Plan
from jax_ops._sim.model.node import finite_or_nan
from jax_ops._sim.model.probes import Probe, Trace, layout_of
from jax_ops._sim.model.state import State, empty_sums
from jax_ops._sim.stepping import run_in_steps

Probes = tuple[Probe, ...]

_MOST_TEAMS, _TASK, _LONGEST_LOCAL_ROW, _BARRIER_BYTES = (
    layout("engine", name) for name in ("MOST_TEAMS", "TASK", "LONGEST_LOCAL_ROW", "BARRIER_BYTES")
)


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


def _of_each(function: Any, part: Any) -> jax.Array:
    """A flat array for each trial's part of a plan, or one for all if they share that part."""
    return _for_trials(lambda part: function(part).ravel(), *jax.tree.flatten((part,)))


def _abstract(*avals: Any, tree: Any, probes: Probes, capacity: int) -> list[Any]:
    _, state, steps = tree.unflatten(avals)
    arrays = [(x.shape[1:], x.dtype) for x in jax.tree.leaves(state)]
    arrays += [(x.shape, x.dtype) for x in (layout_of(p, capacity, state) for p in probes)]
    return [aval_like(steps, (_trials(avals), *shape), dtype) for shape, dtype in arrays]


def _reference(*operands: jax.Array, tree: Any, probes: Probes, capacity: int) -> list[jax.Array]:
    one = partial(run_in_steps, probes=probes, capacity=capacity)
    return jax.tree.leaves(_for_trials(one, operands, tree))


def _scales(plan: Plan, state: State, _: Any) -> jax.Array:
    """For each ring, the unit that a GPU sums whole multiples of, and how many a term may have.

    They decide which terms are quick. Only the weights set them, so split runs keep their bits.
    """
    real, scales = jnp.finfo(plan.dtype), []
    arriving: dict[tuple[str, str], list[Link]] = {}
    for link in plan.links:
        arriving.setdefault((link.target.population, link.synapse), []).append(link)

    def largest(*arrays: Any) -> jax.Array:
        sizes = [jnp.abs(jnp.asarray(x, plan.dtype)) for x in arrays]
        return jnp.stack([jnp.where(x <= real.max, x, 0).max(initial=0) for x in sizes]).max()

    def expected(link: Link) -> jax.Array:
        if not (rule := link.rule):
            return largest(link.W.data)
        # Bounds may be far wider than weights ever get.
        reach = 64 * largest(link.W.data, rule.potentiation, rule.depression)
        return jnp.minimum(reach, largest(rule.low, rule.high))

    for population in plan.populations:
        for synapse in sorted(state.pending[population.name]):
            links = arriving[population.name, synapse]
            bits = 61 - sum(link.W.nnz + 1 for link in links).bit_length()
            power = jnp.frexp(largest(*map(expected, links)))[1] - bits
            scales += [_power_of_two(jnp.maximum(power, real.minexp), plan.dtype), 2.0**bits]
    return jnp.array(scales, plan.dtype)


def _power_of_two(power: jax.Array, dtype: np.dtype) -> jax.Array:
    real = jnp.finfo(dtype)
    bits = (power + real.maxexp - 1).astype(f"int{real.bits}") << real.nmant
    return jax.lax.bitcast_convert_type(bits, dtype)


def _scratch_words(plan: Plan, probes: Probes) -> tuple[int, int]:
    """The 16-byte words that a GPU needs for its tables, and for each team of blocks."""
    tasks, activity, sizes = 0, 0, {cells.name: cells.size for cells in plan.populations}
    for link in plan.links:
        if link.rule:
            tasks += 2 * (link.W.nnz // _TASK) + sum(link.W.shape)
            activity += sum(
                sizes[end.population] + packing.BLOCK for end in (link.source, link.target)
            )
        else:
            tasks += link.W.nnz // _TASK + link.W.nnz // _LONGEST_LOCAL_ROW
    parts = [*plan.populations, *plan.links, *packing.timed_inputs(plan), *probes]
    return 32 * len(parts), 1 + tasks + activity


def _delay_steps(link: Link) -> jax.Array:
    """As uint8 or uint16, where 0 is not valid."""
    if link.delays.dtype in (np.uint8, np.uint16):
        return link.delays
    steps, most = link.timing.in_steps(link.delays), link.timing.most
    return jnp.where(is_within(steps, 1, most), steps.astype(np.min_scalar_type(most)), 0)


def _lists(plan: Plan) -> list[jax.Array]:
    """The arrays of links and timed inputs, with a row for each trial or one for all."""
    lists, real = [], plan.dtype
    for link in plan.links:
        lists += [
            link.W.indptr.astype(np.int32),
            link.W.indices.astype(np.int32),
            _delay_steps(link),
        ]
        if link.rule:
            view: Any = link.W._index
            bounds = _of_each(lambda rule: rule._bounds(real), link.rule)
            lists += [view.view_indptr, view.view_indices, view.view_positions, *bounds.T]
        else:
            lists.append(link.W.data.astype(real))
    lists += [finite_or_nan(timed.values.astype(real)) for timed in packing.timed_inputs(plan)]
    return [x.reshape(len(x), math.prod(x.shape[1:])) for x in lists]


def _native(
    platform: str, *operands: jax.Array, tree: Any, probes: Probes, capacity: int
) -> list[jax.Array]:
    plan, state, steps = tree.unflatten(operands)
    trials, real = _trials(operands), plan.dtype
    packed = _for_trials(partial(packing.pack, platform=platform, probes=probes), operands, tree)

    def repeated(array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array, (trials, *array.shape[1:]))

    state = jax.tree.map(repeated, state)
    plastic = [link.name for link in plan.links if link.rule]
    scales, sums, teams, words = (
        jnp.zeros((trials, 0), real),
        jnp.zeros((trials, 0), np.uint32),
        0,
        0,
    )
    saved, rings = (packing.in_order(plan, x) for x in (state.remainder, state.pending))
    if platform == "cuda":
        scales = _for_trials(_scales, operands, tree)
        tables, team = _scratch_words(plan, probes)
        teams = min(trials, _MOST_TEAMS)
        words = tables + teams * team
        given = [
            x if x.size else empty_sums(ring, True) for x, ring in zip(saved, rings, strict=True)
        ]
        sums = packing.joined_sums(given) if given else sums
    layouts = [layout_of(probe, capacity, state) for probe in probes]
    kept = [real if isinstance(p, Trace) else x.dtype for p, x in zip(probes, layouts, strict=True)]
    variables, pending, sums, *rest, _, _ = call_updating(
        "simulate",
        [packed.integers, packed.scalars, packed.rows, scales, *_lists(plan)],
        [packed.variables, packed.pending, sums, *map(state.weights.get, plastic)],
        [jax.ShapeDtypeStruct((trials, *x.shape), t) for x, t in zip(layouts, kept, strict=True)]
        + [
            jax.ShapeDtypeStruct(shape, np.uint32)
            for shape in ((teams, _BARRIER_BYTES // 4), (words, 4))
        ],
        plan=packed.plan.text,
    )
    names = [cells.name for cells in plan.populations]
    like = {cells.name: packing.carried(cells, state) for cells in plan.populations}
    found = jax.tree.map(_loaded, packing.split(plan, variables, like), like)
    remainder = state.remainder
    if platform == "cuda":
        each = iter(packing.split_sums(sums, saved))
        remainder = {
            name: jax.tree.map(lambda old: next(each)[:, : old.shape[1]], remainder[name])
            for name in names
        }
    after = state._later(steps)._changed(
        variables={name: found[name][0] for name in names},
        residues={name: state.residues[name] | found[name][1] for name in names},
        weights=dict(zip(plastic, rest, strict=False)),
        pending=packing.split(plan, pending, state.pending),
        remainder=remainder,
    )
    return [*jax.tree.leaves(after), *map(_loaded, rest[len(plastic) :], layouts)]


def _loaded(words: jax.Array, like: Any) -> jax.Array:
    return words if words.dtype == like.dtype else from_words([words], like.dtype)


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
    join=_join,
    multiple_results=True,
)
