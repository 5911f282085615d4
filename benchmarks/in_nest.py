"""NEST as a contender, with a thread for each core."""

import os
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
import scipy.sparse

from benchmarks.harness import Contender, SelfTimed

# From the module `nest` to the neurons whose spikes are counted.
Model = Callable[[Any], Any]


def fresh(dt: float) -> Any:
    """The module, with nothing in it."""
    os.environ.setdefault("PYNEST_QUIET", "1")
    import nest

    nest.ResetKernel()
    nest.verbosity = nest.VerbosityLevel.ERROR
    nest.set(resolution=dt, local_num_threads=os.cpu_count() or 1)
    return nest


def connect(sources: Any, targets: Any, W: Any, delays: Any) -> None:
    """Delays are in ms: one, or one for each entry."""
    import nest

    edges = scipy.sparse.coo_array(W)
    ends = (np.array(x.tolist())[k] for x, k in ((sources, edges.row), (targets, edges.col)))
    values = {"weight": edges.data.astype(float), "delay": np.full(edges.nnz, delays, float)}
    nest.Connect(*ends, "one_to_one", values)


def _built(model: Model, steps: int, dt: float) -> Callable[[], SelfTimed]:
    nest = fresh(dt)
    cells, recorder = model(nest), nest.Create("spike_recorder")
    nest.Connect(cells, recorder)
    # Its first step sorts the connections.
    nest.Simulate(100 * dt)

    def run() -> SelfTimed:
        before, start = recorder.n_events, time.perf_counter()
        nest.Simulate(steps * dt)
        seconds = time.perf_counter() - start
        return SelfTimed([(recorder.n_events - before) / len(cells)], seconds)

    return run


def contenders(model: Model, steps: int, dt: float) -> list[Contender]:
    """Each timed run goes on from the last."""
    if jax.default_backend() != "cpu" or not find_spec("nest"):
        return []
    return [Contender("NEST", "all cores", partial(_built, model, steps, dt))]
