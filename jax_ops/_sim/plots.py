"""Reads and plots rasters, a block at a time, so that none is ever unpacked whole."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jax_ops._arrays import as_array
from jax_ops._extras import imported
from jax_ops._sim.model.clock import as_time, nearest_steps
from jax_ops._sim.model.record import Record
from jax_ops._sparse.packed import PackedSpikes

_BLOCK_WORDS = 2**18
MAX_DOTS = 500_000


class _Raster:
    def __init__(self, spikes: Any, dt: float | None) -> None:
        self.start, self.ids = 0.0, None
        if isinstance(record := spikes, Record):
            if not (record.is_raster and record.rows is not None and record.rows.step == 1):
                raise ValueError("spikes must be a record of Spikes, with all its steps in turn")
            if dt not in (None, record.dt):
                raise ValueError(f"this record has a dt of {record.dt}, not {dt}; leave dt out")
            spikes, dt, self.ids = record.values, record.dt, record.ids
            self.start = float(record[:1].times.sum())
        elif dt is None:
            raise TypeError("dt is needed, unless spikes is a Record")
        self.dt, self._is_packed = as_time("dt", dt), isinstance(spikes, PackedSpikes)
        self._array = np.asarray(spikes.words if self._is_packed else as_array("spikes", spikes))
        shape = spikes.shape if self._is_packed else self._array.shape
        if len(shape) != 2 or shape[1] == 0:
            raise ValueError(f"spikes must have shape (steps, neurons), got {shape}")
        self.steps, self.neurons = shape
        self.span = self.start, self.start + max(self.steps, 1) * self.dt

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """The first step of each block, and its bits as bytes."""
        length = max(_BLOCK_WORDS * 32 // self.neurons, 1)
        mask = np.packbits(np.ones(self.neurons, bool), bitorder="little")
        for start in range(0, max(self.steps, 1), length):
            block = self._array[start : start + length]
            if self._is_packed:
                yield (
                    start,
                    np.ascontiguousarray(block, "<u4").view(np.uint8)[:, : len(mask)] & mask,
                )
            else:
                yield start, np.packbits(block != 0, axis=1, bitorder="little")

    def totals(self) -> np.ndarray:
        """How many neurons fired in each step."""
        return np.concatenate([np.bitwise_count(x).sum(1, np.int64) for _, x in self.blocks()])

    def events(self, stride: int = 1) -> tuple[np.ndarray, np.ndarray]:
        found, kept = [], np.packbits(np.arange(self.neurons) % stride == 0, bitorder="little")
        for start, block in self.blocks():
            steps, places = np.nonzero(block := block & kept)
            some, bits = np.nonzero(np.unpackbits(block[steps, places, None], 1, bitorder="little"))
            found.append((start + steps[some], 8 * places[some] + bits))
        steps, columns = map(np.concatenate, zip(*found, strict=True))
        return self.start + steps * self.dt, columns if self.ids is None else self.ids[columns]


def spike_times(spikes: Any, dt: float | None = None) -> tuple[np.ndarray, ...]:
    """The time and the neuron of each spike, in order. A time is that of the start of its step.

    Args:
        spikes: `[steps, neurons]`, as a `Record`, `PackedSpikes` or an array. Without a `Record`,
            times count from its first row, and neurons from its first column. For a batch, a third
            result is each spike's trial.

    >>> [x.tolist() for x in spike_times([[0, 1], [0, 0], [1, 0]], dt=0.5)]
    [[0.0, 1.0], [1, 0]]
    """
    if (trials := _trials(spikes)) is None:
        return _Raster(spikes, dt).events()
    found = [_Raster(trial, dt).events() for trial in trials]
    numbers = np.repeat(np.arange(len(found)), [len(times) for times, _ in found])
    return *map(np.concatenate, zip(*found, strict=True)), numbers


def _trials(spikes: Any) -> list[Any] | None:
    if not isinstance(spikes, Record | PackedSpikes):
        spikes = as_array("spikes", spikes)
    shape = (spikes.values if isinstance(spikes, Record) else spikes).shape
    if len(shape) != 3 or not shape[0]:
        return None
    on_host = jax.tree.map(np.asarray, spikes)
    return [jax.tree.map(itemgetter(k), on_host) for k in range(shape[0])]


def plot_raster(spikes: Any, dt: float | None = None, *, ax: Any = None, **style: Any) -> Any:
    """Draws a dot for each spike, and returns the axes.

    Past 500,000 spikes it shows every k-th neuron, and the label of the axis says so.

    Args:
        ax: Matplotlib axes. The default is pyplot's current ones.
        style: For `ax.plot`.
    """
    raster, ax = _Raster(spikes, dt), _axes(ax)
    stride = min(max(-(-int(raster.totals().sum()) // MAX_DOTS), 1), raster.neurons)
    times, neurons = raster.events(stride)
    size = {} if "ms" in style else {"markersize": 1.5 if len(times) > 2000 else 4}
    ax.plot(times, neurons, ".", **size | style)
    ids = np.array([0, raster.neurons - 1]) if raster.ids is None else raster.ids
    ax.set(xlim=raster.span, ylim=(ids.min() - 0.5, ids.max() + 0.5))
    ax.set(xlabel="time (ms)", ylabel="neuron" if stride == 1 else f"neuron (one in {stride})")
    return ax


def plot_rate(
    spikes: Any, dt: float | None = None, *, window: float = 5.0, ax: Any = None, **style: Any
) -> Any:
    """Draws the mean rate over neurons and trials, in bins of `window` ms, and returns the axes.

    Args:
        ax: Matplotlib axes. The default is pyplot's current ones.
        style: For `ax.stairs`.
    """
    rasters = [_Raster(trial, dt) for trial in _trials(spikes) or [spikes]]
    raster, dt, ax = rasters[0], rasters[0].dt, _axes(ax)
    if any(each.start != raster.start for each in rasters):
        raise ValueError("the trials of this batch start at different times; take one first")
    width = max(nearest_steps(as_time("window", window), dt), 1)
    edges = np.append(np.arange(0, raster.steps, width), raster.steps)
    counts = np.diff(np.append(0, np.mean([x.totals() for x in rasters], 0).cumsum())[edges])
    rates = counts / raster.neurons / (np.diff(edges) * dt / 1000)
    ax.stairs(rates, raster.start + edges * dt, **{"baseline": None} | style)
    ax.set(xlabel="time (ms)", ylabel="rate (Hz)", xlim=raster.span)
    return ax


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    return imported("matplotlib.pyplot").gca()
