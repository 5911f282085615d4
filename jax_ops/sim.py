"""Simulates whole networks in one kernel. Times are in ms, and rates in Hz."""

from jax_ops._sim.chunks import Interrupted
from jax_ops._sim.clock import Clock
from jax_ops._sim.inputs import Constant, Poisson, Timed
from jax_ops._sim.network import Network
from jax_ops._sim.neurons import LIF, AdaptiveLIF, Drive, Izhikevich, Neuron, Relay
from jax_ops._sim.plots import plot_raster, plot_rate, spike_times
from jax_ops._sim.population import Group, Population
from jax_ops._sim.probes import Counts, Spikes, Trace
from jax_ops._sim.projection import STDP, Projection
from jax_ops._sim.reservoir import Reservoir
from jax_ops._sim.state import State
from jax_ops._sim.synapses import Conductance, Current, Delta

__all__ = [
    "LIF",
    "STDP",
    "AdaptiveLIF",
    "Clock",
    "Conductance",
    "Constant",
    "Counts",
    "Current",
    "Delta",
    "Drive",
    "Group",
    "Interrupted",
    "Izhikevich",
    "Network",
    "Neuron",
    "Poisson",
    "Population",
    "Projection",
    "Relay",
    "Reservoir",
    "Spikes",
    "State",
    "Timed",
    "Trace",
    "plot_raster",
    "plot_rate",
    "spike_times",
]

# Pickles name the classes by their public path.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
