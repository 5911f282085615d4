"""GeNN as a contender, with each way in which it shares out spikes."""

import tempfile
import time
import uuid
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
import scipy.sparse

from benchmarks.harness import Contender, SelfTimed

# Adds to a `GeNNModel`. Gives one or more populations from `counting`, and the groups of synapses.
Model = Callable[[Any], tuple[Any, list[Any]]]


def counting(
    model: Any, size: int, start: dict[str, Any], step: str, threshold: str, reset: str, **more: Any
) -> Any:
    """Neurons that count their spikes. Integers in `start` give integer variables."""
    import pygenn

    start = start | {"count": 0}
    types = [(k, "int" if type(x) is int else "scalar") for k, x in start.items()]
    neuron = pygenn.create_neuron_model(
        "neuron",
        vars=types,
        sim_code=step,
        threshold_condition_code=threshold,
        reset_code=f"{reset} count++;",
        **more,
    )
    return model.add_neuron_population(
        f"cells{len(model.neuron_populations)}", size, neuron, {}, start
    )


def connected(model: Any, cells: Any, W: Any, first: int, update: Any, target: str = "Isyn") -> Any:
    """The rows of `W` are the neurons from `first`. What arrives is the variable `target`."""
    import pygenn

    passing = pygenn.init_postsynaptic("DeltaCurr")
    group = model.add_synapse_population(f"to_{target}", "SPARSE", cells, cells, update, passing)
    edges = scipy.sparse.coo_array(W)
    group.set_sparse_connections(edges.row + first, edges.col)
    group.max_source_connections = int(np.bincount(edges.col).max())
    group.post_target_var, group.narrow_sparse_ind_enabled = target, cells.num_neurons < 1 << 16
    return group


def constant(weight: float) -> Any:
    import pygenn

    return pygenn.init_weight_update("StaticPulseConstantWeight", {"g": weight})


def _built(
    build: Model, steps: int, dt: float, trials: int, threads: int
) -> Callable[[], SelfTimed]:
    import pygenn

    folder, model = tempfile.TemporaryDirectory(), pygenn.GeNNModel("float", f"m{uuid.uuid4().hex}")
    model.dt, model.batch_size = dt, trials
    cells, groups = build(model)
    layers = cells if isinstance(cells, list) else [cells]
    for group in groups if threads else ():
        group.parallelism_hint = pygenn.ParallelismHint.PRESYNAPTIC
        group.num_threads_per_spike = threads
    model.build(folder.name)
    model.load()

    kinds = [
        *(layer.vars for layer in layers),
        *(x for group in groups for x in (group.vars, group.pre_vars, group.post_vars)),
    ]
    first = []
    for variable in (x for kind in kinds for x in kind.values() if x._view is not None):
        variable.pull_from_device()
        first.append((variable, variable._view.copy()))

    def run(_: Any = folder) -> SelfTimed:
        for variable, values in first:
            variable._view[:] = values
            variable.push_to_device()
        start = time.perf_counter()
        for _ in range(steps):
            model.step_time()
        for layer in layers:
            layer.vars["count"].pull_from_device()
        seconds = time.perf_counter() - start
        return SelfTimed([np.concatenate([x.vars["count"].values for x in layers], -1)], seconds)

    return run


def contenders(build: Model, steps: int, dt: float, trials: int = 1) -> list[Contender]:
    if jax.default_backend() == "cpu" or not find_spec("pygenn"):
        return []
    return [
        Contender("GeNN", route, partial(_built, build, steps, dt, trials, threads))
        for route, threads in (("by synapse", 0), ("by spike", 32))
    ]
