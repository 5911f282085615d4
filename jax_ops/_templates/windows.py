"""The primitives: moments, by segment, of windows of rows.

Both take `data` `[rows, width]`, and each window's segment, which is -1 to drop it. These may
follow, or else be empty:

- `starts`, each window's first row. Without it, window `i` is row `i`.
- `channels`, `[segments, columns]`, with -1 for a column of zeros. Without it, all are taken.
- `taps`, `[windows, TAPS]`, a filter around each row, which must sum to 1.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._arrays import MAX_AXIS, real_dtype
from jax_ops._bridge import call, unfused
from jax_ops._primitive import Op
from jax_ops._rules import Axes, aval_like, stacked
from jax_ops._sharding.batch import Batch

# On a GPU: the values that are summed side by side, and the windows that a thread takes.
_PARALLEL_VALUES, _CHUNKS = 2**21, (32, 2**14)


def _segment_sum(values: jax.Array, ids: jax.Array, segments: int) -> jax.Array:
    return jax.ops.segment_sum(values, jnp.where(ids < 0, segments, ids), segments)


def _of_own_segment(values: jax.Array, ids: jax.Array) -> jax.Array:
    return values.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _divisor(count: jax.Array, real: np.dtype) -> jax.Array:
    return jnp.maximum(count, 1).astype(real)[:, None]


def _abstract(
    data: Any, ids: Any, _: Any, channels: Any, __: Any, *, segments: int, length: int
) -> list[Any]:
    features = length * (channels.shape[1] or data.shape[1])
    values = aval_like(ids, (segments, features), real_dtype(data.dtype))
    return [aval_like(ids, (segments,), np.int32), values, values, values]


def _native(platform: str, *operands: jax.Array, segments: int, length: int) -> list[jax.Array]:
    """Results are the count, the mean, its remainder and m2."""
    data, ids, starts, channels, taps = operands
    _, values, *_ = _abstract(*map(jax.typeof, operands), segments=segments, length=length)
    order, features = jnp.arange(len(ids), dtype=np.int32), values.shape[1]
    chunk = int(np.clip(len(ids) * features // _PARALLEL_VALUES // 8 * 8, *_CHUNKS))
    if platform == "cuda":
        # XLA has a radix sort for unsigned keys, which is stable, and quicker for narrow ones.
        keys = jnp.where(ids < 0, segments, ids).astype(np.min_scalar_type(segments))
        keys, order = lax.sort_key_val(keys, order)
        ids, edges = keys.astype(np.int32), jnp.arange(segments + 1, dtype=keys.dtype)
        offsets = jnp.searchsorted(keys, edges, method="scan_unrolled").astype(np.int32)
        count, scratch = jnp.diff(offsets), (-(-len(ids) // chunk), 4, features)
        starts, taps = (x[order] if len(x) else x for x in (starts, taps))
    else:
        count, offsets, scratch = _segment_sum(jnp.ones_like(ids), ids, segments), None, (0, 0, 0)
    *results, _ = call(
        "moments",
        [*unfused(platform, data), ids, starts if len(starts) else order, channels, taps, offsets],
        [values] * 3 + [jax.ShapeDtypeStruct(scratch, values.dtype)],
        segments=segments,
        length=length,
        chunk=chunk,
    )
    return [count, *results]


def _gathered(*operands: jax.Array, length: int) -> jax.Array:
    """The windows themselves, as `[windows, features]`. Dropped ones are zero."""
    data, ids, starts, channels, taps = operands
    real, is_kept = real_dtype(data.dtype), (ids >= 0)[:, None]
    if not len(starts):
        return jnp.where(is_kept, data.astype(real), 0)
    reach = taps.shape[1] // 2
    rows = starts[:, None] + jnp.arange(-reach, length + reach)[None]
    if channels.size:
        values = data.at[rows[..., None], channels[ids][:, None]].get(
            mode="fill", fill_value=0, wrap_negative_indices=False
        )
    else:
        values = data.at[rows].get(mode="clip")
    values = jnp.where(is_kept[..., None], values.astype(real), 0)
    if taps.size:
        centre = values[:, reach : reach + length]
        steps = [
            w[:, None, None] * (values[:, k : k + length] - centre) for k, w in enumerate(taps.T)
        ]
        values = centre + sum(steps)
    return values.reshape(len(ids), -1)


def reference(*operands: jax.Array, segments: int, length: int) -> list[jax.Array]:
    """Two passes, the second of which also corrects the mean."""
    values, ids = _gathered(*operands, length=length), operands[1]
    count = _segment_sum(jnp.ones_like(ids), ids, segments)
    divisor = _divisor(count, values.dtype)
    rough = _segment_sum(values, ids, segments) / divisor
    deviations = values - _of_own_segment(rough, ids)
    shift = _segment_sum(deviations, ids, segments) / divisor
    m2 = _segment_sum((deviations - _of_own_segment(shift, ids)) ** 2, ids, segments)
    mean = rough + shift
    return [count, mean, shift - (mean - rough), m2]


# With n windows x, d mean = mean(dx), and d m2 = 2 n mean((x - mean) dx).
def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[Any], results: Any, **sizes: int
) -> list[Any]:
    moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
    if not moving:
        return [None] * 4

    def gathered(*some: jax.Array) -> jax.Array:
        every = dict(enumerate(operands)) | dict(zip(moving, some, strict=True))
        return _gathered(*every.values(), length=sizes["length"])

    x, dx = jax.jvp(gathered, [operands[i] for i in moving], [tangents[i] for i in moving])
    (count, mean, remainder, _), ids, segments = results, operands[1], sizes["segments"]
    deviations = x - _of_own_segment(mean, ids) - _of_own_segment(remainder, ids)
    d_m2 = 2 * _divisor(count, x.dtype) * _means(deviations * dx, ids, segments=segments)
    return [None, _means(dx, ids, segments=segments), None, d_m2]


def _joined_ids(ids: jax.Array, segments: int) -> jax.Array:
    """Gives each member of a batch its own segments."""
    firsts = jnp.arange(len(ids), dtype=np.int32)[:, None] * segments
    return jnp.where(ids < 0, -1, ids + firsts).ravel()


def _can_join(operands: Sequence[jax.Array], axes: Axes, segments: int) -> bool:
    size = len(operands[axes.index(0)])
    lengths = [x.shape[axis == 0] for x, axis in zip(operands[:2], axes, strict=False)]
    return 0 < size * max(segments, *lengths) <= MAX_AXIS


def _rows(array: jax.Array) -> jax.Array:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def _join(operands: Sequence[jax.Array], axes: Axes, *, segments: int, length: int) -> Any:
    if not _can_join(operands, axes, segments):
        return None
    data, ids, starts, channels, taps = stacked(operands, axes)
    size, rows = data.shape[:2]
    if axes[0] is None and not starts.size:
        starts = jnp.broadcast_to(jnp.arange(rows, dtype=np.int32), (size, rows))
    if axes[0] is not None:
        starts += jnp.arange(size, dtype=np.int32)[:, None] * rows
    results = window_moments(
        operands[0] if axes[0] is None else _rows(data),
        _joined_ids(ids, segments),
        *map(_rows, (starts, channels, taps)),
        segments=size * segments,
        length=length,
    )
    return [x.reshape(size, segments, *x.shape[1:]) for x in results]


def _combine(total: Callable[..., Any], results: list[jax.Array], *_: jax.Array) -> list[jax.Array]:
    """Chan's formula over all devices at once, about a rough mean that is then corrected."""
    count, mean, remainder, m2 = results
    weight, everyone = count.astype(mean.dtype)[:, None], total(count)
    share = weight / _divisor(everyone, mean.dtype)
    rough = total(share * mean)
    distance = (mean - rough) + remainder
    shift = total(share * distance)
    mean, m2 = rough + shift, total(m2 + weight * (distance - shift) * (distance - shift))
    return [everyone, mean, lax.stop_gradient(shift - (mean - rough)), m2]


