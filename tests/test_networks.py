"""The examples, and real networks against other simulators."""

import gzip
import re

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import jax_ops as jo
from examples import coba, connectome
from tests.support import assert_equal, run_example

PNG = b"\x89PNG"


@pytest.mark.many_launches
def test_coba_matches_brian2_spike_for_spike(reference_data, preparation):
    with np.load(reference_data("coba_brian2.npz")) as file:
        brian2 = dict(file)
    links = scipy.sparse.csr_array(
        (np.ones(len(brian2["indices"])), brian2["indices"], brian2["indptr"])
    )
    excitatory = jo.CSR.from_scipy_sparse(links[:3200]).with_data(coba.EXCITATORY_WEIGHT)
    inhibitory = jo.CSR.from_scipy_sparse(links[3200:]).with_data(coba.INHIBITORY_WEIGHT)
    start = [jnp.asarray(brian2[name], jnp.float32) for name in ("v0", "ge0", "gi0")]
    state = coba.State(*start, jnp.full(4000, coba.REFRACTORY_STEPS, jnp.int32))

    _, raster = coba.simulate(state, excitatory, inhibitory, steps=1000)
    expected = sorted(spike for spike in brian2["spikes"].tolist() if spike[0] < 1000)
    assert len(expected) > 5000
    assert np.argwhere(raster).tolist() == expected


def test_fly_connectome_products_equal_scipys(reference_data, rng, preparation):
    path = reference_data("drosophila_larva.mtx.gz")
    counts = scipy.io.mmread(path, spmatrix=False)
    for W in jo.CSR.from_scipy_sparse(counts), connectome.load(path):
        assert (W.shape, W.nnz) == ((2952, 2952), 110_677)
        for s in (
            rng.random(2952) < 0.05,
            rng.integers(0, 3, (8, 2952)),
            rng.random((40, 2952)) < 0.2,
        ):
            assert_equal(s @ W, s.astype(int) @ counts)
            assert_equal(W @ s.T, counts @ s.T.astype(int))


@pytest.mark.many_launches
def test_coba_example(tmp_path, monkeypatch, capsys):
    printed = run_example(
        coba, monkeypatch, capsys, "--duration", 200, "--plot", tmp_path / "a.png"
    )
    assert 15 < float(re.search(r"mean rate: (\S+) Hz", printed)[1]) < 30
    assert (tmp_path / "a.png").read_bytes().startswith(PNG)


def test_activity_spreads_through_the_fly(reference_data, tmp_path, monkeypatch, capsys):
    path = reference_data("drosophila_larva.mtx.gz")
    printed = run_example(connectome, monkeypatch, capsys, path, "--plot", tmp_path / "a.png")
    assert int(re.search(r"stimulating 29 reached (\S+)", printed)[1].replace(",", "")) > 300
    assert (tmp_path / "a.png").read_bytes().startswith(PNG)


# 0 excites 1, which excites 2. Neuron 3 only sends.
CHAIN = scipy.sparse.coo_array(([5, 2, 1], ([0, 1, 3], [1, 2, 2])), shape=(4, 4))


def write_gzip(path, matrix):
    with gzip.open(path, "wb") as file:
        scipy.io.mmwrite(file, matrix)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.mtx", scipy.io.mmwrite),
        ("a.mtx", lambda path, matrix: scipy.io.mmwrite(path, matrix.toarray())),
        ("a.mtx.gz", write_gzip),
        ("a.npz", scipy.sparse.save_npz),
        ("a.npz", lambda path, matrix: scipy.sparse.save_npz(path, matrix.tocsc())),
    ],
)
def test_connectome_files(tmp_path, name, write):
    write(tmp_path / name, CHAIN)
    assert_equal(connectome.load(tmp_path / name, transpose=True).todense(), CHAIN.T.toarray())
    raster = connectome.spread(connectome.load(tmp_path / name), np.arange(4) == 0, 0.5, steps=4)
    assert np.argwhere(raster).tolist() == [[0, 0], [1, 1], [2, 2]]


HEADER = b"%%MatrixMarket matrix coordinate real general\n"


def test_connectome_file_as_an_editor_saves_it(tmp_path):
    text = b"\xef\xbb\xbf" + HEADER + b"%\n\n2 2 2\n 1\t2  -1.5E1\n\n2 1 .5 "
    (tmp_path / "a.mtx").write_bytes(text.replace(b"\n", b"\r\n"))
    assert_equal(connectome.load(tmp_path / "a.mtx").todense(), [[0, -15], [0.5, 0]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "cannot read"),
        (b"PK\x03\x04 cut short", "cannot read"),
        (b"pre,post\n0,1\n", "cannot read"),
        (HEADER + b"2 2 2\n1 1 1\n", "cannot read"),
        (HEADER + b"2 2 1\n3 1 1\n", "cannot read"),
        (HEADER + b"2 2 1\n1 1 1,5\n", "line 3 is no real entry: '1 1 1,5'"),
        (HEADER + b"% note\n2 2 1\n1 1 1 7", "line 4 is no real entry"),
        (HEADER.replace(b"real", b"integer") + b"2 2 1\n1 1 2.7", "line 3 is no integer entry"),
        (HEADER + b"2 3 1\n1 1 1\n", "must be square"),
        (HEADER + b"2 2 1\n1 1 nan\n", "NaN or infinite"),
        (HEADER + b"2000000000 2000000000 1\n1 1 1\n", "must have 1 to 50,000,000 neurons"),
    ],
)
def test_bad_connectome_files(tmp_path, monkeypatch, capsys, content, message):
    if content is not None:
        (tmp_path / "a.mtx").write_bytes(content)
    with pytest.raises(SystemExit):
        run_example(connectome, monkeypatch, capsys, tmp_path / "a.mtx")
    assert message in capsys.readouterr().err
