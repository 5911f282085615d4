"""All that the library takes from JAX beyond its stable interface. No other file imports these.

JAX has no supported way to do what the last three functions do. If they stop working, the tests
that look for copies of weights and for gathered batches fail.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero
from jax.experimental import multihost_utils
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, jaxpr_as_fun
from jax.extend.core.primitives import convert_element_type_p
from jax.extend.random import threefry_2x32
from jax.interpreters import ad, batching, mlir, partial_eval, xla
from jax.interpreters.ad import UndefinedPrimal, Zero, instantiate_zeros, is_undefined_primal
from jax.interpreters.mlir import lower_fun, register_lowering
from jax.sharding import AbstractMesh, AxisType, get_abstract_mesh, use_abstract_mesh

__all__ = [
    "Literal",
    "SymbolicZero",
    "Tracer",
    "UndefinedPrimal",
    "Zero",
    "checkpoint_name",
    "custom_partitioning",
    "instantiate_zeros",
    "is_undefined_primal",
    "lower_fun",
    "multihost_utils",
    "register_lowering",
    "threefry_2x32",
]

Rule = Callable[..., Any]


def new_primitive(
    name: str,
    multiple_results: bool,
    abstract: Rule,
    jvp: Rule,
    transpose: Rule | None,
    batch: Rule,
) -> Any:
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(abstract)
    ad.primitive_jvps[primitive] = jvp
    if transpose:
        ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = lambda _, *args, **params: batch(*args, **params)
    return primitive


def register_lowering_in_context(primitive: Any, rule: Rule) -> None:
    """A cached rule sees no program around it. JAX calls this option temporary."""
    has_option = "cacheable" in inspect.signature(register_lowering).parameters
    register_lowering(primitive, rule, **dict[str, Any](cacheable=False) if has_option else {})


def register_unused_results(primitive: Any, parameters_without: Rule) -> None:
    def rule(are_used: list[bool], *others: Any) -> tuple[list[bool], Any]:
        equation = others[-1]  # Newer versions pass the live inputs before it.
        unused = frozenset(k for k, is_used in enumerate(are_used) if not is_used)
        kept = equation.replace(params=parameters_without(unused, **equation.params))
        return [any(are_used)] * len(equation.invars), kept if any(are_used) else None

    partial_eval.dce_rules[primitive] = rule


@contextmanager
def eagerly() -> Iterator[None]:
    """`jax.ensure_compile_time_eval`, which alone fails in a `shard_map` under `jax.set_mesh`."""
    mesh = get_abstract_mesh()
    if mesh.manual_axes:
        mesh = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
    with jax.ensure_compile_time_eval(), use_abstract_mesh(mesh):
        yield


def trace_state() -> Any:
    """It differs inside each transformation."""
    home: Any = jax.core if hasattr(jax.core, "get_opaque_trace_state") else jax.extend.core
    return home.get_opaque_trace_state()


def is_argument(x: Any) -> bool:
    """Whether a traced function was given it, and did not compute it. False if JAX does not say."""
    return isinstance(x, Tracer) and getattr(x, "parent", x) is None


def platforms_of(context: Any) -> Sequence[str]:
    return context.platforms or context.module_context.platforms


def is_exporting(context: Any) -> bool:
    return context.module_context.lowering_parameters.for_export


def varying_axes(aval: Any) -> frozenset[Any]:
    return aval.mat.varying if hasattr(aval, "mat") else aval.vma  # `vma` is jax 0.9's name.


def literal_value(literal: Any) -> jax.Array:
    return jax.numpy.asarray(literal.val, literal.aval.dtype)


def variables(values: Sequence[Any]) -> list[Any]:
    """Once each, and without the literals."""
    return list(dict.fromkeys(x for x in values if not isinstance(x, Literal)))


def zeros_of(aval: Any) -> jax.Array:
    """With its sharding, and the mesh axes that it varies over."""
    return instantiate_zeros(Zero(aval))


def body_of(equation: Any) -> Any:
    """The jaxpr of a plain call, a checkpoint, or a function with custom rules. Otherwise None."""
    if equation.primitive.name in ("jit", "closed_call", "checkpoint", "remat", "remat2"):
        return equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    if equation.primitive.name == "call_hi_primitive":
        expanded = partial(equation.primitive.to_lojax, **equation.params)
        return jax.make_jaxpr(expanded)(*(variable.aval for variable in equation.invars))
    if equation.primitive.name == "with_slope":
        return jax.make_jaxpr(lambda value, *_: value)(*(x.aval for x in equation.invars))
    is_custom = equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    return equation.params["call_jaxpr"] if is_custom else None


def equations_in(equation: Any) -> Iterator[Any]:
    """Itself, and all in the jaxprs that it holds."""
    yield equation
    for value in jax.tree.leaves(list(equation.params.values())):
        for inner in getattr(getattr(value, "jaxpr", value), "eqns", ()):
            yield from equations_in(inner)


def traced(function: Rule, *arguments: Any) -> tuple[Any, Any]:
    """Its jaxpr and the shapes of its results. Source lines are its own, even while lowering."""
    # None would keep the place of the op that is being lowered, and leaving on an error needs one.
    nowhere = source_info_util.user_context(cast(Any, False))
    nowhere.__enter__()
    try:
        return jax.make_jaxpr(function, return_shape=True)(*arguments)
    finally:
        nowhere.__exit__(None, None, None)


def source_line(equation: Any) -> str:
    """Like " at model.py:12:8 (update)", or empty if it has none outside this library."""
    places = source_info_util.summarize(equation.source_info, num_frames=32).splitlines()[::-1]
    place = next((x for x in places if not x.startswith(f"{Path(__file__).parent}/")), "")
    return f" at {Path(place).name}" if place else ""


def part_of(
    closed: Any, equations: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]
) -> Rule:
    """Some equations of a jaxpr, as a function of any of its variables."""
    names = closed.jaxpr.debug_info.with_unknown_names()
    part = ClosedJaxpr(Jaxpr([], [*inputs], [*outputs], [*equations], debug_info=names), [])
    return jaxpr_as_fun(part)


def values_in(closed: Any, variables: Sequence[Any], *arguments: Any) -> list[Any]:
    """Runs a jaxpr for any of its variables."""
    inputs = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
    return part_of(closed, closed.jaxpr.eqns, inputs, variables)(*closed.consts, *arguments)


def scan_counts(equation: Any) -> tuple[int, int, int]:
    """Of its constants, its carry and its inputs, which have one more axis than in its body."""
    body = equation.params["jaxpr"]
    mapped, stacked = (
        sum(x.aval.ndim > aval.ndim for x, aval in zip(variables, avals, strict=True))
        for variables, avals in (
            (equation.invars, body.in_avals),
            (equation.outvars, body.out_avals),
        )
    )
    carried = len(equation.outvars) - stacked
    return len(equation.invars) - mapped - carried, carried, mapped


def with_weak_type(x: jax.Array, is_weak: bool) -> jax.Array:
    if jax.typeof(x).weak_type == is_weak:
        return x
    return convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=is_weak, sharding=None)


def partitioned_devices(context: Any) -> tuple[Any, ...]:
    """As many as XLA may spread this call over. Shardings go by position, so any can stand in."""
    module = context.module_context
    if not isinstance(axes := module.axis_context, mlir.ShardingContext) or axes.num_devices == 1:
        return ()
    devices = tuple(module.get_backend().devices()[: axes.num_devices])
    return devices if len(devices) == axes.num_devices else ()


def lower_on_mesh(
    function: Rule, mesh: AbstractMesh, label: str, context: Any, *values: Any
) -> Any:
    """For `custom_partitioning`, which needs the mesh that JAX gives no rule."""
    axes = mlir.ShardingContext(mesh.size, partitioned_devices(context), mesh)
    module = context.module_context.replace(axis_context=axes)
    results = lower_fun(function)(context.replace(module_context=module), *values)
    results[0].owner.attributes["jax_ops.program"] = mlir.ir.StringAttr.get(label)
    return results


def earlier_calls(value: Any) -> Iterator[tuple[str, list[tuple[Any, Sequence[int], Any]]]]:
    """The targets of the custom calls that take `value` first, and their results with shapes and
    dtypes. Those in another block, such as a branch of `cond`, are out of reach."""
    around = mlir.ir.InsertionPoint.current.block
    known = np.float32, np.float64, np.int32, np.uint32
    dtypes = {mlir.dtype_to_ir_type(np.dtype(dtype)): dtype for dtype in known}
    for call in (use.owner for use in value.uses if use.operand_number == 0):
        if call.operation.name == "stablehlo.custom_call" and call.operation.block == around:
            results = [(x, x.type.shape, dtypes.get(x.type.element_type)) for x in call.results]
            yield call.attributes["call_target_name"].value, results


def bcoo_class() -> Any:
    from jax.experimental.sparse import BCOO  # Here, since it is slow to import.

    return BCOO
