"""The five codings against a reference that spells each count out."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_ops as jo
from tests.support import RUN_TIME_ERROR, assert_equal, large, raises_each

CODINGS = ["binary", "ternary", "bitwise", "signed_bitwise", "twos_complement"]
every_coding = pytest.mark.parametrize("coding", CODINGS)
INT32 = np.iinfo(np.int32)


def spelled(count, coding, steps):
    if coding == "twos_complement":
        return [int(bit) for bit in format(count % 2**steps, f"0{steps}b")]
    size = abs(count)
    digits = ("1" * size).ljust(steps, "0") if "bit" not in coding else format(size, f"0{steps}b")
    return [int(digit) * (-1 if count < 0 else 1) for digit in digits]


def expected_train(counts, coding, steps):
    values, places = np.unique(counts, return_inverse=True)
    table = np.array([spelled(int(value), coding, steps) for value in values], np.int8)
    return np.moveaxis(table.reshape(-1, steps)[places.reshape(np.shape(counts))], -1, 0)


def packed(train, coding):
    bits = np.stack([train > 0, train < 0], 1) if coding in ("ternary", "signed_bitwise") else train
    bits = np.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, -bits.shape[-1] % 32)])
    return np.ascontiguousarray(np.packbits(bits, axis=-1, bitorder="little")).view("<u4")


def limits(coding, steps):
    high = {"twos_complement": 2 ** (steps - 1) - 1}.get(
        coding, 2**steps - 1 if "bit" in coding else steps
    )
    low = {"binary": 0, "bitwise": 0, "twos_complement": -high - 1}.get(coding, -high)
    return max(low, INT32.min), min(high, INT32.max)


def check_round_trip(counts, coding, steps):
    @partial(jax.jit, static_argnums=1)
    def run(counts, overflow):
        encode = partial(jo.encode_spikes, counts, coding, steps, overflow=overflow)
        trains = encode(), encode(packed=True)
        return trains, [jo.decode_spikes(train, coding, counts.shape[-1]) for train in trains]

    (plain, words), decoded = run(counts, "saturate")
    assert [x.dtype for x in (plain, words, *decoded)] == [np.int8, np.uint32, np.int32, np.int32]
    fitting = np.clip(counts.astype(np.int64), *limits(coding, steps))
    train = expected_train(fitting, coding, steps)
    assert_equal(plain, train)
    assert_equal(words, packed(train, coding))
    for result in decoded:
        assert_equal(result, fitting)
    for got, expected in zip(
        run(fitting.astype(counts.dtype), "raise")[0], (plain, words), strict=True
    ):
        assert_equal(got, expected)
    if (fitting != counts).any():
        with pytest.raises(RUN_TIME_ERROR, match=r"INVALID_ARGUMENT.*counts"):
            jax.block_until_ready(run(counts, "raise"))


@pytest.mark.parametrize(
    ("coding", "count", "train"),
    [
        ("binary", 5, [1, 1, 1, 1, 1]),
        ("ternary", -5, [-1, -1, -1, -1, -1]),
        ("bitwise", 5, [1, 0, 1]),
        ("signed_bitwise", -5, [-1, 0, -1]),
        ("twos_complement", -5, [1, 0, 1, 1]),
    ],
)
def test_five_and_minus_five(coding, count, train):
    assert jo.encode_spikes(count, coding).tolist() == train
    assert jax.jit(lambda: jo.encode_spikes(count, coding))().tolist() == train
    assert jo.decode_spikes(train, coding) == count


@every_coding
def test_every_int8_and_the_ends_of_int32(coding, lowering):
    check_round_trip(np.arange(-128, 128, dtype=np.int8).reshape(8, 32), coding, 7)
    ends = np.int32([INT32.min, INT32.min + 1, -(2**30) - 1, -1, 0, 1, 2**30, INT32.max])
    for steps in 1, 32, 43:
        check_round_trip(ends, coding, steps)


@every_coding
@pytest.mark.parametrize(
    "shape", [(3, 1), (2, 2, 31), (5, 33), (300, 1025), (150_000,), (0, 3), (3, 0)]
)
def test_shapes(rng, coding, shape):
    spread = 1500 if "bit" in coding or "twos" in coding else 12
    check_round_trip(rng.integers(-spread, spread, shape, np.int16), coding, 10)


@every_coding
@pytest.mark.parametrize(("shape", "steps"), [((2, 3), 25_001), ((9000, 3), 19), ((9000,), 37)])
def test_trains_that_threads_share_by_steps(rng, coding, shape, steps):
    check_round_trip(rng.integers(-steps, steps + 1, shape, np.int32), coding, steps)


@settings(max_examples=15)
@given(
    coding=st.sampled_from(CODINGS),
    steps=st.integers(1, 40),
    counts=st.lists(
        st.integers(-50, 50) | st.integers(INT32.min, INT32.max), min_size=1, max_size=70
    ),
)
def test_decoding_inverts_encoding(coding, steps, counts):
    check_round_trip(np.int32(counts), coding, steps)


@every_coding
def test_steps_needed(coding):
    needed = jax.jit(lambda counts: jo.steps_needed(counts, coding))
    sizes = [0, 1, 2, 7, 8, 127, 128, 1000, INT32.max]
    for count in sizes + [-size for size in sizes] * (coding not in ("binary", "bitwise")):
        bits = abs(count).bit_length()
        expected = {"binary": abs(count), "ternary": abs(count)}.get(coding, bits)
        assert needed(np.int32([0, count])) == max(1, expected) + (coding == "twos_complement")
    assert needed(np.zeros(0, np.int8)) == 1 + (coding == "twos_complement")


def test_steps_needed_for_the_most_negative_counts():
    assert jo.steps_needed(np.int8([-128]), "ternary") == 128
    assert jo.steps_needed([INT32.min], "twos_complement") == 33
    assert jo.steps_needed([INT32.min], "ternary") == INT32.max


def test_a_traced_count_that_does_not_fit_can_saturate(x64):
    encode = partial(jo.encode_spikes, coding="bitwise", steps=3, overflow="saturate")
    through = jax.jit(lambda c: jo.decode_spikes(encode(c), "bitwise"))
    assert through(9) == through(2**32 + 1) == through(np.uint64(2**63)) == 7


@pytest.mark.parametrize(
    ("coding", "count"),
    [("bitwise", INT32.max)]
    + [(c, n) for c in ("signed_bitwise", "twos_complement") for n in (INT32.min, INT32.max)],
)
def test_a_long_train_decodes_to_the_ends_of_int32_and_no_further(lowering, coding, count):
    def train(count):
        if coding == "twos_complement":
            return np.int8([count >> bit & 1 for bit in reversed(range(70))])
        return np.int8([np.sign(count) * (abs(count) >> bit & 1) for bit in reversed(range(70))])

    decode = lambda train: jo.decode_spikes(train, coding)
    assert decode(train(count)) == jax.jit(decode)(train(count)) == count
    for beyond in count + (1 if count > 0 else -1), count << 32:
        for function in decode, jax.jit(decode):
            with pytest.raises(RUN_TIME_ERROR, match="beyond int32"):
                function(train(beyond)).block_until_ready()


def test_spikes_of_both_signs_may_pass_int32_on_their_way():
    assert jo.decode_spikes(np.int8([1] + [0] * 30 + [-1]), "signed_bitwise") == INT32.max


def test_decoding_ignores_padding(lowering):
    assert_equal(
        jo.decode_spikes(np.full((2, 3, 1), 2**32 - 1, np.uint32), "binary", 5), np.full((3, 5), 2)
    )


def test_trains_feed_a_sparse_product(rng):
    dense, counts = rng.integers(-3, 4, (6, 4)), rng.integers(-5, 6, (2, 6))
    each_step = jo.encode_spikes(counts, "ternary") @ jo.CSR.fromdense(dense)
    assert_equal(each_step.sum(axis=0), counts @ dense)


def test_large_concrete_counts_are_checked_where_they_lie():
    counts = jnp.zeros((2048, 2049), np.int8).at[2047, 5].set(9)
    assert jax.eval_shape(lambda: jo.encode_spikes(counts, "bitwise")).shape == (4, 2048, 2049)
    with pytest.raises(ValueError, match=r"counts\[2047, 5\] is 9"):
        jax.jit(lambda: jo.encode_spikes(counts, "bitwise", 3))()


@large
def test_a_train_of_2_to_the_31_elements():
    counts = np.zeros(2**25 + 16, np.int8)
    counts[-1] = 64
    train = jo.encode_spikes(counts, "binary", 65)
    assert train[62:, -1].tolist() == [1, 1, 0]
    assert_equal(jax.jit(lambda train: jo.decode_spikes(train, "binary"))(train), counts)


WORDS = np.zeros((3, 2), np.uint32)

test_errors = raises_each(
    {
        ValueError: {
            "counts[1] is 9, but 3 steps of bitwise hold 0 to 7": lambda: jo.encode_spikes(
                [7, 9], "bitwise", 3
            ),
            "counts[0] is -1, but binary takes no negative": lambda: jo.encode_spikes(
                [-1], "binary"
            ),
            "counts is -2, but bitwise": lambda: jo.steps_needed(-2, "bitwise"),
            "counts is 4294967297, but must fit int32": lambda: jo.encode_spikes(
                2**32 + 1, "bitwise"
            ),
            "coding must be one of ['binary'": lambda: jo.encode_spikes(1, "unary"),
            "steps must be from 1 to 16777216, got 0": lambda: jo.encode_spikes(0, "binary", 0),
            "got 2000000000": lambda: jo.encode_spikes(2_000_000_000, "binary"),
            "at most 137438953472 elements": lambda: jo.encode_spikes([10**7] * 20_000, "binary"),
            "at least one axis to be packed": lambda: jo.encode_spikes(1, "binary", packed=True),
            "train[1] is -1, but the spikes of binary are 0 to 1": lambda: jo.decode_spikes(
                [1, -1], "binary"
            ),
            "steps first, got shape (0, 2)": lambda: jo.decode_spikes(WORDS[:0], "binary", 40),
            "shape (3, 3) for width 65, got (3, 2)": lambda: jo.decode_spikes(WORDS, "binary", 65),
            "shape (3, 2, 2) for width 40": lambda: jo.decode_spikes(WORDS, "ternary", 40),
            "packed uint32 or 40 wide": lambda: jo.decode_spikes(WORDS.astype(int), "binary", 40),
        },
        TypeError: {
            "steps must be given": lambda: jax.jit(lambda c: jo.encode_spikes(c, "binary"))(1),
            "steps must be a concrete integer, got 2.0": lambda: jo.encode_spikes(1, "binary", 2.0),
            "packed must be True or False": lambda: jo.encode_spikes([1], "binary", packed="no"),
            "width must be given": lambda: jo.decode_spikes(WORDS, "binary"),
            "train must hold bools or integers": lambda: jo.decode_spikes([0.5], "binary"),
        },
    }
)
