"""Explicit mesh axes show in an operand's type, so a `shard_map` is traced around the op."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ops._sharding.batch import Batch, Function


def _explicit_axes(aval: Any, dimension: int) -> tuple[Any, ...]:
    names = aval.sharding.spec[dimension] or ()
    return names if isinstance(names, tuple) else (names,)


def is_explicitly_split(aval: Any) -> bool:
    return any(names is not None for names in aval.sharding.spec)


def over_explicit_axes(function: Function, batch: Batch, *operands: jax.Array) -> list[jax.Array]:
    """Operands that are split along other axes than the batch's are gathered."""
    avals = [jax.typeof(x) for x in operands]
    mesh = next(aval.sharding.mesh for aval in avals if is_explicitly_split(aval))
    mesh_axes = batch.mesh_axes(avals, [], _explicit_axes)
    in_specs, out_specs = batch.specs(mesh_axes, len(operands))
    shardings = [NamedSharding(mesh, spec) for spec in in_specs]

    # XLA crashes on an empty operand of a `shard_map`, so those are made inside it.
    def on_shard(*shards: jax.Array | None) -> list[jax.Array]:
        given = (
            jnp.zeros(sharding.shard_shape(aval.shape), aval.dtype) if x is None else x
            for x, aval, sharding in zip(shards, avals, shardings, strict=True)
        )
        return batch.on_shard(function, mesh_axes, *given)

    names = set(mesh.explicit_axes)
    mapped = jax.shard_map(
        on_shard, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=names
    )
    pairs = zip(operands, shardings, strict=True)
    try:
        return mapped(*(jax.sharding.reshard(x, place) if x.size else None for x, place in pairs))
    except ValueError as error:
        if "subset of mesh.axis_names" not in str(error):
            raise
    # jax 0.9 refuses a `shard_map` over an axis that `vmap` maps.
    out_sharding = [NamedSharding(mesh, spec) for spec in out_specs]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=out_sharding)(*operands)


def broadcast_beside(
    x: jax.Array, shape: tuple[int, ...], other: jax.Array, rank: int
) -> jax.Array:
    """Split along its first `rank` axes as `other` is, so that its gradient is not gathered."""
    if x.shape == shape or not is_explicitly_split(aval := jax.typeof(other)):
        return jnp.broadcast_to(x, shape)
    own = jax.typeof(jnp.broadcast_to(x, shape)).sharding.spec
    sharding = aval.sharding.update(spec=P(*aval.sharding.spec[:rank], *own[rank:]))
    return jnp.broadcast_to(x, shape, out_sharding=sharding)


def split_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """With their first axes split in one way, as `vmap` demands on explicit mesh axes."""
    avals = [jax.typeof(x) for x in arrays]
    if not (split := [aval.sharding for aval in avals if _explicit_axes(aval, 0)]):
        return list(arrays)
    wanted = split[0].update(spec=P(split[0].spec[0]))
    pairs = zip(arrays, avals, strict=True)
    return [
        x if aval.sharding.spec[0] == wanted.spec[0] else jax.sharding.reshard(x, wanted)
        for x, aval in pairs
    ]


def explicit_sharding(x: jax.Array) -> NamedSharding | None:
    """Its sharding, as the `out_sharding` that indexing demands on a mesh with explicit axes."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None
