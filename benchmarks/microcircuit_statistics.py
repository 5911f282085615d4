"""Runs one microcircuit here and in NEST, and compares rates, irregularity and correlations.

The two have the same synapses, but not the same Poisson events.
"""

import argparse
from typing import Any

import jax
import numpy as np

from benchmarks import in_nest
from examples import microcircuit
from examples.microcircuit import DT, SETTLING, TAU_SYNAPSE
from jax_ops import sim

# Of each population, the step and the neuron of every spike.
Spikes = list[tuple[np.ndarray, np.ndarray]]
BIN_STEPS, CORRELATED = 20, 200


def in_engine(network: sim.Network, state: sim.State, steps: int) -> Spikes:
    state, _ = network.run(state, network.steps(SETTLING))
    _, rasters = network.run(state, steps, [sim.Spikes(x) for x in network.populations])
    found = [np.nonzero(raster.unpack()) for raster in rasters]
    return [(times, ids) for times, ids in found]


def by_nest(network: sim.Network, state: sim.State, steps: int) -> Spikes:
    nest, layers = in_nest.fresh(DT), dict[str, Any]()
    neuron = {"tau_m": 10.0, "C_m": 250.0, "E_L": -65.0, "V_th": -50.0, "V_reset": -65.0}
    neuron |= {"t_ref": 2.0, "tau_syn_ex": TAU_SYNAPSE, "tau_syn_in": TAU_SYNAPSE}
    for layer in network.populations:
        layers[layer.name] = nest.Create("iaf_psc_exp", layer.size, neuron)
        layers[layer.name].V_m = np.asarray(state.variables[layer.name]["v"], float)
    for each in network.projections:
        ends = layers[each.source.population], layers[each.target.population]
        in_nest.connect(*ends, each.W.to_scipy_sparse(), (np.asarray(each.delay_steps) - 1) * DT)
    for given in network.inputs:
        cells = layers[given.target.population]
        if isinstance(given, sim.Poisson):
            drive = nest.Create("poisson_generator", params={"rate": float(given.rate)})
            nest.Connect(drive, cells, syn_spec={"weight": float(given.weight)})
        elif isinstance(given, sim.Constant):
            cells.I_e = float(given.current)
    recorders = nest.Create("spike_recorder", len(layers), {"start": float(SETTLING)})
    for cells, recorder in zip(layers.values(), recorders, strict=True):
        nest.Connect(cells, recorder)
    nest.Simulate(SETTLING + steps * DT)
    return [
        (np.rint((x["times"] - SETTLING) / DT).astype(int) - 1, x["senders"] - cells[0].global_id)
        for cells, x in zip(layers.values(), recorders.events, strict=True)
    ]


def statistics(times: np.ndarray, ids: np.ndarray, size: int, steps: int) -> np.ndarray:
    """Means of the rate, the intervals' coefficient of variation, and pairwise correlations."""
    order = np.lexsort((times, ids))
    trains = np.split(times[order], np.searchsorted(ids[order], np.arange(1, size)))
    intervals = [np.diff(train) for train in trains if len(train) > 2]
    edges = np.arange(0, steps + 1, BIN_STEPS)
    binned = [np.histogram(train, edges)[0] for train in trains[:CORRELATED] if len(train)]
    correlations = np.asarray(np.corrcoef(binned))[np.triu_indices(len(binned), 1)]
    irregularity = np.mean([x.std() / x.mean() for x in intervals])
    return np.array([len(times) / size / (steps * DT / 1000), irregularity, correlations.mean()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=0.1)
    parser.add_argument("--duration", type=float, default=10_000, help="in ms")
    args = parser.parse_args()
    network, state = microcircuit.microcircuit(jax.random.key(0), args.scale)
    steps = network.steps(args.duration)
    print("| Population | Hz | NEST | CV | NEST | Correlation | NEST |")
    runs = in_engine(network, state, steps), by_nest(network, state, steps)
    for layer, *both in zip(network.populations, *runs, strict=True):
        figures = np.stack([statistics(*x, layer.size, steps) for x in both], 1).ravel()
        print(f"| {layer.name} |", " | ".join(f"{x:.3g}" for x in figures), "|")


if __name__ == "__main__":
    main()
