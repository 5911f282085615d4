"""All that changes as a network runs."""

from dataclasses import KW_ONLY
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import concrete, is_float
from jax_ops._native import layout
from jax_ops._parallel.shards import fetched
from jax_ops._sim.model import wide
from jax_ops._sim.model.node import Node, static

Arrays = dict[str, dict[str, Any]]


class State(Node):
    """A pytree of plain arrays, from `Network.init`. Pickle it, or save its leaves, to resume.

    Attributes:
        step: The low 32 bits of `steps_run`, as an int32.
        seed: The two uint32 that Poisson inputs and noise are drawn from.
        variables: By population and name.
        weights: Of each plastic projection, by its name, in the order of its `W.data`.
        pending: Spikes on their way, by population and synapse, as rings for `take_arrivals`.
        remainder: The same as a GPU sums it, beyond the precision of a float. Empty without a GPU.
        laps: The high 32 bits of `steps_run`.
        residues: What rounding has taken from each variable, where steps are fine.
        origins: For each plastic projection, a hash of the weights that it started from.
        edges: The other variables on edges, by projection and name.
        lazy: Those that decay, as they were when a spike last reached their edge.
        history: What the sources of each delayed rule were like in the last steps.
        dt: The step of its network.
    """

    step: Any
    seed: Any
    variables: Arrays
    weights: dict[str, Any]
    pending: Arrays
    remainder: Any = None
    _: KW_ONLY
    laps: Any = None
    residues: Any = None
    origins: Any = None
    edges: Any = None
    lazy: Any = None
    history: Any = None
    # The first release saved none of the last seven. Its states keep this None, and origins of 0.
    dt: float | None = static(default=None)

    def __post_init__(self) -> None:
        if self.remainder is None or any(map(is_float, jax.tree.leaves(self.remainder))):
            has_gpu = jax.default_backend() != "cpu"
            self._set(remainder=jax.tree.map(lambda x: empty_sums(x, has_gpu), self.pending))
        self._set(edges=self.edges or {}, lazy=self.lazy or {}, history=self.history or {})
        if self.laps is None:
            zeros = jnp.zeros(np.shape(self.step), np.uint32)
            self._set(laps=zeros.astype(np.int32), origins=dict.fromkeys(self.weights, zeros))
            self._set(residues=jax.tree.map(jnp.zeros_like, self.variables))

    def _saved(self) -> dict[str, Any]:
        state = jax.tree.map(_in_this_process, self)
        has_sums = any(np.asarray(x).any() for x in jax.tree.leaves(state.remainder))
        return vars(state) | ({} if has_sums else {"remainder": None})

    def _load(self, fields: dict[str, Any]) -> None:
        vars(self).update(vars(State(**fields)))

    @property
    def steps_run(self) -> int:
        """How many steps have run. The state must be concrete."""
        low, high = concrete(self.step), concrete(self.laps)
        if low is None or high is None:
            raise TypeError("steps_run needs a concrete state; under jit, use its step and laps")
        return int(high) << 32 | int(low) & 0xFFFFFFFF

    @property
    def _clock(self) -> jax.Array:
        return wide.from_words(self.step, self.laps)

    def _whole(self) -> "State":
        """With all edges in the order of `W.data`."""
        return self

    def _later(self, steps: Any) -> Self:
        step = self.step + steps
        carry = step.astype(np.uint32) < self.step.astype(np.uint32)
        return self._changed(step=step, laps=self.laps + carry.astype(np.int32))


def _in_this_process(x: Any) -> Any:
    is_spread = isinstance(x, jax.Array) and not x.is_fully_addressable
    return jax.device_put(fetched(x)) if is_spread else x


def empty_sums(ring: Any, has_gpu: bool) -> jax.Array:
    """The 64-bit words of `kernels/sim/sums.cuh`, as `[..., words, slots, targets, 2]`."""
    words = layout("engine", "F64_PLANES" if ring.dtype == np.float64 else "F32_PLANES") * has_gpu
    return jnp.zeros((*ring.shape[:-2], words, *ring.shape[-2:], 2), np.uint32)


# The dtype and the shape at each place in a state.
Layout = dict[Any, tuple[Any, Any]]


def layout_of_state(state: State) -> Layout:
    """Less the sums and the residues, which only refine the rest."""
    return {
        path: (getattr(leaf, "dtype", type(leaf).__name__), getattr(leaf, "shape", None))
        for path, leaf in jax.tree.leaves_with_path(state._changed(remainder=None, residues=None))
    }


def check_layout(state: State, needed: Layout) -> None:
    if (got := layout_of_state(state)) == needed:
        return

    def described(dtype: Any, shape: Any = None) -> str:
        return f"{dtype}{'' if shape is None else list(shape)}"

    path = next(path for path in needed | got if got.get(path) != needed.get(path))
    raise ValueError(
        f"state{jax.tree_util.keystr(path)} is {described(*got.get(path, ['missing']))}, but this "
        f"network needs {described(*needed.get(path, ['none']))}"
    )


def check_refinements(state: State) -> None:
    """Raises unless the sums and the residues are still those of its rings and variables."""
    sums = jax.tree.map(lambda x: x.shape[1:-1], state.remainder)
    if sums != jax.tree.map(np.shape, state.pending):
        raise ValueError("state.remainder does not fit state.pending; replace it by None too")
    if jax.tree.map(np.shape, state.residues) != jax.tree.map(np.shape, state.variables):
        raise ValueError("state.residues must have the shapes of state.variables")
