"""Random inputs, and references that do not use the library."""

import os
import pickle
import re
import tracemalloc
from contextlib import contextmanager, nullcontext

import jax
import numpy as np
import pytest
import scipy.sparse

import jax_ops as jo
from jax_ops._sparse import matrix, prepare

NO_GPU = "needs a GPU"
needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason=NO_GPU)

# Which of the two depends on the version of JAX, and on when it learns of the failure.
RUN_TIME_ERROR = (jax.errors.JaxRuntimeError, ValueError)


def _gigabytes():
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return ((jax.devices()[0].memory_stats() or {}).get("bytes_limit") or host) / 1e9


def needs_memory(gigabytes):
    if _gigabytes() < gigabytes:
        pytest.skip(f"needs {gigabytes} GB of memory")


def peak_bytes(work):
    """Of Python's and NumPy's allocations, while `work` runs."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def large(test):
    """Marks a test that needs about 12 GB. Such tests run one at a time."""
    test = pytest.mark.skipif(_gigabytes() < 15, reason="needs 15 GB of memory")(test)
    return pytest.mark.xdist_group("large")(test)


@contextmanager
def prepared_matrices(deterministic):
    """Has every matrix prepared as it is built, with a column-major view however sparse it is."""
    build = matrix._Compressed.__init__

    def build_and_prepare(self, *args, **options):
        build(self, *args, **options)
        vars(self).update(vars(self.prepare(deterministic)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrix._Compressed, "__init__", build_and_prepare)
        patch.setattr(prepare, "_ENTRIES_PER_COLUMN", 0)
        yield


def random_structure(rng, lengths, columns):
    """Indices and indptr for rows of these lengths, unsorted and with duplicates."""
    indptr = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return rng.integers(max(columns, 1), size=indptr[-1], dtype=np.int32), indptr


def random_spikes(rng, shape, dtype=bool, rate=0.4):
    """Small values that every dtype holds exactly, negative ones included where it can."""
    active = rng.random(shape) < rate
    if np.dtype(dtype).kind == "b":
        return active
    values = rng.integers(1, 4, shape)
    if np.dtype(dtype).kind != "u":
        values = values * rng.choice([-1, 1], shape)
    return (active * values / (1 if np.dtype(dtype).kind in "iu" else 2)).astype(dtype)


def packed(s):
    """With every padding bit set."""
    padding = np.ones((*s.shape[:-1], -s.shape[-1] % 32), bool)
    words = np.packbits(np.concatenate([s, padding], -1), -1, bitorder="little").view(np.uint32)
    return jo.PackedSpikes(words, s.shape[-1])


def saved_as(name, state, module="jax_ops"):
    """A pickle of the public class `name`, as a release with this state wrote it."""
    parts = module.encode(), name.encode(), pickle.dumps(state, 2)[2:-1]
    return b"\x80\x02c%b\n%b\n)\x81%bb." % parts


def random_matrix(rng, lengths, columns, dtype=np.float32):
    """With weights that sum exactly."""
    indices, indptr = random_structure(rng, lengths, columns)
    data = random_spikes(rng, len(indices), dtype, rate=1)
    return jo.CSR((data, indices, indptr), shape=(len(lengths), columns))


def traced_matrix(data, indices, indptr, shape):
    """Unchecked, as if it had been built under `jit`."""
    build = lambda *arrays: jo.CSR(arrays, shape=shape)
    return jax.jit(build)(*map(np.asarray, (data, indices, indptr)))


def scipy_matrix(data, indices, indptr, shape):
    data = np.broadcast_to(np.asarray(data).astype(np.float64), len(indices))
    return scipy.sparse.csr_array((data, indices, indptr), shape=shape, copy=True)


def entry_rows(indptr):
    return np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))


def run_example(example, monkeypatch, capsys, *arguments):
    monkeypatch.setattr("sys.argv", ["example", *map(str, arguments)])
    example.main()
    return capsys.readouterr().out


def raises_each(errors):
    """A test that each call raises. `errors` maps a type to messages, and those to calls."""
    cases = {text: (kind, call) for kind, calls in errors.items() for text, call in calls.items()}

    @pytest.mark.parametrize("message", cases)
    def test(message):
        kind, call = cases[message]
        with pytest.raises(kind, match=re.escape(message)):
            call()

    return test


def where_scans_keep_custom_derivatives():
    """Before jax 0.12, what differentiates a loop of chunks twice must raise."""
    is_old = jax.__version_info__ < (0, 12)
    return pytest.raises(NotImplementedError, match="Upgrade jax") if is_old else nullcontext()


def assert_equal(got, expected):
    assert got.shape == np.shape(expected)
    np.testing.assert_array_equal(np.asarray(got).astype(np.float64), expected)


def assert_same_spikes(raster, spikes):
    expected = sorted(spike for spike in spikes.tolist() if spike[0] < len(raster))
    assert len(expected) > 5000
    assert np.argwhere(raster).tolist() == expected


def assert_close(got, expected, tolerance=1e-5):
    """Compares arrays, or pytrees of them."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=tolerance, atol=tolerance)
