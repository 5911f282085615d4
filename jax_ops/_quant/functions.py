"""Products with INT8 weights, as users call them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._arrays import as_array, as_floats, is_float, sum_dtype, to_jax
from jax_ops._encode.counts import as_k, count_limit
from jax_ops._quant.int8 import QuantizedInt8, checked_arrays
from jax_ops._quant.linear import layer, product
from jax_ops._rules import over_batch

_MOST_ROWS, _MOST_SIDE = 1 << 30, 1 << 28
# 0 is the fastest path. Tests force others: 1 is plain code, 2 `mma.sync` and 3 `wgmma`.
_TIER = 0


def int8_matmul(a: ArrayLike, Q: QuantizedInt8) -> jax.Array:
    """`a @ Q.dequantize().T` in f32 (f64 for f64), without making those weights.

    Args:
        a: `[..., in]`: bool spikes, integer counts of any size, or floats.
        Q: `[out, in]`, or a stack of them, which broadcasts as in `a @ Q.dequantize().mT`.

    >>> Q = QuantizedInt8(jnp.int8([[1, 2], [3, -4]]), [[1.0], [0.5]])
    >>> int8_matmul([1000, 1], Q).tolist()
    [1002.0, 1498.0]
    """
    a = as_array("a", a)
    values, scales = _as_weights(Q, "a", a.shape)
    real = np.promote_types(
        scales.dtype,
        sum_dtype(jax.dtypes.canonicalize_dtype(a.dtype)) if is_float(a) else np.float32,
    )
    a = to_jax("a", a, _input_dtype(a.dtype, real))

    def multiply(a: jax.Array, values: jax.Array, scales: jax.Array) -> jax.Array:
        if a.size == 0 or values.size == 0:
            return jnp.zeros_like(a, real, shape=(*a.shape[:-1], len(values)))
        return product(a, values, scales, **_options(Q))

    return _over_stack(multiply, "a", a, values, scales.astype(real))


def spike_linear(
    x: ArrayLike,
    Q: QuantizedInt8,
    bias: ArrayLike | None = None,
    k: ArrayLike = 3.0,
    *,
    max_count: int | None = None,
) -> jax.Array:
    """A linear layer on spike counts: `threshold * int8_matmul(counts, Q) + bias`, in `x`'s dtype.

    `counts, threshold = dynamic_spikes(x, k, max_count=max_count)`. The derivative is
    straight-through in `x`, and exact in `Q.scales` and `bias`.

    Args:
        x: `[..., in]`.
        bias: `[out]`, or anything that broadcasts to the result's shape.

    >>> Q = QuantizedInt8(jnp.int8([[1, 0, 0, 2]]), [[1.0]])
    >>> spike_linear([0.6, -2.4, 0.0, 3.0], Q, bias=[10.0]).tolist()
    [16.5]
    """
    x = as_floats("x", x)
    values, scales = _as_weights(Q, "x", x.shape)
    real = np.promote_types(scales.dtype, sum_dtype(x.dtype))
    k, limit = as_k(k, real), count_limit(max_count, np.dtype(np.int32), real)
    outputs = values.shape[-2]
    bias = jnp.zeros(0, real) if bias is None else _as_bias(bias, x, values, real)
    # The kernels add one value for each output; any other bias waits for an unrounded result.
    is_fused = bias.shape in ((0,), (outputs,))

    def apply(x: jax.Array, values: jax.Array, scales: jax.Array) -> jax.Array:
        fused = bias if is_fused else jnp.zeros(0, real)
        if x.size == 0 or values.size == 0:
            zeros = jnp.zeros_like(x, shape=(*x.shape[:-1], outputs))
            return zeros + fused.astype(x.dtype) if fused.size else zeros
        return layer(x, k, values, scales, fused, limit=limit, **_options(Q))

    wide = x if is_fused and real == sum_dtype(x.dtype) else x.astype(real)
    y = _over_stack(apply, "x", wide, values, scales.astype(real))
    return (y if is_fused else y + jnp.broadcast_to(bias, y.shape)).astype(x.dtype)


def _options(Q: QuantizedInt8) -> dict[str, int]:
    return {"group": min(Q.group_size, Q.shape[-1]), "tier": _TIER}


def _input_dtype(dtype: np.dtype, real: np.dtype) -> np.dtype:
    """What the kernels take such values as. Integers wider than int32 go as floats."""
    kept: list[Any] = [np.int8, np.int16, np.int32] if real == np.float32 else []
    if jnp.issubdtype(dtype, jnp.floating):
        return dtype if kept and dtype.itemsize == 2 else real
    return np.dtype(next((t for t in kept if np.can_cast(dtype, t)), real))


def _as_weights(Q: Any, name: str, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    if not isinstance(Q, QuantizedInt8):
        raise TypeError(f"Q must be what quantize_int8 returns, got {type(Q).__name__}")
    values, scales = checked_arrays(Q)
    if values.ndim < 2:
        raise ValueError(f"Q must have the shape [..., out, in], got {values.shape}")
    if shape[-1:] != values.shape[-1:]:
        raise ValueError(
            f"{name} must have {values.shape[-1]} values along its last axis for Q of shape "
            f"{values.shape}, got shape {shape}"
        )
    if max(values.shape[-2:]) > _MOST_SIDE:
        raise ValueError(f"Q must have at most {_MOST_SIDE} inputs and outputs, got {values.shape}")
    if math.prod(shape[:-1]) > _MOST_ROWS:
        raise ValueError(f"{name} must have at most {_MOST_ROWS} rows, got shape {shape}")
    return values, scales


def _stack_shape(name: str, a: jax.Array, values: jax.Array) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(a.shape[:-2], values.shape[:-2])
    except ValueError:
        raise ValueError(
            f"the leading axes of {name} and Q must broadcast, got {a.shape} and {values.shape}"
        ) from None


def _as_bias(value: Any, x: jax.Array, values: jax.Array, real: np.dtype) -> jax.Array:
    bias = to_jax("bias", as_array("bias", value), real)
    shape = (*_stack_shape("x", x, values), *x.shape[-2:-1], values.shape[-2])
    sizes = zip(bias.shape[::-1], shape[::-1], strict=False)
    if bias.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"bias must broadcast to the result's shape {shape}, got {bias.shape}")
    return jnp.broadcast_to(bias.reshape(-1), shape[-1]) if bias.size == 1 else bias


def _over_stack(
    function: Callable[..., jax.Array],
    name: str,
    a: jax.Array,
    values: jax.Array,
    scales: jax.Array,
) -> jax.Array:
    """Applies a function of one matrix to a stack of them, by matmul's rules."""
    if values.ndim == 2:
        return function(a, values, scales)
    _stack_shape(name, a, values)
    return over_batch(function, [a, values, scales], [min(a.ndim, 2), 2, 2])
