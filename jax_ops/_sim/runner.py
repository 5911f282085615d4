"""Takes a network and a state to `step` or to the engine, and remembers what it has checked.

Working these things out takes longer than a short run.
"""

from functools import partial, reduce
from itertools import count
from operator import and_
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jax_ops._arrays import is_concrete, is_traced, is_within, with_new_empties
from jax_ops._jax import eagerly
from jax_ops._require import require
from jax_ops._sim import engine, gradient, stepping
from jax_ops._sim.initial import initial_state
from jax_ops._sim.lower import lower
from jax_ops._sim.model.circuit import Circuit, Ring, as_dtype, highest_rate, slots_of
from jax_ops._sim.model.projection import delays_of, structure_of
from jax_ops._sim.model.scheme import SPIKE
from jax_ops._sim.model.sources import PoissonSource
from jax_ops._sim.model.state import State, check_layout, check_refinements, layout_of_state
from jax_ops._sim.origins import with_own_weights
from jax_ops._sim.resolution import Resolution, fine_populations, least_delay_in
from jax_ops._sim.saved import migrated
from jax_ops._sim.wiring import Indexes, indexes_of
from jax_ops._sparse.matrix import structure_message
from jax_ops._sparse.structure import UNSOUND, is_sound


class Advancing(Protocol):
    def admitted(self, state: State) -> State:
        """Raises unless it can go on in this network."""

    def step(self, state: State, currents: dict[str, Any]) -> tuple[State, stepping.Fired]: ...

    def run(
        self, state: State, steps: Any, probes: engine.Probes, capacity: int
    ) -> tuple[State, Any]: ...

    def least_of_all(self, number: int) -> int:
        """Over the processes that take part, each of which must ask."""


class Runner:
    def __init__(self, network: Circuit, resolution: Resolution) -> None:
        # A copy, which does not keep the key of `_RUNNERS` alive.
        self._network, self.resolution = network._changed(), resolution
        seed = jax.ShapeDtypeStruct((2,), np.uint32)
        self._layout = layout_of_state(initial_state.eval_shape(network, resolution, seed))
        self._fitting: set[Any] = set()
        self._origins: dict[str, int] = {}
        self._indexes: Indexes | None = None
        self._flat: tuple[list[Any], Any] | None = None
        self._joined: tuple[list[Any], Any] | None = None

    def admitted(self, state: State) -> State:
        network, layout, state = self._network, self._layout, state._whole()
        if state.dt is None:
            state, layout = migrated(network, self.resolution, state, layout)
        leaves, tree = jax.tree.flatten(state)
        kind = tree, *((getattr(x, "shape", None), getattr(x, "dtype", None)) for x in leaves)
        if kind not in self._fitting:
            check_layout(state, layout)
            check_refinements(state)
            self._fitting.add(kind)
        if any(is_traced(x) and not x.size for x in leaves):
            state = with_new_empties(state)
        return with_own_weights(network, state, self._origins)

    def step(self, state: State, currents: dict[str, Any]) -> tuple[State, stepping.Fired]:
        # A jitted call would copy the sums, which it does not use.
        after, fired = _step(
            self._network,
            self.resolution,
            self._indexed(),
            state._changed(remainder=None),
            currents,
        )
        return after._changed(remainder=state.remainder, origins=state.origins), fired

    def run(
        self, state: State, steps: Any, probes: engine.Probes, capacity: int
    ) -> tuple[State, Any]:
        (leaves, tree), step = (self._flat, state.step) if self._flat else self._checked(state.step)
        numbers = None
        if self._flat and not is_traced(step):
            leaves, numbers = self._joined = self._joined or _with_floats_joined(leaves)
        # Only a derivative needs it, and calls of any length otherwise share one compilation.
        is_needed = isinstance(steps, int) and any(map(is_traced, leaves + jax.tree.leaves(state)))
        static = tree, self.resolution, probes, capacity, steps if is_needed else None
        steps = np.int32(steps) if isinstance(steps, int) else steps
        after, records = _run(leaves, numbers, state._changed(step=step), steps, static)
        residues = state.residues | after.pop("residues")
        return state._changed(**after, residues=residues), records

    def least_of_all(self, number: int) -> int:
        return number

    def _indexed(self) -> Indexes:
        indexes = self._indexes or indexes_of(self._network, self.resolution)
        self._indexes = indexes if self._may_keep(jax.tree.leaves(indexes)) else None
        return indexes

    def _may_keep(self, leaves: list[Any]) -> bool:
        """What was made under a transformation must not outlive it."""
        own = set(map(id, jax.tree.leaves(self._network)))
        return not any(is_traced(x) and id(x) not in own for x in leaves)

    def _checked(self, step: jax.Array) -> tuple[tuple[list[Any], Any], jax.Array]:
        """Checks what the engine, unlike the primitives of `step`, takes on trust."""
        network, are_sound, are_matched = self._network, list[Any](), list[Any]()
        for projection in network.projections:
            if (W := structure_of(projection)) is None:
                continue
            name, _, given = delays_of(projection)
            indptr = np.asarray(W.indptr) if is_concrete(W.indptr) else W.indptr
            are_sound.append(is_sound(indptr, W.nnz))
            are_matched.append(W._shares_structure(name, given) if given else True)
        checked = require(reduce(and_, are_sound, True), UNSOUND, step)
        message = structure_message("a projection's delay")
        checked = require(reduce(and_, are_matched, True), message, checked)
        for source in network.populations:
            if isinstance(source, PoissonSource) and is_traced(source.rate):
                most = highest_rate(network)
                message = f"the rate of {source.name} must be from 0 to {most:g} Hz"
                checked = require(is_within(source.rate, 0, most).all(), message, checked)
        flat = jax.tree.flatten((network, self._indexed()))
        if checked is step and self._may_keep(flat[0]):
            self._flat = flat
        return flat, checked


