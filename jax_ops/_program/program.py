"""The instructions of `src/program/ir.rs`, as they are gathered."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ops import _native

MAX_INSTRUCTIONS = 4096
BOOL = np.dtype(bool)


class Uncompilable(NotImplementedError):
    """A result needs something that programs do not have."""


class TooLong(Uncompilable):
    """Or more instructions than they may have."""


@dataclass(frozen=True, eq=False)
class Value:
    """An instruction, which stands for its result. `Builder` makes equal ones only once."""

    dtype: Any
    kind: str
    detail: Any
    operands: tuple["Value", ...]
    # Earlier than any that uses it.
    number: int

    def is_constant(self, number: float) -> bool:
        return self.kind == "constant" and self.detail == np.array(number, self.dtype).tobytes()


def type_name(dtype: np.dtype) -> str:
    if dtype in (BOOL, jnp.bfloat16):
        return "bool" if dtype == BOOL else "bf16"
    return f"{dtype.kind}{8 * dtype.itemsize}"


@cache
def operations(platform: str) -> frozenset[str]:
    return frozenset(_native.operations(platform))


class Builder:
    def __init__(self, platform: str) -> None:
        self._operations = operations(platform)
        self._values: dict[Any, Value] = {}
        # For numbers that are known to be 1 or 0, the bool that says which.
        self._conditions: dict[Value, Value] = {}

    def emit(self, dtype: Any, kind: str, detail: Any, *operands: Value) -> Value:
        parts = dtype, kind, detail, operands
        return self._values.setdefault(parts, Value(*parts, len(self._values)))

    def constant(self, number: Any, dtype: np.dtype) -> Value:
        return self.emit(dtype, "constant", np.asarray(number).astype(dtype).tobytes())

    def has(self, name: str, operands: Sequence[Value], dtype: np.dtype) -> bool:
        types = map(type_name, [*(x.dtype for x in operands), dtype])
        return " ".join([name, *types]) in self._operations

    def apply(self, name: str, operands: Sequence[Value], dtype: np.dtype) -> Value:
        """An operation that the back end has."""
        simpler = self._simplified(name, *operands) if len(operands) > 1 else None
        return simpler or self.emit(dtype, "apply", name, *operands)

    def widened(self, condition: Value, dtype: np.dtype) -> Value:
        """A bool as a number."""
        result = self.apply(
            "select", [condition, *(self.constant(x, dtype) for x in (1, 0))], dtype
        )
        self._conditions[result] = condition
        return result

    def _simplified(self, name: str, a: Value, b: Value, c: Value | None = None) -> Value | None:
        if name == "select" and (a.kind == "constant" or b is c):
            return b if a.is_constant(1) else c
        for x, y in (a, b), (b, a):
            is_unchanged = (name == "add" or (name, y) == ("sub", b)) and y.is_constant(0)
            if is_unchanged or (name == "mul" and y.is_constant(1)):
                return x
            if (
                (name == "ne" or (name, x) == ("lt", b))
                and y.is_constant(0)
                and x in self._conditions
            ):
                return self._conditions[x]
        if name != "mul":
            return None
        for x, y in (a, b), (b, a):
            # XLA takes a product with a bool as a choice, so False times infinity is 0.
            if x in self._conditions and x.operands[1].is_constant(1):
                result = self.apply("select", [x.operands[0], y, x.operands[2]], x.dtype)
                if y in self._conditions:
                    both = self._conditions[x], self._conditions[y]
                    self._conditions[result] = self.apply("and", both, BOOL)
                return result
        return None

    def needed(self, results: Sequence[Value], user: str) -> list[Value]:
        """In order. `user` is what errors call the function."""
        needed = set(results)
        for value in reversed(self._values.values()):
            if value in needed:
                needed.update(value.operands)
        values = sorted(needed, key=lambda value: value.number)
        if lacking := next((x.detail for x in values if x.kind == "uncompilable"), None):
            raise Uncompilable(f"cannot compile {lacking}, which {user} uses")
        if len(values) > MAX_INSTRUCTIONS:
            raise TooLong(
                f"cannot compile more than {MAX_INSTRUCTIONS} operations a step, and {user} "
                f"takes {len(values)}"
            )
        return values


def described(value: Value, numbers: dict[Value, int]) -> Any:
    """As JSON."""
    operands = [numbers[x] for x in value.operands]
    match value.kind:
        case "constant":
            return {"constant": int.from_bytes(value.detail, "little")}
        case "apply":
            return {"apply": [value.detail, operands]}
        case "bitcast":
            return {"bitcast": operands[0]}
        case "poisson":
            return {"poisson": operands}
    return {"read": {value.kind: value.detail}}
