"""Gives a traced function its state, inputs, outputs and accumulators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._program import ops
from jax_ops._program.program import Value, described, type_name
from jax_ops._program.trace import Inliner, stored_as


class Program(NamedTuple):
    # As JSON for `src/program/ir.rs`.
    described: dict[str, Any]
    scalars: list[jax.Array]
    # They follow the other inputs.
    rows: list[jax.Array]


class Compiler(Inliner):
    """Declare the state and the inputs, `call` functions of them, and `finish`.

    `user` is what errors call the function.
    """

    def __init__(self, platform: str, user: str, word: np.dtype | None = None) -> None:
        super().__init__(platform, word)
        self._user = user
        self._ports: dict[str, list[np.dtype]] = {"state": [], "input": []}

    def state(self, dtype: np.dtype) -> Value:
        return self._port("state", dtype)

    def input(self, dtype: np.dtype) -> Value:
        return self._port("input", dtype)

    def _port(self, kind: str, dtype: np.dtype) -> Value:
        self._ports[kind].append(stored_as(dtype))
        value = self._builder.emit(stored_as(dtype), kind, len(self._ports[kind]) - 1)
        return self._converted(value, dtype)

    def accumulator(self, term: Value) -> Value:
        """The update of a new state, which sums a term over the steps in at least 32 bits."""
        dtype = ops.wide(term.dtype)
        return self.call(jnp.add, self.state(dtype), self._converted(term, dtype))

    def random(self, stream: int) -> Value:
        """An element's value of `random.random_words`."""
        return self._builder.emit(np.dtype(np.uint32), "random", stream)

    def poisson(self, mean: Value, of_none: Value, rest: Value) -> Value:
        return self._builder.emit(mean.dtype, "poisson", None, mean, of_none, rest)

    def finish(self, updates: Sequence[Value], outputs: Sequence[Value]) -> Program:
        """Bools are stored as uint8. Raises `Uncompilable`."""
        results = [self._converted(x, stored_as(x.dtype)) for x in (*updates, *outputs)]
        values = self._builder.needed(results, self._user)
        numbers = {value: k for k, value in enumerate(values)}
        instructions, scalars, rows = [], list[jax.Array](), list[jax.Array]()
        for value in values:
            instruction = described(value, numbers)
            if value.kind == "fixed":
                is_row, first_row = value.detail.is_row, len(self._ports["input"])
                source = {"input": first_row + len(rows)} if is_row else {"scalar": len(scalars)}
                (rows if is_row else scalars).append(value.detail.array)
                instruction = {"read": source}
            instructions.append([type_name(value.dtype), instruction])
        text = {
            "scalars": [type_name(x.dtype) for x in scalars],
            "inputs": [*map(type_name, self._ports["input"] + [x.dtype for x in rows])],
            "instructions": instructions,
            "updates": [numbers[x] for x in results[: len(updates)]],
            "outputs": [numbers[x] for x in results[len(updates) :]],
        }
        return Program(text, scalars, rows)

    def _converted(self, value: Value, dtype: np.dtype) -> Value:
        return value if value.dtype == dtype else self.call(lambda x: x.astype(dtype), value)
