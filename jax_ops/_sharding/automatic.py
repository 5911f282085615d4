"""Automatic mesh axes are known only to XLA, which calls back for the program of a shard."""

import hashlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

from jax_ops._native import VERSION
from jax_ops._sharding.batch import Batch, Function, Places, mesh_of


def lower_over_automatic_axes(
    function: Function, batch: Batch, context: Any, *values: Any
) -> Sequence[Any] | None:
    """Lowers `function` as a call that XLA can partition. None where that does not apply."""
    module, avals = context.module_context, context.avals_in
    if not isinstance(module.axis_context, mlir.ShardingContext) or not batch.rank:
        return None
    count, typed = module.axis_context.num_devices, mesh_of(avals)
    # An exported program cannot call back.
    if count == 1 or (typed and not typed.auto_axes) or module.lowering_parameters.for_export:
        return None
    if len(devices := tuple(module.get_backend().devices()[:count])) < count:
        return None
    # JAX gives a rule no mesh, but shardings go by position, so any devices can stand in.
    sizes = typed.axis_sizes if typed and typed.size == count else _prime_factors(count)
    mesh = AbstractMesh(sizes, tuple(f"axis{i}" for i in range(len(sizes))))
    module = module.replace(axis_context=mlir.ShardingContext(count, devices, mesh))
    call = mlir.lower_fun(_partitioned(function, batch, avals, context.avals_out))
    results = call(context.replace(module_context=module), *values)
    # The call holds only a pointer, which JAX may leave out of the compilation cache's key.
    program = f"{VERSION} {jax.make_jaxpr(function)(*avals)}"
    digest = hashlib.sha256(program.encode()).hexdigest()
    results[0].owner.attributes["jax_ops.program"] = mlir.ir.StringAttr.get(digest)
    return results


def _prime_factors(count: int) -> tuple[int, ...]:
    least = next(factor for factor in range(2, count + 1) if count % factor == 0)
    return (count,) if least == count else (least, *_prime_factors(count // least))


def _partitioned(
    function: Function, batch: Batch, operands: Sequence[Any], results: Sequence[Any]
) -> Function:
    def partition(mesh: Any, given: Sequence[Any], wanted: Sequence[Any]) -> tuple[Any, ...]:
        wanted = [x for x in wanted if x.sharding is not None]
        cuts = batch.cuts(given, wanted, partial(_automatic_axes, mesh))
        specs = batch.specs(cuts, len(given))
        ins, outs = jax.tree.map(partial(NamedSharding, mesh), specs)

        def on_shard(*shards: jax.Array) -> list[jax.Array]:
            # Under the caller's mesh, JAX would add constraints that it is too late to apply.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return batch.on_shard(function, cuts, *shards)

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
