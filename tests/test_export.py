"""Programs that outlive their process: `jax.export`, and the persistent compilation cache."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jax_ops as jo
from jax_ops import _native, sim
from jax_ops._bridge import target_name
from tests.cases import every_case
from tests.cases.transforms import value_and_gradients
from tests.sharding.meshes import collectives, each_axis_type, mesh_of, placed
from tests.support import RUN_TIME_ERROR, assert_close, assert_equal


def saved(function, *args, **options):
    exporter = export.export(jax.jit(function), disabled_checks=jo.export_checks(), **options)
    return exporter(*args).serialize()


@every_case
def test_one_export_serves_every_platform(case, rng):
    args = case.draw(rng)
    save, platforms = (
        partial(saved, value_and_gradients(case.op, args), *args),
        ["cpu", "cuda", "tpu"],
    )
    if case.has_checks:
        with pytest.raises(NotImplementedError, match="only on CPU and CUDA"):
            save(platforms=platforms)
        platforms.pop()
    program = save(platforms=platforms)
    expected = jax.jit(value_and_gradients(case.dense, args))(*args)
    assert_close(export.deserialize(program).call(*args), expected, 1e-4)


def test_a_loaded_program_has_the_derivative_that_was_saved():
    W, s = jo.CSR.fromdense([[1.0, 2.0], [0.0, 3.0]]), jnp.array([1.0, 0.0])
    exporter = export.export(jax.jit(lambda s: (s @ W).sum()), disabled_checks=jo.export_checks())
    assert_equal(jax.grad(export.deserialize(exporter(s).serialize(vjp_order=1)).call)(s), [3, 3])


def pytrees_and_their_use():
    W = jo.CSR.fromdense(np.triu(np.ones((9, 9), np.float32)))
    cells = sim.Population("cells", 9, sim.LIF())
    network = sim.Network([cells], [sim.Projection(cells, cells, W)], [sim.Constant(cells, 90)])
    low_rank, procedural = (
        jo.LowRank(W, np.ones((9, 2)), np.ones((9, 2))),
        jo.Procedural(jax.random.key(0), (9, 9), 2),
    )
    matrices = (
        W,
        W.T,
        W.prepare(deterministic=True),
        jo.K2Tree.from_csr(W).T,
        low_rank,
        procedural.T,
    )
    trees = (
        matrices,
        jo.PackedSpikes(np.uint32([5]), 9),
        jo.quantize_int8(np.eye(9), 4),
        network.init(),
    )

    def use(matrices, spikes, Q, state):
        y = jo.int8_matmul(sum(spikes @ W for W in matrices), Q)
        return jo.segment_moments(y, np.arange(9) % 2, 2), network.run(
            state, 200, sim.Spikes(cells)
        )

    return trees, use


def test_another_process_calls_a_program_with_the_librarys_pytrees(python, tmp_path):
    trees, use = pytrees_and_their_use()
    (tmp_path / "program").write_bytes(saved(use, *trees))
    code = f"""
        import jax, jax_ops, pathlib
        program = jax.export.deserialize(pathlib.Path({str(tmp_path / "program")!r}).read_bytes())
        from tests.test_export import assert_close, pytrees_and_their_use
        trees, use = pytrees_and_their_use()
        got, expected = program.call(*trees), use(*trees)
        assert jax.tree.structure(got) == jax.tree.structure(expected) and got[1][1].unpack().any()
        assert_close(got, expected)
    """
    assert (result := python(code=code)).returncode == 0, result.stderr


@each_axis_type
def test_a_sharded_program_is_exported(kind):
    W, mesh = jo.CSR.fromdense([[1.0, 2.0], [0.0, 3.0]]), mesh_of(kind, data=4)
    s = placed(np.tile(np.eye(2, dtype=bool), (2, 1)), mesh, "data")
    with jax.set_mesh(mesh):
        program = export.deserialize(saved(lambda s: s @ W, s, platforms=["cpu"]))
        compiled = jax.jit(program.call).lower(s).compile()
    assert_equal(compiled(s), [[1, 2], [0, 3]] * 2)
    assert not (mesh.explicit_axes and collectives(compiled))


@pytest.mark.parametrize("handler", ["csr_product", "csr_scatter"])
def test_a_program_of_another_release_says_to_export_again(monkeypatch, handler):
    W, s = jo.CSR.fromdense([[1.0, 2.0], [0.0, 3.0]]), jnp.ones(2)
    with monkeypatch.context() as other:
        other.setattr(_native, "RELEASE", "another")
        other.setattr("jax_ops._bridge.target_name", lambda _: target_name(handler))
        checks = [export.DisabledSafetyCheck.custom_call(target_name(handler))]
        program = export.export(jax.jit(lambda s: s @ W), disabled_checks=checks)(s).serialize()
    with pytest.raises(RUN_TIME_ERROR, match=r"another release of jax-ops\. Export it again"):
        export.deserialize(program).call(s).block_until_ready()


@pytest.fixture
def cached(python, tmp_path):
    """Runs a function `work` in a new process, and gives its result and whether it was cached."""

    def run(code, **environment):
        code = f"""
            import jax, numpy as np, jax_ops as jo
            {code}
            print("RESULT", jax.jit(work)(*args).tolist())
        """
        result = python(
            code=code,
            JAX_COMPILATION_CACHE_DIR=str(tmp_path),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            JAX_LOG_COMPILES="1",
            **environment,
        )
        assert result.returncode == 0, result.stderr
        return re.search("RESULT (.*)", result.stdout)[
            1
        ], "cache hit for 'jit_work'" in result.stderr

    return run


def test_the_compilation_cache_is_hit(cached):
    code = (
        "from tests.test_export import pytrees_and_their_use as both; args, use = both(); "
        "work = lambda *args: (r := use(*args))[0].mean + r[1][1].unpack().sum(); "
        "work.__name__ = 'work'"
    )
    first, second = cached(code, PYTHONHASHSEED="1"), cached(code, PYTHONHASHSEED="2")
    assert (first[1], second) == (False, (first[0], True))


def test_the_cache_tells_sharded_programs_apart(cached):
    """These two differ only behind the pointer that JAX is told to leave out of the key."""
    code = (
        "from tests.sharding.meshes import *; W = jo.CSR.fromdense([[1, 2], [0, 3]]); "
        "args = [placed(np.ones((4, 2), bool), mesh_of(data=4), 'data')]; "
        "work = lambda s: (s @ {}).sum(0); work.__name__ = 'work'"
    )
    options = {"JAX_PLATFORMS": "cpu", "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1"}
    found = [cached(code.format(matrix), **options) for matrix in ("W", "W.T", "W")]
    assert found == [("[4, 20]", False), ("[12, 12]", False), ("[4, 20]", True)]
