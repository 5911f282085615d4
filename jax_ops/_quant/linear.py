"""The primitives behind `int8_matmul` and `spike_linear`, which share one handler.

Inputs have any leading axes. Values are `[out, in]`, and neither they nor the input are empty.
Scales have the type that is summed in, which is f64 exactly when the input is.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._arrays import is_float
from jax_ops._bridge import call
from jax_ops._encode import round
from jax_ops._encode.counts import LEAST_THRESHOLD
from jax_ops._jax import is_undefined_primal
from jax_ops._native import layout
from jax_ops._primitive import Op
from jax_ops._quant import panels
from jax_ops._rules import total
from jax_ops._sharding.batch import Batch
from jax_ops._surrogate import with_slope

_SECTION = layout("int8", "SECTION")


def _abstract(a: Any, values: Any, dtype: np.dtype) -> Any:
    return a.update(shape=(*a.shape[:-1], values.shape[0]), dtype=dtype, weak_type=False)


def _call(operands: list[jax.Array], dtype: np.dtype, **attributes: int) -> jax.Array:
    """The operands are the input, k, values, scales and bias. Two may be empty."""
    a, k, values, scales, _ = operands
    thresholds = jax.ShapeDtypeStruct((k.size, *a.shape[:-1]), scales.dtype)
    has_wide_counts = k.size > 0 if is_float(a) else a.dtype != np.int8
    rows = math.prod(a.shape[:-1]) if has_wide_counts and scales.dtype == np.float32 else 0
    counts = jax.ShapeDtypeStruct((rows, a.shape[-1]), np.int16)
    flags = jax.ShapeDtypeStruct((-(-a.shape[-1] // _SECTION), -(-rows // 4) * 4), np.int8)
    results = [_abstract(jax.typeof(a), values, dtype), thresholds, counts, flags]
    return call("int8_linear", operands, results, **attributes)[0]


def _split(a: Any, *_: Any, **params: Any) -> Batch:
    return Batch.of(a.ndim - 1, [0])


def _product_native(
    platform: str, a: jax.Array, values: jax.Array, scales: jax.Array, *, group: int, tier: int
) -> jax.Array:
    none = jnp.zeros(0, scales.dtype)
    operands = [a, none, values, scales, none]
    return _call(operands, scales.dtype, group=group, limit=1 << 31, tier=tier)


def product_reference(
    a: jax.Array, values: jax.Array, scales: jax.Array, *, group: int, tier: int
) -> jax.Array:
    return panels.product(a, values, scales, group)


def _product_jvp(
    operands: Sequence[jax.Array], tangents: Sequence[Any], _: jax.Array, **params: Any
) -> jax.Array | None:
    (a, values, scales), (d_a, _, d_scales) = operands, tangents
    sides = [(d_a, scales), (a, d_scales)]
    return total(
        product(x, values, s, **params) for x, s in sides if x is not None and s is not None
    )


def _product_transpose(
    cotangent: jax.Array, a: Any, values: jax.Array, scales: Any, *, group: int, tier: int
) -> list[jax.Array | None]:
    if is_undefined_primal(a):
        d_a = panels.input_gradient(cotangent, values, scales, group)
        return [d_a.astype(a.aval.dtype), None, None]
    return [None, None, panels.scale_gradient(cotangent, a, values, group)]


# a @ W.T, from `a, values, scales`.
product: Op = Op(
    "int8_product",
    abstract=lambda a, values, scales, **_: _abstract(a, values, scales.dtype),
    native=_product_native,
    reference=product_reference,
    jvp=_product_jvp,
    transpose=_product_transpose,
    split=_split,
)


def _rule(x: jax.Array, limit: float) -> dict[str, Any]:
    return {"group": x.shape[-1], "limit": limit, "floor": LEAST_THRESHOLD}


def _layer_native(
    platform: str, x: jax.Array, k: jax.Array, *weights: jax.Array, limit: float, **params: int
) -> jax.Array:
    return _call([x, k, *weights], x.dtype, limit=int(limit), **params)


def layer_reference(*operands: jax.Array, limit: float, **params: int) -> jax.Array:
    x, k, values, scales, bias = operands
    counts, thresholds = round.reference(x, k, dtype=k.dtype, **_rule(x, limit))
    y = thresholds * product_reference(counts, values, scales, **params)
    return (y + bias if bias.size else y).astype(x.dtype)


# The layer is q @ W.T + bias, where q = counts * threshold passes on the derivative of x.
def _layer_jvp(
    operands: Sequence[jax.Array],
    tangents: Sequence[Any],
    y: jax.Array,
    limit: float,
    **params: Any,
) -> jax.Array | None:
    (x, k, values, scales, bias), (d_x, _, _, d_scales, d_bias) = operands, tangents
    terms = []
    if d_x is not None:
        terms.append(product(d_x, values, scales, **params))
    if d_scales is not None:
        constants = lax.stop_gradient((x, k))
        counts, thresholds = round.round_groups(*constants, dtype=k.dtype, **_rule(x, limit))
        rounded = with_slope(counts * thresholds, x.astype(k.dtype), 1)
        terms.append(product(rounded, values, d_scales, **params))
    if d_bias is not None and bias.size:
        terms.append(jnp.broadcast_to(d_bias, y.shape))
    tangent = total(terms)
    return None if tangent is None else tangent.astype(y.dtype)


# threshold * (counts @ W.T) + bias, from `x, k, values, scales, bias`. An empty bias is none.
layer: Op = Op(
    "spike_linear",
    abstract=lambda x, k, values, *_, **params: _abstract(x, values, x.dtype),
    native=_layer_native,
    reference=layer_reference,
    jvp=_layer_jvp,
    split=_split,
)
