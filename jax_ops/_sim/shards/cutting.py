"""Cuts projections by target on the host, and puts each part straight on its device."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ops._arrays import MAX_AXIS, as_size, is_float
from jax_ops._parallel import shards
from jax_ops._sim.model.circuit import Circuit, as_parts
from jax_ops._sim.model.population import Group
from jax_ops._sim.model.projection import (
    MAX_DELAY_STEPS,
    Projection,
    delays_of,
    least_delay,
    structure_of,
)
from jax_ops._sim.shards.ranges import Ranges
from jax_ops._sparse.matrix import CSR
from jax_ops._synapse.low_rank import LowRank

Connect = Callable[[Group], Sequence[Projection]]
# Of a projection: "indptr", "indices", and whatever else differs by entry, padded to one length.
Part = dict[str, Any]
# For a plastic one, each entry's place in `W.data`. That of padding is past the last.
POSITIONS = "positions"
_PARAMETER = "rule/"


class Cuts(NamedTuple):
    # With no entries, but the same longest delays.
    outlines: list[Projection]
    parts: list[Part]
    # Of each projection.
    entries: list[int]
    least_delay: int


def cut(network: Circuit, ranges: Ranges, connect: Connect | None) -> Cuts:
    places = shards.local_places(ranges.mesh, ranges.axis)
    if not places:
        raise ValueError("the mesh has no device of this process")
    with shards.in_host_memory():
        found: list[Any] = [
            _spread(network, ranges, dict.fromkeys(places, _stored(each)), False)
            for each in network.projections
        ]
        for population in network.populations if connect else ():
            built = {
                place: _built(network, ranges, connect, population[:], place) for place in places
            }
            _check_alike(list(built.values()), ranges)
            for versions in zip(*built.values(), strict=True):
                found.append(
                    _spread(network, ranges, dict(zip(places, versions, strict=True)), True)
                )
    outlines, parts, entries, delays = (list[Any](x[k] for x in found) for k in range(4))
    return Cuts(outlines, parts, entries, min(delays, default=MAX_DELAY_STEPS))


def _stored(projection: Projection) -> Projection:
    is_low_rank = isinstance(projection.W, LowRank)
    return projection._changed(W=projection.W.tocsr()) if is_low_rank else projection


def _built(
    network: Circuit, ranges: Ranges, connect: Any, cells: Group, place: int
) -> list[Projection]:
    """A device with only padding asks for the last neuron, and keeps none of its entries."""
    width = ranges.width(cells.size)
    own = cells[min(place * width, cells.size - 1) : (place + 1) * width]
    projections = as_parts("what connect returns", connect(own), Projection, "a Projection")
    for each in projections:
        target = each.target
        if (
            target.population != own.population
            or target.start < own.start
            or target.stop > own.stop
        ):
            raise ValueError(f"connect was given {own}, but returned a projection onto {target}")
        if structure_of(each) is None:
            raise TypeError("connect must return stored matrices; give a Procedural's tocsr()")
    network.replace(projections=projections)  # For its checks.
    return list(map(_stored, projections))


def _check_alike(versions: list[list[Projection]], ranges: Ranges) -> None:
    def described(x: Projection) -> tuple[Any, ...]:
        rule = x.plasticity and (jax.tree.map(float, x.plasticity._shared()), x.frozen)
        return vars(x.source), x.synapse, x.name, x.interpolate, delays_of(x)[0], rule

    digests = [zlib.crc32(repr(list(map(described, own))).encode()) for own in versions]
    if np.ptp(shards.from_every_process([min(digests), max(digests)], ranges.mesh)):
        raise ValueError(
            "connect must return the same projections for every range of a population, with the "
            "same sources and rules, and differ only in their targets, entries and delays"
        )


def _values(projection: Projection, dtype: np.dtype) -> dict[str, np.ndarray]:
    (name, delays, _), rule, data = delays_of(projection), projection.plasticity, projection.W.data
    parameters = rule._bare()._parameters().items() if rule else ()
    values = {"data": data if is_float(data) else data.astype(dtype), name: delays}
    values |= {_PARAMETER + key: x for key, x in parameters if np.ndim(x)}
    return {key: np.asarray(x) for key, x in values.items()}


def _part(projection: Projection, values: dict[str, np.ndarray], first: int, width: int) -> Part:
    """Its rows are the range of its sources, in order."""
    W, source, target = shards.on_host("W", projection.W), projection.source, projection.target
    columns = target.ids[W.indices] - first
    kept = np.flatnonzero((columns >= 0) & (columns < width))
    indptr = np.searchsorted(kept, W.indptr)
    if source._chosen:
        rows = np.repeat(source.ids - source.start, np.diff(indptr))
        kept = kept[np.argsort(rows, kind="stable")]
        indptr = np.r_[0, np.cumsum(np.bincount(rows, minlength=source._span))]
    part = {key: np.broadcast_to(x, columns.shape)[kept] for key, x in values.items()}
    part |= {POSITIONS: kept.astype(np.int32)} if projection.plasticity else {}
    return part | {"indptr": indptr.astype(np.int32), "indices": columns[kept]}


def _spread(
    network: Circuit, ranges: Ranges, versions: dict[int, Projection], is_built: bool
) -> tuple[Projection, Part, int, int]:
    """One projection's items of `Cuts`."""
    first = next(iter(versions.values()))
    least = min(least_delay(x, network.dt) or 1 for x in set(versions.values()))
    if structure_of(first) is None:
        return first, {}, first.W.nnz, least
    width, parts, longest = ranges.width(network.population_of(first.target).size), {}, 0.0
    name, counts = delays_of(first)[0], [0] * ranges.devices
    for place, projection in versions.items():
        values = _values(projection, network.dtype)
        longest = max(longest, float(values[name].max(initial=0)))
        differing = {key: x for key, x in values.items() if is_built or x.ndim}
        parts[place] = _part(projection, differing, place * width, width)
        counts[place] = len(parts[place]["indices"])

    # Positive floats are in the order of their bits.
    told = [int(np.float64(longest).view(np.int64)), -least, *counts]
    bits, negated, *counts = shards.from_every_process(told, ranges.mesh).max(0).tolist()
    longest, length = float(np.int64(bits).view(np.float64)), max(*counts, 2)
    entries = as_size(
        f"the entries of {first.name}", sum(counts), 0, MAX_AXIS if first.plasticity else 2**62
    )
    types = {key: x.dtype for key, x in next(iter(parts.values())).items()}
    if is_built:
        types |= dict.fromkeys(types.keys() - {"indptr", "indices", POSITIONS}, network.dtype)
        types[name] = np.min_scalar_type(int(longest)) if name == "delay_steps" else types[name]

    def spread(key: str) -> jax.Array:
        size = first.source._span + 1 if key == "indptr" else length

        def shard(place: int) -> np.ndarray:
            own = parts[place][key] + (sum(counts[:place]) if is_built and key == POSITIONS else 0)
            fill = entries if key == POSITIONS else own[0] if len(own) else 0
            return shards.padded(own.astype(types[key]), size, fill)

        return shards.spread(shard, (size,), ranges.mesh, ranges.axis)

    return _outline(first, width, longest), {key: spread(key) for key in types}, entries, -negated


