"""COBA in `jax_ops.sim`, beside scans over its step, and beside Brian2's C++ standalone mode."""

import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse

import jax_ops as jo
from benchmarks.harness import OURS, Case, Contender, SelfTimed, Trial, check_close
from benchmarks.networks import EXACT_STEPS, drawn, in_scans
from examples import coba, coba_sim
from jax_ops import sim

STEPS = 10_000


def _engine(neurons: int) -> Callable[[], Any]:
    matrices, start, expected = drawn(neurons)
    network, _ = coba_sim.coba(jax.random.key(0), neurons)
    projections = [
        projection.replace(W=jo.CSR.from_scipy_sparse(W).with_data(projection.W.data))
        for projection, W in zip(network.projections, matrices, strict=True)
    ]
    network = network.replace(projections=projections)
    state = network.init(values={"cells": {"v": start.v, "ge": start.ge, "gi": start.gi}})
    early, _ = network.run(state, EXACT_STEPS)
    check_close(early.variables["cells"]["v"], np.asarray(expected.v), 1e-3)
    return partial(network.run, state, STEPS, sim.Counts(network.populations[0]))


def _brian2(neurons: int, dtype: type, threads: int) -> Callable[[], SelfTimed]:
    """Builds a program, whose own clock covers only its loop over steps."""
    import brian2

    matrices, start, _ = drawn(neurons)
    folder, ms = tempfile.TemporaryDirectory(), brian2.ms
    brian2.set_device("cpp_standalone", directory=folder.name, with_output=False)
    brian2.device.reinit()
    brian2.device.activate(directory=folder.name, with_output=False)
    brian2.prefs.core.default_float_dtype = dtype
    brian2.prefs.devices.cpp_standalone.openmp_threads = threads
    brian2.defaultclock.dt = coba.DT * ms
    equations = """
        dv/dt = (-60 - v - ge * v + gi * (-80 - v) + 20) / (20 * ms) : 1 (unless refractory)
        dge/dt = -ge / (5 * ms) : 1
        dgi/dt = -gi / (10 * ms) : 1
    """
    cells = brian2.NeuronGroup(
        neurons, equations, method="euler", threshold="v > -50", reset="v = -60", refractory=5 * ms
    )
    cells.v, cells.ge, cells.gi = map(np.asarray, start[:3])
    monitor = brian2.SpikeMonitor(cells, record=False)
    network, first = brian2.Network(cells, monitor), 0
    for W, effect in zip(matrices, ("ge += 0.6", "gi += 6.7"), strict=True):
        synapses, edges = brian2.Synapses(cells, cells, on_pre=effect), scipy.sparse.coo_array(W)
        synapses.connect(i=edges.row + first, j=edges.col)
        network.add(synapses)
        first += W.shape[0]
    network.run(STEPS * coba.DT * ms, namespace={})
    counts = brian2.device.get_array_filename(monitor.variables["count"])

    def run() -> SelfTimed:
        subprocess.run(["./main"], cwd=folder.name, check=True, capture_output=True)
        results = Path(folder.name, "results")
        seconds = float((results / "last_run_info.txt").read_text().split()[0])
        return SelfTimed([np.fromfile(results / counts, np.int32)], seconds)

    return run


def _trial(neurons: int, unroll: int) -> Trial:
    scans = in_scans(neurons, STEPS, unroll)
    contenders = [Contender(OURS, "engine", partial(_engine, neurons))]
    contenders += [c for c in scans.contenders if c.library == "brainevent" or c.route == "plain"]
    if jax.default_backend() == "cpu" and find_spec("brian2"):
        for dtype in np.float32, np.float64:
            for threads in 0, os.cpu_count() or 1:
                route = dtype.__name__ + (", OpenMP" if threads else "")
                contenders.append(
                    Contender("Brian2", route, partial(_brian2, neurons, dtype, threads))
                )
    return replace(scans, contenders=contenders)


CASES = [
    Case("engine, 4,000 neurons", ("cpu", "gpu"), partial(_trial, 4000)),
    Case("engine, 400,000 neurons", ("gpu",), partial(_trial, 400_000)),
]
