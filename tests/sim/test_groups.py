"""Neurons that are chosen by index or by mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import sim
from tests.sim.networks import Summer, expected_of, scanned, summers, whole_matrix
from tests.support import assert_equal, entry_rows, raises_each

CELLS = sim.Population("cells", 9, sim.LIF())

pytestmark = pytest.mark.many_launches


def test_a_group_keeps_the_order_of_its_indices():
    group = CELLS[2:][np.array([5, 0, -1, 3])]
    assert (group.ids.tolist(), group.size) == ([7, 2, 8, 5], 4)
    assert group[[True, False, True, True]][::-1].ids.tolist() == [5, 8, 7]
    assert CELLS[jnp.arange(9) % 4 == 0] == CELLS[::4] == CELLS[range(0, 9, 4)] != CELLS[::-4]
    assert CELLS[[3, 4]] == CELLS[3:5]


@pytest.mark.parametrize("size", [60, 6000])
def test_projections_inputs_and_probes_take_any_neurons(rng, size):
    cells, drive = summers(rng, "cells", size, 6)
    some = lambda: rng.permutation(size)[: size // 3]
    projections, spread = [], []
    for source, target in (
        (some(), some()),
        (np.sort(some()), np.arange(4, size)),
        (np.arange(9), some()),
    ):
        W = whole_matrix(rng, rng.poisson(5, len(source)), len(target))
        delays = rng.integers(1, 5, W.nnz)
        projections.append(sim.Projection(cells[source], cells[target], W, delay_steps=delays))
        edges = source[entry_rows(W.indptr)], target[np.asarray(W.indices)]
        W, delays = (jo.CSR.from_edges(*edges, x, shape=(size, size)) for x in (W.data, delays))
        spread.append(
            sim.Projection(
                cells,
                cells,
                jo.CSR((W.data, W.indices, W.indptr), shape=W.shape),
                delay_steps=delays.data,
            )
        )
    inputs, whole = [drive], [drive]
    for kind in sim.Constant, sim.Constant, sim.Timed, sim.Timed:
        ids, current = some(), rng.integers(3, size=size // 3)
        inputs.append(
            kind(cells[ids], current if kind is sim.Constant else np.tile(current, (30, 1)))
        )
        whole.append(sim.Constant(cells, np.bincount(ids, current, size)))
    rasters, v = expected_of(sim.Network([cells], spread, whole), 30)

    network, ids = sim.Network([cells], projections, inputs), some()
    probes = sim.Counts(cells[ids]), sim.Spikes(cells[ids]), sim.Trace(cells[ids], every=30)
    counts, spikes, trace = network.run(network.init(), 30, probes)[1]
    assert_equal(spikes.unpack(), rasters["cells"][:, ids])
    assert_equal(counts, rasters["cells"].sum(0)[ids])
    assert_equal(trace[0], v["cells"][ids])
    assert_equal(scanned(network, network.init(), 30)[1]["cells"], rasters["cells"])


def test_random_and_shared_inputs_reach_only_the_chosen():
    cells = sim.Population("cells", 9, Summer(threshold=np.inf))
    inputs = [
        sim.Poisson(cells[[6, 0]], [1e5, 1e4]),
        sim.Poisson(cells[[3, 1]], 1e5, weight=-1),
        sim.Noise(cells[[8, 2]], [1, 0]),
        sim.Timed(cells[[7, 4]], np.ones(10)),
    ]
    network = sim.Network([cells], inputs=inputs)
    v = np.asarray(network.run(network.init(jax.random.key(0)), 100)[0].variables["cells"]["v"])
    assert_equal(v[[2, 4, 5, 7]], [0, 10, 0, 10])
    expected = np.array([100, -1000, -1000, 1000])
    assert np.all(abs(v[[0, 1, 3, 6]] - expected) < 4 * abs(expected) ** 0.5) and v[8] % 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("delay_steps", [1, 7])
def test_sparse_and_dense_drive_draw_what_step_draws(rng, x64, dtype, delay_steps):
    cells = sim.Population("cells", 6000, Summer(threshold=np.inf))
    shares = np.resize(np.repeat([0, 0.01, 1, 0.2, 0.3, 0, 0.1], 256), cells.size)
    rates = [rng.uniform(0, 3e4, cells.size) * (rng.random(cells.size) < shares) for _ in range(2)]
    inputs = [sim.Poisson(cells, rates[0]), sim.Poisson(cells, rates[1][::-1], weight=1000)]
    W = jo.connect.fixed_outdegree(jax.random.key(0), (cells.size,) * 2, 1)
    projection = sim.Projection(cells, cells, W, delay_steps=delay_steps)
    network = sim.Network([cells], [projection], inputs, dtype=dtype)
    state = network.init(jax.random.key(0))
    v = network.run(state, 17)[0].variables["cells"]["v"]
    assert_equal(v, scanned(network, state, 17)[0].variables["cells"]["v"])
    assert (v[rates[0] > 1e4] % 1000).all() and not v[rates[0] + rates[1][::-1] == 0].any()


def test_silenced_neurons_send_nothing():
    cells, sums = (
        sim.Population("cells", 4, Summer(threshold=0)),
        sim.Population("sums", 1, sim.LI(tau=np.inf)),
    )
    link = sim.Projection(cells, sums, np.float32([[1], [2], [4], [8]]))

    def outcome(where):
        inputs = [sim.Silence(cells[[3]]), sim.Silence(cells[[2, 0]], where)]
        network = sim.Network([cells, sums], [link], inputs)
        state, counts = network.run(network.init(), 2, sim.Counts(cells))
        return state.variables["sums"]["v"][0], counts, network.step(state)[1]["cells"]

    v, counts, fired = jax.vmap(outcome)(np.array([[False, False], [True, False]]))
    assert_equal(v, [7, 3])
    assert_equal(counts, [[2, 2, 2, 0], [2, 2, 0, 0]])
    assert_equal(fired, counts / 2)


test_errors = raises_each(
    {
        ValueError: {
            "neuron 8 of cells is chosen more than once": lambda: CELLS[[8, 1, -1]],
            "index[1] is 9, but must be among 9": lambda: CELLS[[0, 9]],
            "a mask must have 9 values": lambda: CELLS[np.ones(3, bool)],
            "one or more": lambda: CELLS[[]],
        },
        TypeError: {
            "a slice such as [3:4]": lambda: CELLS[3],
            "of integers, got float64": lambda: CELLS[[1.0]],
            "must be concrete": lambda: jax.jit(lambda ids: CELLS[ids].size)(np.arange(2)),
            "where must be bools": lambda: sim.Silence(CELLS, [1, 2]),
        },
    }
)
