"""The three arrays of a compressed matrix: their checks, and what they say of each entry."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import (
    MAX_AXIS,
    AnyArray,
    as_array,
    as_integers,
    check_range,
    concrete,
    is_concrete,
    is_float,
    is_traced,
    nan_unless,
    to_jax,
    to_jax_with_extremes,
)
from jax_ops._require import require

Shape = tuple[int, int]
Arrays = tuple[jax.Array, jax.Array, jax.Array]

UNSOUND = (
    "indptr must not fall, and must stay from 0 to the number of entries. To change a matrix's "
    "weights alone, use with_data"
)


def as_shape(shape: Any) -> Shape:
    try:
        rows, columns = map(operator.index, shape)
    except (TypeError, ValueError):
        raise TypeError(f"shape must be two concrete integers, got {shape!r}") from None
    if not (0 <= rows <= MAX_AXIS and 0 <= columns <= MAX_AXIS):
        raise ValueError(f"shape must be two sizes from 0 to {MAX_AXIS}, got {(rows, columns)}")
    return rows, columns


def _as_list(name: str, value: Any) -> AnyArray:
    array = as_integers(name, value)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one axis, got shape {array.shape}")
    return array


def as_indices(name: str, value: Any, size: int) -> AnyArray:
    """As int32. A concrete index outside `[0, size)` raises; a traced one stays outside."""
    array = _as_list(name, value)
    check_range(name, array, 0, size - 1, f"must be at least 0 and below {size}")
    if is_traced(array) and not np.can_cast(array.dtype, np.int32):
        array = jnp.where((array >= 0) & (array <= MAX_AXIS), array.astype(np.int32), -1)
    return array if array.dtype == np.int32 else array.astype(np.int32)


def offset_dtype(entries: int) -> type[np.signedinteger]:
    """The narrowest type of `indptr` for this many entries."""
    if entries <= MAX_AXIS:
        return np.int32
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(
            f"{entries} entries need a 64-bit indptr: call "
            "jax.config.update('jax_enable_x64', True) first"
        )
    return np.int64


def as_weights(value: Any, entries: int) -> AnyArray:
    """Checks weights, which `weights_to_jax` then converts."""
    data = as_array("data", value)
    if data.shape not in ((), (1,), (entries,)):
        raise ValueError(
            f"data must have shape ({entries},), or () or (1,) for one shared weight, "
            f"got {data.shape}"
        )
    return data


def weights_to_jax(data: AnyArray) -> jax.Array:
    """Floats and int8 stay as they are. Bools become int8, and other integers int32."""
    if is_float(data) or data.dtype == np.int8:
        return to_jax_with_extremes("data", data)
    is_scalar = getattr(data, "weak_type", False)
    if is_traced(data) and not (np.can_cast(data.dtype, np.int32) or is_scalar):
        raise TypeError(f"traced integer data must fit int32, got dtype {data.dtype}; cast it")
    return to_jax("data", data, np.int8 if data.dtype == bool else np.int32)


def checked(data: Any, indices: Any, indptr: Any, shape: Shape) -> Arrays:
    """The arrays of a row-compressed matrix, in the kernels' types. Checks concrete values.

    A traced `indptr` that falls or leaves the entries is made unsound, which kernels see at once.
    """
    indices, indptr = _as_list("indices", indices), _as_list("indptr", indptr)
    entries = indices.shape[0]
    offsets = np.int64 if indptr.dtype.itemsize == 8 else np.int32
    offsets = np.promote_types(offsets, offset_dtype(entries)).type
    data = as_weights(data, entries)
    check_indptr(indptr, shape[0], entries)
    indices = as_indices("indices", indices, shape[1])
    data, converted = weights_to_jax(data), to_jax("indptr", indptr, offsets)
    if is_traced(indptr):
        is_valid = is_sound(converted, entries) & jnp.all(converted[:-1] <= converted[1:])
        converted = jnp.where(is_valid, converted, -1)
        if not is_float(data):
            converted = require(is_valid, UNSOUND, converted)
    return data, to_jax("indices", indices), converted


def is_sound(indptr: AnyArray, entries: int) -> Any:
    """Whether its ends are in order, and within the entries. Those that it leaves out are padding.

    Results of a matrix that is not sound are NaN, or an error.
    """
    first, last = indptr[0], indptr[-1]
    return (first >= 0) & (first <= last) & (last <= min(entries, np.iinfo(indptr.dtype).max))


def if_sound(indptr: jax.Array, entries: int, result: jax.Array) -> jax.Array:
    """For results that plain JAX computes."""
    if is_concrete(indptr):
        return require(is_sound(np.asarray(indptr), entries), UNSOUND, result)
    holds = is_sound(indptr, entries)
    return nan_unless(holds, result) if is_float(result) else require(holds, UNSOUND, result)


def check_indptr(indptr: AnyArray, rows: int, entries: int) -> None:
    if indptr.shape != (rows + 1,):
        raise ValueError(f"indptr must have shape ({rows + 1},), got {indptr.shape}")
    if (values := concrete(indptr)) is None:
        return
    check_range("indptr", values, 0, entries, f"must be from 0 to the {entries} entries")
    if values[0] != 0:
        raise ValueError(f"indptr[0] is {values[0]}, but must be 0")
    if (falls := values[1:] < values[:-1]).any():
        i = int(np.argmax(falls)) + 1
        raise ValueError(f"indptr[{i}] is {values[i]}, but must not fall from {values[i - 1]}")
    if values[-1] != entries:
        raise ValueError(f"indptr[{rows}] is {values[-1]}, but must count the {entries} entries")


def conformed(data: Any, indices: Any, indptr: Any, shape: Shape) -> Arrays:
    """A matrix's own arrays, checked again only if `jax.tree.map` or the like has changed them."""
    is_intact = (
        all(isinstance(array, jax.Array) for array in (data, indices, indptr))
        and (indices.ndim, indices.dtype) == (1, np.int32)
        and indptr.shape == (shape[0] + 1,)
        and indptr.dtype in (np.int32, np.int64)
        and data.shape in ((), (1,), indices.shape)
        and (is_float(data) or data.dtype in (np.int8, np.int32))
    )
    return (data, indices, indptr) if is_intact else checked(data, indices, indptr, shape)


def coordinates(indices: jax.Array, indptr: jax.Array, shape: Shape) -> tuple[jax.Array, jax.Array]:
    """Each entry's row and column. Both equal `shape` for an entry that is not in the matrix."""
    entries = jnp.arange(indices.shape[0], dtype=indptr.dtype)
    rows = jnp.searchsorted(indptr, entries, side="right") - 1
    inside = (rows >= 0) & (rows < shape[0]) & (indices >= 0) & (indices < shape[1])
    return jnp.where(inside, rows, shape[0]), jnp.where(inside, indices, shape[1])
