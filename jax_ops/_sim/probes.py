"""What a run records."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_ops._arrays import as_size
from jax_ops._sim.node import check_kind
from jax_ops._sim.population import as_group
from jax_ops._sparse.packed import PackedSpikes

MAX_STEPS = 2**31 - 1


@dataclass(frozen=True)
class Probe:
    group: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "group", as_group("group", self.group))


@dataclass(frozen=True)
class Counts(Probe):
    """Records how often each neuron fired, as int32 `[neurons]`."""


@dataclass(frozen=True)
class Spikes(Probe):
    """Records a raster `[steps, neurons]`, as `PackedSpikes`: one bit each."""


@dataclass(frozen=True)
class Trace(Probe):
    """Records a variable at the end of every `every`-th step, as `[steps // every, neurons]`."""

    variable: str = "v"
    every: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_kind("variable", self.variable, str, "the name of a variable")
        object.__setattr__(self, "every", as_size("every", self.every, 1, MAX_STEPS))


def stride_of(probe: Probe) -> int:
    return probe.every if isinstance(probe, Trace) else 1


def layout_of(probe: Probe, room: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    """The array that holds any `room` steps in a row."""
    if isinstance(probe, Counts):
        return jax.ShapeDtypeStruct((probe.group.size,), np.int32)
    if isinstance(probe, Spikes):
        return jax.ShapeDtypeStruct((room, -(-probe.group.size // 32)), np.uint32)
    return jax.ShapeDtypeStruct((-(-room // stride_of(probe)), probe.group.size), dtype)


def bytes_of(probes: tuple[Probe, ...], room: int, dtype: np.dtype) -> int:
    """What grows with the number of steps."""
    arrays = [layout_of(probe, room, dtype) for probe in probes if not isinstance(probe, Counts)]
    return sum(array.size * array.dtype.itemsize for array in arrays)


def recorded(probe: Probe, array: Any, steps: Any, elapsed: int = 0) -> Any:
    """The part of the array that was filled, in `steps` that follow `elapsed` others."""
    if isinstance(probe, Counts):
        return array
    return array[: (elapsed + steps) // stride_of(probe) - elapsed // stride_of(probe)]


def presented(probe: Probe, array: Any) -> Any:
    is_packed = isinstance(probe, Spikes)
    return PackedSpikes._unchecked(probe.group.size, [array]) if is_packed else array
