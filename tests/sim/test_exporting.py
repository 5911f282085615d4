"""Records in Neo and in pandas."""

import jax
import numpy as np
import pytest
import quantities

from jax_ops import sim
from tests.support import assert_close, assert_equal, raises_each

CELLS = sim.Population("cells", 9, sim.LIF(tau=5))
NETWORK = sim.Network([CELLS], inputs=[sim.Poisson(CELLS, 3000, 1.2)], dt=0.5)
CHOSEN = CELLS[[7, 2, 4]]


def recorded(seed=0, labelled=True):
    """From 50 ms to 550 ms."""
    state = NETWORK.run(NETWORK.init(jax.random.key(seed)), 100)[0]
    probes = sim.Spikes(CHOSEN), sim.Trace(CHOSEN, every=4), sim.Counts(CHOSEN)
    return NETWORK.run(state, 1000, probes, labelled=labelled)[1]


# Elephant calls deprecated functions of its own dependencies.
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_elephant_finds_the_rates_and_correlations_of_numpy():
    from elephant import conversion, spike_train_correlation, statistics

    spikes, v, _ = recorded()
    (trains, signal), raster = sim.to_neo((spikes, v)), np.asarray(spikes.values.unpack())
    assert (
        [x.annotations["id"] for x in trains]
        == signal.array_annotations["id"].tolist()
        == [7, 2, 4]
    )
    rates = [float(statistics.mean_firing_rate(x).rescale("Hz")) for x in trains]
    assert_close(np.array(rates), raster.sum(0) / 0.5, 1e-12)
    binned = conversion.BinnedSpikeTrain(trains, bin_size=5 * quantities.ms)
    expected = np.corrcoef(raster.reshape(100, 10, 3).sum(1).T)
    assert_close(spike_train_correlation.correlation_coefficient(binned), expected, 1e-12)
    assert_equal(signal.rescale("mV").magnitude, v.values)
    assert_close(signal.times.rescale("ms").magnitude, np.arange(52, 551, 2), 1e-12)


def test_tables_have_times_and_ids():
    (spikes, v, counts), bare = sim.to_pandas(recorded()), recorded(labelled=False)
    steps, columns = np.nonzero(bare[0].unpack())
    assert_equal(spikes["time_ms"].to_numpy(), 50 + steps / 2)
    assert_equal(spikes["id"].to_numpy(), CHOSEN.ids[columns])
    assert v.loc[54.0, 2] == bare[1][1, 1] and counts.loc[4, "count"] == bare[2][2] > 0
    assert_equal(sim.to_pandas(bare[0], 0.5).to_numpy().T, [steps / 2, columns])
    assert_equal(sim.to_neo(bare[0], 0.5)[1].magnitude, steps[columns == 1] / 2)


def test_a_batch_and_spikes_with_sizes():
    batch = jax.vmap(recorded)(np.arange(2))
    assert sim.to_pandas(batch[0]).loc[1].equals(sim.to_pandas(recorded(1)[0]))
    assert_equal(sim.to_neo(batch[1])[1].magnitude, recorded(1)[1].values)
    source = sim.SpikeSource("source", 2, [1, 1, 3], [1, 1, 0])
    network = sim.Network([source], dt=1)
    record = network.run(network.init(), 5, sim.Spikes(source, float), labelled=True)[1]
    assert sim.to_pandas(record).to_numpy().tolist() == [[1, 1, 2], [3, 0, 1]]
    assert [x.array_annotations["size"].tolist() for x in sim.to_neo(record)] == [[1], [2]]


test_errors = raises_each(
    {
        TypeError: {"dt is needed": lambda: sim.to_pandas(np.ones((2, 2), bool))},
        ValueError: {
            "a dt of 0.5, not 1": lambda: sim.to_neo(recorded()[0], 1),
            "no counts": lambda: sim.to_neo(recorded()[2]),
            "of one trial": lambda: sim.to_neo(np.ones((2, 2, 2), bool), 1),
        },
    }
)
