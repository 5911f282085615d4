"""Turns an op's kernels and rules into a JAX primitive."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

Rule = Callable[..., Any]
Axes = Sequence[int | None]

# A cached rule sees no program around it. JAX calls this option temporary.
_IN_CONTEXT: dict[str, Any] = (
    {"cacheable": False}
    if "cacheable" in inspect.signature(mlir.register_lowering).parameters
    else {}
)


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
            cannot batch those operands, and is to be run in a loop.
        multiple_results: Whether results, and their avals and tangents, come as lists.
        lower: From `native`, with its platform given, to a lowering rule that looks at the program
            around it.
    """

    def __init__(
        self,
        name: str,
        *,
        abstract: Rule,
        native: Rule,
        reference: Rule,
        jvp: Rule | None = None,
        transpose: Rule | None = None,
        batch: Rule | None = None,
        multiple_results: bool = False,
        lower: Callable[[Rule], Rule] | None = None,
    ) -> None:
        self._primitive = primitive = Primitive(name)
        primitive.multiple_results = multiple_results
        primitive.def_impl(partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(abstract)
        mlir.register_lowering(primitive, mlir.lower_fun(reference, multiple_results))
        for platform in ("cpu", "cuda"):
            run = partial(native, platform)
            lowering = lower(run) if lower else mlir.lower_fun(run, multiple_results)
            mlir.register_lowering(
                primitive, lowering, platform=platform, **(_IN_CONTEXT if lower else {})
            )
        ad.primitive_jvps[primitive] = partial(self._jvp, jvp)
        if transpose is not None:
            ad.primitive_transposes[primitive] = partial(self._transpose, transpose)
        batching.primitive_batchers[primitive] = partial(self._batch, batch)

    def __call__(self, *operands: jax.Array, **params: Any) -> Any:
        result = self._primitive.bind(*vary_together(operands), **params)
        return list(result) if self._primitive.multiple_results else result

    def _jvp(
        self,
        rule: Rule | None,
        operands: Sequence[jax.Array],
        tangents: Sequence[Any],
        **params: Any,
    ) -> tuple[Any, Any]:
        def or_zero(value: jax.Array, tangent: jax.Array | None) -> Any:
            return ad.Zero(jax.typeof(value).to_tangent_aval()) if tangent is None else tangent

        result = self(*operands, **params)
        tangents = [None if _is_zero(tangent) else tangent for tangent in tangents]
        tangent = rule(operands, tangents, result, **params) if rule else None
        return result, jax.tree.map(or_zero, result, tangent)

    def _transpose(self, rule: Rule, cotangent: Any, *operands: Any, **params: Any) -> list[Any]:
        if _is_zero(cotangent):
            return [None] * len(operands)
        return list(rule(cotangent, *operands, **params))

    def _batch(
        self, rule: Rule | None, operands: Sequence[jax.Array], axes: Axes, **params: Any
    ) -> tuple[Any, Any]:
        mapped = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}

        def one(slices: dict[int, jax.Array]) -> Any:
            return self(*(slices.get(i, whole) for i, whole in enumerate(operands)), **params)

        batched = rule(operands, axes, **params) if rule else None
        result, axis = batched or (lax.map(one, mapped), 0)
        return result, jax.tree.map(lambda _: axis, result)


def aval_like(aval: Any, shape: Sequence[int], dtype: Any) -> Any:
    """An aval of any rank that varies over the same mesh axes as `aval`."""
    whole = aval.sharding.update(spec=jax.sharding.PartitionSpec())
    return aval.update(shape=tuple(shape), dtype=np.dtype(dtype), weak_type=False, sharding=whole)


def stacked(operands: Sequence[jax.Array], axes: Axes) -> list[jax.Array]:
    """Each with the mapped axis first, and repeated along it if it has none."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    ]


def total(terms: Iterable[jax.Array | None]) -> jax.Array | None:
    """The sum of tangents, where None is zero."""
    nonzero = [term for term in terms if term is not None]
    return sum(nonzero[1:], start=nonzero[0]) if nonzero else None


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0


def _varying_axes(x: jax.Array) -> frozenset[Any]:
    aval = jax.typeof(x)
    return aval.mat.varying if hasattr(aval, "mat") else aval.vma  # `vma` is jax 0.9's name.


def vary_together(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, makes all vary over the same axes; transposed, that sums gradients."""
    varying = [_varying_axes(x) for x in operands]
    common = frozenset().union(*varying)
    return [
        x if axes == common else lax.pcast(x, tuple(sorted(common - axes, key=str)), to="varying")
        for x, axes in zip(operands, varying, strict=True)
    ]
