"""The spike function, with surrogate derivatives. XLA fuses these well, so they are plain JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._arrays import as_floats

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
    return value


@with_slope.defjvp
def _with_slope_jvp(
    primals: tuple[jax.Array, jax.Array, ArrayLike], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    return with_slope(*primals), tangents[1] * primals[2]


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
