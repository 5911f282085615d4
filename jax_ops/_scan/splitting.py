"""Splits a step into parts, each of which runs over all steps before the next begins.

Take its dataflow graph, with the carry as back edges. What is on no cycle is mapped over time. A
cycle becomes a kernel if it is elementwise but for its products, and otherwise a `lax.scan`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ops._jax import (
    Literal,
    body_of,
    equations_in,
    part_of,
    source_line,
    variables,
    varying_axes,
)
from jax_ops._program import ops
from jax_ops._scan import packing, products, rings
from jax_ops._scan.fusing import Fused
from jax_ops._scan.scalar import NotElementwise, fits

MAPPED, FUSED, LOOP, DELAYED = (
    "over all steps at once",
    "in one kernel",
    "in a lax.scan",
    "shifted by a step",
)
# Mapped, these would run branches that no step takes, call back otherwise, or draw other bits.
_STEPWISE = {"cond", "while", "pure_callback", "rng_bit_generator"}


class Carry(NamedTuple):
    """A node of the graph beside the equations, which takes a value to the next step."""

    invars: tuple[Any]
    outvars: tuple[Any]


@dataclass(eq=False)
class Part:
    how: str
    equations: list[Any]
    carries: list[Carry]
    # Why it is a loop.
    reason: str = ""
    # What it reads that is the same in all steps, what it reads that is not, and what others read.
    parameters: list[Any] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    # From lists of the parameters, the state and the inputs to the next state and the outputs.
    step: Callable[..., Any] = lambda *_: None
    fused: Fused | None = None
    # Whether it is one product of spikes with weights.
    is_layer: bool = False


class Split(NamedTuple):
    # With its constants as its first inputs.
    closed: Any
    carries: list[Carry]
    # Those that are the same in all steps, and those that `invariant` gives.
    invariant: list[Any]
    fixed: set[Any]
    parts: list[Part]


def inlined(closed: Any) -> Any:
    """Without calls to `jit` and `checkpoint`, whose insides may belong to several parts."""

    def run(closed: Any, caller: Any, *arguments: Any) -> list[Any]:
        jaxpr, given = (
            getattr(closed, "jaxpr", closed),
            [*getattr(closed, "consts", ()), *arguments],
        )
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
        for equation in jaxpr.eqns:
            if caller and not source_line(equation):
                equation = equation.replace(source_info=caller.source_info)
            inputs = variables(equation.invars)
            if equation.primitive.name.startswith(("jit", "checkpoint", "remat")):
                operands = [x.val if isinstance(x, Literal) else known[x] for x in equation.invars]
                results = run(body_of(equation), equation, *operands)
            else:
                results = part_of(top, [equation], inputs, equation.outvars)(
                    *map(known.get, inputs)
                )
            known.update(zip(equation.outvars, results, strict=True))
        return [x.val if isinstance(x, Literal) else known[x] for x in jaxpr.outvars]

    top = closed
    return jax.make_jaxpr(lambda *arguments: run(closed, None, *arguments))(*closed.in_avals)


def split(closed: Any, constants: int, carried: int) -> Split:
    """Of the body of a scan."""

    def looping(split: Split) -> list[Any]:
        return [x for part in split.parts if part.how == LOOP for x in part.equations]

    plain = _split(inlined(closed), constants, carried)
    if not any(x.primitive.name == "dot_general" for x in looping(plain)):
        return plain
    other = _split(products.squared(plain.closed, looping(plain), plain.fixed), constants, carried)
    return max(plain, other, key=lambda x: sum(len(y.fused.products) for y in x.parts if y.fused))


def _split(closed: Any, constants: int, carried: int) -> Split:
    jaxpr = closed.jaxpr
    ends = zip(jaxpr.outvars[:carried], jaxpr.invars[constants:], strict=False)
    carries = [Carry((after,), (before,)) for after, before in ends]
    changing = [each for each in carries if each.invars[0] is not each.outvars[0]]
    fixed = {*jaxpr.constvars, *jaxpr.invars[: constants + carried]} - {
        x.outvars[0] for x in changing
    }
    invariant, nodes = list[Any](), list[Any](changing)
    for equation in _needed(jaxpr.eqns, jaxpr.outvars):
        if is_fixed := fixed.issuperset(variables(equation.invars)):
            fixed.update(equation.outvars)
        (invariant if is_fixed else nodes).append(equation)

    parts = _parts(closed, nodes, fixed)
    readers = defaultdict[Any, set[Part | None]](set)
    for part in parts:
        for variable in variables(
            [x for node in (*part.equations, *part.carries) for x in node.invars]
        ):
            readers[variable].add(part)
    for variable in variables(jaxpr.outvars[carried:]):
        readers[variable].add(None)
    # The first value of a carry does not count.
    binary = packing.binary_variables(jaxpr)
    carried_spikes = [bool(binary.intersection(variables(x.invars))) for x in carries]
    spiking = packing.binary_variables(jaxpr, [False] * constants + carried_spikes)
    for part in parts:
        _connect(closed, part, fixed, readers, spiking)
    return Split(closed, carries, invariant, fixed, parts)


def _needed(equations: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    needed, kept = set(variables(results)), []
    for equation in reversed(equations):
        if not needed.isdisjoint(equation.outvars):
            needed.update(variables(equation.invars))
            kept.append(equation)
    return kept[::-1]


def _components(nodes: list[Any]) -> list[tuple[list[int], set[int], bool]]:
    """In order, each strong one: its nodes, those just before it, and whether it is a cycle."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    makers = {x: k for k, node in enumerate(nodes) for x in node.outvars}
    edges = [
        (makers[x], k)
        for k, node in enumerate(nodes)
        for x in variables(node.invars)
        if x in makers
    ]
    graph = coo_array(
        (np.ones(len(edges)), tuple(np.array(edges, int).reshape(-1, 2).T)), (len(nodes),) * 2
    )
    count, labels = connected_components(graph, connection="strong")
    before: dict[int, set[int]] = {label: set() for label in range(count)}
    for a, b in edges:
        before[labels[b]].add(labels[a])
    order = TopologicalSorter(
        {label: own - {label} for label, own in before.items()}
    ).static_order()
    places = {label: k for k, label in enumerate(order)}
    return [
        (
            [*np.flatnonzero(labels == label)],
            {places[x] for x in before[label] - {label}},
            label in before[label],
        )
        for label in places
    ]


