"""An op's rules with its parameters filled in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._jax import Rule
from jax_ops._rules import Axes, aval_like, mapped_first, stacked
from jax_ops._sharding.batch import Batch


@dataclass(frozen=True)
class Bound:
    """Results always come as lists."""

    op: Any  # A `_primitive.Op`.
    params: tuple[tuple[str, Any], ...]

    def _apply(self, rule: Rule | None, *args: Any) -> Any:
        return rule(*args, **dict(self.params)) if rule else None

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        return self.op.listed(self._apply(self.op, *operands))

    def abstract(self, avals: Sequence[Any]) -> list[Any]:
        return self.op.listed(self._apply(self.op.abstract, *avals))

    def split(self, avals: Sequence[Any]) -> Batch:
        batch = self._apply(self.op.split, *avals)
        return batch or Batch.of(0, [], [None] * len(self.abstract(avals)))

    def jvp(self, operands: Any, tangents: Any, results: list[jax.Array]) -> list[Any]:
        tangent = self._apply(self.op.jvp, operands, tangents, self.op.unlisted(results))
        return [None] * len(results) if tangent is None else self.op.listed(tangent)

    def transpose(self, cotangents: list[jax.Array], operands: Sequence[Any]) -> list[Any]:
        return list(self._apply(self.op.transpose, self.op.unlisted(cotangents), *operands))

    def batch(self, operands: Sequence[jax.Array], axes: Axes) -> tuple[list[Any], int] | None:
        if self.op.batch:
            batched = self._apply(self.op.batch, operands, axes)
            return batched and (self.op.listed(batched[0]), batched[1])
        given = mapped_first(operands, axes)
        split = self.split(of_one([*map(jax.typeof, given)], axes))
        if split.starts is None:
            return None
        starts, start_in_results = split.starts
        own = {i: start for i, start in enumerate(starts) if start is not None}
        if any(axis is not None and i not in own for i, axis in enumerate(axes)):
            return None
        for i, x in zip(
            own, stacked([operands[i] for i in own], [axes[i] for i in own]), strict=True
        ):
            given[i] = jnp.moveaxis(x, 0, own[i])
        return self(*given), start_in_results

    def mapped(self, platform: str, operands: Sequence[jax.Array], axes: Axes) -> list[Any] | None:
        result = self._apply(self.op.mapped, platform, operands, axes)
        return None if result is None else self.op.listed(result)

    def join(self, operands: Sequence[jax.Array], axes: Axes) -> list[jax.Array] | None:
        joined = self._apply(self.op.join, operands, axes)
        return None if joined is None else self.op.listed(joined)


def of_one(avals: Sequence[Any], axes: Axes) -> list[Any]:
    """The avals of one element of a mapped axis, which comes first."""
    pairs = zip(avals, axes, strict=True)
    return [x if axis is None else aval_like(x, x.shape[1:], x.dtype) for x, axis in pairs]
