"""NIR graphs, against other frameworks' recordings and against NumPy."""

import pickle
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import nir
import numpy as np
import pytest
import scipy.signal

import jax_ops as jo
from jax_ops import equinox as eq
from tests.support import assert_close, assert_equal, raises_each


def chain(*nodes, shape):
    names = ["input", *map(str, range(len(nodes))), "output"]
    parts = [nir.Input(np.array(shape)), *nodes, nir.Output(np.array(shape))]
    return graph(dict(zip(names, parts, strict=True)), list(pairwise(names)))


def graph(nodes, edges):
    return nir.NIRGraph(nodes, edges, metadata={}, type_check=False)


def through_a_file(graph, folder, dt):
    nir.write(folder / "graph.nir", graph)
    nir.read(folder / "graph.nir")  # With its own checks of types.
    return jo.nir.load(folder / "graph.nir", dt)


def test_one_neuron_fires_as_norse_and_the_exact_solution_do(reference_data):
    model = jo.nir.load(reference_data("nir/lif_norse.nir"), 1e-4)
    for name in "lif_norse.csv", "lif_exact.csv":
        given, _, fired = np.loadtxt(reference_data(f"nir/{name}"), delimiter=",").T
        assert_equal(model(given[:, None, None])[:, 0, 0], fired)
        assert np.flatnonzero(fired).tolist() == [460, 510, 710, 760]


def test_the_recurrent_graph_of_snntorch_equals_numpy_and_learns(rng, x64, reference_data):
    model = jo.nir.load(path := reference_data("nir/braille_noDelay_bias_zero.nir"), 1e-4)
    nodes, x = nir.read(path).nodes, 1.0 * (rng.random((40, 3, 12)) < 0.2)
    states = {"lif1.lif": (0, 0), "lif2": (0, 0)}

    def fire(name, given):
        own, (i, v) = nodes[name], states[name]
        i = i + 1e-4 / own.tau_syn * (own.w_in * given - i)
        v = v + 1e-4 / own.tau_mem * (own.r * i - v)
        states[name] = i, np.where(v > 1, 0, v)
        return 1.0 * (v > 1)

    affine = lambda name, x: x @ nodes[name].weight.T + nodes[name].bias
    hidden, expected = np.zeros((3, 38)), []
    for given in x:
        hidden = fire("lif1.lif", affine("fc1", given) + affine("lif1.w_rec", hidden))
        expected.append(fire("lif2", affine("fc2", hidden)))
    assert_equal(model(x), np.stack(expected))
    assert np.mean(expected) > 0.02
    gradients = jax.grad(lambda model: model(x).sum())(model)
    assert [bool(x.any()) for x in jax.tree.leaves(gradients)] == [True] * 6


@pytest.mark.parametrize(("name", "dt"), [("cnn_sinabs", 1), ("braille_noDelay_bias_zero", 1e-4)])
def test_a_dumped_model_runs_alike_at_any_dt(rng, reference_data, tmp_path, name, dt):
    model = jo.nir.load(reference_data(f"nir/{name}.nir"), dt)
    x = rng.random((12, 2, *model._shapes()["input"])) < 0.2
    y = model(x)
    assert y.any() and jo.explain_scan(model.step, model.start(x[0]), x).fused
    assert_equal(through_a_file(jo.nir.dump(model, 4 * dt), tmp_path, 4 * dt)(x), y)
    assert_equal(pickle.loads(pickle.dumps(model))(x), y)


