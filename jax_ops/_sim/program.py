"""Compiles a function of one neuron into the program of `src/ops/sim/program.rs`.

What does not change from step to step is left to JAX, and enters the program as a scalar or as a
row with a value for each neuron. The rest becomes a list of operations on floats, in which a bool
is 0 or 1.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jax_ops._rules import vary_together

MAX_INSTRUCTIONS = 4096

_UNARY = {"abs", "cos", "exp", "expm1", "floor", "log", "log1p", "sin", "sqrt", "tanh"}
_BINARY = {"add", "sub", "mul", "div", "pow", "min", "max", "lt", "le", "eq"}
_UNCHANGED = {"broadcast_in_dim", "convert_element_type", "copy", "stop_gradient"}
# The parameter that holds the body of each kind of call.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


@dataclass(frozen=True, eq=False)
class Fixed:
    """The same in every step. A row has the neurons as its first axis."""

    array: Any
    is_row: bool = False


# An int is the number of the instruction that gives the value.
Value = int | Fixed


class Builder:
    def __init__(self, model: str, dtype: np.dtype) -> None:
        self._model, self._dtype = model, dtype
        # Each is a kind, a detail and the numbers of its operands.
        self._instructions: list[tuple[str, Any, tuple[int, ...]]] = []
        self._numbers: dict[Any, int] = {}
        self._flags = {self._operand(0), self._operand(1)}

    def emit(self, kind: str, detail: Any, *operands: Value | float) -> int:
        instruction = kind, detail, tuple(map(self._number, operands))
        if instruction not in self._numbers:
            self._numbers[instruction] = len(self._instructions)
            self._instructions.append(instruction)
        return self._numbers[instruction]

    def _operand(self, literal: float) -> int:
        return self.emit("literal", float(literal))

    def _number(self, value: Value | float) -> int:
        if isinstance(value, Fixed):
            is_literal = not isinstance(value.array, jax.Array)
            return self._operand(value.array) if is_literal else self.emit("fixed", value)
        return value if isinstance(value, int) else self._operand(value)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Applies a JAX function of scalars to pytrees of values."""
        scalars = jax.tree.map(lambda _: jax.ShapeDtypeStruct((), self._dtype), arguments)
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*scalars)
        values = self._inline(jaxpr, jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), values)

    def _inline(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        known.update(zip(jaxpr.constvars, map(Fixed, closed.consts), strict=True))

        def read(variable: Any) -> Value:
            return Fixed(variable.val) if isinstance(variable, Literal) else known[variable]

        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, list(map(read, equation.invars))
            if name in _CALLS:
                results = self._inline(equation.params[_CALLS[name]], operands)
            elif all(isinstance(operand, Fixed) for operand in operands):
                results = _evaluate(equation, operands)
            else:
                results = [self._translate(equation, operands)] * len(equation.outvars)
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _translate(self, equation: Any, operands: list[Value]) -> int:
        """An operation that has no translation is an error only if its result is needed."""
        name, avals = equation.primitive.name, [v.aval for v in equation.invars + equation.outvars]
        if any(aval.shape for aval in avals):
            return self.emit("unsupported", f"{name} on an array")
        kinds = "".join(np.dtype(aval.dtype).kind for aval in avals)
        is_narrow = kinds[-1] != "b" and avals[-1].dtype.itemsize < 4
        is_bitwise = name in ("and", "or", "xor", "not") and kinds[0] != "b"
        is_cut = kinds[-1] in "iu" and (name == "div" or "f" in kinds)
        if is_narrow or is_bitwise or is_cut or not set(kinds) <= set("biuf"):
            return self.emit("unsupported", f"{name} to {avals[-1].dtype}")

        x, op = list(map(self._number, operands)), self._binary
        match name:
            case "convert_element_type" if kinds[-1] == "b":
                return op("sub", 1.0, op("eq", x[0], 0.0))
            case _ if name in _UNCHANGED:
                return x[0]
            case _ if name in _UNARY:
                return self.emit("unary", name, x[0])
            case _ if name in _BINARY:
                return op(name, *x)
            case "gt" | "ge":
                return op("lt" if name == "gt" else "le", x[1], x[0])
            case "ne" | "xor":
                return self._is_nonzero(*x)
            case "and" | "or":
                return op("mul" if name == "and" else "max", *x)
            case "not":
                return op("eq", x[0], 0.0)
            case "neg":
                return op("mul", x[0], -1.0)
            case "square":
                return op("mul", x[0], x[0])
            case "integer_pow" if abs(power := equation.params["y"]) <= 16:
                product = reduce(partial(op, "mul"), x * abs(power), self._operand(1))
                return op("div", 1.0, product) if power < 0 else product
            case "rsqrt":
                return op("div", 1.0, self.emit("unary", "sqrt", x[0]))
            case "logistic":
                return op(
                    "div", 1.0, op("add", 1.0, self.emit("unary", "exp", op("mul", *x, -1.0)))
                )
            case "sign":
                return op("sub", op("lt", 0.0, x[0]), op("lt", x[0], 0.0))
            case "clamp":
                return op("min", op("max", x[1], x[0]), x[2])
            case "select_n" if len(x) == 3:
                return self.emit("select", None, x[0], x[2], x[1])
        return self.emit("unsupported", name)

    def _is_nonzero(self, a: int, b: int) -> int:
        if a in self._flags and b == self._operand(0):
            return a
        return self._binary("eq", self._binary("eq", a, b), 0.0)

    def _binary(self, name: str, *operands: Value | float) -> int:
        (a, b), zero, one = map(self._number, operands), self._operand(0), self._operand(1)
        if (name, b) in (("add", zero), ("sub", zero), ("mul", one)):
            return a
        if (name, a) in (("add", zero), ("mul", one)) or (
            (name, a) == ("lt", zero) and b in self._flags
        ):
            return b
        result = self.emit("binary", name, a, b)
        if name in ("lt", "le", "eq") or (name in ("mul", "max") and {a, b} <= self._flags):
            self._flags.add(result)
        return result

    def finish(self, results: Any) -> tuple[list[Any], Any, list[jax.Array], list[jax.Array]]:
        """The instructions that the results need, the results' numbers, scalars and rows."""
        results = jax.tree.map(self._number, results)
        needed = set(jax.tree.leaves(results))
        for number in reversed(range(len(self._instructions))):
            if number in needed:
                needed.update(self._instructions[number][2])
        if len(needed) > MAX_INSTRUCTIONS:
            raise ValueError(
                f"{self._model} takes {len(needed)} operations a step, and run allows "
                f"{MAX_INSTRUCTIONS}; scan over the network's step instead"
            )
        renumbered = {old: new for new, old in enumerate(sorted(needed))}
        instructions, scalars, rows = [], list[jax.Array](), list[jax.Array]()
        for number in renumbered:
            kind, detail, operands = self._instructions[number]
            if kind == "unsupported":
                raise NotImplementedError(
                    f"run cannot compile {detail}, which {self._model} uses; scan over the "
                    "network's step instead"
                )
            if kind in ("literal", "fixed"):
                fixed = detail if kind == "fixed" else Fixed(detail)
                kind, table = ("row", rows) if fixed.is_row else ("scalar", scalars)
                detail = len(table)
                table.append(jnp.asarray(fixed.array, self._dtype))
            fields = [detail] * (detail is not None) + [renumbered[x] for x in operands]
            instructions.append({kind: fields if operands else detail})
        return instructions, jax.tree.map(renumbered.get, results), scalars, rows


def _evaluate(equation: Any, operands: list[Any]) -> list[Value]:
    if equation.primitive.name == "convert_element_type" and _is_exact_literal(operands[0]):
        return operands

    def bind(*arrays: Any) -> list[Any]:
        results = equation.primitive.bind(*vary_together(arrays), **equation.params)
        return list(results) if equation.primitive.multiple_results else [results]

    axes = [0 if operand.is_row else None for operand in operands]
    typed = zip(operands, equation.invars, strict=True)
    arrays = [jnp.asarray(operand.array, variable.aval.dtype) for operand, variable in typed]
    is_row = 0 in axes
    return [Fixed(x, is_row) for x in (jax.vmap(bind, axes) if is_row else bind)(*arrays)]


def _is_exact_literal(value: Fixed) -> bool:
    """0 and 1 are the same in any type, and as literals they let operations be dropped."""
    array = value.array
    return not isinstance(array, jax.Array) and np.ndim(array) == 0 and float(array) in (0, 1)
