"""Exports a simulation to a file, or if that exists, runs it there and compares it with its own."""

import sys
from pathlib import Path

import jax

import jax_ops as jo
from jax_ops import sim

cells = sim.Population("cells", 50, sim.LIF())
W = jo.connect.fixed_probability(jax.random.key(0), (50, 50), 0.2, weights=0.5)
network = sim.Network([cells], [sim.Projection(cells, cells, W)], [sim.Constant(cells, 30)])
run = jax.jit(lambda state: network.run(state, 1000, sim.Counts(cells))[1] @ W)
state, file = network.init(), Path(sys.argv[1])
if not file.exists():
    file.write_bytes(jax.export.export(run, disabled_checks=jo.export_checks())(state).serialize())
else:
    got = jax.export.deserialize(bytearray(file.read_bytes())).call(state)
    if not (got.any() and (got == run(state)).all()):
        sys.exit(f"the exported program gave {got}")
