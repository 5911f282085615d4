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


def coba_in_sim(neurons: int) -> tuple[sim.Network, dict[str, Any]]:
    """Also the values that it starts from."""
    matrices, start, _ = drawn(neurons)
    network, _ = coba_sim.coba(jax.random.key(0), neurons)
    projections = [
        projection.replace(W=jo.CSR.from_scipy_sparse(W).with_data(projection.W.data))
        for projection, W in zip(network.projections, matrices, strict=True)
    ]
    values = {"cells": {"v": start.v, "ge": start.ge, "gi": start.gi}}
    return network.replace(projections=projections), values


def _engine(neurons: int) -> Callable[[], Any]:
    network, values = coba_in_sim(neurons)
    state = network.init(values=values)
    early, _ = network.run(state, EXACT_STEPS)
    check_close(early.variables["cells"]["v"], np.asarray(drawn(neurons)[2].v), 1e-3)
    return partial(network.run, state, STEPS, sim.Counts(network.populations[0]))


def coba_in_brian2(neurons: int, brian2: Any, more: str = "", on_reset: str = "") -> Any:
    """Its neurons, with more equations and statements."""
    equations = """
        dv/dt = (-60 - v - ge * v + gi * (-80 - v) + 20) / (20 * ms) : 1 (unless refractory)
        dge/dt = -ge / (5 * ms) : 1
        dgi/dt = -gi / (10 * ms) : 1
    """
    cells = brian2.NeuronGroup(
        neurons,
        equations + more,
        method="euler",
        threshold="v > -50",
        reset="v = -60" + on_reset,
        refractory=5 * brian2.ms,
    )
    cells.v, cells.ge, cells.gi = map(np.asarray, drawn(neurons)[1][:3])
    return cells


def _brian2(neurons: int, brian2: Any) -> list[Any]:
    cells, effects = (
        coba_in_brian2(neurons, brian2),
        [{"on_pre": "ge += 0.6"}, {"on_pre": "gi += 6.7"}],
    )
    return [cells, *in_brian2.connected(cells, drawn(neurons)[0], effects)]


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
