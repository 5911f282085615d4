"""Every elementwise function of `jax.numpy` and `jax.nn`, and its derivative, against JAX."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_ops._bridge import call
from jax_ops._program.compiler import Compiler
from jax_ops._program.program import Uncompilable
from jax_ops._program.random import compiled_poisson, poisson, random_words
from jax_ops._program.trace import Fixed
from jax_ops._scan.loop import Wiring
from tests.program.back_ends import PLATFORM, mapped
from tests.support import RUN_TIME_ERROR, assert_equal

pytestmark = pytest.mark.usefixtures("x64")


def named(module, unary="", binary=""):
    one = {name: lambda x, y, name=name: getattr(module, name)(x) for name in unary.split()}
    return one | {name: getattr(module, name) for name in binary.split()}


SMOOTH = named(
    jnp,
    """abs acos acosh asin asinh atan atanh cbrt cos cosh deg2rad exp expm1 fabs i0 log log10
    log1p log2 nan_to_num negative positive rad2deg real reciprocal sin sinc sinh sqrt square tan
    tanh""",
    """add atan2 copysign divide float_power fmax fmin hypot logaddexp logaddexp2 maximum minimum
    multiply power subtract""",
)
SMOOTH |= named(
    jax.nn,
    """celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log1mexp log_sigmoid mish relu
    relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid""",
)
SMOOTH |= named(lax, "erf erfc rsqrt") | {
    # XLA's own loses digits in proportion to the exponent.
    "exp2": lambda x, y: jnp.exp2(x / 16),
    # Far below zero, it cancels to the last bit of a root, which XLA approximates on a GPU.
    "squareplus": lambda x, y: jax.nn.squareplus(jnp.maximum(x, -4)),
    "exact gelu": lambda x, y: jax.nn.gelu(x, approximate=False),
    "clip": lambda x, y: jnp.clip(x, -1, y) + lax.clamp(-y, x, y),
    "whole powers": lambda x, y: (x**3, x**-2, x**0, y**19, x ** (y > 0).astype(np.int32)),
}
COMPARISONS = named(jnp, "logical_not", "equal greater greater_equal less less_equal not_equal")
COMPARISONS |= named(jnp, binary="logical_and logical_or logical_xor maximum minimum")
EXACT = COMPARISONS | named(
    jnp,
    "ceil floor frexp isfinite isinf isnan isneginf isposinf rint round sign signbit trunc",
    "fmod heaviside nextafter",
)
EXACT |= {"round away": lambda x, y: lax.round(x), "where": lambda x, y: jnp.where(x > y, x, y)}
INTEGER = COMPARISONS | named(
    jnp,
    "abs bitwise_count invert negative sign square",
    """add bitwise_and bitwise_or bitwise_xor floor_divide left_shift multiply power remainder
    right_shift subtract""",
)
INTEGER |= named(lax, "clz", "div rem shift_right_arithmetic shift_right_logical")
FLOATS = [np.float32, np.float64, np.float16, jnp.bfloat16]
INTEGERS = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]


def pairs(dtype):
    """All pairs of ordinary and of special values."""
    if np.dtype(dtype).kind == "b":
        values = [False, True]
    elif np.dtype(dtype).kind in "iu":
        ends = np.iinfo(dtype)
        values = [*np.array([0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100, -1, -2, -7]).astype(dtype)]
        values += [ends.min, ends.max, ends.max // 3]
    else:
        sizes = np.array([0, 1e-3, 0.3, 0.5, 0.9, 1, 1.5, 2.5, 3, 7.3, 21, 300, 5e9, np.inf])
        values = [*sizes, *-sizes, np.nan]
    with np.errstate(over="ignore"):
        return [x.ravel() for x in np.meshgrid(*[np.array(values, dtype)] * 2)]


def check(functions, arrays, roundings=0, floor=0):
    got, expected = mapped(lambda *x: {k: f(*x) for k, f in functions.items()}, *arrays)
    wrong = set()
    for back_end, results in got.items():
        for name in functions:
            for a, b in zip(*map(jax.tree.leaves, (results[name], expected[name])), strict=True):
                assert a.dtype == b.dtype
                if jnp.issubdtype(a.dtype, jnp.floating):
                    error = roundings * float(jnp.finfo(a.dtype).eps)
                    least = error * floor + float(jnp.finfo(a.dtype).tiny) * (roundings > 0)
                    is_right = np.isclose(np.float64(a), np.float64(b), error, least, True)
                else:
                    is_right = a == b
                for k in np.flatnonzero(~is_right)[:2]:
                    wrong.add(
                        f"{name}{[x[k].item() for x in arrays]}: {a[k]}, not {b[k]} ({back_end})"
                    )
    assert not wrong, "\n".join(sorted(wrong))


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_floats(dtype):
    check(SMOOTH, pairs(dtype), roundings=16, floor=1)
    check(EXACT, pairs(dtype))


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_their_derivatives(rng, dtype):
    def derivatives(function):
        return jax.grad(lambda x, y: sum(jax.tree.leaves(function(x, y))), (0, 1))

    arrays = rng.uniform(-3, 3, (2, 300)).astype(dtype)
    check({name: derivatives(f) for name, f in SMOOTH.items()}, arrays, roundings=64, floor=1)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_functions_of_integers(dtype):
    check(INTEGER, pairs(dtype))


def test_functions_of_bools():
    more = named(jnp, "invert", "add bitwise_xor multiply")
    check(COMPARISONS | more | {"where": lambda x, y: jnp.where(x, y, ~y)}, pairs(bool))


def test_conversions():
    types = [bool, *FLOATS, *INTEGERS]
    arrays = [np.resize(np.unique(pairs(dtype)[0]), 30) for dtype in types]
    casts = {
        f"{np.dtype(a)} to {np.dtype(b)}": lambda *x, k=k, b=b: x[k].astype(b)
        for k, a in enumerate(types)
        for b in types
    }
    check(casts, arrays)


def test_branches_loops_and_small_arrays(rng):
    branches = [jnp.sin, lambda x: x * x, lambda x: 2.0]
    functions = {
        "cond": lambda x, y: lax.cond(x > y, lambda: (x, 1), lambda: (y * y, 2)),
        "switch": lambda x, y: lax.switch(y.astype(int), branches, x),
        "select": lambda x, y: jnp.select([x > 1, y > 0], [x, y], 7.0),
        "piecewise": lambda x, y: jnp.piecewise(x, [x < 0, x > 1], [jnp.cos, 3.0, jnp.exp]),
        "fori_loop": lambda x, y: lax.fori_loop(1, 5, lambda k, v: v / 2 + k * jnp.tanh(x * y), x),
        "scan": lambda x, y: lax.scan(
            lambda v, c: (v * y + c, v), x, jnp.arange(3.0), reverse=True
        )[1][0],
        "checkpoint": jax.grad(jax.checkpoint(lambda x, y: jnp.sin(x * y) * x)),
        "polyval": lambda x, y: jnp.polyval(jnp.array([2.0, -1.0, 0.5]), x),
        "softmax": lambda x, y: jax.nn.softmax(jnp.array([x, y, 0.0]))[1],
        "reductions": lambda x, y: (
            (z := jnp.outer(jnp.stack([x, y]), np.arange(3.0))).T.sum(1).max() + z[1].argmin()
        ),
        "ldexp": lambda x, y: jnp.ldexp(x, y.astype(np.int32)),
        "divmod": jnp.divmod,
    }
    check(functions, rng.uniform(-3, 3, (2, 300)), roundings=64, floor=1)


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("lgamma at test_operations.py", lambda x: jnp.sin(lax.lgamma(x))),
        ("while", lambda x: lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)),
        ("a loop of 1000000000 steps", lambda x: lax.fori_loop(0, 10**9, lambda _, x: x * x, x)),
        ("more than 4096 operations", lambda x: lax.fori_loop(0, 5000, lambda _, x: x * x, x)),
        ("on an array of this size", lambda x: (x * np.ones(10**6)).sum()),
        ("with complex", lambda x: abs(x * 1j)),
        ("jax.random", lambda x: jax.random.normal(jax.random.key(x.astype(int)))),
    ],
)
def test_what_cannot_be_compiled_is_named_if_it_is_needed(message, function):
    compiler = Compiler(PLATFORM, "it")
    result = compiler.call(function, x := compiler.input(np.dtype(np.float32)))
    assert len(compiler.finish([], [x]).described["instructions"]) == 1
    with pytest.raises(Uncompilable, match=message):
        compiler.finish([], [result])


def run(described, operands, results):
    text = json.dumps([described, Wiring()._asdict() | {"varying": 0, "kept": []}])
    steps, elements = results[0].shape
    sizes = {"steps": steps, "elements": elements, "width": 1, "pooled": 1, "tier": 0}
    return call("scan_elementwise", operands, results, program=text, **sizes)


def test_random_numbers_are_those_of_jax(rng):
    key, means = jnp.uint32([5, 2**32 - 1]), jnp.float32(rng.uniform(0, 9, 1001))
    compiler = Compiler(PLATFORM, "it")
    words = compiler.random(3)
    program = compiler.finish([], [words, compiled_poisson(compiler, words, Fixed(means, True))])
    results = [jax.ShapeDtypeStruct((2, 1001), dtype) for dtype in (np.uint32, np.float32)]
    got = run(program.described, [key, *program.scalars, *program.rows], results)
    expected = jnp.stack([random_words(key, 3, jnp.uint32([t, 0]), 1001) for t in range(2)])
    assert_equal(got[0], expected)
    assert_equal(got[1], poisson(expected, means))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_stretches_with_a_mean_of_zero_count_nothing(rng, x64, dtype):
    key, means = jnp.uint32([5, 6]), np.zeros(1001, dtype)
    means[[0, 200, 255, 256, 1000]], means[600:700] = 9, rng.uniform(0, 9, 100)
    compiler = Compiler(PLATFORM, "it")
    counts = compiled_poisson(compiler, compiler.random(3), Fixed(jnp.asarray(means), True))
    program = compiler.finish([], [compiler.call(lambda x: 2 * x + 1, counts)])
    results = [jax.ShapeDtypeStruct((2, 1001), dtype)]
    (got,) = run(program.described, [key, *program.scalars, *program.rows], results)
    words = jnp.stack([random_words(key, 3, jnp.uint32([t, 0]), 1001) for t in range(2)])
    assert_equal(got, 2 * poisson(words, jnp.asarray(means)) + 1)


@pytest.mark.parametrize(
    "instruction",
    [
        ["f32", {"apply": ["add", [0, 1]]}],
        ["f32", {"apply": ["shift_left", [0, 0]]}],
        ["f64", {"bitcast": 0}],
        ["f32", {"read": {"input": 0}}],
        ["f32", {"read": {"state": 0}}],
    ],
)
def test_the_handler_refuses_an_unsound_program(instruction):
    described = {"scalars": [], "inputs": [], "updates": [], "outputs": [0]}
    described["instructions"] = [["f32", {"constant": 0}], instruction]
    with pytest.raises(RUN_TIME_ERROR, match="of the program is not valid"):
        np.asarray(run(described, [jnp.zeros(2, np.uint32)], [np.zeros((1, 1), np.float32)])[0])
