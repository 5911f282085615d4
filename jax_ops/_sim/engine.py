"""The primitive that runs a whole simulation.

Its operands are the leaves of `(network, state, steps, elapsed)`. Each has a first axis over the
members of a sweep, of length 1 if they share it.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._bridge import call_updating
from jax_ops._primitive import Op
from jax_ops._rules import Axes, aval_like
from jax_ops._sim import packing
from jax_ops._sim.population import synapse_named
from jax_ops._sim.probes import Probe, layout_of
from jax_ops._sim.state import State
from jax_ops._sim.stepping import run_in_steps

if TYPE_CHECKING:
    from jax_ops._sim.network import Network

Probes = tuple[Probe, ...]

# Also in src/ops/sim/launch.rs, which checks the size of the scratch.
_MAX_TEAMS, _TASK, _LONGEST_LOCAL_ROW = 256, 128, 256


@partial(jax.jit, static_argnames=["probes", "room"], inline=True)
def run(
    network: "Network", state: State, steps: Any, elapsed: Any, *, probes: Probes, room: int
) -> tuple[State, list[jax.Array]]:
    """Records into arrays with `room` for so many steps. Strides count from `elapsed` steps ago."""
    counts = [jnp.asarray(count, np.int32) for count in (steps, elapsed)]
    leaves, tree = jax.tree.flatten((network, state, *counts))
    results = _simulate(
        *(jnp.asarray(x)[None] for x in leaves), tree=tree, probes=probes, room=room
    )
    results, split = [x[0] for x in results], len(results) - len(probes)
    return jax.tree.unflatten(jax.tree.structure(state), results[:split]), results[split:]


def _members(operands: Sequence[Any]) -> int:
    return next((x.shape[0] for x in operands if x.shape[0] != 1), 1)


def _for_members(function: Any, operands: Sequence[jax.Array], tree: Any) -> Any:
    """`function(network, state, steps, elapsed)` of each member."""
    axes = [None if len(x) == 1 else 0 for x in operands]
    leaves = [x[0] if len(x) == 1 else x for x in operands]
    mapped = jax.vmap(lambda *x: function(*tree.unflatten(x)), axes, axis_size=_members(operands))
    return mapped(*leaves)


def _abstract(*avals: Any, tree: Any, probes: Probes, room: int) -> list[Any]:
    network, state, steps, _ = tree.unflatten(avals)
    arrays = [(x.shape[1:], x.dtype) for x in jax.tree.leaves(state)]
    arrays += [(x.shape, x.dtype) for x in (layout_of(p, room, network.dtype) for p in probes)]
    return [aval_like(steps, (_members(avals), *shape), dtype) for shape, dtype in arrays]


def _reference(*operands: jax.Array, tree: Any, probes: Probes, room: int) -> list[jax.Array]:
    one = partial(run_in_steps, probes=probes, room=room)
    return jax.tree.leaves(_for_members(one, operands, tree))


def _units(network: "Network", state: State, *_: Any) -> jax.Array:
    """For each ring, the power of two that a GPU sums whole multiples of, or NaN if none will do.

    Weights alone decide it, so that a split run gives the same bits. Pending input raises it only
    if no run of this network could have left so much.
    """
    real, units = jnp.finfo(network.dtype), []
    arriving: dict[tuple[str, str], list[Any]] = {}
    for projection in network.projections:
        target = network.population_of(projection.target)
        ring = target.name, synapse_named(target, projection.synapse)
        arriving.setdefault(ring, []).append(projection)

    def largest(arrays: list[Any]) -> jax.Array:
        each = [jnp.max(jnp.abs(jnp.asarray(x, network.dtype)), initial=0) for x in arrays]
        return jnp.max(jnp.stack(each))

    def exponent(value: jax.Array) -> jax.Array:
        return jnp.where(value == 0, real.minexp, jnp.frexp(value)[1])

    for population in network.populations:
        for synapse, ring in sorted(state.pending[population.name].items()):
            projections, weights = arriving[population.name, synapse], []
            for projection in projections:
                if rule := projection.plasticity:
                    weights += [state.weights[projection.name], rule.low, rule.high]
                else:
                    weights.append(projection.W.data)
            bits = 61 - sum(projection.W.nnz for projection in projections).bit_length()
            # With 32, a float and its remainder hold the sum of 65,536 of the largest weight.
            bits = min(bits, 32) if network.dtype == np.float32 else bits
            weight, pending = largest(weights), largest([ring])
            power = jnp.maximum(exponent(weight) - bits, exponent(pending) - 61)
            unit = _power_of_two(jnp.maximum(power, real.minexp), network.dtype)
            units.append(jnp.where(jnp.isfinite(weight) & jnp.isfinite(pending), unit, np.nan))
    return jnp.array(units, network.dtype)


def _power_of_two(power: jax.Array, dtype: np.dtype) -> jax.Array:
    real = jnp.finfo(dtype)
    bits = (power + real.maxexp - 1).astype(f"int{real.bits}") << real.nmant
    return jax.lax.bitcast_convert_type(bits, dtype)


def _scratch_words(network: "Network", packed: packing.Packed, probes: Probes) -> tuple[int, int]:
    """The 16-byte words that a GPU needs for its tables, and for each team of blocks."""
    tasks = board = 0
    for projection in network.projections:
        entries = projection.W.nnz
        if projection.plasticity:
            tasks += 2 * (entries // _TASK) + sum(projection.W.shape)
            ends = map(network.population_of, (projection.source, projection.target))
            board += sum(2 * (end.size + packing.TILE) for end in ends)
        else:
            tasks += entries // _TASK + entries // _LONGEST_LOCAL_ROW
    parts = network.populations, network.projections, network.inputs, probes
    return 32 * sum(map(len, parts)), 1 + tasks + (packed.pending.shape[1] + board) // 2


def _native(
    platform: str, *operands: jax.Array, tree: Any, probes: Probes, room: int
) -> list[jax.Array]:
    network, state, steps, _ = tree.unflatten(operands)
    members, real = _members(operands), network.dtype
    packed = _for_members(partial(packing.pack, probes=probes), operands, tree)

    def flat(array: jax.Array, dtype: Any = None) -> jax.Array:
        return array.reshape(len(array), np.prod(array.shape[1:], dtype=int)).astype(
            dtype or array.dtype
        )

    def repeated(array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array, (members, *array.shape[1:]))

    lists, plastic = [], {}
    for projection, delays, view in zip(
        network.projections, network.delays, network.views, strict=True
    ):
        W = projection.W
        lists += [flat(W.indptr, np.int32), flat(W.indices, np.int32), flat(delays)]
        if rule := projection.plasticity:
            lists += [*view, flat(rule.low, real), flat(rule.high, real)]
            plastic[projection.name] = repeated(state.weights[projection.name])
        else:
            lists.append(flat(W.data, real))
    lists += [flat(timed.values, real) for timed in packing.timed_inputs(network)]

    units, teams, words = jnp.zeros((members, 0), real), 0, 0
    if platform == "cuda":
        units = _for_members(_units, operands, tree)
        tables, team = _scratch_words(network, packed, probes)
        teams = min(members, _MAX_TEAMS)
        words = tables + teams * team
    layouts = [layout_of(probe, room, real) for probe in probes]
    variables, pending, remainder, *rest, _, _ = call_updating(
        "simulate",
        [packed.integers, packed.scalars, packed.rows, units, *lists],
        [packed.variables, packed.pending, packed.remainder, *plastic.values()],
        [jax.ShapeDtypeStruct((members, *x.shape), x.dtype) for x in layouts]
        + [jax.ShapeDtypeStruct(shape, np.uint32) for shape in ((teams, 64), (words, 4))],
        plan=packed.plan.text,
    )
    after = State(
        step=repeated(state.step + jnp.maximum(steps, 0)),
        seed=repeated(state.seed),
        variables=packing.split(network, variables, state.variables),
        weights=dict(zip(plastic, rest, strict=False)),
        pending=packing.split(network, pending, state.pending),
        remainder=packing.split(network, remainder, state.remainder),
    )
    return jax.tree.leaves(after) + rest[len(plastic) :]


def _jvp(_: Any, tangents: Sequence[Any], results: list[jax.Array], **params: Any) -> list[None]:
    if any(tangent is not None for tangent in tangents):
        raise NotImplementedError("run has no derivative; scan over the network's step instead")
    return [None] * len(results)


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
    jvp=_jvp,
    join=_join,
    multiple_results=True,
)
