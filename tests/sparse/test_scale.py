"""What products cost in memory and launches, and sizes past 32 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.support import assert_equal, large, needs_memory

N, ENTRIES = 100_000, 50_000_000


def abstract(shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def abstract_matrix(data):
    arrays = data, abstract((ENTRIES,), np.int32), abstract((N + 1,), np.int32)
    return jax.eval_shape(lambda *arrays: jo.CSR(arrays, shape=(N, N)), *arrays)


def scratch_bytes(function, *args, **options):
    return jax.jit(function, **options).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "weights", [abstract((ENTRIES,)), abstract((ENTRIES,), np.int8), abstract(())]
)
@pytest.mark.parametrize(("batch", "values"), [(1, 8), (8, 9), (64, 65)])
def test_scratch_is_a_few_values_for_each_source(weights, batch, values):
    """A batch may be copied once, to lay its vectors side by side."""
    W, s = abstract_matrix(weights), abstract((batch, N))
    for product in (lambda W, s: s @ W), (lambda W, s: s @ W.T):
        assert scratch_bytes(product, W, s) <= 4 * values * N


@pytest.mark.parametrize("weights", [abstract((ENTRIES,)), abstract(())])
def test_gradients_build_nothing_as_large_as_the_entries(weights):
    gradients = jax.grad(lambda data, W, s: jnp.square(s @ W.with_data(data)).sum(), (0, 2))
    assert (
        scratch_bytes(gradients, weights, abstract_matrix(weights), abstract((8, N)))
        < 5 * 4 * 8 * N  # Under five arrays like the batch.
    )


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_prepared_training_step_builds_nothing_as_large_as_the_entries(deterministic):
    W = jax.eval_shape(
        lambda W: W.sorted_indices().prepare(deterministic), abstract_matrix(abstract((ENTRIES,)))
    )
    for product in (lambda W, s: s @ W), (lambda W, s: s @ W.T):
        loss = lambda data, W, s, product=product: jnp.square(product(W.with_data(data), s)).sum()
        # Exact sums are four words each.
        arrays = 5 + 4 * deterministic
        assert (
            scratch_bytes(jax.grad(loss, (0, 2)), W.data, W, abstract((32, N)))
            < arrays * 4 * 32 * N
        )


def test_accumulate_uses_a_donated_buffer(preparation):
    W, y = jo.CSR.fromdense(np.eye(100)), jnp.zeros((50, 100)) + 1
    address = y.unsafe_buffer_pointer()
    result = jax.jit(jo.accumulate, donate_argnums=0)(y, np.ones((50, 100), bool), W)
    assert result.unsafe_buffer_pointer() == address
    assert_equal(result, np.full((50, 100), 2))


def test_vmap_over_spikes_is_one_batched_call():
    nested = jax.vmap(jax.vmap(lambda W, s: W @ s, (None, 0)), (None, 1))
    text = jax.jit(nested).lower(abstract_matrix(abstract(())), abstract((4, 5, N))).as_text()
    assert text.count("custom_call @jax_ops") == 1
    assert "while" not in text


# Just over 2^31 elements.
BATCH, WIDTH = 2**15 + 1, 2**16


@large
@pytest.mark.parametrize("transposed", [False, True])
def test_the_last_of_2_to_the_31_elements_arrives(transposed, preparation):
    if preparation == "deterministic" and jax.default_backend() == "gpu":
        needs_memory(50)

    def corner(rows, columns):
        build = lambda m, n: jo.CSR.from_edges([m - 1], [n - 1], 3.0, shape=(m, n))
        return build(columns, rows).T if transposed else build(rows, columns)

    last_spike = jax.jit(
        lambda n: (jnp.arange(BATCH) == BATCH - 1)[:, None] & (jnp.arange(n) == n - 1),
        static_argnums=0,
    )
    assert_equal((last_spike(WIDTH) @ corner(WIDTH, 1))[:, 0], 3 * np.eye(1, BATCH, BATCH - 1)[0])

    y = last_spike(1) @ corner(1, WIDTH)
    assert (y[-1, -1], jax.jit(lambda y: y.sum(axis=1).sum())(y)) == (3, 3)


@large
def test_more_than_2_to_the_31_entries(x64):
    entries = 2**31 + 5000
    indptr = np.array([0, 2**30, entries - 4500, entries])

    @jax.jit
    def products(indptr):
        indices = (jnp.arange(entries) >= entries - 3).astype(np.int32)
        W = jo.CSR((np.int8(1), indices, indptr), shape=(3, 2))
        return jnp.array([False, False, True]) @ W, W @ jnp.array([False, True])

    scattered, gathered = products(indptr)
    assert_equal(scattered, [4497, 3])
    assert_equal(gathered, [0, 0, 3])
