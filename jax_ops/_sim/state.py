"""All that changes as a network runs."""

from typing import Any

import jax

from jax_ops._sim.node import Node, check_kind

Arrays = dict[str, dict[str, Any]]


class State(Node):
    """A pytree of plain arrays, from `Network.init`. Pickle it, or save its leaves, to resume.

    Attributes:
        step: How many steps have run, as an int32.
        seed: The two uint32 that Poisson inputs are drawn from.
        variables: By population and name.
        weights: Of each plastic projection, by its name, in the order of its `W.data`.
        pending: Spikes on their way, by population and synapse, as rings for `take_arrivals`.
        remainder: The low bits of `pending`, which a GPU sums beyond the precision of a float.
    """

    step: Any
    seed: Any
    variables: Arrays
    weights: dict[str, Any]
    pending: Arrays
    remainder: Arrays


# The dtype and the shape at each place in a state.
Layout = dict[Any, tuple[Any, Any]]


def layout_of_state(state: State) -> Layout:
    return {
        path: (getattr(leaf, "dtype", type(leaf).__name__), getattr(leaf, "shape", None))
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def check_state(state: Any, needed: Layout) -> None:
    check_kind("state", state, State, "a State, from the network's init")
    if (got := layout_of_state(state)) == needed:
        return

    def described(dtype: Any, shape: Any = None) -> str:
        return f"{dtype}{'' if shape is None else list(shape)}"

    path = next(path for path in needed | got if got.get(path) != needed.get(path))
    raise ValueError(
        f"state{jax.tree_util.keystr(path)} is {described(*got.get(path, ['missing']))}, but this "
        f"network needs {described(*needed.get(path, ['none']))}"
    )
