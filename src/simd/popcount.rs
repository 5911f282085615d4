//! Counts the bits that rows have in common.

use std::iter;

/// 512 bits of a row.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Line(pub [u32; Line::WORDS]);

impl Line {
    pub const WORDS: usize = 16;
}

/// In a row, so that a count fits 16 bits.
pub const MOST_LINES: usize = 16;

/// A way to count, which this processor has.
#[derive(Clone, Copy)]
pub struct Popcount(Kind);

#[derive(Clone, Copy)]
enum Kind {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512Bytes,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Popcount {
    /// From the slowest to the fastest.
    pub fn available() -> impl Iterator<Item = Self> {
        let kinds = [
            (Kind::Portable, true),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx2, is_x86_feature_detected!("avx2")),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512Bytes, is_x86_feature_detected!("avx512bw")),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512, is_x86_feature_detected!("avx512vpopcntdq")),
        ];
        kinds.into_iter().filter_map(|(kind, is_present)| is_present.then_some(Self(kind)))
    }

    /// For each row of `a` with each of `b`. All must be equally long.
    #[inline]
    pub fn common<const R: usize>(self, a: [&[Line]; R], b: [&[Line]; 4]) -> [[u16; 4]; R] {
        debug_assert!(b[0].len() <= MOST_LINES);
        #[cfg(target_arch = "x86_64")]
        let counts =
            |rows: [u64; R]| rows.map(|row| std::array::from_fn(|j| (row >> (16 * j)) as u16));
        match self.0 {
            Kind::Portable => a.map(|a| b.map(|b| portable(a, b))),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `available` has found the feature.
            Kind::Avx2 => counts(unsafe { x86::avx2(a, b) }),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `available` has found a feature that includes AVX2.
            Kind::Avx512Bytes if b[0].len() < 4 => counts(unsafe { x86::avx2(a, b) }),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `available` has found the feature.
            Kind::Avx512Bytes => counts(unsafe { x86::avx512_bytes(a, b) }),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `available` has found the feature.
            Kind::Avx512 => counts(unsafe { x86::avx512(a, b) }),
        }
    }
}

fn portable(a: &[Line], b: &[Line]) -> u16 {
    let words = iter::zip(a, b).flat_map(|(a, b)| iter::zip(a.0, b.0));
    words.map(|(a, b)| (a & b).count_ones()).sum::<u32>() as u16
}

