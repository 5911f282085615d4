"""The COBAHH network of Brette et al. (2007) in `jax_ops.sim`, beside Brian2 and GeNN."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jax_ops as jo
from benchmarks import in_brian2, in_genn
from benchmarks.harness import OURS, Case, Contender, Trial, WrongResult
from benchmarks.networks import drawn
from jax_ops import sim

NEURONS, STEPS, DT = 4000, 10_000, 0.1
# In nS.
WEIGHTS = {"ge": 6.0, "gi": 67.0}


def _start() -> dict[str, np.ndarray]:
    v, ge, gi = np.random.default_rng(0).normal(size=(3, NEURONS))
    return {"v": 5 * v - 65, "ge": 15 * ge + 40, "gi": 120 * gi + 200}


def _engine() -> Callable[[], Any]:
    synapses = {
        "ge": sim.Conductance(tau=5, reversal=0),
        "gi": sim.Conductance(tau=10, reversal=-80),
    }
    cells = sim.Population("cells", NEURONS, sim.HodgkinHuxley(), synapses)
    matrices = drawn(NEURONS)[0]
    sources = cells[: matrices[0].shape[0]], cells[matrices[0].shape[0] :]
    projections = [
        sim.Projection(source, cells, jo.CSR.from_scipy_sparse(W).with_data(WEIGHTS[name]), name)
        for source, W, name in zip(sources, matrices, synapses, strict=True)
    ]
    network = sim.Network([cells], projections, dt=DT)
    state = network.init(values={"cells": _start()})
    return partial(network.run, state, STEPS, sim.Counts(cells))


def _brian2(brian2: Any) -> list[Any]:
    equations = """
        dv/dt = (others + 20000 * m**3 * h * (50 - v) + 6000 * n**4 * (-90 - v)) / (200 * ms) : 1
        others = 10 * (-60 - v) - ge * v + gi * (-80 - v) : 1
        u = v + 63 : 1
        dm/dt = (1.28 / exprel((13 - u) / 4) * (1 - m) - 1.4 / exprel((u - 40) / 5) * m) / ms : 1
        dh/dt = (0.128 * exp((17 - u) / 18) * (1 - h) - 4 / (1 + exp((40 - u) / 5)) * h) / ms : 1
        dn/dt = (0.16 / exprel((15 - u) / 5) * (1 - n) - 0.5 * exp((10 - u) / 40) * n) / ms : 1
        dge/dt = -ge / (5 * ms) : 1
        dgi/dt = -gi / (10 * ms) : 1
    """
    cells = brian2.NeuronGroup(
        NEURONS,
        equations,
        method="exponential_euler",
        threshold="v > -20",
        refractory=3 * brian2.ms,
    )
    cells.set_states(_start() | {"h": 1})
    effects = [{"on_pre": f"{name} += {weight}"} for name, weight in WEIGHTS.items()]
    return [cells, *in_brian2.connected(cells, drawn(NEURONS)[0], effects)]


def _genn(model: Any) -> tuple[Any, list[Any]]:
    def relaxed(x: str, source: str, rate: str) -> str:
        rates = f"const scalar a = {source}; const scalar b = {rate};"
        return f"{{ {rates} {x} += (a / b - {x}) * (1.0 - exp(-dt * b)); }}"

    def over_exprel(x: str) -> str:
        return f"(fabs({x}) < 1e-6 ? 1.0 : {x} / expm1({x}))"

    others = "(-600.0 - 80.0 * gi + 50.0 * sodium - 90.0 * potassium) / 200.0"
    step = f"""
        ge += excited; gi += inhibited; wait--;
        const scalar u = v + 63.0, sodium = 2e4 * m * m * m * h, potassium = 6e3 * n * n * n * n;
        const scalar x = (13.0 - u) / 4.0, y = (u - 40.0) / 5.0, z = (15.0 - u) / 5.0;
        {relaxed("v", others, "(10.0 + ge + gi + sodium + potassium) / 200.0")}
        {relaxed("m", "1.28 * " + over_exprel("x"), "a + 1.4 * " + over_exprel("y"))}
        {relaxed("h", "0.128 * exp((17.0 - u) / 18.0)", "a + 4.0 / (1.0 + exp(-y))")}
        {relaxed("n", "0.16 * " + over_exprel("z"), "a + 0.5 * exp((10.0 - u) / 40.0)")}
        ge *= {np.exp(-DT / 5)}; gi *= {np.exp(-DT / 10)};
    """
    names = "excited", "inhibited"
    start = _start() | {"m": 0.0, "h": 1.0, "n": 0.0, "wait": 0}
    inputs = [(name, "scalar", 0.0) for name in names]
    cells = in_genn.counting(
        model,
        NEURONS,
        start,
        step,
        "v > -20.0 && wait <= 0",
        "wait = 30;",
        additional_input_vars=inputs,
    )
    matrices, updates = drawn(NEURONS)[0], map(in_genn.constant, WEIGHTS.values())
    parts = zip(matrices, (0, matrices[0].shape[0]), updates, names, strict=True)
    return cells, [in_genn.connected(model, cells, *part) for part in parts]


def _check(result: Any) -> None:
    if not 25 < (rate := np.mean(result[-1]) / (STEPS * DT / 1000)) < 45:
        raise WrongResult(f"the rate is {rate:.1f} Hz, not from 25 to 45")


def _trial(unroll: int) -> Trial:
    peers = in_brian2.contenders(_brian2, STEPS, DT) + in_genn.contenders(_genn, STEPS, DT)
    return Trial(STEPS, [Contender(OURS, "engine", _engine), *peers], _check)


CASES = [Case("engine, Hodgkin-Huxley", ("cpu", "gpu"), _trial)]
