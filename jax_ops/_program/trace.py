"""From a jaxpr to a program.

What is the same in every step is left to JAX, and enters the program as a scalar, or as a row with
a value for each element. Small arrays, branches and short loops are written out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._jax import Literal, body_of, eagerly, scan_counts, source_line, traced
from jax_ops._program import ops
from jax_ops._program.program import BOOL, MAX_INSTRUCTIONS, Builder, Value
from jax_ops._program.words import from_words, to_words
from jax_ops._rules import vary_together

_MOST_ELEMENTS = 256
# Many come to nothing, but past these a function is refused without reading the rest.
_MOST_EQUATIONS = 16 * MAX_INSTRUCTIONS


@dataclass(frozen=True, eq=False)
class Fixed:
    """The same in every step. A row has the elements as its first axis."""

    array: Any
    is_row: bool = False

    def __getitem__(self, index: tuple[int, ...]) -> "Fixed":
        return (
            Fixed(self.array[(slice(None),) * self.is_row + index], self.is_row) if index else self
        )


# What a variable of a jaxpr stands for: a `Fixed`, or an array of those and of `Value`s.
_Known = Any


class Inliner:
    """`word` is the one type that scalars and rows must have, if any."""

    def __init__(self, platform: str, word: np.dtype | None) -> None:
        self._builder, self._word = Builder(platform), word
        self._loaded: dict[Fixed, Value] = {}
        self._equations = 0
        # The calls that are being written out, since the inside of `jnp.sort` has no user's line.
        self._callers: list[Any] = []

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Applies a JAX function of scalars to pytrees of `Value` and `Fixed`."""

        def scalar(x: Value | Fixed) -> Any:
            return jax.ShapeDtypeStruct((), x.dtype if isinstance(x, Value) else x.array.dtype)

        closed, shapes = traced(function, *jax.tree.map(scalar, arguments))
        results = self._inline(closed, [_known(x) for x in jax.tree.leaves(arguments)])
        avals, tree = jax.tree.flatten(shapes)
        values = [self._value(x[()], aval.dtype) for x, aval in zip(results, avals, strict=True)]
        return jax.tree.unflatten(tree, values)

    def _value(self, x: Value | Fixed, dtype: np.dtype) -> Value:
        if isinstance(x, Value):
            return x
        if _is_literal(x):
            return self._builder.constant(x.array, dtype)
        if x not in self._loaded:
            array = jnp.asarray(x.array, dtype)
            words = to_words(array, self._word) if self._word else [array.astype(stored_as(dtype))]
            read = [self._builder.emit(w.dtype, "fixed", Fixed(w, x.is_row)) for w in words]
            is_plain = read[0].dtype == dtype
            load = partial(from_words, dtype=dtype)
            self._loaded[x] = read[0] if is_plain else self.call(load, read)
        return self._loaded[x]

    def _inline(self, closed: Any, arguments: Sequence[_Known]) -> list[_Known]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        known.update(zip(jaxpr.constvars, map(Fixed, getattr(closed, "consts", ())), strict=True))

        def read(variable: Any) -> _Known:
            return Fixed(variable.val) if isinstance(variable, Literal) else known[variable]

        for equation in jaxpr.eqns:
            self._equations += 1
            results = self._equation(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, operands: list[_Known]) -> list[_Known]:
        name, params = equation.primitive.name, equation.params
        avals = [variable.aval for variable in (*equation.invars, *equation.outvars)]
        if (body := body_of(equation)) is not None:
            self._callers.append(equation)
            results = self._inline(body, operands)
            self._callers.pop()
            return results
        if name in ops.UNCHANGED or (name in ops.MOVES and not any(x.shape for x in avals)):
            return operands
        if all(isinstance(operand, Fixed) for operand in operands):
            return _hoisted(equation, operands)
        if name.startswith(("random_", "threefry")):
            return self._lacking("jax.random", equation, operands)
        if strange := next((x.dtype for x in avals if x.dtype not in ops.TYPES), None):
            return self._lacking(f"{name} with {strange}", equation, operands)
        if any(x.size > _MOST_ELEMENTS or not x.size for x in avals):
            return self._lacking(f"{name} on an array of this size", equation, operands)
        if self._equations > _MOST_EQUATIONS:
            return self._lacking(f"more than {MAX_INSTRUCTIONS} operations a step", equation, [])
        if name == "scan":
            return self._loop(equation, operands)
        arrays = [_elements(x, aval.shape) for x, aval in zip(operands, avals, strict=False)]
        if name in ops.MOVES:
            return _moved(equation, arrays)
        if name == "cond":
            cases = [self._inline(branch, operands[1:]) for branch in params["branches"]]
            choose, results = partial(self.call, jax.lax.select_n), []
            for aval, *own in zip(avals[len(operands) :], *cases, strict=True):
                given = [arrays[0], *(_elements(x, aval.shape) for x in own)]
                results.append(self._each(choose, given, [avals[0], *[aval] * len(own)]))
            return results
        if name in ops.REDUCTIONS:
            return [self._reduced(name, arrays[0], avals[0], **params)]
        if name == "cumsum" and not params["reverse"]:
            along, axis = np.moveaxis(arrays[0], params["axis"], 0), params["axis"]
            sums = [
                self._reduced("reduce_sum", along[: k + 1], avals[0], (0,))
                for k in range(len(along))
            ]
            return [np.stack(sums, axis)]
        is_resized = name == "bitcast_convert_type" and avals[0].shape != avals[1].shape
        if is_resized or not ops.is_elementwise(ops.operation_name(name, params)):
            return self._lacking(name, equation, operands)
        return [self._each(partial(self._scalar, equation), arrays, avals)]

    def _each(
        self, function: Callable[..., Value], arrays: Sequence[Any], avals: list[Any]
    ) -> _Known:
        arrays = np.broadcast_arrays(*arrays)
        results = np.empty(arrays[0].shape, object)
        self._equations += results.size - 1
        for index in np.ndindex(results.shape):
            elements: list[Any] = [x[index] for x in arrays]
            results[index] = function(*map(self._value, elements, (x.dtype for x in avals)))
        return results

    def _reduced(self, name: str, array: np.ndarray, aval: Any, axes: Any, **params: Any) -> _Known:
        along = np.moveaxis(array, axes, range(len(axes)))
        terms = [along[*index, ...] for index in np.ndindex(along.shape[: len(axes)])]
        fold = partial(self.call, partial(ops.REDUCTIONS[name], **params))
        return self._each(fold, terms, [aval] * len(terms))

    def _scalar(self, equation: Any, *operands: Value) -> Value:
        builder, dtype = self._builder, equation.outvars[0].aval.dtype
        name = ops.operation_name(equation.primitive.name, equation.params)
        types = [x.dtype for x in operands]
        if name in ("convert", "bitcast") and types == [dtype]:
            return operands[0]
        if name == "bitcast":
            return builder.emit(dtype, "bitcast", None, *operands)
        if (name, types) == ("convert", [BOOL]) and dtype == ops.wide(dtype):
            return builder.widened(operands[0], dtype)
        if name == "select_n" and builder.has("select", operands, dtype):
            return builder.apply("select", [operands[0], operands[2], operands[1]], dtype)
        if builder.has(name, operands, dtype):
            return builder.apply(name, operands, dtype)
        params = {k: x for k, x in equation.params.items() if k != "accuracy"}
        if name in ops.FOR_ANY_TYPE:
            return self.call(partial(ops.FOR_ANY_TYPE[name], **params), *operands)
        if any(x != ops.wide(x) for x in types):
            bind = partial(equation.primitive.bind, **equation.params)
            return self.call(partial(ops.widened, bind, dtype), *operands)
        if name in ops.FOR_WIDE_TYPES:
            return self.call(partial(ops.FOR_WIDE_TYPES[name], **params), *operands)
        return self._lacking(name, equation, [*map(_known, operands)])[0].flat[0]

    def _loop(self, equation: Any, operands: list[_Known]) -> list[_Known]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        _, carried, mapped = scan_counts(equation)
        end = len(operands) - mapped
        consts, carry, ys = operands[: end - carried], operands[end - carried : end], list[Any]()
        for step in range(length)[:: -1 if equation.params["reverse"] else 1]:
            if self._equations + (length - len(ys)) * (1 + len(body.eqns)) > _MOST_EQUATIONS:
                return self._lacking(f"a loop of {length} steps", equation, operands)
            xs = [x[step, ...] if isinstance(x, np.ndarray) else x[step,] for x in operands[end:]]
            results = self._inline(body, [*consts, *carry, *xs])
            self._equations += 1
            pairs = zip(results[carried:], body.out_avals[carried:], strict=True)
            carry, ys = results[:carried], [*ys, [_elements(x, aval.shape) for x, aval in pairs]]
        in_order = ys[:: -1 if equation.params["reverse"] else 1]
        return [*carry, *map(np.stack, zip(*in_order, strict=True))]

    def _lacking(self, what: str, equation: Any, operands: list[_Known]) -> list[_Known]:
        """An error only if it is needed. It keeps its operands, so that the first one is named."""
        values = [x for each in operands if isinstance(each, np.ndarray) for x in each.flat]
        parts: tuple[Any, ...] = (
            "uncompilable",
            what + next(filter(None, map(source_line, [equation, *self._callers[::-1]])), ""),
            *(x for x in values if isinstance(x, Value)),
        )
        avals = [variable.aval for variable in equation.outvars]
        return [
            np.broadcast_to(_known(self._builder.emit(x.dtype, *parts)), x.shape) for x in avals
        ]


