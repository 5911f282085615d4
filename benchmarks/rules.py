"""COBA with a rule on its excitatory edges, in `jax_ops.sim`, in Brian2 and in GeNN."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import in_brian2, in_genn
from benchmarks.engine import STEPS, coba_in_brian2, coba_in_genn, coba_in_sim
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


def _genn(model: Model, neurons: int, network: Any) -> tuple[Any, list[Any]]:
    """Traces are on the neurons. A delay for each entry is in the dendrite, after the pairing."""
    import pygenn

    def in_c(code: str) -> str:
        # Here a spike has changed its traces already.
        code = re.sub(r"(r2_pre|o2_post)", r"(\1 - 1.0)", code)
        code = re.sub(r"\(u_pre.*", "u_pre * (1.0 - used_pre) / (1.0 - u_pre)", code)
        code = re.sub(r"clip\((.*), 0, (.*)\)", r"fmin(fmax(\1, 0.0), \2)", code)
        delivery = r"addToPostDelay(\1, d)" if model.has_delays else r"addToPost(\1)"
        return re.sub(r"ge \+= ([^;]*)", delivery, code) + ";"

    options: dict[str, Any] = {"post_spike_syn_code": model.on_post and in_c(model.on_post)}
    traces = {end: [x for x in model.traces if x.endswith(end)] for end in ("pre", "post")}
    for end, own in traces.items():
        names = [x.split("_")[0] for x in own]
        bumps = "".join(_BUMPS.get(x, f"{x} += 1") + ";" for x in names)
        options[f"{end}_vars"] = [(x, "scalar") for x in own]
        options[f"{end}_spike_code"] = re.sub(r"\b([a-z]\w*)", rf"\1_{end}", bumps)
        options[f"{end}_dynamics_code"] = "".join(
            f"{x} *= {np.exp(-coba.DT / model.traces[x])};" for x in own
        )
    values, types = {"w": WEIGHT}, [("w", "scalar")]
    if model.has_delays:
        values |= {"d": _delay_steps(drawn(neurons)[0][0].nnz) - 1}
        types.append(("d", "uint8_t"))
    rule = pygenn.create_weight_update_model(
        "rule", vars=types, pre_spike_syn_code=in_c(model.on_pre), **options
    )
    update = pygenn.init_weight_update(
        rule, {}, values, *(dict.fromkeys(x, 0.0) for x in traces.values())
    )
    cells, groups = coba_in_genn(neurons, network, update)
    groups[0].max_dendritic_delay_timesteps = 50 if model.has_delays else 1
    return cells, groups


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
    contenders += in_genn.contenders(partial(_genn, model, neurons), STEPS, coba.DT)
    return Trial(STEPS, contenders, _check)


CASES = [
    Case(f"rules: {name}, {neurons:,} neurons", platforms, partial(_trial, model, neurons))
    for neurons, platforms in ((4000, ("cpu", "gpu")), (400_000, ("gpu",)))
    for name, model in MODELS.items()
]
