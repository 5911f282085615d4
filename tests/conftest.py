import os

# Before JAX starts: devices for shard_map, and room on a GPU for several test processes.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import signal
import subprocess
import sys
import tempfile
import textwrap
from collections import defaultdict
from functools import partial
from pathlib import Path
from random import Random

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tests.cases import CASES, ONE_OF_EACH
from tests.support import NO_GPU, prepared_matrices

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


def pytest_configure(config):
    """Workers and the processes that tests start share what XLA has compiled, for this run."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Another worker may still be writing it.
    config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation cache")


def pytest_addoption(parser):
    about = "run part I of N, less the tests that start a process, which hangs under a sanitizer"
    parser.addoption("--shard", nargs=2, type=int, metavar=("I", "N"), help=about)
    about = "fail a test that would be skipped, unless it needs a GPU"
    parser.addoption("--no-skips", action="store_true", help=about)
    about = "run each test with every value of each parameter, but not with every combination"
    parser.addoption("--quick", action="store_true", help=about)
    about = "give tests that walk the table of ops only one case of each primitive"
    parser.addoption("--few-cases", action="store_true", help=about)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("no_skips") and NO_GPU not in str(report.longrepr):
        report.outcome = "failed"
    return report


def covering(items):
    """For each test, few variants that between them have all values of its parameters."""
    variants, kept = defaultdict(dict), set()
    for item in items:
        values = item.callspec.params.items() if hasattr(item, "callspec") else [("", 0)]
        variants[item.function][item] = {(name, id(value)) for name, value in values}
    for own in variants.values():
        # Shuffled alike in every worker, so that values do not keep to one partner.
        order, missing = Random(0).sample(list(own), len(own)), set().union(*own.values())
        while missing:
            kept.add(best := max(order, key=lambda item: len(own[item] & missing)))
            missing -= own[best]
    return [item for item in items if item in kept]


def pytest_collection_modifyitems(config, items):
    if config.getoption("few_cases"):
        case_of = lambda item: getattr(item, "callspec", None) and item.callspec.params.get("case")
        others = [case for case in CASES if case not in ONE_OF_EACH]
        items[:] = [item for item in items if case_of(item) not in others]
    if config.getoption("quick"):
        items[:] = covering(items)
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


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """Turns off LLVM's optimizations on CPU, a third of the time of a test on small arrays."""
    runs_long = any(map(request.node.get_closest_marker, ("xdist_group", "many_launches")))
    jax.config.update(
        "jax_disable_most_optimizations", jax.default_backend() == "cpu" and not runs_long
    )
    yield
    jax.config.update("jax_disable_most_optimizations", False)


# On CPU a deterministic matrix takes the kernels of a prepared one.
@pytest.fixture(params=["plain", "prepared"] + ["deterministic"] * (jax.default_backend() != "cpu"))
def preparation(request, monkeypatch):
    """Prepares every matrix as it is built, and has small ones take the kernels of large ones."""
    if request.param == "plain":
        yield request.param
        return
    monkeypatch.setattr("jax_ops._sparse.dispatch._TILES_FROM_ENTRIES", 0)
    monkeypatch.setattr("jax_ops._sparse.dispatch._LEAST_TILE_ENTRIES", 1)
    monkeypatch.setattr(
        "jax_ops._sparse.dispatch._CHOICE_FROM_ENTRIES", {"gather": 0, "scatter": 0}
    )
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
def on_ctrl_c():
    """Sets the handler. A background job starts with none, since its shell ignores the signal."""
    before = signal.getsignal(signal.SIGINT)
    yield lambda handler: signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGINT, before)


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
