"""How a loop over time feeds a step that is elementwise, and that loop in plain JAX."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._program.ops import wide
from jax_ops._scan.transfers import Ring, Transfer, grouped, through_ring

Arrays = list[jax.Array]
# From lists of parameters, state and inputs to lists of the next state, outputs and terms to sum.
Step = Callable[[Any, Any, Any], tuple[Any, Any, Any]]


class Operands(NamedTuple):
    parameters: list[Any]
    # The arrays of the transfers.
    matrices: list[Any]
    state: list[Any]
    xs: list[Any]
    # Those that are not private.
    rings: list[Any]
    checkpoints: list[Any]

    def flat(self) -> list[Any]:
        return [x for each in self for x in each]

    @property
    def real(self) -> Any:
        """The dtype of all transfers."""
        dtypes = (x.dtype for x in self.matrices + self.rings)
        return next(x for x in dtypes if jnp.issubdtype(x, jnp.floating))


class Results(NamedTuple):
    state: list[Any]
    ys: list[Any]
    rings: list[Any]
    sums: list[Any]
    # Of the weights of each transfer that learns.
    gradients: list[Any]
    checkpoints: list[Any]

    def flat(self) -> list[Any]:
        return [x for each in self for x in each]


class Wiring(NamedTuple):
    """The last inputs of a step are fed by as many of its last outputs, which are not stored.

    First come the replayed: an input is the output of the row before, or a checkpoint in every
    `period`-th row. So a backward loop sees the forward loop's state, which was not saved.

    Then come the results and the operands of transfers, each of which may need those before it.
    """

    replayed: int = 0
    transfers: tuple[Transfer, ...] = ()
    rings: tuple[Ring, ...] = ()
    period: int = 1
    # Whether the state before every `period`-th row is a result.
    saves: bool = False
    is_reversed: bool = False
    # Whether products need all the digits of f32.
    is_exact: bool = True
    # Whether the operands of dense products are likely to be mostly zeros.
    has_spikes: bool = False

    @property
    def operands(self) -> int:
        return sum(each.operands for each in self.transfers)

    @property
    def result_widths(self) -> list[int]:
        return [each.width for each in self.transfers if each.results]

    def weights(self, matrices: Sequence[Any], kind: str) -> list[Any]:
        """Of the transfers of one sparse kind."""
        pairs = zip(self.transfers, grouped(matrices, self.transfers, "arrays"), strict=True)
        return [arrays[1] for each, arrays in pairs if each.kind == kind]


def cut(values: Sequence[Any], *counts: int) -> list[list[Any]]:
    """Into lists of those lengths, and the rest."""
    others = iter(values)
    return [[next(others) for _ in range(count)] for count in counts] + [list(others)]


def looped(step: Step, wiring: Wiring, operands: Operands, steps: int) -> Results:
    parameters, matrices, state, xs, given_rings, checkpoints = operands
    precision, period = "highest" if wiring.is_exact else "default", wiring.period
    transfers, fed = wiring.transfers, wiring.replayed + wiring.operands

    def zeros(*shape: int) -> jax.Array:
        whole = (*state[0].shape[:-1], *shape)
        return jnp.zeros_like(state[0], operands.real, None if whole == state[0].shape else whole)

    def call(state: Arrays, x: Arrays, results: Arrays) -> tuple[Any, Any, Any]:
        """With the first results. XLA drops what each call computes in vain."""
        return step(
            parameters, state, x + results + [*map(zeros, wiring.result_widths[len(results) :])]
        )

    def replay(before: Arrays, given: Any) -> Any:
        row, x = given
        saved = [lax.dynamic_index_in_dim(c, row // period, keepdims=False) for c in checkpoints]
        before = [jnp.where(row % period, *pair) for pair in zip(before, saved, strict=True)]
        return call(state, x + before, [])[1][-fed:][: wiring.replayed], before

    def advance(carry: Any, given: Any) -> Any:
        (before, rings, sums), (row, x) = map(list, carry), given
        results, gradients = list[jax.Array](), list[jax.Array]()
        for k, arrays in enumerate(grouped(matrices, transfers, "arrays")):
            outputs, each = call(before, x, results)[1], transfers[k]
            own = grouped(outputs[len(outputs) - wiring.operands :], transfers, "operands")[k]
            if each.kind == "multiply":
                results.append(jnp.matmul(*own, *arrays, precision=precision))
            else:
                rings[each.ring], *found = through_ring(each, arrays, row, rings[each.ring], own)
                results, gradients = results + found[0], gradients + found[1]
        after, ys, terms = call(before, x, results)
        sums = [a + b.astype(a.dtype) for a, b in zip(sums, terms + gradients, strict=True)]
        return (after, rings, sums), (ys[: len(ys) - fed], before * wiring.saves)

    rows = jnp.arange(steps, dtype=jnp.int32)
    if checkpoints and period > 1:
        checkpoints = lax.scan(replay, [c[0] for c in checkpoints], (rows, xs))[1]
    xs, rings = (
        xs + checkpoints,
        given_rings + [zeros(*x[:2]) for x in wiring.rings if x.is_private],
    )
    terms = call(state, [x[0] for x in xs], [])[2]
    sums = [jnp.zeros_like(x, wide(x.dtype)) for x in terms + wiring.weights(matrices, "learn")]
    (after, rings, sums), (ys, states) = lax.scan(
        advance, (state, rings, sums), (rows, xs), steps, wiring.is_reversed
    )
    sums, gradients = cut(sums, len(terms))
    return Results(
        after, ys, rings[: len(given_rings)], sums, gradients, [x[::period] for x in states]
    )
