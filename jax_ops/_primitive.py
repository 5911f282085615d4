"""Turns an op's kernels and rules into a JAX primitive."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_ops import _mapped
from jax_ops._rules import Axes, Rule, mapped_first, stacked, vary_together
from jax_ops._sharding.automatic import lower_over_automatic_axes
from jax_ops._sharding.batch import Batch, mesh_of
from jax_ops._sharding.explicit import is_explicitly_split, over_explicit_axes

_NATIVE_PLATFORMS = "cpu", "cuda"
# A cached rule sees no program around it. JAX calls this option temporary.
_IN_CONTEXT: dict[str, Any] = (
    {"cacheable": False}
    if "cacheable" in inspect.signature(mlir.register_lowering).parameters
    else {}
)


@dataclass(eq=False, repr=False)
class Op:
    """A primitive. Every rule also receives the op's keyword parameters.

    Args:
        abstract: `(*avals)` to the result's aval. Derive it from an operand's, with `update` or
            `aval_like`, so that it keeps the mesh axes that it varies over.
        native: `(platform, *operands)` to the result on "cpu" or "cuda", through `_bridge`.
        reference: `(*operands)` to the result in plain JAX, for every other platform.
        jvp: `(operands, tangents, result)` to the result's tangent. A zero tangent is None. An op
            with only integer results needs no such rule.
        transpose: `(cotangent, *operands)` to a cotangent or None for each operand. The cotangent
            is never a symbolic zero. Only an op that `jvp` rules apply to tangents needs it.
        batch: `(operands, axes)` to the result and its mapped axis, or to None where the kernel
            cannot batch those operands, and is to be run in a loop. By default, the mapped axis
            joins those of `split`.
        join: In place of `batch`, a rule that merges the mapped axis into another one. On a mesh,
            it waits until the operands are one device's share. It gets and gives that axis first.
        split: `(*avals)` to the `Batch` of axes that may stay sharded.
        multiple_results: Whether results, and their avals and tangents, come as lists.
        lower: From `native`, with its platform given, to a lowering rule that looks at the program
            around it.
    """

    name: str
    abstract: Rule
    native: Rule
    reference: Rule
    jvp: Rule | None = None
    transpose: Rule | None = None
    batch: Rule | None = None
    join: Rule | None = None
    split: Rule | None = None
    multiple_results: bool = False
    lower: Callable[[Rule], Rule] | None = None

    def __post_init__(self) -> None:
        self._primitive = primitive = Primitive(self.name)
        primitive.multiple_results = self.multiple_results
        primitive.def_impl(partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self.abstract)
        if self.lower:
            # JAX cannot join uncached rules for several platforms, so one rule serves them all.
            rule = partial(self._lower_in_context, self.lower, replace(self, lower=None))
            mlir.register_lowering(primitive, rule, **_IN_CONTEXT)
        else:
            mlir.register_lowering(primitive, partial(self._lower, self.reference))
            for platform in _NATIVE_PLATFORMS:
                rule = partial(self._lower, partial(self.native, platform))
                mlir.register_lowering(primitive, rule, platform=platform)
        ad.primitive_jvps[primitive] = self._jvp
        if self.transpose:
            ad.primitive_transposes[primitive] = self._transpose
        batching.primitive_batchers[primitive] = self._batch

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: jax.Array, **params: Any) -> Any:
        if any(is_explicitly_split(jax.typeof(x)) for x in operands):
            return self.unlisted(_over_explicit_axes(self._bound(params), *operands))
        result = self._primitive.bind(*vary_together(operands), **params)
        return list(result) if self.multiple_results else result

    def listed(self, result: Any) -> list[Any]:
        return list(result) if self.multiple_results else [result]

    def unlisted(self, results: Sequence[Any]) -> Any:
        return list(results) if self.multiple_results else results[0]

    def _bound(self, params: dict[str, Any]) -> "Bound":
        return Bound(self, tuple(sorted(params.items())))

    def _lower(self, function: Rule, context: Any, *values: Any, **params: Any) -> Any:
        def run(*operands: jax.Array) -> list[jax.Array]:
            return self.listed(function(*operands, **params))

        batch = self._bound(params).split(context.avals_in)
        partitioned = lower_over_automatic_axes(run, batch, context, *values)
        return partitioned or mlir.lower_fun(run)(context, *values)

    def _lower_in_context(
        self, lower: Callable[[Rule], Rule], plain: "Op", context: Any, *values: Any, **params: Any
    ) -> Any:
        platform, *others = context.platforms or context.module_context.platforms
        if platform in _NATIVE_PLATFORMS and not others:
            return lower(partial(self.native, platform))(context, *values, **params)
        return mlir.lower_fun(plain, self.multiple_results)(context, *values, **params)

    def _jvp(self, operands: Sequence[jax.Array], tangents: Any, **params: Any) -> tuple[Any, Any]:
        operands = [jnp.asarray(x) for x in operands]  # jax 0.9 may pass NumPy constants.
        results = self.listed(self(*operands, **params))
        given = [None if _is_zero(tangent) else tangent for tangent in tangents]
        found = zip(results, self._bound(params).jvp(operands, given, results), strict=True)
        filled = [ad.Zero(jax.typeof(x).to_tangent_aval()) if d is None else d for x, d in found]
        return self.unlisted(results), self.unlisted(filled)

    def _transpose(self, cotangent: Any, *operands: Any, **params: Any) -> list[Any]:
        if all(map(_is_zero, cotangents := self.listed(cotangent))):
            return [None] * len(operands)
        return self._bound(params).transpose(cotangents, operands)

    def _batch(self, operands: Sequence[jax.Array], outer: Axes, **params: Any) -> tuple[Any, Any]:
        op = self._bound(params)
        loop = _loop if mesh_of([jax.typeof(x) for x in operands]) else _mapped.run
        results, axis = op.batch(operands, outer) or (
            loop(*mapped_first(operands, outer), inner=op, axes=_mapped.leading(outer)),
            0,
        )
        return self.unlisted(results), self.unlisted([axis] * len(results))


@dataclass(frozen=True)
class Bound:
    """An op's rules with its parameters filled in. Results always come as lists."""

    op: Op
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
        split = self.split(_mapped.of_one([*map(jax.typeof, given)], axes))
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

    def join(self, operands: Sequence[jax.Array], axes: Axes) -> list[jax.Array] | None:
        joined = self._apply(self.op.join, operands, axes)
        return None if joined is None else self.op.listed(joined)


@partial(jax.jit, static_argnums=0, inline=True)
def _over_explicit_axes(op: Bound, *operands: jax.Array) -> list[jax.Array]:
    return over_explicit_axes(op, op.split([*map(jax.typeof, operands)]), *operands)


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0


_loop = Op(
    "mapped",
    abstract=_mapped.abstract,
    native=lambda _, *operands, **params: _mapped.run(*operands, **params),
    reference=_mapped.run,
    jvp=_mapped.jvp,
    transpose=_mapped.transpose,
    batch=_mapped.batch,
    split=_mapped.split,
    multiple_results=True,
)
