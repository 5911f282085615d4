"""Between spike counts and spike trains."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ops._arrays import (
    AnyArray,
    as_array,
    as_flag,
    as_size,
    check_range,
    is_concrete,
    is_float,
    to_jax,
)
from jax_ops._bits.pack import WORD
from jax_ops._encode.coding import MOST_STEPS, Coding, as_coding
from jax_ops._encode.counts import MOST_COUNT, as_counts
from jax_ops._encode.decode import decode
from jax_ops._encode.encode import encode
from jax_ops._jax import eagerly
from jax_ops._require import require, within

_MOST_TRAIN_ELEMENTS = 2**37


def steps_needed(counts: ArrayLike, coding: str) -> jax.Array:
    """How many steps `encode_spikes` takes for the largest count, as an int32 scalar.

    >>> int(steps_needed([2, -5], "ternary")), int(steps_needed([2, -5], "twos_complement"))
    (5, 4)
    """
    return _steps_needed(as_array("counts", counts), as_coding(coding))


def _steps_needed(given: AnyArray, coding: Coding) -> jax.Array:
    if not coding.takes_negative_counts:
        given = within("counts", given, 0, MOST_COUNT, f"{coding.name} takes no negative count")
    counts = as_counts(given)
    largest = counts.max(initial=0).astype(np.uint32)
    if coding.takes_negative_counts:
        largest = jnp.maximum(largest, -counts.min(initial=0).astype(np.int32).astype(np.uint32))
    steps = jnp.minimum(largest, MOST_COUNT) if coding.is_unary else WORD - lax.clz(largest)
    return jnp.maximum(steps, 1).astype(np.int32) + int(coding.is_twos_complement)


def as_steps(steps: Any, step_elements: int) -> int:
    """The length of a train that has this many elements in each step."""
    steps = as_size("steps", steps, 1, MOST_STEPS)
    if steps * step_elements > _MOST_TRAIN_ELEMENTS:
        raise ValueError(
            f"a train may have at most {_MOST_TRAIN_ELEMENTS} elements, got {steps} steps of "
            f"{step_elements}"
        )
    return steps


def encode_spikes(
    counts: ArrayLike,
    coding: str,
    steps: int | None = None,
    *,
    packed: bool = False,
    overflow: str = "raise",
) -> jax.Array:
    """The spike train of integer counts: int8, of shape `[steps, *counts.shape]`.

    Args:
        coding: "binary" or "ternary" fire in the first `|count|` steps. "bitwise",
            "signed_bitwise" and "twos_complement" send bits, the most significant first. "binary"
            and "bitwise" take no negative count.
        steps: Defaults to `steps_needed`, for which the counts must be concrete.
        packed: Whether to pack the last axis into uint32, the least significant bit first.
            "ternary" and "signed_bitwise" then have an axis of 2 after the steps, for positive and
            for negative spikes.
        overflow: What a count does that the steps cannot hold: "raise", at run time if it is
            traced, or "saturate", which spares a GPU the wait for that check.

    >>> encode_spikes(-5, "signed_bitwise").tolist()
    [-1, 0, -1]
    """
    scheme, packed, given = as_coding(coding), as_flag("packed", packed), as_array("counts", counts)
    if not isinstance(overflow, str) or overflow not in ("raise", "saturate"):
        raise ValueError(f"overflow must be 'raise' or 'saturate', got {overflow!r}")
    counts = as_counts(given, saturates := overflow == "saturate")
    if packed and counts.ndim == 0:
        raise ValueError("counts must have at least one axis to be packed, got a scalar")
    length: Any = steps
    if steps is None:
        if not is_concrete(given):
            raise TypeError("steps must be given where the counts are traced, since it is a shape")
        with eagerly():
            least = None if scheme.takes_negative_counts else 0
            kept = as_counts(given, saturates).clip(least) if saturates else given
            length = int(_steps_needed(kept, scheme))
    length = as_steps(length, math.prod(scheme.train_shape(counts.shape, 1, packed)))
    low, high = scheme.range(length)
    if steps is not None and not saturates:
        check_range("counts", given, low, high, f"{length} steps of {coding} hold {low} to {high}")
    checks = not (saturates or is_concrete(given) or _holds_only(given.dtype, low, high))
    return encode(counts, coding=scheme, steps=length, packed=packed, checks=checks)


def _holds_only(dtype: np.dtype, low: int, high: int) -> bool:
    if not jnp.issubdtype(dtype, jnp.integer):
        return high >= 1
    return low <= np.iinfo(dtype).min and np.iinfo(dtype).max <= high


def decode_spikes(train: ArrayLike, coding: str, width: int | None = None) -> jax.Array:
    """The int32 counts of a train from `encode_spikes`. A count beyond int32 raises.

    Args:
        width: The length of the counts' last axis, which a packed (uint32) train needs.

    >>> int(decode_spikes([1, 0, 1, 1], "twos_complement"))
    -5
    """
    scheme, train = as_coding(coding), as_array("train", train)
    if is_float(train):
        raise TypeError(f"train must hold bools or integers, got dtype {train.dtype}")
    if train.ndim == 0 or not 1 <= len(train) <= MOST_STEPS:
        raise ValueError(f"train must have 1 to {MOST_STEPS} steps first, got shape {train.shape}")
    if width is not None:
        width = as_size("width", width, 0, 2**63 - 1)

    if train.dtype != np.uint32:
        if width is not None and train.shape[1:][-1:] != (width,):
            raise ValueError(
                f"train must be packed uint32 or {width} wide, got shape {train.shape}"
            )
        low = -int(scheme.is_signed)
        check_range("train", train, low, 1, f"the spikes of {coding} are {low} to 1")
        checks = train.dtype != bool and not is_concrete(train)
        if checks and train.dtype != np.int8:
            train = train.clip(max(np.iinfo(train.dtype).min, -128), 127)  # So that none wraps.
        return _decoded(to_jax("train", train, np.int8), scheme, width=None, checks=checks)

    if width is None:
        raise TypeError("width must be given for a packed (uint32) train")
    rows = train.shape[scheme.axes_before_counts(packed=True) : -1]
    expected = scheme.train_shape((*rows, width), len(train), packed=True)
    if train.shape != expected:
        raise ValueError(f"train must have shape {expected} for width {width}, got {train.shape}")
    return _decoded(to_jax("train", train), scheme, width=width, checks=False)


def _decoded(train: jax.Array, coding: Coding, **options: Any) -> jax.Array:
    if coding.is_unary or len(train) - coding.is_twos_complement < WORD:
        return decode(train, coding=coding, **options)
    # The kernels saturate, so the high part of a count shows whether the whole fits.
    high = decode(train[:-16], coding=coding, **options)
    low = decode(train[-16:], coding=replace(coding, is_twos_complement=False), **options)
    fits = (high >= -(2**15) + (low < 0)) & (high < 2**15 + (low < 0))
    return require(fits, f"train holds a {coding.name} count beyond int32", (high << 16) + low)
