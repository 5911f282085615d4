"""How a loop over time feeds a step that is elementwise, and that loop in plain JAX."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._program.ops import wide

Arrays = list[jax.Array]
# From lists of parameters, state and inputs to lists of the next state, outputs and terms to sum.
Step = Callable[[Any, Any, Any], tuple[Any, Any, Any]]


class Operands(NamedTuple):
    parameters: list[Any]
    matrices: list[Any]
    state: list[Any]
    xs: list[Any]
    checkpoints: list[Any]

    def flat(self) -> list[Any]:
        return [x for each in self for x in each]


class Results(NamedTuple):
    state: list[Any]
    ys: list[Any]
    sums: list[Any]
    checkpoints: list[Any]

    def flat(self) -> list[Any]:
        return [x for each in self for x in each]


class Wiring(NamedTuple):
    """The last inputs of a step are fed by as many of its last outputs, which are not stored.

    First come the replayed: an input is the output of the row before, or a checkpoint in every
    `period`-th row. So a backward loop sees the forward loop's state, which was not saved.

    Then come the products: an input is the output of the same step times a matrix. Each may need
    those before it.
    """

    replayed: int = 0
    products: int = 0
    period: int = 1
    # Whether the state before every `period`-th row is a result.
    saves: bool = False
    is_reversed: bool = False
    # Whether products need all the digits of f32.
    is_exact: bool = True


def cut(values: Sequence[Any], *counts: int) -> list[list[Any]]:
    """Into lists of those lengths, and the rest."""
    others = iter(values)
    return [[next(others) for _ in range(count)] for count in counts] + [list(others)]


def looped(step: Step, wiring: Wiring, operands: Operands, steps: int) -> Results:
    parameters, matrices, state, xs, checkpoints = operands
    precision, period = "highest" if wiring.is_exact else "default", wiring.period
    fed = wiring.replayed + wiring.products

    def call(state: Arrays, x: Arrays, known: int) -> tuple[Any, Any, Any]:
        """With the first products. XLA drops what each call computes in vain."""
        products = [jnp.zeros_like(state[0], matrix.dtype) for matrix in matrices]
        for k in range(known):
            operand = step(parameters, state, x + products)[1][k - len(matrices)]
            products[k] = jnp.matmul(operand, matrices[k], precision=precision)
        return step(parameters, state, x + products)

    def replay(before: Arrays, given: Any) -> Any:
        row, x = given
        saved = [lax.dynamic_index_in_dim(c, row // period, keepdims=False) for c in checkpoints]
        before = [jnp.where(row % period, *pair) for pair in zip(before, saved, strict=True)]
        return call(state, x + before, 0)[1][-fed:][: wiring.replayed], before

    def advance(carry: Any, x: Arrays) -> Any:
        after, ys, terms = call(carry[0], x, len(matrices))
        sums = [a + b.astype(a.dtype) for a, b in zip(carry[1], terms, strict=True)]
        return (after, sums), (ys[: len(ys) - fed], carry[0] * wiring.saves)

    if checkpoints and period > 1:
        rows = jnp.arange(steps, dtype=jnp.int32)
        checkpoints = lax.scan(replay, [c[0] for c in checkpoints], (rows, xs))[1]
    xs = xs + checkpoints
    zeros = [jnp.zeros_like(x, wide(x.dtype)) for x in call(state, [x[0] for x in xs], 0)[2]]
    (after, sums), (ys, states) = lax.scan(advance, (state, zeros), xs, steps, wiring.is_reversed)
    return Results(after, ys, sums, [x[::period] for x in states])
