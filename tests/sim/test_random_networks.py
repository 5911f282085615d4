"""Random networks from unsorted edge tables, against a simulator in NumPy float64."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import sim
from tests.sim.networks import all_spikes, assert_identical, scanned, unpacked

STEPS, DT, TAU, TAU_CURRENT, TAU_TRACE = 120, 0.5, 10.0, 3.0, 8.0
DECAY, CURRENT_DECAY, TRACE_DECAY = np.exp(-DT / np.array([TAU, TAU_CURRENT, TAU_TRACE]))

pytestmark = pytest.mark.many_launches


def drawn(rng):
    """Each neuron has its own size, from 1e-6 to 1e6, for its threshold, input and weights."""
    rounded = lambda x: np.float64(np.float32(x))
    scales = {name: rounded(10 ** rng.uniform(-6, 6, rng.integers(8, 50))) for name in "ab"}
    drives = {name: rounded(x * rng.uniform(0.9, 2.5, len(x))) for name, x in scales.items()}
    pauses = {name: rng.integers(0, 30, len(x)) / 10 for name, x in scales.items()}
    tables = []
    for k in range(4):
        source, target = rng.choice(list(scales), 2).tolist()
        rows, columns = (
            slice(rng.integers(3), len(scales[x]) - rng.integers(3)) for x in (source, target)
        )
        pre, post = (rng.integers(x.stop - x.start, size=150) for x in (rows, columns))
        sizes = scales[target][columns][post] * 0.3 * 10 ** -rng.exponential(1, 150)
        is_plastic = k % 2 == 0
        weights = rounded(sizes * (1 if is_plastic else rng.choice([-1, 1], 150)))
        change = float(rounded(0.01 * scales[target].min())) * is_plastic
        synapse, twentieths = str(rng.choice(["jump", "current"])), rng.integers(5, 120, 150)
        table = {"source": source, "target": target, "rows": rows, "columns": columns}
        table |= {"pre": pre, "post": post, "weights": weights, "twentieths": twentieths}
        table["timing"] = "arrival" if k else "emission"
        tables.append(SimpleNamespace(**table, change=change, synapse=synapse, name=f"p{k}"))
    return scales, drives, pauses, tables


def in_numpy(scales, drives, pauses, tables):
    """Rasters, potentials and weights, and each step's nearest miss of a threshold."""
    zeros = lambda *shape: {name: np.zeros((*shape, len(x))) for name, x in scales.items()}
    v, current, trace, free_from = zeros(), zeros(), zeros(), zeros()
    arriving, rasters = {"jump": zeros(STEPS + 20), "current": zeros(STEPS + 20)}, zeros(STEPS)
    weights, history, misses = [t.weights.copy() for t in tables], [], np.full(STEPS, np.inf)
    arrivals = np.zeros((len(tables), 150))
    gain = TAU_CURRENT / (TAU_CURRENT - TAU) * (CURRENT_DECAY - DECAY)
    for step in range(STEPS):
        for name, threshold in scales.items():
            current[name] += arriving["current"][name][step]
            moved = v[name] * DECAY + drives[name] * (1 - DECAY) + current[name] * gain
            is_free = step >= free_from[name]
            v[name] = np.where(is_free, moved + arriving["jump"][name][step], v[name])
            misses[step] = min(misses[step], abs(v[name] / threshold - 1).min())
            fired = rasters[name][step] = v[name] > threshold
            v[name][fired], free_from[name][fired] = (
                0,
                step + (pauses[name][fired] * 10).round() // 5,
            )
            current[name] *= CURRENT_DECAY
            trace[name] *= TRACE_DECAY
        for t, w, arrived in zip(tables, weights, arrivals, strict=True):
            pre, post = t.pre + t.rows.start, t.post + t.columns.start
            delays = (t.twentieths + 5) // 10
            fired_in = step - (delays - 1) * (t.timing == "arrival")
            sent = (rasters[t.source][fired_in, pre] > 0) & (fired_in >= 0)
            taken, when = rasters[t.target][step][post] > 0, fired_in + delays
            arrived[:] = arrived * TRACE_DECAY + sent
            np.add.at(arriving[t.synapse][t.target], (when[sent], post[sent]), w[sent])
            if t.change:
                w[sent] = np.maximum(w - t.change * trace[t.target][post], 0)[sent]
                w[taken] += t.change * arrived[taken]
        for name in scales:
            trace[name] += rasters[name][step]
        history.append(({name: x.copy() for name, x in v.items()}, [w.copy() for w in weights]))
    return rasters, history, misses


def built(scales, drives, pauses, tables, dtype):
    synapses = {"jump": sim.Delta(), "current": sim.Current(tau=TAU_CURRENT)}
    neuron = lambda name: sim.LIF(
        tau=TAU, rest=0, reset=0, threshold=scales[name], refractory=pauses[name]
    )
    cells = {
        name: sim.Population(name, len(x), neuron(name), synapses) for name, x in scales.items()
    }
    projections = []
    for t in tables:
        source, target = cells[t.source][t.rows], cells[t.target][t.columns]
        W, D = (
            jo.CSR.from_edges(t.pre, t.post, x, shape=(source.size, target.size))
            for x in (t.weights, t.twentieths / 20)
        )
        taus = {"tau_pre": TAU_TRACE, "tau_post": TAU_TRACE, "timing": t.timing}
        rule = sim.STDP(potentiation=t.change, depression=t.change, high=1e9, **taus)
        options = {"delay": D, "plasticity": rule if t.change else None, "name": t.name}
        projections.append(sim.Projection(source, target, W.prepare(), t.synapse, **options))
    inputs = [sim.Constant(cells[name], drive) for name, drive in drives.items()]
    return sim.Network(list(cells.values()), projections, inputs, dt=DT, dtype=dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("seed", range(4))
def test_run_step_and_a_split_run_equal_numpy(x64, seed, dtype, tolerance):
    rng = np.random.default_rng(seed)
    # A neuron within rounding of its threshold may rightly go either way.
    while (expected := in_numpy(*(parts := drawn(rng))))[2].min() < 3e-5:
        pass
    (scales, *_, tables), (rasters, history, _), network = parts, expected, built(*parts, dtype)
    assert sum(raster.sum() for raster in rasters.values()) > 50

    whole, records = network.run(network.init(), STEPS, all_spikes(network))
    for state, got in (whole, unpacked(records)), scanned(network, network.init(), STEPS):
        assert_identical(got, {name: raster > 0 for name, raster in rasters.items()})
        potentials, weights = history[-1]
        for name, scale in scales.items():
            assert abs((state.variables[name]["v"] - potentials[name]) / scale).max() < tolerance
        for t, w in zip(tables, weights, strict=True):
            if t.change:
                in_rows = w[np.argsort(t.pre, kind="stable")]
                np.testing.assert_allclose(
                    state.weights[t.name], in_rows, tolerance, 10 * tolerance * t.change
                )

    state, run = network.init(), jax.jit(lambda state, steps: network.run(state, steps)[0])
    for steps in np.diff([0, *np.sort(rng.integers(STEPS, size=7)), STEPS]):
        state = run(state, np.int32(steps))
    assert_identical(state, jax.jit(network.run, static_argnums=1)(network.init(), STEPS)[0])
