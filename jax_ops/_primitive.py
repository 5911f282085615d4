"""Turns an op's kernels and rules into a JAX primitive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops import _jax, _mapped
from jax_ops._bound import Bound
from jax_ops._jax import Rule
from jax_ops._rules import Axes, mapped_first, vary_together
from jax_ops._sharding.automatic import lower_over_automatic_axes
from jax_ops._sharding.batch import mesh_of
from jax_ops._sharding.explicit import is_explicitly_split, over_explicit_axes

_NATIVE_PLATFORMS = "cpu", "cuda"


@dataclass(eq=False, repr=False)
class Op:
    """A primitive. Every rule also receives the op's keyword parameters.

    Args:
        abstract: `(*avals)` to the result's aval. Derive it from an operand's, with `update` or
            `aval_like`, so that it keeps the mesh axes that it varies over.
        native: `(platform, *operands)` to the result on "cpu" or "cuda", through `_bridge`.
        reference: `(*operands)` to the result in plain JAX, for every other platform.
        exported_reference: What stands for it in an exported program, if that must differ.
        jvp: `(operands, tangents, result)` to the result's tangent. A zero tangent is None. An op
            with only integer results needs no such rule.
        transpose: `(cotangent, *operands)` to a cotangent or None for each operand. The cotangent
            is a symbolic zero only as one of several. Only ops that `jvp` rules apply need it.
        batch: `(operands, axes)` to the result and its mapped axis, or a list of axes, or to None
            where the kernel cannot batch those operands, and is to be run in a loop. By default,
            the mapped axis joins those of `split`.
        join: In place of `batch`, a rule that merges the mapped axis into another one. On a mesh,
            it waits until the operands are one device's share. It gets and gives that axis first.
        mapped: `(platform, operands, axes)` to the result of that loop from one kernel, or to None.
            Mapped axes come first. Its rules stay those of the loop.
        split: `(*avals)` to the `Batch` of axes that may stay sharded.
        multiple_results: Whether results, and their avals and tangents, come as lists.
        lower: From `native`, with its platform given, to a lowering rule that looks at the program
            around it.
        without: From the places of the results that nothing reads to parameters that spare them.
    """

    name: str
    abstract: Rule
    native: Rule
    reference: Rule
    exported_reference: Rule | None = None
    jvp: Rule | None = None
    transpose: Rule | None = None
    batch: Rule | None = None
    join: Rule | None = None
    mapped: Rule | None = None
    split: Rule | None = None
    multiple_results: bool = False
    lower: Callable[[Rule], Rule] | None = None
    without: Rule | None = None

    def __post_init__(self) -> None:
        transpose = self._transpose if self.transpose else None
        rules = self.abstract, self._jvp, transpose, self._batch
        self._primitive = primitive = _jax.new_primitive(self.name, self.multiple_results, *rules)
        if self.without:
            _jax.register_unused_results(primitive, self.without)
        if self.lower:
            # JAX cannot join uncached rules for several platforms, so one rule serves them all.
            rule = partial(self._lower_in_context, self.lower, replace(self, lower=None))
            _jax.register_lowering_in_context(primitive, rule)
        else:
            _jax.register_lowering(primitive, self._lower_reference)
            for platform in _NATIVE_PLATFORMS:
                rule = partial(self._lower, partial(self.native, platform))
                _jax.register_lowering(primitive, rule, platform=platform)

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

    def _bound(self, params: dict[str, Any]) -> Bound:
        return Bound(self, tuple(sorted(params.items())))

    def _lower(self, function: Rule, context: Any, *values: Any, **params: Any) -> Any:
        def run(*operands: jax.Array) -> list[jax.Array]:
            return self.listed(function(*operands, **params))

        batch = self._bound(params).split(context.avals_in)
        partitioned = lower_over_automatic_axes(run, batch, context, *values)
        return partitioned or _jax.lower_fun(run)(context, *values)

    def _lower_reference(self, context: Any, *values: Any, **params: Any) -> Any:
        is_exported = _jax.is_exporting(context)
        function = (self.exported_reference if is_exported else None) or self.reference
        return self._lower(function, context, *values, **params)

    def _lower_in_context(
        self, lower: Callable[[Rule], Rule], plain: "Op", context: Any, *values: Any, **params: Any
    ) -> Any:
        platform, *others = _jax.platforms_of(context)
        if platform in _NATIVE_PLATFORMS and not others:
            return lower(partial(self.native, platform))(context, *values, **params)
        return _jax.lower_fun(plain, self.multiple_results)(context, *values, **params)

    def _jvp(self, operands: Sequence[jax.Array], tangents: Any, **params: Any) -> tuple[Any, Any]:
        operands = [jnp.asarray(x) for x in operands]  # jax 0.9 may pass NumPy constants.
        results = self.listed(self(*operands, **params))
        given = [None if _is_zero(tangent) else tangent for tangent in tangents]
        found = zip(results, self._bound(params).jvp(operands, given, results), strict=True)
        filled = [_jax.Zero(jax.typeof(x).to_tangent_aval()) if d is None else d for x, d in found]
        return self.unlisted(results), self.unlisted(filled)

    def _transpose(self, cotangent: Any, *operands: Any, **params: Any) -> list[Any]:
        if all(map(_is_zero, cotangents := self.listed(cotangent))):
            return [None] * len(operands)
        return self._bound(params).transpose(cotangents, operands)

    def _batch(self, operands: Sequence[jax.Array], outer: Axes, **params: Any) -> tuple[Any, Any]:
        if all(axis is None for axis in outer):
            results = self.listed(self(*operands, **params))
            return self.unlisted(results), self.unlisted([None] * len(results))
        op = self._bound(params)
        loop = _loop if self.mapped or mesh_of([jax.typeof(x) for x in operands]) else _mapped.run
        results, axis = op.batch(operands, outer) or (
            loop(*mapped_first(operands, outer), inner=op, axes=_mapped.leading(outer)),
            0,
        )
        return self.unlisted(results), self.unlisted(
            axis if isinstance(axis, list) else [axis] * len(results)
        )


@partial(jax.jit, static_argnums=0, inline=True)
def _over_explicit_axes(op: Bound, *operands: jax.Array) -> list[jax.Array]:
    return over_explicit_axes(op, op.split([*map(jax.typeof, operands)]), *operands)


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, _jax.Zero) or tangent.dtype == jax.dtypes.float0


_loop = Op(
    "mapped",
    abstract=_mapped.abstract,
    native=_mapped.native,
    reference=_mapped.run,
    jvp=_mapped.jvp,
    transpose=_mapped.transpose,
    batch=_mapped.batch,
    split=_mapped.split,
    multiple_results=True,
)
