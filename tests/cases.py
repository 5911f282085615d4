"""The table of ops that the tests of rules, sharding and export walk. A new op adds cases here."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.support import prepared_matrices, random_spikes, random_structure


@dataclass(frozen=True)
class Case:
    name: str
    op: Callable
    # The same in dense JAX, differentiable as the op should be.
    dense: Callable
    # From a generator to the arguments. Every draw has the same shapes.
    draw: Callable
    # False where the derivative is straight-through or the op computes in f32 alone, so
    # that finite differences disagree.
    has_exact_derivative: bool = True


SHAPE = ROWS, COLUMNS = 6, 5
ENTRIES = 14


def densify(data, indices, indptr):
    rows = (jnp.arange(ENTRIES)[:, None] >= indptr[1:]).sum(axis=1)
    data = jnp.broadcast_to(data, ENTRIES)
    return (jax.nn.one_hot(rows, ROWS).T * data) @ jax.nn.one_hot(indices, COLUMNS)


def floats(*shape):
    return lambda rng: rng.normal(size=shape).astype(np.float32)


def straight_through(value, x):
    return x + jax.lax.stop_gradient(value - x)


def sparse_case(name, op, dense, *shapes, weights=(ENTRIES,), spikes=np.float32, **options):
    """`op` and `dense` take a matrix, and then one operand of each shape."""

    def draw(rng):
        lengths = rng.permutation([0, 0, 1, 3, 4, 6])
        operands = [random_spikes(rng, shape, spikes, rate=1) for shape in shapes]
        for operand in operands:
            operand.flat[rng.permutation(operand.size)[::3]] = 0
        data = rng.normal(size=weights).astype(np.float32)
        return data, *random_structure(rng, lengths, COLUMNS), *operands

    return Case(
        name,
        lambda *args: op(jo.CSR(args[:3], shape=SHAPE), *args[3:]),
        lambda *args: dense(densify(*args[:3]), *args[3:]),
        draw,
        **options,
    )


def raw(function, **options):
    return lambda W, x: function(W.data, W.indices, W.indptr, x, shape=SHAPE, **options)


def left(W, s):
    return s @ W


def right(W, s):
    return W @ s


def weight_gradient(data, indices, indptr, s, cotangent):
    build = lambda data: jo.CSR((data, indices, indptr), shape=SHAPE)
    return jax.grad(lambda data: (s @ build(data) * cotangent).sum())(data)


def dense_weight_gradient(data, indices, indptr, s, cotangent):
    return jax.grad(lambda data: (s @ densify(data, indices, indptr) * cotangent).sum())(data)


_gradient = sparse_case("", None, None, (3, ROWS), (3, COLUMNS))

SPARSE_CASES = [
    sparse_case("s @ W", left, left, (ROWS,)),
    sparse_case("W @ s", right, right, (COLUMNS,)),
    sparse_case("bool batch @ W", left, left, (2, 3, ROWS), spikes=bool),
    sparse_case("W @ bool matrices", right, right, (2, COLUMNS, 3), spikes=bool),
    sparse_case("batch @ shared", left, left, (3, ROWS), weights=()),
    sparse_case("shared @ counts", right, right, (COLUMNS,), weights=(1,), spikes=np.int8),
    sparse_case("s @ W.T", lambda W, s: s @ W.T, lambda W, s: s @ W.T, (3, COLUMNS)),
    sparse_case(
        "accumulate",
        lambda W, s, y: jo.accumulate(y, s, W),
        lambda W, s, y: y + s @ W,
        (3, ROWS),
        (3, COLUMNS),
    ),
    sparse_case("event_csrmv", raw(jo.event_csrmv), lambda W, v: v @ W.T, (3, COLUMNS)),
    sparse_case(
        "event_csrmm of events",
        raw(jo.event_csrmm, transpose=True, float_as_event=True),
        lambda W, B: W.T @ straight_through(B != 0, B),
        (ROWS, 3),
        has_exact_derivative=False,
    ),
    Case("weight gradient", weight_gradient, dense_weight_gradient, _gradient.draw),
]


def prepared(case, deterministic):
    """The same case, with its matrix prepared as it is built."""

    def op(*args):
        with prepared_matrices(deterministic):
            return case.op(*args)

    return replace(case, name=f"{case.name}, prepared", op=op)


SLOTS = 3


def delayed_case(name, batch, **options):
    """Arrivals of one step, and the ring that is left."""
    plain = sparse_case(name, None, None, (*batch, SLOTS, COLUMNS), (*batch, ROWS), **options)

    def draw(rng):
        *arrays, ring, s = plain.draw(rng)
        delays, step = rng.integers(SLOTS, size=ENTRIES, dtype=np.int8), rng.integers(-9, 9)
        return *arrays, delays, np.float32(ring), np.array(step, np.int32), s

    def op(data, indices, indptr, delays, ring, step, s):
        W = jo.CSR((data, indices, indptr), shape=SHAPE)
        # `prepare` moves entries, and their delays must follow.
        delays = jo.CSR((delays, indices, indptr), shape=SHAPE).data
        arrived, ring = jo.take_arrivals(jo.deliver_delayed(ring, step, s, W, delays), step)
        return ring + jnp.sin(arrived)[..., None, :]

    def dense(data, indices, indptr, delays, ring, step, s):
        lands = [(step + delays) % SLOTS == slot for slot in range(SLOTS)]
        ring += jnp.stack([s @ densify(data * here, indices, indptr) for here in lands], -2)
        is_now = jnp.arange(SLOTS)[:, None] == step % SLOTS
        return ring * ~is_now + jnp.sin((ring * is_now).sum(-2, keepdims=True))

    return Case(name, op, dense, draw)


def update_case(name, on_post, batch=()):
    sizes = (ROWS, COLUMNS) if on_post else (COLUMNS, ROWS)
    plain = sparse_case(name, None, None, *((*batch, size) for size in sizes), spikes=bool)

    def draw(rng):
        *arrays, values, s = plain.draw(rng)
        return *arrays, np.float32(rng.uniform([-1, 0.5], [-0.5, 1])), floats(*values.shape)(rng), s

    def op(data, indices, indptr, bounds, values, s):
        update = jo.update_on_post if on_post else jo.update_on_pre
        return update(jo.CSR((data, indices, indptr), shape=SHAPE), s, values, bounds).todense()

    def dense(data, indices, indptr, bounds, values, s):
        rows = (jnp.arange(ENTRIES)[:, None] >= indptr[1:]).sum(axis=1)
        own, other = (indices, rows) if on_post else (rows, indices)
        fired, values = jnp.atleast_2d(s)[:, own], jnp.atleast_2d(values)[:, other]
        changed = jnp.clip(data + (fired * values).sum(0), bounds[0], bounds[1])
        return densify(jnp.where(fired.any(0), changed, data), indices, indptr)

    return Case(name, op, dense, draw)


def low_rank_case(name, product, *shapes):
    return sparse_case(
        name,
        lambda W, U, V, *rest: product(jo.LowRank(W, U, V), *rest),
        lambda W, U, V, *rest: product(W * (U @ V.T), *rest),
        (ROWS, 2),
        (COLUMNS, 2),
        *shapes,
        weights=(),
    )


def with_unit_weights(case):
    """The first argument becomes a factor on the result."""
    unit = lambda function: lambda gain, *args: gain * function(np.float32(1), *args)
    return replace(case, op=unit(case.op), dense=unit(case.dense))


SPARSE_CASES += [
    delayed_case("delays", ()),
    delayed_case("delays of a bool batch, shared", (2,), weights=(), spikes=bool),
    update_case("update_on_pre", on_post=False),
    update_case("update_on_post", on_post=True),
    update_case("update_on_post of a batch", on_post=True, batch=(3,)),
    with_unit_weights(low_rank_case("batch @ low rank", left, (3, ROWS))),
    with_unit_weights(low_rank_case("low rank @ s", right, (COLUMNS,))),
]
SPARSE_CASES += [
    prepared(case, deterministic=i % 2 == 0)
    for i, case in enumerate(SPARSE_CASES)
    if not case.name.startswith("event_")  # These take arrays, not a matrix.
]


def scaled_case(name, op, dense, draw_operand, **options):
    """For an op of one array. A float factor on its result gives every case a gradient."""
    return Case(
        name,
        lambda gain, x: gain * op(x),
        lambda gain, x: gain * dense(x),
        with_scalar(0.5, 1, draw_operand),
        **options,
    )


def dense_threshold(x, k):
    return jnp.maximum(abs(x).mean(-1, keepdims=True) / k, abs(x).max(-1, keepdims=True) / 5)


def float_counts(k, x):
    counts, threshold = jo.dynamic_spikes(x, k, max_count=5, dtype=x.dtype)
    return counts + counts * threshold


def dense_float_counts(k, x):
    threshold = dense_threshold(x, k)
    rounded = straight_through(jnp.round(x / threshold) * threshold, x)
    return rounded / threshold + rounded


def dense_int8(w):
    scales = abs(w.reshape(2, 2, 4)).max(-1, keepdims=True) / 127
    return (jnp.round(w.reshape(2, 2, 4) / scales) * scales).reshape(2, 8)


def dense_delta(threshold, x):
    level, train = x[0], []
    for value in x:
        train.append(1 * (value - level >= threshold) - 1 * (level - value >= threshold))
        level = level + train[-1] * threshold
    return jnp.stack(train) * threshold


def with_scalar(low, high, draw):
    return lambda rng: (np.array(rng.uniform(low, high), np.float32), draw(rng))


def dense_signed_bits(counts):
    return jnp.stack([jnp.sign(counts) * (abs(counts) // bit % 2) for bit in (4, 2, 1)])


def counts(rng):
    return rng.integers(-7, 8, (2, 35), np.int32)


ENCODING_CASES = [
    Case(
        "float counts",
        float_counts,
        dense_float_counts,
        with_scalar(1.5, 3, floats(4, 9)),
        has_exact_derivative=False,
    ),
    Case(
        "threshold",
        lambda k, x: jo.dynamic_spikes(x, k, max_count=5)[1],
        lambda k, x: dense_threshold(x, k),
        with_scalar(1.5, 3, floats(4, 9)),
    ),
    scaled_case(
        "encode",
        lambda counts: jo.encode_spikes(counts, "signed_bitwise", 3),
        dense_signed_bits,
        counts,
    ),
    scaled_case(
        "packed round trip",
        lambda c: jo.decode_spikes(jo.encode_spikes(c, "ternary", 9, packed=True), "ternary", 35),
        lambda counts: counts,
        counts,
    ),
    scaled_case(
        "decode",
        lambda train: jo.decode_spikes(train, "twos_complement"),
        lambda train: -4 * train[0] + 2 * train[1] + train[2],
        lambda rng: rng.integers(0, 2, (3, 2, 5), np.int8),
    ),
    Case(
        "delta",
        lambda threshold, x: jo.delta_code(x, threshold) * threshold,
        dense_delta,
        with_scalar(0.3, 0.9, floats(4, 3)),
    ),
    scaled_case(
        "dequantize",
        lambda w: jo.quantize_int8(w, 4).dequantize(w.dtype),
        dense_int8,
        floats(2, 8),
        has_exact_derivative=False,
    ),
    scaled_case(
        "fake quantize",
        lambda w: jo.fake_quantize_int8(w, 4),
        lambda w: straight_through(dense_int8(w), w),
        floats(2, 8),
        has_exact_derivative=False,
    ),
]


def linear_case(name, op, dense, draw_input, *shapes, **options):
    """`op` takes weights, an array of each shape, and the input. `dense` takes them dequantized."""

    def draw(rng):
        scales, values = (
            rng.uniform(0.002, 0.004, (3, 2)),
            rng.integers(-127, 128, (3, 40), np.int8),
        )
        return np.float32(scales), values, *(floats(*s)(rng) for s in shapes), draw_input(rng)

    def quantized(scales, values):  # The constructor would turn f64 scales into f32.
        return jo.QuantizedInt8.tree_unflatten(32, (values, scales))

    return Case(
        name,
        lambda scales, values, *args: op(quantized(scales, values), *args),
        lambda scales, values, *args: dense(values * scales[:, np.arange(40) // 32], *args),
        draw,
        **options,
    )


def dense_layer(w, bias, x):
    threshold = dense_threshold(x, 3)
    return straight_through(jnp.round(x / threshold) * threshold, x) @ w.T + bias


def int8_matmul(Q, a):
    return jo.int8_matmul(a, Q)


LINEAR_CASES = [
    linear_case("int8_matmul of floats", int8_matmul, lambda w, a: a @ w.T, floats(2, 40)),
    linear_case(
        "int8_matmul of counts",
        int8_matmul,
        lambda w, a: a @ w.T,
        lambda rng: rng.integers(-2, 3, (2, 40), np.int32),
    ),
    linear_case(
        "spike_linear",
        lambda Q, bias, x: jo.spike_linear(x, Q, bias, max_count=5),
        dense_layer,
        floats(2, 40),
        (3,),
        has_exact_derivative=False,
    ),
]


def words(*shape):
    return lambda rng: rng.integers(2**32, size=shape, dtype=np.uint32)


def dense_bits(words, n):
    return (words[..., np.arange(n) // 32] >> np.arange(n, dtype=np.uint32) % 32 & 1).astype(int)


def dense_sign(x):
    return straight_through(jnp.where(x > 0, 1, -1), jnp.where(abs(x) <= 1, x, 0))


BIT_CASES = [
    scaled_case(
        "pack_bits",
        lambda x: jo.pack_bits(x) / 64,
        lambda x: ((x > 0) @ 2 ** np.arange(6))[:, None] / 64,
        floats(3, 6),
    ),
    scaled_case(
        "unpack_bits", lambda x: jo.unpack_bits(x, 40), lambda x: dense_bits(x, 40), words(3, 2)
    ),
    Case(
        "bit_matmul",
        lambda gain, b, a: gain * jo.bit_matmul(a, b, 40, "spike"),
        lambda gain, b, a: gain * (dense_bits(a, 40) @ (2 * dense_bits(b, 40) - 1).T),
        lambda rng: (
            np.array(rng.uniform(0.1, 0.2), np.float32),
            words(4, 2)(rng),
            words(2, 3, 2)(rng),
        ),
    ),
    Case(
        "binary_linear",
        lambda w, x: jo.binary_linear(x, w),
        lambda w, x: dense_sign(x) @ dense_sign(w).T,
        lambda rng: (floats(3, 35)(rng), floats(2, 35)(rng)),
        has_exact_derivative=False,
    ),
]


def procedural_case(name, product, weights, *shapes):
    def draw(rng):
        operands = [random_spikes(rng, shape, np.float32, rate=0.7) for shape in shapes]
        return np.array(np.sort(rng.normal(size=2))[weights], np.float32), words(2)(rng), *operands

    def build(weights, key):
        return jo.Procedural(key, SHAPE, 3, weights)

    return Case(
        name,
        lambda weights, key, *rest: product(build(weights, key), *rest),
        lambda weights, key, *rest: product(build(weights, key).todense(), *rest),
        draw,
    )


PROCEDURAL_CASES = [
    procedural_case("batch @ procedural", left, slice(None), (3, ROWS)),
    procedural_case("shared procedural @ s", right, 0, (COLUMNS,)),
]


def dense_moments(snippets, ids):
    """Of three segments, as one array."""
    members = jax.nn.one_hot(ids, 3, dtype=snippets.dtype).T
    mean = members @ snippets / jnp.maximum(members.sum(1, keepdims=True), 1)
    return mean + members @ (snippets - members.T @ mean) ** 2 / 4


def dense_templates(channels, times, units, traces):
    windows = jax.nn.one_hot(times[:, None] + np.arange(-1, 2), 12, dtype=traces.dtype) @ traces
    chosen = windows @ jax.nn.one_hot(channels[units % 3], 4, dtype=traces.dtype).mT
    return dense_moments(chosen.reshape(7, -1), jnp.where((times >= 1) & (times <= 10), units, -1))


def as_one(moments):
    return (moments.mean + moments.m2 / 4).reshape(3, -1)


def integers(low, high, *shape):
    return lambda rng: rng.integers(low, high, shape, np.int32)


def draws(*each):
    return lambda rng: tuple(draw(rng) for draw in each)


TEMPLATE_CASES = [
    Case(
        "segment_moments",
        lambda ids, snippets: as_one(jo.segment_moments(snippets, ids, 3)),
        lambda ids, snippets: dense_moments(snippets, ids),
        draws(integers(-1, 4, 9), floats(9, 2)),
    ),
    Case(
        "spike_templates",
        lambda channels, times, units, traces: as_one(
            jo.spike_templates(traces, times, units, 3, 1, 2, channels)
        ),
        dense_templates,
        draws(integers(-1, 4, 3, 2), integers(0, 12, 7), integers(0, 4, 7), floats(12, 4)),
    ),
]

CASES = SPARSE_CASES + PROCEDURAL_CASES + ENCODING_CASES + LINEAR_CASES + BIT_CASES + TEMPLATE_CASES


def for_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


every_case = for_cases(CASES)


def float_positions(args):
    return tuple(i for i, arg in enumerate(args) if jnp.issubdtype(arg.dtype, jnp.floating))


def of_floats(function, args):
    """The function of its float arguments alone, and those arguments."""
    positions = float_positions(args)

    def partial(*floats):
        given = dict(zip(positions, floats, strict=True))
        return function(*(given.get(i, arg) for i, arg in enumerate(args)))

    return partial, tuple(jnp.asarray(args[i]) for i in positions)


def value_and_gradients(function, args):
    loss = lambda *args: jnp.sin(function(*args)).sum()
    return jax.value_and_grad(loss, float_positions(args))


def stack(case, rng, count):
    return tuple(map(np.stack, zip(*(case.draw(rng) for _ in range(count)), strict=True)))
