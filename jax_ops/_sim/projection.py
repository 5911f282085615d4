"""Connections between neurons, with their delays and plasticity."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import (
    MAX_AXIS,
    as_array,
    as_interval,
    check_range,
    extremes,
    is_concrete,
    is_integer,
)
from jax_ops._sim.node import Model, Node, Parameter, check_finite, check_kind, static
from jax_ops._sim.population import as_group
from jax_ops._sparse import convert
from jax_ops._sparse.matrix import CSR

MAX_DELAY_STEPS = 2**15 - 1


class STDP(Model):
    """Additive plasticity over all pairs of spikes, timed where they are fired.

    Each side has a trace, which grows by 1 at a spike and decays with `tau_pre` or `tau_post` ms.
    A source's spike is delivered, and then takes `depression` times the target's trace off the
    weight. Then a target's spike adds `potentiation` times the source's trace. Each change is
    clipped to `[low, high]`.
    """

    potentiation: Parameter
    depression: Parameter
    low: Parameter = 0.0
    high: Parameter
    tau_pre: Parameter = 20.0
    tau_post: Parameter = 20.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in vars(self).items():
            if np.ndim(value):
                raise ValueError(f"{name} must be one number, got shape {np.shape(value)}")
            check_finite(name, as_array(name, value))
        as_interval("(low, high)", (self.low, self.high), np.dtype(np.float32))


class Projection(Node):
    """Takes the spikes of `source` through `W` to a synapse of `target`.

    Args:
        W: `[source.size, target.size]`.
        synapse: Its name, which may be left out if the target has only one.
        delay: In ms, rounded to steps: one number, or one for each entry in the order of `W.data`.
            The least and the default is one step, with which a spike acts in the next step.
        delay_steps: The same in whole steps. uint8 takes the least memory.
        name: The key of plastic weights in the state. The default is like "cells_to_cells".
    """

    source: Any = static()
    target: Any = static()
    W: CSR
    synapse: str | None = static(default=None)
    _: KW_ONLY
    delay: Any = None
    delay_steps: Any = None
    plasticity: STDP | None = None
    name: str = static(default="")

    def __post_init__(self) -> None:
        source, target = as_group("source", self.source), as_group("target", self.target)
        check_kind("W", self.W, CSR, "a jax_ops.CSR, which other matrices give with tocsr()")
        check_kind("synapse", self.synapse, str | None, "the name of a synapse")
        check_kind("plasticity", self.plasticity, STDP | None, "an STDP or None")
        check_kind("name", self.name, str, "a string")
        if self.W.shape != (shape := (source.size, target.size)):
            raise ValueError(f"W must have shape {shape}, sources by targets, got {self.W.shape}")
        if self.W.nnz > MAX_AXIS:
            raise ValueError(f"a projection may have {MAX_AXIS} entries; split it by source")
        check_finite("W.data", self.W.data)
        if (rule := self.plasticity) and all(isinstance(x, float) for x in (rule.low, rule.high)):
            # Rounding to the weights' type may have put one just outside.
            low, high = np.array([rule.low, rule.high]).astype(jnp.result_type(self.W.data, float))
            low, high = min(float(low), rule.low), max(float(high), rule.high)
            check_range("W.data", self.W.data, low, high, "must be within the bounds of STDP")
        if self.delay is not None and self.delay_steps is not None:
            raise TypeError("give delay or delay_steps, not both")
        self._set(
            source=source,
            target=target,
            delay=self._as_delays("delay"),
            delay_steps=self._as_delays("delay_steps"),
            name=self.name or f"{source.population}_to_{target.population}",
        )

    def _as_delays(self, name: str) -> Any:
        if getattr(self, name) is None:
            return None
        delays = as_array(name, getattr(self, name))
        if delays.shape not in ((), (self.W.nnz,)):
            raise ValueError(f"{name} must have shape () or ({self.W.nnz},), got {delays.shape}")
        if name == "delay_steps" and delays.size and not is_integer(delays):
            raise TypeError(f"delay_steps must be integers, got dtype {delays.dtype}")
        if name == "delay_steps":
            check_range(name, delays, 1, MAX_DELAY_STEPS, f"must be from 1 to {MAX_DELAY_STEPS}")
        if not isinstance(delays, np.ndarray):
            return delays
        with jax.ensure_compile_time_eval():
            return jnp.array(delays) if delays.ndim else delays.item()


def slots_for(longest_delay: int) -> int:
    """A power of two, so that the clock may wrap."""
    return 1 << longest_delay.bit_length()


def delays_in_steps(projection: Projection, dt: float, most: int | None) -> tuple[jax.Array, int]:
    """As uint8 or uint16, and the longest there may be. Traced ones out of range are dropped."""
    in_ms = projection.delay is not None
    given = projection.delay if in_ms else projection.delay_steps
    steps = as_array("delay", 1 if given is None else given)
    with jax.ensure_compile_time_eval():
        if in_ms:
            steps = as_array("delay", (steps / dt).round())
        if is_concrete(steps):
            limit = most or MAX_DELAY_STEPS
            rule = f"must be from 1 to {limit}, at dt = {dt} ms"
            check_range(f"in steps, {projection.name}'s delay", steps, 1, limit, rule)
            longest = most or (int(extremes(steps)[1]) if steps.size else 1)
        elif most is None:
            raise TypeError(f"{projection.name} has traced delays, so give the network a max_delay")
        else:
            wide = steps.astype(jnp.promote_types(steps.dtype, np.int32))
            past_the_ring = slots_for(most)
            steps = jnp.where((wide >= 1) & (wide <= most), wide, past_the_ring)
            return steps.astype(np.min_scalar_type(past_the_ring)), most
        return jnp.asarray(steps.astype(np.min_scalar_type(longest))), longest


def column_view(W: CSR) -> tuple[jax.Array, ...]:
    """Where each column starts, and the row and the place in `W.data` of each of its entries."""
    with jax.ensure_compile_time_eval():
        places = np.arange(W.nnz, dtype=np.int32)
        view = convert.transposed(places, W.indices, W.indptr, W.shape)
        return tuple(jnp.asarray(array, np.int32) for array in view[::-1])
