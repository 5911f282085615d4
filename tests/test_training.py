"""The training example, and sparse matrices inside the modules of other libraries."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_ops as jo
from examples import train_snn
from tests.support import assert_close, entry_rows, run_example


@pytest.mark.many_launches
@pytest.mark.parametrize("regrow", [0, 0.2])
def test_the_example_learns_the_digits(tmp_path, monkeypatch, capsys, regrow):
    options = "--regrow", regrow, "--plot", tmp_path / "a.png"
    printed = run_example(train_snn, monkeypatch, capsys, *options)
    assert float(re.search(r"held-out accuracy: (\S+)%", printed)[1]) >= 95
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


# In f64, since a neuron that rounding takes across its threshold would change all that follows.
@pytest.mark.parametrize("deterministic", [False, True])
def test_its_gradients_equal_a_dense_twins(rng, x64, deterministic):
    network = train_snn.connect(100, rng, deterministic)
    train, labels = rng.random((12, 20, 64)) < 0.3, rng.integers(10, size=20)
    weights = train_snn.Network(*(W.data for W in network))
    sparse = jax.grad(
        lambda weights: train_snn.loss(train_snn.with_weights(network, weights), train, labels)
    )(weights)
    twin = train_snn.Network(*(W.to_scipy_sparse().toarray() for W in network))
    dense = jax.grad(train_snn.loss)(twin, train, labels)
    for W, got, whole in zip(network, sparse, dense, strict=True):
        assert abs(got).max() > 1e-3
        assert_close(got, whole[entry_rows(W.indptr), W.indices], 1e-11)


@pytest.fixture
def problem(rng, preparation):
    """A matrix, spikes, and its weights after one step down the gradient of `y.sum()`."""
    W = jo.CSR.fromdense(np.float32(rng.integers(0, 3, (30, 20))))
    s = rng.random((8, 30)) < 0.3
    return W, s, W.data - 0.5 * s.sum(axis=0)[entry_rows(W.indptr)]


class EquinoxSynapses(eqx.Module):
    W: jo.CSR

    def __call__(self, s):
        return s @ self.W


def test_inside_an_equinox_module(problem, tmp_path):
    W, s, expected = problem
    model, optimizer = EquinoxSynapses(W), optax.sgd(0.5, momentum=0.9)

    @eqx.filter_jit
    def step(model, state):
        gradients = eqx.filter_grad(lambda model: jax.vmap(model)(s).sum())(model)
        return eqx.apply_updates(model, optimizer.update(gradients, state)[0])

    trained = step(model, optimizer.init(eqx.filter(model, eqx.is_inexact_array)))
    assert_close(trained.W.data, expected)
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", trained)
    loaded = eqx.tree_deserialise_leaves(
        tmp_path / "model.eqx", jax.tree.map(jnp.zeros_like, model)
    )
    assert_close(loaded(s), s @ W.with_data(expected).to_scipy_sparse())


def test_inside_a_flax_nnx_module(problem):
    # Flax uses JAX's private modules, so it may not import beside the newest jax.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class NnxSynapses(nnx.Module):
        """The weights are a parameter. The structure is state that no optimizer sees."""

        def __init__(self, W):
            self.weights = nnx.Param(W.data)
            self.structure = nnx.Variable(W.with_data(1.0))

        def __call__(self, s):
            return s @ self.structure.get_value().with_data(self.weights[...])

    W, s, expected = problem
    model = NnxSynapses(W)
    optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(s).sum())(model))

    step(model, optimizer)
    assert_close(model.weights[...], expected)
    assert_close(nnx.merge(*nnx.split(model))(s), s @ W.with_data(expected).to_scipy_sparse())


def test_inside_a_brainstate_model(monkeypatch, capsys):
    # Like Flax, it may not import beside the newest jax.
    pytest.importorskip("brainstate", exc_type=ImportError)
    from examples import in_brainstate as example

    W, currents = example.build()
    dense = W.to_scipy_sparse().toarray()
    rates = example.Network(example.Synapses(W)).rates(currents)
    assert_close(rates, example.Network(lambda spikes: spikes @ dense).rates(currents))
    first, last = map(float, re.findall(r"\d+\.\d+", run_example(example, monkeypatch, capsys)))
    assert last < first / 10
