"""The handlers, their failures, and finding NVRTC."""

from importlib.machinery import ModuleSpec

import jax
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import _nvrtc
from jax_ops._bridge import call_in_place, target_name
from tests.support import assert_equal, needs_gpu

# Which of the two depends on the version of JAX, and on when it learns of the failure.
HANDLER_ERROR = (jax.errors.JaxRuntimeError, ValueError)


def fault(size, index=0):
    call = jax.ffi.ffi_call(target_name("fault"), jax.ShapeDtypeStruct((64,), np.float32))
    return call(size=np.int64(size), index=np.int64(index)).block_until_ready()


def assert_still_works():
    assert_equal([1] @ jo.CSR.fromdense([[2]]), [2])


@pytest.mark.parametrize("tasks", [1, 10_000], ids=["alone", "in the pool"])
def test_a_panic_on_cpu_raises(tasks):
    with jax.default_device(jax.devices("cpu")[0]):
        with pytest.raises(HANDLER_ERROR, match=r"panic: asked to fail.*please report"):
            fault(tasks)
        assert_still_works()


@needs_gpu
def test_a_panic_on_cuda_raises():
    with pytest.raises(HANDLER_ERROR, match=r"panic: asked to fail.*please report"):
        fault(-1)
    assert_still_works()


@needs_gpu
def test_a_cuda_error_raises(python):
    # In its own process, since a refused launch also spoils any graph capture under way.
    result = python(code="from tests.test_bridge import fault; fault(32); print('ok'); fault(5000)")
    assert (result.returncode, result.stdout) == (1, "ok\n")
    assert "could not launch fault<f32>: CUDA_ERROR_INVALID_VALUE" in result.stderr
    assert "python -m jax_ops" in result.stderr


GOOD = {
    "data": np.ones(3, np.float32),
    "indices": np.zeros(3, np.int32),
    "indptr": np.array([0, 1, 3], np.int32),
    "spikes": np.ones(2, bool),
    "sums": np.zeros(2, np.float32),
}


@pytest.mark.parametrize("op", ["csr_scatter", "csr_gather"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": np.ones(2, np.float32)}, "data must have 1 or 3 values, got 2"),
        ({"data": np.ones(3, np.complex64)}, "data has the unsupported XLA type"),
        ({"indices": np.zeros(3, np.int8)}, "indices must have a type in"),
        ({"indptr": np.zeros(9, np.int32)}, "indptr must have 3 values, got 9"),
        ({"spikes": np.ones((4, 2), bool)}, "the batch sizes must agree"),
        ({"spikes": np.ones((), bool)}, "spikes must have an axis"),
        ({"spikes": np.ones(2, np.int8)}, "no kernel has the types"),
        ({"more": np.ones(2, np.float32)}, "operands and results"),
    ],
)
def test_handlers_check_their_own_arguments(op, change, message):
    *inputs, sums = (GOOD | change).values()
    with pytest.raises(HANDLER_ERROR, match=f"jax_ops {op}: .*{message}"):
        call_in_place(op, inputs, sums, [jax.ShapeDtypeStruct((1,), np.uint32)]).block_until_ready()


INDEXED = {
    **dict.fromkeys(["data", "spikes", "short", "high", "cuts"]),
    **{name: GOOD[name] for name in ("data", "spikes", "indices", "indptr")},
    **dict.fromkeys(["positions", "indices by target", "indptr by target", "positions by target"]),
}


@pytest.mark.parametrize(
    ("change", "busy_from", "message"),
    [
        ({"spikes": np.ones(2, np.uint32)}, 1001, "2 values do not hold 2 spikes"),
        ({"short": np.zeros(2, np.uint16)}, 1001, "short columns must have 3 values, got 2"),
        ({"positions": np.zeros(4, np.int32)}, 1001, "positions by source must have 3 values"),
        ({}, 500, "the matrix must be given by target"),
        ({}, 0, "exactly when there is no matrix by source"),
    ],
)
def test_the_indexed_handler_checks_its_own_arguments(change, busy_from, message):
    scratch = 3 * [jax.ShapeDtypeStruct((0,), np.float32)]
    options = {"sources": 2, "busy_from": busy_from, "is_batched": 0, "tiles_from": 0}
    inputs = list((INDEXED | change).values())
    with pytest.raises(HANDLER_ERROR, match=message):
        call_in_place("csr_indexed", inputs, GOOD["sums"], scratch, **options).block_until_ready()


def test_an_update_that_is_not_in_place_is_refused():
    results = [jax.ShapeDtypeStruct((2,), np.float32), jax.ShapeDtypeStruct((0,), np.float32)]
    with pytest.raises(HANDLER_ERROR, match="sums must alias operand 4"):
        jax.block_until_ready(jax.ffi.ffi_call(target_name("csr_scatter"), results)(*GOOD.values()))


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
