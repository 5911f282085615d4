"""`run` against NumPy, Brian2 and `step`, at all sizes and under JAX's transformations."""

import lzma
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from examples import coba_sim
from jax_ops import sim
from jax_ops._sim.lower import lower
from jax_ops._sim.runner import runner_of
from jax_ops._sim.stepping import run_in_steps
from jax_ops._sim.wiring import indexes_of
from tests.sim.networks import (
    Summer,
    all_spikes,
    assert_identical,
    everything,
    expected_of,
    recurrent,
    scanned,
    summers,
    unpacked,
    whole_matrix,
)
from tests.support import (
    assert_close,
    assert_equal,
    assert_same_spikes,
    entry_rows,
    needs_gpu,
    traced_matrix,
)


def assert_as_numpy(network, steps):
    state, records = network.run(network.init(), steps, all_spikes(network))
    rasters, v = expected_of(network, steps)
    assert all(raster.any() for raster in rasters.values())
    assert_identical(unpacked(records), rasters)
    for name in v:
        assert_equal(state.variables[name]["v"], v[name])


# In step 865 of the delayed run, a neuron passes its threshold by a quarter of float32's spacing.
@pytest.mark.parametrize(
    ("is_delayed", "dtype", "steps"),
    [
        (False, np.float32, 1000),
        (False, np.float64, 1000),
        (True, np.float32, 865),
        (True, np.float64, 1000),
    ],
)
def test_coba_matches_brian2_spike_for_spike(brian2, x64, is_delayed, dtype, steps):
    network, _ = coba_sim.coba(jax.random.key(0))
    links = scipy.sparse.csr_array((brian2["delay"], brian2["indices"], brian2["indptr"]))
    projections = []
    for p, weight in zip(network.projections, (0.6, 6.7), strict=True):
        rows = links[p.source.start : p.source.stop]
        W = jo.CSR.from_scipy_sparse(rows).with_data(dtype(weight))
        projections.append(p.replace(W=W, delay_steps=rows.data if is_delayed else None))
    network = network.replace(projections=projections, dtype=dtype)
    state = network.init(values={"cells": {x: brian2[x + "0"] for x in ("v", "ge", "gi")}})
    _, records = network.run(state, steps, all_spikes(network))
    expected = brian2["spikes_delayed" if is_delayed else "spikes"]
    assert_same_spikes(unpacked(records)["cells"], expected)


def visible(state):
    """Without the words in which a GPU sums what is pending, which `step` does not keep up."""
    return state._changed(remainder=None)


@pytest.mark.parametrize(
    ("size", "dtype", "steps", "tolerance"),
    [(300, np.float64, 400, 1e-8), (4500, np.float64, 100, 1e-8), (300, np.float32, 100, 2e-4)],
)
@pytest.mark.many_launches
def test_run_equals_step(rng, x64, size, dtype, steps, tolerance):
    network, start = everything(rng, dtype, size)
    state, records = network.run(start, steps, all_spikes(network))
    expected, rasters = scanned(network, start, steps)
    assert all(raster.sum() > 30 for raster in rasters.values())
    assert_identical(unpacked(records), rasters)
    assert_close(visible(state), visible(expected), tolerance)
    assert all(np.mean(state.weights[name] != w) > 0.3 for name, w in start.weights.items())


def test_a_split_or_saved_run_gives_the_same_bits(rng):
    network, state = everything(rng, np.float32)
    whole, records = network.run(state, 300, all_spikes(network))
    pieces = []
    for _ in range(3):
        state, piece = network.run(state, 100, all_spikes(network))
        network, state = pickle.loads(pickle.dumps((network, state)))
        pieces.append(unpacked(piece))
    assert_identical(state, whole)
    assert_identical(jax.tree.map(lambda *x: np.concatenate(x), *pieces), unpacked(records))


def test_what_the_first_release_saved_resumes_as_it_would_have():
    # Most of `everything` after 50 steps, and the counts that `step` gave for the next 50.
    saved = pickle.loads(lzma.decompress((Path(__file__).parent / "saved.pickle.xz").read_bytes()))
    network, state, probes, counts = saved["network"]
    assert_identical(network.run(state, 50, probes)[1], counts)
    assert_identical(network.replace().run(state, 50, probes)[1], counts)
    reservoir, state, inputs, features = saved["reservoir"]
    assert_close(reservoir.run(state, inputs)[1], features)


