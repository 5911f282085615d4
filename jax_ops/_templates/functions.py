"""The public functions, which check their arguments."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ops._arrays import (
    MAX_AXIS,
    AnyArray,
    as_array,
    as_integers,
    as_size,
    check_range,
    is_concrete,
    is_float,
    is_within,
    nan_unless,
    real_dtype,
    to_jax,
)
from jax_ops._rules import over_batch
from jax_ops._sharding.explicit import explicit_sharding
from jax_ops._templates import alignment
from jax_ops._templates.moments import Moments
from jax_ops._templates.windows import of_rows, window_moments


def segment_moments(snippets: ArrayLike, segment_ids: ArrayLike, num_segments: int) -> Moments:
    """The count, mean and second central moment of the snippets of each segment.

    Results are float32, or float64 for float64, and the same from run to run.

    Args:
        snippets: `[..., n, *shape]`, floats or integers.
        segment_ids: `[..., n]`, in any order. As in `jax.ops.segment_sum`, an id outside
            `[0, num_segments)` is padding.

    >>> moments = segment_moments([[1, 10], [5, 5], [3, 20]], [0, 1, 0], 3)
    >>> moments.count.tolist(), moments.mean[0].tolist(), moments.std()[0].tolist()
    ([2, 1, 0], [2.0, 15.0], [1.0, 5.0])
    """
    snippets, ids = as_array("snippets", snippets), _as_list("segment_ids", segment_ids)
    segments = as_size("num_segments", num_segments, 0, MAX_AXIS)
    _check_not_a_column("segment_ids", ids)
    if snippets.shape[: ids.ndim] != ids.shape:
        raise ValueError(
            f"snippets must have a shape that starts with segment_ids' {ids.shape}, "
            f"got {snippets.shape}"
        )
    _check_size(ids.shape[:-1], segments, snippets.shape[ids.ndim :])
    return _of_snippets(_as_samples("snippets", snippets), _within(ids, 0, segments), segments)


def spike_templates(
    traces: ArrayLike,
    times: ArrayLike,
    units: ArrayLike,
    num_units: int,
    before: int,
    after: int,
    channels: Any = None,
    *,
    align: bool | ArrayLike = False,
) -> Moments:
    """The moments of `traces[t - before : t + after]` over each unit's spikes, copying none.

    The templates are the result's `mean`, `[..., num_units, before + after, channels]`. A spike is
    padding if its unit is out of range, or its window not whole; `count` has the others.

    Args:
        traces: `[..., samples, channels]`, floats or integers.
        times: `[..., n]`, in samples and in any order. `units` has the same shape.
        channels: For each unit, the channels to take in place of all. Short lists are padded with
            -1, which gives a column of zeros.
        align: Resamples each window so that its peak falls on sample `before`. Give each unit's
            peak channel, or True to find those in a first pass. It needs 4 more samples each side.

    >>> spike_templates([[0], [4], [0], [2], [0]], [1, 3, 0], [0, 0, 0], 1, 1, 1).mean.tolist()
    [[[0.0], [3.0]]]
    """
    traces, times, units = (
        as_array("traces", traces),
        _as_list("times", times),
        _as_list("units", units),
    )
    segments = as_size("num_units", num_units, 0, MAX_AXIS)
    before, after = as_size("before", before, 0, MAX_AXIS), as_size("after", after, 0, MAX_AXIS)
    if traces.ndim < 2 or max(traces.shape[-2:]) > MAX_AXIS:
        raise ValueError(
            f"traces must have shape (..., samples, channels), with at most {MAX_AXIS} of each, "
            f"got {traces.shape}"
        )
    if traces.ndim == 2:
        _check_not_a_column("times", times)
        _check_not_a_column("units", units)
    if times.shape != units.shape:
        raise ValueError(f"units must have the shape of times, {times.shape}, got {units.shape}")
    try:
        batch = np.broadcast_shapes(traces.shape[:-2], times.shape[:-1])
    except ValueError:
        raise ValueError(
            f"the batch axes of traces {traces.shape} and times {times.shape} must broadcast"
        ) from None
    samples, width = traces.shape[-2:]
    if channels is not None:
        channels = _as_channels("channels", _padded(channels), 2, segments, width)
    is_flag = isinstance(align, bool | np.bool_)
    peaks = None if is_flag else _as_channels("align", align, 1, segments, width)
    reach = 0 if is_flag and not align else alignment.REACH
    if reach and not after:
        raise ValueError("to align, after must be at least 1, so that the window holds its peak")
    _check_size(batch, segments, (before + after, width if channels is None else channels.shape[1]))
    return _of_traces(
        _as_samples("traces", traces),
        _within(times, before + reach, min(samples - after - reach + 1, MAX_AXIS)),
        _within(units, 0, segments),
        channels,
        peaks,
        sizes=(segments, before, after, reach),
    )


def _as_samples(name: str, array: AnyArray) -> jax.Array:
    """Narrow integers stay so. Wide ones become JAX's default float."""
    if is_float(array) or array.dtype in (np.int16, np.uint16):
        return to_jax(name, array)
    if array.dtype.itemsize == 1:
        return to_jax(name, array, np.int16)
    real = jnp.finfo(jax.dtypes.canonicalize_dtype(float))
    most = 2 ** (real.nmant + 1)
    check_range(name, array, -most, most, f"integers beyond {most} are not exact in {real.dtype}")
    samples = to_jax(name, array, float)
    return samples if is_concrete(array) else nan_unless(is_within(array, -most, most), samples)


