"""Brian2's C++ standalone mode as a contender, in each of its settings."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse

from benchmarks.harness import Contender, SelfTimed

# From the module `brian2` to a group of neurons, whose spikes are counted, and its synapses.
Model = Callable[[Any], list[Any]]


def connected(cells: Any, matrices: Sequence[Any], effects: Sequence[Any]) -> Iterator[Any]:
    """The matrices' rows are the neurons, one after another. Effects are keywords of `Synapses`."""
    import brian2

    first = 0
    for W, effect in zip(matrices, effects, strict=True):
        synapses, edges = brian2.Synapses(cells, cells, **effect), scipy.sparse.coo_array(W)
        synapses.connect(i=edges.row + first, j=edges.col)
        first += W.shape[0]
        yield synapses


def _built(
    model: Model, steps: int, dt: float, dtype: type, threads: int
) -> Callable[[], SelfTimed]:
    """Builds a program, whose own clock covers only its loop over steps."""
    import brian2

    folder = tempfile.TemporaryDirectory()
    brian2.set_device("cpp_standalone", directory=folder.name, with_output=False)
    brian2.device.reinit()
    brian2.device.activate(directory=folder.name, with_output=False)
    brian2.prefs.core.default_float_dtype = dtype
    brian2.prefs.devices.cpp_standalone.openmp_threads = threads
    brian2.defaultclock.dt = dt * brian2.ms
    parts = model(brian2)
    monitor = brian2.SpikeMonitor(parts[0], record=False)
    brian2.Network(*parts, monitor).run(steps * dt * brian2.ms, namespace={})
    counts = brian2.device.get_array_filename(monitor.variables["count"])

    def run() -> SelfTimed:
        subprocess.run(["./main"], cwd=folder.name, check=True, capture_output=True)
        results = Path(folder.name, "results")
        seconds = float((results / "last_run_info.txt").read_text().split()[0])
        return SelfTimed([np.fromfile(results / counts, np.int32)], seconds)

    return run


def contenders(model: Model, steps: int, dt: float) -> list[Contender]:
    if jax.default_backend() != "cpu" or not find_spec("brian2"):
        return []
    return [
        Contender(
            "Brian2",
            dtype.__name__ + (", OpenMP" if threads else ""),
            partial(_built, model, steps, dt, dtype, threads),
        )
        for dtype in (np.float32, np.float64)
        for threads in (0, os.cpu_count() or 1)
    ]
