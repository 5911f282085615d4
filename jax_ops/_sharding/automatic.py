"""Automatic mesh axes are known only to XLA, which calls back for the program of a shard."""

import hashlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from jax_ops._jax import custom_partitioning, is_exporting, lower_on_mesh, partitioned_devices
from jax_ops._native import RELEASE
from jax_ops._sharding.batch import Batch, Function, Places, mesh_of


def lower_over_automatic_axes(
    function: Function, batch: Batch, context: Any, *values: Any
) -> Sequence[Any] | None:
    """Lowers `function` as a call that XLA can partition. None where that does not apply."""
    avals, typed = context.avals_in, mesh_of(context.avals_in)
    # An exported program cannot call back.
    if not batch.rank or (typed and not typed.auto_axes) or is_exporting(context):
        return None
    if not (count := len(partitioned_devices(context))):
        return None
    sizes = typed.axis_sizes if typed and typed.size == count else _prime_factors(count)
    mesh = AbstractMesh(sizes, tuple(f"axis{i}" for i in range(len(sizes))))
    # The call holds only a pointer, which JAX may leave out of the compilation cache's key.
    program = f"{RELEASE} {jax.make_jaxpr(function)(*avals)}"
    digest = hashlib.sha256(program.encode()).hexdigest()
    call = _partitioned(function, batch, avals, context.avals_out)
    return lower_on_mesh(call, mesh, digest, context, *values)


def _prime_factors(count: int) -> tuple[int, ...]:
    least = next(factor for factor in range(2, count + 1) if count % factor == 0)
    return (count,) if least == count else (least, *_prime_factors(count // least))


def _partitioned(
    function: Function, batch: Batch, operands: Sequence[Any], results: Sequence[Any]
) -> Function:
    def partition(mesh: Any, given: Sequence[Any], wanted: Sequence[Any]) -> tuple[Any, ...]:
        wanted = [x for x in wanted if x.sharding is not None]
        mesh_axes = batch.mesh_axes(given, wanted, partial(_automatic_axes, mesh))
        specs = batch.specs(mesh_axes, len(given))
        ins, outs = jax.tree.map(partial(NamedSharding, mesh), specs)

        def on_shard(*shards: jax.Array) -> list[jax.Array]:
            # Under the caller's mesh, JAX would add constraints that it is too late to apply.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return batch.on_shard(function, mesh_axes, *shards)

        return mesh, on_shard, outs, ins

    def factors(avals: Sequence[Any], places: Sequence[Places], prefix: str) -> str:
        def of_array(i: int, aval: Any) -> str:
            own = places[i] if i < len(places) else ()
            names = (
                f"b{own.index(d)}" if d in own else f"{prefix}{i}_{d}" for d in range(aval.ndim)
            )
            return " ".join(names)

        return ", ".join(of_array(i, aval) for i, aval in enumerate(avals))

    # On several devices, this function gives only the types of the results.
    call = custom_partitioning(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in results])
    call.def_partition(
        partition,
        infer_sharding_from_operands=lambda *types: partition(*types)[2],
        decode_shardings=False,
        sharding_rule=(
            f"{factors(operands, batch.operands, 'x')} -> {factors(results, batch.results, 'y')}"
        ),
    )
    return call


def _automatic_axes(mesh: Any, array: Any, dimension: int) -> tuple[Any, ...]:
    """The mesh axes that split a dimension. None does if it is padded, or on another mesh."""
    try:
        size = array.sharding.shard_shape(array.shape)[dimension]
    except ValueError:
        return ()
    indices = array.sharding.devices_indices_map(array.shape)
    starts = [indices[device][dimension].start or 0 for device in mesh.devices.flat]
    shards = np.reshape(starts, mesh.devices.shape) // max(size, 1)
    strides = {
        name: shards.take(1, i).flat[0]
        for i, name in enumerate(mesh.axis_names)
        if shards.shape[i] > 1
    }
    names = tuple(sorted(filter(strides.get, strides), key=lambda name: -strides[name]))
    is_whole = math.prod(mesh.shape[name] for name in names) * size == array.shape[dimension]
    return names if is_whole else ()
