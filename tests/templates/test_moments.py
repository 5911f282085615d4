"""`segment_moments` and `merge_moments`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from jax_ops._templates import windows
from tests.support import assert_close, assert_equal, large, raises_each, saved_as
from tests.templates.reference import assert_moments, two_pass


@pytest.mark.parametrize(
    ("count", "shape", "segments"),
    [
        (1, (3,), 1),
        (700, (), 5),
        (5000, (4, 9), 7),
        (9000, (5,), 3000),
        (3000, (2,), 70_000),
        (50, (9001,), 3),
        (4200, (8200,), 2),
        (300_000, (1,), 255),
        (0, (3,), 2),
        (6, (0, 2), 2),
        (6, (2,), 0),
    ],
)
def test_shapes_with_half_in_one_segment(rng, count, shape, segments):
    snippets = rng.standard_normal((count, *shape), np.float32)
    ids = np.where(rng.random(count) < 0.5, segments // 2, rng.integers(-1, segments + 1, count))
    moments = jo.segment_moments(snippets, ids, segments)
    assert_moments(moments, two_pass(snippets, ids, segments))
    again = jo.segment_moments(snippets, ids, segments)
    assert_equal(again.mean, moments.mean)
    assert_equal(again.m2, moments.m2)


def test_segments_that_end_at_every_place_in_a_chunk(rng):
    ids = rng.permutation(np.repeat(np.arange(140), [*range(100), *[32, 64, 0, 1] * 10]))
    snippets = rng.standard_normal((len(ids), 4), np.float32)
    for segments in 140, 1000:
        assert_moments(
            jo.segment_moments(snippets, ids, segments), two_pass(snippets, ids, segments)
        )


@pytest.mark.parametrize("width", [3, 8])
@pytest.mark.parametrize(
    "dtype", [np.float64, np.float16, jnp.bfloat16, np.int16, np.uint16, np.int8, np.int32, bool]
)
def test_dtypes(rng, x64, dtype, width):
    low, high = (
        (np.iinfo(dtype).min, np.iinfo(dtype).max) if np.dtype(dtype).kind in "iu" else (-1, 2)
    )
    snippets = rng.uniform(low, high, (300, width))
    snippets = snippets > 0 if dtype is bool else snippets.astype(dtype)
    ids = rng.integers(4, size=300)
    moments, is_wide = jo.segment_moments(snippets, ids, 4), dtype in (np.float64, np.int32)
    assert moments.mean.dtype == moments.std().dtype == (np.float64 if is_wide else np.float32)
    assert_moments(moments, two_pass(snippets, ids, 4), 1e-13 if is_wide else 1e-5)


def offset_floats(rng, count):
    return (10_000 + rng.normal(0, [0.02, 1, 20], (count, 3))).astype(np.float32)


def peaked_integers(rng, count):
    return rng.normal([750, -32_000, 0], [5, 1, 3000], (count, 3)).round().astype(np.int16)


@pytest.mark.parametrize("draw", [offset_floats, peaked_integers])
def test_the_deviation_survives_offsets_and_a_thousand_merges(rng, draw):
    snippets, ids = draw(rng, 1_000_000), rng.choice(3, 1_000_000, p=[0.9, 0.099, 0.001])
    count, mean, deviation = two_pass(snippets, ids, 3)
    batches = jo.segment_moments(snippets.reshape(1000, -1, 3), ids.reshape(1000, -1), 3)
    merge = lambda total, batch: (jo.merge_moments(total, batch), None)
    merged, _ = jax.lax.scan(
        merge, jo.segment_moments(snippets[:0], ids[:0], 3), batches, unroll=20
    )
    for moments in jo.segment_moments(snippets, ids, 3), merged:
        assert_equal(moments.count, count)
        np.testing.assert_allclose(moments.std(), deviation, rtol=1e-5)
        exact = np.float64(moments.mean) + np.float64(moments.remainder)
        assert (abs(exact - mean) < 1e-5 * deviation).all()


@pytest.mark.parametrize("place", [0, 17, 4999])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_spoils_only_its_own_slot(rng, place, bad):
    snippets, ids = rng.standard_normal((5000, 4), np.float32), np.arange(5000) % 10 // 7
    ids[5], snippets[5], snippets[place, 2] = -1, bad, bad
    moments, spoilt = jo.segment_moments(snippets, ids, 3), np.zeros((3, 4), bool)
    spoilt[ids[place], 2] = True
    for result in moments, jo.merge_moments(moments, moments):
        assert_equal(~np.isfinite(result.mean), spoilt)
        assert_equal(~np.isfinite(result.std()), spoilt)
    gradient = jax.grad(lambda x: jo.segment_moments(x, ids, 3).m2.sum())(snippets)
    assert_equal(~np.isfinite(gradient), spoilt[ids])


@pytest.mark.parametrize(
    "ids",
    [
        np.array([1, 2**32 + 1, -(2**32) + 1, -1]),
        np.uint32([1, 2**32 - 1, 2**31 + 1, 300]),
        np.int8([1, -1, -128, -127]),
    ],
)
def test_ids_out_of_range_never_wrap_into_it(ids, x64):
    moments = lambda ids: jo.segment_moments(np.float32([7, 1, 1, 1]), ids, 300)
    for result in moments(ids), jax.jit(moments)(ids):
        assert (result.count.sum(), result.mean[1], result.mean.sum()) == (1, 7, 7)


def test_variance_and_deviation():
    moments = jo.segment_moments([1, 2, 6, 4], [0, 0, 0, 1], 3)
    assert_close(moments.var(), np.array([14 / 3, 0, 0]))
    assert_close(moments.std(ddof=1), np.array([7**0.5, np.nan, 0]))
    deviations = lambda x: jo.segment_moments(x, [0, 0, 1], 3).std().sum()
    assert_close(jax.grad(deviations)(np.float32([1, 3, 5])), np.array([-0.5, 0.5, 0]))


def test_merges_have_the_gradient_of_the_whole(rng):
    x, ids = rng.standard_normal((40, 2), np.float32), np.sort(rng.integers(3, size=40))
    loss = lambda moments: jnp.sum(jnp.sin(moments.mean) + moments.std())
    halves = lambda x: (jo.segment_moments(x[part], ids[part], 4) for part in np.s_[:17, 17:])
    plain = lambda x: sum(
        jnp.sum(jnp.sin(x[ids == k].mean(0)) + x[ids == k].std(0)) for k in range(3)
    )
    got = jax.jit(jax.grad(lambda x: loss(jo.merge_moments(*halves(x)))))(x)
    assert_close(got, jax.jit(jax.grad(plain))(x))


def test_devices_merge_their_shares(rng):
    snippets, ids = offset_floats(rng, 600), rng.integers(4, size=600)
    local = lambda x, ids: jo.segment_moments(x[None], ids[None], 4)
    mesh, split = Mesh(jax.devices()[:2], ["d"]), P("d")
    shares = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=split, out_specs=split))(
        snippets, ids
    )
    total = jo.Moments(np.zeros(4, int), np.zeros((4, 3)), np.zeros((4, 3)))
    for k in range(mesh.size):
        total = jo.merge_moments(total, jax.tree.map(lambda x: np.asarray(x)[k], shares))  # noqa: B023
    assert_moments(total, two_pass(snippets, ids, 4))


def test_a_count_that_overflows_gives_nan():
    moments = jo.Moments(np.int32([2**30, 5]), np.ones(2), np.ones(2))
    merged = jo.merge_moments(moments, moments)
    assert_equal(merged.mean, [np.nan, 1])
    assert_equal(merged.m2, [np.nan, 2])


def test_pickles_load():
    state = {
        "count": np.int32([2]),
        "mean": np.float32([1]),
        "m2": np.float32([8]),
        "remainder": None,
    }
    moments = pickle.loads(saved_as("Moments", state))
    assert_equal(pickle.loads(pickle.dumps(moments)).std(), [2])


def test_other_platforms_get_the_same(rng):
    snippets, ids = offset_floats(rng, 2000), rng.integers(-1, 3, 2000)
    operands = windows.of_rows(jnp.asarray(snippets), jnp.asarray(ids))
    count, mean, remainder, m2 = windows.reference(*operands, segments=4, length=1)
    assert_moments(jo.Moments(count, mean, m2, remainder), two_pass(snippets, ids, 4), 1e-4)


@large
def test_more_than_2_to_the_31_values():
    rows = 2**21 + 8
    snippets = jax.jit(
        lambda: jnp.zeros((rows, 1024), np.int16).at[-2:].set(np.int16([[2], [6]]))
    )()
    moments = jo.segment_moments(snippets, np.int32(np.arange(rows) >= rows - 2), 2)
    assert_equal(moments.mean, np.repeat([[0], [4]], 1024, axis=1))
    assert_equal(moments.m2, np.repeat([[0], [8]], 1024, axis=1))


ONE = jo.Moments(np.int32([1]), np.ones((1, 2)), np.ones((1, 2)))

test_errors = raises_each(
    {
        ValueError: {
            "starts with segment_ids' (2,)": lambda: jo.segment_moments(np.ones((3, 2)), [0, 0], 1),
            "segment_ids must have shape (..., n)": lambda: jo.segment_moments([1], 0, 1),
            "num_segments must be from 0": lambda: jo.segment_moments([1], [0], -1),
            "the mean may have": lambda: jo.segment_moments(np.ones((1, 4096)), [0], 2**20),
            "the same shapes": lambda: jo.merge_moments(ONE, jo.Moments([1], [1.0], [1.0])),
            "b.m2 must have shape (1,)": lambda: jo.merge_moments(ONE, jo.Moments([1], [1.0], 1.0)),
            "not exact in float32": lambda: jo.segment_moments([2**30, 2**30 + 2], [0, 0], 1),
            "ddof must be from 0": lambda: ONE.var(-1),
        },
        TypeError: {
            "segment_ids must be integers": lambda: jo.segment_moments([1], [0.0], 1),
            "a concrete integer": lambda: jax.jit(jo.segment_moments)(np.ones(1), np.int32([0]), 1),
            "b must be Moments": lambda: jo.merge_moments(ONE, (1, 2, 3)),
            "count must be integers": lambda: jo.Moments([1.0], [1.0], [1.0]).std(),
        },
    }
)
