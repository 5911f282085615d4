"""Networks with long delays: Brunel's, a graph of a fly brain's size, and a procedural one.

All have the same neuron, and Poisson input.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

import jax_ops as jo
from benchmarks import in_brian2, in_genn, in_nest
from benchmarks.harness import OURS, Case, Contender, Trial, WrongResult
from examples import microcircuit
from jax_ops import sim

DT = 0.1
NEURON = sim.LIF(tau=20, rest=0, threshold=20, reset=10, refractory=2)


class Brain(NamedTuple):
    W: Any
    delay_steps: int
    # Of each neuron's input, and what an event adds, in mV.
    rates: np.ndarray
    kick: float
    # The bounds of a right mean rate.
    hertz: tuple[float, float]


def _graph(degrees: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Any:
    targets = rng.integers(0, len(degrees), degrees.sum(), np.int32)
    arrays = np.repeat(weights.astype(np.float32), degrees), targets, np.r_[0, np.cumsum(degrees)]
    W = scipy.sparse.csr_array(arrays, shape=(len(degrees),) * 2)
    W.sort_indices()
    return W


@cache
def brunel(size: int) -> Brain:
    """Brunel (2000), with g = 5 and eta = 2."""
    weights = np.where(np.arange(size) < 0.8 * size, 0.1, -0.5)
    W = _graph(np.full(size, 1250), weights, np.random.default_rng(0))
    return Brain(W, 15, np.full(size, 20_000.0), 0.1, (33, 42))


@cache
def fly(size: int = 138_639) -> Brain:
    """Its heavy-tailed rows, one delay and sparse drive. The graph is random."""
    rng = np.random.default_rng(0)
    degrees = np.minimum(rng.lognormal(4.2, 1, size), 10_000).astype(int)
    W = _graph(degrees, np.where(rng.random(size) < 0.6, 0.3, -0.6), rng)
    return Brain(W, 18, np.where(np.arange(size) % 500, 0, 200.0), 25, (0.26, 0.32))


def _engine(brain: Brain, steps: int, trials: int) -> Callable[[], Any]:
    cells = sim.Population("cells", len(brain.rates), NEURON)
    W = brain.W if isinstance(brain.W, jo.Procedural) else jo.CSR.from_scipy_sparse(brain.W)

    # As for the peers, the neuron's parameters are constants.
    def one(W: Any, rates: jax.Array, key: jax.Array) -> Any:
        projection = sim.Projection(cells, cells, W, delay_steps=brain.delay_steps)
        network = sim.Network([cells], [projection], [sim.Poisson(cells, rates, brain.kick)])
        return [network.run(network.init(key), steps, sim.Counts(cells))[1]]

    keys = jax.random.split(jax.random.key(0), trials)
    return partial(jax.jit(jax.vmap(one, (None, None, 0))), W, jax.device_put(brain.rates), keys)


def _brian2(brain: Brain, brian2: Any) -> list[Any]:
    # Only those that are driven draw, so they come first.
    order = np.argsort(brain.rates == 0, kind="stable")
    cells = brian2.NeuronGroup(
        len(order),
        "dv/dt = -v / (20 * ms) : 1 (unless refractory)",
        method="exact",
        threshold="v > 20",
        reset="v = 10",
        refractory=2 * brian2.ms,
    )
    W, effect = brain.W[order][:, order], {"model": "w : 1", "on_pre": "v += w"}
    (synapses,) = in_brian2.connected(
        cells, [W], [effect | {"delay": (brain.delay_steps - 1) * DT * brian2.ms}]
    )
    synapses.w, driven = W.data, cells[: np.count_nonzero(brain.rates)]
    rate = brain.rates.max() / 1000 * brian2.Hz
    return [cells, synapses, brian2.PoissonInput(driven, "v", 1000, rate, brain.kick)]


def _genn(brain: Brain, model: Any) -> tuple[Any, list[Any]]:
    import pygenn

    step = f"""
        scalar events = 0.0;
        if (limit < 1.0) {{
            scalar product = gennrand_uniform();
            while (product > limit) {{ product *= gennrand_uniform(); events += 1.0; }}
        }}
        if (wait > 0) {{ wait--; }}
        else {{ v = v * {np.exp(-DT / 20)} + Isyn + events * {brain.kick:f}; }}
    """
    start = {"v": 0.0, "wait": 0, "limit": np.exp(-brain.rates * DT / 1000)}
    cells = in_genn.counting(
        model, len(brain.rates), start, step, "v > 20.0", "v = 10.0; wait = 19;"
    )
    update = pygenn.init_weight_update("StaticPulse", {}, {"g": brain.W.data})
    group = in_genn.connected(model, cells, brain.W, 0, update)
    group.axonal_delay_steps = brain.delay_steps - 1
    return cells, [group]


def _nest(brain: Brain, nest: Any) -> Any:
    neuron = {
        "tau_m": 20.0,
        "E_L": 0.0,
        "V_th": 20.0,
        "V_reset": 10.0,
        "t_ref": 2.0 - DT,
        "V_m": 0.0,
    }
    cells, delay = nest.Create("iaf_psc_delta", len(brain.rates), neuron), brain.delay_steps * DT
    in_nest.connect(cells, cells, brain.W, delay)
    drive = nest.Create("poisson_generator", params={"rate": brain.rates.max()})
    driven = cells[np.flatnonzero(brain.rates).tolist()]
    nest.Connect(drive, driven, syn_spec={"weight": brain.kick, "delay": delay})
    return cells


def _check(hertz: tuple[float, float], steps: int, result: Any) -> None:
    if not hertz[0] < (rate := np.mean(result[-1]) / (steps * DT / 1000)) < hertz[1]:
        raise WrongResult(f"the rate is {rate:.3g} Hz, not from {hertz[0]} to {hertz[1]}")


def _trial(make: Callable[[], Brain], trials: int, _: int) -> Trial:
    brain, steps = make(), 2000 if jax.default_backend() == "cpu" else 10_000
    contenders = [Contender(OURS, "engine", partial(_engine, brain, steps, trials))]
    if not isinstance(brain.W, jo.Procedural):
        contenders += in_genn.contenders(partial(_genn, brain), steps, DT, trials)
        contenders += in_brian2.contenders(partial(_brian2, brain), steps, DT)
        contenders += in_nest.contenders(partial(_nest, brain), steps, DT)
    return Trial(steps, contenders, partial(_check, brain.hertz, steps))


def _procedural(size: int = 10**6) -> Brain:
    W = jo.Procedural(jax.random.key(0), (size, size), 10_000, (-0.07, 0.05))
    return Brain(W, 15, np.full(size, 14_000.0), 0.1, (3, 8))


def _microcircuit_in_genn(model: Any) -> tuple[Any, list[Any]]:
    """It draws its own synapses on the device, with the same statistics."""
    import pygenn

    own, layers, groups = microcircuit, [], []
    step = f"""
        const scalar goal = -65.0 + 0.04 * Isyn;
        if (wait > 0) {{ wait--; }} else {{ v = goal + (v - goal) * {np.exp(-DT / 10)}; }}
    """
    model.fuse_postsynaptic_models = model.default_narrow_sparse_ind_enabled = True
    for size, inputs, mean, sd in zip(
        own.NEURONS, own.EXTERNAL_INPUTS, own.V_MEAN, own.V_SD, strict=True
    ):
        start = {"v": pygenn.init_var("Normal", {"mean": mean, "sd": sd}), "wait": 0}
        layers.append(
            in_genn.counting(model, int(size), start, step, "v > -50.0", "v = -65.0; wait = 20;")
        )
        drive = {
            "weight": own.WEIGHT,
            "tauSyn": own.TAU_SYNAPSE,
            "rate": float(inputs * own.EXTERNAL_HZ),
        }
        model.add_current_source(
            f"drive{len(layers)}", "PoissonExp", layers[-1], drive, {"current": 0.0}
        )
    model.default_var_location = model.default_sparse_connectivity_location = (
        pygenn.VarLocation.DEVICE
    )
    for i, j in np.argwhere(own.SYNAPSES):
        weight, delay = float(own.WEIGHTS[i, j]), 1.5 if own.WEIGHTS[i, j] > 0 else 0.75
        delays = {"mean": delay, "sd": delay / 2, "min": DT / 2, "max": 6.2}
        values = {
            "g": pygenn.init_var("Normal", {"mean": weight, "sd": abs(weight) / 10}),
            "d": pygenn.init_var("NormalClippedDelay", delays),
        }
        count = {"num": round(own.SYNAPSES[i, j])}
        group = model.add_synapse_population(
            f"from{j}to{i}",
            "SPARSE",
            layers[j],
            layers[i],
            pygenn.init_weight_update("StaticPulseDendriticDelay", {}, values),
            pygenn.init_postsynaptic("ExpCurr", {"tau": own.TAU_SYNAPSE}),
            pygenn.init_sparse_connectivity("FixedNumberTotalWithReplacement", count),
        )
        group.max_dendritic_delay_timesteps = 64
        groups.append(group)
    return layers, groups


def _microcircuit(_: int) -> Trial:
    steps = 10_000

    def prepare() -> Callable[[], Any]:
        network, state = microcircuit.microcircuit(jax.random.key(0))
        record = [sim.Counts(layer) for layer in network.populations]
        settled, _ = network.run(state, network.steps(microcircuit.SETTLING), record)
        return lambda: [jax.numpy.concatenate(network.run(settled, steps, record)[1])]

    contenders = [Contender(OURS, "engine", prepare)]
    contenders += in_genn.contenders(_microcircuit_in_genn, steps, DT)
    return Trial(steps, contenders, partial(_check, (3.0, 3.5), steps))


CASES = [
    Case("brains: Brunel, 12,500", ("cpu", "gpu"), partial(_trial, partial(brunel, 12_500), 1)),
    Case("brains: Brunel, 100,000", ("gpu",), partial(_trial, partial(brunel, 100_000), 1)),
    Case("brains: fly, 1 trial", ("cpu", "gpu"), partial(_trial, fly, 1)),
    Case("brains: fly, 32 trials", ("gpu",), partial(_trial, fly, 32)),
    Case("brains: procedural, 1,000,000 x 10,000", ("gpu",), partial(_trial, _procedural, 1)),
    Case("brains: microcircuit", ("gpu",), _microcircuit),
]