def test_nodes_without_state(rng):
    x, w, b = (rng.normal(size=shape) for shape in [(2, 1, 4, 6, 6), (2, 2, 3, 2), 2])
    run = lambda node, x: jo.nir.load(chain(node, shape=x.shape[2:]), 1)(x)
    padded = np.pad(x, [(0, 0)] * 3 + [(1, 1), (0, 0)])
    each = [
        scipy.signal.correlate(padded[:, :, 2 * k : 2 * k + 2], w[None, None, k], "valid") + b[k]
        for k in range(2)
    ]
    assert_close(
        run(nir.Conv2d((6, 6), w, (2, 1), (1, 0), 1, 2, b), x), np.concatenate(each, 2)[..., ::2, :]
    )
    line, taps = x[:, :, 0, :1], np.array([[[1.0, 0, 10]]])
    spread = np.pad(line, [(0, 0)] * 3 + [(2, 2)])
    expected = spread[..., :-4] + 10 * spread[..., 4:]
    assert_close(run(nir.Conv1d(6, taps, 1, "same", 2, 1, np.zeros(1)), line), expected)
    pools, two = x.reshape(2, 1, 4, 3, 2, 3, 2).sum((4, 6)), np.array([2, 2])
    assert_close(run(nir.SumPool2d(two, two, 0 * two), x), pools)
    assert_close(run(nir.AvgPool2d(two, two, 0 * two), x), pools / 4)
    assert_close(run(nir.Flatten(np.array([4, 6, 6])), x), x.reshape(2, 1, 4, 36))
    assert_close(run(nir.Scale(x[0, 0]), x), x * x[0, 0])
    assert_close(run(nir.Linear(x[1, 0, 0, :2]), x), x @ x[1, 0, 0, :2].T)
    assert_equal(run(nir.Threshold(x[0, 0] / 2), x), x > x[0, 0] / 2)


def test_nodes_with_state():
    one, pulse = np.ones(1), np.float32([1, 0, 0, 0])[:, None, None]
    for node, expected in [
        (nir.I(4 * one), [2, 2, 2, 2]),
        (nir.LI(one, 4 * one, one), [3, 2, 1.5, 1.25]),
        (nir.CubaLI(one, one, 4 * one, 0 * one, 2), [2, 2, 1.5, 1]),
        (nir.IF(4 * one, one, 1.5 * one), [1, 1, 1, 1]),
        (nir.Delay(0.9 * one), [0, 0, 1, 0]),
    ]:
        assert_close(jo.nir.load(chain(node, shape=[1]), 0.5)(pulse).ravel(), np.array(expected))
    each = jo.nir.load(chain(nir.Delay(np.array([[0.0], [3]])), shape=[2, 1]), 1)
    assert_equal(each(np.ones((4, 1, 2, 1))).reshape(4, 2).T, [[1, 1, 1, 1], [0, 0, 0, 1]])


@pytest.mark.parametrize("order", [1, -1])
def test_a_nested_cycle_of_two_neurons_takes_one_step(tmp_path, order):
    one, fires = np.ones(1), lambda: nir.IF(np.ones(1), np.full(1, 0.5))
    ends = lambda: {"input": nir.Input(np.array([1])), "output": nir.Output(np.array([1]))}
    nodes = ends() | {"z": fires(), "a": fires(), "back": nir.Linear(-one[None])}
    edges = [("input", "z"), ("z", "a"), ("a", "back"), ("back", "z"), ("a", "output")][::order]
    outer = ends() | {"ring": graph(nodes, edges), "copy": nir.Output(np.array([1]))}
    whole = graph(outer, [("input", "ring"), ("ring", "output"), ("input", "copy")])
    for model in (
        (loaded := jo.nir.load(whole, 1)),
        through_a_file(jo.nir.dump(loaded, 1), tmp_path, 1),
    ):
        y = model(np.ones((5, 1, 1)))
        assert y["output"].ravel().tolist() == [1, 0, 1, 0, 1] and y["copy"].all()


@pytest.mark.parametrize("shared", [(), (1,), (2, 1)])
def test_fields_may_be_shared_by_neurons(rng, x64, tmp_path, shared):
    tau, scale = rng.uniform(2, 5, shared), rng.normal(size=(2, 3))
    nodes = nir.Scale(scale), nir.LI(tau, tau + 0, tau * 0), nir.Delay(tau * 0 + 1)
    x, v, expected = rng.normal(size=(6, 4, 2, 3)), np.zeros((4, 2, 3)), []
    for current in x:
        expected.append(v)
        v = v - v / tau + scale * current
    model = jo.nir.load(chain(*nodes, shape=[2, 3]), 1)
    for each in model, through_a_file(jo.nir.dump(model, 1), tmp_path, 1):
        assert_close(each(x), np.stack(expected), 1e-12)


