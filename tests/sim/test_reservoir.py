import jax
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import sim
from tests.support import assert_close


def stored(side=6):
    weights = jax.nn.initializers.normal(0.3)
    return jo.connect.small_world_torus(jax.random.key(0), side, weights=weights)


def low_rank(side=6):
    U, V = np.random.default_rng(1).normal(0, 0.4, (2, side**2, 3)).astype(np.float32)
    return jo.LowRank(stored(side), U, V)


def dense(W):
    return np.asarray((W.tocsr() if isinstance(W, jo.LowRank) else W).todense(), np.float64)


@pytest.mark.parametrize("matrix", [stored, low_rank])
def test_features_equal_numpy(rng, matrix):
    leak, inputs = rng.uniform(0.1, 0.5, 36), rng.normal(0.2, 0.5, (40, 36))
    reservoir = sim.Reservoir(matrix(), leak=leak, rest=-0.5, threshold=0.7, tau=3, scale=2)
    v, fired, last, expected = np.full(36, -0.5), np.zeros(36), np.full(36, -np.inf), []
    for t, row in enumerate(inputs):
        v = -0.5 + (v + 0.5) * (1 - leak) + row + fired @ dense(reservoir.W)
        fired = v > 0.7
        v[fired], last[fired] = -0.5, t
        expected.append([*np.exp((last - t) / 3), *(v + 0.5) / 2, 1])
    expected = np.array(expected)
    assert (expected[:, :36] == 1).sum() > 100

    state, first = reservoir.run(reservoir.init(), inputs[:19])
    state, middle = reservoir.step(state, inputs[19])
    _, rest = reservoir.run(state, inputs[20:], every=5)
    assert_close((first, middle, rest), (expected[:19], expected[19], expected[24::5]))
    batch = jax.vmap(lambda x: reservoir.run(reservoir.init(), x)[1])(np.stack([-inputs, inputs]))
    assert_close(batch[1], expected)


@pytest.mark.parametrize("matrix", [stored, low_rank])
def test_scaling_by_rms_and_bifurcation(matrix):
    reservoir = sim.Reservoir(matrix(), leak=0.2, rest=-1, threshold=2)
    rms = lambda W: np.linalg.norm(dense(W)) / np.sqrt(W.nnz)
    assert_close(rms(reservoir.scaled_to_rms(0.7).W), 0.7)
    assert_close(rms(reservoir.scaled_to_bifurcation(1.5, period=3).W), 1.5 * 3 * (1 - 0.8**3))
    assert type(reservoir.scaled_to_rms(1).W) is type(reservoir.W)


@pytest.mark.parametrize(("matrix", "side"), [(stored, 6), (low_rank, 6), (stored, 25)])
def test_scaling_to_a_spectral_radius(matrix, side):
    W = sim.Reservoir(matrix(side)).scaled_to_radius(0.9).W
    np.testing.assert_allclose(abs(np.linalg.eigvals(dense(W))).max(), 0.9, rtol=1e-3)


@pytest.mark.parametrize(("multiple", "fires"), [(0.99, False), (1.01, True)])
def test_the_bifurcation_is_where_a_regular_train_starts_to_fire_its_target(multiple, fires):
    reservoir = sim.Reservoir(jo.CSR.fromdense([[0, 1.0], [0, 0]]), leak=0.1)
    reservoir = reservoir.scaled_to_bifurcation(multiple, period=4)
    _, features = reservoir.run(reservoir.init(), np.outer(np.arange(200) % 4 == 0, [2, 0]))
    assert (features[-1, 1] > 0) == fires
