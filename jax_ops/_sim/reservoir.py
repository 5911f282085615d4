"""Reservoir computing: a fixed leaky network, whose state is the input of a trained readout."""

from dataclasses import KW_ONLY
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import as_array, as_size, check_range, concrete, is_traced, positive_range
from jax_ops._k2.graph import K2Tree
from jax_ops._sim import scaling
from jax_ops._sim.model.circuit import as_dtype
from jax_ops._sim.model.clock import Clock
from jax_ops._sim.model.inputs import Timed
from jax_ops._sim.model.neurons import Drive, Neuron, Variables
from jax_ops._sim.model.node import (
    Node,
    Parameter,
    Range,
    as_parameter,
    check_kind,
    check_sizes,
    finite_range,
    static,
)
from jax_ops._sim.model.population import Population
from jax_ops._sim.model.probes import MAX_STEPS, Trace
from jax_ops._sim.model.projection import Projection
from jax_ops._sim.model.state import State
from jax_ops._sim.network import Network
from jax_ops._sparse.matrix import CSR
from jax_ops._surrogate import spike
from jax_ops._synapse.low_rank import LowRank

_NAME = "reservoir"
# The age of a neuron that has not fired, from which a tick is too small to count.
_NEVER = 2.0**100


class _Leaky(Neuron):
    leak: Parameter
    rest: Parameter
    threshold: Parameter

    def _ranges(self) -> dict[str, Range]:
        return {
            "leak": (0, 1, "must be from 0 to 1"),
            "rest": finite_range(),
            "threshold": finite_range(),
        }

    def initial(self) -> Variables:
        return {"v": self.rest, "age": _NEVER}

    def update(self, state: Variables, drive: Drive, clock: Clock) -> tuple[Variables, Any]:
        v = self.rest + (state["v"] - self.rest) * (1 - self.leak) + drive.jump + drive.current
        fired = spike(v - self.threshold)
        v, age = jnp.where(fired > 0, self.rest, v), jnp.where(fired > 0, 0, state["age"] + 1)
        return {"v": v, "age": age}, fired


