"""What a run records."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import as_size, is_float
from jax_ops._bits.pack import unpack_bits
from jax_ops._pickling import Pickled
from jax_ops._sim.model.node import check_kind
from jax_ops._sim.model.population import as_group
from jax_ops._sim.model.state import State
from jax_ops._sparse.packed import PackedSpikes

MAX_STEPS = 2**31 - 1


@dataclass(frozen=True)
class Probe(Pickled):
    group: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "group", as_group("group", self.group))


@dataclass(frozen=True)
class _OfSpikes(Probe):
    dtype: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype is not None and not jnp.issubdtype(self.dtype, jnp.floating):
            raise TypeError(f"dtype must be a float type or None, got {self.dtype!r}")


@dataclass(frozen=True)
class Counts(_OfSpikes):
    """Records how often each neuron fired, as int32 `[neurons]` or in a float `dtype`."""


@dataclass(frozen=True)
class Spikes(_OfSpikes):
    """Records a raster `[steps, neurons]`, as `PackedSpikes` or in a float `dtype`."""


@dataclass(frozen=True)
class Trace(Probe):
    """Records a variable at the end of every `every`-th step of the state's clock.

    The result is `[steps // every, neurons]`, or a row more if the run starts between two samples.
    """

    variable: str = "v"
    every: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_kind("variable", self.variable, str, "the name of a variable")
        object.__setattr__(self, "every", as_size("every", self.every, 1, MAX_STEPS))


def stride_of(probe: Probe) -> int:
    return probe.every if isinstance(probe, Trace) else 1


def layout_of(probe: Probe, capacity: int, state: State) -> jax.ShapeDtypeStruct:
    """The array that holds any `capacity` steps in a row."""
    if isinstance(probe, Counts):
        return jax.ShapeDtypeStruct((probe.group.size,), np.int32)
    if isinstance(probe, Trace):
        dtype = state.variables[probe.group.population][probe.variable].dtype
        return jax.ShapeDtypeStruct((-(-capacity // probe.every), probe.group.size), dtype)
    return jax.ShapeDtypeStruct((capacity, -(-probe.group.size // 32)), np.uint32)


def bytes_of(probes: tuple[Probe, ...], capacity: int, state: State) -> int:
    """What grows with the number of steps."""

    def size(probe: Probe) -> int:
        if isinstance(probe, Spikes) and probe.dtype is not None:
            return capacity * probe.group.size * _real(probe).itemsize
        array = layout_of(probe, capacity, state)
        return array.size * array.dtype.itemsize

    return sum(size(probe) for probe in probes if not isinstance(probe, Counts))


def rows_of(probe: Probe, steps: int, elapsed: int) -> int:
    """In `steps` that follow `elapsed` others."""
    return (elapsed + steps) // stride_of(probe) - elapsed // stride_of(probe)


def recorded(probe: Probe, array: Any, steps: int, elapsed: int) -> Any:
    """The part of the array that was filled."""
    rows = len(array) if isinstance(probe, Counts) else rows_of(probe, steps, elapsed)
    return array if rows == len(array) else array[:rows]


def _real(probe: _OfSpikes) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(probe.dtype)


def in_its_dtype(probe: Probe, array: jax.Array) -> jax.Array:
    """From what the engine records."""
    if not isinstance(probe, _OfSpikes) or probe.dtype is None:
        return array
    values = unpack_bits(array, probe.group.size) if isinstance(probe, Spikes) else array
    return values.astype(_real(probe))


def presented(probe: Probe, array: Any) -> Any:
    is_packed = isinstance(probe, Spikes) and not is_float(array)
    return PackedSpikes._unchecked(probe.group.size, [array]) if is_packed else array