def _parts(closed: Any, nodes: list[Any], fixed: set[Any]) -> list[Part]:
    """Neighbours of one kind are joined, unless a path through another kind leads between them."""
    groups: dict[tuple[int, Any], tuple[list[int], list[str | None]]] = {}
    keys: list[tuple[int, Any]] = []
    binary = packing.binary_variables(closed.jaxpr)
    for members, before, is_cycle in _components(nodes) if nodes else []:
        own = [nodes[k] for k in members]
        kind, reason = _kind(closed, own, is_cycle, fixed)
        if kind == MAPPED and packing.is_layer(own[0], binary, fixed):
            kind = MAPPED, id(own[0])
        keys.append((max((keys[k][0] + (keys[k][1] != kind) for k in before), default=0), kind))
        places, reasons = groups.setdefault(keys[-1], ([], []))
        places += members
        reasons += [reason] * (is_cycle or kind == LOOP)
    parts = []
    for (_, kind), (places, reasons) in sorted(groups.items(), key=lambda item: item[0][0]):
        own = [nodes[k] for k in sorted(places)]
        carries, equations = (
            [x for x in own if isinstance(x, Carry) == is_carry] for is_carry in (True, False)
        )
        how = kind if isinstance(kind, str) else kind[0]
        how = MAPPED if how == FUSED and not reasons else how
        parts.append(Part(how, equations, carries, "; ".join(filter(None, reasons))))
        parts[-1].is_layer = kind[0] == MAPPED
    return parts


def _kind(closed: Any, nodes: list[Any], is_cycle: bool, fixed: set[Any]) -> tuple[Any, str | None]:
    """What it can be joined with, and why it must be a loop."""
    if isinstance(nodes[0], Carry) and not is_cycle:
        return (DELAYED, id(nodes[0])), None
    avals = [x.aval for node in nodes for x in node.outvars]
    types = {(x.shape, x.sharding, varying_axes(x)) for x in avals}
    equations = [node for node in nodes if not isinstance(node, Carry)]
    if is_cycle and any(rings.is_transfer(x, fixed) for x in equations):
        reason = _why_not_through_rings(nodes, equations, fixed)
        return (LOOP if reason else (FUSED, id(nodes[0]))), reason
    others = (x for x in equations if not (is_cycle and products.is_square(x, fixed)))
    other = next((x for x in others if not _is_elementwise(x, avals[0].shape)), None)
    if other is None and len(types) == 1:
        return (FUSED, *types), None
    if not is_cycle and _can_be_mapped(closed, other := equations[0]):
        return MAPPED, None
    return LOOP, other.primitive.name + source_line(other) if other else "arrays of several shapes"


