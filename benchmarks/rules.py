"""COBA with a rule on its excitatory edges, in `jax_ops.sim` and in Brian2."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import in_brian2
from benchmarks.engine import STEPS, coba_in_brian2, coba_in_sim
from benchmarks.harness import OURS, Case, Contender, Trial, WrongResult
from benchmarks.networks import drawn
from examples import coba
from jax_ops import sim

WEIGHT, HIGH, UP, DOWN = 0.6, 1.2, 0.006, 0.0063


class Model(NamedTuple):
    rule: sim.Rule
    # For Brian2: the time constant of each trace, whose name ends as those of its end's variables.
    traces: dict[str, float]
    on_pre: str
    on_post: str | None = None
    has_delays: bool = False


_PAIRS = Model(
    sim.STDP(potentiation=UP, depression=DOWN, high=HIGH),
    {"a_pre": 20, "b_post": 20},
    f"ge += w; w = clip(w - {DOWN} * b_post, 0, {HIGH})",
    f"w = clip(w + {UP} * a_pre, 0, {HIGH})",
)
MODELS = {
    "pair STDP": _PAIRS,
    "pair STDP, a delay for each": _PAIRS._replace(has_delays=True),
    "triplet STDP": Model(
        sim.TripletSTDP(high=HIGH),
        {"r1_pre": 16.8, "r2_pre": 946, "o1_post": 33.7, "o2_post": 27},
        f"ge += w; w = clip(w - o1_post * (1.6e-3 + 1.4e-3 * r2_pre), 0, {HIGH})",
        f"w = clip(w + r1_pre * (6.1e-3 + 6.7e-3 * o2_post), 0, {HIGH})",
    ),
    "Tsodyks-Markram": Model(
        sim.TsodyksMarkram(release=0.5, tau_recovery=20, tau_facilitation=50),
        {"u_pre": 50, "used_pre": 20},
        "ge += w * (u_pre + 0.5 * (1 - u_pre)) * (1 - used_pre)",
    ),
}
# What a spike does to a trace, if it does not add 1.
_BUMPS = {"u": "u += 0.5 * (1 - u)", "used": "used += u * (1 - used)"}


def _delay_steps(entries: int) -> np.ndarray:
    return np.random.default_rng(1).integers(1, 51, entries)


def _engine(model: Model, neurons: int) -> Callable[[], Any]:
    network, values = coba_in_sim(neurons)
    excitatory, inhibitory = network.projections
    delays = _delay_steps(excitatory.W.nnz) if model.has_delays else None
    plastic = excitatory.replace(plasticity=model.rule, delay_steps=delays, name="edges")
    network = network.replace(projections=[plastic, inhibitory])
    run = partial(
        network.run, network.init(values=values), STEPS, sim.Counts(network.populations[0])
    )
    weights = np.asarray(run()[0].weights["edges"])
    if model.on_post and not (
        np.mean(weights != np.float32(WEIGHT)) > 0.3 and weights.max() <= HIGH + 1e-6
    ):
        raise WrongResult("the weights did not learn within their bounds")
    return run


def _brian2(model: Model, neurons: int, are_on_neurons: bool, brian2: Any) -> list[Any]:
    """Traces are on the neurons, or decay on the edges when a spike comes."""
    equations, bumps = "", {"pre": "", "post": ""}
    for trace, tau in model.traces.items():
        name, end = trace.split("_")
        equations += f"d{name}/dt = -{name} / ({tau} * ms) : 1"
        equations += "\n" if are_on_neurons else " (event-driven)\n"
        bumps[end] += "; " + _BUMPS.get(name, f"{name} += 1")
    code = {"pre": model.on_pre, "post": model.on_post}
    if are_on_neurons:
        cells = coba_in_brian2(neurons, brian2, equations, "".join(bumps.values()))
    else:
        cells = coba_in_brian2(neurons, brian2)
        code = {
            end: x and x.replace("_pre", "").replace("_post", "") + bumps[end]
            for end, x in code.items()
        }
    options = {
        "model": "w : 1\n" + equations * (not are_on_neurons),
        "on_pre": code["pre"],
        "on_post": code["post"],
    }
    matrices = drawn(neurons)[0]
    plastic, fixed = in_brian2.connected(cells, matrices, (options, {"on_pre": "gi += 6.7"}))
    plastic.w = WEIGHT
    if model.has_delays:
        plastic.pre.delay = (_delay_steps(matrices[0].nnz) - 1) * coba.DT * brian2.ms
    return [cells, plastic, fixed]


def _check(result: Any) -> None:
    if not 8 < (rate := np.mean(result[-1]) / (STEPS * coba.DT / 1000)) < 30:
        raise WrongResult(f"the rate is {rate:.1f} Hz, not from 8 to 30")


def _trial(model: Model, neurons: int, unroll: int) -> Trial:
    contenders = [Contender(OURS, "engine", partial(_engine, model, neurons))]
    # A neuron's trace cannot say when its spike reached each edge.
    for place in ["edges"] + ["neurons"] * (not model.has_delays):
        peers = in_brian2.contenders(
            partial(_brian2, model, neurons, place == "neurons"), STEPS, coba.DT
        )
        contenders += [replace(peer, route=f"{peer.route}, traces on {place}") for peer in peers]
    return Trial(STEPS, contenders, _check)


CASES = [
    Case(f"rules: {name}, {neurons:,} neurons", platforms, partial(_trial, model, neurons))
    for neurons, platforms in ((4000, ("cpu", "gpu")), (400_000, ("gpu",)))
    for name, model in MODELS.items()
]
