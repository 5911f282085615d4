"""Streams a recording in chunks, and plots each unit's template and its deviation.

The file holds samples by channels: a .npy array, or raw int16 with no header. Without a file,
SpikeInterface generates one.
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jax_ops as jo

SAMPLE = np.dtype("<i2")
CHUNK_BYTES = 2**29
# Alignment reads so many samples beyond a window.
MARGIN = 4
MOST_PLOTTED = 12


class Layout(NamedTuple):
    dtype: np.dtype
    samples: int
    channels: int
    offset: int = 0
    is_by_channel: bool = False


def layout_of(path: Path, channels: int | None) -> Layout:
    with path.open("rb") as file:
        is_array = file.read(6) == np.lib.format.MAGIC_PREFIX
    if is_array:
        array = np.lib.format.open_memmap(path, "r")
        if (
            array.ndim != 2
            or array.dtype.kind not in "iuf"
            or channels not in (None, array.shape[1])
        ):
            wanted = f"numbers of shape (samples, {channels or 'channels'})"
            raise ValueError(f"{path} must hold {wanted}, not {array.dtype}{array.shape}")
        if channels is None and array.shape[0] < array.shape[1]:
            raise ValueError(f"{path} has shape {array.shape}; save it as samples by channels")
        samples, channels = array.shape
        return Layout(array.dtype, samples, channels, array.offset, not array.flags.c_contiguous)
    if channels is None or channels < 1:
        raise ValueError("a raw recording needs a positive --channels")
    samples, rest = divmod(size := path.stat().st_size, channels * SAMPLE.itemsize)
    if rest or not samples:
        raise ValueError(f"{size:,} bytes are not whole samples of {channels} int16 channels")
    return Layout(SAMPLE, samples, channels)


def chunks(
    path: Path, layout: Layout, times: np.ndarray, before: int, after: int, length: int
) -> Iterator[tuple[jax.Array, int, slice]]:
    """Overlapping traces, the first sample of each, and which of the sorted times are its own."""
    dtype, samples, channels, offset, is_by_channel = layout
    for start in tqdm(range(0, samples, length), unit="chunk", disable=None):
        first, last = max(start - before - MARGIN, 0), min(start + length + after + MARGIN, samples)
        # A map for each chunk, since pages stay in memory for as long as theirs does.
        traces = np.memmap(
            path, dtype, "r", offset, (samples, channels), "F" if is_by_channel else "C"
        )
        own = slice(*np.searchsorted(times, [start, start + length]))
        yield jax.device_put(np.asarray(traces[first:last], dtype.newbyteorder("="))), first, own


@partial(jax.jit, static_argnums=(4, 5), donate_argnums=0)
def add_chunk(
    total: jo.Moments,
    traces: jax.Array,
    times: jax.Array,
    units: jax.Array,
    before: int,
    after: int,
    peaks: jax.Array | None,
) -> jo.Moments:
    align = False if peaks is None else peaks
    moments = jo.spike_templates(traces, times, units, len(total.count), before, after, align=align)
    return jo.merge_moments(total, moments)


def stream(
    path: Path,
    channels: int | None,
    times: np.ndarray,
    units: np.ndarray,
    before: int = 30,
    after: int = 60,
    *,
    peaks: np.ndarray | None = None,
    chunk_samples: int | None = None,
) -> jo.Moments:
    """The templates of units from 0, aligned on the channels `peaks` if those are given."""
    order = np.argsort(times := times.astype(np.int64), kind="stable")
    times, units = times[order], units[order].astype(np.int32)
    nothing = np.zeros(0, np.int32)
    layout = layout_of(path, channels)
    empty = np.zeros((0, layout.channels), layout.dtype)
    total = jo.spike_templates(empty, nothing, nothing, int(units.max()) + 1, before, after)
    length = chunk_samples or max(CHUNK_BYTES // (layout.channels * layout.dtype.itemsize), 1)
    for traces, first, own in chunks(path, layout, times, before, after, length):
        # Padded to a power of two with spikes that are ignored, so that few sizes are compiled.
        count = int(own.stop - own.start)
        spikes = np.full((2, 1 << count.bit_length()), -1, np.int32)
        spikes[:, :count] = times[own] - first, units[own]
        total = add_chunk(total, traces, spikes[0], spikes[1], before, after, peaks)
        jax.block_until_ready(total)  # Or chunks would queue up in memory.
    return total


def generate(path: Path) -> tuple[int, np.ndarray, np.ndarray]:
    """Writes 30 s on an offset, and returns the channels, the times and the units."""
    from spikeinterface.core import generate_ground_truth_recording

    recording, sorting = generate_ground_truth_recording([30.0], 30_000.0, 16, MOST_PLOTTED, seed=0)
    np.round(4 * recording.get_traces() + 2000).astype(SAMPLE).tofile(path)
    spikes = sorting.to_spike_vector()
    return recording.get_num_channels(), spikes["sample_index"], spikes["unit_index"]


def read_column(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            values = np.lib.format.read_array(file)
    except (OSError, ValueError, MemoryError) as error:
        raise ValueError(f"cannot read {path} as a .npy file: {error}") from None
    if (
        values.dtype.kind not in "iu"
        or not values.size
        or values.shape not in ((values.size,), (values.size, 1))
    ):
        raise ValueError(f"{path} must hold a list of integers, not {values.dtype}{values.shape}")
    return values.ravel()


def read_spikes(args: argparse.Namespace) -> tuple[int | None, np.ndarray, np.ndarray]:
    if None in (args.times, args.units):
        raise ValueError("a recording needs --times and --units")
    if not args.recording.is_file():
        raise ValueError(f"there is no file {args.recording}")
    times, units = read_column(args.times), read_column(args.units)
    if len(times) != len(units):
        raise ValueError(f"there are {len(times):,} times, but {len(units):,} units")
    return args.channels, times, units


def peak_channels(moments: jo.Moments, before: int) -> np.ndarray:
    return np.asarray(jnp.abs(moments.mean[:, before] - moments.mean.mean(1)).argmax(1))


def plot(moments: jo.Moments, names: np.ndarray, before: int, rate: float, path: Path) -> None:
    from matplotlib.figure import Figure

    count, peaks, deviations = (
        np.asarray(moments.count),
        peak_channels(moments, before),
        moments.std(),
    )
    shown = np.sort(np.argsort(-count)[:MOST_PLOTTED])
    figure = Figure(figsize=(12, 2.5 * (rows := -(-len(shown) // 4))), layout="constrained")
    ms = (np.arange(moments.mean.shape[1]) - before) / rate * 1000
    for place, unit in enumerate(shown, 1):
        mean, deviation = (x[unit, :, peaks[unit]] for x in (moments.mean, deviations))
        ax = figure.add_subplot(rows, 4, place)
        ax.plot(ms, mean)
        ax.fill_between(ms, mean - deviation, mean + deviation, alpha=0.3, linewidth=0)
        ax.set_title(f"unit {names[unit]}, channel {peaks[unit]}, {count[unit]:,} spikes", size=10)
    figure.supxlabel("time (ms)")
    figure.supylabel("mean and deviation")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path, nargs="?")
    parser.add_argument("--channels", type=int, help="of a raw recording")
    parser.add_argument("--times", type=Path, help="a .npy file of each spike's sample")
    parser.add_argument("--units", type=Path, help="a .npy file of each spike's unit")
    parser.add_argument("--rate", type=float, default=30_000, help="samples a second")
    parser.add_argument("--align", action="store_true", help="align peaks, in a second pass")
    parser.add_argument("--plot", type=Path, default=Path("templates.png"))
    args = parser.parse_args()
    if not 1000 <= args.rate <= 1e6:
        parser.error("--rate must be from 1,000 to 1,000,000")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")
    before, after = round(args.rate / 1000), round(args.rate / 500)

    with tempfile.TemporaryDirectory() as folder:
        path = args.recording or Path(folder, "generated.bin")
        try:
            channels, times, labels = read_spikes(args) if args.recording else generate(path)
            names, units = np.unique(labels, return_inverse=True)
            moments = stream(path, channels, times, units, before, after)
        except ModuleNotFoundError as error:
            parser.error(f"give a recording, or `pip install spikeinterface` ({error})")
        except (ValueError, OSError) as error:
            parser.error(str(error))
        if args.align:
            peaks = peak_channels(moments, before)
            moments = stream(path, channels, times, units, before, after, peaks=peaks)
    used = int(np.asarray(moments.count).sum(dtype=np.int64))
    print(f"{used:,} spikes of {len(names):,} units; {len(times) - used:,} left the recording")
    plot(moments, names, before, args.rate, args.plot)
    print(f"plot: {args.plot}")


if __name__ == "__main__":
    main()
