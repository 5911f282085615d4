"""Derivatives of a fast function: by its own backward pass at first order, or by a plain twin."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops import _jax
from jax_ops._mapped import leading
from jax_ops._rules import Axes, mapped_first, stacked
from jax_ops._scan.loop import Arrays

# From residuals and the arrays that it is linear in.
Linear = Callable[[Arrays, Arrays], Arrays]


def with_derivatives_of(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, which must give the same results."""
    function = jax.custom_jvp(fast)
    function.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return function


def linear(
    forward: Linear, backward: Linear, like: Arrays, residuals: Arrays, tangents: Arrays
) -> Arrays:
    """`forward`, whose results are `like` these and whose transpose is `backward`."""
    counts = len(like), len(residuals)
    return _linear.bind(
        *like, *residuals, *tangents, forward=forward, backward=backward, counts=counts
    )


def _parts(operands: Sequence[Any], counts: tuple[int, int]) -> tuple[list[Any], ...]:
    operands, (like, residuals) = list(operands), counts
    return operands[:like], operands[like : like + residuals], operands[like + residuals :]


def _run(*operands: jax.Array, forward: Linear, backward: Linear, counts: Any) -> Arrays:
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
    cotangents: Any, *operands: Any, backward: Linear, counts: Any, **_: Any
) -> list[Any]:
    like, residuals, tangents = _parts(operands, counts)
    filled = [
        jnp.zeros_like(x) if isinstance(c, _jax.Zero) else c
        for c, x in zip(cotangents, like, strict=True)
    ]
    pairs = zip(backward(residuals, filled), tangents, strict=True)
    return [None] * sum(counts) + [c if _jax.is_undefined_primal(x) else None for c, x in pairs]


def _batch(operands: Any, axes: Axes, forward: Linear, backward: Linear, counts: Any) -> Any:
    if all(axis is None for axis in axes):
        return linear(forward, backward, *_parts(operands, counts)), [None] * counts[0]
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    _, of_residuals, of_tangents = _parts(leading(axes), counts)

    def mapped_forward(residuals: Arrays, tangents: Arrays) -> Arrays:
        return jax.vmap(forward, (of_residuals, of_tangents), axis_size=size)(residuals, tangents)

    def mapped_backward(residuals: Arrays, cotangents: Arrays) -> Arrays:
        each = jax.vmap(backward, (of_residuals, 0))(residuals, cotangents)
        return [x.sum(0) if axis is None else x for x, axis in zip(each, of_tangents, strict=True)]

    like, (_, *rest) = (
        stacked(operands, axes)[: counts[0]],
        _parts(mapped_first(operands, axes), counts),
    )
    return linear(mapped_forward, mapped_backward, like, *rest), [0] * counts[0]


_linear = _jax.new_primitive("scan_tangents", True, _abstract, _jvp, _transpose, _batch)
_jax.register_lowering(_linear, _jax.lower_fun(_run))
