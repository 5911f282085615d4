"""The language in which what happens on an edge is written."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import as_array, check_range, nan_unless
from jax_ops._sim.model.clock import Clock
from jax_ops._sim.model.neurons import Drive
from jax_ops._sim.model.node import Model, Parameter, as_parameter
from jax_ops._sparse.dense import as_matrix
from jax_ops._sparse.matrix import CSR

# A side, and the name of a variable on it.
Key = tuple[str, str]
Values = dict[Key, Any]

HOOKS = "on_pre", "on_post", "on_step"
SIDES = "edge", "pre", "post"
WEIGHT = "edge", "w"


class Decaying(NamedTuple):
    """Declares a rule's variable that starts at `rest`, and decays to it with `tau` ms."""

    tau: Any
    rest: Any = 0.0

    def _exponent(self, dt: float, dtype: np.dtype) -> jax.Array:
        """Of one step's decay."""
        tau = jnp.asarray(self.tau, dtype)
        return nan_unless(tau >= 0, -dt / tau)


class Rule(Model):
    """The base of what happens on the edges of a projection. A subclass is a dataclass of
    parameters, with any of the methods below, in scalar `jax.numpy`.

    A parameter is a number, or has one for each entry. The methods read and assign attributes:

    - `edge` has the weight `w`, the rule's variables, and the target's `clock`, whose random
      numbers differ for each edge.
    - `pre` is the source as the edge sees it, a delay ago, and `post` is the target. Each has its
      neuron's and its synapses' variables, and the rule's. In `on_pre` and `on_post`, `spike` is
      the size of its spike, or 0.

    All edges of a neuron share its variables, so those may depend on that neuron alone.

    >>> class Tiring(Rule):
    ...     tau: float = 200.0
    ...     def initial(self, edge, pre, post):
    ...         pre.supply = Decaying(self.tau, rest=1.0)
    ...     def on_pre(self, edge, pre, post):
    ...         pre.supply /= 2
    ...         return edge.w * pre.supply
    """

    def __post_init__(self) -> None:
        own = set(dir(self)) - set(HOOKS) - {field.name for field in dataclasses.fields(self)}
        if strange := sorted(name for name in own if name.startswith("on_")):
            raise TypeError(f"{type(self).__name__}.{strange[0]} is none of the hooks, {HOOKS}")
        for name, value in self._parameters().items():
            is_matrix = isinstance(value, CSR) or as_array(name, value).ndim == 2
            value = as_matrix(name, value) if is_matrix else value
            data = as_parameter(name, value.data if is_matrix else value, may_be_infinite=True)
            self._set(**{name: value.with_data(data) if is_matrix else data})
        bare = self._bare()
        for name, valid in self._ranges().items():
            check_range(name, as_array(name, getattr(bare, name)), *valid)

    def initial(self, edge: Any, pre: Any, post: Any) -> None:
        """Declares each variable, by assigning its first value or a `Decaying`."""

    def on_pre(self, edge: Any, pre: Any, post: Any) -> Any:
        """When a spike arrives. It may change `edge` and `pre`, and returns what is delivered to
        the projection's synapse, for a spike of size 1."""
        return edge.w

    def on_post(self, edge: Any, pre: Any, post: Any) -> None:
        """When the target fires, after that step's arrival. It may change `edge` and `post`."""

    def on_step(self, edge: Any, pre: Any, post: Any) -> Any:
        """At the start of every step. It may change any side, and return a term for `drive`.

        Every edge is visited only if it changes `edge` or returns a term.
        """

    def drive(self, total: Any, post: Any) -> Drive:
        """What the sum of a target's terms does to it. By default it is a current."""
        return Drive(current=total)

    def _parameters(self) -> dict[str, Parameter]:
        fields = (field for field in dataclasses.fields(self) if not field.metadata.get("static"))
        return {field.name: getattr(self, field.name) for field in fields}

    def _bare(self) -> Self:
        """With the values of its matrices in their place."""
        parameters = self._parameters().items()
        return self._changed(**{name: x.data for name, x in parameters if isinstance(x, CSR)})

    def _shared(self) -> Self:
        """With NaN for what differs by entry, which the code of a neuron has no use for."""
        return jax.tree.map(lambda x: np.nan if np.ndim(x) else x, self._bare())

    def _waits_for_arrival(self) -> bool:
        return True

    def _check_weights(self, weights: Any) -> None:
        """Raises for concrete ones that it cannot start from."""

    def _admitted(self, weights: jax.Array, given: np.dtype) -> jax.Array:
        """With NaN for traced ones. They came in the dtype `given`."""
        return weights


class Side:
    """One of the three arguments of a rule's method. `assign` keeps or drops a value, or raises."""

    def __init__(
        self, name: str, user: str, values: Values, assign: Callable[[Key, Any], None]
    ) -> None:
        vars(self).update(_name=name, _user=user, _values=values, _assign=assign)

    def __getattr__(self, name: str) -> Any:
        if (self._name, name) not in self._values:
            names = sorted(own for side, own in self._values if side == self._name)
            raise AttributeError(
                f"{self._user} reads {self._name}.{name}, but there it has only {names}"
            )
        return self._values[self._name, name]

    def __setattr__(self, name: str, value: Any) -> None:
        self._assign((self._name, name), value)

    __getitem__, __setitem__ = __getattr__, __setattr__


class Call:
    """Of one of a rule's methods.

    Args:
        free: The variables that it may assign. With None, it may declare any.
        is_frozen: Whether what it assigns to the weight is dropped.
    """

    def __init__(
        self,
        rule: Rule,
        method: str,
        values: Values,
        clock: Clock,
        free: Collection[Key] | None = (),
        is_frozen: bool = False,
    ) -> None:
        self.user, self.changes = f"{type(rule).__name__}.{method}", Values()
        self._values, self._free = values | {("edge", "clock"): clock}, free
        self._is_frozen = is_frozen
        self.sides = [Side(side, self.user, self._values, self._assign) for side in SIDES]

    def _assign(self, key: Key, value: Any) -> None:
        is_new = key != WEIGHT and key[1] not in ("spike", "clock")
        if not (is_new if self._free is None else key in self._free):
            raise TypeError(
                f"{self.user} cannot assign {'.'.join(key)}. A rule changes edge.w and the "
                "variables that its initial declares, those of pre not in on_post and those of "
                "post not in on_pre. To act on the target, return what is delivered"
            )
        if not (self._is_frozen and key == WEIGHT):
            self._values[key] = self.changes[key] = value


def declared(rule: Rule, clock: Clock, weight: Any = np.nan) -> Values:
    """Each variable's first value, or its `Decaying`."""
    call = Call(rule, "initial", {WEIGHT: weight}, clock, None)
    rule.initial(*call.sides)
    return call.changes
