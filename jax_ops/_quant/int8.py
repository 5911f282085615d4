"""Weights as INT8, with one scale for each group along the last axis."""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_ops._arrays import NotAnArray, as_array, as_floats, as_size, is_float, to_jax
from jax_ops._encode.round import count_groups, round_groups, spread
from jax_ops._pickling import Pickled
from jax_ops._surrogate import with_slope, without_derivative

# Large enough that subnormal weights round to 0, as they must where XLA flushes them.
_LEAST_SCALE = 2.0**-124


@jax.tree_util.register_pytree_with_keys_class
class QuantizedInt8(NotAnArray, Pickled):
    """What `quantize_int8` returns: a pytree of `values` and `scales`.

    Args:
        values: int8, `[..., out, in]`.
        scales: f32, `[..., out, ceil(in / group_size)]`.
        group_size: How many values share a scale. None is a whole row.
    """

    __module__ = "jax_ops"  # Pickles name the class by its public path.
    _densifier = "dequantize()"

    def __init__(self, values: ArrayLike, scales: ArrayLike, group_size: int | None = 128) -> None:
        values, scales = as_array("values", values), as_array("scales", scales)
        if values.dtype != np.int8:
            raise TypeError(f"values must be int8, got dtype {values.dtype}")
        if not is_float(scales):
            raise TypeError(f"scales must be floats, got dtype {scales.dtype}")
        self._group_size = _as_group_size(group_size, "values", values.shape)
        self._arrays = to_jax("values", values), to_jax("scales", scales, np.float32)
        self._check_scales()

    def _check_scales(self) -> None:
        expected = (*self.shape[:-1], count_groups(self.shape[-1], self.group_size))
        if self.scales.shape != expected:
            raise ValueError(
                f"scales must have shape {expected} for values of shape {self.shape} in groups of "
                f"{self.group_size}, got {self.scales.shape}"
            )

    def tree_flatten_with_keys(self) -> tuple[list[Any], int]:
        keys = map(jax.tree_util.GetAttrKey, ["values", "scales"])
        return list(zip(keys, self._arrays, strict=True)), self._group_size

    @classmethod
    def tree_unflatten(cls, group_size: int, arrays: Any) -> Self:
        weights = object.__new__(cls)
        weights._arrays, weights._group_size = tuple(arrays), group_size
        return weights

    def _saved(self) -> dict[str, Any]:
        return {"values": self.values, "scales": self.scales, "group_size": self.group_size}

    def _load(self, state: dict[str, Any]) -> None:
        self._arrays, self._group_size = (state["values"], state["scales"]), state["group_size"]

    @property
    def values(self) -> jax.Array:
        return self._arrays[0]

    @property
    def scales(self) -> jax.Array:
        return self._arrays[1]

    @property
    def group_size(self) -> int:
        return self._group_size

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Each value times its scale. This is plain JAX, so that XLA can fuse it with its use."""
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a float type, got {dtype!r}")
        self._check_scales()  # `jax.tree.map` builds these unchecked.
        return _dequantize(self, dtype)

    def to_dict(self) -> dict[str, np.ndarray]:
        """NumPy arrays for safetensors or `np.savez`. `QuantizedInt8(**arrays)` takes them back."""
        return {name: np.asarray(value) for name, value in self._saved().items()}

    def __repr__(self) -> str:
        shape = getattr(self.values, "shape", None)
        return f"QuantizedInt8(shape={shape}, group_size={self.group_size})"


@partial(jax.jit, static_argnums=1, inline=True)
def _dequantize(Q: QuantizedInt8, dtype: DTypeLike) -> jax.Array:
    return (Q.values.astype(np.float32) * spread(Q.scales, Q.group_size, Q.shape[-1])).astype(dtype)


def checked_arrays(Q: QuantizedInt8) -> tuple[jax.Array, jax.Array]:
    """Values, and scales of f32 or f64, even if `jax.tree.map` has put others in `Q`."""
    checked = QuantizedInt8(Q.values, Q.scales, Q.group_size)
    scales = as_floats("scales", Q.scales)
    return checked.values, scales if scales.dtype == np.float64 else checked.scales


def _as_group_size(group_size: Any, name: str, shape: tuple[int, ...]) -> int:
    if not shape:
        raise ValueError(f"{name} must have at least one axis, got a scalar")
    if group_size is None:
        return max(shape[-1], 1)
    return as_size("group_size", group_size, 1, 2**63 - 1)


def _without_derivative(w: jax.Array) -> jax.Array:
    message = (
        "quantize_int8 has no derivative in w, since int8 values carry none. To train w, multiply "
        "by fake_quantize_int8(w); to leave it as it is, quantize jax.lax.stop_gradient(w)"
    )
    return without_derivative(message, w)


def quantize_int8(w: ArrayLike, group_size: int | None = 128) -> QuantizedInt8:
    """Weights `[..., out, in]` as INT8, with one f32 scale for each group along the last axis.

    `scale = max|w| / 127`, and `values = w / scale`, rounded half to even. The last group of a row
    may be short. A group of zeros gets a tiny scale, and one with a NaN or an infinity a NaN scale.
    It has no derivative, and raises if asked for one: train through `fake_quantize_int8`.

    Args:
        group_size: None is one group a row.

    >>> Q = quantize_int8([[0.0, 0.5, -2.0, 8.0]], group_size=2)
    >>> Q.values.tolist(), Q.scales.shape
    ([[0, 127, -32, 127]], (1, 2))
    """
    w = as_floats("w", w)
    group_size = _as_group_size(group_size, "w", w.shape)
    arrays = round_groups(
        _without_derivative(w.astype(np.float32) if w.dtype == np.float64 else w),
        jnp.float32(np.finfo(np.float32).max),  # So large a `k` leaves the scale to the limit.
        group=min(group_size, max(w.shape[-1], 1)),
        limit=127.0,
        floor=_LEAST_SCALE,
        dtype=np.dtype(np.int8),
    )
    return QuantizedInt8.tree_unflatten(group_size, arrays)


def fake_quantize_int8(w: ArrayLike, group_size: int | None = 128) -> jax.Array:
    """`quantize_int8(w).dequantize()` in `w`'s dtype, with the derivative of `w` itself.

    >>> jax.grad(lambda w: fake_quantize_int8(w).sum())(jnp.array([0.3, -1.0])).tolist()
    [1.0, 1.0]
    """
    w = as_floats("w", w)
    return with_slope(quantize_int8(lax.stop_gradient(w), group_size).dequantize(w.dtype), w, 1)
