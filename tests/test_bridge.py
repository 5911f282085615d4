"""The handlers, their failures, and finding NVRTC."""

from importlib.machinery import ModuleSpec

import jax
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import _nvrtc
from jax_ops._bridge import call, call_by_name
from jax_ops._sparse.dispatch import NEVER
from tests.cases import LINEAR_CASES, SPARSE_CASES, for_cases
from tests.support import RUN_TIME_ERROR, assert_close, assert_equal, needs_gpu


def fault(size, index=0):
    result = jax.ShapeDtypeStruct((64,), np.float32)
    return call("fault", [], result, size=size, index=index).block_until_ready()


@needs_gpu
def test_a_panic_on_cuda_raises():
    with pytest.raises(RUN_TIME_ERROR, match=r"panic: asked to fail.*please report"):
        fault(-1)
    assert_equal([1] @ jo.CSR.fromdense([[2]]), [2])


@needs_gpu
def test_a_cuda_error_raises(python):
    # In its own process, since a refused launch also spoils any graph capture under way.
    result = python(code="from tests.test_bridge import fault; fault(32); print('ok'); fault(5000)")
    assert (result.returncode, result.stdout) == (1, "ok\n")
    assert "could not launch fault<f32>: CUDA_ERROR_INVALID_VALUE" in result.stderr
    assert "python -m jax_ops" in result.stderr


@needs_gpu
@for_cases(SPARSE_CASES + LINEAR_CASES)
def test_xla_s_next_kernel_finds_the_whole_result(rng, x64, case):
    """This reader has loads ahead of its wait. Outside a graph, it starts as soon as we let it."""
    arguments, others = jax.device_put((case.draw(rng), list(rng.normal(size=(24, 28)))))

    def reader(result, others):
        mean = jax.tree.leaves(result)[0].ravel()[:28].astype(np.float64).mean()
        return 1 / (1 + abs(sum(others) - mean))

    both = jax.jit(lambda arguments, others: reader(case.op(*arguments), others))
    both = both.lower(arguments, others).compile({"xla_gpu_enable_command_buffer": ""})
    # The second time, nothing is left to load, and all launches queue up behind the sines.
    both(jax.device_put(case.draw(rng)), others)
    busy = jax.numpy.ones(1 << 26, np.float32)
    for _ in range(30):
        busy = jax.numpy.sin(busy)
    assert_close(both(arguments, others), reader(case.dense(*arguments), others), 1e-4)


GOOD = {
    "data": np.ones(3, np.float32),
    "spikes": np.ones(2, bool),
    "source_indices": np.zeros(3, np.int32),
    "source_indptr": np.array([0, 1, 3], np.int32),
}
OUTPUTS = {"sums": np.zeros(2, np.float32), "scratch": jax.ShapeDtypeStruct((1,), np.float32)}
CHOICES = {"sources": 2, "busy_from": NEVER, "is_batched": 0}
# Only a GPU reads these.
CHOICES |= {"tiles_from": 0, "searches": 0, "is_small": 0}


@pytest.mark.parametrize(
    ("change", "busy_from", "message"),
    [
        ({"data": np.ones(2, np.float32)}, NEVER, "data must have 1 or 3 values, got 2"),
        ({"data": np.ones(3, np.complex64)}, NEVER, "data has the unsupported XLA type"),
        ({"source_indices": np.zeros(3, np.int8)}, NEVER, "source_indices must have a type in"),
        ({"source_indptr": np.zeros(9, np.int32)}, NEVER, "indptr must have 3 values, got 9"),
        ({"spikes": np.ones((4, 2), bool)}, NEVER, "the batch sizes must agree"),
        ({"spikes": np.ones((), bool)}, NEVER, "spikes must have an axis"),
        ({"spikes": np.ones(2, np.int8)}, NEVER, "no kernel has the types"),
        ({"spikes": np.ones(2, np.uint32)}, NEVER, "2 values do not hold 2 spikes"),
        ({"other": np.ones(2, np.float32)}, NEVER, 'input_names has "other " out of place'),
        ({"source_positions": np.zeros(4, np.int32)}, NEVER, "positions must have 3 values"),
        ({}, 500, "the matrix must be given by target"),
        ({}, 0, "exactly when there is no matrix by source"),
    ],
)
def test_handlers_check_their_own_arguments(change, busy_from, message):
    choices = CHOICES | {"busy_from": busy_from}
    with pytest.raises(RUN_TIME_ERROR, match=f"jax_ops csr_product: .*{message}"):
        call_by_name("csr_product", GOOD | change, OUTPUTS, **choices).block_until_ready()
    assert_equal(call_by_name("csr_product", GOOD, OUTPUTS, **CHOICES), [3, 0])


