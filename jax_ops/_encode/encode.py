"""The primitive from counts to a spike train. Unless it `checks` them, they saturate."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._bits.pack import pack_reference
from jax_ops._bridge import call
from jax_ops._encode.coding import Coding
from jax_ops._primitive import Op
from jax_ops._require import within
from jax_ops._rules import aval_like
from jax_ops._sharding.batch import Batch


def _abstract(counts: Any, *, coding: Coding, steps: int, packed: bool, **_: Any) -> Any:
    shape = coding.train_shape(counts.shape, steps, packed)
    return aval_like(counts, shape, np.uint32 if packed else np.int8)


def _native(
    platform: str, counts: jax.Array, *, coding: Coding, steps: int, packed: bool, checks: bool
) -> Any:
    train = _abstract(jax.typeof(counts), coding=coding, steps=steps, packed=packed)
    low, high = coding.range(steps)
    attributes = coding.attributes() | {"steps": steps, "low": low, "high": high}
    return call("encode_spikes" + "_checked" * checks, [counts], train, **attributes)


def reference(
    counts: jax.Array, *, coding: Coding, steps: int, packed: bool, checks: bool
) -> jax.Array:
    if checks:
        rule = f'give more than {steps} steps, or overflow="saturate"'
        counts = jnp.asarray(within("counts", counts, *coding.range(steps), rule))
    counts = jnp.clip(counts.astype(np.int32), *coding.range(steps))
    step = jnp.arange(steps, dtype=np.uint32).reshape(-1, *[1] * counts.ndim)
    size = jnp.abs(counts).astype(np.uint32)
    if coding.is_twos_complement:
        train = counts >> jnp.minimum(steps - 1 - step, 31).astype(np.int32) & 1
    else:
        fires = step < size if coding.is_unary else size >> (steps - 1 - step) & 1
        train = jnp.sign(counts) * fires.astype(np.int32)
    if not packed:
        return train.astype(np.int8)

    return pack_reference(jnp.stack([train, -train], axis=1) if coding.is_signed else train)


def _split(counts: Any, *, coding: Coding, packed: bool, **_: Any) -> Batch:
    return Batch.of(counts.ndim - packed, [0], [coding.axes_before_counts(packed)])


encode = Op(
    "encode_spikes",
    abstract=_abstract,
    native=_native,
    reference=reference,
    split=_split,
)
