"""Records that know their times and their neurons."""

import pickle

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

from jax_ops import sim
from tests.support import assert_close, assert_equal, raises_each


class Watch(sim.Neuron):
    """Its `v` is the time, plus where it started."""

    def initial(self):
        return {"v": 0.0}

    def update(self, state, drive, clock):
        return {"v": state["v"] + clock.dt}, False


def network_of(times, ids):
    source, watches = (
        sim.SpikeSource("source", 50, times, ids),
        sim.Population("watches", 9, Watch()),
    )
    network = sim.Network([source, watches], dt=0.5)
    return network, network.run(network.init(values={"watches": {"v": 100.0 * np.arange(9)}}), 7)[0]


@pytest.mark.parametrize("method", ["run", "simulate"])
def test_labels_follow_the_clock_and_any_slice(method):
    network, state = network_of([1, 4, 6.5, 9, 12], [40, 45, 3, 40, 45])
    source, watches = network.populations
    probes = (
        sim.Spikes(source[[45, 40, 7]]),
        sim.Trace(watches[2:], every=4),
        sim.Counts(source[39:]),
    )
    records = getattr(network, method)(state, 20, probes, labelled=True)[1]
    spikes, trace, counts = pickle.loads(pickle.dumps(records))
    assert_close(sim.spike_times(spikes), (np.array([4, 9, 12.0]), np.array([45, 40, 45])))
    assert_close(sim.spike_times(spikes.between(9, 13)[:, 1:]), (np.array([9.0]), np.array([40])))
    for part in trace, trace[1::2, [4, 0]], trace.between(6, 10.5):
        assert_equal(part.values, part.times[:, None] + 100 * part.ids)
    assert trace.between(6, 10.5).times.tolist() == [6, 8, 10]
    fired = counts[np.asarray(counts.values) > 0]
    assert (fired.ids.tolist(), fired.values.tolist()) == ([40, 45], [1, 2])
    ax = sim.plot_raster(spikes, ax=Figure().subplots())
    assert ax.get_xlim() == (3.5, 13.5) and ax.lines[0].get_ydata().tolist() == [45, 40, 45]


def test_chunks_have_their_own_times():
    (network, state), chunks = network_of([], []), []
    probe = sim.Trace(network.populations[1][:1], every=3)
    network.simulate(state, 60, probe, on_chunk=lambda _, x: chunks.append(x), labelled=True)
    assert len(chunks) > 1
    for chunk in chunks:
        assert_equal(chunk.values[:, 0], chunk.times)


def test_a_batch_is_sliced_read_and_plotted():
    def record(times):
        network, state = network_of(times, [20, 30])
        return network.run(state, 10, sim.Spikes(network.populations[0][10:]), labelled=True)[1]

    batch = jax.vmap(record)(np.float32([[4, 5], [0, 7.5]]))
    assert [x.tolist() for x in sim.spike_times(batch)] == [[4, 5, 7.5], [20, 30, 30], [0, 0, 1]]
    assert [x.tolist() for x in sim.spike_times(batch[3:, 15:].trial(0))] == [[5], [30]]
    rates = sim.plot_rate(batch, ax=Figure().subplots()).patches[0].get_data()
    assert_close((rates.values, rates.edges), (np.array([1.5 / 40 / 0.005]), np.array([3.5, 8.5])))


def labelled(probe):
    network, state = network_of([], [])
    return network.run(state, 4, probe(network.populations[1]), labelled=True)[1]


test_errors = raises_each(
    {
        ValueError: {
            "leave dt out": lambda: sim.spike_times(labelled(sim.Spikes), 0.1),
            "a record of Spikes": lambda: sim.spike_times(labelled(sim.Trace)),
        },
        TypeError: {
            "dt is needed": lambda: sim.spike_times([[1]]),
            "have no times": lambda: labelled(sim.Counts).times,
            "not of a batch": lambda: labelled(sim.Trace).trial(0),
        },
    }
)