@pytest.mark.many_launches
def test_run_and_step_take_turns_past_the_end_of_the_clock(rng):
    network = recurrent(rng, 100, 10, period=5)
    state, rows = network.init().replace(step=jnp.int32(2**31 - 17)), []
    for _ in range(2):
        state, records = network.run(state, 13, all_spikes(network))
        state, fired = scanned(network, state, 7)
        rows += [unpacked(records)["cells"], fired["cells"]]
    assert_equal(np.concatenate(rows), expected_of(network, 40)[0]["cells"])


@pytest.mark.parametrize(
    ("size", "length", "period", "longest_delay", "steps"),
    [
        pytest.param(1, 3, 3, 2, 30, id="one neuron"),
        pytest.param(33, 0, 3, 1, 10, id="no entries"),
        pytest.param(1000, 30, 10, 300, 400, id="delays past a byte"),
        pytest.param(5003, 40, 10, 7, 40, id="several threads"),
        pytest.param(700, 900, 10, 3, 40, id="long rows"),
        pytest.param(600_001, 2, 3, 3, 10, id="more tiles than warps"),
        pytest.param(9_000_000, 1, 1, 1, 3, id="more neurons than shared memory holds"),
    ],
)
def test_sizes(rng, size, length, period, longest_delay, steps):
    assert_as_numpy(recurrent(rng, size, length, period, longest_delay), steps)


@pytest.mark.parametrize("size", [500, 6000])
def test_a_burst_of_all_neurons_in_every_step_loses_nothing(rng, size):
    sources = sim.Population("sources", size, Summer(threshold=0))
    targets, _ = summers(rng, "targets", 900)
    lengths = rng.choice([0, 1, 127, 128, 129, 256, 257, 385], size)
    lengths[3] = 100_000
    W = whole_matrix(rng, lengths, 900)
    projections = [
        sim.Projection(sources, targets, W),
        sim.Projection(sources, targets, W.with_data(1)),
    ]
    assert_as_numpy(sim.Network([sources, targets], projections), 4)


def test_threads_find_their_targets_in_sorted_rows(rng):
    (sources, drive), (targets, _) = summers(rng, "sources", 60, 3), summers(rng, "targets", 9000)
    W = whole_matrix(rng, rng.choice([255, 256, 3000], 60), 8000)
    indices, ends = np.array(W.indices), np.asarray(W.indptr)
    for row in range(50):
        indices[ends[row] : ends[row + 1]].sort()
    W = jo.CSR((W.data, indices, W.indptr), shape=W.shape)
    projection = sim.Projection(sources, targets[700:8700], W, delay_steps=3)
    assert_as_numpy(sim.Network([sources, targets], [projection], [drive]), 20)


def test_many_populations_and_projections_between_slices(rng):
    populations, inputs = zip(
        *(summers(rng, f"p{i}", 90 + 110 * i, 4) for i in range(9)), strict=True
    )
    projections = []
    for i, j in rng.integers(9, size=(40, 2)):
        source, target = populations[i][rng.integers(40) :], populations[j][rng.integers(40) : -5]
        W = whole_matrix(rng, rng.poisson(3, source.size), target.size)
        projections.append(sim.Projection(source, target, W, delay_steps=rng.integers(1, 9)))
    assert_as_numpy(sim.Network(populations, projections, inputs), 30)


@pytest.mark.parametrize(("size", "length"), [(60, 10), (5000, 130)])
def test_stdp_sums_over_all_pairs_of_spikes(rng, x64, size, length):
    raster = rng.random((40, size)) < 0.1
    steps, ids = np.nonzero(raster)
    cells = sim.SpikeSource("cells", size, 0.1 * steps, ids)
    W = whole_matrix(rng, np.full(size, length), size)
    rule = sim.STDP(potentiation=0.3, depression=0.2, low=-1e3, high=1e3, tau_pre=1, tau_post=2)
    projection = sim.Projection(cells, cells, W, plasticity=rule, name="learning")
    network = sim.Network([cells], [projection], dtype=np.float64)
    state, _ = network.run(network.init(), 40)

    lag = 0.1 * (np.arange(40) - np.arange(40)[:, None])
    window = np.where(lag >= 0, 0.3 * np.exp(-lag / 1), -0.2 * np.exp(lag / 2))
    change = (raster.T @ window @ raster)[entry_rows(W.indptr), W.indices]
    assert_close(state.weights["learning"], W.data + change, 1e-10)


