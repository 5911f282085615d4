"""Input from outside a network."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import MAX_AXIS, as_array, as_size, check_range, is_integer, to_jax
from jax_ops._require import narrowed
from jax_ops._sim.model import wide
from jax_ops._sim.model.node import (
    NOT_NEGATIVE,
    Node,
    Parameter,
    Range,
    as_parameter,
    check_finite,
    check_kind,
    check_sizes,
    static,
)
from jax_ops._sim.model.population import as_group
from jax_ops._sim.model.state import State

_LIKELY_TIME = 1e-9, 1e12, "must be from 1e-9 to 1e12 ms"


class Constant(Node):
    """A steady current: one number, or one for each neuron of `target`."""

    target: Any = static()
    current: Parameter

    def __post_init__(self) -> None:
        self._set(target=as_group("target", self.target))
        self._set(current=as_parameter("current", self.current))
        check_sizes("current", self.current, self.target.size)


class Poisson(Node):
    """Independent Poisson spikes for each neuron of `target`, which act in the step they fall in.

    Args:
        rate: In Hz. For 1,000 afferents of 8 Hz each, give 8,000. In derivatives, events grow as
            their mean does.
        synapse: Its name, which may be left out if the target has only one.
    """

    target: Any = static()
    rate: Parameter
    weight: Parameter = 1.0
    synapse: str | None = static(default=None)

    def __post_init__(self) -> None:
        check_kind("synapse", self.synapse, str | None, "the name of a synapse")
        self._set(target=as_group("target", self.target))
        self._set(rate=as_parameter("rate", self.rate), weight=as_parameter("weight", self.weight))
        check_sizes("Poisson", self, self.target.size)
        check_range("rate", as_array("rate", self.rate), *NOT_NEGATIVE)


class Noise(Node):
    """A Gaussian current of mean 0, independent for each neuron of `target`.

    Args:
        sigma: Its standard deviation, and for white noise that of its mean over 1 ms.
        tau: None for white noise. Otherwise it is an Ornstein-Uhlenbeck process with this time
            constant, whose value over `sigma` is the variable `noise`. Of two on the same
            neurons, that with the greater `sigma`, or else the greater `tau`, is `noise_1`.
    """

    target: Any = static()
    sigma: Parameter
    tau: Parameter | None = None

    def __post_init__(self) -> None:
        self._set(target=as_group("target", self.target))
        self._set(**{name: as_parameter(name, getattr(self, name)) for name in self._ranges()})
        check_sizes("Noise", self, self.target.size)
        self._check_ranges()

    def _ranges(self) -> dict[str, Range]:
        return {"sigma": NOT_NEGATIVE} | ({} if self.tau is None else {"tau": _LIKELY_TIME})


class Timed(Node):
    """An array over time, which is zero before its start and after its end.

    Args:
        values: `[time, target.size]`, or `[time]` for all alike.
        synapse: The name of a synapse that takes the values as weights of spikes. By default they
            are a current.
        hold: For how many steps each row applies.
        start: The step of the first row, on the state's clock, or a `State` for its next step.
    """

    target: Any = static()
    values: Any
    synapse: str | None = static(default=None)
    _: KW_ONLY
    hold: int = static(default=1)
    start: Any = 0

    def __post_init__(self) -> None:
        check_kind("synapse", self.synapse, str | None, "the name of a synapse")
        target, values = as_group("target", self.target), as_array("values", self.values)
        if values.ndim == 0 or values.shape[1:] not in ((), (target.size,)):
            raise ValueError(
                f"values must have shape (time,) or (time, {target.size}), got {values.shape}"
            )
        check_finite("values", values)
        self._set(
            target=target,
            values=to_jax("values", values),
            hold=as_size("hold", self.hold, 1, MAX_AXIS),
            start=_as_start(self.start),
        )

    @classmethod
    def _unchecked(cls, target: Any, values: Any, synapse: str, hold: Any, start: Any) -> "Timed":
        fields = {"values": values, "synapse": synapse, "hold": hold, "start": start}
        return object.__new__(cls)._changed(target=target, **fields)

    def _wide_start(self) -> jax.Array:
        start = jnp.asarray(self.start)
        return (
            start
            if start.ndim
            else wide.from_words(start.astype(np.int32), -(start < 0).astype(np.int32))
        )


def _as_start(value: Any) -> jax.Array:
    """An int32, or two words where that will not do."""
    if isinstance(value, State):
        return value._clock
    start = as_array("start", value)
    if isinstance(start, jax.Array) and (start.dtype, start.shape) == (np.uint32, (2,)):
        return start
    if start.ndim or not is_integer(start):
        raise TypeError(f"start must be one integer, in steps, got {value!r}")
    if isinstance(start, np.ndarray) and abs(int(start)) > MAX_AXIS:
        return jnp.asarray(wide.from_int(as_size("start", int(start), -(2**62), 2**62)))
    return narrowed("start", start, np.int32)


class Silence(Node):
    """The neurons of `target` go on, but their spikes are neither sent nor recorded.

    Args:
        where: A bool, or one for each neuron, which may be traced: whether it is silent.
    """

    target: Any = static()
    where: Any = True

    def __post_init__(self) -> None:
        where = as_array("where", self.where)
        if where.dtype != bool:
            raise TypeError(f"where must be bools, got dtype {where.dtype}")
        self._set(target=as_group("target", self.target), where=to_jax("where", where))
        check_sizes("where", self.where, self.target.size)


Input = Constant | Noise | Poisson | Silence | Timed
