import os

# Before JAX starts: devices for shard_map, and room on a GPU for several test processes.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tests.support import prepared_matrices

ROOT = Path(__file__).parent.parent

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_addoption(parser):
    about = "run part I of N, less the tests that start a process, which hangs under a sanitizer"
    parser.addoption("--shard", nargs=2, type=int, metavar=("I", "N"), help=about)


def pytest_collection_modifyitems(config, items):
    if shard := config.getoption("shard"):
        part, parts = shard
        items[:] = [item for item in items[part::parts] if "python" not in item.fixturenames]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(params=["kernels", "plain JAX"])
def lowering(request, monkeypatch):
    """Runs a test with the encoding kernels, and with what other platforms get in their place."""
    if request.param == "plain JAX":
        from jax_ops._encode import decode, delta, encode, round

        for user, name, module in (
            ("_encode.counts", "round_groups", round),
            ("_quant.int8", "round_groups", round),
            ("_encode.trains", "encode", encode),
            ("_encode.trains", "decode", decode),
            ("_encode.delta", "delta", delta),
        ):
            monkeypatch.setattr(f"jax_ops.{user}.{name}", jitted_with_options(module.reference))


@pytest.fixture
def quick_compiles(request):
    """Turns off LLVM's optimizations on CPU, a third of the time of a test on small arrays."""
    runs_long = any(map(request.node.get_closest_marker, ("xdist_group", "many_launches")))
    jax.config.update(
        "jax_disable_most_optimizations", jax.default_backend() == "cpu" and not runs_long
    )
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(params=["plain", "prepared", "deterministic"])
def preparation(request, monkeypatch, quick_compiles):
    """Prepares every matrix as it is built, and has small ones take the kernels of large ones."""
    if request.param == "plain":
        yield request.param
        return
    monkeypatch.setattr("jax_ops._sparse.plan._TILES_FROM_ENTRIES", 0)
    monkeypatch.setattr("jax_ops._sparse.plan._LEAST_TILE_ENTRIES", 1)
    monkeypatch.setattr("jax_ops._sparse.plan._CHOICE_FROM_ENTRIES", {"gather": 0, "scatter": 0})
    with prepared_matrices(request.param == "deterministic"):
        yield request.param


def jitted_with_options(function):
    return lambda *arrays, **options: jax.jit(partial(function, **options))(*arrays)


@pytest.fixture
def reference_data():
    """Finds a file of outside data, which is kept beside the checkout."""

    def find(name):
        folder = Path(os.environ.get("JAX_OPS_TEST_DATA", ROOT.parent / "shared" / "data"))
        if not (folder / name).exists():
            pytest.skip(f"{name} is not in {folder}; set JAX_OPS_TEST_DATA")
        return folder / name

    return find


@pytest.fixture
def brian2(reference_data):
    with np.load(reference_data("coba_brian2.npz")) as file:
        return dict(file)


@pytest.fixture
def python():
    """Runs a fresh interpreter on arguments, or on `code`."""

    def run(*arguments, code=None, **environment):
        if code is not None:
            arguments = (*arguments, "-c", textwrap.dedent(code))
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=600,
        )

    return run
