"""The example of `jo.scan`."""

import re
from functools import partial

import h5py
import jax
import numpy as np
import pytest
from jax import lax

import jax_ops as jo
from examples import spoken_digits
from examples.spoken_digits import Design
from tests.support import assert_close, run_example


def write(path, rng, time=np.float16, unit=np.uint16, scale=1, **replaced):
    """Each of three words has eight units of its own."""
    labels = np.arange(12) % 3
    lengths = rng.integers(200, 400, len(labels))
    times = [scale * rng.uniform(0, 1.1, n) for n in lengths]
    units = [8 * label + rng.integers(8, size=n) for label, n in zip(labels, lengths, strict=True)]
    with h5py.File(path, "w") as file:
        for name, rows, dtype in (
            ("times", times, time),
            ("units", replaced.get("units", units), unit),
        ):
            ragged = np.array([np.asarray(row, dtype) for row in rows], object)
            file.create_dataset(f"spikes/{name}", data=ragged, dtype=h5py.vlen_dtype(dtype))
        if (labels := replaced.get("labels", labels)) is not None:
            file["labels"] = labels
    return path


@pytest.mark.many_launches
@pytest.mark.parametrize("variant", [(), ("--density", 0.2, "--delays", 4)])
def test_it_learns_and_reports(rng, tmp_path, monkeypatch, capsys, variant):
    files = write(tmp_path / "a.h5", rng), write(tmp_path / "b.h5", rng, np.float64, np.int64)
    monkeypatch.setattr(spoken_digits, "UNROLLS", [1])
    options = "--neurons", 32, "--epochs", 20, "--plot", tmp_path / "a.png"
    printed = run_example(spoken_digits, monkeypatch, capsys, *files, *options, *variant)
    assert "test accuracy: 100.0%" in printed
    assert re.search(r"an epoch: \S+ s with jo.scan, \S+ s with lax.scan", printed)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def gradients(design, network, heard):
    return jax.jit(jax.grad(partial(spoken_digits.loss, design)))(network, heard)


# In f64, since a neuron that rounding takes across its threshold would change all that follows.
def test_its_gradients_on_real_recordings_equal_a_plain_scan_s(rng, x64, reference_data):
    heard = spoken_digits.load(reference_data("spoken_digits_test.h5")).take(np.arange(0, 300, 60))
    network = spoken_digits.connect(Design(), 128, 40, 10, rng)
    got, expected = (gradients(Design(scan), network, heard) for scan in (jo.scan, lax.scan))
    assert min(abs(x).max() for x in jax.tree.leaves(got)) > 1e-3
    assert_close(got, expected, 1e-9)


def test_sparse_delayed_gradients_equal_those_of_the_same_entries_in_dense_arrays(
    rng, x64, reference_data
):
    heard = spoken_digits.load(reference_data("spoken_digits_test.h5")).take(np.arange(0, 300, 60))
    graph = jo.connect.fixed_outdegree(jax.random.key(0), (40, 40), 4)
    sparse = spoken_digits.connect(design := Design(jo.scan, graph, 6), 128, 40, 10, rng)

    def converted(network, convert):
        return network._replace(
            recurrent=convert(network.recurrent), delays=convert(network.delays)
        )

    dense = converted(sparse, lambda data: graph.with_data(data).todense())
    expected = gradients(Design(lax.scan, None, 6), dense, heard)
    got = gradients(design, sparse, heard)
    assert min(abs(x).max() for x in got) > 1e-4
    assert_close(got, converted(expected, lambda x: x[graph.todense() != 0]), 1e-9)


FAULTS = {
    "no dataset labels": {"labels": None},
    "each with one label": {"labels": [1, 2]},
    "labels must be whole numbers": {"labels": [b"one"] * 12},
    "a unit for each time": {"units": [[1] * k for k in range(12)]},
    "times must be in seconds": {"scale": 1000},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_file_is_named_with_its_fault(rng, tmp_path, monkeypatch, capsys, message):
    path = write(tmp_path / "a.h5", rng, **FAULTS[message])
    with pytest.raises(SystemExit):
        run_example(spoken_digits, monkeypatch, capsys, path, path)
    assert re.search(f"a.h5 .*{message}", capsys.readouterr().err)
