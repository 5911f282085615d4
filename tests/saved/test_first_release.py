"""What the first release saved opens whole, and goes on to the right results."""

import io
import lzma
import pickle
from collections import OrderedDict
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.sparse

import jax_ops as jo
from jax_ops import sim
from tests.saved import objects
from tests.sim.networks import assert_identical
from tests.support import assert_close, assert_equal, entry_rows, random_spikes

FOLDER = Path(__file__).parent / "first"
PRE, POST, WEIGHTS = objects.table()
DENSE = scipy.sparse.coo_array((WEIGHTS, (PRE, POST)), objects.SHAPE).toarray()


def unpickled():
    return pickle.loads(lzma.decompress((FOLDER / "objects.pickle.xz").read_bytes()))


def from_equinox(name, like):
    file = io.BytesIO(lzma.decompress((FOLDER / f"{name}.eqx.xz").read_bytes()))
    return eqx.tree_deserialise_leaves(file, like)


def from_orbax(name, like):
    checkpoint = pytest.importorskip("orbax.checkpoint", exc_type=ImportError)
    with checkpoint.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDER / f"{name}.orbax", like)


@pytest.mark.parametrize("load", [lambda *_: unpickled(), from_equinox, from_orbax])
def test_matrices(rng, load):
    saved = load("matrices", objects.matrices(gain=2))
    U, V = objects.factors()
    counts = scipy.sparse.coo_array((np.ones(len(PRE)), (PRE, POST)), objects.SHAPE).toarray()
    expected = {
        **dict.fromkeys(["plain", "prepared", "scatter"], DENSE),
        **dict.fromkeys(["transposed", "deterministic"], DENSE.T),
        "low_rank": counts * (U @ V.T),
        "procedural": objects.matrices()["procedural"].todense(),
    }
    for name, dense in expected.items():
        by_row, by_column = (random_spikes(rng, (20, size)) for size in dense.shape)
        assert_close(by_row @ saved[name], by_row @ dense)
        assert_close(saved[name] @ by_column[0], dense @ by_column[0])
    W, s = saved["prepared"], random_spikes(rng, objects.ROWS)
    assert_equal(jax.grad(lambda w: (s @ W.with_data(w)).sum())(W.data), s[entry_rows(W.indptr)])
    np.testing.assert_allclose(saved["int8"].dequantize(), V.T, atol=3 / 254)


def test_spikes_moments_and_plain_values():
    saved = unpickled()
    assert_equal(saved["packed"].unpack(), WEIGHTS[: objects.ROWS] > 4)
    merged = jo.merge_moments(saved["moments"], saved["moments"])
    assert_close(merged.std(), np.array([WEIGHTS[k:100:3].std() for k in range(3)]))
    assert saved["values"] == (sim.Clock(0.1, "exact"), (1, 2, 3), sim.Group("lif", 3, 9))


def test_int8_arrays_and_recordings():
    with np.load(FOLDER / "int8.npz") as arrays:
        Q = jo.QuantizedInt8(**arrays)
    np.testing.assert_allclose(Q.dequantize(), objects.factors()[1].T, atol=3 / 254)
    for suffix in "", ".gz", ".xz", ".bz2":
        frames = jo.io.read_spire(FOLDER / f"frames.spire{suffix}")
        assert_equal(frames, WEIGHTS[:60].reshape(12, 5))


def timed_as_then():
    network = objects.network()
    plastic, *others = network.projections
    plastic = plastic.replace(plasticity=plastic.plasticity.replace(timing="emission"))
    return network.replace(projections=[plastic, *others])


def assert_goes_on(network, state):
    _, _, probes, (end, (*counts, spikes, v)) = unpickled()["network"]
    state, (*got_counts, got_spikes, got_v) = network.run(state, objects.STEPS, probes)
    assert all(each.sum() > 10 for each in counts)
    assert_identical((got_counts, got_spikes), (counts, spikes))
    assert_close(got_v, v, 1e-4)
    for field in "step", "variables", "weights", "pending":
        assert_close(getattr(state, field), getattr(end, field), 1e-3)


def test_a_plastic_delayed_network_goes_on():
    network, state, _, (end, _) = unpickled()["network"]
    assert_goes_on(network, state)
    assert_goes_on(timed_as_then(), pickle.loads(pickle.dumps(state)))
    stepped, _ = jax.lax.scan(lambda state, _: network.step(state), state, length=objects.STEPS)
    assert_close(stepped.weights, end.weights, 1e-4)


def test_its_state_goes_on_with_spikes_that_pair_at_arrival():
    network, (then, state, _, _) = objects.network(), unpickled()["network"]
    # Frozen, both timings deliver the same, which shows that no spike on its way is lost.
    probe = sim.Trace(network.populations[0])
    got, expected = (x.frozen().run(state, 60, probe)[1] for x in (network, then))
    assert_close(got, expected, 1e-5)
    whole, half = network.run(state, 60)[0], pickle.loads(pickle.dumps(network.run(state, 30)[0]))
    assert_identical(network.run(half, 30)[0], whole)
    assert np.any(whole.weights["lif_to_lif"] != state.weights["lif_to_lif"])


@pytest.mark.parametrize("load", [from_equinox, from_orbax])
def test_the_leaves_of_a_state_go_on(load):
    network = timed_as_then()
    fresh = network.init(jax.random.key(0))
    like = OrderedDict(
        step=fresh.step,
        seed=fresh.seed,
        variables=fresh.variables,
        weights=fresh.weights,
        pending=fresh.pending,
        remainder=fresh.pending,
    )
    assert_goes_on(network, sim.State(**load("state", like)))


def test_a_reservoir_and_a_model_of_the_user_go_on():
    saved = unpickled()
    reservoir, state, inputs, features = saved["reservoir"]
    assert_close(reservoir.run(state, inputs)[1], features)
    counting = sim.Network([sim.Population("cells", 2, objects.Counter())])
    assert_equal(counting.run(saved["counting"], 5)[0].variables["cells"]["count"], [12, 12])
