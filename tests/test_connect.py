"""The generators of `jo.connect`: their rules, and seeded tests of their distributions."""

import itertools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from jax_ops.connect import (
    blocks,
    fixed_indegree,
    fixed_outdegree,
    fixed_probability,
    fixed_total,
    small_world_torus,
    torus,
)
from tests.support import assert_equal, entry_rows, peak_bytes, raises_each, random_matrix

KEY = np.uint32([0, 1])
# Of a test that a correct generator fails for one seed in a thousand.
LEAST_P = 1e-3

RULES = {
    "probability": lambda key, *weights: fixed_probability(key, (900, 800), 0.5, *weights),
    "outdegree": lambda key, *weights: fixed_outdegree(key, (900, 800), 500, *weights),
    "indegree": lambda key, *weights: fixed_indegree(key, (3000, 8000), 300, *weights),
    "total": lambda key, *weights: fixed_total(key, (900, 800), 300_000, *weights),
    "small world": lambda key, *weights: small_world_torus(key, 200, 4, *weights),
}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


def counts(W):
    """How often each pair is connected, having checked that rows are sorted."""
    rows, columns, dense = entry_rows(W.indptr), np.asarray(W.indices), np.zeros(W.shape, int)
    assert (np.diff(rows * W.shape[1] + columns) >= 0).all()
    np.add.at(dense, (rows, columns), 1)
    return dense


@given(
    shape=st.tuples(st.integers(0, 12), st.integers(0, 12)),
    fill=st.sampled_from([0, 0.2, 0.5, 0.8, 1]),
    allow_self=st.booleans(),
    allow_repeats=st.booleans(),
)
def test_counts_and_options_hold_from_empty_to_full(shape, fill, allow_self, allow_repeats):
    options = {"allow_self": allow_self, "allow_repeats": allow_repeats}
    allowed = np.ones(shape, bool) if allow_self else ~np.eye(*shape, dtype=bool)
    for rule, axis in (fixed_outdegree, 1), (fixed_indegree, 0), (fixed_total, None):
        room = np.min(allowed.sum(axis), initial=allowed.size)
        wanted = int(room * fill * (1 + 2 * allow_repeats))
        dense = counts(rule(KEY, shape, wanted, **options))
        assert (dense.sum(axis) == wanted).all()
        assert not dense[~allowed].any() and (allow_repeats or (dense <= 1).all())
    dense = counts(fixed_probability(KEY, shape, fill, allow_self=allow_self))
    assert (allowed * (fill == 1) <= dense).all() and (dense <= allowed * (fill > 0)).all()


def assert_fits(samples, distribution):
    """A chi-square test, in bins of about equal chance."""
    edges = np.unique(distribution.ppf(np.linspace(0.05, 0.95, 12)))
    chances = np.diff(distribution.cdf(edges), prepend=0, append=1)
    found = np.bincount(np.searchsorted(edges, samples), minlength=len(chances))
    assert scipy.stats.chisquare(found, chances * len(samples)).pvalue > LEAST_P


@pytest.mark.parametrize("p", [0.02, 0.5, 0.9])
def test_degrees_have_their_distributions(p):
    n, binomial = 1500, scipy.stats.binom(1500, p)
    k, repeating = round(p * n), {"allow_repeats": True}
    with_repeats = scipy.stats.binom(n * k, 1 / n)
    for rule, size, options, axes, distribution in (
        (fixed_probability, p, {}, [0, 1], binomial),
        (fixed_outdegree, k, {}, [0], binomial),
        (fixed_indegree, k, {}, [1], binomial),
        (fixed_outdegree, k, repeating, [0], with_repeats),
        (fixed_total, n * k, {}, [0, 1], scipy.stats.hypergeom(n * n, n, n * k)),
        (fixed_total, n * k, repeating, [0, 1], with_repeats),
    ):
        drawn = [counts(rule(key, (n, n), size, **options)) for key in jax.random.split(KEY, 3)]
        for axis in axes:
            assert_fits(np.concatenate([matrix.sum(axis) for matrix in drawn]), distribution)


