import re

import numpy as np
import pytest
import scipy.io

import jax_ops as jo
from examples import fly_brain
from jax_ops import sim
from tests.support import assert_equal, run_example

STEPS = 2000


def in_brian2(contacts, stimulated, silenced, kicks):
    """The published equations, with given input spikes."""
    b2 = pytest.importorskip("brian2")
    b2.prefs.codegen.target = "numpy"
    equations = """
        dv/dt = (-52 - v + g) / (20 * ms) : 1 (unless refractory)
        dg/dt = -g / (5 * ms) : 1 (unless refractory)
        pause : second
    """
    size = contacts.shape[0]
    cells = b2.NeuronGroup(
        size,
        equations,
        method="exact",
        threshold="v > -45",
        reset="v = -52; g = 0",
        refractory="pause",
    )
    cells.v, cells.pause = -52, np.where(np.isin(range(size), stimulated), 0, 2.2) * b2.ms
    synapses = b2.Synapses(cells, cells, "w : 1", on_pre="g += w", delay=1.8 * b2.ms)
    synapses.connect(i=contacts.row, j=contacts.col)
    synapses.w = 0.275 * contacts.data * ~np.isin(contacts.row, silenced)
    steps, ids = np.nonzero(kicks)
    source = b2.SpikeGeneratorGroup(len(stimulated), ids, steps * 0.1 * b2.ms)
    stimulus = b2.Synapses(source, cells, on_pre="v += 68.75")
    stimulus.connect(i=np.arange(len(stimulated)), j=stimulated)
    monitor, raster = b2.SpikeMonitor(cells), np.zeros((STEPS, size), bool)
    b2.Network(cells, synapses, source, stimulus, monitor).run(STEPS * 0.1 * b2.ms, namespace={})
    raster[np.rint(monitor.t_ * 1e4).astype(int), monitor.i[:]] = True
    return raster


@pytest.mark.filterwarnings("ignore")
def test_on_the_larval_brain_it_equals_brian2_spike_for_spike(reference_data, x64, rng):
    contacts = scipy.io.mmread(reference_data("drosophila_larva.mtx.gz"), spmatrix=False)
    size = contacts.shape[0]
    contacts.data = contacts.data * rng.choice([5, 5, -5], size)[contacts.row]
    stimulated, silenced = np.split(rng.permutation(size)[:200], 2)
    kicks = rng.random((STEPS, len(stimulated))) < 0.015
    expected = in_brian2(contacts, stimulated, silenced, kicks)
    assert expected[:, silenced].any() and expected.sum() > 3 * kicks.sum()
    expected[:, silenced] = False

    network = fly_brain.brain(jo.CSR.from_scipy_sparse(contacts), stimulated, silenced, np.float64)
    (cells,) = network.populations
    stimulus = sim.Timed(cells[stimulated], fly_brain.KICK * kicks, "stimulus", start=1)
    network = network.replace(inputs=[*network.inputs, stimulus])
    _, spikes = network.run(network.init(), STEPS, sim.Spikes(cells, dtype=float))
    assert_equal(spikes, expected)


def test_silencing_a_relay_in_a_table(tmp_path, monkeypatch, capsys):
    a, b, c = (720575940600000001 + k for k in range(3))
    table, plot = tmp_path / "a.csv", tmp_path / "a.png"
    table.write_text(f"pre,post,Excitatory x Connectivity\n{a},{b},200\n{b},{c},200\n")
    options = "--stimulate", a, "--silence", b, "--trials", 3, "--plot", plot
    printed = run_example(fly_brain, monkeypatch, capsys, table, *options)
    assert re.findall(r"(\w+): (\d) other", printed) == [("intact", "2"), ("silenced", "0")]
    assert f"{c}: " in printed and plot.exists()
    with pytest.raises(SystemExit):
        run_example(fly_brain, monkeypatch, capsys, table, "--stimulate", 7)
    assert "no edge has the id 7" in capsys.readouterr().err


def test_without_a_table_it_says_that_the_graph_is_random(tmp_path, monkeypatch, capsys):
    options = "--neurons", 2000, "--duration", 100, "--trials", 2, "--plot", tmp_path / "a.png"
    printed = run_example(fly_brain, monkeypatch, capsys, *options)
    assert "random graph" in printed and re.search(r"intact: [1-9]", printed)
