"""What JAX's elementwise primitives become, where a back end has no such operation for their types.

`src/program/operations.rs` lists the operations. A rule here is scalar JAX, which is traced in the
primitive's place, and takes its parameters as keywords.
"""

import math
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._jax import Rule
from jax_ops._program.program import operations

TYPES = {np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)}
TYPES |= {np.dtype(name) for name in ("bool", "float16", "bfloat16", "float32", "float64")}

# Each result is its operand.
UNCHANGED = {
    *("copy", "copy_p", "device_put", "name", "optimization_barrier", "stop_gradient"),
    *("pvary", "reshard", "sharding_constraint"),
}


def operation_name(primitive: str, params: dict[str, Any]) -> str:
    if primitive == "round":
        is_even = params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
        return "round_to_even" if is_even else "round_away"
    others = {
        "add_any": "add",
        "convert_element_type": "convert",
        "bitcast_convert_type": "bitcast",
    }
    return others.get(primitive, primitive)


def is_elementwise(name: str) -> bool:
    known = name in FOR_ANY_TYPE or name in FOR_WIDE_TYPES or name == "bitcast"
    return known or any(row.startswith(f"{name} ") for row in operations("cuda"))


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def wide(dtype: np.dtype) -> np.dtype:
    """The type that such values are computed in."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32 if _is_float(dtype) else np.int32)


def widened(bind: Rule, dtype: np.dtype, *operands: Any) -> Any:
    return bind(*(x.astype(wide(x.dtype)) for x in operands)).astype(dtype)


def _convert(x: Any, new_dtype: np.dtype, **_: Any) -> Any:
    if new_dtype == np.bool_:
        return x != 0
    if x.dtype.itemsize < 4 and x.dtype != np.bool_:
        return x.astype(wide(x.dtype)).astype(new_dtype)
    y = x.astype(wide(new_dtype))
    if _is_float(x.dtype) and not _is_float(new_dtype):
        y = y.clip(np.iinfo(new_dtype).min, np.iinfo(new_dtype).max)
    return y.astype(new_dtype)


def _as_kind(kind: str, x: Any) -> Any:
    """Its bits as a signed or an unsigned integer, extended to at least 32."""
    size = x.dtype.itemsize
    return lax.bitcast_convert_type(x, np.dtype(f"{kind}{size}")).astype(f"{kind}{max(size, 4)}")


def _from_bits(bits: Any, dtype: np.dtype) -> Any:
    return lax.bitcast_convert_type(bits.astype(f"u{dtype.itemsize}"), dtype)


def _on_bits(kind: str, function: Rule) -> Rule:
    return lambda *x: _from_bits(function(*(_as_kind(kind, each) for each in x)), x[0].dtype)


def _sign_bit(x: Any) -> Any:
    return np.dtype(f"u{max(x.dtype.itemsize, 4)}").type(1 << (8 * x.dtype.itemsize - 1))


def _neg(x: Any) -> Any:
    return _from_bits(_as_kind("u", x) ^ _sign_bit(x), x.dtype) if _is_float(x.dtype) else 0 - x


def _abs(x: Any) -> Any:
    if _is_float(x.dtype):
        return _from_bits(_as_kind("u", x) & ~_sign_bit(x), x.dtype)
    return jnp.where(x < 0, -x, x)


def _clz(x: Any) -> Any:
    bits, smeared = 8 * x.dtype.itemsize, _as_kind("u", x)
    for power in range(bits.bit_length() - 1):
        smeared |= smeared >> (1 << power)
    return (bits - lax.population_count(smeared)).astype(x.dtype)


def _nextafter(x: Any, y: Any) -> Any:
    bits, sign = _as_kind("u", x), _sign_bit(x)
    moved = jnp.where((x < y) == (x > 0), bits + 1, bits - 1)
    after = _from_bits(jnp.where(x == 0, _as_kind("u", y) & sign | 1, moved), x.dtype)
    return jnp.where(jnp.isnan(x) | jnp.isnan(y), np.nan, jnp.where(x == y, y, after))


def _select_n(which: Any, *cases: Any) -> Any:
    if which.dtype == np.bool_:
        return widened(partial(lax.select_n, which), cases[0].dtype, *cases)
    return reduce(
        lambda chosen, k: lax.select(which >= k, cases[k], chosen), range(1, len(cases)), cases[0]
    )


def _integer_pow(x: Any, y: int) -> Any:
    if y < 0:
        return 1 / x**-y
    if y <= 16:
        return reduce(lax.mul, [x] * y, jnp.ones_like(x))
    return (x ** (y // 2)) ** 2 * x ** (y % 2)


def _sinh(x: Any) -> Any:
    grown, half = jnp.expm1(abs(x)), jnp.exp(abs(x) / 2)
    size = jnp.where(abs(x) < 20, (grown + grown / (grown + 1)) / 2, half / 2 * half)
    return jnp.copysign(size, x)


def _cosh(x: Any) -> Any:
    half = jnp.exp(abs(x) / 2)
    return half / 2 * half + 0.5 / (half * half)


def _unless_huge(x: Any, value: Any) -> Any:
    """Where a square could overflow, asinh and acosh are log(2 x)."""
    return jnp.where(x > 2.0**30, jnp.log(x) + math.log(2), value)


def _asinh(x: Any) -> Any:
    near = jnp.log1p(abs(x) + x * x / (1 + jnp.sqrt(1 + x * x)))
    return jnp.copysign(_unless_huge(abs(x), near), x)


def _bessel(order: int, x: Any) -> Any:
    """`exp(-|x|) I(x)`, by its power series near zero and its asymptotic one beyond."""
    size, near, far = abs(x), jnp.ones_like(x), jnp.ones_like(x)
    for k in range(40, 0, -1):
        near = 1 + near * (x * x) * (0.25 / (k * (k + order)))
    for k in range(25, 0, -1):
        far = 1 + far * (1 / size) * (((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    near *= (size / 2) ** order * jnp.exp(-size)
    value = jnp.where(size < 18, near, far * lax.rsqrt(size) / math.sqrt(2 * math.pi))
    return jnp.copysign(value, x) if order else value


# These see types narrower than 32 bits as they are. Any other primitive takes them widened.
FOR_ANY_TYPE: dict[str, Rule] = {
    "convert": _convert,
    "select_n": _select_n,
    "shift_left": _on_bits("u", lax.shift_left),
    "shift_right_logical": _on_bits("u", lax.shift_right_logical),
    "shift_right_arithmetic": _on_bits("i", lax.shift_right_arithmetic),
    "population_count": _on_bits("u", lax.population_count),
    "clz": _clz,
    "nextafter": _nextafter,
    "not": lambda x: x ^ ~np.zeros((), x.dtype),
}

FOR_WIDE_TYPES: dict[str, Rule] = {
    "gt": lambda a, b: lax.lt(b, a),
    "ge": lambda a, b: lax.le(b, a),
    "min": lambda a, b: jnp.where(a < b, a, b),
    "max": lambda a, b: jnp.where(b < a, a, b),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "neg": _neg,
    "abs": _abs,
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -jnp.ones_like(x), x)),
    "is_finite": lambda x: abs(x) < np.inf,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "fmuladd": lambda a, b, c: a * b + c,
    "polynomial": lambda x, *terms, **_: reduce(lambda sum, term: sum * x + term, terms[::-1]),
    "integer_pow": _integer_pow,
    "pow": lambda x, y: lax.pow(x, y.astype(x.dtype)),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "log2": lambda x: jnp.log(x) / math.log(2),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": lambda x: _unless_huge(x, jnp.log1p(x - 1 + jnp.sqrt(x - 1) * jnp.sqrt(x + 1))),
    "atanh": lambda x: jnp.copysign(jnp.log1p(2 * abs(x) / (1 - abs(x))) / 2, x),
    "bessel_i0e": partial(_bessel, 0),
    "bessel_i1e": partial(_bessel, 1),
}


def _place_of(is_better: Rule, *values: Any, index_dtype: np.dtype, **_: Any) -> Any:
    """The first of the best, or the first NaN."""
    best, place = values[0], jnp.zeros((), index_dtype)
    for k, x in enumerate(values[1:], 1):
        wins = is_better(x, best) | ((x != x) & (best == best))
        best, place = jnp.where(wins, x, best), jnp.where(wins, k, place)
    return place


def _folded(function: Rule) -> Rule:
    return lambda *values, **_: reduce(function, values)


# Of the elements along the axes of a small array.
REDUCTIONS: dict[str, Rule] = {
    "argmax": partial(_place_of, lax.gt),
    "argmin": partial(_place_of, lax.lt),
    "reduce_and": _folded(lax.bitwise_and),
    "reduce_or": _folded(lax.bitwise_or),
    "reduce_max": _folded(lax.max),
    "reduce_min": _folded(lax.min),
    "reduce_prod": _folded(lax.mul),
    "reduce_sum": _folded(lax.add),
}

# These only move the elements of small arrays.
MOVES = {
    *("broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze"),
    *("stack", "tile", "transpose", "unstack"),
}
