"""A linear layer on signs, for training the weights that `bit_matmul` later takes packed."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._arrays import AnyArray, as_array, has_nan, is_float, nan_unless, sum_dtype, to_jax
from jax_ops._bits.matmul import MOST_BITS, bit_matmul, check_rows
from jax_ops._bits.pack import pack_bits
from jax_ops._jax import SymbolicZero
from jax_ops._rules import total
from jax_ops._surrogate import with_slope


def binary_linear(x: ArrayLike, w: ArrayLike) -> jax.Array:
    """`sign(x) @ sign(w).T`, where the sign is +1 above zero and otherwise -1.

    The derivative of each sign is 1 where `|value| <= 1`, and 0 elsewhere. The result has the
    promoted dtype of the float operands, or is int32 if there are none. A NaN makes its row of
    `x`, or its output of `w`, NaN.

    Args:
        x: `[..., in]`.
        w: `[out, in]`.

    >>> binary_linear([0.3, -2.0, 0.0], [[1.0, -0.1, -5.0], [1.0, 1.0, 1.0]]).tolist()
    [3.0, -1.0]
    """
    x, w = as_array("x", x), as_array("w", w)
    if w.ndim != 2 or w.shape[1] > MOST_BITS:
        raise ValueError(f"w must be (out, in), with in at most {MOST_BITS}, got shape {w.shape}")
    if x.shape[-1:] != w.shape[1:]:
        raise ValueError(f"x must have shape (..., {w.shape[1]}), as w has, got {x.shape}")
    check_rows(x=math.prod(x.shape[:-1]), w=len(w))
    return _layer(_as_operand("x", x), _as_operand("w", w))


def _as_operand(name: str, array: AnyArray) -> jax.Array:
    """NumPy values give their signs here, since JAX might narrow them to zero or wrap them."""
    if isinstance(array, jax.Array):
        return array
    with np.errstate(invalid="ignore"):
        is_positive = array > 0
    if not is_float(array):
        return to_jax(name, is_positive)
    return to_jax(name, np.where(np.isnan(array), array, is_positive), array.dtype)


@jax.custom_jvp
def _layer(x: jax.Array, w: jax.Array) -> jax.Array:
    floats = [operand.dtype for operand in (x, w) if is_float(operand)]
    sums = bit_matmul(pack_bits(x), pack_bits(w), x.shape[-1])
    if not floats:
        return sums
    y = nan_unless(~has_nan(x, -1)[..., None], sums.astype(jnp.result_type(*floats)))
    return nan_unless(~has_nan(w, -1), y)


def _passes(x: jax.Array) -> jax.Array:
    return (jnp.abs(x) <= 1).astype(x.dtype)


def _sign(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """With its straight-through slope, for derivatives of higher order."""
    signs = 2 * (x > 0).astype(dtype) - 1
    return with_slope(signs, x.astype(dtype), _passes(x).astype(dtype)) if is_float(x) else signs


def _layer_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, Any]:
    y, terms = _layer(*primals), []
    for i, (value, tangent) in enumerate(zip(primals, tangents, strict=True)):
        if is_float(value) and not isinstance(tangent, SymbolicZero):
            sides = [(tangent * _passes(value)).astype(y.dtype), _sign(primals[1 - i], y.dtype)]
            terms.append(
                jnp.inner(sides[i], sides[1 - i], preferred_element_type=sum_dtype(y.dtype))
            )
    dy = total(terms)
    return y, SymbolicZero(jax.typeof(y).to_tangent_aval()) if dy is None else dy.astype(y.dtype)


_layer.defjvp(_layer_jvp, symbolic_zeros=True)
