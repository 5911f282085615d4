"""What follows from a network's values, and decides the shapes and the code of a run.

It is worked out for each network that is used, so no change to a leaf can leave it stale.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import as_array, is_concrete
from jax_ops._sim.model.circuit import Circuit, Slots
from jax_ops._sim.model.node import Model
from jax_ops._sim.model.population import Population
from jax_ops._sim.model.projection import least_delay

# Steps are fine below this many ms, or where a time constant takes more than so many. A step's
# change is then small enough to round away, with `v` a microvolt short of its goal.
_FINE_BELOW, _FINE_BEYOND_STEPS = 0.099, 500
# A trace that decays to 0 changes by the same share however small it is, so it takes more.
_RULE_FINE_BEYOND_STEPS = 50_000


@dataclass(frozen=True)
class Resolution:
    slots: Slots
    # The populations that may have fine steps.
    fine: frozenset[str]
    # A state of the first release goes on with its own noise, which follows the order of the lists.
    has_listed_streams: bool
    # In steps. None if it is traced.
    least_delay: int | None

    @property
    def rings(self) -> Slots:
        return tuple(pair for pair in self.slots if len(pair[0]) == 2)

    @property
    def histories(self) -> dict[str, int]:
        """The slots of each projection that must remember more than the last step."""
        return {queue[0]: slots for queue, slots in self.slots if len(queue) == 1 and slots > 2}


def has_fine_steps(network: Circuit, population: Population) -> Any:
    """For all its neurons or for each, traced only if a time constant is."""
    if network.dtype == np.float64 or network.dt < _FINE_BELOW:
        return network.dtype == np.float32
    own: list[tuple[Model, int]] = [
        (model, _FINE_BEYOND_STEPS) for model in (population.neuron, *population.synapses.values())
    ]
    for projection in network.projections:
        ends = projection.source.population, projection.target.population
        if projection.plasticity and population.name in ends:
            own.append((projection.plasticity._shared(), _RULE_FINE_BEYOND_STEPS))
    taus = [
        (as_array("tau", tau), n) for model, n in own for tau in model._time_constants().values()
    ]
    xp: Any = np if all(is_concrete(tau) for tau, _ in taus) else jnp
    are_slow = (xp.asarray(tau, np.float32) > np.float32(n * network.dt) for tau, n in taus)
    return reduce(xp.logical_or, are_slow, False)


def least_delay_in(network: Circuit) -> int | None:
    each = [least_delay(projection, network.dt) for projection in network.projections]
    return None if None in each and 1 not in each else min(filter(None, each), default=1)


def fine_populations(network: Circuit) -> frozenset[str]:
    found = {each.name: has_fine_steps(network, each) for each in network.populations}
    return frozenset(
        name
        for name, x in found.items()
        if not isinstance(x, bool | np.generic | np.ndarray) or np.any(x)
    )
