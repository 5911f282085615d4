"""What the library assumes of CUDA, JAX, NEST and Brian2 is what they do."""

import re
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from examples import microcircuit
from jax_ops import sim
from tests.cases import every_case
from tests.cases.transforms import value_and_gradients
from tests.defaults.networks import either_way, row
from tests.sim.networks import everything
from tests.support import assert_close, needs_gpu

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="builds a mock driver"
)
def test_the_driver_is_opened_and_not_a_toolkit_s_stub(python, tmp_path):
    names = set(re.findall(r"^    (cu\w+)\(", (ROOT / "src/cuda/driver.rs").read_text(), re.M))
    for library, status in ("libcuda.so", 34), ("libcuda.so.1", 0):
        source = "".join(f"int {name}(int* x) {{ *x = 12030; return {status}; }}" for name in names)
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / library]
        subprocess.run(command, input=source, text=True, check=True)
    result = python("-m", "jax_ops", LD_LIBRARY_PATH=str(tmp_path), JAX_PLATFORMS="cpu")
    assert "Driver for CUDA 12.3" in result.stdout


def test_an_old_gpu_is_refused_by_name(python):
    stderr = python(code="from jax_ops import _native; _native.compile_kernel(61, 0)").stderr
    assert "this GPU is sm_61, and the oldest that the kernels run on is sm_70" in stderr


def test_an_old_jax_is_refused_and_still_works(python):
    code = """
        import jax, pytest, sys
        jax.__version_info__, jax.__version__ = (0, 7, 2), "0.7.2"
        with pytest.raises(ImportError, match="needs jax 0.9 or later, got 0.7.2"):
            import jax_ops
        print("jax_ops._native" in sys.modules, jax.numpy.ones(2).sum())
    """
    assert python(code=code).stdout == "False 2.0\n"


def test_source_that_is_not_built_says_so(python, tmp_path):
    shutil.copytree(ROOT / "jax_ops", tmp_path / "jax_ops", ignore=shutil.ignore_patterns("*.so"))
    result = python(code=f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import jax_ops")
    assert "leave this folder" in result.stderr


@needs_gpu
def test_a_run_in_a_branch_where_graphs_take_branches(python):
    code = """
        import jax, numpy as np
        from tests.sim.networks import expected_of, recurrent
        network = recurrent(np.random.default_rng(0), 5000, 5, period=4)
        run = jax.jit(lambda b, s: jax.lax.cond(b, lambda: network.run(s, 9)[0], lambda: s))
        got = run(True, network.init()).variables["cells"]["v"]
        print(np.array_equal(got, expected_of(network, 9)[1]["cells"]))
    """
    flags = "--xla_gpu_graph_min_graph_size=1 --xla_gpu_enable_command_buffer=+CONDITIONAL,+WHILE"
    assert python(code=code, XLA_FLAGS=flags).stdout == "True\n"


def with_everything():
    network, state = everything(np.random.default_rng(0), np.float32, 260)
    reservoir = sim.Reservoir(row([1.0]), leak=np.array([0.5]))
    moments = jo.segment_moments(jnp.arange(4.0), jnp.array([0, 1, 0, 1]), 3)
    x = jnp.array([[0.5, -2.0, 0.0]])
    return [
        network.run(state, 2)[0].variables,
        network.step(state)[0].variables,
        reservoir.run(reservoir.init(), np.ones((2, 1)))[1],
        reservoir.step(reservoir.init(), 2.0)[1],
        jo.merge_moments(moments, moments).std(),
        jo.quantize_int8(x).dequantize(),
        jax.grad(lambda x: jo.dynamic_spikes(x, dtype=x.dtype)[0].sum())(x),
        jo.update_on_pre(row([1.0]), [True], [1.0]).data,
    ]


@pytest.mark.parametrize(
    "flags",
    [
        {"jax_numpy_dtype_promotion": "strict", "jax_numpy_rank_promotion": "raise"},
        {"jax_debug_infs": True, "jax_debug_nans": True},
        {"jax_debug_nans": True, "jax_disable_jit": True},
    ],
    ids=["strict", "infs", "nans without jit"],
)
def test_jax_s_flags_refuse_nothing_valid(flags):
    expected, before = with_everything(), {name: jax.config.values[name] for name in flags}
    try:
        for name, value in flags.items():
            jax.config.update(name, value)
        got = jax.device_get(with_everything())
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
    assert_close(got, expected)


@every_case
def test_every_op_takes_strict_promotion(case, rng):
    """Where the case itself mixes types, its error is raised outside of the package."""
    args = case.draw(rng)
    try:
        with jax.numpy_dtype_promotion("strict"):
            jax.jit(value_and_gradients(case.op, args)).lower(*args)
    except jax.dtypes.TypePromotionError as error:
        files = [Path(x.filename) for x in traceback.extract_tb(error.__traceback__)]
        own = [x for x in files if {ROOT / "tests", Path(jo.__file__).parent} & {*x.parents}]
        assert own[-1].is_relative_to(ROOT / "tests")


def test_the_microcircuit_has_the_timing_of_nest():
    network, _ = microcircuit.microcircuit(jax.random.key(0), 0.02)
    for kind, expected in ("E", 1.65), ("I", 0.88):
        own = [p.delay_steps for p in network.projections if p.source.population.endswith(kind)]
        assert np.concatenate(own).mean() * network.dt == pytest.approx(expected, abs=0.01)
    cells = sim.Population("cells", 1, network.populations[0].neuron)
    alone = sim.Network([cells], inputs=[sim.Constant(cells, 1e9)])
    spikes = alone.run(alone.init(), 30, sim.Spikes(cells))[1].unpack()
    assert np.flatnonzero(spikes).tolist() == [0, 21]


@pytest.mark.parametrize(
    ("name", "variance"),
    [("lecun_normal", 1 / 40), ("he_uniform", 2 / 40), ("glorot_normal", 2 / 200)],
)
def test_an_initializer_is_scaled_by_the_real_fans(name, variance):
    initializer = getattr(jax.nn.initializers, name)()
    W = jo.connect.fixed_indegree(jax.random.key(0), (500, 2000), 40, initializer)
    assert np.var(W.data) == pytest.approx(variance, rel=0.02)
    assert len(np.unique(W.data)) > 0.9 * W.nnz


def test_eight_bit_floats_are_refused_by_name():
    with pytest.raises(TypeError, match=r"float8_e4m3fn, but kernels take floats of 16.*cast it"):
        row(np.ones(2, jnp.float8_e4m3fn))


class Noisy(sim.Neuron):
    def initial(self):
        return {"v": 0.0}

    def update(self, state, drive, clock):
        return {"v": state["v"] + jax.random.normal(jax.random.key(0))}, False


@either_way
def test_a_model_that_draws_one_number_for_ever_is_refused(advance):
    network = sim.Network([sim.Population("cells", 2, Noisy())])
    with pytest.raises(TypeError, match=r"Noisy.update calls jax.random"):
        advance(network, network.init(), 1)
