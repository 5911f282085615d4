"""The neurons of layers. Time is counted in steps."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import real_dtype
from jax_ops._layers.constant import Constant, beside, broadcasts
from jax_ops._pickling import Pickled
from jax_ops._surrogate import Surrogate, slope_at, spike


def decay_of(tau: Constant) -> np.ndarray:
    return np.exp(-1 / tau.values)


@dataclass(frozen=True)
class Cell(Pickled):
    """Without a threshold it never fires, and without `tau_adaptation` it does not adapt."""

    tau: Constant
    threshold: Constant | None = None
    surrogate: str | Surrogate = "superspike"
    soft_reset: bool = False
    tau_adaptation: Constant | None = None
    adaptation: Constant | None = None

    def __post_init__(self) -> None:
        jax.eval_shape(lambda: slope_at(jnp.zeros(()), self.surrogate))

    def start(self, x: jax.Array) -> tuple[jax.Array, ...]:
        for name, value in vars(self).items():
            if isinstance(value, Constant) and not broadcasts(value.shape, x.shape):
                raise ValueError(f"{name} has shape {value.shape}, but a step has shape {x.shape}")
        return (jnp.zeros_like(x, real_dtype(x.dtype)),) * (1 + bool(self.tau_adaptation))

    def step(self, state: tuple[jax.Array, ...], x: jax.Array) -> tuple[Any, jax.Array]:
        """The state is kept in 32 bits or more. The output has the type of `x`."""
        v = beside(decay_of(self.tau), state[0]) * state[0] + x.astype(state[0].dtype)
        if self.threshold is None:
            return (v,), v.astype(x.dtype)
        threshold: Any = beside(self.threshold.values, v)
        raised = (
            threshold + beside(self.adaptation.values, v) * state[1]
            if self.adaptation
            else threshold
        )
        fired = spike(v - raised, self.surrogate)
        after = [v - threshold * fired if self.soft_reset else v * (1 - fired)]
        if self.tau_adaptation:
            after.append(beside(decay_of(self.tau_adaptation), v) * state[1] + fired)
        return tuple(after), fired.astype(x.dtype)
