"""The ways to advance a network, on one device or on several."""

from collections.abc import Callable, Collection, Mapping
from functools import reduce
from operator import and_
from typing import Any

import jax

from jax_ops._arrays import as_flag, as_size, is_concrete, is_integer, is_traced
from jax_ops._require import require, within
from jax_ops._sim import chunks
from jax_ops._sim.model import wide
from jax_ops._sim.model.circuit import Circuit, as_parts, scheme_in
from jax_ops._sim.model.node import Node, as_parameter, check_kind, check_sizes
from jax_ops._sim.model.probes import (
    MAX_STEPS,
    Counts,
    Probe,
    Trace,
    Weights,
    bytes_of,
    presented,
    recorded,
    stride_of,
)
from jax_ops._sim.model.projection import Projection
from jax_ops._sim.model.record import with_labels
from jax_ops._sim.model.rules import Rule
from jax_ops._sim.model.scheme import edge_name
from jax_ops._sim.model.sources import Source
from jax_ops._sim.model.state import State
from jax_ops._sim.runner import Advancing

MAX_RECORDED_BYTES = 2**34


class Runnable:
    @property
    def _circuit(self) -> Circuit:
        raise NotImplementedError

    def _runner(self, state: State) -> Advancing:
        raise NotImplementedError

    def _plastic(self, name: str) -> tuple[Projection, Rule]:
        found = {p.name: (p, p.plasticity) for p in self._circuit.projections if p.plasticity}
        if name not in found:
            raise ValueError(
                f"the network has no plastic projection {name!r}, only {sorted(found)}"
            )
        return found[name]

    def step(
        self, state: State, currents: Mapping[str, Any] | None = None
    ) -> tuple[State, dict[str, jax.Array]]:
        """One step, made of public primitives, so it takes any model.

        Returns the state, and each population's spikes as their sizes, with surrogate gradients.

        Args:
            currents: By population, more input for this step.
        """
        runner, state = self._admitted(state)
        check_kind("currents", currents, Mapping | None, "a dict like {'cells': 1.0}")
        extra = {name: as_parameter(name, value) for name, value in (currents or {}).items()}
        for name, value in extra.items():
            check_sizes(f"currents[{name!r}]", value, self._circuit._named(name).size)
            if isinstance(self._circuit._named(name), Source):
                raise ValueError(f"{name} fires as it is told, and takes no current; use a Relay")
        return runner.step(state, extra)

    def run(
        self, state: State, steps: Any, record: Any = None, *, labelled: bool = False
    ) -> tuple[State, Any]:
        """Many steps in one kernel. It is pure, and works under `jit`, `vmap` and `grad`.

        Args:
            steps: It may be traced if only counts are recorded, and no derivative is taken.
            record: A `Spikes`, `Counts`, `Trace` or `Weights`, or any pytree of them. The second
                result is that pytree, with what each has recorded in its place.
            labelled: Whether each is a `Record`, which knows its times and its neurons.
        """
        runner, state = self._admitted(state)
        probes, tree = self._as_probes(state, record)
        capacity = 0
        if not is_traced(steps):
            capacity = steps = as_size("steps", steps, 0, MAX_STEPS)
        elif steps.ndim or not is_integer(steps):
            raise TypeError(f"steps must be one integer, got {jax.typeof(steps)}")
        elif not all(isinstance(probe, Counts) for probe in probes):
            raise TypeError("steps must be concrete, since it decides the size of the recording")
        else:
            steps = within("steps", steps, 0, MAX_STEPS, f"must be from 0 to {MAX_STEPS}")
        if (size := bytes_of(probes, capacity, state)) > MAX_RECORDED_BYTES:
            raise ValueError(
                f"a run may record {MAX_RECORDED_BYTES} bytes, not {size}; "
                "use simulate with on_chunk"
            )
        if all(isinstance(probe, Counts) for probe in probes):
            capacity = 0  # So that any number of steps shares one compilation.
        elapsed, first = _elapsed(state, probes, capacity)
        state, arrays = runner.run(first, steps, probes, capacity)
        arrays = [recorded(p, x, capacity, elapsed) for p, x in zip(probes, arrays, strict=True)]
        return state, self._presenter(probes, tree, labelled)(first, arrays)

    def simulate(
        self,
        state: State,
        steps: int,
        record: Any = None,
        *,
        on_chunk: Callable[[State, Any], object] | None = None,
        progress: bool = True,
        labelled: bool = False,
    ) -> tuple[State, Any]:
        """`run` in chunks of a fraction of a second, with a progress bar. Records are NumPy arrays.

        Ctrl-C ends it after the current chunk, with an `Interrupted` that holds the results so far.

        Args:
            on_chunk: Takes the state and the records of each chunk. Rasters and traces are then
                not kept, so memory stays bounded: None stands in their place in the result.
        """
        runner, state = self._admitted(state)
        probes, tree = self._as_probes(state, record)
        if any(map(is_traced, jax.tree.leaves((self, state, steps)))):
            raise TypeError("simulate runs on the host; under jit or vmap, use run")
        check_kind("on_chunk", on_chunk, Callable | None, "a function of a state and records")
        steps, progress = as_size("steps", steps, 0, MAX_STEPS), as_flag("progress", progress)
        present = self._presenter(probes, tree, labelled)
        return chunks.simulate(runner, state, steps, probes, present, on_chunk, progress)

    def _presenter(self, probes: tuple[Probe, ...], tree: Any, labelled: bool) -> chunks.Presenter:
        labelled = as_flag("labelled", labelled)

        def present(first: State, arrays: list[Any]) -> Any:
            results = [
                x if x is None else presented(p, x) for p, x in zip(probes, arrays, strict=True)
            ]
            if labelled:
                results = [
                    with_labels(*x, first._clock, self._circuit.dt)
                    for x in zip(probes, results, strict=True)
                ]
            return tree.unflatten(results)

        return present

    def _admitted(self, state: State) -> tuple[Advancing, State]:
        check_kind("state", state, State, "a State, from the network's init")
        runner = self._runner(state)
        return runner, runner.admitted(state)

    def _as_probes(self, state: State, record: Any) -> tuple[tuple[Probe, ...], Any]:
        leaves, tree = jax.tree.flatten(record, is_leaf=lambda x: isinstance(x, Node))
        probes = as_parts("record", leaves, Probe, "a Spikes, Counts, Trace or Weights")
        for probe in probes:
            if isinstance(probe, Weights):
                keys = scheme_in(self._circuit, *self._plastic(probe.projection)).on_edges
                check_variable(probe.projection, probe.variable, list(map(edge_name, keys)))
                continue
            name = self._circuit.population_of(probe.group).name
            if isinstance(probe, Trace):
                check_variable(name, probe.variable, state.variables[name])
        return probes, tree


def _elapsed(state: State, probes: tuple[Probe, ...], steps: int) -> tuple[int, State]:
    """A clock that gives each trace as many rows as the state's does."""
    if not (strides := sorted({stride_of(p) for p in probes if steps % stride_of(p)})):
        return 0, state
    if is_concrete(state.step) and is_concrete(state.laps):
        return state.steps_run, state
    holds = [wide.divided(state._clock, every)[1] < every - steps % every for every in strides]
    message = (
        "under jit, a Trace has steps // every rows, but this run starts between two samples and "
        "passes one more. Make steps a multiple of every"
    )
    return 0, state._changed(step=require(reduce(and_, holds), message, state.step))


def check_variable(owner: str, name: str, variables: Collection[str]) -> None:
    if name not in variables:
        raise ValueError(f"{owner} has no variable {name!r}, only {sorted(variables)}")