def stored_as(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.uint8 if dtype == BOOL else dtype)


def _known(x: Value | Fixed) -> _Known:
    return x if isinstance(x, Fixed) else np.array(x)


def _elements(x: _Known, shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(x, np.ndarray):
        return x
    return np.fromiter((x[index] for index in np.ndindex(shape)), object).reshape(shape)


def _is_literal(x: Fixed) -> bool:
    return not isinstance(x.array, jax.Array) and not x.is_row


def _moved(equation: Any, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """The primitive is applied to the places of the elements."""
    ends = np.cumsum([x.size for x in arrays])
    places = [
        np.arange(end - x.size, end, dtype=np.int32).reshape(x.shape)
        for x, end in zip(arrays, ends, strict=True)
    ]
    with eagerly():
        moved = jax.tree.leaves(equation.primitive.bind(*places, **equation.params))
    elements = np.concatenate([x.ravel() for x in arrays])
    return [elements[np.ravel(np.asarray(x))].reshape(x.shape) for x in moved]


def _hoisted(equation: Any, operands: list[Fixed]) -> list[Fixed]:
    types = [variable.aval.dtype for variable in (*equation.invars, *equation.outvars)]
    # A literal stays one, which lets operations on 0 and 1 be dropped.
    if equation.primitive.name == "convert_element_type" and _is_literal(operands[0]):
        with np.errstate(all="ignore"):
            number = np.asarray(operands[0].array).astype(types[0])
            if jnp.issubdtype(types[1], jnp.floating) or np.all(number.astype(types[1]) == number):
                return [Fixed(number.astype(types[1]))]

    def bind(*arrays: Any) -> list[Any]:
        return jax.tree.leaves(equation.primitive.bind(*vary_together(arrays), **equation.params))

    axes = [0 if operand.is_row else None for operand in operands]
    arrays = [jnp.asarray(x.array, dtype) for x, dtype in zip(operands, types, strict=False)]
    is_row = 0 in axes
    return [Fixed(x, is_row) for x in (jax.vmap(bind, axes) if is_row else bind)(*arrays)]
