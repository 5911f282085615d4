"""The layers in both frameworks, against NumPy, and under optimisers and checkpoints."""

import importlib
import runpy
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_ops as jo
from jax_ops import equinox as eq
from tests.support import assert_close, assert_equal, raises_each


@pytest.fixture(params=["equinox", "flax"])
def layers(request):
    if request.param == "flax":
        # Flax uses JAX's private modules, so it may not import beside the newest jax.
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    return importlib.import_module(f"jax_ops.{request.param.replace('flax', 'nnx')}")


def sparse(rng, rows, columns):
    return jo.CSR.fromdense(
        np.float32(rng.normal(size=(rows, columns)) * (rng.random((rows, columns)) < 0.5))
    )


def neurons_in_numpy(x, tau, W=None, threshold=1.0, soft=False, adaptation=0.0, slow=1.0):
    v, a, y, ys = 0, 0, np.zeros(x.shape[1:]), []
    for current in np.float64(x):
        y = v = np.exp(-1 / tau) * v + current + (0 if W is None else y @ W)
        if threshold is not None:
            y = 1.0 * (v > threshold + adaptation * a)
            v, a = v - threshold * y if soft else v * (1 - y), np.exp(-1 / slow) * a + y
        ys.append(y)
    return np.stack(ys)


def test_neurons_follow_their_equations_in_one_kernel(rng, layers):
    x, tau, W = np.float32(rng.uniform(0, 1, (30, 2, 5))), rng.uniform(2, 9, 5), sparse(rng, 5, 5)
    dense, adaptive = (
        np.asarray(W.todense()),
        layers.AdaptiveLIF(tau, tau_adaptation=7, adaptation=0.5),
    )
    for layer, expected in [
        (layers.LI(tau), neurons_in_numpy(x, tau, threshold=None)),
        (layers.LIF(np.inf, 1.5, soft_reset=True), neurons_in_numpy(x, np.inf, None, 1.5, True)),
        (layers.Recurrent(layers.LIF(tau), dense), neurons_in_numpy(x, tau, dense)),
        (layers.Recurrent(adaptive, W), neurons_in_numpy(x, tau, dense, adaptation=0.5, slow=7)),
    ]:
        assert_close(layer(x), expected)
        assert jo.explain_scan(layer.step, layer.start(x[0]), x).fused


@pytest.mark.parametrize("is_dense", [False, True])
def test_delays_shift_each_entry_and_are_reflected_at_the_ends(rng, layers, is_dense):
    W, delays = np.float32([[2, 3], [5, 7]]), np.float32([[0, 1.25], [3, 2]])
    layer = layers.Delayed(W if is_dense else jo.CSR.fromdense(W), 3, delays)
    x = np.zeros((5, 1, 2), np.float32)
    x[0, 0, 0] = x[1, 0, 1] = 1
    assert_close(layer(x)[:, 0], np.array([[2, 0], [0, 2.25], [0, 0.75], [0, 7], [5, 0]]))
    assert_close(layer(x, width=2.0).sum(0)[0], W.sum(0))
    assert jo.explain_scan(layer.step, layer.start(x[0]), x).fused
    moved = jax.tree.map(lambda x: x * 2 - 1 if x.dtype == np.float32 else x, layer)
    assert_close(moved.delays.ravel(), np.array([1, 1.5, 1, 3]))


def test_linear_layers(rng, layers):
    W, x = sparse(rng, 40, 3), np.float32(rng.normal(size=(4, 2, 40)))
    assert_close(
        layers.SparseLinear(W, use_bias=True)(x > 0), (x > 0) @ W.to_scipy_sparse().toarray()
    )
    w = np.asarray(W.todense())
    counts, threshold = jo.dynamic_spikes(x)
    rounded = np.asarray(counts * threshold)
    assert_close(layers.SpikeLinear(w)(x), rounded @ np.asarray(jo.fake_quantize_int8(w.T)).T, 1e-4)
    gradient = jax.grad(lambda w: layers.SpikeLinear(w)(x).sum())(w)
    assert_close(gradient, np.tile(rounded.sum((0, 1))[:, None], 3), 1e-4)


def network(layers, rng):
    return [
        layers.SparseLinear(sparse(rng, 6, 5), use_bias=True),
        layers.Recurrent(layers.AdaptiveLIF(np.linspace(2, 9, 5)), sparse(rng, 5, 5).prepare()),
        layers.Delayed(jo.connect.fixed_outdegree(jax.random.key(rng.integers(99)), (5, 4), 2), 3),
        layers.LI(),
    ]


