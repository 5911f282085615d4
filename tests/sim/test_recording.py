"""Probes, long runs and plots."""

import signal
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

import jax_ops as jo
from jax_ops import sim
from tests.sim.networks import Summer, assert_identical, expected_of, recurrent, unpacked
from tests.support import assert_close, assert_equal, packed, peak_bytes


@pytest.fixture
def network(rng):
    return recurrent(rng, 5000, 5, period=6)


def probes_of(network):
    (cells,) = network.populations
    return {
        "counts": sim.Counts(cells[5:3001]),
        "spikes": sim.Spikes(cells[37:2890]),
        "v": sim.Trace(cells[2430:2700], every=7),
    }


def test_probes_record_their_slices(network):
    _, records = network.run(network.init(), 30, probes_of(network))
    raster = expected_of(network, 30)[0]["cells"]
    assert_equal(records["counts"], raster[:, 5:3001].sum(0))
    assert_equal(unpacked({0: records["spikes"]})[0], raster[:, 37:2890])
    potentials = [expected_of(network, steps)[1]["cells"][2430:2700] for steps in (7, 14, 21, 28)]
    assert_equal(records["v"], potentials)


@pytest.mark.parametrize("inner", [np.s_[:], np.s_[3:40], np.s_[-7:], np.s_[90:5000]])
def test_a_slice_of_a_slice_counts_from_its_own_start(network, inner):
    (cells,) = network.populations
    _, spikes = network.run(network.init(), 30, sim.Spikes(cells[100:200][inner]))
    raster = expected_of(network, 30)[0]["cells"]
    assert_equal(unpacked({0: spikes})[0], raster[:, 100:200][:, inner])


@pytest.mark.parametrize("steps", [0, 3, 500])
def test_simulate_equals_run(network, capsys, steps):
    got = network.simulate(network.init(), steps, probes_of(network))
    assert_identical(got, network.run(network.init(), steps, probes_of(network)))
    assert "step" in capsys.readouterr().err


def test_chunks_stream_to_a_recording(network, tmp_path, capsys):
    (cells,) = network.populations
    with jo.io.SpireWriter(tmp_path / "a.spire.gz", cells.size) as writer:
        write = lambda _, spikes: writer.write(spikes)
        _, kept = network.simulate(
            network.init(), 300, sim.Spikes(cells), on_chunk=write, progress=False
        )
    assert kept is None and capsys.readouterr().err == ""
    assert_equal(jo.io.read_spire(tmp_path / "a.spire.gz"), expected_of(network, 300)[0]["cells"])


def test_a_streamed_run_holds_only_a_chunk(monkeypatch):
    monkeypatch.setattr("jax_ops._sim.chunks.CHUNK_BYTES", 2**20)
    cells = sim.Population("cells", 1000, Summer(threshold=np.inf))
    network, last = sim.Network([cells], inputs=[sim.Constant(cells, 1)]), []

    def stream(steps):
        note = lambda _, v: last.append(v[-1, 0])
        network.simulate(network.init(), steps, sim.Trace(cells), on_chunk=note, progress=False)

    stream(1000)
    assert peak_bytes(lambda: stream(20_000)) < 2**23 and last[-1] == 20_000


def test_ctrl_c_is_left_to_a_handler_of_the_caller(network, on_ctrl_c):
    presses = []
    on_ctrl_c(lambda number, _: presses.append(number))
    press = lambda *_: signal.raise_signal(signal.SIGINT)
    state, _ = network.simulate(network.init(), 100, on_chunk=press, progress=False)
    assert state.step == 100 and len(presses) > 1


def test_ctrl_c_keeps_what_has_run(network, on_ctrl_c):
    on_ctrl_c(signal.default_int_handler)
    press = lambda state, _: state.step > 20 and signal.raise_signal(signal.SIGINT)
    record = sim.Counts(network.populations[0])
    with pytest.raises(KeyboardInterrupt) as caught:
        network.simulate(network.init(), 10**6, record, on_chunk=press, progress=False)
    stopped = caught.value
    assert 20 < stopped.steps < 40_000
    assert_identical(
        (stopped.state, stopped.records), network.run(network.init(), stopped.steps, record)
    )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("form", [np.asarray, packed])
def test_plots_show_each_spike_and_the_rate(rng, form, monkeypatch):
    monkeypatch.setattr("jax_ops._sim.plots._BLOCK_WORDS", 16)
    raster = rng.random((105, 45)) < 0.1
    top, bottom = Figure().subplots(2)
    dots = sim.plot_raster(form(raster), 0.5, ax=top).lines[0].get_xydata()
    assert_equal(dots, np.argwhere(raster) * [0.5, 1])
    assert_equal(np.transpose(sim.spike_times(form(raster), 0.5)), dots)
    rates, edges, _ = sim.plot_rate(form(raster), 0.5, window=25, ax=bottom).patches[0].get_data()
    assert_equal(edges, [0, 25, 50, 52.5])
    assert_close(rates, np.array([part.mean() * 2000 for part in np.split(raster, [50, 100])]))


def test_a_crowded_raster_says_that_it_is_thinned():
    ax = sim.plot_raster(np.ones((1000, 1200), bool), 1, ax=Figure().subplots())
    assert ax.get_ylabel() == "neuron (one in 3)" and len(ax.lines[0].get_xdata()) == 400_000


def test_plots_say_what_to_install(monkeypatch):
    for name in "matplotlib", "matplotlib.pyplot":
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
        sim.plot_rate(np.ones((2, 2)), 1)
