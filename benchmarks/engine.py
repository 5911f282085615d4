"""COBA in `jax_ops.sim`, beside scans over its step, and beside Brian2 and GeNN."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

import jax_ops as jo
from benchmarks import in_brian2, in_genn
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


def coba_in_genn(neurons: int, model: Any, excitatory: Any = None) -> tuple[Any, list[Any]]:
    """Perhaps with another update for its excitatory synapses."""
    matrices, start, _ = drawn(neurons)
    step = """
        ge += excited; gi += inhibited;
        if (wait > 0) { wait--; } else { v += 0.005 * (-40.0 - v - ge * v + gi * (-80.0 - v)); }
        ge *= 0.98; gi *= 0.99;
    """
    cells = in_genn.counting(
        model,
        neurons,
        {"wait": 0} | {name: np.asarray(getattr(start, name)) for name in ("v", "ge", "gi")},
        step,
        "v > -50.0",
        "v = -60.0; wait = 49;",
        additional_input_vars=[(name, "scalar", 0.0) for name in ("excited", "inhibited")],
    )
    updates = excitatory or in_genn.constant(0.6), in_genn.constant(6.7)
    parts = zip(matrices, (0, matrices[0].shape[0]), updates, ("excited", "inhibited"), strict=True)
    return cells, [in_genn.connected(model, cells, *part) for part in parts]


def _trial(neurons: int, unroll: int) -> Trial:
    scans = in_scans(neurons, STEPS, unroll)
    contenders = [Contender(OURS, "engine", partial(_engine, neurons))]
    contenders += [c for c in scans.contenders if c.library == "brainevent" or c.route == "plain"]
    contenders += in_brian2.contenders(partial(_brian2, neurons), STEPS, coba.DT)
    contenders += in_genn.contenders(partial(coba_in_genn, neurons), STEPS, coba.DT)
    return replace(scans, contenders=contenders)


CASES = [
    Case("engine, 4,000 neurons", ("cpu", "gpu"), partial(_trial, 4000)),
    Case("engine, 400,000 neurons", ("gpu",), partial(_trial, 400_000)),
]
