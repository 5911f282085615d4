"""Takes in what users pass as arrays, without changing a value unnoticed."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

AnyArray = jax.Array | np.ndarray

# Kernels index an axis with int32.
MAX_AXIS = 2**31 - 1
# From this size, compiling a reduction on the device is worth sparing a copy to the host.
_REDUCE_IN_PLACE_FROM = 1 << 22


def as_array(name: str, value: Any) -> AnyArray:
    """A JAX array as it is, and anything else as a NumPy array of bools, integers or floats."""
    if isinstance(value, list | tuple) and any(is_traced(x) for x in jax.tree.leaves(value)):
        value = jnp.asarray(value)
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} must not be a masked array; use its filled() method")
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be an array, but is not: {error}") from None
    if not (array.dtype == bool or is_integer(array) or is_float(array)):
        got = type(value).__name__ if array.dtype == object else f"dtype {array.dtype}"
        raise TypeError(f"{name} must be an array of bools, integers or floats, got {got}")
    if array.dtype.kind == "V" and is_integer(array):  # Kernels take none of less than a byte.
        return array.astype(np.int8)
    if isinstance(array, np.ndarray) and not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    return array


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_integer(array: AnyArray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer)


def is_float(array: AnyArray) -> bool:
    """Whether it is f16, bf16, f32 or f64."""
    return jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize in (2, 4, 8)


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """The type that kernels add such values in: f64, f32 for other floats, and int32."""
    return real_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else np.dtype(np.int32)


def real_dtype(dtype: np.dtype) -> np.dtype:
    """The float that such values are computed in: f64 for f64, and otherwise f32."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def is_concrete(array: AnyArray) -> bool:
    """Whether its values can be read: they are not traced, nor partly in another process."""
    return isinstance(array, np.ndarray) or (not is_traced(array) and array.is_fully_addressable)


def concrete(array: AnyArray) -> np.ndarray | None:
    """The values on the host, if they can be read."""
    return np.asarray(array) if is_concrete(array) else None


def extremes(array: AnyArray) -> tuple[Any, Any]:
    """The least and the greatest of a concrete array that is not empty, as Python numbers."""
    if array.size < _REDUCE_IN_PLACE_FROM:
        array = np.asarray(array)
    with jax.ensure_compile_time_eval(), np.errstate(invalid="ignore"):
        return array.min().item(), array.max().item()


def check_range(name: str, array: AnyArray, low: float, high: float, rule: str) -> None:
    """Raises if a concrete value is NaN or outside `[low, high]`, and names the first."""
    if array.size == 0 or not is_concrete(array):
        return
    least, greatest = extremes(array)
    if low <= least and greatest <= high:
        return
    values = np.asarray(array, np.float64 if is_float(array) else None)
    place = np.unravel_index(np.argmin((low <= values) & (values <= high)), values.shape)
    where = f"{name}[{', '.join(map(str, place))}]" if place else name
    raise ValueError(f"{where} is {np.asarray(array)[place]!s}, but {rule}")


def check_positive(name: str, array: AnyArray, dtype: np.dtype) -> None:
    """Raises unless concrete values are positive and finite, also as the float `dtype`."""
    limits = np.finfo(dtype)
    check_range(name, array, float(limits.tiny), float(limits.max), "must be positive and finite")


def as_floats(name: str, value: Any) -> jax.Array:
    """Floats keep their dtype. Bools and integers become JAX's default float."""
    array = as_array(name, value)
    return to_jax(name, array, None if is_float(array) else float)


def as_integers(name: str, value: Any, unit: str | None = None) -> AnyArray:
    array = as_array(name, value)
    if is_integer(array):
        return array
    if array.size:
        in_unit = f" in {unit}," if unit else ""
        raise TypeError(f"{name} must be integers,{in_unit} got dtype {array.dtype}")
    return np.zeros(array.shape, np.int32)  # NumPy reads `[]` as floats.


def as_size(name: str, value: Any, low: int, high: int) -> int:
    """An option that must be a concrete integer."""
    try:
        size = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        size = None
    if size is None:
        raise TypeError(f"{name} must be a concrete integer, got {value!r}")
    if not low <= size <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {size}")
    return size


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def as_key(key: Any) -> jax.Array:
    """One random key, typed or raw."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not (shape == () if is_typed else dtype == np.uint32 and np.ndim(key) == 1):
        got = type(key).__name__ if dtype is None else f"{dtype} of shape {shape}"
        raise TypeError(f"key must be one key, such as jax.random.key(0), got {got}")
    return key


def as_interval(name: str, value: Any, dtype: np.dtype, may_be_open: bool = False) -> jax.Array:
    """`(low, high)` as an array. If it may be open, an end may be infinite or None."""
    is_pair = len(value) == 2 if isinstance(value, tuple | list) else np.shape(value) == (2,)
    if not is_pair:
        raise TypeError(f"{name} must be (low, high), got {value!r}")
    given = zip(value, (-np.inf, np.inf), strict=True)
    ends = [as_array(name, most if end is None and may_be_open else end) for end, most in given]
    if any(end.ndim for end in ends):
        raise ValueError(f"{name} must be two scalars, got shapes {[end.shape for end in ends]}")
    if not all(map(is_concrete, ends)):
        return jnp.stack([to_jax(name, end, dtype) for end in ends])
    low, high = map(float, ends)
    if not (low <= high and (may_be_open or high - low <= float(jnp.finfo(dtype).max))):
        kind = "numbers" if may_be_open else "finite"
        raise ValueError(f"{name} must be {kind} with low <= high, got ({low}, {high})")
    with np.errstate(over="ignore"):
        return jnp.asarray(np.array([low, high], dtype))


def to_jax(name: str, array: AnyArray, dtype: Any = None) -> jax.Array:
    """As a strongly typed JAX array of `dtype`, or of JAX's version of its own.

    A concrete integer that would wrap raises. A NumPy array is copied, since JAX on CPU may
    otherwise see later changes to it.
    """
    dtype = jax.dtypes.canonicalize_dtype(array.dtype if dtype is None else dtype)
    if isinstance(array, jax.Array) and array.dtype == dtype and not array.weak_type:
        return array
    if jnp.issubdtype(dtype, jnp.integer) and not np.can_cast(array.dtype, dtype):
        check_range(name, array, np.iinfo(dtype).min, np.iinfo(dtype).max, f"must fit {dtype}")
    return jnp.asarray(np.array(array, dtype) if isinstance(array, np.ndarray) else array, dtype)
