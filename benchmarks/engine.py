"""COBA in `jax_ops.sim`, beside scans over its step, and beside Brian2's C++ standalone mode."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

import jax_ops as jo
from benchmarks import in_brian2
from benchmarks.harness import OURS, Case, Contender, Trial, check_close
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


def _brian2(neurons: int, brian2: Any) -> list[Any]:
    matrices, start, _ = drawn(neurons)
    equations = """
        dv/dt = (-60 - v - ge * v + gi * (-80 - v) + 20) / (20 * ms) : 1 (unless refractory)
        dge/dt = -ge / (5 * ms) : 1
        dgi/dt = -gi / (10 * ms) : 1
    """
    cells = brian2.NeuronGroup(
        neurons,
        equations,
        method="euler",
        threshold="v > -50",
        reset="v = -60",
        refractory=5 * brian2.ms,
    )
    cells.v, cells.ge, cells.gi = map(np.asarray, start[:3])
    return [cells, *in_brian2.connected(cells, matrices, ("ge += 0.6", "gi += 6.7"))]


def _trial(neurons: int, unroll: int) -> Trial:
    scans = in_scans(neurons, STEPS, unroll)
    contenders = [Contender(OURS, "engine", partial(_engine, neurons))]
    contenders += [c for c in scans.contenders if c.library == "brainevent" or c.route == "plain"]
    contenders += in_brian2.contenders(partial(_brian2, neurons), STEPS, coba.DT)
    return replace(scans, contenders=contenders)


CASES = [
    Case("engine, 4,000 neurons", ("cpu", "gpu"), partial(_trial, 4000)),
    Case("engine, 400,000 neurons", ("gpu",), partial(_trial, 400_000)),
]
