"""Reads and plots rasters, a block at a time, so that none is ever unpacked whole."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_ops._arrays import as_array
from jax_ops._sim.model.clock import as_time, nearest_steps
from jax_ops._sparse.packed import PackedSpikes

_BLOCK_WORDS = 2**18
MAX_DOTS = 500_000


class _Raster:
    def __init__(self, spikes: Any) -> None:
        self._is_packed = isinstance(spikes, PackedSpikes)
        self._array = np.asarray(spikes.words if self._is_packed else as_array("spikes", spikes))
        shape = spikes.shape if self._is_packed else self._array.shape
        if len(shape) != 2 or shape[1] == 0:
            raise ValueError(f"spikes must have shape (steps, neurons), got {shape}")
        self.steps, self.neurons = shape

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
        return np.concatenate([x for x, _ in found]), np.concatenate([x for _, x in found])


def spike_times(spikes: Any, dt: float) -> tuple[np.ndarray, np.ndarray]:
    """The time and the neuron of each spike, in order. A time is that of the start of its step.

    Args:
        spikes: `[steps, neurons]`, as `PackedSpikes` or an array.

    >>> [x.tolist() for x in spike_times([[0, 1], [0, 0], [1, 0]], dt=0.5)]
    [[0.0, 1.0], [1, 0]]
    """
    steps, neurons = _Raster(spikes).events()
    return steps * as_time("dt", dt), neurons


def plot_raster(spikes: Any, dt: float, *, ax: Any = None, **style: Any) -> Any:
    """Draws a dot for each spike, and returns the axes.

    Past 500,000 spikes it shows every k-th neuron, and the label of the axis says so.

    Args:
        ax: Matplotlib axes. The default is pyplot's current ones.
        style: For `ax.plot`.
    """
    raster, dt, ax = _Raster(spikes), as_time("dt", dt), _axes(ax)
    stride = min(max(-(-int(raster.totals().sum()) // MAX_DOTS), 1), raster.neurons)
    steps, neurons = raster.events(stride)
    size = {} if "ms" in style else {"markersize": 1.5 if len(steps) > 2000 else 4}
    ax.plot(steps * dt, neurons, ".", **size | style)
    ax.set(xlim=(0, max(raster.steps, 1) * dt), ylim=(-0.5, raster.neurons - 0.5))
    ax.set(xlabel="time (ms)", ylabel="neuron" if stride == 1 else f"neuron (one in {stride})")
    return ax


def plot_rate(spikes: Any, dt: float, *, window: float = 5.0, ax: Any = None, **style: Any) -> Any:
    """Draws the mean rate of a neuron, in bins of `window` ms, and returns the axes.

    Args:
        ax: Matplotlib axes. The default is pyplot's current ones.
        style: For `ax.stairs`.
    """
    raster, dt, ax = _Raster(spikes), as_time("dt", dt), _axes(ax)
    width = max(nearest_steps(as_time("window", window), dt), 1)
    edges = np.append(np.arange(0, raster.steps, width), raster.steps)
    counts = np.diff(np.append(0, raster.totals().cumsum())[edges])
    rates = counts / raster.neurons / (np.diff(edges) * dt / 1000)
    ax.stairs(rates, edges * dt, **{"baseline": None} | style)
    ax.set(xlabel="time (ms)", ylabel="rate (Hz)", xlim=(0, max(raster.steps, 1) * dt))
    return ax


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("plots need `pip install matplotlib`", name=error.name) from None
    return pyplot.gca()