def _as_list(name: str, value: Any) -> AnyArray:
    array = as_integers(name, value)
    if array.ndim == 0 or array.shape[-1] > MAX_AXIS:
        raise ValueError(f"{name} must have shape (..., n) with n <= {MAX_AXIS}, got {array.shape}")
    return array


def _check_not_a_column(name: str, array: AnyArray) -> None:
    if array.ndim == 2 and array.shape[1] == 1 < len(array):
        raise ValueError(
            f"{name} has shape {array.shape}, which would be {len(array)} batches of one. For one "
            f"batch, as in a column that Kilosort saved, pass {name}.ravel(); for many, use vmap"
        )


def _within(array: AnyArray, low: int, high: int) -> jax.Array:
    """As int32, with -1 for what is outside `[low, high)`, so that nothing wraps into range."""
    greatest = min(high - 1, int(jnp.iinfo(array.dtype).max))
    if greatest < low:
        return jnp.full(array.shape, -1, np.int32)
    xp = np if isinstance(array, np.ndarray) else jnp
    is_kept = (array >= array.dtype.type(low)) & (array <= array.dtype.type(greatest))
    return jnp.asarray(xp.where(is_kept, array.astype(np.int32), -1))


def _padded(lists: Any) -> Any:
    if not (isinstance(lists, list | tuple) and all(np.ndim(row) == 1 for row in lists)):
        return lists
    rows = [as_integers("channels", row) for row in lists]
    longest = max(map(len, rows), default=0)
    xp = np if all(isinstance(row, np.ndarray) for row in rows) else jnp
    padded = [xp.pad(row.astype(int), (0, longest - len(row)), constant_values=-1) for row in rows]
    return xp.stack(padded) if rows else np.zeros((0, 0), int)


def _as_channels(name: str, value: Any, axes: int, units: int, width: int) -> jax.Array:
    array = as_integers(name, value)
    if array.ndim != axes or len(array) != units:
        kind = "a list of channels" if axes == 2 else "a channel"
        raise ValueError(
            f"{name} must have {kind} for each of {units} units, got shape {array.shape}"
        )
    check_range(name, array, -1, width - 1, f"must be one of {width} channels, or -1 for none")
    return _within(array, 0, width)


def _check_size(batch: tuple[int, ...], segments: int, shape: tuple[int, ...]) -> None:
    if math.prod(max(size, 1) for size in (*batch, segments, *shape)) > MAX_AXIS:
        raise ValueError(
            f"the mean may have {MAX_AXIS} values, but its shape is {(*batch, segments, *shape)}"
        )


def _moments(
    operands: tuple[jax.Array, ...], segments: int, length: int, shape: tuple[int, ...]
) -> Moments:
    data, ids = operands[:2]
    if ids.size and data.size and segments and math.prod(shape):
        count, *values = window_moments(*operands, segments=segments, length=length)
        mean, remainder, m2 = (x.reshape(segments, *shape) for x in values)
        return Moments(count, mean, m2, remainder)
    count = jnp.zeros(segments + 1, np.int32).at[ids].add(1)[:-1]
    return Moments(
        count, *(jnp.zeros((segments, *shape), real_dtype(data.dtype)) for _ in range(3))
    )


@partial(jax.jit, static_argnums=2, inline=True)
def _of_snippets(snippets: jax.Array, ids: jax.Array, segments: int) -> Moments:
    shape = snippets.shape[ids.ndim :]

    def one(snippets: jax.Array, ids: jax.Array) -> Moments:
        rows = snippets.reshape(len(ids), math.prod(shape))
        return _moments(of_rows(rows, ids), segments, 1, shape)

    return over_batch(one, [snippets, ids], [1 + len(shape), 1])


@partial(jax.jit, static_argnames="sizes", inline=True)
def _of_traces(
    traces: jax.Array,
    times: jax.Array,
    units: jax.Array,
    channels: jax.Array | None,
    peaks: jax.Array | None,
    sizes: tuple[int, int, int, int],
) -> Moments:
    segments, before, after, reach = sizes
    shape = before + after, traces.shape[-1] if channels is None else channels.shape[1]

    def one(traces: jax.Array, times: jax.Array, units: jax.Array) -> Moments:
        _, ids, _, every, taps = of_rows(traces, jnp.where(times < 0, -1, units))
        operands = traces, ids, times - before, every if channels is None else channels
        if reach and traces.size and segments and shape[1]:
            if (own := peaks) is None:
                templates = _moments((*operands, taps), segments, shape[0], shape).mean
                own = alignment.peak_channels(lax.stop_gradient(templates), before)
                own = own if channels is None else channels[np.arange(segments), own]
            own = own.at[ids].get(out_sharding=explicit_sharding(ids))
            taps = alignment.taps_for(alignment.peak_shifts(traces, times, own))
        return _moments((*operands, taps), segments, shape[0], shape)

    return over_batch(one, [traces, times, units], [2, 1, 1])
