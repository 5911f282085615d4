"""Cases of sparse products, synapse ops, and weights that are not stored."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.cases.case import Case, draws, floats, integers, scaled_case, straight_through, words
from tests.support import prepared_matrices, random_spikes, random_structure

SHAPE = ROWS, COLUMNS = 6, 5
ENTRIES = 14


def entry_rows(indptr):
    return (jnp.arange(ENTRIES)[:, None] >= indptr[1:]).sum(axis=1)


def densify(data, indices, indptr):
    data = jnp.broadcast_to(data, ENTRIES)
    return (jax.nn.one_hot(entry_rows(indptr), ROWS).T * data) @ jax.nn.one_hot(indices, COLUMNS)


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
        rows = entry_rows(indptr)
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
    prepared(case, deterministic=i % 2 == 1)
    for i, case in enumerate(SPARSE_CASES)
    # Those of `event_` take arrays, and only a GPU has kernels for deterministic matrices.
    if not case.name.startswith("event_") and (i % 2 == 0 or jax.default_backend() != "cpu")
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


GRAPH = np.tri(*SHAPE, dtype=np.float32)[:, [2, 0, 4, 1, 3]]


TREE = jax.tree.map(np.asarray, jo.K2Tree.from_csr(jo.CSR.fromdense(GRAPH), 2))


TREE_CASES = [
    Case("batch @ tree", lambda s: s @ TREE, lambda s: s @ GRAPH, draws(floats(3, ROWS))),
    scaled_case(
        "adjacent",
        lambda i: TREE.adjacent(i, 2),
        lambda i: jnp.asarray(GRAPH)[i, 2],
        integers(0, ROWS, 4, 3),
    ),
]
