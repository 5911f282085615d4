"""The dense products that a cycle's kernel can do, and how others are brought into that form.

A gated cell multiplies by one wide matrix and cuts up the result, perhaps after joining its input
to its state, and `vmap` of a layer transposes. Moved onto the matrix, all those leave the cycle.
"""

from collections.abc import Sequence
from functools import cache, reduce
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._jax import Literal, part_of
from jax_ops._program import ops

# For each axis of a view of an array, the array's axis and the start and end along it.
Window = tuple[tuple[int, int, int], ...]
_VIEWS = "slice", "split", "transpose"


def _has_fixed_matrix(equation: Any, side: int, fixed: set[Any]) -> bool:
    if equation.primitive.name != "dot_general":
        return False
    matrix, (contracted, batch) = equation.invars[side], equation.params["dimension_numbers"]
    is_fixed = not isinstance(matrix, Literal) and matrix in fixed
    return is_fixed and matrix.aval.ndim == 2 and len(contracted[0]) == 1 and not batch[0]


def is_square(equation: Any, fixed: set[Any]) -> bool:
    """Whether it is `x @ W` with a square matrix that all steps share, and gives floats."""
    if not _has_fixed_matrix(equation, 1, fixed):
        return False
    x, matrix, result = (each.aval for each in (*equation.invars, *equation.outvars))
    return (
        list(map(tuple, equation.params["dimension_numbers"][0])) == [(x.ndim - 1,), (0,)]
        and x.shape == result.shape
        and {x.dtype, matrix.dtype, result.dtype} <= ops.TYPES
        and jnp.issubdtype(result.dtype, jnp.floating)
        and isinstance(equation.params["precision"], tuple | None)
        and not any((*matrix.sharding.spec, result.sharding.spec[-1]))
    )


def is_exact(equation: Any) -> bool:
    return lax.Precision.HIGHEST in (equation.params["precision"] or ())


def real_of(equations: Sequence[Any]) -> np.dtype:
    """The one type that a kernel does them in."""
    return np.result_type(np.float32, *(ops.wide(x.outvars[0].aval.dtype) for x in equations))


def _whole(x: Any) -> Window:
    return tuple((axis, 0, size) for axis, size in enumerate(x.aval.shape))


def _moved(window: Window, starts: Sequence[int]) -> Window:
    return tuple((axis, starts[axis] + start, starts[axis] + end) for axis, start, end in window)


def squared(closed: Any, tangled: Sequence[Any], fixed: set[Any]) -> Any:
    """The same function, with each view among those equations taken as early as it can be."""
    makers = {x: equation for equation in tangled for x in equation.outvars}
    jaxpr, known = closed.jaxpr, dict[Any, Any]()

    def read(x: Any) -> Any:
        return x.val if isinstance(x, Literal) else known[x]

    def maker_of(x: Any) -> tuple[Any, str]:
        maker = None if isinstance(x, Literal) else makers.get(x)
        return maker, maker.primitive.name if maker else ""

    kept = cache(lambda x, window: earlier(x, window))

    def view(x: Any, window: Window) -> Any:
        if not x.aval.ndim:
            return read(x)
        window = tuple((k, 0, 1) if x.aval.shape[k] == 1 else (k, a, b) for k, a, b in window)
        if maker_of(x)[0] and window != _whole(x) and (found := kept(x, window)) is not None:
            return found
        _, starts, ends = zip(*sorted(window), strict=True)
        part = read(x) if tuple(sorted(window)) == _whole(x) else lax.slice(read(x), starts, ends)
        return lax.transpose(part, [axis for axis, *_ in window])

    def earlier(x: Any, window: Window) -> Any:
        maker, name = maker_of(x)
        params, first = maker.params, maker.invars[0] if maker.invars else None
        if name == "transpose":
            return view(first, tuple((params["permutation"][k], a, b) for k, a, b in window))
        if name == "slice" and set(params["strides"] or ()) <= {1}:
            return view(first, _moved(window, params["start_indices"]))
        if name == "split":
            start = sum(params["sizes"][: maker.outvars.index(x)])
            return view(
                first, _moved(window, [start * (k == params["axis"]) for k in range(len(window))])
            )
        if name == "convert_element_type":
            return lax.convert_element_type(view(first, window), x.aval.dtype)
        if ops.is_elementwise(ops.operation_name(name, params)) and "bitcast" not in name:
            return maker.primitive.bind(*(view(each, window) for each in maker.invars), **params)
        side = next((k for k in (1, 0) if _has_fixed_matrix(maker, k, fixed)), None)
        if side is None or window[-1][0] != side * (len(window) - 1):
            return None
        matrix, vector, contracted = (
            maker.invars[side],
            maker.invars[1 - side],
            params["dimension_numbers"][0],
        )
        (rows,), (along,) = contracted[side], contracted[1 - side]
        free = [k for k in range(vector.aval.ndim) if k != along]
        samples = tuple((free[k - (1 - side)], a, b) for k, a, b in window[:-1])
        joiner, name = maker_of(vector)
        is_joined = name == "concatenate" and joiner.params["dimension"] == along
        pieces = joiner.invars if is_joined else [vector]
        ends = [0, *accumulate(piece.aval.shape[along] for piece in pieces)]
        terms = (
            lax.dot_general(
                view(piece, (*samples, (along, 0, end - start))),
                view(matrix, ((rows, start, end), (1 - rows, *window[-1][1:]))),
                (((len(samples),), (0,)), ((), ())),
                params["precision"],
                x.aval.dtype,
            )
            for piece, start, end in zip(pieces, ends, ends[1:], strict=False)
        )
        return reduce(lax.add, terms)

    def run(*arguments: Any) -> list[Any]:
        known.update(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True)
        )
        for equation in jaxpr.eqns:
            results = [None]
            if equation.primitive.name in (*_VIEWS, "dot_general"):
                is_tangled = (x := equation.outvars[0]) in makers and x.aval.ndim
                results = [kept(x, _whole(x)) for x in equation.outvars] if is_tangled else [None]
            if results[0] is None:
                inputs = list({x: x for x in equation.invars if not isinstance(x, Literal)})
                results = part_of(closed, [equation], inputs, equation.outvars)(*map(read, inputs))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    return jax.make_jaxpr(run)(*closed.in_avals)