class Reservoir(Node):
    """A recurrent network of leaky neurons, in ticks. A pytree.

    In a tick, `v - rest` shrinks by the factor `1 - leak`. Then `v` gains the input, and the
    weights of the last tick's spikes. Above `threshold` it fires, and `v` returns to `rest`.

    Its `2 N + 1` features are `exp(-ticks since each neuron's last spike / tau)`, or 0 before its
    first; `(v - rest) / scale`; and 1.

    Args:
        W: `[N, N]`, sources by targets. A `K2Tree` has weights of 1, unless it is the graph of a
            `LowRank`.

    >>> from jax_ops import CSR
    >>> reservoir = Reservoir(CSR.fromdense([[0, 0.5], [0, 0]]), leak=0.5)
    >>> state, features = reservoir.run(reservoir.init(), [[2, 0], [0, 0], [0, 0]])
    >>> features[:, 3].tolist()  # The second neuron's v.
    [0.0, 0.5, 0.25]
    """

    W: CSR | LowRank
    _: KW_ONLY
    leak: Parameter = 0.1
    rest: Parameter = 0.0
    threshold: Parameter = 1.0
    tau: Parameter = 5.0
    scale: Parameter = 1.0
    dtype: Any = static(default=np.float32)

    def __post_init__(self) -> None:
        if isinstance(self.W, K2Tree):
            self._set(W=LowRank(self.W, *(np.ones((size, 1)) for size in self.W.shape)))
        check_kind("W", self.W, CSR | LowRank, "a jax_ops.CSR, LowRank or K2Tree")
        if not self.W.shape[0] == self.W.shape[1] > 0:
            raise ValueError(f"W must be square and not empty, got shape {self.W.shape}")
        for name in "leak", "rest", "threshold", "tau", "scale":
            self._set(**{name: as_parameter(name, getattr(self, name))})
            check_sizes(name, getattr(self, name), self.size)
        self._set(dtype=as_dtype(self.dtype))
        self._neuron()
        self._check_ranges()

    def _ranges(self) -> dict[str, Range]:
        return dict.fromkeys(["tau", "scale"], positive_range(self.dtype))

    def _neuron(self) -> _Leaky:
        return _Leaky(leak=self.leak, rest=self.rest, threshold=self.threshold)

    @property
    def size(self) -> int:
        return self.W.shape[0]

    def _network(self, inputs: Any = None, start: Any = 0) -> Network:
        cells = Population(_NAME, self.size, self._neuron())
        timed = [] if inputs is None else [Timed(cells, inputs, start=start)]
        projection = Projection(cells, cells, scaling.stored(self.W))
        return Network([cells], [projection], timed, dt=1, dtype=self.dtype)

    def init(self) -> State:
        """All at rest."""
        return self._network().init()

    def run(self, state: State, inputs: Any, every: int = 1) -> tuple[State, jax.Array]:
        """A tick for each row of `inputs`, `[ticks, N]`, in one kernel.

        Returns the state, and the features after every `every`-th tick of its clock.
        """
        check_kind("state", state, State, "a State, from the reservoir's init")
        inputs = as_array("inputs", inputs)
        if inputs.ndim != 2 or inputs.shape[1] != self.size:
            raise ValueError(f"inputs must have shape (ticks, {self.size}), got {inputs.shape}")
        network = self._network(inputs, state)
        record = {name: Trace(network.populations[0], name, every) for name in ("v", "age")}
        state, traces = network.run(state, len(inputs), record)
        return state, self._features(**traces)

    def step(self, state: State, inputs: Any) -> tuple[State, jax.Array]:
        """One tick with `inputs`, `[N]`, and its features. It can be differentiated through `v`."""
        state, _ = self._network().step(state, {_NAME: inputs})
        return state, self._features(**state.variables[_NAME])

    def _features(self, v: jax.Array, age: jax.Array) -> jax.Array:
        own, has_fired = self._changed(W=None)._spoiled(self.dtype), ~(age >= _NEVER)
        rest, tau, scale = (jnp.broadcast_to(x, v.shape) for x in (own.rest, own.tau, own.scale))
        recent = jnp.where(has_fired, jnp.exp(-jnp.where(has_fired, age, 0) / tau), 0)
        parts = [recent, (v - rest) / scale, jnp.ones((*v.shape[:-1], 1), self.dtype)]
        return jnp.concatenate(parts, axis=-1, dtype=self.dtype)

    def scaled_to_rms(self, rms: float) -> Self:
        """A copy whose weights have this root mean square, over the entries."""
        return self._scaled("RMS", _as_target("rms", rms), scaling.rms(self.W))

    def scaled_to_radius(self, radius: float) -> Self:
        """A copy whose matrix has this spectral radius, to about 0.1%."""
        target = _as_target("radius", radius)
        return self._scaled("spectral radius", target, scaling.spectral_radius(self.W))

    def scaled_to_bifurcation(self, multiple: float, period: int = 1) -> Self:
        """A copy whose RMS weight is a multiple of `(threshold - rest) * (1 - (1 - leak)^period)`.

        Above that weight, a spike every `period` ticks makes its target fire in the end. Where
        neurons differ, their mean is taken.
        """
        period = as_size("period", period, 1, MAX_STEPS)
        weight = concrete(jnp.mean((self.threshold - self.rest) * (1 - (1 - self.leak) ** period)))
        if weight is None or not weight > 0:
            raise ValueError("a bifurcation needs a concrete leak above 0 and threshold above rest")
        return self.scaled_to_rms(_as_target("multiple", multiple) * float(weight))

    def _scaled(self, measure: str, target: float, present: float) -> Self:
        if not 0 < present < np.inf:
            raise ValueError(f"the {measure} of W is {present}, so no factor makes it {target}")
        return self.replace(W=scaling.scaled(self.W, target / present))


def _as_target(name: str, value: Any) -> float:
    if is_traced(value) or (target := as_array(name, value)).ndim:
        raise TypeError(f"{name} must be a concrete number, got {value!r}")
    check_range(name, target, 0, float(np.finfo(np.float32).max), "must be finite and not negative")
    return float(target)
