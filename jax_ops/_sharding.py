"""Runs an op on each device's share of a batch, where XLA would gather a custom call's operands.

A mesh's explicit axes show in an operand's type, so a `shard_map` is traced around the op. Its
automatic axes are known only while XLA compiles, which then calls back for the program of a shard.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ops._native import VERSION

# From operands to a list of results.
Function = Callable[..., list[jax.Array]]
# For each batch axis, the dimension at which an array has it.
Places = tuple[int | None, ...]
# For each batch axis, the mesh axes that it is split over.
Cuts = tuple[tuple[Any, ...], ...]


def _added(total: Callable[..., Any], results: list[jax.Array], *_: jax.Array) -> list[jax.Array]:
    return total(results)


@dataclass(frozen=True)
class Batch:
    """The axes along which an op's vectors are independent. Results that lack one are summed."""

    operands: tuple[Places, ...]
    results: tuple[Places, ...]
    # From a sum over devices, one device's results, and its operands, to the results of all.
    combine: Function = _added
    # Where the axes start in each operand and in the results, if another can be put before them.
    starts: tuple[tuple[int | None, ...], int] | None = None

    @classmethod
    def of(
        cls,
        rank: int,
        operands: Sequence[int | None],
        results: Sequence[int | None] = (0,),
        combine: Function = _added,
    ) -> "Batch":
        """`rank` adjacent axes, given where they start in each array. Later operands have none."""

        def places(starts: Sequence[int | None]) -> tuple[Places, ...]:
            return tuple((None,) * rank if i is None else (*range(i, i + rank),) for i in starts)

        starts = None if results[0] is None else (tuple(operands), results[0])
        return cls(places(operands), places(results), combine, starts)

    @property
    def rank(self) -> int:
        return len(self.results[0])

    def _found(self, operands: Sequence[Any], results: Sequence[Any], axis: int) -> Iterator[Any]:
        """Each array that has this batch axis, with its dimension."""
        pairs = (
            *zip(operands, self.operands, strict=False),
            *zip(results, self.results, strict=False),
        )
        return ((x, places[axis]) for x, places in pairs if places[axis] is not None)

    def cuts(
        self, operands: Sequence[Any], results: Sequence[Any], split_over: Callable[..., Any]
    ) -> Cuts:
        """Each batch axis is split as in the first array that splits it, over axes still free."""
        cuts: list[tuple[Any, ...]] = []
        for axis in range(self.rank):
            taken = {name for cut in cuts for name in cut}
            found = (
                split_over(x, dimension) for x, dimension in self._found(operands, results, axis)
            )
            cuts.append(next((cut for cut in found if cut and taken.isdisjoint(cut)), ()))
        return tuple(cuts)

    def specs(self, cuts: Cuts, operands: int) -> tuple[tuple[P, ...], list[P]]:
        def spec(places: Places) -> P:
            split = {i: cut for i, cut in zip(places, cuts, strict=True) if i is not None and cut}
            return P(*map(split.get, range(max(split, default=-1) + 1)))

        shared = [P()] * (operands - len(self.operands))
        return (*map(spec, self.operands), *shared), [*map(spec, self.results)]

    def on_shard(self, function: Function, cuts: Cuts, *operands: jax.Array) -> list[jax.Array]:
        results, pairs = function(*operands), zip(self.results[0], cuts, strict=True)
        summed = tuple(name for place, cut in pairs if place is None for name in cut)
        if not summed:
            return results
        return self.combine(partial(lax.psum, axis_name=summed), results, *operands)


def mesh_of(avals: Sequence[Any]) -> AbstractMesh | None:
    """The mesh of these types, if `jit` may spread them over several of its devices."""
    for mesh in (aval.sharding.mesh for aval in avals):
        if any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items()):
            return mesh
    return None


def _explicit_axes(aval: Any, dimension: int) -> tuple[Any, ...]:
    names = aval.sharding.spec[dimension] or ()
    return names if isinstance(names, tuple) else (names,)


def is_explicitly_split(aval: Any) -> bool:
    return any(names is not None for names in aval.sharding.spec)


def over_explicit_axes(function: Function, batch: Batch, *operands: jax.Array) -> list[jax.Array]:
    """Operands that are split along other axes than the batch's are gathered."""
    avals = [jax.typeof(x) for x in operands]
    mesh = next(aval.sharding.mesh for aval in avals if is_explicitly_split(aval))
    cuts = batch.cuts(avals, [], _explicit_axes)
    in_specs, out_specs = batch.specs(cuts, len(operands))
    shardings = [NamedSharding(mesh, spec) for spec in in_specs]

    # XLA crashes on an empty operand of a `shard_map`, so those are made inside it.
    def on_shard(*shards: jax.Array | None) -> list[jax.Array]:
        given = (
            jnp.zeros(sharding.shard_shape(aval.shape), aval.dtype) if x is None else x
            for x, aval, sharding in zip(shards, avals, shardings, strict=True)
        )
        return batch.on_shard(function, cuts, *given)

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
