"""Takes in what users pass as arrays, without changing a value unnoticed."""

import math
import operator
from numbers import Number
from typing import Any, ClassVar
from weakref import finalize

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._jax import Tracer, eagerly

AnyArray = jax.Array | np.ndarray

# Kernels index an axis with int32.
MAX_AXIS = 2**31 - 1
# From this size, compiling a reduction on the device is worth sparing a copy to the host.
_REDUCE_IN_PLACE_FROM = 1 << 27
# Below this one, a JAX array may keep that copy.
_COPY_IS_KEPT_BELOW = 1 << 22
# By the identity of a living JAX array.
_EXTREMES: dict[int, tuple[Any, Any]] = {}
# Brian2, Pint, Astropy, quantities, brainunit and unyt. NumPy would strip their units.
_WITH_UNITS = {"Quantity", "VariableView", "unyt_array"}

NO_GRADIENT = (
    "is of dtype float0, since it is the gradient of integers. Differentiate and optimize the "
    "weights alone, and put them on a matrix with W.with_data(weights) or "
    "W.with_data(gradient.data)"
)


class NotAnArray:
    """Stands for an array. NumPy would take it for one object, which is never equal to a number."""

    # The method that gives the array.
    _densifier: ClassVar[str]
    # Makes NumPy leave `s @ W` to the class.
    __array_ufunc__ = None
    __hash__ = object.__hash__

    def _refusal(self) -> TypeError:
        return TypeError(f"a {type(self).__name__} is not an array; its {self._densifier} is")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise self._refusal()

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Number | np.generic | AnyArray) or is_traced(other):
            raise self._refusal()
        return NotImplemented


def _is_item(value: Any) -> bool:
    return not isinstance(value, list | tuple)


def as_array(name: str, value: Any) -> AnyArray:
    """A JAX array as it is, and anything else as a NumPy array of bools, integers or floats."""
    is_list = isinstance(value, list | tuple)
    kinds = set(map(type, jax.tree.leaves(value, _is_item))) if is_list else {type(value)}
    if any(base.__name__ in _WITH_UNITS for kind in kinds for base in kind.__mro__):
        raise TypeError(
            f"{name} must be plain numbers, but has a unit. Divide by the unit that is meant: "
            "times are in ms, and rates in Hz"
        )
    if is_list and any(issubclass(kind, Tracer) for kind in kinds):
        value = jnp.asarray(value)
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} must not be a masked array; use its filled() method")
    try:
        is_kept = isinstance(value, jax.Array)
        array = value if is_kept else np.asarray(None if isinstance(value, NotAnArray) else value)
    except ValueError as error:
        raise ValueError(f"{name} must be an array, but is not: {error}") from None
    if array.dtype == jax.dtypes.float0:
        raise TypeError(f"{name} {NO_GRADIENT}")
    if jnp.issubdtype(array.dtype, jnp.floating) and not is_float(array):
        raise TypeError(
            f"{name} has dtype {array.dtype}, but kernels take floats of 16, 32 or 64 bits alone; "
            "cast it, for example with astype(jnp.bfloat16)"
        )
    is_number = array.dtype == bool or is_integer(array) or is_float(array)
    if not is_number or array.dtype.kind == "m":
        got = type(value).__name__ if array.dtype == object else f"dtype {array.dtype}"
        raise TypeError(f"{name} must be an array of bools, integers or floats, got {got}")
    if array.dtype.kind == "V" and is_integer(array):  # Kernels take none of less than a byte.
        return array.astype(np.int8)
    if isinstance(array, np.ndarray) and not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    return array


def is_traced(value: Any) -> bool:
    return isinstance(value, Tracer)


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
    return isinstance(array, np.ndarray) or (
        not is_traced(array) and (array.is_fully_addressable or array.is_fully_replicated)
    )


def concrete(array: AnyArray) -> np.ndarray | None:
    """The values on the host, if they can be read."""
    return np.asarray(array) if is_concrete(array) else None


