"""Checks that hold for traced values too, where no NaN can show that one has failed.

On a GPU the host must wait for such a check, which takes some microseconds and splits a CUDA graph.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._arrays import AnyArray, check_range, is_concrete, is_within, to_jax
from jax_ops._bridge import call_in_place
from jax_ops._primitive import Op
from jax_ops._sharding.batch import Batch


def require(holds: Any, message: str, array: jax.Array) -> jax.Array:
    """`array`, which is not had unless all of `holds` does. It must broadcast to its shape."""
    if isinstance(holds, bool | np.bool_) or is_concrete(holds):
        if not np.all(holds):
            raise ValueError(message)
        return array
    # XLA would drop the check if both sides could be the same constant.
    return jnp.where(_require(holds, message=message), array, (array == 0).astype(array.dtype))


def within(name: str, array: AnyArray, low: float, high: float, rule: str) -> AnyArray:
    """`check_range`, with an error at run time for traced values."""
    check_range(name, array, low, high, rule)
    if is_concrete(array) or not array.size:
        return array
    return require(
        is_within(array, low, high), f"{name} is out of range: {rule}", jnp.asarray(array)
    )


def narrowed(name: str, array: AnyArray, dtype: Any = None) -> jax.Array:
    """`to_jax`, where a traced integer that would wrap is an error too."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype if dtype is None else dtype)
    may_wrap = jnp.issubdtype(dtype, jnp.integer) and not np.can_cast(array.dtype, dtype)
    if may_wrap and not is_concrete(array):
        array = within(name, array, np.iinfo(dtype).min, np.iinfo(dtype).max, f"must fit {dtype}")
    return to_jax(name, array, dtype)


def _reference(holds: jax.Array, message: str) -> jax.Array:
    def fail(_: Any) -> None:
        raise ValueError(message)

    return lax.cond(holds.all(), lambda: holds, lambda: jax.pure_callback(fail, holds, holds))


def _refuse_export(holds: jax.Array, message: str) -> jax.Array:
    raise NotImplementedError(
        "an exported program can raise at run time only on CPU and CUDA, and this one must "
        f'("{message}"). Leave other platforms out, and use jax.jit on them'
    )


_require = Op(
    "require",
    abstract=lambda holds, message: holds,
    native=lambda _, holds, message: call_in_place("require", [], holds, message=message),
    reference=_reference,
    # An exported program cannot call back.
    exported_reference=_refuse_export,
    split=lambda holds, message: Batch.of(holds.ndim, [0]),
)