@pytest.mark.parametrize("degree", [2, 4])
def test_every_set_of_targets_is_equally_likely(degree):
    rows = np.asarray(fixed_outdegree(KEY, (100_000, 6), degree).indices).reshape(-1, degree)
    sets = Counter(map(tuple, rows.tolist()))
    assert set(sets) == set(itertools.combinations(range(6), degree))
    assert scipy.stats.chisquare(list(sets.values())).pvalue > LEAST_P


@pytest.mark.parametrize("repeats", [False, True])
def test_every_matrix_of_a_total_has_its_chance(repeats):
    keys = np.asarray(jax.random.split(KEY, 600))
    drawn = (fixed_total(key, (3, 2), 2, allow_self=False, allow_repeats=repeats) for key in keys)
    found = Counter(tuple(counts(W).ravel()) for W in drawn)
    assert len(found) == (10 if repeats else 6)
    orders = np.array([2 // max(matrix) for matrix in found])
    assert scipy.stats.chisquare(list(found.values()), 600 * orders / orders.sum()).pvalue > LEAST_P


def test_blocks_of_rows_are_independent():
    rows = np.asarray(fixed_outdegree(KEY, (4096, 10**6), 128).indices).reshape(4096, 128)
    assert len(np.unique(rows, axis=0)) == 4096


def torus_distances(side):
    y, x = np.divmod(np.arange(side * side), side)
    return sum(np.minimum(abs(a - a[:, None]), side - abs(a - a[:, None])) for a in (y, x))


@pytest.mark.parametrize(("side", "shortcuts"), [(3, 0), (3, 4), (4, 9), (7, 0), (30, 4)])
def test_a_torus_with_shortcuts(side, shortcuts):
    distances, dense = torus_distances(side), counts(small_world_torus(KEY, side, shortcuts))
    assert_equal(counts(torus(side)), distances == 1)
    assert_equal(dense * (distances <= 1), distances == 1)
    assert dense.max() == 1 and (dense.sum(1) == 4 + shortcuts).all()


def test_shortcuts_reach_every_distance_alike():
    distances, dense = torus_distances(30), counts(small_world_torus(KEY, 30, 20))
    found, room = (np.bincount(distances.ravel(), w)[2:] for w in (dense.ravel(), None))
    assert scipy.stats.chisquare(found, room * found.sum() / room.sum()).pvalue > LEAST_P


@every_rule
def test_the_key_alone_decides(rule, monkeypatch):
    def arrays(key):
        return [np.asarray(x).tobytes() for x in jax.tree.leaves(rule(key, jax.random.normal))]

    first = arrays(jax.random.key(1))
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    monkeypatch.setattr("jax_ops._connect.blocks._PART_ENTRIES", 1 << 30)
    assert arrays(jax.random.PRNGKey(1)) == first
    assert all(a != b for a, b in zip(arrays(jax.random.key(2))[:2], first, strict=False))


@every_rule
def test_weights(rule):
    shared, drawn = rule(KEY, 0.5), rule(KEY, jax.nn.initializers.normal(2.0))
    assert (shared.data.shape, shared.data, drawn.data.shape) == ((), 0.5, (drawn.nnz,))
    assert_equal(shared.indices, drawn.indices)
    assert scipy.stats.kstest(drawn.data, scipy.stats.norm(0, 2).cdf).pvalue > LEAST_P


def test_traced_keys_and_weights():
    keys = jax.random.split(jax.random.key(0), 3)
    rule = lambda key: fixed_indegree(key, (9, 8), 3, jax.random.uniform).todense()
    assert_equal(jax.jit(jax.vmap(rule))(keys), [rule(key) for key in keys])
    total = lambda weight: fixed_probability(KEY, (4, 5), 1.0, weight).todense().sum()
    assert jax.jit(jax.grad(total))(1.0) == 20


def test_memory_follows_the_entries():
    shape = 200_000, 2**31 - 1

    def build():
        built = [
            fixed_probability(KEY, shape, 5 / shape[1]),
            fixed_outdegree(KEY, shape, 5),
            fixed_total(KEY, shape, 10**6),
            fixed_indegree(KEY, (200_000, 200_000), 5),
        ]
        assert all(abs(W.nnz - 10**6) < 5000 for W in built)

    assert peak_bytes(build) < 100e6


def test_blocks_join_like_dense_ones(rng):
    A, B = random_matrix(rng, [3, 0, 5], 4), random_matrix(rng, [2, 2, 0], 6, np.int8)
    C, D = random_matrix(rng, [1, 0, 4, 2, 2, 0], 2).T, fixed_total(KEY, (2, 4), 5, 0.5)
    empty = fixed_total(KEY, (0, 4), 0)
    W = blocks([[A, B, None], [empty, None, None], [None, C, D.prepare()]])
    A, B, C, D = (X.todense() for X in (A, B, C, D))
    assert_equal(W.todense(), np.block([[A, B, np.zeros((3, 4))], [np.zeros((2, 4)), C, D]]))


def test_blocks_keep_a_shared_weight_and_pass_gradients_on():
    A = torus(3, 2.0)
    assert blocks([[A, A]]).data.shape == ()
    assert_equal(blocks([[A], [A.with_data(3.0)]]).data, np.repeat([2, 3], 36))
    total = lambda weight: blocks([[A.with_data(weight), A, A.with_data(weight)]]).todense().sum()
    assert jax.jit(jax.grad(total))(1.0) == 72


ONE, TWO = jo.CSR.fromdense(np.ones((1, 1))), jo.CSR.fromdense(np.ones((2, 1)))
HUGE = 2**31 - 1, 2**31 - 1

test_errors = raises_each(
    {
        ValueError: {
            "p is 1.5, but must be from 0 to 1": lambda: fixed_probability(KEY, (2, 2), 1.5),
            "p is nan": lambda: fixed_probability(KEY, (2, 2), np.nan),
            "outdegree must be from 0 to 2, got 3": lambda: fixed_outdegree(KEY, (9, 2), 3),
            "indegree must be from 0 to 1, got 2": lambda: fixed_indegree(
                KEY, (2, 9), 2, allow_self=False
            ),
            "total must be from 0 to 4, got 5": lambda: fixed_total(KEY, (2, 2), 5),
            "total must be from 0 to 0": lambda: fixed_total(
                KEY, (1, 1), 1, allow_self=False, allow_repeats=True
            ),
            "at most 34359738368 entries": lambda: fixed_probability(KEY, HUGE, 0.5),
            "need a 64-bit indptr": lambda: fixed_outdegree(KEY, HUGE, 2),
            "side must be from 3 to 46340, got 2": lambda: torus(2),
            "shortcuts must be from 0 to 4, got 5": lambda: small_world_torus(KEY, 3, 5),
            "weights must be a scalar or an initializer": lambda: torus(3, np.ones(36)),
            "data must have shape (36,)": lambda: torus(3, lambda *_: jnp.ones(5), key=KEY),
            "row 0 of grid must have blocks of one height, got [1, 2]": lambda: blocks(
                [[ONE, TWO]]
            ),
            "column 1 of grid must have blocks of one width, got []": lambda: blocks([[ONE, None]]),
            "grid must have rows of one length, got [1, 2]": lambda: blocks([[ONE], [ONE, ONE]]),
        },
        TypeError: {
            "key must be one key": lambda: fixed_total(0, (2, 2), 1),
            "key must be concrete": lambda: jax.jit(fixed_probability, static_argnums=(1, 2))(
                KEY, (2, 2), 0.5
            ),
            "p must be a concrete number": lambda: fixed_probability(KEY, (2, 2), [0.5, 0.5]),
            "allow_self must be True or False": lambda: fixed_total(
                KEY, (2, 2), 1, allow_self="no"
            ),
            "torus needs a key": lambda: torus(3, jax.random.normal),
            "grid must be a list of rows": lambda: blocks([ONE, ONE]),
            "grid[0][0] must be a CSR, CSC or None, got ndarray": lambda: blocks([[np.eye(2)]]),
            "must have concrete structure": lambda: jax.jit(blocks)([[ONE]]),
        },
    }
)