def test_an_update_that_is_not_in_place_is_refused():
    names = {"input_names": " ".join([*GOOD, ""]), "output_names": "sums scratch "}
    inputs, results = [*GOOD.values(), OUTPUTS["sums"]], [*OUTPUTS.values()]
    with pytest.raises(RUN_TIME_ERROR, match="must alias operand 4"):
        jax.block_until_ready(call("csr_product", inputs, results, **names, **CHOICES))


@needs_gpu
def test_the_first_call_can_be_captured_and_replayed(python):
    code = """
        import jax, numpy as np, jax_ops as jo
        W = jo.CSR.fromdense(np.eye(3) + np.eye(3, k=1))
        run = jax.jit(lambda W, s: W @ (s @ W)).lower(W, np.ones(3, bool)).compile()
        print([run(W, s).tolist() for s in np.eye(3, dtype=bool)])
    """
    flags = "--xla_gpu_graph_min_graph_size=1"
    result = python(
        code=code,
        XLA_FLAGS=flags,
        TF_CPP_MIN_LOG_LEVEL="0",
        TF_CPP_VMODULE="command_buffer_thunk=3",
    )
    assert result.stdout == "[[2.0, 1.0, 0.0], [1.0, 2.0, 1.0], [0.0, 1.0, 1.0]]\n"
    assert "command buffer" in result.stderr


def test_self_check(python):
    result = python("-m", "jax_ops")
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"jax-ops {jo.__version__}\n" in result.stdout
    assert f"jax {jax.__version__}\n" in result.stdout
    assert f"({jax.devices()[0].device_kind}): self-check passed" in result.stdout


def test_only_a_gpu_needs_nvrtc(python):
    result = python("-m", "jax_ops", JAX_OPS_NVRTC="/nowhere/libnvrtc.so")
    assert "NVRTC not found" in result.stdout
    assert "(cpu): self-check passed" in result.stdout
    has_gpu = jax.default_backend() == "gpu"
    assert (result.returncode, "pip install 'jax-ops[cuda13]'" in result.stdout) == (
        has_gpu,
        has_gpu,
    )


def test_missing_nvrtc_says_what_to_do(python):
    result = python(
        code="from jax_ops import _native; _native.nvrtc()", JAX_OPS_NVRTC="/nowhere/a.so"
    )
    assert "RuntimeError: NVRTC, which compiles the GPU kernels, was not found" in result.stderr
    assert "pip install 'jax-ops[cuda13]'" in result.stderr
    assert "/nowhere/a.so" in result.stderr


@pytest.mark.parametrize(("major", "folder"), [(12, "cuda_nvrtc"), (13, "cu13")])
def test_nvrtc_matches_the_plugin(tmp_path, monkeypatch, major, folder):
    for library in "cuda_nvrtc/lib/libnvrtc.so.12", "cu13/lib/libnvrtc.so.13":
        (tmp_path / library).parent.mkdir(parents=True)
        (tmp_path / library).touch()
    spec = ModuleSpec("nvidia", None)
    spec.submodule_search_locations = [str(tmp_path)]
    monkeypatch.setattr(_nvrtc, "find_spec", {"nvidia": spec, f"jax_cuda{major}_plugin": spec}.get)
    monkeypatch.delenv("JAX_OPS_NVRTC", raising=False)

    candidates = _nvrtc.candidates()
    assert candidates[0] == tmp_path / folder / "lib" / f"libnvrtc.so.{major}"
    assert {path.name for path in candidates} == {f"libnvrtc.so.{major}"}


def test_importing_leaves_out_the_packages_that_are_slow_to_load(python):
    result = python(code="import sys, jax_ops; print(*sys.modules)")
    loaded = set(result.stdout.split())
    assert "jax_ops.sim" in loaded, result.stderr
    assert not loaded & {"scipy.sparse", "matplotlib", "tqdm"}