def test_dumped_layers_give_their_own_outputs(rng, x64, tmp_path):
    W = jo.CSR.fromdense(rng.normal(size=(6, 5)) * (rng.random((6, 5)) < 0.6))
    linear = eqx.nn.Linear(5, 3, key=jax.random.key(0))
    first = [
        eq.SparseLinear(W, use_bias=True),
        eq.LIF(np.inf),
        eq.Recurrent(eq.LIF([2, 3, 4, 5, np.inf], 0.7), W[:5] / 2),
    ]
    x = 1.0 * (rng.random((30, 4, 6)) < 0.5)
    expected = eq.LI(3)(jax.vmap(jax.vmap(linear))(eqx.nn.Sequential(first)(x)))
    dumped = jo.nir.dump([eqx.nn.Sequential(first), linear, eq.LI(3)], 1e-3)
    assert_close(through_a_file(dumped, tmp_path, 1e-3)(x), expected, 1e-10)
    assert jnp.ptp(expected[-1], axis=0).all()


def test_flax_layers_are_dumped(rng):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Sequential(
        nnx.Linear(4, 3, rngs=nnx.Rngs(0)), jo.nnx.Recurrent(jo.nnx.LI(2), np.eye(3) / 9)
    )
    x = np.float32(rng.random((9, 2, 4)))
    assert_close(jo.nir.load(jo.nir.dump(model, 1), 1)(x), model(x))


def test_files_that_are_damaged_or_not_nir(reference_data, tmp_path):
    whole = reference_data("nir/lif_norse.nir").read_bytes()
    for data in b"", b"pre,post\n1,2\n", whole[:5000], whole.replace(b"LIF", b"XYZ"):
        (path := tmp_path / "graph.nir").write_bytes(data)
        with pytest.raises(ValueError, match="is damaged, or is not a NIR graph"):
            jo.nir.load(path, 1)
    with pytest.raises(ValueError, match="'lif' which does not exist"):
        jo.nir.load(reference_data("nir/braille_noDelay_bias_zero_subgraph.nir"), 1)
    with pytest.raises(FileNotFoundError):
        jo.nir.load(tmp_path / "absent.nir", 1)


def loaded(*nodes, edges=()):
    whole = chain(*nodes, shape=[2])
    return jo.nir.load(graph(whole.nodes, [*whole.edges, *edges]), 1)


test_errors = raises_each(
    {
        TypeError: {
            "must be a path or a NIRGraph": lambda: jo.nir.load(3, 1),
            "give the shape": lambda: jo.nir.dump(eq.LIF(), 1),
        },
        ValueError: {
            "dt is 0": lambda: jo.nir.load("graph.nir", 0),
            "tau[0] is 0": lambda: loaded(nir.LI(*np.zeros((3, 2)))),
            "'0' does not fit its graph": lambda: loaded(nir.Linear(np.eye(3))),
            "takes shape (3,)": lambda: loaded(nir.LI(*np.ones((3, 3)))),
            "has no neuron": lambda: loaded(nir.Linear(np.eye(2)), edges=[("0", "0")]),
            "no such node": lambda: loaded(edges=[("input", "lost")]),
            "must have shape (steps, batch, 2)": lambda: loaded()(np.ones((5, 2))),
            "delays for each entry": lambda: jo.nir.dump(eq.Delayed(np.eye(2), 3), 1),
            "cannot express adaptation": lambda: jo.nir.dump(eq.AdaptiveLIF(), 1, shape=(2,)),
            "reset by subtraction": lambda: jo.nir.dump(eq.LIF(soft_reset=True), 1, shape=(2,)),
            "not a Dropout": lambda: jo.nir.dump([eqx.nn.Dropout()], 1),
        },
    }
)
