"""A network, on one device or on several."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jax_ops._arrays import as_flag, as_key, is_traced
from jax_ops._parallel.shards import check_mesh, in_host_memory
from jax_ops._sim.initial import as_variable, initial_state, with_edge_values, with_history
from jax_ops._sim.layers import random_populations, random_rules
from jax_ops._sim.model.circuit import Circuit
from jax_ops._sim.model.inputs import Input
from jax_ops._sim.model.node import Node, check_kind
from jax_ops._sim.model.population import Population
from jax_ops._sim.model.state import State
from jax_ops._sim.runnable import Runnable, check_variable
from jax_ops._sim.runner import Runner, runner_of
from jax_ops._sim.shards.cutting import Connect, cut
from jax_ops._sim.shards.ranges import Ranges
from jax_ops._sim.shards.runner import ShardRunner, Shards, first_edges, shard_runner, shards_of


@jax.jit
def _seed_of(key: jax.Array) -> jax.Array:
    return jax.random.bits(key, (2,), np.uint32)


class Network(Circuit, Runnable):
    """Populations, with the projections between them and their inputs. A pytree.

    In each step, what arrives is added to the synapses, neurons advance and fire, and their spikes
    set off.

    Args:
        dt: The step, in ms.
        dtype: float32, or float64 where JAX has it enabled.
        max_delay: In ms. It sizes the state, and is needed only if delays are traced, or if a state
            must suit networks with different delays.

    >>> from jax_ops import sim
    >>> cells = sim.Population("cells", 2, sim.LIF(refractory=2))
    >>> network = sim.Network([cells], inputs=[sim.Constant(cells, [0, 30])])
    >>> state, counts = network.run(network.init(), 10_000, sim.Counts(cells))
    >>> counts.tolist()
    [0, 63]
    """

    def init(
        self, key: jax.Array | None = None, values: Mapping[str, Mapping[str, Any]] | None = None
    ) -> State:
        """The state at step 0.

        Args:
            key: Needed only for Poisson inputs and noise.
            values: By population or plastic projection, and by name, variables that do not start at
                their model's default.
        """
        if key is None and (random_populations(self) or random_rules(self)):
            raise TypeError(
                "a network with Poisson inputs or noise needs a key, such as jax.random.key(0)"
            )
        seed = jnp.zeros(2, np.uint32) if key is None else _seed_of(as_key(key))
        check_kind("values", values, Mapping | None, "a dict like {'cells': {'v': -60.0}}")
        resolution = runner_of(self).resolution
        state = initial_state(self, resolution, seed)
        for name, given in (values or {}).items():
            check_kind(f"values[{name!r}]", given, Mapping, "a dict like {'v': -60.0}")
            if name in state.weights and name not in state.variables:
                state = with_edge_values(self, state, *self._plastic(name), given)
                continue
            size, variables = self._named(name).size, state.variables[name]
            for variable, value in given.items():
                check_variable(name, variable, variables)
                variables[variable] = as_variable(variable, value, variables[variable].dtype, size)
        return with_history(self, resolution, state) if values else state

    def frozen(self, is_frozen: bool = True) -> "Network":
        """A copy in which no rule changes a weight, or with False all do. States suit both."""
        is_frozen = as_flag("is_frozen", is_frozen)
        own = (p._changed(frozen=is_frozen) if p.plasticity else p for p in self.projections)
        return self._changed(projections=tuple(own))

    def shard(self, mesh: Mesh, axis: str, connect: Connect | None = None) -> "ShardedNetwork":
        """The same network, with a range of each population, and the synapses onto it, on each
        device along a mesh axis. Every process must call it.

        Args:
            connect: Builds more projections in parts, so that no process holds them whole. It takes
                one device's range of a population, and returns a list of projections onto it. Their
                entries are numbered device after device.
        """
        check_mesh(mesh, axis)
        check_kind("connect", connect, Callable | None, "a function from neurons to projections")
        if any(map(is_traced, jax.tree.leaves(self))):
            raise TypeError("shard needs a concrete network; call it outside jit, grad and vmap")
        cuts = cut(self, ranges := Ranges(mesh, axis), connect)
        with in_host_memory():
            outline = self.replace(projections=cuts.outlines)
        return ShardedNetwork(outline, shards_of(outline, cuts, ranges))

    @property
    def _circuit(self) -> Circuit:
        return self

    def _runner(self, state: State) -> Runner:
        return runner_of(self, state)


class ShardedNetwork(Node, Runnable):
    """What `Network.shard` returns. A pytree, with the methods of a `Network`.

    It takes the states of that network, which takes its states too.
    """

    _outline: Network = field(repr=False)
    _shards: Shards = field(repr=False)

    @property
    def populations(self) -> Sequence[Population]:
        return self._outline.populations

    @property
    def inputs(self) -> Sequence[Input]:
        return self._outline.inputs

    @property
    def dt(self) -> float:
        return self._outline.dt

    def steps(self, duration: float) -> int:
        """As for a `Network`."""
        return self._outline.steps(duration)

    def init(
        self, key: jax.Array | None = None, values: Mapping[str, Mapping[str, Any]] | None = None
    ) -> State:
        """As for a `Network`, but a variable of edges takes one number for all."""
        check_kind("values", values, Mapping | None, "a dict like {'cells': {'v': -60.0}}")
        names = dict(self._shards.entries).keys() - {each.name for each in self.populations}
        on_edges = {name: given for name, given in (values or {}).items() if name in names}
        if any(map(np.ndim, jax.tree.leaves(on_edges))):
            raise ValueError(
                "a sharded network's init takes one number for a variable of edges; take the state "
                "from the init of the network that it was made of"
            )
        state, runner = self._outline.init(key, values), shard_runner(self._outline, self._shards)
        edges = (
            first_edges(self._outline, self._shards, on_edges, runner.resolution)
            if state.weights
            else {}
        )
        return runner.with_edges(state._changed(origins=self._shards.origins), edges)

    def frozen(self, is_frozen: bool = True) -> "ShardedNetwork":
        """As for a `Network`."""
        return self._changed(_outline=self._outline.frozen(is_frozen))

    def replace(self, **changes: Any) -> "ShardedNetwork":
        """A copy with other `inputs`, which shares its synapses."""
        if others := sorted(changes.keys() - {"inputs"}):
            raise TypeError(f"replace {others[0]} in the network, and shard that")
        return self._changed(_outline=self._outline.replace(**changes))

    def __reduce__(self) -> Any:
        raise TypeError("a sharded network is tied to its devices; pickle the network, or a state")

    @property
    def _circuit(self) -> Circuit:
        return self._outline

    def _runner(self, state: State) -> ShardRunner:
        return shard_runner(self._outline, self._shards, state)