def extremes(array: AnyArray) -> tuple[Any, Any]:
    """The least and the greatest of a concrete array that is not empty, as Python numbers."""
    if known := _EXTREMES.get(id(array)):
        return known
    with eagerly(), np.errstate(invalid="ignore"):
        if isinstance(array, np.ndarray) or array.size < _COPY_IS_KEPT_BELOW:
            array = np.asarray(array)
        elif array.size < _REDUCE_IN_PLACE_FROM:
            array = np.asarray(jax.device_put(array, may_alias=False))
        elif is_float(array) and has_nan(array):
            return math.nan, math.nan
        return array.min().item(), array.max().item()


def has_nan(array: Any, axis: int | None = None) -> Any:
    """XLA's `max` loses a NaN on CPU, and its `isnan(array).any()` takes memory."""
    with np.errstate(over="ignore"):
        total = abs(array).sum(axis)
    return total != total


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


def is_within(array: AnyArray, low: float, high: float) -> jax.Array:
    """Whether each value is in `[low, high]`, whose ends need not fit its dtype."""
    array = jnp.asarray(array)
    if is_float(array):
        array = array.astype(real_dtype(array.dtype))
        most = float(np.finfo(array.dtype).max)
        low, high = (end if np.isinf(end) else min(max(end, -most), most) for end in (low, high))
    else:
        array = array.astype(np.int8) if array.dtype == bool else array
        limits = np.iinfo(array.dtype)
        low, high = math.ceil(max(low, limits.min)), math.floor(min(high, limits.max))
        if low > high:
            return jnp.zeros(array.shape, bool)
    return (array >= array.dtype.type(low)) & (array <= array.dtype.type(high))


def nan_unless(is_valid: Any, values: Any) -> jax.Array:
    """Float values, and their derivatives, with NaN where they are not valid.

    The NaN is 0 / 0 and no constant, which `jax_debug_nans` would stop at for valid values too.
    """
    flags = jnp.asarray(is_valid).astype(jnp.result_type(values))
    with jax.numpy_rank_promotion("allow"):
        return values * (flags / flags)


def positive_range(dtype: np.dtype) -> tuple[float, float, str]:
    """The arguments of `check_range` for what must be positive and finite, also as `dtype`."""
    limits = np.finfo(dtype)
    return float(limits.tiny), float(limits.max), "must be positive and finite"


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
    """`(low, high)` as an array. If it may be open, an end may be infinite or None.

    Traced ends that would raise become NaN.
    """
    is_pair = len(value) == 2 if isinstance(value, tuple | list) else np.shape(value) == (2,)
    if not is_pair:
        raise TypeError(f"{name} must be (low, high), got {value!r}")
    given = zip(value, (-np.inf, np.inf), strict=True)
    ends = [as_array(name, most if end is None and may_be_open else end) for end, most in given]
    if any(end.ndim for end in ends):
        raise ValueError(f"{name} must be two scalars, got shapes {[end.shape for end in ends]}")
    if not all(map(is_concrete, ends)):
        pair = jnp.stack([to_jax(name, end, dtype) for end in ends])
        is_ordered = pair[0] <= pair[1]
        return nan_unless(
            is_ordered if may_be_open else is_ordered & jnp.isfinite(pair[1] - pair[0]), pair
        )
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
    if isinstance(array, np.ndarray):
        # Unlike `jnp.asarray`, this compiles nothing for a new shape.
        return jax.device_put(np.array(array, dtype))
    return jnp.asarray(array, dtype)


def to_jax_with_extremes(name: str, array: AnyArray, dtype: Any = None) -> jax.Array:
    """`to_jax`, for a large array whose checks would otherwise each copy it back to the host."""
    result = to_jax(name, array, dtype)
    # NumPy is slow with halves.
    is_quick = isinstance(array, np.ndarray) and (is_integer(array) or array.itemsize > 2)
    if is_quick and array.size >= _COPY_IS_KEPT_BELOW and not is_traced(result):
        with np.errstate(over="ignore"):
            _EXTREMES[id(result)] = tuple(np.array(extremes(array)).astype(result.dtype).tolist())
        finalize(result, _EXTREMES.pop, id(result))
    return result


def with_new_empties(tree: Any) -> Any:
    """The compiler of jax 0.11 crashes if an empty operand of a `shard_map` is used."""
    return jax.tree.map(lambda x: x if jnp.size(x) else jnp.zeros_like(x), tree)
