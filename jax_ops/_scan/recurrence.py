"""The primitive that runs a step of scalars over all elements and all steps. `cycle.py` gives it
a derivative.

Each operand but the matrices is `[rows, *shape]`, with one row for a parameter or a state. A
parameter may also be a scalar. A ring has one row, and its slots before the last axis.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._primitive import Op
from jax_ops._program.ops import wide
from jax_ops._rules import Axes, aval_like, lost_derivative, mapped_first
from jax_ops._scan.kernel import in_kernel
from jax_ops._scan.loop import Arrays, Operands, Results, Step, Wiring, cut, looped
from jax_ops._sharding.batch import Batch
from jax_ops._sharding.explicit import broadcast_beside

# Beyond these, a step's products outweigh the launches of a loop, in which cuBLAS does them better.
_WIDEST_ON_GPU, _MOST_PRODUCTS_ON_GPU = 2048, 1 << 28
# The state of a sample stays on the chip.
_WIDEST_SPARSE_ON_GPU = 1 << 17


class ScalarStep(NamedTuple):
    function: Step
    # The dtypes of its stored outputs, and of its terms.
    outputs: tuple[np.dtype, ...]
    terms: tuple[np.dtype, ...]


class _Call(NamedTuple):
    step: ScalarStep
    wiring: Wiring
    steps: int
    # Of the parameters, the matrices, the state, the inputs and the rings.
    counts: tuple[int, ...]
    # The places of the results that nothing reads.
    unused: frozenset[int] = frozenset()
    # How many of the first axes of the shape are mapped, so that gradients have them too.
    mapped: int = 0
    # See `recurrence`.
    pooled: int = 0

    def operands(self, flat: Sequence[Any]) -> Operands:
        return Operands(*cut(flat, *self.counts))


def recurrence(
    step: ScalarStep,
    wiring: Wiring,
    operands: Operands,
    shape: tuple[int, ...],
    steps: int,
    pooled: int = 0,
) -> Results:
    """`looped`, for operands that broadcast to `shape` after any steps. Results all have it.

    A last axis that is shorter, but above 1, is padded. The weights' gradients are summed over
    the next `pooled` calls of `vmap`.
    """
    parameters, matrices, state, xs, rings, checkpoints = operands

    def spread(x: jax.Array) -> jax.Array:
        lacking = range(1, 2 + len(shape) - x.ndim)
        x = jnp.expand_dims(x, lacking)
        x = _resized(x, shape[-1]) if shape and x.shape[-1] > 1 else x
        return jnp.broadcast_to(x, (len(x), *shape))

    given = [x.reshape(()) if x.size == 1 else spread(x[None]) for x in parameters] + matrices
    given += [spread(x[None]) for x in state] + list(map(spread, xs)) + [x[None] for x in rings]
    call = _Call(step, wiring, steps, tuple(map(len, operands[:-1])), pooled=pooled)
    results = _recurrence(*given, *map(spread, checkpoints), call=call)
    counts = map(len, (state, step.outputs, rings, step.terms, wiring.weights(matrices, "learn")))
    last, ys, *rest, saved = cut(results, *counts)
    rings, sums, gradients = ([x[0] for x in each] for each in rest)
    return Results([x[0] for x in last], ys, rings, sums, gradients, saved)


def _resized(x: jax.Array, width: int) -> jax.Array:
    """Its last axis, cut or padded."""
    margins = [(0, 0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1], 0)]
    return x if x.shape[-1] == width else lax.pad(x, jnp.zeros((), x.dtype), margins)


def why_not_on_gpu(shape: tuple[int, ...], wiring: Wiring, matrices: Sequence[Any]) -> str | None:
    if wiring.rings:
        return "so many neurons" if shape[-1] > _WIDEST_SPARSE_ON_GPU else None
    if any(matrix.dtype != np.float32 for matrix in matrices):
        return "a product in float64"
    products = math.prod(shape) * sum(matrix.shape[0] for matrix in matrices)
    is_large = matrices and (shape[-1] > _WIDEST_ON_GPU or products > _MOST_PRODUCTS_ON_GPU)
    return "a product large enough to fill a GPU" if is_large else None


def _abstract(*avals: Any, call: _Call) -> list[Any]:
    _, matrices, state, _, rings, _ = call.operands(avals)
    (_, *shape), segments = state[0].shape, -(-call.steps // call.wiring.period)
    learnt = call.wiring.weights(matrices, "learn")
    kinds = Results(
        [(x.shape, x.dtype) for x in state],
        [((call.steps, *shape), dtype) for dtype in call.step.outputs],
        [(x.shape, x.dtype) for x in rings],
        [((1, *shape), wide(dtype)) for dtype in call.step.terms],
        [((1, *shape[: call.mapped], x.size), x.dtype) for x in learnt],
        [((segments, *shape), x.dtype) for x in state * call.wiring.saves],
    )
    return [aval_like(state[0], *kind) for kind in kinds.flat()]


def _reshaped(
    run: Callable[[Operands], Results], flat: Sequence[Any], call: _Call, inner: Sequence[int]
) -> Arrays:
    """`run` takes and gives the elements in that shape, and what has one row without that axis."""
    given = call.operands(flat)
    parameters, state = (
        [x.reshape(inner) if x.ndim else x for x in each]
        for each in (given.parameters, given.state)
    )
    xs, checkpoints = (
        [x.reshape(len(x), *inner) for x in each] for each in (given.xs, given.checkpoints)
    )
    rings = [x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]) for x in given.rings]
    results = run(Operands(parameters, given.matrices, state, xs, rings, checkpoints)).flat()
    avals = _abstract(*map(jax.typeof, flat), call=call)
    return [x.reshape(aval.shape) for x, aval in zip(results, avals, strict=True)]


def _native(platform: str, *flat: jax.Array, call: _Call) -> Arrays:
    like, wiring = (operands := call.operands(flat)).state[0], call.wiring
    is_refused = platform == "cuda" and why_not_on_gpu(like.shape, wiring, operands.matrices)
    if not like.size or is_refused:
        return _reference(*flat, call=call)
    run = partial(
        in_kernel,
        platform,
        call.step.function,
        wiring,
        shape=(call.steps, like.size),
        unused=call.unused,
        width=like.shape[-1] if wiring.transfers else 1,
        members=math.prod(like.shape[1 : 1 + call.mapped]),
    )
    return _reshaped(run, flat, call, [like.size])


def _reference(*flat: jax.Array, call: _Call) -> Arrays:
    operands, wiring = call.operands(flat), call.wiring
    if call.mapped:
        inner = partial(_reference, call=call._replace(mapped=call.mapped - 1))
        return jax.vmap(inner, tuple(_starts(flat, call)), 1)(*flat)
    *batch, width = operands.state[0].shape
    axes = [0 if x.ndim else None for x in operands.parameters], 0, 0
    padded = jax.vmap(jax.vmap(call.step.function, axes), axes)
    widths = [each.width for each in wiring.transfers for _ in range(each.operands)]

    def step(parameters: Arrays, state: Arrays, x: Arrays) -> Any:
        after, ys, terms = padded(parameters, state, [_resized(each, width) for each in x])
        ys, sent = cut(ys, len(ys) - len(widths))
        return after, ys + list(map(_resized, sent, widths)), terms

    run = partial(looped, step, wiring, steps=call.steps)
    return _reshaped(run, flat, call, [math.prod(batch), width])


def _batch(flat: Arrays, axes: Axes, call: _Call) -> tuple[Arrays, Any]:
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
        own = x.shape[1:] if x.ndim > 1 else (1, *shape)
        x = x if x.ndim > 1 else jnp.expand_dims(x, range(1, 2 + len(shape)))
        return broadcast_beside(x, (len(mapped), *own), mapped, 1).swapaxes(0, 1)

    parameters, *rest = ([joined(*pair) for pair in each] for each in (given[0], *given[2:]))
    operands = Operands(parameters, call.operands(flat).matrices, *rest)
    if not call.pooled:
        learns = any(each.kind == "learn" for each in call.wiring.transfers)
        return _recurrence(*operands.flat(), call=call._replace(mapped=call.mapped + learns)), 1
    results = _recurrence(*operands.flat(), call=call._replace(pooled=call.pooled - 1))
    return results, [None if k in _learnt(flat, call) else 1 for k in range(len(results))]


def _learnt(operands: Sequence[Any], call: _Call) -> range:
    """The places of the weights' gradients among the results."""
    _, matrices, state, _, rings, _ = call.operands(operands)
    first = len(state + rings) + len(call.step.outputs + call.step.terms)
    return range(first, first + len(call.wiring.weights(matrices, "learn")))


def _starts(operands: Sequence[Any], call: _Call) -> list[int | None]:
    """Where each has the axes of the shape."""
    starts = call.operands([1 if x.ndim else None for x in operands])
    return starts._replace(matrices=[None] * len(starts.matrices)).flat()


def _split(*avals: Any, call: _Call) -> Batch:
    _, matrices, state, *_ = call.operands(avals)
    rank, results = state[0].ndim - 1 - bool(matrices), len(_abstract(*avals, call=call))
    batch = Batch.of(rank, _starts(avals, call), [1] * results)
    learnt = _learnt(avals, call)
    summed = tuple(1 + k if k < call.mapped else None for k in range(rank))
    return replace(
        batch, results=tuple(summed if k in learnt else x for k, x in enumerate(batch.results))
    )


_recurrence = Op(
    "recurrence",
    abstract=_abstract,
    native=_native,
    reference=_reference,
    jvp=lost_derivative,
    batch=_batch,
    split=_split,
    multiple_results=True,
    without=lambda unused, call: {"call": call._replace(unused=unused)},
)
