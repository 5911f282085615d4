"""The primitive that runs a step of scalars over all elements and all steps. It has no derivative.

Each operand but the matrices is `[rows, *shape]`, with one row for a parameter or a state. A
parameter may also be a scalar.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._primitive import Op
from jax_ops._program.ops import wide
from jax_ops._rules import Axes, aval_like, mapped_first
from jax_ops._scan.kernel import in_kernel
from jax_ops._scan.loop import Arrays, Operands, Results, Step, Wiring, cut, looped
from jax_ops._sharding.batch import Batch
from jax_ops._sharding.explicit import broadcast_beside

# Beyond these, a step's products outweigh the launches of a loop, in which cuBLAS does them better.
_WIDEST_ON_GPU, _MOST_PRODUCTS_ON_GPU = 2048, 1 << 28


class ScalarStep(NamedTuple):
    function: Step
    # The dtypes of its stored outputs, and of its terms.
    outputs: tuple[np.dtype, ...]
    terms: tuple[np.dtype, ...]


class _Call(NamedTuple):
    step: ScalarStep
    wiring: Wiring
    steps: int
    # Of the parameters, the matrices, the state and the inputs.
    counts: tuple[int, ...]
    # The places of the results that nothing reads.
    unused: frozenset[int] = frozenset()

    def operands(self, flat: Sequence[Any]) -> Operands:
        return Operands(*cut(flat, *self.counts))


def recurrence(
    step: ScalarStep, wiring: Wiring, operands: Operands, shape: tuple[int, ...], steps: int
) -> Results:
    """`looped`, for operands that broadcast to `shape` after any steps. Results all have it."""
    parameters, matrices, state, xs, checkpoints = operands

    def spread(x: jax.Array) -> jax.Array:
        lacking = range(1, 2 + len(shape) - x.ndim)
        return jnp.broadcast_to(jnp.expand_dims(x, lacking), (len(x), *shape))

    given = [x.reshape(()) if x.size == 1 else spread(x[None]) for x in parameters] + matrices
    given += [spread(x[None]) for x in state] + list(map(spread, xs + checkpoints))
    results = _recurrence(*given, call=_Call(step, wiring, steps, tuple(map(len, operands[:-1]))))
    last, ys, sums, saved = cut(results, len(state), len(step.outputs), len(step.terms))
    return Results([x[0] for x in last], ys, [x[0] for x in sums], saved)


def why_not_on_gpu(shape: tuple[int, ...], matrices: Sequence[Any]) -> str | None:
    if any(matrix.dtype != np.float32 for matrix in matrices):
        return "a product in float64"
    products = math.prod(shape) * sum(matrix.shape[0] for matrix in matrices)
    is_large = matrices and (shape[-1] > _WIDEST_ON_GPU or products > _MOST_PRODUCTS_ON_GPU)
    return "a product large enough to fill a GPU" if is_large else None


def _abstract(*avals: Any, call: _Call) -> list[Any]:
    like, *_ = state = call.operands(avals).state
    kinds = [(1, x.dtype) for x in state] + [(call.steps, dtype) for dtype in call.step.outputs]
    kinds += [(1, wide(dtype)) for dtype in call.step.terms]
    kinds += [(-(-call.steps // call.wiring.period), x.dtype) for x in state * call.wiring.saves]
    return [aval_like(like, (rows, *like.shape[1:]), dtype) for rows, dtype in kinds]


def _reshaped(run: Callable[[Operands], Results], given: Operands, inner: Sequence[int]) -> Arrays:
    """`run` takes and gives the elements in that shape, and what has one row without that axis."""
    parameters, state = (
        [x.reshape(inner) if x.ndim else x for x in each]
        for each in (given.parameters, given.state)
    )
    xs, checkpoints = ([x.reshape(len(x), *inner) for x in each] for each in given[3:])
    results = run(Operands(parameters, given.matrices, state, xs, checkpoints)).flat()
    shape = given.state[0].shape[1:]
    return [x.reshape(math.prod(x.shape[: -len(inner)]), *shape) for x in results]


def _native(platform: str, *flat: jax.Array, call: _Call) -> Arrays:
    like = (operands := call.operands(flat)).state[0]
    if not like.size or (platform == "cuda" and why_not_on_gpu(like.shape, operands.matrices)):
        return _reference(*flat, call=call)
    run = partial(in_kernel, platform, call.step.function, call.wiring, unused=call.unused)
    return _reshaped(partial(run, shape=(call.steps, like.size)), operands, [like.size])


def _reference(*flat: jax.Array, call: _Call) -> Arrays:
    operands = call.operands(flat)
    *batch, width = operands.state[0].shape
    axes = [0 if x.ndim else None for x in operands.parameters], 0, 0
    step = jax.vmap(jax.vmap(call.step.function, axes), axes)
    run = partial(looped, step, call.wiring, steps=call.steps)
    return _reshaped(run, operands, [math.prod(batch), width])


def _batch(flat: Arrays, axes: Axes, call: _Call) -> tuple[Arrays, int]:
    """The mapped axis becomes the first of the elements'."""
    if any(axis is not None for axis in call.operands(axes).matrices):
        return jax.vmap(partial(_reference, call=call), tuple(axes))(*flat), 0
    given = call.operands(list(zip(mapped_first(flat, axes), axes, strict=True)))
    mapped = next(x for x, axis in given.flat() if axis is not None)
    x, axis = given.state[0]
    shape = x.shape[1 if axis is None else 2 :]

    def joined(x: jax.Array, axis: int | None) -> jax.Array:
        if axis is None and not x.ndim:
            return x
        x = x[None] if axis is None else x
        x = x if x.ndim > 1 else jnp.expand_dims(x, range(1, 2 + len(shape)))
        return broadcast_beside(x, (len(mapped), x.shape[1], *shape), mapped, 1).swapaxes(0, 1)

    parameters, *rest = ([joined(*pair) for pair in each] for each in (given[0], *given[2:]))
    operands = Operands(parameters, call.operands(flat).matrices, *rest)
    return _recurrence(*operands.flat(), call=call), 1


def _split(*avals: Any, call: _Call) -> Batch:
    starts = call.operands([1 if x.ndim else None for x in avals])
    starts = starts._replace(matrices=[None] * call.wiring.products)
    rank = call.operands(avals).state[0].ndim - 1 - bool(call.wiring.products)
    return Batch.of(rank, starts.flat(), [1] * len(_abstract(*avals, call=call)))


_recurrence = Op(
    "recurrence",
    abstract=_abstract,
    native=_native,
    reference=_reference,
    batch=_batch,
    split=_split,
    multiple_results=True,
    without=lambda unused, call: {"call": call._replace(unused=unused)},
)
