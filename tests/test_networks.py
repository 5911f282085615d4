"""The examples, and real networks against other simulators."""

import gzip
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import jax_ops as jo
from examples import coba, connectome, fit_connectome, stdp
from tests.support import assert_equal, assert_same_spikes, run_example

PNG = b"\x89PNG"


def coba_of(brian2, dtype=np.float32):
    """The state, and each projection with its delays as weights."""
    links = scipy.sparse.csr_array((brian2["delay"], brian2["indices"], brian2["indptr"]))
    start = [jnp.asarray(brian2[name], dtype) for name in ("v0", "ge0", "gi0")]
    state = coba.State(*start, jnp.full(4000, coba.REFRACTORY_STEPS, jnp.int32))
    return state, *map(jo.CSR.from_scipy_sparse, (links[:3200], links[3200:]))


@pytest.mark.many_launches
def test_coba_matches_brian2_spike_for_spike(brian2, preparation):
    state, E, H = coba_of(brian2)
    projections = E.with_data(coba.EXCITATORY_WEIGHT), H.with_data(coba.INHIBITORY_WEIGHT)
    assert_same_spikes(coba.simulate(state, *projections, steps=1000)[1], brian2["spikes"])


# In step 865, neuron 427 passes its threshold by 9e-7 mV, a quarter of float32's spacing there.
@pytest.mark.parametrize(("dtype", "steps"), [(np.float64, 1000), (np.float32, 865)])
@pytest.mark.many_launches
def test_delayed_coba_matches_brian2_spike_for_spike(brian2, x64, preparation, dtype, steps):
    state, E, H = coba_of(brian2, dtype)

    def advance(carry, step):
        def arriving(ring, s, W, weight):
            ring = jo.deliver_delayed(ring, step, s, W.with_data(dtype(weight)), W.data - 1)
            return jo.take_arrivals(ring, step)

        state, spikes = coba.fire(carry[0])
        ge, excitatory = arriving(carry[1], spikes[:3200], E, coba.EXCITATORY_WEIGHT)
        gi, inhibitory = arriving(carry[2], spikes[3200:], H, coba.INHIBITORY_WEIGHT)
        return (state._replace(ge=state.ge + ge, gi=state.gi + gi), excitatory, inhibitory), spikes

    ring = jnp.zeros((50, 4000), dtype)
    _, raster = jax.lax.scan(advance, (state, ring, ring), jnp.arange(steps))
    assert_same_spikes(raster, brian2["spikes_delayed"])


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


def test_stdp_example_splits_the_weights(tmp_path, python):
    # In a process of its own, which sanitizers leave out: it launches a million kernels.
    run = python(stdp.__file__, "--plot", tmp_path / "a.png")
    weak, strong = map(int, re.search(r"at the end: (\d+)%.* (\d+)%", run.stdout).groups())
    assert weak > 35 and strong > 20 and weak + strong > 60
    assert (tmp_path / "a.png").read_bytes().startswith(PNG)


def test_activity_spreads_through_the_fly(reference_data, tmp_path, monkeypatch, capsys):
    path = reference_data("drosophila_larva.mtx.gz")
    printed = run_example(connectome, monkeypatch, capsys, path, "--plot", tmp_path / "a.png")
    assert int(re.search(r"stimulating 29 reached (\S+)", printed)[1].replace(",", "")) > 300
    assert (tmp_path / "a.png").read_bytes().startswith(PNG)


@pytest.mark.many_launches
def test_a_fit_finds_the_hidden_time_constants(rng, tmp_path, monkeypatch, capsys):
    counts = rng.integers(1, 9, (60, 60)) * (rng.random((60, 60)) < 0.1)
    scipy.io.mmwrite(tmp_path / "a.mtx", scipy.sparse.coo_array(counts))
    options = tmp_path / "a.mtx", "--updates", 150, "--plot", tmp_path / "a.png"
    printed = run_example(fit_connectome, monkeypatch, capsys, *options)
    before, after = map(float, re.search(r"(\S+) Hz before, (\S+) Hz after", printed).groups())
    weights, taus = map(float, re.search(r"weights (\S+), time constants (\S+)", printed).groups())
    assert after < before / 3 and weights > 0.5 and taus > 0.9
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


@pytest.mark.parametrize("header", ["pre;post;count", "pre;post;region;count"])
def test_connectome_as_a_table_of_long_ids(tmp_path, monkeypatch, capsys, header):
    a, b, c = (720575940600000001 + k for k in range(3))
    rows = [f"{i};{j};{'left;' * header.count('region')}4" for i, j in [(c, a), (b, c)]]
    (path := tmp_path / "a.csv").write_text("\n".join([header, *rows]))
    options = "--stimulate", c, "--plot", tmp_path / "a.png"
    printed = run_example(connectome, monkeypatch, capsys, path, *options)
    assert "3 neurons, 2 connections, total weight 8" in printed and "1 reached 2" in printed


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
