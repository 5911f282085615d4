"""The spike function, with surrogate derivatives. XLA fuses these well, so they are plain JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._arrays import as_floats
from jax_ops._jax import instantiate_zeros, new_primitive, register_lowering
from jax_ops._rules import Axes, stacked, vary_together

Surrogate = Callable[[jax.Array], ArrayLike]

_SURROGATES: dict[str, Surrogate] = {
    "superspike": lambda x: jnp.square(1 / (1 + 10 * jnp.abs(x))),
    "arctan": lambda x: 1 / (1 + jnp.square(jnp.pi * x)),
    "sigmoid": lambda x: 4 * jax.nn.sigmoid(4 * x) * jax.nn.sigmoid(-4 * x),
    "triangle": lambda x: jax.nn.relu(1 - jnp.abs(x)),
}


def spike(x: ArrayLike, surrogate: str | Surrogate = "superspike") -> jax.Array:
    """`x > 0` as floats, differentiated as if its slope were `surrogate(x)`.

    Args:
        x: The distance above threshold. Floats keep their dtype; others give JAX's default float.
        surrogate: A function from `x` to the slope, or one of these, which all peak at 1:
            "superspike", `1 / (1 + 10 |x|)^2`; "arctan", `1 / (1 + (pi x)^2)`;
            "sigmoid", `4 sigmoid(4 x) sigmoid(-4 x)`; "triangle", `max(0, 1 - |x|)`.

    >>> spike(jnp.array([-0.1, 0.0, 0.1])).tolist()
    [0.0, 0.0, 1.0]
    >>> float(jax.grad(spike)(0.1))
    0.25
    """
    x = as_floats("x", x)
    return with_slope((x > 0).astype(x.dtype), x, slope_at(x, surrogate))


def slope_at(x: jax.Array, surrogate: str | Surrogate) -> jax.Array:
    if isinstance(surrogate, str):
        if surrogate not in _SURROGATES:
            raise ValueError(f"surrogate must be one of {list(_SURROGATES)}, got {surrogate!r}")
        surrogate = _SURROGATES[surrogate]
    elif not callable(surrogate):
        raise TypeError(f"surrogate must be a name or a function, got {type(surrogate).__name__}")
    slope = jnp.asarray(surrogate(x), x.dtype)
    if slope.shape not in ((), x.shape):
        raise ValueError(f"surrogate must return the shape of x, {x.shape}, got {slope.shape}")
    return slope


# The slope is an argument, so that a surrogate may close over traced values.
@jax.custom_jvp
def with_slope(value: jax.Array, x: jax.Array, slope: ArrayLike) -> jax.Array:
    """`value`, differentiated as a function of `x` that has this slope."""
    return _with_slope.bind(*vary_together([value, x, jnp.asarray(slope)]))


@with_slope.defjvp
def _with_slope_jvp(
    primals: tuple[jax.Array, jax.Array, ArrayLike], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    return with_slope(*primals), tangents[1] * primals[2]


def _kept_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    value, x, slope = map(jnp.asarray, primals)
    value, tangent = _with_slope_jvp((value, x, slope), (value, instantiate_zeros(tangents[1])))
    return value, jnp.broadcast_to(tangent, value.shape).astype(value.dtype)


def _mapped(operands: Any, axes: Axes) -> tuple[jax.Array, int | None]:
    if all(axis is None for axis in axes):
        return _with_slope.bind(*operands), None
    value, *others = stacked(list(map(jnp.asarray, operands)), axes)
    aligned = (jnp.expand_dims(x, range(1, 1 + value.ndim - x.ndim)) for x in others)
    return _with_slope.bind(value, *aligned), 0


# Before jax 0.12, a differentiated `lax.scan` replaces a `custom_jvp` by its body. So the body has
# the rule too, for the next derivative.
_with_slope = new_primitive("with_slope", False, lambda value, *_: value, _kept_jvp, None, _mapped)
_with_slope.def_impl(lambda value, *_: value)
register_lowering(_with_slope, lambda _, value, *others: [value])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def without_derivative(message: str, value: jax.Array) -> jax.Array:
    """`value`, whose derivative raises a `TypeError` where it would be a silent zero."""
    return value


@without_derivative.defjvp
def _refuse(message: str, *_: Any) -> Any:
    raise TypeError(message)


def tied(values: Any, twins: Any) -> Any:
    """A pytree, with the derivatives of another. XLA computes the twins only for those."""

    def one(x: jax.Array, twin: jax.Array) -> jax.Array:
        return with_slope(x, twin, 1.0) if jnp.issubdtype(x.dtype, jnp.inexact) else x

    return jax.tree.map(one, values, twins)
