"""Values stay on their entries, and nothing that a user changes is ignored."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jax_ops as jo
from examples import templates
from jax_ops import sim
from tests.defaults.networks import (
    assert_nan_or_error,
    delays_seen,
    either_way,
    fan,
    ran,
    received,
    row,
)
from tests.sim.networks import Summer, assert_identical
from tests.support import (
    RUN_TIME_ERROR,
    assert_close,
    assert_equal,
    random_matrix,
    random_spikes,
    run_example,
)
from tests.test_docs import run_examples

DENSE = np.float32([[1, 2, 0], [0, 3, 4]])


def edges(values):
    return jo.CSR.from_edges([1, 0], [1, 0], values, shape=(2, 2))


def test_a_bare_array_for_reordered_edges_is_refused():
    W = edges([1.0, 1.0])
    table = scipy.sparse.coo_array(([1.0, 1.0], ([1, 0], [1, 0])))
    derived = W.prepare(), W.with_data(2.0), pickle.loads(pickle.dumps(W)), jax.jit(lambda W: W)(W)
    for matrix in W, *derived, jo.CSR.from_scipy_sparse(table), jo.connect.blocks([[W]]):
        for call in (
            lambda W: fan(W, delay=[5, 1]),
            lambda W: fan(W, delay_steps=[5, 1]),
            lambda W: jo.deliver_delayed(np.zeros((6, 2)), 0, [1, 1], W, [5, 1]),
        ):
            with pytest.raises(ValueError, match=r"from_edges\(pre, post, .*W.with_data\("):
                call(matrix)


@either_way
@pytest.mark.parametrize("name", ["delay", "delay_steps"])
def test_delays_as_a_matrix_follow_their_edges(advance, name):
    W = edges([1.0, 1.0])
    for delays in edges([5, 1]), W.with_data([1, 5]):
        network = fan(W, **{name: delays})
        assert delays_seen(network, advance) == [1, 5]
    assert_equal(jax.jit(received, static_argnums=(1, 2))(network, 20, advance), [19, 15])


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_matrix_of_delays_must_have_the_same_entries(preparation, transform):
    deliver = transform(lambda W, D: jo.deliver_delayed(jnp.zeros((3, 2)), 0, [1.0, 1.0], W, D))
    assert_equal(deliver(edges([2.0, 3.0]), edges([2, 1])), [[0, 0], [3, 0], [0, 2]])
    for indices, indptr in ([1, 0], [0, 1, 2]), ([0, 1], [0, 2, 2]):
        other = jo.CSR(([1, 2], indices, indptr), shape=(2, 2))
        assert_nan_or_error(lambda D=other: deliver(edges([2.0, 3.0]), D), "the same entries")
    run = transform(lambda W, D: received(fan(W, delay=D, max_delay=3), 5))
    with pytest.raises(RUN_TIME_ERROR, match="the same entries"):
        np.asarray(run(edges([2.0, 3.0]), other))


def test_kept_delays_refuse_other_entries():
    W = jo.CSR(([1.0, 1.0], [1, 0], [0, 2]), shape=(1, 2))
    (projection,) = fan(W, delay=[5, 1]).projections
    assert_equal(projection.replace(W=W.with_data(2.0)).delay, [5, 1])
    with pytest.raises(ValueError, match="the same entries"):
        projection.replace(W=W.sorted_indices())


@pytest.mark.parametrize("prepare", [jo.CSR.prepare, jax.jit(jo.CSR.prepare)])
def test_prepare_keeps_the_order_of_entries(rng, prepare):
    W = random_matrix(rng, np.full(30, 60), 100)
    weights, s = np.float32(rng.integers(9, size=W.nnz)), random_spikes(rng, 30)
    assert_identical(jax.tree.leaves(prepare(W))[:3], jax.tree.leaves(W))
    assert_equal(s @ prepare(W).with_data(weights), s @ W.with_data(weights).to_scipy_sparse())


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, None])
@pytest.mark.parametrize("columns", [30_000, 140_001])
def test_wide_unsorted_rows_multiply_right_whatever_they_are_loaded_into(rng, dtype, columns):
    W = random_matrix(rng, rng.integers(0, 2300, 4001), columns, dtype or np.float32)
    W = W if dtype else W.with_data(2.0)
    reference, unsorted, in_order = W.to_scipy_sparse(), W.prepare(), W.sorted_indices().prepare()
    loaded = lambda a, like: jax.tree.structure(like).unflatten(jax.tree.leaves(a))
    for shape in (4001,), (20, 4001):
        s = random_spikes(rng, shape, rate=0.1)
        for matrix in unsorted, loaded(unsorted, in_order), loaded(in_order, unsorted):
            assert_equal(jo.accumulate(np.zeros(columns, np.float32), s, matrix), s @ reference)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_replaced_part_of_the_structure_acts(rng, transform):
    W = random_matrix(rng, np.full(30, 60), 100).prepare()
    indices, s = jnp.asarray(W.indices[::-1]), random_spikes(rng, 100, rate=0.03)
    product = transform(lambda W, indices: eqx.tree_at(lambda W: W.indices, W, indices) @ s)
    expected = jo.CSR((W.data, indices, W.indptr), shape=W.shape).to_scipy_sparse() @ s
    assert_equal(product(W, indices), expected)
    product = transform(lambda W, indptr: eqx.tree_at(lambda W: W.indptr, W, indptr) @ s)
    assert_nan_or_error(lambda: product(W, W.indptr.at[5].set(0)), "must not fall")


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_matrix_whose_every_leaf_was_doubled_has_no_plausible_result(preparation, transform):
    W = jax.tree.map(lambda a: 2 * a, jo.CSR.fromdense(DENSE))
    for use in (
        lambda W: jnp.ones(2) @ W,
        lambda W: W @ jnp.ones(3),
        lambda W: W @ jnp.ones((3, 40)),
        lambda W: jnp.ones(2) @ jo.LowRank(W, np.ones((2, 1)), np.ones((3, 1))),
        lambda W: jax.grad(lambda w: (jnp.ones((40, 2)) @ W.with_data(w)).sum())(W.data),
        lambda W: jo.update_on_pre(W, [True, False], np.ones(3)).data,
        lambda W: jo.deliver_delayed(np.zeros((2, 3)), 0, [True, True], W, 1),
        lambda W: received(fan(W), 3),
        jo.CSR.todense,
    ):
        assert_nan_or_error(lambda use=use: transform(use)(W), "indptr")


def test_what_is_no_array_does_not_pass_for_one():
    W = jo.CSR.fromdense(DENSE)
    others = W.T, jo.LowRank(W, np.ones((2, 1)), np.ones((3, 1))), jo.quantize_int8(DENSE)
    for value in W, *others, jo.PackedSpikes(np.uint32([5]), 3):
        for use in np.asarray, lambda x: x != 0, lambda x: x == np.zeros(3):
            with pytest.raises(TypeError, match=r"is not an array; its \w+\(\) is"):
                use(value)
        assert value == value and value != None and value in {value}  # noqa: E711


def test_scipy_adds_repeated_bool_edges_without_wrapping():
    W = jo.CSR.from_edges([0] * 200, [0] * 200, [True] * 200, shape=(1, 1))
    assert_equal(W.to_scipy_sparse().toarray(), [[200]])


def plastic(gain):
    rule = sim.STDP(potentiation=0.1, depression=0.1, high=99)
    return fan(row(gain * jnp.array([1.0, 2.0])), plasticity=rule, name="learning")


@either_way
def test_a_state_refuses_other_plastic_weights(advance):
    state = plastic(1.0).init()
    outcome = lambda gain: advance(plastic(gain), state, 3).variables["targets"]["v"]
    for sweep in lambda: outcome(2.0), lambda: jax.vmap(outcome)(jnp.array([0.0, 2.0, 8.0])):
        with pytest.raises(RUN_TIME_ERROR, match="from this network's init"):
            np.asarray(sweep())
    own = jax.vmap(lambda gain: received(plastic(gain), 3, advance))(jnp.array([0.0, 2.0, 8.0]))
    assert_equal(own, [[0, 0], [4, 8], [16, 32]])


def test_weights_may_be_changed_in_the_state_or_taken_from_it():
    state = plastic(1.0).init().replace(weights={"learning": jnp.array([3.0, 6.0])})
    for network in plastic(1.0), plastic(3.0):
        assert_equal(ran(network, state, 2).variables["targets"]["v"], [3, 6])


@either_way
@pytest.mark.parametrize(("old", "new"), [(3.0, 2.0), (1.0, 9.0), (np.ones(2), np.array([9, 2]))])
def test_a_replaced_delay_acts(advance, old, new):
    network = eqx.tree_at(lambda n: n.projections[0].delay, fan(row([1.0, 1.0]), delay=old), new)
    assert delays_seen(network, advance) == np.broadcast_to(new, 2).tolist()
    state = jax.jit(advance, static_argnums=2)(network, network.init(), 20)
    assert_equal(state.variables["targets"]["v"], np.broadcast_to(20 - new, 2))


def test_replaced_plastic_entries_learn():
    cells = sim.Population("cells", 2, Summer(threshold=np.array([2, 3])))
    rule = sim.STDP(potentiation=0.01, depression=0.02, high=1)

    def build(indices):
        W = jo.CSR(([0.1, 0.2], indices, [0, 1, 2]), shape=(2, 2))
        projection = sim.Projection(cells, cells, W, plasticity=rule)
        return sim.Network([cells], [projection], [sim.Constant(cells, 1)])

    fresh, where = build([1, 0]), lambda n: n.projections[0].W
    expected = ran(fresh, fresh.init(), 20).weights
    for network in (
        eqx.tree_at(where, build([0, 1]), jo.CSR(([0.1, 0.2], [1, 0], [0, 1, 2]), shape=(2, 2))),
        eqx.tree_at(lambda n: where(n).indices, build([0, 1]), jnp.array([1, 0])),
    ):
        assert_identical(ran(network, network.init(), 20).weights, expected)


@pytest.mark.parametrize("length", [15, 5, 1])
def test_a_trace_follows_the_clock_however_a_run_is_split(length):
    cells = sim.Population("cells", 1, Summer(threshold=np.inf))
    network, probe = (
        sim.Network([cells], inputs=[sim.Constant(cells, 1)]),
        sim.Trace(cells, every=10),
    )
    for run in network.run, lambda *args: network.simulate(*args, progress=False):
        state, rows = network.init(), []
        for _ in range(30 // length):
            state, v = run(state, length, probe)
            rows += v[:, 0].tolist()
        assert rows == [10, 20, 30]
    jitted = jax.jit(lambda state: network.run(state, 15, probe))
    state, v = jitted(network.init())
    assert_equal(v, [[10]])
    with pytest.raises(RUN_TIME_ERROR, match="multiple of every"):
        np.asarray(jitted(state)[1])


@either_way
def test_a_state_refuses_another_dt(advance):
    fine = sim.Network([sim.Population("cells", 1, sim.LIF(refractory=5))])
    with pytest.raises(ValueError, match=r"steps of 0.1 ms, but the network's dt is 1"):
        advance(fine.replace(dt=1), fine.init(), 1)


@either_way
def test_noise_does_not_depend_on_how_inputs_are_listed_or_cut(advance):
    a, b = (sim.Population(name, 300, Summer(threshold=np.inf)) for name in "ab")
    noise = [sim.Poisson(a, 1e4), sim.Poisson(a[7:], 1e4, 100), sim.Poisson(b, 1e4)]
    cut = [sim.Poisson(b[i : i + 100], 1e4) for i in (200, 0, 100)]

    def outcome(populations, inputs):
        network = sim.Network(populations, inputs=inputs)
        return advance(network, network.init(jax.random.key(0)), 10).variables

    expected = outcome([a, b], noise)
    assert_identical(outcome([a, b], [sim.Constant(a, 0), *noise]), expected)
    assert_identical(outcome([b, a], [*cut, noise[1], noise[0]]), expected)


@either_way
@pytest.mark.parametrize(
    "inputs",
    [
        lambda a: [sim.Poisson(a, 1e4, -1), sim.Poisson(a, 1e4), sim.Poisson(a, 3e4)],
        lambda a: [sim.Poisson(a[:9], 1e4), sim.Poisson(a[:9], np.linspace(0, 2e4, 9))],
        lambda a: [sim.Noise(a, 1), sim.Noise(a, 2), sim.Noise(a, 2, 5), sim.Noise(a, 2, 1)],
    ],
)
def test_noise_does_not_depend_on_the_order_of_inputs_to_one_target(advance, inputs):
    cells = sim.Population("cells", 30, sim.LI(), {"in": sim.Delta()})
    networks = [sim.Network([cells], inputs=inputs(cells)[::order]) for order in (1, -1)]
    first, second = (advance(x, x.init(jax.random.key(0)), 10).variables for x in networks)
    assert np.ptp(first["cells"]["v"]) > 0
    assert_identical(first, second)


class Quantity(np.ndarray):
    """As in Brian2, where 20 ms is an array that holds 0.02."""


def test_a_value_with_a_unit_is_refused():
    tau, cells = np.array(0.02).view(Quantity), sim.Population("cells", 2, sim.LIF())
    for use in (
        lambda: sim.LIF(tau=tau),
        lambda: sim.LIF(tau=[tau, tau]),
        lambda: sim.Network([cells], dt=tau),
        lambda: row([1.0]).with_data(tau),
    ):
        with pytest.raises(TypeError, match="has a unit"):
            use()
    with pytest.raises(TypeError, match="timedelta"):
        sim.LIF(tau=np.timedelta64(20, "us"))


class Deaf(sim.Neuron):
    def initial(self):
        return {"v": -1.0}

    def update(self, state, drive, clock):
        return {"v": jnp.where(state["v"] < 9, state["v"] + drive.current, 0)}, False


@either_way
def test_a_model_must_use_what_drives_it(advance):
    def outcome(neuron, synapse):
        cells = sim.Population("cells", 1, neuron, {"g": synapse})
        network = sim.Network([cells], inputs=[sim.Timed(cells, [5.0], "g")])
        return advance(network, network.init(), 1).variables["cells"]["v"]

    shunt = sim.Conductance(tau=1e3, reversal=0)
    quadratic = run_examples("docs/simulation.md", only="class Quadratic", jax=jax, sim=sim)
    assert_close(outcome(quadratic["Quadratic"](), shunt), np.array([-1 + 0.01 * (1 + 5)]))
    for synapse, part in (shunt, "conductance"), (sim.Delta(), "jump"):
        with pytest.raises(ValueError, match=f"Deaf.update does not use drive.{part}"):
            outcome(Deaf(), synapse)


def test_columns_as_kilosort_saves_them_are_not_taken_for_batches():
    times, units = np.array([[3], [5]]), np.array([[0], [0]])
    with pytest.raises(ValueError, match=r"pass times.ravel\(\)"):
        jo.spike_templates(np.ones((9, 2)), times, units, 1, 1, 1)
    with pytest.raises(ValueError, match=r"pass segment_ids.ravel\(\)"):
        jo.segment_moments(np.ones((2, 1)), units, 1)


@pytest.mark.parametrize("form", [np.int16, ">f4", lambda x: np.asfortranarray(np.int16(x))])
def test_the_templates_example_reads_an_array_file(rng, tmp_path, monkeypatch, capsys, form):
    traces, times = rng.integers(-99, 99, (900, 4)), np.array([100, 350, 700])
    np.save(path := tmp_path / "a.npy", form(traces) if callable(form) else traces.astype(form))
    moments = templates.stream(path, 4, times, 0 * times, chunk_samples=300)
    assert_close(moments.mean[0], np.mean([traces[t - 30 : t + 60] for t in times], axis=0), 1e-4)
    np.save(tmp_path / "times.npy", times[:, None])
    options = "--times", tmp_path / "times.npy", "--units", tmp_path / "times.npy"
    printed = run_example(templates, monkeypatch, capsys, path, *options, "--plot", tmp_path / "a")
    assert "3 spikes of 3 units" in printed
