"""What the rules of all ops share."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._jax import Rule, varying_axes
from jax_ops._sharding.explicit import broadcast_beside, split_alike

Axes = Sequence[int | None]


def mapped_first(operands: Sequence[jax.Array], axes: Axes) -> list[jax.Array]:
    pairs = zip(operands, axes, strict=True)
    return [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]


def lost_derivative(*_: Any, **__: Any) -> Any:
    """The JVP rule of an op that is only ever called under a `custom_jvp`."""
    raise NotImplementedError(
        "before jax 0.12, lax.scan loses custom derivatives when it is differentiated twice, and "
        "so do the chunks of a long jo.scan or run. Upgrade jax, or call jo.scan outside any "
        "lax.scan and with checkpoint=None"
    )


def aval_like(aval: Any, shape: Sequence[int], dtype: Any) -> Any:
    """An aval of any rank that varies over the same mesh axes as `aval`."""
    whole = aval.sharding.update(spec=jax.sharding.PartitionSpec())
    return aval.update(shape=tuple(shape), dtype=np.dtype(dtype), weak_type=False, sharding=whole)


def stacked(operands: Sequence[jax.Array], axes: Axes) -> list[jax.Array]:
    """Each with the mapped axis first, and repeated along it if it has none."""
    pairs = list(zip(mapped_first(operands, axes), axes, strict=True))
    mapped = next(x for x, axis in pairs if axis is not None)
    return [
        broadcast_beside(x, (len(mapped), *x.shape), mapped, 1) if axis is None else x
        for x, axis in pairs
    ]


def over_batch(function: Rule, arrays: Sequence[jax.Array], ranks: Sequence[int]) -> Any:
    """Maps over the axes before each array's last `rank`. One that broadcasts is not copied."""
    batches = [x.shape[: x.ndim - rank] for x, rank in zip(arrays, ranks, strict=True)]
    if not (batch := np.broadcast_shapes(*batches)):
        return function(*arrays)
    leading = {i: x for i, x in enumerate(arrays) if len(batches[i]) == len(batch)}
    mapped = {i: x for i, x in leading.items() if len(x) == batch[0]}
    shared = {i: x[0] if i in leading else x for i, x in enumerate(arrays) if i not in mapped}

    def one(*slices: jax.Array) -> Any:
        every = shared | dict(zip(mapped, slices, strict=True))
        return over_batch(function, [every[i] for i in range(len(arrays))], ranks)

    return jax.vmap(one)(*split_alike([*mapped.values()]))


def total(terms: Iterable[jax.Array | None]) -> jax.Array | None:
    """The sum of tangents, where None is zero."""
    nonzero = [term for term in terms if term is not None]
    return sum(nonzero[1:], start=nonzero[0]) if nonzero else None


def vary_together(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, makes all vary over the same axes; transposed, that sums gradients."""
    varying = [varying_axes(jax.typeof(x)) for x in operands]
    common = frozenset().union(*varying)
    return [
        x if axes == common else lax.pcast(x, tuple(sorted(common - axes, key=str)), to="varying")
        for x, axes in zip(operands, varying, strict=True)
    ]