def _outline(projection: Projection, width: int, longest: float) -> Projection:
    source, rule, data = projection.source, projection.plasticity, np.asarray(projection.W.data)
    arrays = (
        data[:0] if data.ndim else data,
        np.zeros(0, np.int32),
        np.zeros(source._span + 1, np.int32),
    )
    outline = projection._changed(
        source=Group(source.population, source.start, source.stop),
        target=Group(projection.target.population, 0, width),
        W=CSR(arrays, shape=(source._span, width)),
        plasticity=rule
        and jax.tree.map(lambda x: np.asarray(x)[:0] if np.ndim(x) else x, rule._bare()),
    )
    if projection.delay is None:
        return outline._changed(delay_steps=max(int(longest), 1))
    return outline._changed(
        delay=longest or None, interpolate=bool(longest) and outline.interpolate
    )


def with_part(outline: Projection, part: Part) -> Projection:
    """One device's projection."""
    if not part:
        return outline
    W = CSR._unchecked(
        outline.W.shape, part.get("data", outline.W.data), part["indices"], part["indptr"]
    )
    own = {key.removeprefix(_PARAMETER): x for key, x in part.items() if key.startswith(_PARAMETER)}
    delays = {key: part[key] for key in ("delay", "delay_steps") if key in part}
    rule = outline.plasticity and outline.plasticity._changed(**own)
    return outline._changed(W=W, plasticity=rule, **delays)
