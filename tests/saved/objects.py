"""What the files in this folder hold, built by public names alone.

`python -m tests.saved.objects FOLDER` saves them with the installed release. The folder `first` is
from commit 69be589, and must never be written again.
"""

import io
import lzma
import pickle
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np

import jax_ops as jo
from jax_ops import sim

SHAPE = ROWS, COLUMNS = 40, 1100
STEPS = 150


def table():
    """Edges in no order, some repeated, with weights that sum exactly."""
    rng = np.random.default_rng(0)
    pre, post = rng.integers(ROWS, size=9000), rng.integers(COLUMNS, size=9000)
    return pre, post, np.float32(rng.integers(1, 9, 9000))


def factors():
    rng = np.random.default_rng(1)
    return [np.float32(rng.integers(-3, 4, (size, 2))) for size in SHAPE]


def matrices(gain=1):
    pre, post, weights = table()
    W = jo.CSR.from_edges(pre, post, gain * weights, shape=SHAPE)
    return {
        "plain": W,
        "transposed": W.T,
        "prepared": W.prepare(),
        "scatter": W.prepare(only="s @ W"),
        "deterministic": W.prepare(deterministic=True).T,
        "low_rank": jo.LowRank(W.prepare(), *(gain * x for x in factors())),
        "procedural": jo.Procedural(jax.random.key(gain), SHAPE, 7, (0.5, 2.0)),
        "int8": jo.quantize_int8(gain * factors()[1].T, 64),
    }


def network():
    """Plastic and delayed, with every model, synapse and input."""
    rng = np.random.default_rng(2)
    synapses = {
        "kick": sim.Delta(),
        "fast": sim.Current(tau=2),
        "gi": sim.Conductance(tau=8, reversal=-80),
    }
    a = sim.Population("lif", 60, sim.LIF(tau=rng.uniform(5, 20, 60), refractory=2), synapses)
    b = sim.Population("adaptive", 30, sim.AdaptiveLIF(tau=5, coupling=0.2))
    c = sim.Population("izhikevich", 20, sim.Izhikevich(a=0.1, d=2))
    d = sim.Population("relay", 10, sim.Relay())

    def ends(source, target):
        pre, post = rng.integers(source.size, size=300), rng.integers(target.size, size=300)
        data = np.float32(rng.uniform(0, 0.5, 300))
        W = jo.CSR.from_edges(pre, post, data, shape=(source.size, target.size))
        return source, target, jo.CSR((W.data, W.indices, W.indptr), shape=W.shape)

    rule = sim.STDP(potentiation=0.05, depression=0.06, high=0.5)
    projections = [
        sim.Projection(
            *ends(a[7:], a), "kick", delay=0.1 * rng.integers(1, 30, 300), plasticity=rule
        ),
        sim.Projection(*ends(b, a[3:50]), "gi", delay_steps=rng.integers(1, 9, 300)),
        sim.Projection(*ends(d, c), delay=0.7),
        sim.Projection(*ends(c, b)),
    ]
    inputs = [
        sim.Constant(a, rng.uniform(20, 60, 60)),
        sim.Poisson(a[5:], 3000, 0.5, "fast"),
        sim.Poisson(a, 500, 0.3, "kick"),
        sim.Timed(b, rng.uniform(10, 60, (25, 30)), hold=9, start=11),
        sim.Constant(c, 15),
        sim.Poisson(d, 200),
    ]
    return sim.Network([a, b, c, d], projections, inputs)


class Counter(sim.Neuron):
    def initial(self):
        return {"count": 0}

    def update(self, state, drive, clock):
        return {"count": state["count"] + 1}, False


def simulations():
    net = network()
    state, _ = net.run(net.init(jax.random.key(1)), STEPS)
    cells = net.populations[0]
    probes = [*map(sim.Counts, net.populations), sim.Spikes(cells[2:]), sim.Trace(cells, every=10)]
    pre, post, weights = table()
    W = jo.CSR.from_edges(pre[:200], post[:200] % ROWS, weights[:200] / 32, shape=(ROWS, ROWS))
    reservoir, inputs = sim.Reservoir(W, leak=0.5), np.float32(weights[:800].reshape(20, -1) / 12)
    early, _ = reservoir.run(reservoir.init(), inputs[:2])
    counting = sim.Network([sim.Population("cells", 2, Counter())])
    return {
        "network": (net, state, probes, net.run(state, STEPS, probes)),
        "reservoir": (reservoir, early, inputs, reservoir.run(early, inputs)[1]),
        "counting": counting.run(counting.init(), 7)[0],
        "values": (sim.Clock(0.1, "exact"), sim.Drive(1.0, 2.0, 3.0), cells[3:9]),
    }


def save(folder):
    import orbax.checkpoint

    folder.mkdir()
    saved, weights = simulations(), table()[2]
    others = {
        "packed": jo.PackedSpikes(jo.pack_bits(weights[:ROWS] > 4), ROWS),
        "moments": jo.segment_moments(weights[:100], np.arange(100) % 3, 3),
    }
    pickled = pickle.dumps(matrices() | others | saved)
    (folder / "objects.pickle.xz").write_bytes(lzma.compress(pickled))
    for name, tree in ("matrices", matrices()), ("state", saved["network"][1]):
        with io.BytesIO() as file:
            eqx.tree_serialise_leaves(file, tree)
            (folder / f"{name}.eqx.xz").write_bytes(lzma.compress(file.getvalue()))
        with orbax.checkpoint.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder.absolute() / f"{name}.orbax", tree)
    np.savez_compressed(folder / "int8.npz", **matrices()["int8"].to_dict())
    for suffix in "", ".gz", ".xz", ".bz2":
        jo.io.write_spire(folder / f"frames.spire{suffix}", weights[:60].reshape(12, 5))


if __name__ == "__main__":
    save(Path(sys.argv[1]))
