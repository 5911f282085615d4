"""The backward step of a recurrence. Take it before compiling, which drops custom derivatives."""

from collections.abc import Callable
from typing import Any

import jax

# From parameters, a state and an input to the next state and an output, all pytrees of floats.
Step = Callable[[Any, Any, Any], tuple[Any, Any]]


def adjoint(step: Step) -> Callable[[Any, Any, Any], tuple[Any, Any, Any]]:
    """A step that carries the state's cotangent, and takes `(state, input, output's cotangent)`.

    Its output is the input's cotangent, and its third result the parameters', to be accumulated.
    """

    def backward(parameters: Any, d_after: Any, saved: Any) -> tuple[Any, Any, Any]:
        state, x, d_y = saved
        d_parameters, d_state, d_x = jax.vjp(step, parameters, state, x)[1]((d_after, d_y))
        return d_state, d_x, d_parameters

    return backward
