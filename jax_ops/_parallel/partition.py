"""Which neurons each device holds, and how values and spikes pass between devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from jax_ops._arrays import MAX_AXIS, as_array, as_flag, as_size, check_range, is_float, is_traced
from jax_ops._bits.pack import WORD, pack_bits, unpack_bits
from jax_ops._parallel import shards
from jax_ops._parallel.matrix import ShardedCSR
from jax_ops._sparse.packed import PackedSpikes

# Keeps neurons without synapses from piling up on one device, to whose width all are padded.
_SYNAPSES_PER_NEURON = 8


@dataclass(frozen=True, init=False)
class Partition:
    """Gives each device along a mesh axis a range of neurons, padded to a common `width`.

    Args:
        loads: The cost of each neuron, which the ranges then share evenly. By default it is equal.

    Attributes:
        bounds: Where each range starts, and where the last ends. Cuts are at multiples of 32.

    >>> import jax_ops as jo
    >>> partition = Partition(jax.make_mesh((1,), ("neurons",)), "neurons", 2)
    >>> W = partition.split_matrix(jo.CSR.fromdense([[0.0, 2.0], [3.0, 0.0]]))
    >>> deliver = jax.shard_map(
    ...     lambda spikes, W: partition.exchange(spikes) @ W,
    ...     mesh=partition.mesh, in_specs=(partition.spec, W.specs), out_specs=partition.spec,
    ... )
    >>> partition.join(deliver(partition.split([True, False]), W)).tolist()
    [0.0, 2.0]
    """

    mesh: Mesh
    axis: str
    bounds: tuple[int, ...]

    def __init__(self, mesh: Mesh, axis: str, neurons: int, loads: ArrayLike | None = None) -> None:
        shards.check_mesh(mesh, axis)
        neurons, devices = as_size("neurons", neurons, 1, MAX_AXIS + 1 - WORD), mesh.shape[axis]
        if loads is None:
            starts = -(-neurons // WORD) * np.arange(devices + 1) // devices
        else:
            starts = _even_starts(_as_loads(loads, neurons), devices)
        bounds = tuple(min(int(cut) * WORD, neurons) for cut in starts)
        vars(self).update(mesh=mesh, axis=axis, bounds=bounds)

    @classmethod
    def balanced(cls, mesh: Mesh, axis: str, matrices: Sequence[Any]) -> Self:
        """Shares evenly the synapses of these matrices, whose columns are the same neurons."""
        if not isinstance(matrices, list | tuple) or not matrices:
            raise TypeError(f"matrices must be a list of at least one, got {matrices!r:.60}")
        hosted = map(partial(shards.on_host, "each of matrices"), matrices)
        loads = [np.bincount(W.indices, minlength=W.shape[1]) for W in hosted]
        if len(sizes := {len(each) for each in loads}) > 1:
            raise ValueError(f"matrices must have one number of columns, got {sorted(sizes)}")
        return cls(mesh, axis, len(loads[0]), sum(loads) + _SYNAPSES_PER_NEURON)

    @property
    def neurons(self) -> int:
        return self.bounds[-1]

    @property
    def width(self) -> int:
        """The neurons on each device, padding included."""
        return -(-max(end - start for start, end in pairwise(self.bounds)) // WORD) * WORD

    @property
    def spec(self) -> P:
        """For `shard_map`, of a vector from `split`."""
        return P(self.axis)

    def split(self, values: ArrayLike, fill: float = 0) -> jax.Array:
        """Concrete `[..., neurons]`, as `[..., devices * width]` sharded along its last axis."""
        given = as_array("values", values)
        if is_traced(given):
            raise TypeError("values must be concrete; split them outside jit and grad")
        if given.shape[-1:] != (self.neurons,):
            raise ValueError(f"values must have shape (..., {self.neurons}), got {given.shape}")
        whole = np.asarray(given)
        dtype = jax.dtypes.canonicalize_dtype(whole.dtype)
        if jnp.issubdtype(dtype, jnp.integer):
            check_range(
                "values", whole, np.iinfo(dtype).min, np.iinfo(dtype).max, f"must fit {dtype}"
            )

        def shard(device: int) -> np.ndarray:
            return shards.padded(
                whole[..., slice(*self.bounds[device : device + 2])].astype(dtype), self.width, fill
            )

        return shards.spread(shard, (*whole.shape[:-1], self.width), self.mesh, self.axis)

    def join(self, values: jax.Array) -> np.ndarray:
        """The inverse of `split`, on the host. Every process must call it."""
        if is_traced(values):
            raise TypeError("values must be concrete; join them outside jit and grad")
        if np.shape(values)[-1:] != (padded := (len(self.bounds) - 1) * self.width,):
            raise ValueError(f"values must have shape (..., {padded}), got {np.shape(values)}")
        return np.concatenate(self._unpadded(shards.fetched(values), 1), axis=-1)

    def split_matrix(self, W: Any | Callable[[int, int], Any]) -> ShardedCSR:
        """A matrix of any sources by these neurons, with only its own columns on each device.

        Args:
            W: A concrete `CSR`, `CSC` or SciPy matrix. Or a function from `start, stop` to a matrix
                of those columns, which a process calls only for its own devices.
        """
        return ShardedCSR._built(W, self.mesh, self.axis, self.bounds, self.width)

    def exchange(self, spikes: ArrayLike, *, packed: bool = False) -> Any:
        """Inside `shard_map`, from a device's `[..., width]` to everyone's `[..., neurons]`.

        They travel as bits, and padding is left out. Bools stay bools. Floats, as from `spike`,
        become 0 or 1 and pass on their derivative, which travels as floats.

        Args:
            packed: Whether to give `PackedSpikes`, which have no derivative.
        """
        spikes = as_array("spikes", spikes)
        if not (spikes.dtype == bool or is_float(spikes)):
            raise TypeError(f"spikes must be bools, or floats of 0 and 1, got dtype {spikes.dtype}")
        if spikes.shape[-1:] != (self.width,):
            raise ValueError(
                f"spikes must be one device's (..., {self.width}), inside shard_map, "
                f"got {spikes.shape}"
            )
        if as_flag("packed", packed):
            return PackedSpikes(self._gathered(pack_bits(spikes), WORD), self.neurons)
        return _exchange(self, jnp.asarray(spikes))

    def _gathered(self, own: jax.Array, neurons_per_value: int) -> jax.Array:
        padded = lax.all_gather(own, self.axis, axis=own.ndim - 1, tiled=True)
        return jnp.concatenate(self._unpadded(padded, neurons_per_value), axis=-1)

    def _unpadded(self, values: Any, neurons_per_value: int) -> list[Any]:
        """The runs of the last axis that are not padding."""
        runs: list[list[int]] = []
        for device, (start, end) in enumerate(pairwise(self.bounds)):
            first = device * self.width // neurons_per_value
            if not runs or runs[-1][1] != first:
                runs.append([first, first])
            runs[-1][1] -= (start - end) // neurons_per_value
        return [values[..., first:last] for first, last in runs]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _exchange(partition: Partition, spikes: jax.Array) -> jax.Array:
    words = partition._gathered(pack_bits(spikes), WORD)
    return unpack_bits(words, partition.neurons).astype(spikes.dtype)


@_exchange.defjvp
def _exchange_jvp(partition: Partition, primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    everyone = _exchange(partition, *primals)
    if not is_float(everyone):
        return everyone, np.zeros(everyone.shape, jax.dtypes.float0)
    return everyone, partition._gathered(tangents[0], 1)


def _as_loads(value: Any, neurons: int) -> np.ndarray:
    loads = as_array("loads", value)
    if is_traced(loads) or loads.shape != (neurons,):
        raise ValueError(f"loads must be concrete and of shape ({neurons},), got {loads.shape}")
    check_range("loads", loads, 0, 1e200, "must be finite and not negative")
    return np.asarray(loads, np.float64)


def _even_starts(loads: np.ndarray, devices: int) -> np.ndarray:
    """In words: the places that come nearest to equal shares."""
    before = np.cumsum(np.concatenate([[0], np.add.reduceat(loads, range(0, len(loads), WORD))]))
    shares = before[-1] * np.arange(1, devices) / devices
    inner = np.searchsorted((before[:-1] + before[1:]) / 2, shares)
    return np.concatenate([[0], inner, [len(before) - 1]])