/// Each gives a row's four counts as the 16-bit fields of a word, which are then added up together.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::Line;

    /// Lines whose count fits a byte of a vector.
    const BYTE_LINES: usize = 8;

    #[target_feature(enable = "sse2")]
    fn half_byte_counts() -> __m128i {
        _mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4)
    }

    #[target_feature(enable = "avx512f")]
    fn whole(line: Line) -> __m512i {
        // SAFETY: both are 64 bytes of plain integers.
        unsafe { transmute::<Line, __m512i>(line) }
    }

    #[target_feature(enable = "avx512f")]
    fn as_fields([a, b, c, d]: [__m512i; 4]) -> u64 {
        let join = |high, low| _mm512_or_si512(_mm512_slli_epi64::<16>(high), low);
        _mm512_reduce_add_epi64(join(join(join(d, c), b), a)) as u64
    }

    /// Looks up the count of each half byte.
    #[target_feature(enable = "avx2")]
    pub fn avx2<const R: usize>(a: [&[Line]; R], b: [&[Line]; 4]) -> [u64; R] {
        // SAFETY: both are 64 bytes of plain integers.
        let half =
            |line: &Line, half: usize| unsafe { transmute::<&Line, &[__m256i; 2]>(line) }[half];
        let table = _mm256_broadcastsi128_si256(half_byte_counts());
        let (zero, low_bits, lines) = (_mm256_setzero_si256(), _mm256_set1_epi8(15), b[0].len());
        assert!(a.iter().chain(&b).all(|row| row.len() == lines));
        let mut fields = [zero; R];
        for first in (0..lines).step_by(BYTE_LINES) {
            let mut bytes = [[zero; 4]; R];
            for at in 2 * first..2 * lines.min(first + BYTE_LINES) {
                let (mut low, mut high) = ([zero; R], [zero; R]);
                for i in 0..R {
                    let x = half(&a[i][at / 2], at % 2);
                    low[i] = _mm256_and_si256(x, low_bits);
                    high[i] = _mm256_and_si256(_mm256_srli_epi16::<4>(x), low_bits);
                }
                for j in 0..4 {
                    let y = half(&b[j][at / 2], at % 2);
                    for (x, y) in [(low, y), (high, _mm256_srli_epi16::<4>(y))] {
                        for i in 0..R {
                            let counts = _mm256_shuffle_epi8(table, _mm256_and_si256(x[i], y));
                            bytes[i][j] = _mm256_add_epi8(bytes[i][j], counts);
                        }
                    }
                }
            }
            for i in 0..R {
                let mut joined = zero;
                for &bytes in bytes[i].iter().rev() {
                    joined = _mm256_or_si256(
                        _mm256_slli_epi64::<16>(joined),
                        _mm256_sad_epu8(bytes, zero),
                    );
                }
                fields[i] = _mm256_add_epi64(fields[i], joined);
            }
        }
        // SAFETY: both are 32 bytes of plain integers.
        fields.map(|fields| unsafe { transmute::<__m256i, [u64; 4]>(fields) }.iter().sum())
    }

    /// For processors that cannot count a vector's bits. Four lines are first added place by place,
    /// to running digits, so that only what those carry is looked up.
    #[target_feature(enable = "avx512bw")]
    pub fn avx512_bytes<const R: usize>(a: [&[Line]; R], b: [&[Line]; 4]) -> [u64; R] {
        // Truth tables, from those of the three operands.
        const X: i32 = 0xf0;
        const Y: i32 = 0xcc;
        const Z: i32 = 0xaa;
        let (zero, low_bits, lines) = (_mm512_setzero_si512(), _mm512_set1_epi8(15), b[0].len());
        assert!(a.iter().chain(&b).all(|row| row.len() == lines));
        let singles = _mm512_broadcast_i32x4(half_byte_counts());
        let (doubles, quadruples) =
            (_mm512_slli_epi16::<1>(singles), _mm512_slli_epi16::<2>(singles));
        let count = |bytes, table, bits| {
            let look_up = |bits| _mm512_shuffle_epi8(table, _mm512_and_si512(bits, low_bits));
            let both = _mm512_add_epi8(look_up(bits), look_up(_mm512_srli_epi16::<4>(bits)));
            _mm512_add_epi8(bytes, both)
        };
        // A digit carries where it falls from 1 to 0, in either addition.
        let carry = |before, between, after| {
            _mm512_ternarylogic_epi64::<{ (X & !Y) | (Y & !Z) }>(before, between, after)
        };

        let mut fields = [0; R];
        for i in 0..R {
            let (mut bytes, mut ones, mut twos) = ([zero; 4], [zero; 4], [zero; 4]);
            for first in (0..lines / 4).map(|group| 4 * group) {
                for j in 0..4 {
                    let plus = |digit, at: usize| {
                        let (x, y) = (whole(a[i][first + at]), whole(b[j][first + at]));
                        _mm512_ternarylogic_epi64::<{ X ^ (Y & Z) }>(digit, x, y)
                    };
                    let mut digits = [ones[j]; 5];
                    for at in 0..4 {
                        digits[at + 1] = plus(digits[at], at);
                    }
                    let between = _mm512_xor_si512(twos[j], carry(digits[0], digits[1], digits[2]));
                    let after = _mm512_xor_si512(between, carry(digits[2], digits[3], digits[4]));
                    bytes[j] = count(bytes[j], quadruples, carry(twos[j], between, after));
                    (ones[j], twos[j]) = (digits[4], after);
                }
            }
            for j in 0..4 {
                bytes[j] = count(count(bytes[j], singles, ones[j]), doubles, twos[j]);
                for at in lines / 4 * 4..lines {
                    let common = _mm512_and_si512(whole(a[i][at]), whole(b[j][at]));
                    bytes[j] = count(bytes[j], singles, common);
                }
                bytes[j] = _mm512_sad_epu8(bytes[j], zero);
            }
            fields[i] = as_fields(bytes);
        }
        fields
    }

    #[target_feature(enable = "avx512f,avx512vpopcntdq")]
    pub fn avx512<const R: usize>(a: [&[Line]; R], b: [&[Line]; 4]) -> [u64; R] {
        let (zero, lines) = (_mm512_setzero_si512(), b[0].len());
        assert!(a.iter().chain(&b).all(|row| row.len() == lines));
        let mut counts = [[zero; 4]; R];
        for at in 0..lines {
            for i in 0..R {
                for j in 0..4 {
                    let common = _mm512_and_si512(whole(a[i][at]), whole(b[j][at]));
                    counts[i][j] = _mm512_add_epi64(counts[i][j], _mm512_popcnt_epi64(common));
                }
            }
        }
        let mut fields = [0; R];
        for i in 0..R {
            fields[i] = as_fields(counts[i]);
        }
        fields
    }
}

#[cfg(test)]
mod tests {
    use std::array;

    use super::*;

    #[test]
    fn every_way_counts_bit_by_bit() {
        // Rows 0 and 2 are all ones, the most that a counter must hold.
        let word = |row: usize, at: usize| match row {
            0 | 2 => !0,
            _ => ((row * 1000 + at) as u64).pow(3).wrapping_mul(0x9e37_79b9_7f4a_7c15).swap_bytes()
                as u32,
        };
        let rows: [[Line; MOST_LINES]; 6] = array::from_fn(|row| {
            array::from_fn(|line| Line(array::from_fn(|i| word(row, line * Line::WORDS + i))))
        });
        for lines in 1..=MOST_LINES {
            let common = |i, j| {
                let is_in_both =
                    |bit: &usize| (word(i, bit / 32) & word(j, bit / 32)) >> (bit % 32) & 1 == 1;
                (0..lines * 512).filter(is_in_both).count() as u16
            };
            let expected = [0, 1].map(|i| [2, 3, 4, 5].map(|j| common(i, j)));
            let row = |i: usize| &rows[i][..lines];
            for way in Popcount::available() {
                assert_eq!(way.common([0, 1].map(row), [2, 3, 4, 5].map(row)), expected);
            }
        }
    }
}
