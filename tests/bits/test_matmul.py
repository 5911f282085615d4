"""The one-bit product on every path. Random words leave garbage in the padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from jax_ops._bits import matmul
from tests.bits.reference import MODES, product
from tests.support import assert_equal, large, raises_each

# A path that the machine lacks gives way to the one before.
TIERS = {"chosen": 0, "portable": 1, "AVX2": 2, "AVX-512 bytes": 3}
if jax.default_backend() == "gpu":
    TIERS = {"chosen": 0, "popcount": 1, "mma.sync": 2, "wgmma": 3}


@pytest.fixture(params=TIERS)
def path(request, monkeypatch):
    monkeypatch.setattr(matmul, "_TIER", TIERS[request.param])


def random_words(rng, *shape):
    return rng.integers(2**32, size=shape, dtype=np.uint32)


def in_every_mode(a, b, k, transform=lambda function: function):
    multiply = lambda a, b: [jo.bit_matmul(a, b, k, mode) for mode in MODES]
    return dict(zip(MODES, jax.jit(transform(multiply))(a, b), strict=True))


def check(rng, rows, columns, k, spare_words=0):
    a, b = (random_words(rng, count, -(-k // 32) + spare_words) for count in (rows, columns))
    for mode, got in in_every_mode(a, b, k).items():
        assert got.dtype == np.int32
        assert_equal(got, product(a, b, k, mode))


def test_spikes_by_signs(path):
    a, b = jo.pack_bits([[1, 1, 0, 1, 0]]), jo.pack_bits([[+1, -1, -1, +1, -1]])
    assert_equal(jo.bit_matmul(a, b, 5, "spike"), [[1]])


@pytest.mark.parametrize("k", [1, 31, 32, 127, 128, 129, 257, 1024, 1025, 8192, 8193, 20_000])
def test_every_length(rng, path, k):
    check(rng, 1, 37, k)
    check(rng, 131, 70, k)


@pytest.mark.parametrize(
    "shape",
    [
        (2, 3, 300_001),
        (3, 5001, 640),
        (5001, 1, 640),
        (128, 256, 4096),
        (129, 257, 2000),
        # More tiles than blocks, wide and narrow, and a last band that is short.
        (2300, 4098, 1100),
        (4300, 3004, 5 * 1024),
        (20_000, 60, 256),
    ],
    ids=str,
)
def test_shapes(rng, path, shape):
    check(rng, *shape)


@pytest.mark.parametrize(("k", "spare_words"), [(32, 3), (100, 4), (128, 1), (1024, 64)])
def test_whole_words_past_k_never_count(rng, path, k, spare_words):
    check(rng, 40, 50, k, spare_words)
    check(rng, 50, 40, k, spare_words)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 3000))
def test_arbitrary_shapes(path, rows, columns, k):
    check(np.random.default_rng(k), rows, columns, k)


def test_no_count_overflows(path):
    k = 2**20 + 5
    words = np.repeat(np.uint32([[2**32 - 1], [0]]), k // 32 + 1, axis=1)
    got = in_every_mode(words, words, k)
    assert_equal(got["xnor"], [[k, -k], [-k, k]])
    assert_equal(got["and"], [[k, 0], [0, 0]])
    assert_equal(got["spike"], [[k, -k], [0, 0]])


@pytest.mark.parametrize("shape", [(7, 5, 3, 70), (3, 130, 259, 1152), (300, 33, 20, 97)], ids=str)
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)], ids=str)
def test_vmap_is_one_call(rng, path, shape, axes):
    batches, *counts, k = shape
    a, b = (
        random_words(rng, *([] if axis is None else [batches]), count, -(-k // 32))
        for axis, count in zip(axes, counts, strict=True)
    )
    for mode, got in in_every_mode(a, b, k, lambda f: jax.vmap(f, axes)).items():
        assert_equal(got, product(a, b, k, mode))
    text = jax.jit(jax.vmap(lambda a, b: jo.bit_matmul(a, b, k), axes)).lower(a, b).as_text()
    assert (text.count("custom_call @jax_ops"), "while" in text) == (1, False)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("k", [0, 1, 64, 70])
def test_the_plain_jax_of_other_platforms(rng, mode, k):
    a, b = random_words(rng, 2, 5, 3), random_words(rng, 2, 4, 3)
    assert_equal(
        matmul.reference(jnp.array(a), jnp.array(b), k=k, mode=mode), product(a, b, k, mode)
    )


@pytest.mark.parametrize(
    ("a", "b", "k"),
    [
        ((2,), (3, 2), 40),
        ((2, 3, 4, 2), (5, 2), 64),
        ((0, 2), (3, 2), 9),
        ((2, 2), (0, 2), 9),
        ((2, 0), (3, 0), 0),
        ((2, 1), (3, 1), 0),
    ],
    ids=str,
)
def test_leading_axes_and_empty_ones(rng, a, b, k):
    a, b = random_words(rng, *a), random_words(rng, *b)
    assert_equal(jo.bit_matmul(a, b, k), product(a, b, k, "xnor"))


@pytest.mark.parametrize(("k", "copies"), [(32_768, 0), (32_760, 1), (32_730, 2)])
def test_no_operand_is_unpacked(k, copies):
    words = jax.ShapeDtypeStruct((4096, -(-k // 32)), np.uint32)
    compiled = jax.jit(lambda a, b: jo.bit_matmul(a, b, k)).lower(words, words).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < (copies + 0.01) * 4 * 4096 * 1024


@large
# On CPU all paths share the code that places results.
@pytest.mark.parametrize("path", TIERS if "wgmma" in TIERS else ["chosen"], indirect=True)
def test_the_last_of_2_to_the_31_results_arrives(path):
    a, b = np.zeros((2**15 + 1, 1), np.uint32), np.zeros((2**16, 1), np.uint32)
    a[-1], b[-1] = 7, 7
    y = jo.bit_matmul(a, b, 3, "and")
    assert (y[-1, -1], jax.jit(lambda y: y.sum(axis=1).sum())(y)) == (3, 3)


@large
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="one GPU block would take minutes")
def test_the_longest_rows():
    k, ones = 2**31 - 1, jnp.full((1, 2**26), 2**32 - 1, np.uint32)
    assert [jo.bit_matmul(ones, b, k).item() for b in (ones, ~ones)] == [k, -k]


def zeros(*shape):
    return np.broadcast_to(np.uint32(0), shape)


def multiply(a=(2, 3), b=(4, 3), k=96, mode="xnor"):
    return jo.bit_matmul(zeros(*a), zeros(*b), k, mode)


test_errors = raises_each(
    {
        ValueError: {
            "k is 97, but must fit the last axis: 3 words hold 96 bits": lambda: multiply(k=97),
            "k must be from 0": lambda: multiply(k=-1),
            "b must have shape (N, 3), with as many words as a, got (4, 2)": lambda: multiply(
                b=(4, 2), k=5
            ),
            "got (3,)": lambda: multiply(b=(3,)),
            "got (1, 4, 3)": lambda: multiply(b=(1, 4, 3)),
            "a must have an axis of words": lambda: multiply(a=()),
            "mode must be one of ['and', 'spike', 'xnor'], got 'xor'": lambda: multiply(mode="xor"),
            "k may be at most 2147483647": lambda: multiply((1, 2**26), (1, 2**26), 2**31),
            "in at most 67108864 words": lambda: multiply((1, 2**40), (1, 2**40)),
            "b may have at most 1073741824 rows in all": lambda: multiply(b=(2**40, 3)),
            "a may have at most 1073741824 rows in all": lambda: jax.eval_shape(
                jax.vmap(lambda a: jo.bit_matmul(a, zeros(1, 1), 1)),
                jax.ShapeDtypeStruct((2**20, 2**11, 1), np.uint32),
            ),
        },
        TypeError: {
            "a must be uint32, got dtype bool": lambda: jo.bit_matmul([[True]], zeros(1, 1), 1),
            "b must be uint32, got dtype int64": lambda: jo.bit_matmul(zeros(1, 1), [[1]], 1),
            "k must be a concrete integer, got 3.0": lambda: multiply(k=3.0),
        },
    }
)
