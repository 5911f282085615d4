"""Each limit that the manual states is the one that is enforced, and is refused without work."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import sim
from tests.sharding.meshes import mesh_of
from tests.support import peak_bytes

PAGE = (Path(__file__).parents[2] / "docs/limits.md").read_text()
STATED = {
    quantity: eval(most.replace("^", "**").replace(",", ""))
    for quantity, most in re.findall(r"^\| (.+) \| (\d.*) \|$", PAGE, re.MULTILINE)
}


def floats(*shape):
    return jax.numpy.zeros(shape, np.float32)


def integers(*shape, dtype=np.int32):
    return jax.numpy.zeros(shape, dtype)


def words(*shape):
    return integers(*shape, dtype=np.uint32)


def matrix(rows=1, columns=1, entries=1):
    return jo.CSR((floats(), integers(entries), integers(rows + 1)), shape=(rows, columns))


def layer(rows=1, inputs=1, outputs=1):
    Q = jo.QuantizedInt8(integers(outputs, inputs, dtype=np.int8), floats(outputs, 1), None)
    return jo.spike_linear(floats(rows, inputs), Q)


def cells(size=1):
    return sim.Population("cells", size, sim.LIF())


def linked(W, **options):
    return sim.Network([own := cells()], [sim.Projection(own, own, W, **options)])


def run(steps, probe=lambda _: None):
    network = sim.Network([own := cells(128)])
    return network.run(network.init(), steps, probe(own))


def poisson(events):
    return sim.Network([own := cells()], inputs=[sim.Poisson(own, events * 1000.0, 1.0)], dt=1)


@jax.ensure_compile_time_eval()
def firing_at(step):
    network = sim.Network([sim.SpikeSource("source", 1, [step], [0])], dt=1)
    return network.step(network.init())


def drawing(count):
    class Drawing(sim.Neuron):
        def initial(self):
            return {"v": 0.0}

        def update(self, state, drive, clock):
            for _ in range(count):
                v = clock.uniform()
            return {"v": v}, False

    return sim.Network([sim.Population("cells", 1, Drawing())]).init(jax.random.key(0))


def recording(neurons):
    with jo.io.SpireWriter("limit.spire", neurons):
        pass


# From a size to a call that has it. They are traced, so their arrays take no memory.
CALLS = {
    "Rows of a matrix": lambda n: matrix(rows=n),
    "Columns of a matrix": lambda n: matrix(columns=n),
    "Vectors in a product": lambda n: floats(n, 1) @ matrix(),
    "Entries of a matrix, without x64": lambda n: matrix(entries=n),
    "Entries of a prepared matrix": lambda n: matrix(entries=n).prepare(only="s @ W"),
    "Entries from a connection rule, with x64": lambda n: jo.connect.fixed_total(
        jax.random.key(0), (2**20, 2**20), n
    ),
    "Side of a torus": jo.connect.torus,
    "Rank of a `LowRank`": lambda n: jo.LowRank(matrix(), floats(1, n), floats(1, n)),
    "`outdegree` of a `Procedural`": lambda n: jo.Procedural(jax.random.key(0), (1, 1), n),
    "Slots times targets of a ring": lambda n: jo.take_arrivals(floats(1, n), 0),
    "Steps of a train": lambda n: jo.encode_spikes(integers(), "binary", n),
    "Elements of a train": lambda n: jo.encode_spikes(integers(n), "binary", 1),
    "Steps of `bin_events`": lambda n: jo.bin_events(floats(1), integers(1), n, 1, 1.0),
    "Steps times units of `bin_events`": lambda n: jo.bin_events(floats(1), integers(1), 1, n, 1.0),
    "Inputs of an INT8 layer": lambda n: layer(inputs=n),
    "Outputs of an INT8 layer": lambda n: layer(outputs=n),
    "Rows in a call of an INT8 layer": lambda n: layer(rows=n),
    "`k` of `bit_matmul`": lambda n: jo.bit_matmul(words(2**26), words(1, 2**26), n),
    "Words in a row of `bit_matmul`": lambda n: jo.bit_matmul(words(n), words(1, n), 1),
    "Rows on a side of `bit_matmul`": lambda n: jo.bit_matmul(words(1), words(n, 1), 1),
    "Snippets or spikes for templates": lambda n: jo.segment_moments(floats(n), integers(n), 1),
    "Samples of traces": lambda n: jo.spike_templates(floats(n, 1), [0], [0], 1, 0, 1),
    "Values in the mean of `Moments`": lambda n: jo.segment_moments(floats(1, n), [0], 1),
    "Neurons in a population": cells,
    "Entries of a projection": lambda n: sim.Projection(cells(), cells(), matrix(entries=n)),
    "Steps of a projection's delay": lambda n: linked(matrix(), delay_steps=n),
    "Populations, projections or inputs of a network": lambda n: sim.Network(
        [own := cells()], inputs=[sim.Constant(own, 1.0)] * n
    ),
    "Spikes of a `SpikeSource`": lambda n: sim.SpikeSource("source", 1, floats(n), integers(n)),
    "Step of the last of those": firing_at,
    "Probes of a `run`": lambda n: run(1, lambda cells: [sim.Counts(cells)] * n),
    "Mean Poisson events in a step, for each input": poisson,
    "Random numbers that a model draws in a step": drawing,
    "Steps of a `run`": run,
    "Bytes that a `run` records": lambda n: run(-(-n // 16), sim.Spikes),
    "Neurons in a `Partition`": lambda n: jo.parallel.Partition(mesh_of(n=2), "n", n),
    "Neurons in a recording": recording,
}
NEED_X64 = "with x64", "Entries of a prepared", "Entries of a projection"
# These build on the host, which at the limit takes over 30 GB.
TOO_LARGE_TO_BUILD = "Entries from a connection rule, with x64", "Side of a torus"


def test_every_stated_limit_has_a_call():
    assert list(STATED) == list(CALLS)


@pytest.mark.parametrize("quantity", CALLS)
def test_a_limit_is_reached_and_not_passed(quantity, tmp_path, monkeypatch):
    def trace(size):
        jax.eval_shape(lambda: [CALLS[quantity](size), None][1])

    def refuse():
        with pytest.raises(ValueError):
            trace(STATED[quantity] + 1)

    monkeypatch.chdir(tmp_path)
    with jax.enable_x64(any(text in quantity for text in NEED_X64)):
        # This also has JAX import what it needs, which would count toward the peak.
        trace(10 if quantity in TOO_LARGE_TO_BUILD else STATED[quantity])
        assert peak_bytes(refuse) < 2**24
