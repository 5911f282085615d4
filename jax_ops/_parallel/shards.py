"""Cuts arrays and matrices on the host, and puts each part straight on its device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ops._arrays import is_concrete
from jax_ops._jax import multihost_utils
from jax_ops._sparse.matrix import CSC, CSR
from jax_ops._sparse.structure import Shape, checked


class HostMatrix(NamedTuple):
    """Compressed rows. A shared weight has no axis."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    shape: Shape

    def columns(self, start: int, stop: int) -> "HostMatrix":
        kept = np.flatnonzero((self.indices >= start) & (self.indices < stop))
        data, indptr = (
            self.data[kept] if self.data.ndim else self.data,
            np.searchsorted(kept, self.indptr),
        )
        return HostMatrix(data, self.indices[kept] - start, indptr, (self.shape[0], stop - start))


def check_mesh(mesh: Any, axis: Any) -> None:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    if axis not in mesh.axis_names:
        raise ValueError(f"axis must be one of the mesh's {mesh.axis_names}, got {axis!r}")


def in_host_memory() -> AbstractContextManager[Any]:
    """Has JAX make new arrays there, and not on an accelerator."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:  # JAX_PLATFORMS leaves it out.
        return nullcontext()


def on_host(name: str, W: Any) -> HostMatrix:
    import scipy.sparse

    with in_host_memory():
        W = CSR.from_scipy_sparse(W) if scipy.sparse.issparse(W) else W
        if not isinstance(W, CSR | CSC):
            raise TypeError(
                f"{name} must be a CSR, a CSC or a SciPy matrix, got {type(W).__name__}"
            )
        if not all(map(is_concrete, (W.data, W.indices, W.indptr))):
            raise TypeError(f"{name} must be concrete; split it outside jit and grad")
        W = W.tocsr() if isinstance(W, CSC) else W
        data, indices, indptr = map(np.asarray, checked(W.data, W.indices, W.indptr, W.shape))
    return HostMatrix(
        data if data.shape == indices.shape else data.reshape(()), indices, indptr, W.shape
    )


def padded(values: np.ndarray, length: int, fill: Any) -> np.ndarray:
    ends = [(0, 0)] * (values.ndim - 1) + [(0, length - values.shape[-1])]
    return np.pad(values, ends, constant_values=fill)


def local_places(mesh: Mesh, axis: str) -> list[int]:
    """The places along `axis` at which this process has a device."""
    devices = np.moveaxis(mesh.devices, mesh.axis_names.index(axis), 0).reshape(
        mesh.shape[axis], -1
    )
    return [i for i, row in enumerate(devices) if not set(row).isdisjoint(mesh.local_devices)]


def spread(
    shard: Callable[[int], np.ndarray], shape: tuple[int, ...], mesh: Mesh, axis: str
) -> jax.Array:
    """Joins along their last axis the arrays of this shape that `shard` gives for each place."""

    def at_index(index: Any) -> np.ndarray:
        return shard((index[-1].start or 0) // shape[-1])

    sharding = NamedSharding(mesh, P(*[None] * (len(shape) - 1), axis))
    whole = (*shape[:-1], shape[-1] * mesh.shape[axis])
    return jax.make_array_from_callback(whole, sharding, at_index)


def fetched(values: Any) -> np.ndarray:
    if isinstance(values, jax.Array) and not values.is_fully_addressable:
        return multihost_utils.process_allgather(values, tiled=True)
    return np.asarray(values)


def from_every_process(numbers: list[int], mesh: Mesh) -> np.ndarray:
    """A row for each."""
    if not mesh.is_multi_process:
        return np.array([numbers])
    halves = np.array(numbers, np.int64).view(np.uint32)  # JAX may have no 64-bit types.
    return np.ascontiguousarray(multihost_utils.process_allgather(halves)).view(np.int64)