@pytest.mark.parametrize(("members", "size"), [(3, 5000), (300, 70)])
def test_vmap_sweeps_parameters_weights_and_lengths(rng, members, size):
    network = recurrent(rng, size, 300 if size < 100 else 8, period=4)
    (cells,), (projection,) = network.populations, network.projections

    def variant(current, gain):
        W = projection.W.with_data(projection.W.data * gain)
        changes = {
            "inputs": [sim.Constant(cells, current)],
            "projections": [projection.replace(W=W)],
        }
        return network.replace(**changes)

    def counts(current, gain, steps):
        return variant(current, gain).run(network.init(), steps, sim.Counts(cells))[1]

    sweep = rng.integers(1, 4, members), rng.integers(-1, 3, members), rng.integers(8, 20, members)
    results = jax.jit(jax.vmap(counts))(*sweep)
    for i in {0, 1, members // 2, members - 1}:
        raster = expected_of(variant(sweep[0][i], sweep[1][i]), sweep[2][i])[0]["cells"]
        assert_equal(results[i], raster.sum(0))


def test_nested_and_empty_sweeps_of_a_plastic_noisy_network(rng):
    network, start = everything(rng, np.float32)

    def outcome(seed, v):
        variables = start.variables | {"lif": start.variables["lif"] | {"v": v}}
        return network.run(start.replace(seed=seed, variables=variables), 100, all_spikes(network))

    seeds = rng.integers(2**32, size=(2, 2), dtype=np.uint32)
    vs = rng.uniform(-65, -50, (3, 300)).astype(np.float32)
    sweep = jax.vmap(jax.vmap(outcome, (None, 0)), (0, None))
    results = sweep(seeds, vs)
    for i, j in (0, 0), (1, 2):
        assert_identical(jax.tree.map(lambda x: x[i, j], results), outcome(seeds[i], vs[j]))  # noqa: B023
    assert sweep(seeds[:0], vs)[1]["relay"].shape == (0, 3, 100, 50)


def test_a_sweep_spreads_over_devices(rng):
    network, count = recurrent(rng, 50, 5, period=4), jax.device_count()
    (cells,) = network.populations
    mesh = jax.make_mesh((count,), ("sweep",), axis_types=(jax.sharding.AxisType.Auto,))
    variant = lambda current: network.replace(inputs=[sim.Constant(cells, current)])
    counts = lambda current: variant(current).run(network.init(), 20, sim.Counts(cells))[1]
    sweep = jax.shard_map(jax.vmap(counts), mesh=mesh, in_specs=P("sweep"), out_specs=P("sweep"))
    currents = np.arange(1.0, 2 * count + 1)
    expected = [expected_of(variant(x), 20)[0]["cells"].sum(0) for x in currents]
    assert_equal(jax.jit(sweep)(currents), expected)


def test_runs_in_a_scan_and_on_threads_leave_their_inputs_alone(rng):
    network = recurrent(rng, 5000, 5, period=4)
    start, record = network.init(), sim.Counts(network.populations[0])
    expected = expected_of(network, 30)[0]["cells"]
    _, counts = jax.lax.scan(lambda state, _: network.run(state, 10, record), start, length=3)
    assert_equal(counts, expected.reshape(3, 10, -1).sum(1))
    with ThreadPoolExecutor(4) as pool:
        for counts in pool.map(lambda _: np.asarray(network.run(start, 30, record)[1]), range(8)):
            assert_equal(counts, expected.sum(0))
    assert_identical(jax.jit(lambda n: network.run(start, n)[0])(0), network.init())


@pytest.mark.many_launches
def test_platforms_without_a_kernel_get_the_same(rng):
    network = recurrent(rng, 70, 5, period=4)
    (cells,), start = network.populations, network.init()
    probes = sim.Counts(cells[3:]), sim.Spikes(cells[1:40]), sim.Trace(cells[:9], every=4)
    resolution = runner_of(network).resolution
    plan = lower(network, resolution, indexes_of(network, resolution))
    state, arrays = run_in_steps(plan, start, jnp.int32(20), probes, 20)
    expected, records = network.run(start, 20, list(probes))
    assert_close((visible(state), arrays), (visible(expected), records), 0)


@pytest.mark.parametrize(("dtype", "planes"), [(np.float32, 3), (np.float64, 5)])
def test_the_engine_lowers_for_cuda_with_or_without_a_gpu(rng, x64, dtype, planes):
    network, start = everything(rng, dtype)
    run = lambda seed: network.run(start.replace(seed=seed), 9, all_spikes(network))
    exporter = jax.export.export(
        jax.jit(jax.vmap(run)), platforms=["cuda"], disabled_checks=jo.export_checks()
    )
    text = exporter(np.zeros((7, 2), np.uint32)).mlir_module()
    (call,) = (line for line in text.splitlines() if "@jax_ops_v1_simulate" in line)
    pending = sum(len(x) * -(-x.shape[1] // 256) * 256 for x in jax.tree.leaves(start.pending))
    assert f"tensor<7x{planes}x{2 * pending}xui32>" in call and "stablehlo.while" not in text


@pytest.mark.parametrize("plasticity", [None, sim.STDP(potentiation=0, depression=0, high=9)])
def test_traced_columns_outside_the_matrix_are_padding(plasticity):
    sources = sim.Population("sources", 3, Summer(threshold=0))
    targets = sim.Population("targets", 4, Summer(threshold=1e6))
    indices = np.int32([0, 4, -1, 2**31 - 1, 1, 2, 2, 2, 3])

    @jax.jit
    def potentials(W, delays):
        projection = sim.Projection(sources, targets, W, delay_steps=delays, plasticity=plasticity)
        network = sim.Network([sources, targets], [projection], max_delay=0.2)
        return network.run(network.init(), 10)[0].variables["targets"]["v"]

    delays = np.int32([1, 1, 1, 1, 2, 2, 2, 2, 1])
    W = traced_matrix(np.ones(9, np.float32), indices, np.int32([0, 4, 8, 9]), (3, 4))
    assert_equal(potentials(W, delays), [9, 8, 24, 9])


@pytest.mark.parametrize("weights", [[1e-30, 3e-30], [1e30, -3e29], [1.0, 2.0**-20], [np.nan, 1.0]])
def test_weights_of_any_size_arrive(weights):
    source = sim.Population("source", 1, Summer(threshold=0))
    targets = sim.Population("targets", 2, Summer(threshold=np.inf))
    W = jo.CSR((np.ones(2, np.float32), [0, 1], [0, 2]), shape=(1, 2))

    @jax.jit
    def potentials(data):
        network = sim.Network(
            [source, targets], [sim.Projection(source, targets, W.with_data(data))]
        )
        return network.run(network.init(), 2)[0].variables["targets"]["v"]

    got = potentials(np.float32(weights))
    if np.isnan(weights[0]):
        assert np.isnan(got[0]) and (np.isnan(got[1]) or got[1] == 1)
    else:
        assert_equal(got, np.float32(weights))


@needs_gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_trial_sums_in_units_of_its_largest_weight(x64, dtype):
    """Any unit gives right sums, but only this one gives them quickly."""
    source = sim.Population("source", 1, Summer(threshold=0))
    target = sim.Population("target", 1, Summer(threshold=np.inf))
    sizes, own = [1] * 70 + [50_000, 40_000], np.array([0.0, -3.0, 2.0**20], dtype)

    def sums(last):
        weights = [np.zeros(size, dtype) for size in sizes]
        weights[-2][-1], weights[-1] = 1.5, jnp.asarray(weights[-1]).at[-1].set(last)
        matrices = [jo.CSR((w, np.zeros(len(w), int), [0, len(w)]), shape=(1, 1)) for w in weights]
        projections = [sim.Projection(source, target, W) for W in matrices]
        network = sim.Network([source, target], projections, dtype=dtype)
        return jax.tree.leaves(network.run(network.init(), 1)[0].remainder["target"])[0]

    words = np.array(jax.vmap(sums)(own)).view(np.int64).sum((2, 3, 4))
    bits = 61 - (sum(sizes) + len(sizes)).bit_length()
    units = 2.0 ** (np.frexp(np.maximum(abs(own), 1.5))[1] - bits)
    assert_equal(words[:, 0] * units / 2, np.float64(own) + 1.5)
    assert not words[:, 1:].any()


def test_a_network_of_another_size_sees_its_model_as_it_now_is():
    class Climber(Summer):
        def update(self, state, drive, clock):
            return super().update({"v": state["v"] + rise}, drive, clock)

    for size, rise in (2, 1.0), (3, 5.0):
        network = sim.Network([sim.Population("cells", size, Climber(threshold=np.inf))])
        assert_equal(network.run(network.init(), 2)[0].variables["cells"]["v"], [2 * rise] * size)
