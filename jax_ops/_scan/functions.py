"""`scan` and `explain_scan`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._arrays import MAX_AXIS, as_size
from jax_ops._jax import Literal, literal_value, part_of, scan_counts, variables, with_weak_type
from jax_ops._scan import running
from jax_ops._scan.chunks import LEAST_CHUNK
from jax_ops._scan.recurrence import why_not_on_gpu
from jax_ops._scan.rotating import late_products, run_rotated
from jax_ops._scan.scalar import NotElementwise
from jax_ops._scan.splitting import DELAYED, FUSED, LOOP, Part, Split, split

Step = Callable[[Any, Any], tuple[Any, Any]]


def scan(
    f: Step,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    checkpoint: int | str | None = "auto",
) -> tuple[Any, Any]:
    """`jax.lax.scan`, with the same values and derivatives up to rounding.

    Whatever does not feed back into itself runs over all steps at once, and a recurrence that is
    elementwise but for its products runs in one kernel each way. `explain_scan` shows the parts.

    Args:
        unroll: For the parts that stay a `lax.scan`.
        checkpoint: The steps of a chunk. A gradient saves the state between chunks, and runs each
            again. None makes one chunk, and "auto" bounds the memory. Only time and memory change.

    >>> from jax_ops import spike
    >>> def lif(v, x):
    ...     fired = spike((v := 0.5 * v + x) - 1)
    ...     return v * (1 - fired), fired
    >>> scan(lif, 0.0, jnp.full(5, 0.75))[1].tolist()
    [0.0, 1.0, 0.0, 1.0, 0.0]
    """
    if isinstance(checkpoint, str) and checkpoint != "auto":
        raise ValueError(
            f"checkpoint must be 'auto', None or a number of steps, got {checkpoint!r}"
        )
    if not isinstance(checkpoint, str | None):
        checkpoint = as_size("checkpoint", checkpoint, 1, MAX_AXIS)
    closed, shapes = _traced(f, init, xs, length, reverse, unroll)
    jaxpr, given = closed.jaxpr, [*closed.consts, *jax.tree.leaves((init, xs))]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], map(jnp.asarray, given), strict=True))

    def read(x: Any) -> jax.Array:
        return literal_value(x) if isinstance(x, Literal) else known[x]

    for equation in jaxpr.eqns:
        plan = _plan(equation, checkpoint)
        if isinstance(plan, str):
            inputs = variables(equation.invars)
            results = part_of(closed, [equation], inputs, equation.outvars)(*map(read, inputs))
        elif late_products(plan[0]):
            options = {x: equation.params[x] for x in ("length", "reverse", "unroll")}
            again = partial(scan, **options, checkpoint=checkpoint)
            results = run_rotated(again, equation, plan[0], list(map(read, equation.invars)))
        else:
            results = _run(equation, *plan, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    results = [with_weak_type(read(x), x.aval.weak_type) for x in jaxpr.outvars]
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _traced(f: Step, init: Any, xs: Any, *options: Any) -> tuple[Any, Any]:
    """By `lax.scan` itself, so that types are promoted and errors are raised in the same way."""
    # It hashes the step, and the method of an Equinox module is a pytree of arrays.
    step = f if jax.tree_util.all_leaves([f]) else lambda carry, x: f(carry, x)
    trace = jax.make_jaxpr(lambda init, xs: lax.scan(step, init, xs, *options), return_shape=True)
    return trace(init, xs)


def _plan(equation: Any, checkpoint: int | str | None) -> tuple[Split, int] | str:
    """The parts of a scan and the steps of a chunk, or why it is left as it is."""
    if equation.primitive.name != "scan" or not (steps := equation.params["length"]):
        return "it has no steps"
    if equation.effects or steps > MAX_AXIS:
        return "its step has side effects" if equation.effects else "it has too many steps"
    constants, carried, _ = scan_counts(equation)
    parts = split(equation.params["jaxpr"], constants, carried)
    jaxpr = parts.closed.jaxpr
    if checkpoint != "auto":
        return parts, min(int(checkpoint or steps), steps)
    chunk = running.automatic_chunk(
        parts, steps, [*jaxpr.invars[constants + carried :], *jaxpr.outvars[carried:]]
    )
    return (parts, chunk) if chunk >= min(LEAST_CHUNK, steps) else "one step takes too much memory"


def _run(equation: Any, parts: Split, chunk: int, operands: list[jax.Array]) -> list[jax.Array]:
    (constants, carried, _), params = scan_counts(equation), equation.params

    def in_order(arrays: list[jax.Array], first: int) -> list[jax.Array]:
        return [
            lax.rev(x, [0]) if k >= first and params["reverse"] else x for k, x in enumerate(arrays)
        ]

    operands = in_order(operands, constants + carried)
    return in_order(
        running.run(parts, operands, params["length"], chunk, params["unroll"]), carried
    )


@dataclass(frozen=True)
class ScanReport:
    """What `explain_scan` found.

    Attributes:
        lines: One for each part, in the order in which they run.
        fused: Whether no loop over single steps is left on a GPU, forward or backward.
    """

    lines: tuple[str, ...]
    fused: bool


def explain_scan(f: Step, init: Any, xs: Any = None, length: int | None = None) -> ScanReport:
    """Prints the parts that `scan` splits this step into, how each runs, and why any stays a loop.

    >>> report = explain_scan(lambda v, x: (v / 2 + x.sum(), v), jnp.zeros(()), jnp.ones((9, 3)))
    over all steps at once: reduce_sum
    in one kernel: div, add
    >>> report.fused
    True
    """
    lines = list[tuple[str, bool]]()
    for equation in _traced(f, init, xs, length)[0].jaxpr.eqns:
        if equation.primitive.name != "scan":
            continue
        if isinstance(plan := _plan(equation, "auto"), str):
            lines.append((f"{LOOP}, since {plan}", False))
        else:
            lines += [_described(part) for part in plan[0].parts if part.how != DELAYED]
    print(*(line for line, _ in lines), sep="\n")
    return ScanReport(tuple(line for line, _ in lines), all(is_fused for _, is_fused in lines))


def _described(part: Part) -> tuple[str, bool]:
    how, reason = part.how, part.reason
    if part.fused:
        avals = (cycle := part.fused.cycle).avals
        are_floats = tuple(jnp.issubdtype(x.dtype, jnp.floating) for x in avals.flat())
        try:
            if any(are_floats):
                cycle.backward(are_floats)
        except NotElementwise as error:
            how, reason = f"{how}, and backward {LOOP}", str(error)
        if why := why_not_on_gpu(cycle.whole.shape, cycle.wiring, avals.matrices):
            how, reason = f"{FUSED} on a CPU, and {LOOP} on a GPU", why
    counts = Counter(equation.primitive.name for equation in part.equations)
    names = ", ".join(name if count == 1 else f"{count} {name}" for name, count in counts.items())
    return f"{how}{reason and ', because of ' + reason}: {names}", not reason
