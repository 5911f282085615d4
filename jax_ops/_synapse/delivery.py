"""`deliver_delayed`, for delays that are whole steps or lie between them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ops._arrays import (
    as_array,
    as_integers,
    check_range,
    is_float,
    is_traced,
    sum_dtype,
    to_jax,
)
from jax_ops._sparse.dense import as_entries, as_matrix
from jax_ops._sparse.matrix import CSC, CSR
from jax_ops._sparse.multiply import CheckedSpikes
from jax_ops._sparse.packed import PackedSpikes
from jax_ops._synapse.delay import Timing, deliver
from jax_ops._synapse.ring import as_ring
from jax_ops._synapse.taps import Taps

_UNROLLED_TAPS = 4


def deliver_delayed(
    ring: ArrayLike,
    step: ArrayLike,
    s: ArrayLike | PackedSpikes,
    W: CSR | ArrayLike,
    delays: ArrayLike | CSR,
    width: ArrayLike = 1.0,
) -> jax.Array:
    """`ring[(step + delays[e]) % slots, post[e]] += s[pre[e]] * W.data[e]`, for each entry e.

    In a `scan`, or where the ring is donated, this happens in its own buffer. `take_arrivals` reads
    the result. Dtypes promote as in `accumulate`.

    Args:
        ring: `[..., slots, targets]`, with the leading axes of `s`.
        step: One integer, or one for each vector of `s`.
        W: A `CSR`, or a dense array, all of whose values are entries.
        delays: In steps, from 0 to `slots - 1`: one for all, a matrix with `W`'s structure, or an
            array in the order of `W.data`. Narrow integers are fastest. Floats have derivatives.
        width: Above 0.5. A triangle of this half-width around its delay shares a spike among the
            slots, and the shares sum to 1. It may be traced, to be annealed.

    >>> W = CSR.fromdense([[2.0, 3.0]])
    >>> deliver_delayed(jnp.zeros((3, 2)), 0, [True], W, [1, 2]).tolist()
    [[0.0, 0.0], [2.0, 0.0], [0.0, 3.0]]
    >>> deliver_delayed(jnp.zeros((3, 2)), 0, [True], W, 0.25).tolist()
    [[1.5, 2.25], [0.5, 0.75], [0.0, 0.0]]
    """
    matrix, ring, width = as_matrix("W", W), as_ring(ring), as_array("width", width)
    delays = as_entries("delays", delays, matrix)
    given, most = delays if isinstance(delays, CSR | CSC) else None, ring.shape[-2] - 1
    steps = as_array("delays", given.data if given else delays)
    steps = steps if is_float(steps) and steps.size else as_integers("delays", steps, "steps")
    if not given:
        if steps.shape not in ((), (1,), (matrix.nnz,)):
            raise ValueError(
                f"delays must have shape ({matrix.nnz},), () or (1,), got {steps.shape}"
            )
        matrix._check_bare("delays", steps)
    check_range(
        "delays", steps, 0, most, f"must be from 0 to {most} for a ring of {most + 1} slots"
    )
    if width.ndim:
        raise ValueError(f"width must be one number, got shape {width.shape}")
    above_half = float(np.nextafter(np.float32(0.5), 1))
    check_range("width", width, above_half, 2**31, "must be above 0.5, and finite")
    if not (is_float(steps) or is_traced(width) or float(width) > 1):
        narrowest = np.min_scalar_type(most) if isinstance(steps, np.ndarray) else None
        steps = to_jax("delays", steps, narrowest)
        return deliver(ring, step, s, matrix, steps, given, Timing(0, most))

    if given:
        matrix._shares_structure("delays", given)
    dtype = CheckedSpikes.of("s", s, matrix.shape[0]).result_dtype(matrix.dtype, ring)
    dtype = jnp.result_type(dtype, float)
    real = sum_dtype(dtype)
    taps = Taps(to_jax("delays", steps, real), to_jax("width", width, real), 0, most)

    def add(tap: Any, ring: jax.Array) -> jax.Array:
        slots, shares = taps.at(tap)
        shared = matrix.with_data(matrix.data.astype(real) * shares)
        return deliver(ring, step, s, shared, slots, given, Timing(0, most))

    return _over_taps(add, ring.astype(real), width, most + 1).astype(dtype)


def _over_taps(add: Callable[..., jax.Array], ring: jax.Array, width: Any, slots: int) -> jax.Array:
    count = slots if is_traced(width) else min(math.ceil(2 * float(width)), slots)
    if count <= _UNROLLED_TAPS:
        for tap in range(count):
            ring = add(tap, ring)
        return ring

    # A gradient works out the shares again, where it would save them for each tap of each step.
    @partial(jax.checkpoint, prevent_cse=False)
    def add_if_needed(ring: jax.Array, tap: jax.Array) -> tuple[jax.Array, None]:
        is_beyond = tap >= jnp.maximum(2 * width, 1)
        return lax.cond(is_beyond, lambda _, ring: ring, add, tap, ring), None

    return lax.scan(add_if_needed, ring, jnp.arange(count, dtype=ring.dtype))[0]