def _split(data: Any, ids: Any, starts: Any, channels: Any, taps: Any, **_: int) -> Batch:
    has_windows = not starts.size, True, starts.size, False, taps.size
    return Batch.of(1, [0 if has else None for has in has_windows], [None] * 4, _combine)


window_moments = Op(
    "window_moments",
    abstract=_abstract,
    native=_native,
    reference=reference,
    jvp=_jvp,
    join=_join,
    split=_split,
    multiple_results=True,
)


def of_rows(data: jax.Array, ids: jax.Array) -> tuple[jax.Array, ...]:
    """The operands that make each row a window."""
    nothing = jnp.zeros((0, 0), np.int32)
    return data, ids, nothing.ravel(), nothing, nothing.astype(real_dtype(data.dtype))


def _transpose_means(cotangent: jax.Array, _: Any, ids: jax.Array, *, segments: int) -> list[Any]:
    count = _segment_sum(jnp.ones_like(ids), ids, segments)
    return [_of_own_segment(cotangent / _divisor(count, cotangent.dtype), ids), None]


def _join_means(operands: Sequence[jax.Array], axes: Axes, *, segments: int) -> Any:
    if not _can_join(operands, axes, segments):
        return None
    data, ids = stacked(operands, axes)
    means = _means(_rows(data), _joined_ids(ids, segments), segments=len(ids) * segments)
    return means.reshape(len(ids), segments, -1)


def _combine_means(
    total: Callable[..., Any], results: list[jax.Array], _: jax.Array, ids: jax.Array
) -> list[jax.Array]:
    (means,) = results
    count = _segment_sum(jnp.ones_like(ids), ids, len(means))
    return [total(means * (count[:, None] / _divisor(total(count), means.dtype)))]


# The mean of rows alone, which is linear. It makes derivatives the same from run to run.
_means: Op = Op(
    "segment_means",
    abstract=lambda data, ids, segments: aval_like(ids, (segments, data.shape[1]), data.dtype),
    native=lambda on, *x, segments: _native(on, *of_rows(*x), segments=segments, length=1)[1],
    reference=lambda *x, segments: reference(*of_rows(*x), segments=segments, length=1)[1],
    jvp=lambda x, dx, _, segments: (
        None if dx[0] is None else _means(dx[0], x[1], segments=segments)
    ),
    transpose=_transpose_means,
    join=_join_means,
    split=lambda *_, segments: Batch.of(1, [0, 0], [None], _combine_means),
)
