"""Moments beside two passes of `jax.ops.segment_sum`, and templates beside SpikeInterface."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from benchmarks.harness import OURS, Case, Contender, Trial, check_close, in_calls
from examples import templates

SNIPPETS, SHAPE, SEGMENTS = 2_000_000, (4, 90), 384
CHANNELS, RATE, UNITS, BEFORE, AFTER = 384, 30_000, 300, 30, 60
REPEATS = 5


def _check(snippets: Any, result: Any) -> None:
    """The mean and the deviation of segment 0, given its snippets."""
    check_close(result[0][0], np.mean(snippets, 0, np.float64), 1e-3)
    check_close(result[1][0], np.std(snippets, 0, np.float64), 1e-3)


def _ours(snippets: jax.Array, ids: jax.Array) -> Any:
    moments = jo.segment_moments(snippets, ids, SEGMENTS)
    return moments.mean, moments.std()


def _two_passes(snippets: jax.Array, ids: jax.Array) -> Any:
    total = partial(jax.ops.segment_sum, segment_ids=ids, num_segments=SEGMENTS)
    count = total(jnp.ones(len(ids)))[:, None, None]
    mean = total(snippets) / count
    return mean, jnp.sqrt(total((snippets - mean[ids]) ** 2) / count)


def _snippets(seed: int) -> jax.Array:
    return jax.jit(lambda key: 1 + jax.random.normal(key, (SNIPPETS, *SHAPE)))(jax.random.key(seed))


def _moments(crowded_share: float, _: int) -> Trial:
    rng, inputs = np.random.default_rng(0), []
    for seed in range(2):
        ids = rng.integers(SEGMENTS, size=SNIPPETS) * (rng.random(SNIPPETS) >= crowded_share)
        inputs.append((_snippets(seed), jnp.asarray(ids)))
    contenders = [
        Contender(OURS, "segment_moments", partial(in_calls, _ours, inputs, REPEATS)),
        Contender("dense", "segment_sum, twice", partial(in_calls, _two_passes, inputs, REPEATS)),
    ]
    check = partial(_check, np.asarray(inputs[-1][0])[ids == 0])
    return Trial(REPEATS * len(inputs), contenders, check, inputs[0][0].nbytes)


def _copy(_: int) -> Trial:
    inputs = [(_snippets(seed),) for seed in range(2)]
    contender = Contender("dense", "copy", partial(in_calls, jnp.negative, inputs, REPEATS))
    expected = -np.asarray(inputs[-1][0][-100:])

    def check(result: jax.Array) -> None:
        check_close(result[-100:], expected, 0)

    return Trial(REPEATS * len(inputs), [contender], check, 2 * inputs[0][0].nbytes)


def _spikeinterface(
    path: Path, times: np.ndarray, units: np.ndarray, **options: Any
) -> Callable[[], Any]:
    from spikeinterface import core

    recording = core.read_binary(path, RATE, "int16", CHANNELS)
    fields = [(name, np.int64) for name in ("sample_index", "unit_index", "segment_index")]
    spikes = np.zeros(len(times), fields)
    spikes["sample_index"], spikes["unit_index"] = times, units
    options |= {"return_in_uV": False, "return_std": True, "progress_bar": False}
    estimate = core.estimate_templates_with_accumulator
    return partial(estimate, recording, spikes, np.arange(UNITS), BEFORE, AFTER, **options)


def _recording(seconds: int, hertz: int, _: int) -> Trial:
    """A step is a second of recording. Values are small, since SpikeInterface squares int16."""
    rng, folder = np.random.default_rng(0), tempfile.TemporaryDirectory()
    path, count = Path(folder.name, "traces.bin"), seconds * hertz * UNITS
    with path.open("wb") as file:
        for _ in range(seconds):
            rng.integers(-50, 100, (RATE, CHANNELS), np.int16).tofile(file)
    times = np.sort(rng.integers(BEFORE, seconds * RATE - AFTER, count))
    units = rng.integers(UNITS, size=count)
    traces = np.memmap(path, np.int16, "r").reshape(-1, CHANNELS)
    snippets = traces[times[units == 0, None] + np.arange(-BEFORE, AFTER)]

    def stream() -> Any:
        moments = templates.stream(
            Path(folder.name, path.name), CHANNELS, times, units, BEFORE, AFTER
        )
        return moments.mean, moments.std()

    contenders = [Contender(OURS, "streamed", lambda: stream)]
    if find_spec("spikeinterface"):
        for engine in "process", "thread":
            options = {"n_jobs": os.cpu_count(), "pool_engine": engine}
            prepare = partial(_spikeinterface, path, times, units, **options)
            contenders.append(Contender("SpikeInterface", engine, prepare))
    return Trial(seconds, contenders, partial(_check, snippets))


CASES = [
    Case("moments, spread evenly", ("gpu",), partial(_moments, 0)),
    Case("moments, half in one segment", ("gpu",), partial(_moments, 0.5)),
    Case("moments, a copy of the same size", ("gpu",), _copy),
    Case("templates, 5 Hz", ("cpu",), partial(_recording, 60, 5)),
    Case("templates, 15 Hz", ("cpu",), partial(_recording, 60, 15)),
]
