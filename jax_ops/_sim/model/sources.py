"""Populations whose spikes are given."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import MAX_AXIS, as_array, as_size, check_range, is_traced, to_jax
from jax_ops._sim.model.inputs import Timed
from jax_ops._sim.model.neurons import Neuron, Relay
from jax_ops._sim.model.node import NOT_NEGATIVE, Node, as_parameter, static
from jax_ops._sim.model.population import Population
from jax_ops._sim.model.synapses import Delta, Synapse
from jax_ops._sparse.structure import as_indices

# The synapse through which a source's spikes reach its neurons.
INLET = "delta"
LAST_STEP = 2_000_000_000


class Source(Population):
    neuron: Neuron = field(init=False, repr=False, default_factory=Relay)
    synapses: Mapping[str, Synapse] = field(
        init=False, repr=False, default_factory=lambda: {INLET: Delta()}
    )
    method: str = static(default="exact", init=False)

    def __post_init__(self) -> None:
        self._set(method=self.method)
        super().__post_init__()


class Times(Node):
    """Times in ms, which keep their digits in 32 bits. `np.asarray` gives them as float64."""

    whole: Any
    fraction: Any

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(np.asarray(self.whole, np.float64) + np.asarray(self.fraction), dtype)

    def in_steps(self, dt: float) -> tuple[jax.Array, jax.Array]:
        """The nearest step of each, and whether that is from 0 to `LAST_STEP`."""
        rough = (self.whole.astype(np.float32) + self.fraction) / dt
        steps, rest = jnp.zeros_like(self.whole), self.fraction * (1 / dt)
        # By bytes, so that only what is less than a step for each is left to floats.
        for shift in range(0, 32, 8):
            byte, (whole, part) = self.whole >> shift & 255, divmod(2**shift / dt, 1)
            steps += byte * int(min(whole, MAX_AXIS))
            rest += byte.astype(np.float32) * part
        rest += rest * 2.0**-22  # Up from halfway, in spite of those roundings.
        steps += jnp.floor(rest + 0.5).astype(np.int32)
        has_not_wrapped = (self.whole >= 0) & (self.fraction >= 0) & (rough < MAX_AXIS - 2**10)
        return steps, has_not_wrapped & (steps <= LAST_STEP)


class SpikeSource(Source):
    """A population whose neuron `ids[k]` fires in the step nearest `times[k]` ms, in any order.

    Spikes of one neuron in one step become one of that size. It takes memory for its spikes alone.
    """

    times: Any
    ids: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        ids = as_indices("ids", self.ids, self.size)
        as_size("the number of spikes", len(ids), 0, MAX_AXIS)
        self._set(ids=to_jax("ids", ids))
        if not isinstance(self.times, Times):
            times = as_array("times", self.times)
            check_range("times", times, 0, MAX_AXIS, f"must be from 0 to {MAX_AXIS} ms")
            times = times if is_traced(times) else np.asarray(times, np.float64)
            fraction = to_jax("times", times % 1, np.float32)
            self._set(times=Times(to_jax("times", (times // 1).astype(np.int32)), fraction))
        if self.times.whole.shape != self.ids.shape:
            raise ValueError(
                f"times must have the shape of ids, {self.ids.shape}, got {self.times.whole.shape}"
            )


class PoissonSource(Source):
    """A population that fires at random. Spikes in one step become one of that size.

    Args:
        rate: In Hz: a number, or one for each neuron. With `hold`, it is `[time]` or
            `[time, size]`, and 0 outside that time.
        hold: For how many steps each row applies. The default for a `rate` with two axes is 1.
        start: The step of the first row, as for `Timed`.
    """

    rate: Any
    _: KW_ONLY
    hold: int | None = static(default=None)
    start: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        rate = as_array("rate", self.rate)
        check_range("rate", rate, *NOT_NEGATIVE)
        if self.hold is not None or rate.ndim > 1:
            hold = 1 if self.hold is None else as_size("hold", self.hold, 1, MAX_AXIS)
            timed = Timed(self, rate, hold=hold, start=0 if self.start is None else self.start)
            return self._set(rate=timed.values, hold=hold, start=timed.start)
        if self.start is not None:
            raise TypeError("start is for a rate over time; give hold too")
        if rate.shape not in ((), (self.size,)):
            raise ValueError(
                f"rate must have shape () or ({self.size},), got {rate.shape}; for a rate over "
                "time, give hold"
            )
        self._set(rate=as_parameter("rate", rate))

    def _timed(self) -> Timed:
        return Timed._unchecked(self[:], self.rate, INLET, self.hold, self.start)
