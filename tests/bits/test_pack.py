"""Packing and unpacking, against NumPy's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from jax_ops._bits import pack
from tests.bits.reference import packed, unpacked
from tests.support import assert_equal, large, raises_each

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float16, jnp.bfloat16, np.float32, np.float64]


def test_33_ones():
    words = jo.pack_bits(jnp.ones(33))
    assert (words.dtype, words.tolist()) == (np.uint32, [0xFFFFFFFF, 1])


@pytest.mark.parametrize("dtype", [bool, np.int8, jnp.bfloat16, np.float32, np.int64])
@pytest.mark.parametrize("rows", [(), (1,), (3, 5), (701,)], ids=str)
def test_every_width_round_trips(rng, x64, dtype, rows):
    for width in 1, 7, 31, 32, 33, 48, 784, 1024, 1025:
        x = rng.integers(-1, 2, (*rows, width)).astype(dtype)
        words = jo.pack_bits(jnp.asarray(x))
        assert_equal(words, packed(x > 0))
        assert_equal(pack.pack_reference(jnp.asarray(x)), packed(x > 0))
        bools = jo.unpack_bits(words, width)
        assert bools.dtype == bool
        assert_equal(np.asarray(bools).view(np.uint8), x > 0)


@pytest.mark.parametrize("shape", [(1_000_003,), (3, 400_001), (100_001, 3)], ids=str)
def test_arrays_of_many_tasks(rng, shape):
    x = rng.random(shape) < 0.5
    assert_equal(jo.pack_bits(x), packed(x))
    assert_equal(jo.unpack_bits(packed(x), shape[-1]), x)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_the_sign_of_every_kind_of_value(rng, x64, dtype):
    size = np.dtype(dtype).itemsize
    x = np.frombuffer(rng.bytes(size * 4096), dtype).copy()
    x.view(f"u{size}")[:4] = np.array([0, 1, 2 ** (8 * size - 1), 2 ** (8 * size) - 1], f"u{size}")
    x[4:7] = [np.inf, -np.inf, np.nan] if dtype in FLOATS else np.iinfo(dtype).max
    with np.errstate(invalid="ignore"):
        assert_equal(jo.pack_bits(jnp.asarray(x)), packed(x.astype(np.float64) > 0))


def test_values_that_jax_would_narrow_keep_their_sign():
    assert jo.pack_bits(np.array([1e-300, -1e-300, 1e300])).tolist() == [0b101]
    assert jo.pack_bits([2**32, -(2**32) + 1, 2**31]).tolist() == [0b101]
    assert jo.pack_bits(jnp.array([3, -2, 0, 7], jnp.int4)).tolist() == [0b1001]


@pytest.mark.parametrize("n", [0, 1, 32, 45, 96])
def test_bits_past_n_are_left_out(rng, n):
    words = rng.integers(2**32, size=(70, 3), dtype=np.uint32)
    assert_equal(jo.unpack_bits(words, n), unpacked(words, n))
    assert_equal(pack.unpack_reference(jnp.asarray(words), n=n), unpacked(words, n))


@pytest.mark.parametrize("shape", [(0,), (0, 40), (3, 0)], ids=str)
def test_empty_arrays(shape):
    words = jo.pack_bits(jnp.ones(shape))
    assert words.shape == (*shape[:-1], -(-shape[-1] // 32))
    assert jo.unpack_bits(words, shape[-1]).shape == shape


def test_transposed_and_sliced_input(rng):
    x = np.float32(rng.normal(size=(70, 50)))
    assert_equal(jax.jit(lambda x: jo.pack_bits(x.T[1::2, 3:]))(x), packed(x.T[1::2, 3:] > 0))


def test_trains_and_sparse_products_have_the_same_layout(rng):
    s, W = rng.random((4, 70)) < 0.4, np.float32(rng.integers(0, 3, (70, 5)))
    assert_equal(jo.encode_spikes(s.astype(np.int8), "binary", 1, packed=True)[0], jo.pack_bits(s))
    assert_equal(jo.PackedSpikes(jo.pack_bits(s), 70) @ jo.CSR.fromdense(W), s @ W)


@large
@pytest.mark.parametrize("width", [2**16, 2**16 + 1])
def test_the_last_of_2_to_the_31_bits_arrives(width):
    rows = 2**15 + 1
    x = jax.jit(lambda: (jnp.arange(rows) == rows - 1)[:, None] & (jnp.arange(width) == width - 1))
    words = jo.pack_bits(x())
    assert (int(words[-1, -1]), jnp.count_nonzero(words)) == (1 << (width - 1) % 32, 1)
    bools = np.asarray(jo.unpack_bits(words, width))
    assert (bools[-1, -1], np.count_nonzero(bools)) == (True, 1)


WORDS = np.zeros((2, 3), np.uint32)

test_errors = raises_each(
    {
        ValueError: {
            "x must have an axis to pack": lambda: jo.pack_bits(1.0),
            "n is 97, but must fit the last axis: 3 words hold 96 bits": lambda: jo.unpack_bits(
                WORDS, 97
            ),
            "n must be from 0": lambda: jo.unpack_bits(WORDS, -1),
            "words must have an axis of words": lambda: jo.unpack_bits(np.uint32(1), 1),
        },
        TypeError: {
            "x must be an array of bools, integers or floats": lambda: jo.pack_bits([1j]),
            "words must be uint32, got dtype int32": lambda: jo.unpack_bits(np.int32(WORDS), 1),
            "n must be a concrete integer": lambda: jax.jit(jo.unpack_bits)(WORDS, 1),
        },
    }
)