def _why_not_through_rings(nodes: list[Any], equations: list[Any], fixed: set[Any]) -> str | None:
    """Such a cycle may have layers of several widths, which its kernel lays over each other."""
    for x in equations:
        is_done = rings.is_transfer(x, fixed) or x.primitive.name in rings.ABSORBED
        if not (is_done or (x.outvars and _is_elementwise(x, x.outvars[0].aval.shape))):
            return x.primitive.name + source_line(x)
    hidden = rings.ring_variables(equations)
    arrays = [x for node in nodes for x in node.outvars if x not in hidden]
    arrays += [x.invars[1] for x in equations if x.primitive.name in rings.TRANSFERS[:2]]
    # A last axis of 1 may broadcast.
    kinds = {
        (x.aval.shape[:-1], x.aval.shape[-1:] > (1,), x.aval.ndim, varying_axes(x.aval))
        for x in arrays
    }
    return "arrays of several shapes" if len(kinds) > 1 else None


def _is_elementwise(equation: Any, shape: tuple[int, ...]) -> bool:
    if (body := body_of(equation)) is None:
        name = ops.operation_name(equation.primitive.name, equation.params)
        is_spread = name == "broadcast_in_dim" and _keeps_last_axes(equation)
        if not (
            ops.is_elementwise(name)
            or name in ("copy", "copy_p", "name", "stop_gradient")
            or is_spread
        ):
            return False
    elif not all(_is_elementwise(x, shape) for x in getattr(body, "jaxpr", body).eqns):
        return False
    avals = [x.aval for x in (*equation.invars, *equation.outvars)]
    return all(x.dtype in ops.TYPES and fits(x.shape, shape) for x in avals)


def _keeps_last_axes(broadcast: Any) -> bool:
    given, rank = broadcast.invars[0].aval, broadcast.outvars[0].aval.ndim
    return tuple(broadcast.params["broadcast_dimensions"]) == tuple(range(rank - given.ndim, rank))


def _can_be_mapped(closed: Any, equation: Any) -> bool:
    for inner in equations_in(equation):
        if inner.primitive.name in _STEPWISE or any(
            "rbg" in str(x.aval.dtype) for x in inner.invars if hasattr(x.aval, "dtype")
        ):
            return False
    inputs = variables(equation.invars)
    avals = [jax.ShapeDtypeStruct((1, *x.aval.shape), x.aval.dtype) for x in inputs]
    try:
        jax.eval_shape(jax.vmap(part_of(closed, [equation], inputs, equation.outvars)), *avals)
    except NotImplementedError:
        return False
    return True


def _connect(
    closed: Any, part: Part, fixed: set[Any], readers: dict[Any, set[Any]], spiking: set[Any]
) -> None:
    nodes = [*part.carries, *part.equations]
    made = [x for node in nodes for x in node.outvars]
    read = [x for x in variables([x for node in nodes for x in node.invars]) if x not in set(made)]
    part.parameters, part.inputs = (
        [x for x in read if (x in fixed) == kind] for kind in (True, False)
    )
    part.outputs = [x for x in made if readers[x] - {part}]
    state, after = [x.outvars[0] for x in part.carries], [x.invars[0] for x in part.carries]
    given = part.parameters, state, part.inputs
    function = part_of(
        closed, part.equations, [x for each in given for x in each], after + part.outputs
    )

    def step(parameters: list[Any], state: list[Any], inputs: list[Any]) -> Any:
        results = function(*parameters, *state, *inputs)
        return results[: len(state)], results[len(state) :]

    part.step = step
    if part.how == FUSED:
        try:
            part.fused = Fused(closed, part.equations, part.carries, part.outputs, fixed, spiking)
        except NotElementwise as error:
            part.how, part.reason = LOOP, str(error)
