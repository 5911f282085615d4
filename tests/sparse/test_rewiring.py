import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_ops as jo
from tests.support import assert_close, assert_equal, raises_each

SHAPE, ENTRIES = (30, 20), 400


def drawn(rng):
    edges = (rng.integers(0, size - 2, ENTRIES) for size in SHAPE)
    return jo.CSR.from_edges(*edges, np.float32(rng.uniform(1, 2, ENTRIES)), shape=SHAPE)


def dense(rows, columns, values):
    total = np.zeros(SHAPE)
    np.add.at(total, (rows, columns), values)
    return total


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
@pytest.mark.parametrize("is_mask", [False, True])
def test_edges_and_their_values_stay_together(rng, preparation, transform, is_mask):
    for W in drawn(rng), drawn(rng).tocsc():
        chosen, other = rng.permutation(ENTRIES)[:50], np.float32(rng.normal(size=ENTRIES))
        ends = [rng.integers(0, size, ENTRIES) for size in SHAPE]
        mask = np.isin(range(ENTRIES), chosen)
        given = (mask, *ends) if is_mask else (chosen, *(x[chosen] for x in ends))

        def rewired(W, other, *given):
            V, move = W.rewire(*given)
            return V, move({"array": other, "matrix": W.with_data(other), "count": 3})

        V, state = transform(rewired)(W, other, *given)
        old = W.to_scipy_sparse().tocoo().coords
        places = [np.where(mask, *pair) for pair in zip(ends, old, strict=True)]
        assert ("prepared" in repr(V)) == ("prepared" in repr(W)) and state["count"] == 3
        for M, values in (
            (V, W.data * ~mask),
            (V.with_data(1.0), 1),
            (V.with_data(state["array"]), other * ~mask),
            (state["matrix"], other * ~mask),
        ):
            assert_close(np.eye(30, dtype=bool) @ M, dense(*places, values), 1e-5)
            assert_close(M @ np.eye(20, dtype=bool), dense(*places, values), 1e-5)


def test_pruning_and_regrowing_in_a_loop_finds_the_true_edges(rng):
    target = np.eye(12, dtype=np.float32)[rng.permutation(12)]
    W = jo.connect.fixed_outdegree(jax.random.key(0), (12, 12), 4).with_data(jnp.zeros(48))
    optimizer, x = optax.adam(0.1), np.eye(12, dtype=np.float32)

    def train(carry, _):
        W, state = carry
        gradient = jo.sampled_outer(W, x, x @ W - target).data
        changes, state = optimizer.update(gradient, state)
        return (W.with_data(W.data + changes), state), None

    def cycle(carry, key):
        W, state = jax.lax.scan(train, carry, length=40)[0]
        weakest = jax.lax.top_k(-abs(W.data), 16)[1]
        W, move = W.rewire(weakest, *jax.random.randint(key, (2, 16), 0, 12))
        return (W, move(state)), None

    first = W.sorted_indices().prepare(), optimizer.init(W.data)
    (W, _), _ = jax.lax.scan(cycle, first, jax.random.split(jax.random.key(1), 100))
    assert abs(W.todense() - target).max() < 0.1


def test_a_traced_position_out_of_range_is_padding():
    V = jax.jit(lambda k: eye().rewire(k, [0, 1, 2], [2, 2, 0])[0])(np.array([-1, 3, 0]))
    assert_equal(V.with_data(1.0).todense(), [[0, 0, 0], [0, 1, 0], [1, 0, 1]])
    with pytest.raises(Exception, match="twice"):
        jax.block_until_ready(jax.jit(lambda k: eye().rewire(k, k, k)[0])(np.array([1, 1])))


def eye():
    return jo.CSR.fromdense(np.eye(3))


test_errors = raises_each(
    {
        ValueError: {
            "twice": lambda: eye().rewire([1, 1], [0, 0], [1, 2]),
            "shape of where": lambda: eye().rewire([True, False, False], [0], [1]),
            "pre[0] is 3": lambda: eye().rewire([0], [3], [1]),
            "this matrix's part": lambda: eye().rewire([0], [0], [1])[1](jnp.ones(4)),
            "same entries": lambda: eye().rewire([0], [0], [1])[1](eye()[::-1]),
        }
    }
)
