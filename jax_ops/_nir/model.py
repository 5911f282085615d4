"""A loaded graph."""

from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import as_floats, real_dtype
from jax_ops._nir import nodes
from jax_ops._nir.nodes import Arrays, Node
from jax_ops._pickling import Pickled
from jax_ops._scan.functions import scan


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model(Pickled):
    """What `load` returns. It is a pytree whose leaves are its weights, biases and scales.

    Attributes:
        parameters: Those, by the name of their node and of their field. The nodes of a nested graph
            have names like "outer.inner".
        dt: Its step, in the graph's unit of time.
    """

    parameters: dict[str, Arrays]
    dt: float = field(metadata={"static": True})
    # In the order in which they run.
    _nodes: tuple[Node, ...] = field(metadata={"static": True})
    _inputs: tuple[str, ...] = field(metadata={"static": True})
    _outputs: tuple[str, ...] = field(metadata={"static": True})

    def __call__(self, x: Any) -> Any:
        """From `[steps, batch, ...]` to the same. Several inputs or outputs are a dict."""
        xs = self._given(x, "steps, batch")
        if len(lengths := {len(each) for each in xs.values()}) > 1:
            raise ValueError(f"all inputs must have as many steps, got {sorted(lengths)}")
        first = self.start({k: jnp.zeros(each.shape[1:], each.dtype) for k, each in xs.items()})
        return scan(self.step, first, xs)[1]

    def start(self, x: Any) -> Any:
        """The state before a first step, whose input is like `x`: at rest, with no current."""
        given = self._given(x, "batch").values()
        batch, dtype = len(next(iter(given))), real_dtype(jnp.result_type(*given))
        late = {name for node in self._nodes for name in node.late_sources}
        states = {node.name: nodes.start(node, batch, dtype, self.dt) for node in self._nodes}
        lasts = {
            n.name: jnp.zeros((batch, *(n.shape or ())), dtype)
            for n in self._nodes
            if n.name in late
        }
        return states, lasts, jnp.zeros((), np.int32)

    def step(self, state: Any, x: Any) -> tuple[Any, Any]:
        """One step, as `scan` and `explain_scan` take it: the next state, and the output."""
        state, outputs = self._all_outputs(state, self._given(x, "batch"))
        own = {name: outputs[name] for name in self._outputs}
        return state, own if len(own) > 1 else own[self._outputs[0]]

    def _all_outputs(self, state: Any, given: Arrays) -> tuple[Any, Arrays]:
        (before, lasts, now), after, outputs = state, {}, dict[str, jax.Array]()
        dtype = real_dtype(jnp.result_type(*given.values()))
        for node in self._nodes:
            name = node.name
            terms = [*map(outputs.__getitem__, node.sources), *map(lasts.get, node.late_sources)]
            terms += [given[name].astype(dtype)] if name in given else []
            with nodes.blamed(node):
                if len(shapes := {x.shape[1:] for x in terms}) > 1:
                    raise ValueError(f"it gets several shapes, {sorted(shapes)}")
                own = self.parameters.get(name, {}), before[name], reduce(add, terms)
                after[name], outputs[name] = nodes.step(node, *own, now, self.dt)
        return (after, {name: outputs[name] for name in lasts}, now + 1), outputs

    def _given(self, x: Any, axes: str) -> Arrays:
        named = x if isinstance(x, dict) else {self._inputs[0]: x}
        if set(named) != set(self._inputs):
            raise ValueError(f"x must be a dict of the inputs {list(self._inputs)}")
        arrays = {name: as_floats("x", value) for name, value in named.items()}
        leading = len(axes.split())
        for node in self._nodes:
            if node.name in arrays:
                shape = arrays[node.name].shape
                if len(shape) < leading or shape[leading:] != node.shape:
                    wanted = ", ".join([axes, *map(str, node.shape or ())])
                    raise ValueError(f"{node.name} must have shape ({wanted}), got {shape}")
        return arrays

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each node's output, without the batch. It raises unless they fit each other."""

        def outputs() -> Arrays:
            given = {
                n.name: jnp.zeros((1, *(n.shape or ())))
                for n in self._nodes
                if n.name in self._inputs
            }
            return self._all_outputs(self.start(given), given)[1]

        return {name: x.shape[1:] for name, x in jax.eval_shape(outputs).items()}

    def __repr__(self) -> str:
        return f"Model({', '.join(f'{x.name}: {x.kind}' for x in self._nodes)}; dt={self.dt})"