def test_only_weights_are_trained_averaged_and_cast(rng, layers):
    x, is_flax = np.float32(rng.uniform(0, 2, (12, 2, 6))), layers.__name__.endswith("nnx")
    if is_flax:
        from flax import nnx

        graph, weights, rest = nnx.split(nnx.Sequential(*network(layers, rng)), nnx.Param, ...)
        joined = lambda weights, rest: nnx.merge(graph, weights, rest)
    else:
        weights, rest = eqx.partition(eqx.nn.Sequential(network(layers, rng)), eqx.is_inexact_array)
        joined = eqx.combine
    loss = jax.jit(lambda weights, rest: jnp.square(joined(weights, rest)(x)).mean())
    gradients = jax.grad(loss)(weights, rest)
    assert [bool(x.any()) for x in jax.tree.leaves(gradients)] == [True] * 5
    assert all(jnp.issubdtype(x.dtype, jnp.integer) for x in jax.tree.leaves(rest))
    optimizer = optax.adamw(
        0.02, weight_decay=0.1, mask=lambda x: jax.tree.map(lambda x: x.size > 5, x)
    )
    after = optax.apply_updates(
        weights, optimizer.update(gradients, optimizer.init(weights), weights)[0]
    )
    assert loss(optax.incremental_update(after, weights, 0.5), rest) < loss(weights, rest)
    y = joined(jax.tree.map(lambda x: x.astype(jnp.bfloat16), weights), rest)(
        x.astype(jnp.bfloat16)
    )
    assert y.dtype == jnp.bfloat16 and y.any()


def test_a_checkpoint_brings_its_own_structure(layers, tmp_path):
    x = np.ones((4, 2, 9), np.float32)
    saved, other = (
        layers.SparseLinear(jo.connect.fixed_outdegree(jax.random.key(k), (9, 9), 2).prepare())
        for k in range(2)
    )
    assert (saved(x) != other(x)).any()
    if layers is eq:
        eqx.tree_serialise_leaves(tmp_path / "model.eqx", saved)
        other = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", other)
    else:
        import orbax.checkpoint
        from flax import nnx

        with orbax.checkpoint.StandardCheckpointer() as files:
            files.save(tmp_path / "model", nnx.state(saved))
            files.wait_until_finished()
            nnx.update(other, files.restore(tmp_path / "model", nnx.state(other)))
    assert_equal(other(x), saved(x))


test_errors = raises_each(
    {
        TypeError: {
            "W must be a jax_ops.CSR": lambda: eq.SparseLinear(np.eye(2)),
            "neurons must be an LIF": lambda: eq.Recurrent(jo.sim.LIF(), np.eye(2)),
            "tau is not trained": lambda: jax.jit(eq.LIF)(2.0),
        },
        ValueError: {
            "tau is 0, but must be positive": lambda: eq.LIF(0),
            "surrogate must be one of": lambda: eq.LIF(surrogate="fast"),
            "tau has shape (3,)": lambda: eq.LI(np.ones(3))(np.ones((4, 2))),
            "W must be square": lambda: eq.Recurrent(eq.LIF(), np.ones((2, 3))),
            "must have shape (..., 2)": lambda: eq.Recurrent(eq.LIF(), np.eye(2))(np.ones((4, 3))),
            "must be from 0 to 3": lambda: eq.Delayed(np.eye(2), 3, 4),
            "first axis of steps": lambda: eq.LIF()(1.0),
        },
    }
)


@pytest.mark.parametrize("name", ["flax", "equinox"])
def test_the_example_learns_in_few_lines(name, capsys):
    pytest.importorskip("flax.nnx" if name == "flax" else name, exc_type=ImportError)
    path = Path(__file__).parents[2] / f"examples/in_{name}.py"
    names = runpy.run_path(str(path), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 80
    x, reports = names["spikes"][:, :32], []
    for layer in getattr(names["model"], "layers", names["model"]):
        if hasattr(layer, "step"):
            reports.append(jo.explain_scan(layer.step, layer.start(x[0]), x).fused)
        x = layer(x) if name == "flax" or hasattr(layer, "step") else jax.vmap(jax.vmap(layer))(x)
    assert len(reports) >= 2 and all(reports) and len(path.read_text().splitlines()) < 40
