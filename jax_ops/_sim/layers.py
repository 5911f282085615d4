"""Joins a population's inputs into layers, so that their order and their number do not matter."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._sim.model.circuit import Circuit, scheme_in
from jax_ops._sim.model.inputs import Constant, Input, Noise, Poisson, Timed
from jax_ops._sim.model.node import finite_or_nan
from jax_ops._sim.model.population import Population, synapse_named, traits_of
from jax_ops._sim.model.sources import PoissonSource


def joined(
    inputs: Sequence[Input], values: Sequence[Any], size: int, dtype: np.dtype, between: float = 0
) -> jax.Array:
    """A value of each of a layer's inputs as one of the population."""
    if any(given.target._chosen for given in inputs):
        pairs = zip(inputs, values, strict=True)
        own = [jnp.full(given.target.size, value, dtype) for given, value in pairs]
        ids = np.concatenate([given.target.ids for given in inputs])
        return jnp.full(size, between, dtype).at[ids].set(jnp.concatenate(own))
    pieces, end = [], 0
    for given, value in zip(inputs, values, strict=True):
        if given.target.size == size:
            return jnp.asarray(value, dtype)
        if given.target.start > end:
            pieces.append(jnp.full(given.target.start - end, between, dtype))
        pieces.append(jnp.full(given.target.size, value, dtype))
        end = given.target.stop
    return jnp.concatenate([*pieces, jnp.full(size - end, between, dtype)])


@dataclass
class Layer:
    """Inputs of one kind to one synapse, or with None to the current, on neurons that lie apart."""

    synapse: str | None
    size: int
    dtype: np.dtype
    # In the order of their first neurons.
    inputs: list[Any] = field(default_factory=list)
    # What sets its random numbers apart from the others' in its population.
    stream: int = 0
    # The neurons of so many of its inputs.
    _taken: np.ndarray | None = None
    _marked: int = 0

    @property
    def kind(self) -> type:
        return type(self.inputs[0])

    def has_room(self, given: Input) -> bool:
        """Kernels find a timed input by its range, so those may not interleave."""
        targets = [each.target for each in self.inputs]
        if self.kind is Timed or not any(x._chosen for x in (*targets, given.target)):
            return targets[-1].stop <= given.target.start
        if self._taken is None:
            self._taken = np.zeros(self.size, bool)
        for target in targets[self._marked :]:
            self._taken[target._index] = True
        self._marked = len(targets)
        return not self._taken[given.target._index].any()

    def joined(self, values: Sequence[Any], between: float = 0) -> jax.Array:
        return joined(self.inputs, values, self.size, self.dtype, between)

    def parameters(self) -> list[Any]:
        """What its signal is multiplied by, and then any rate or time constant."""
        first, inputs = self.inputs[0], self.inputs
        if isinstance(first, Constant):
            return [finite_or_nan(self.joined([x.current for x in inputs]))]
        if isinstance(first, Noise):
            inputs = [x._spoiled(self.dtype) for x in inputs]
            taus = [] if first.tau is None else [self.joined([x.tau for x in inputs], 1)]
            return [finite_or_nan(self.joined([x.sigma for x in inputs])), *taus]
        if not isinstance(first, Poisson):
            return [1.0]
        weights = [jnp.asarray(x.weight, self.dtype) for x in inputs]
        is_shared = len(weights) == 1 and not weights[0].ndim
        weight = finite_or_nan(weights[0] if is_shared else self.joined(weights))
        return [weight, self.joined([x.rate for x in inputs])]


def parameters_of(layers: list[Layer], has_listed_streams: bool) -> list[list[Any]]:
    """Random inputs that reach one neuron take its streams in the order of their parameters."""
    found = []
    for _, group in groupby(layers, lambda layer: (_sort_of(layer.inputs[0]), layer.synapse)):
        alike = list(group)
        own = [layer.parameters() for layer in alike]
        if len(own) > 1 and issubclass(alike[0].kind, Noise | Poisson) and not has_listed_streams:
            are_absent = [layer.joined([0] * len(layer.inputs), 1) for layer in alike]
            keys = are_absent, *zip(*own, strict=True)
            shape = np.broadcast_shapes(*(x.shape for key in keys for x in key))
            stacked = [jnp.stack([jnp.broadcast_to(x, shape) for x in key]) for key in keys]
            in_order = jax.lax.sort(stacked, 0, num_keys=len(keys))[1:]
            own = [[x[k] for x in in_order] for k in range(len(own))]
        found += own
    return found


def _sort_of(given: Input) -> tuple[str, bool]:
    return type(given).__name__, isinstance(given, Noise) and given.tau is None


def layers_of(network: Circuit, population: Population, has_listed_streams: bool) -> list[Layer]:
    own = [given for given in network.inputs if given.target.population == population.name]

    def synapse_of(given: Input) -> str | None:
        if isinstance(given, Poisson):
            return synapse_named(population, given.synapse)
        return given.synapse if isinstance(given, Timed) else None

    def order(place: int) -> tuple[Any, ...]:
        given, target = own[place], own[place].target
        neurons = target.start, target.stop, target._chosen or b""
        return _sort_of(given), synapse_of(given) or "", neurons

    layers: list[Layer] = []
    for place in sorted(range(len(own)), key=order):
        given, synapse = own[place], synapse_of(own[place])
        is_alone = has_listed_streams and isinstance(given, Poisson)
        fitting = (
            layer
            for layer in ([] if is_alone else layers)
            if (_sort_of(layer.inputs[0]), layer.synapse) == (_sort_of(given), synapse)
            and layer.has_room(given)
        )
        if (layer := next(fitting, None)) is None:
            stream = place if is_alone else sum(issubclass(each.kind, Poisson) for each in layers)
            layers.append(layer := Layer(synapse, population.size, network.dtype, stream=stream))
        layer.inputs.append(given)
    return layers


def random_populations(network: Circuit) -> set[str]:
    fed = {x.target.population for x in network.inputs if isinstance(x, Noise | Poisson)}
    return fed | {
        each.name
        for each in network.populations
        if isinstance(each, PoissonSource) or traits_of(each, network.dt, network.dtype).draws
    }


def random_rules(network: Circuit) -> list[str]:
    """The names of their projections, sorted."""
    schemes = (
        (p.name, scheme_in(network, p, p.plasticity)) for p in network.projections if p.plasticity
    )
    return sorted(name for name, scheme in schemes if any(scheme.draws))


def first_streams(network: Circuit, has_listed_streams: bool) -> list[int]:
    """What sets each population's random numbers apart from the others'."""
    if has_listed_streams:
        return [k << 16 for k in range(len(network.populations))]
    names = sorted(random_populations(network))
    return [bisect_left(names, each.name) << 16 for each in network.populations]
