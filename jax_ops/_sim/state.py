"""All that changes as a network runs."""

from typing import Any

import jax
import numpy as np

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


def check_state(state: Any, expected: State) -> None:
    """Raises unless the state has the arrays of `expected`, with their shapes and dtypes."""
    check_kind("state", state, State, "a State, from the network's init")

    def described(tree: State) -> dict[str, str]:
        return {
            jax.tree_util.keystr(path): f"{np.dtype(leaf.dtype)}{list(leaf.shape)}"
            if hasattr(leaf, "dtype")
            else type(leaf).__name__
            for path, leaf in jax.tree.leaves_with_path(tree)
        }

    got, needed = described(state), described(expected)
    for place in needed | got:
        if got.get(place) != needed.get(place):
            raise ValueError(
                f"state{place} is {got.get(place, 'missing')}, but this network needs "
                f"{needed.get(place, 'none')}"
            )
