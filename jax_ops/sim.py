"""Simulates whole networks in one kernel. Times are in ms, and rates in Hz."""

from jax_ops._sim.chunks import Interrupted
from jax_ops._sim.exporting import to_neo, to_pandas
from jax_ops._sim.model.clock import Clock
from jax_ops._sim.model.inputs import Constant, Noise, Poisson, Silence, Timed
from jax_ops._sim.model.neurons import (
    LI,
    LIF,
    AdaptiveLIF,
    AdEx,
    Drive,
    HodgkinHuxley,
    Izhikevich,
    Neuron,
    Relay,
)
from jax_ops._sim.model.plasticity import (
    NMDA,
    STDP,
    GapJunctions,
    InhibitorySTDP,
    RewardSTDP,
    TripletSTDP,
    TsodyksMarkram,
)
from jax_ops._sim.model.population import Group, Population
from jax_ops._sim.model.probes import Counts, Spikes, Trace, Weights
from jax_ops._sim.model.projection import Projection
from jax_ops._sim.model.record import Record
from jax_ops._sim.model.rules import Decaying, Rule
from jax_ops._sim.model.sources import PoissonSource, SpikeSource
from jax_ops._sim.model.state import State
from jax_ops._sim.model.synapses import Conductance, Current, Delta, Modulator, Synapse
from jax_ops._sim.network import Network, ShardedNetwork
from jax_ops._sim.plots import plot_raster, plot_rate, spike_times
from jax_ops._sim.reservoir import Reservoir

__all__ = [
    "LI",
    "LIF",
    "NMDA",
    "STDP",
    "AdEx",
    "AdaptiveLIF",
    "Clock",
    "Conductance",
    "Constant",
    "Counts",
    "Current",
    "Decaying",
    "Delta",
    "Drive",
    "GapJunctions",
    "Group",
    "HodgkinHuxley",
    "InhibitorySTDP",
    "Interrupted",
    "Izhikevich",
    "Modulator",
    "Network",
    "Neuron",
    "Noise",
    "Poisson",
    "PoissonSource",
    "Population",
    "Projection",
    "Record",
    "Relay",
    "Reservoir",
    "RewardSTDP",
    "Rule",
    "ShardedNetwork",
    "Silence",
    "SpikeSource",
    "Spikes",
    "State",
    "Synapse",
    "Timed",
    "Trace",
    "TripletSTDP",
    "TsodyksMarkram",
    "Weights",
    "plot_raster",
    "plot_rate",
    "spike_times",
    "to_neo",
    "to_pandas",
]

# Pickles name the classes by their public path.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
