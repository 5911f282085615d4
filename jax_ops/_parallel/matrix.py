"""A matrix whose columns are spread over a mesh axis."""

import zlib
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from jax_ops._arrays import as_array, is_traced
from jax_ops._jax import eagerly
from jax_ops._parallel import shards
from jax_ops._parallel.shards import HostMatrix
from jax_ops._sparse.matrix import CSR
from jax_ops._sparse.multiply import Matrix, Operator
from jax_ops._sparse.structure import offset_dtype, weights_to_jax


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class ShardedCSR(Matrix):
    """What `Partition.split_matrix` returns: a pytree, to pass to `shard_map` with its `specs`.

    Inside, `spikes @ W` and `accumulate` take everyone's spikes, and give the device's own neurons.
    """

    __module__ = "jax_ops.parallel"
    _densifier = "to_scipy_sparse().toarray()"
    # The leaves of each device's CSR, end to end. Padding lies past `indptr[-1]`, in no row.
    _parts: Any
    _mesh: Mesh = field(metadata={"static": True})
    _axis: str = field(metadata={"static": True})
    _bounds: tuple[int, ...] = field(metadata={"static": True})

    @classmethod
    def _built(cls, W: Any, mesh: Mesh, axis: str, bounds: tuple[int, ...], width: int) -> Self:
        parts = _local_parts(W, bounds, shards.local_places(mesh, axis))
        first = next(iter(parts.values()))
        entries = _longest(list(parts.values()), mesh)

        def spread(name: str, length: int, fill: int, dtype: Any) -> jax.Array:
            def shard(place: int) -> np.ndarray:
                return shards.padded(getattr(parts[place], name).astype(dtype), length, fill)

            return shards.spread(shard, (length,), mesh, axis)

        if first.data.ndim:
            data = spread("data", entries, 0, first.data.dtype)
        else:
            data = jax.make_array_from_callback((), NamedSharding(mesh, P()), lambda _: first.data)
        indices = spread("indices", entries, width, np.int32)
        indptr = spread("indptr", first.shape[0] + 1, 0, offset_dtype(entries))
        return cls(
            CSR._unchecked((first.shape[0], width), data, indices, indptr), mesh, axis, bounds
        )

    @property
    def shape(self) -> tuple[int, int]:
        """Of the whole matrix, without padding."""
        return self._parts.shape[0], self._bounds[-1]

    @property
    def data(self) -> jax.Array:
        """One shared weight, or each device's weights and their padding, which has no gradient."""
        return self._parts.data

    @property
    def specs(self) -> Self:
        """For `in_specs` and `out_specs`."""
        return jax.tree.map(lambda leaf: P(self._axis) if np.ndim(leaf) else P(), self)

    @property
    def local(self) -> CSR:
        """Inside `shard_map`: this device's columns, for any function that takes a `CSR`."""
        if np.shape(self._parts.indptr) != (self.shape[0] + 1,):
            raise ValueError("a ShardedCSR works only inside shard_map, with in_specs of W.specs")
        return self._parts

    def with_data(self, data: ArrayLike) -> Self:
        """The same structure with other weights: in the order of `self.data`, or one scalar."""
        data = as_array("data", data)
        if data.shape not in (shapes := ((), self._parts.indices.shape)):
            raise ValueError(
                f"data must have shape {shapes[1]}, or () for one weight, got {data.shape}"
            )
        children = weights_to_jax(data), *self._parts._children[1:]
        return replace(self, _parts=CSR._unchecked(self._parts.shape, *children))

    def prepare(self, deterministic: bool = False, *, only: str | None = None) -> Self:
        """Has each device prepare its own columns, as `CSR.prepare` does."""

        def on_device(W: Self) -> Self:
            return replace(W, _parts=W.local.prepare(deterministic, only=only))

        def of_one(leaf: jax.Array) -> jax.ShapeDtypeStruct:
            shape = (len(leaf) // (len(self._bounds) - 1), *leaf.shape[1:]) if leaf.ndim else ()
            return jax.ShapeDtypeStruct(shape, leaf.dtype)

        specs = jax.eval_shape(on_device, jax.tree.map(of_one, self)).specs
        prepared = jax.jit(
            jax.shard_map(on_device, mesh=self._mesh, in_specs=(self.specs,), out_specs=specs)
        )(self)
        # Only now can it be seen whether the rows are sorted.
        *arrays, index = prepared._parts._children
        if index.has_unsorted_rows and not is_traced(index.cuts):
            with eagerly():
                index = replace(index, has_unsorted_rows=bool(index.cuts.min() < 0))
        return replace(prepared, _parts=CSR._unchecked(self._parts.shape, *arrays, index))

    def to_scipy_sparse(self) -> Any:
        """The whole matrix on the host, to read or to save. Every process must call it."""
        import scipy.sparse

        if any(map(is_traced, jax.tree.leaves(self))):
            raise TypeError("to_scipy_sparse needs a concrete matrix; call it outside jit and grad")
        data, indices, indptr = map(shards.fetched, self._parts._children[:3])
        data, indices, indptr = (
            x.reshape(len(self._bounds) - 1, -1)
            for x in (np.broadcast_to(data, indices.shape), indices, indptr)
        )
        blocks = []
        with shards.in_host_memory():
            for i, (start, stop) in enumerate(pairwise(self._bounds)):
                arrays = data[i, : indptr[i, -1]], indices[i, : indptr[i, -1]], indptr[i]
                blocks.append(CSR(arrays, shape=(self.shape[0], stop - start)).to_scipy_sparse())
        return scipy.sparse.hstack(blocks, format="csr")

    def _operator(self, on_right: bool) -> Operator:
        if on_right:
            raise TypeError(
                "a ShardedCSR takes spikes on its left; W.local @ s is one device's term"
            )
        return self.local._operator(on_right)

    def __reduce__(self) -> Any:
        raise TypeError("a ShardedCSR is tied to its devices; save its to_scipy_sparse() instead")

    def __repr__(self) -> str:
        return f"ShardedCSR(shape={self.shape}, axis={self._axis!r}, bounds={self._bounds})"


def _local_parts(W: Any, bounds: tuple[int, ...], places: list[int]) -> dict[int, HostMatrix]:
    if not callable(W):
        whole = shards.on_host("W", W)
        if whole.shape[1] != bounds[-1]:
            raise ValueError(f"W must have {bounds[-1]} columns, got shape {whole.shape}")
        return {i: whole.columns(*bounds[i : i + 2]) for i in places}
    parts = {}
    for i in places:
        start, stop = bounds[i : i + 2]
        with shards.in_host_memory():
            parts[i] = shards.on_host(name := f"W({start}, {stop})", W(start, stop))
        if parts[i].shape[1] != stop - start:
            raise ValueError(f"{name} must have {stop - start} columns, got shape {parts[i].shape}")
    return parts


def _longest(parts: list[HostMatrix], mesh: Mesh) -> int:
    """The most entries on any device, once all processes have found that their parts agree."""
    kinds = [
        zlib.crc32(repr((W.shape[0], W.data.dtype, W.data.ndim or W.data.tobytes())).encode())
        for W in parts
    ]
    # Of one entry, the weight would pass for a shared one.
    found = shards.from_every_process(
        [min(kinds), max(kinds), max(2, *(len(W.indices) for W in parts))], mesh
    )
    if np.ptp(found[:, :2]):
        raise ValueError(
            "the parts of W must have the same rows and dtype, and all have a weight for each "
            "entry or all share the same one"
        )
    return int(found[:, 2].max())
