"""The primitive from a spike train to counts. `width` is None for a plain train, whose spikes
it may have to check.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._bits.pack import unpack_reference
from jax_ops._bridge import call
from jax_ops._encode.coding import Coding
from jax_ops._primitive import Op
from jax_ops._require import within
from jax_ops._rules import aval_like
from jax_ops._sharding.batch import Batch


def _abstract(train: Any, *, coding: Coding, width: int | None, **_: Any) -> Any:
    shape = train.shape[coding.axes_before_counts(width is not None) :]
    return aval_like(train, shape if width is None else (*shape[:-1], width), np.int32)


def _native(
    platform: str, train: jax.Array, *, coding: Coding, width: int | None, checks: bool
) -> Any:
    counts = _abstract(jax.typeof(train), coding=coding, width=width)
    return call(
        "decode_spikes" + "_checked" * checks,
        [train],
        counts,
        steps=len(train),
        **coding.attributes(),
    )


def reference(train: jax.Array, *, coding: Coding, width: int | None, checks: bool) -> jax.Array:
    if checks:
        low = -int(coding.is_signed)
        train = jnp.asarray(within("train", train, low, 1, f"spikes must be from {low} to 1"))
    if width is not None:
        train = unpack_reference(train, n=width).astype(np.int8)
        train = train[:, 0] - train[:, 1] if coding.is_signed else train
    if coding.is_unary:
        return train.sum(axis=0, dtype=np.int32)

    def append(counts: jax.Array, spikes: jax.Array) -> tuple[jax.Array, None]:
        # 2 c + s fits int32 where c + min(s, 0) fits 31 bits. The clip keeps that from wrapping.
        half = jnp.clip(counts, -(2**30) - 1, 2**30 + 1) + jnp.minimum(spikes, 0)
        exact = jnp.where(half < -(2**30), -(2**31), 2 * counts + spikes)
        return jnp.where(half >= 2**30, 2**31 - 1, exact), None

    first = train[0].astype(np.int32)
    return lax.scan(append, -first if coding.is_twos_complement else first, train[1:])[0]


def _split(train: Any, *, coding: Coding, width: int | None, **_: Any) -> Batch:
    first = coding.axes_before_counts(packed := width is not None)
    return Batch.of(train.ndim - first - packed, [first])


decode = Op(
    "decode_spikes",
    abstract=_abstract,
    native=_native,
    reference=reference,
    split=_split,
)