@partial(jax.jit, static_argnums=1, inline=True)
def _step(
    network: Circuit, resolution: Resolution, indexes: Indexes, state: State, currents: Any
) -> Any:
    return stepping.step(lower(network, resolution, indexes), state, currents)


def _with_floats_joined(leaves: list[Any]) -> tuple[list[Any], jax.Array]:
    """With None in their places. Python's floats would each go to the device at every call."""
    with eagerly():
        numbers = jax.device_put(np.array([x for x in leaves if type(x) is float]))
    return [None if type(x) is float else x for x in leaves], numbers


@partial(jax.jit, static_argnums=4, inline=True)
def _run(leaves: list[Any], numbers: Any, state: State, steps: Any, static: Any) -> Any:
    (tree, resolution, *options), places = static, count()
    leaves = [numbers[next(places)] if x is None else x for x in leaves]
    network, indexes = tree.unflatten(leaves)
    plan = lower(network, resolution, indexes)
    after, records = gradient.run(plan, state, steps, *options)
    # Each array that a call returns costs it some microseconds.
    names = "step", "laps", "variables", "weights", "pending", "edges", "lazy", "history"
    changed = {name: vars(after)[name] for name in names}
    if any(x.size for x in jax.tree.leaves(after.remainder)):
        changed["remainder"] = after.remainder
    kept = [x.name for x in plan.populations if x.dynamics.keeps_residues(state.variables[x.name])]
    return changed | {"residues": {name: after.residues[name] for name in kept}}, records


_RUNNERS = WeakKeyDictionary[Circuit, dict[Any, Runner]]()


def runner_of(network: Circuit, state: State | None = None) -> Runner:
    """For its present leaves. Where delays are traced, the state's rings bound them."""
    if state is not None and state.dt not in (None, network.dt):
        raise ValueError(
            f"this state counts steps of {state.dt} ms, but the network's dt is {network.dt}. "
            "Start from its init, whose values can take this state's potentials"
        )
    slots, is_first = dict(network.slots), state is not None and state.dt is None
    delays = (x for each in network.projections for x in (each.delay, each.delay_steps))
    if state is not None and any(is_traced(getattr(x, "_arrays", [x])[0]) for x in delays):
        slots = {ring: _slots_in(state, ring, n, is_first) for ring, n in slots.items()}
    # These dicts are the one part of a network that can be changed in place.
    synapses = (pair for each in network.populations for pair in each.synapses.items())
    known = _RUNNERS.setdefault(network, {})
    key = *slots.items(), *synapses, is_first, jax.config.jax_enable_x64
    if key not in known:
        as_dtype(network.dtype)
        resolution = Resolution(
            slots_of(network, slots), fine_populations(network), is_first, least_delay_in(network)
        )
        known[key] = Runner(network, resolution)
    return known[key]


def _slots_in(state: State, ring: Ring, built_with: int, may_grow: bool) -> int:
    """For traced delays, which may have been replaced. Those beyond the ring give NaN."""
    arrays, name = (state.pending, ring[1]) if len(ring) == 2 else (state.history, SPIKE)
    slots = np.shape(arrays.get(ring[0], {}).get(name, ()))[0]
    is_valid = slots > 1 and slots.bit_count() == 1 and not (may_grow and slots < built_with)
    return slots if is_valid else built_with
