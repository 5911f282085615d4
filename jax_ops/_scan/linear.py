"""Derivatives of a fast function: by its own backward pass at first order, or by a plain twin."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops import _jax
from jax_ops._mapped import leading
from jax_ops._rules import Axes, mapped_first, stacked
from jax_ops._scan.loop import Arrays

# From residuals and the arrays that it is linear in.
Linear = Callable[[Arrays, Arrays], Arrays]


class Fast(NamedTuple):
    """A backward pass for the first order, which takes the keyword `pooled`.

    It sums its results at the places `sums` over so many of the `vmap`s around it, and leaves them
    unmapped. Those must not map the residuals at the places `shared`.
    """

    run: Callable[..., Arrays]
    sums: tuple[int, ...]
    shared: tuple[int, ...]


def with_derivatives_of(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, which must give the same results."""
    function = jax.custom_jvp(fast)
    function.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return function


def linear(
    forward: Linear,
    backward: Linear,
    like: Arrays,
    residuals: Arrays,
    tangents: Arrays,
    fast: Fast | None = None,
) -> Arrays:
    """`forward`, whose results are `like` these and whose transpose is `backward`."""
    counts = len(like), len(residuals)
    return _linear.bind(
        *like, *residuals, *tangents, forward=forward, backward=backward, fast=fast, counts=counts
    )


def _parts(operands: Sequence[Any], counts: tuple[int, int]) -> tuple[list[Any], ...]:
    operands, (like, residuals) = list(operands), counts
    return operands[:like], operands[like : like + residuals], operands[like + residuals :]


def _run(*operands: jax.Array, forward: Linear, counts: Any, **_: Any) -> Arrays:
    return forward(*_parts(operands, counts)[1:])


def _abstract(*avals: Any, counts: Any, **_: Any) -> list[Any]:
    return [aval.update(weak_type=False) for aval in _parts(avals, counts)[0]]


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    given = [k for k, x in enumerate(tangents) if not isinstance(x, _jax.Zero)]

    def of_given(*values: jax.Array) -> Arrays:
        return _run(
            *(dict(enumerate(operands)) | dict(zip(given, values, strict=True))).values(), **params
        )

    return jax.jvp(of_given, [operands[k] for k in given], [tangents[k] for k in given])


def _transpose(
    cotangents: Any, *operands: Any, backward: Linear, fast: Fast | None, counts: Any, **_: Any
) -> list[Any]:
    like, residuals, tangents = _parts(operands, counts)
    filled = [
        jnp.zeros_like(x) if isinstance(c, _jax.Zero) else c
        for c, x in zip(cotangents, like, strict=True)
    ]
    if fast:
        backward = with_derivatives_of(backward, partial(fast.run, pooled=0))
    pairs = zip(backward(residuals, filled), tangents, strict=True)
    return [None] * sum(counts) + [c if _jax.is_undefined_primal(x) else None for c, x in pairs]


def _batch(
    operands: Any, axes: Axes, forward: Linear, backward: Linear, fast: Fast | None, counts: Any
) -> Any:
    if all(axis is None for axis in axes):
        like, residuals, tangents = _parts(operands, counts)
        return linear(forward, backward, like, residuals, tangents, fast), [None] * counts[0]
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    _, of_residuals, of_tangents = _parts(leading(axes), counts)

    def mapped_forward(residuals: Arrays, tangents: Arrays) -> Arrays:
        return jax.vmap(forward, (of_residuals, of_tangents), axis_size=size)(residuals, tangents)

    def mapped(function: Linear, sums: Sequence[int], *arrays: Arrays) -> Arrays:
        out_axes = [None if k in sums else 0 for k in range(len(of_tangents))]
        each = jax.vmap(function, (of_residuals, 0), out_axes)(*arrays)
        return [
            x.sum(0) if a != b else x for x, a, b in zip(each, out_axes, of_tangents, strict=True)
        ]

    if inner := fast:
        held = [of_tangents[k] for k in inner.sums] + [of_residuals[k] for k in inner.shared]
        sums = inner.sums if 0 not in held else ()

        def run(*arrays: Arrays, pooled: int) -> Arrays:
            return mapped(partial(inner.run, pooled=pooled + 1 if sums else 0), sums, *arrays)

        fast = Fast(run, sums, inner.shared)
    like = stacked(operands, axes)[: counts[0]]
    _, residuals, tangents = _parts(mapped_first(operands, axes), counts)
    results = linear(mapped_forward, partial(mapped, backward, ()), like, residuals, tangents, fast)
    return results, [0] * counts[0]


_linear = _jax.new_primitive("scan_tangents", True, _abstract, _jvp, _transpose, _batch)
_jax.register_lowering(_linear, _jax.lower_fun(_run))
