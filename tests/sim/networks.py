"""Networks for tests, and what they do according to NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from jax_ops import sim
from tests.support import entry_rows, random_structure


class Summer(sim.Neuron):
    """With whole numbers, its arithmetic is exact in any order."""

    threshold: float

    def initial(self):
        return {"v": 0.0}

    def update(self, state, drive, clock):
        v = state["v"] + drive.jump + drive.current
        return {"v": jnp.where(v >= self.threshold, 0, v)}, v >= self.threshold


def whole_matrix(rng, lengths, columns):
    indices, indptr = random_structure(rng, lengths, columns)
    data = rng.integers(-2, 3, len(indices)).astype(np.float32)
    return jo.CSR((data, indices, indptr), shape=(len(lengths), columns))


def summers(rng, name, size, period=40):
    """A population, and the input that makes each neuron fire about once in a period."""
    cells = sim.Population(name, size, Summer(threshold=rng.integers(period, 2 * period, size)))
    return cells, sim.Constant(cells, 1)


def recurrent(rng, size, lengths, period=40, longest_delay=5):
    cells, drive = summers(rng, "cells", size, period)
    W = whole_matrix(rng, np.broadcast_to(lengths, size), size)
    delays = rng.integers(1, longest_delay + 1, W.nnz)
    return sim.Network([cells], [sim.Projection(cells, cells, W, delay_steps=delays)], [drive])


def expected_of(network, steps):
    """The rasters and last potentials of a network of `Summer`, with constant inputs."""
    sizes = {cells.name: cells.size for cells in network.populations}
    arriving = {name: np.zeros((steps, size)) for name, size in sizes.items()}
    rasters = {name: np.zeros((steps, size), bool) for name, size in sizes.items()}
    v = {name: np.zeros(size) for name, size in sizes.items()}
    for given in network.inputs:
        arriving[given.target.population][:, given.target.start : given.target.stop] += (
            given.current
        )
    rows = [entry_rows(np.asarray(p.W.indptr)) + p.source.start for p in network.projections]
    for step in range(steps):
        for cells in network.populations:
            v[cells.name] += arriving[cells.name][step]
            rasters[cells.name][step] = v[cells.name] >= np.asarray(cells.neuron.threshold)
            v[cells.name][rasters[cells.name][step]] = 0
        for p, sources in zip(network.projections, rows, strict=True):
            delays = 1 if p.delay_steps is None else p.delay_steps
            when = step + np.broadcast_to(np.asarray(delays, int), p.W.nnz)
            sent = rasters[p.source.population][step][sources] & (when < steps)
            places = when[sent], np.asarray(p.W.indices)[sent] + p.target.start
            np.add.at(
                arriving[p.target.population], places, np.broadcast_to(p.W.data, p.W.nnz)[sent]
            )
    return rasters, v


def everything(rng, dtype, size=300):
    """Each model, synapse and input, slices at odd places, delays and plasticity."""

    def matrix(source, target, entries, low, high):
        indices, indptr = random_structure(rng, rng.poisson(entries, source.size), target.size)
        data = rng.uniform(low, high, len(indices)).astype(dtype)
        return source, target, jo.CSR((data, indices, indptr), shape=(source.size, target.size))

    synapses = {
        "kick": sim.Delta(),
        "fast": sim.Current(tau=rng.uniform(1, 3, size)),
        "gi": sim.Conductance(tau=8, reversal=-80),
    }
    lif = sim.LIF(tau=rng.uniform(5, 20, size), refractory=rng.uniform(0, 3, size))
    a = sim.Population("lif", size, lif, synapses)
    adaptive = sim.AdaptiveLIF(tau=5, coupling=0.2, increment=2, refractory=1)
    b = sim.Population("adaptive", 131, adaptive, {"g": sim.Conductance(tau=3, reversal=0)})
    c = sim.Population("izhikevich", 37, sim.Izhikevich(a=0.1, d=2))
    d = sim.Population("relay", 50, sim.Relay())
    rule = sim.STDP(potentiation=0.05, depression=0.06, high=0.5, tau_pre=10, tau_post=15)
    learning, delayed = matrix(a[7:], a[:-3], 12, 0, 0.5), matrix(b, a[33:170], 20, 0, 0.05)
    projections = [
        sim.Projection(
            *learning, "kick", delay=rng.uniform(0.1, 2, learning[2].nnz), plasticity=rule
        ),
        sim.Projection(*delayed, "gi", delay=rng.uniform(0.1, 30, delayed[2].nnz)),
        sim.Projection(*matrix(a[:100], b, 300, 0, 0.005), delay=0.7),
        sim.Projection(*matrix(d, c[1:], 5, 0, 0.5), plasticity=rule.replace(tau_pre=4)),
        sim.Projection(*matrix(c, a, 30, -1, 2), "fast"),
    ]
    inputs = [
        sim.Constant(a, rng.uniform(10, 40, size)),
        sim.Poisson(a[5:250], rng.uniform(0, 3000, 245), rng.uniform(0, 1, 245), "fast"),
        sim.Poisson(a, 500, 0.3, "kick"),
        sim.Timed(b[3:], rng.uniform(10, 60, (25, 128)), hold=9, start=11),
        sim.Timed(c, rng.uniform(0, 0.5, 400), "delta"),
        sim.Constant(c, rng.uniform(5, 20, 37)),
        sim.Poisson(d, 200),
    ]
    network = sim.Network([a, b, c, d], projections, inputs, dtype=dtype)
    return network, network.init(jax.random.key(1), {"lif": {"v": rng.uniform(-65, -50, size)}})


def all_spikes(network):
    return {cells.name: sim.Spikes(cells) for cells in network.populations}


def unpacked(records):
    def unpack(spikes):
        bits = np.unpackbits(np.asarray(spikes.words).view(np.uint8), axis=-1, bitorder="little")
        return bits[..., : spikes.shape[-1]].astype(bool)

    return {name: unpack(spikes) for name, spikes in records.items()}


def scanned(network, state, steps):
    state, fired = jax.lax.scan(lambda state, _: network.step(state), state, length=steps)
    return state, {name: np.asarray(spikes) != 0 for name, spikes in fired.items()}


def assert_identical(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
