"""What a run records."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import as_size, is_float
from jax_ops._pickling import Pickled
from jax_ops._sim.model.node import check_kind
from jax_ops._sim.model.population import as_group
from jax_ops._sim.model.projection import Projection
from jax_ops._sim.model.state import State
from jax_ops._sparse.packed import PackedSpikes

MAX_STEPS = 2**31 - 1


@dataclass(frozen=True)
class _OfNeurons(Pickled):
    group: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "group", as_group("group", self.group))


@dataclass(frozen=True)
class _OfSpikes(_OfNeurons):
    dtype: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype is not None and not jnp.issubdtype(self.dtype, jnp.floating):
            raise TypeError(f"dtype must be a float type or None, got {self.dtype!r}")


@dataclass(frozen=True)
class Counts(_OfSpikes):
    """Records how often each neuron fired, as int32 `[neurons]`. A spike of size 3 counts as three.

    In a float `dtype`, it is the sum of their sizes.
    """


@dataclass(frozen=True)
class Spikes(_OfSpikes):
    """Records a raster `[steps, neurons]`, as `PackedSpikes`, or their sizes in a float `dtype`."""


@dataclass(frozen=True)
class Trace(_OfNeurons):
    """Records a variable at the end of every `every`-th step of the state's clock.

    The result is `[steps // every, neurons]`, or a row more if the run starts between two samples.
    """

    variable: str = "v"
    every: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_sampling(self)


@dataclass(frozen=True)
class Weights(Pickled):
    """Records a plastic projection's weights, or another variable on its edges, as `Trace` does.

    The result is `[steps // every, entries]`, in the order of `W.data`.

    Args:
        projection: It, or its name.
    """

    projection: Any
    every: int = 1
    variable: str = "w"

    def __post_init__(self) -> None:
        check_kind("projection", self.projection, Projection | str, "a Projection or its name")
        if isinstance(projection := self.projection, Projection):
            if not projection.plasticity:
                raise ValueError(f"{projection.name} has no plasticity, so its weights are its W")
            object.__setattr__(self, "projection", projection.name)
        _check_sampling(self)


def _check_sampling(probe: Trace | Weights) -> None:
    check_kind("variable", probe.variable, str, "the name of a variable")
    object.__setattr__(probe, "every", as_size("every", probe.every, 1, MAX_STEPS))


Probe = Counts | Spikes | Trace | Weights


def stride_of(probe: Probe) -> int:
    return probe.every if isinstance(probe, Trace | Weights) else 1


def layout_of(probe: Probe, capacity: int, state: State) -> jax.ShapeDtypeStruct:
    """The array that holds any `capacity` steps in a row."""
    rows = -(-capacity // stride_of(probe))
    if isinstance(probe, Weights):
        weights = state.weights[probe.projection]
        return jax.ShapeDtypeStruct((rows, weights.shape[-1]), weights.dtype)
    if isinstance(probe, Trace):
        dtype = state.variables[probe.group.population][probe.variable].dtype
        return jax.ShapeDtypeStruct((rows, probe.group.size), dtype)
    dtype = np.int32 if probe.dtype is None else jax.dtypes.canonicalize_dtype(probe.dtype)
    if isinstance(probe, Counts):
        return jax.ShapeDtypeStruct((probe.group.size,), dtype)
    if probe.dtype is None:
        return jax.ShapeDtypeStruct((rows, -(-probe.group.size // 32)), np.uint32)
    return jax.ShapeDtypeStruct((rows, probe.group.size), dtype)


def bytes_of(probes: tuple[Probe, ...], capacity: int, state: State) -> int:
    """What grows with the number of steps."""
    arrays = (layout_of(p, capacity, state) for p in probes if not isinstance(p, Counts))
    return sum(array.size * array.dtype.itemsize for array in arrays)


def rows_of(probe: Probe, steps: int, elapsed: int) -> int:
    """In `steps` that follow `elapsed` others."""
    return (elapsed + steps) // stride_of(probe) - elapsed // stride_of(probe)


def recorded(probe: Probe, array: Any, steps: int, elapsed: int) -> Any:
    """The part of the array that was filled."""
    rows = len(array) if isinstance(probe, Counts) else rows_of(probe, steps, elapsed)
    return array if rows == len(array) else array[:rows]


def counted(counts: jax.Array, spikes: jax.Array) -> jax.Array:
    """Int32 counts after one more step. They stop at the greatest."""
    most = np.iinfo(np.int32).max
    sizes = jnp.where(spikes >= 2, jnp.minimum(spikes, 2.0**30), spikes != 0).astype(np.int32)
    return counts + jnp.minimum(sizes, most - counts)


def presented(probe: Probe, array: Any) -> Any:
    if isinstance(probe, Spikes) and not is_float(array):
        return PackedSpikes._unchecked(probe.group.size, [array])
    return array
