"""Reads a jaxpr of arrays as the function of one element that it is, if it is one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._arrays import MAX_AXIS
from jax_ops._jax import Literal, body_of, literal_value, source_line
from jax_ops._native import layout
from jax_ops._program import ops
from jax_ops._program.compiler import Compiler
from jax_ops._program.program import Uncompilable
from jax_ops._scan.loop import Arrays, Step
from jax_ops._scan.recurrence import ScalarStep

Shape = tuple[int, ...]

# For these, the operands that may be the terms of a sum in place of the sum.
_LINEAR_IN = {"add": [{0, 1}], "sub": [{0, 1}], "neg": [{0}], "mul": [{0}, {1}], "div": [{0}]}


class NotElementwise(Exception):
    """Its argument names the operation."""


class Element(NamedTuple):
    value: Any
    # For each axis of its array, the axis of the whole that it runs along, or None for size 1.
    axes: tuple[int | None, ...]
    # The axes of the whole that its array is a sum over. The value is then one term of that sum.
    summed: frozenset[int] = frozenset()


class ScalarForm(NamedTuple):
    step: ScalarStep
    # The avals of the results, as arrays.
    results: Any
    # For the outputs that may be sums and for the terms, the axes that they are sums over.
    summed: list[frozenset[int]]
    instructions: int


class Whole(NamedTuple):
    """What the arrays of a step broadcast to."""

    shape: Shape
    # If so, a last axis may be shorter, and the step's last parameter counts along that axis.
    is_ragged: bool = False
    # That parameter's element.
    place: Any = None

    def holds(self, own: Shape) -> bool:
        is_short = self.is_ragged and own and own[-1] < self.shape[-1]
        return fits((*own[:-1], 1) if is_short else own, self.shape)


def scalar_form(step: Step, avals: Any, whole: Whole, fed: int, sums: int) -> ScalarForm:
    """Of a step on arrays. Its first `sums` outputs may be sums, and its last `fed` feed it."""
    (closed, results), shape = jax.make_jaxpr(step, return_shape=True)(*avals), whole.shape
    results = jax.tree.unflatten(jax.tree.structure(results), closed.out_avals)
    shapes, found = [x.shape for x in jax.tree.leaves(avals)], list[Element]()
    if not all(map(whole.holds, shapes)):
        raise NotElementwise("arrays of several shapes")

    def function(*arguments: Arrays) -> Any:
        pairs = zip(jax.tree.leaves(arguments), shapes, strict=True)
        placed = whole._replace(place=arguments[0][-1]) if whole.is_ragged else whole
        found[:] = per_element(
            closed, [Element(x, axes_of(own, shape)) for x, own in pairs], placed
        )
        return jax.tree.unflatten(jax.tree.structure(results), [x.value for x in found])

    try:
        # A CPU's programs are the longer.
        compiler = Compiler("cpu", "it")
        values = compiler.call(function, *jax.tree.map(lambda x: compiler.input(x.dtype), avals))
        program = compiler.finish([], jax.tree.leaves(values)).described
    except Uncompilable as error:
        what = str(error).removeprefix("cannot compile ").split(", which")[0]
        raise NotElementwise(what) from None
    # What XLA works out beforehand takes arrays too.
    arrays = len(shapes) + len(found) + len(program["scalars"])
    if 4 * arrays > layout("scan", "MOST_ARRAYS") or math.prod(shape) > MAX_AXIS:
        raise NotElementwise("so many arrays or elements")
    after, ys, terms = results
    may_sum = [False] * len(after) + [k < sums for k in range(len(ys))] + [True] * len(terms)
    for x, aval, is_sum in zip(found, closed.out_avals, may_sum, strict=True):
        is_in_place = whole.holds(aval.shape) and x.axes == axes_of(aval.shape, shape)
        if not is_in_place or (not is_sum and (x.summed or x.axes != axes_of(shape, shape))):
            raise NotElementwise("a sum or an exchange of axes")
    types = [tuple(x.dtype for x in each) for each in (ys[: len(ys) - fed], terms)]
    summed = [x.summed for x, is_sum in zip(found, may_sum, strict=True) if is_sum]
    return ScalarForm(ScalarStep(function, *types), results, summed, len(program["instructions"]))


def axes_of(own: Shape, shape: Shape) -> tuple[int | None, ...]:
    """As NumPy would broadcast it to `shape`."""
    return tuple(None if size == 1 else len(shape) - len(own) + k for k, size in enumerate(own))


def fits(own: Shape, shape: Shape) -> bool:
    """Whether NumPy would broadcast it to that."""
    return len(own) <= len(shape) and all(
        a in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)
    )


def per_element(closed: Any, arguments: Sequence[Element], whole: Whole) -> list[Element]:
    """Applies a jaxpr to one element of each of its arrays, all of which the whole holds."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        if variable.aval.size == 1:
            known[variable] = Element(jnp.reshape(constant, ()), (None,) * variable.aval.ndim)

    def read(variable: Any) -> Element:
        if not variable.aval.shape and isinstance(variable, Literal):
            return Element(literal_value(variable), ())
        if isinstance(variable, Literal) or variable not in known:
            raise NotElementwise("an array that a custom derivative holds")
        return known[variable]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        body = body_of(equation)
        results = (
            per_element(body, operands, whole) if body else _applied(equation, operands, whole)
        )
        if results is None:
            raise NotElementwise(equation.primitive.name + source_line(equation))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _applied(equation: Any, operands: list[Element], whole: Whole) -> list[Element] | None:
    name, params = ops.operation_name(equation.primitive.name, equation.params), equation.params
    if name in ops.UNCHANGED:
        return operands
    if len(equation.outvars) != 1 or not operands:
        return None
    result, first = equation.outvars[0].aval, operands[0]
    if name == "reduce_sum":
        along = {first.axes[k] for k in params["axes"]} - {None}
        axes = tuple(axis for k, axis in enumerate(first.axes) if k not in params["axes"])
        sizes, value = (
            dict(zip(first.axes, equation.invars[0].aval.shape, strict=True)),
            first.value,
        )
        if (last := len(whole.shape) - 1) in along and sizes[last] < whole.shape[last]:
            value = jnp.where(whole.place < sizes[last], value, 0)
        return [Element(value, axes, first.summed | along)]
    if name in ("broadcast_in_dim", "reshape", "squeeze"):
        moved = _moved(first, equation.invars[0].aval.shape, result.shape, params, whole)
        return None if moved is None else [first._replace(axes=moved)]
    if not ops.is_elementwise(name) or (name == "bitcast" and result.ndim != len(first.axes)):
        return None
    places = [{x.axes[k] for x in operands if x.axes} - {None} for k in range(result.ndim)]
    axes = tuple(next(iter(place), None) for place in places)
    if any(len(place) > 1 for place in places) or _repeats(axes):
        return None
    terms = {k for k, x in enumerate(operands) if x.summed}
    summed = {operands[k].summed for k in terms}
    is_cast = name == "convert" and jnp.issubdtype(result.dtype, jnp.floating)
    if terms and not (len(summed) == 1 and (is_cast or terms in _LINEAR_IN.get(name, []))):
        return None
    if (over := next(iter(summed), frozenset())) & set(axes):
        return None
    values = [x.value for x in operands]
    own = (
        values[0].astype(result.dtype)
        if name == "convert"
        else equation.primitive.bind(*values, **params)
    )
    return [Element(own, axes, over)]


def _repeats(axes: Sequence[int | None]) -> bool:
    real = [axis for axis in axes if axis is not None]
    return len(set(real)) < len(real)


def _moved(x: Element, given: Shape, result: Shape, params: Any, whole: Whole) -> Any:
    """The axes after a broadcast, or after a change of those of size 1. None for anything else."""
    if "broadcast_dimensions" not in params:
        if params.get("dimensions") and "new_sizes" in params:
            return None
        if [size for size in given if size != 1] != [size for size in result if size != 1]:
            return None
        real = (axis for axis in x.axes if axis is not None)
        return tuple(None if size == 1 else next(real) for size in result)
    kept = dict(zip(params["broadcast_dimensions"], x.axes, strict=True))
    aligned = axes_of(result, whole.shape)
    new = {k: aligned[k] for k in range(len(result)) if kept.get(k) is None and result[k] != 1}
    if new and not whole.holds(result):
        return None
    axes = tuple(new.get(k, kept.get(k)) for k in range(len(result)))
    return None if _repeats(axes) or x.summed & set(axes) else axes
