//! The vector operations of an integer dot product, which the compiler does not find by itself.

use std::array;

use super::BLOCK;

/// A value of such a type shows that the processor can run its methods.
pub trait Lanes: Copy {
    /// 16 of i16.
    type Shorts: Copy;
    /// 8 of i32.
    type Sums: Copy;
    /// 8 of f32.
    type Totals: Copy;
    /// A block of weights.
    type Block: Copy;

    fn load_block(self, weights: &[i8; BLOCK]) -> Self::Block;
    fn multiply_compressed(self, counts: &[i16; BLOCK], weights: &Self::Block) -> Self::Sums;
    fn no_sums(self) -> Self::Sums;
    fn load(self, values: &[i16; 16]) -> Self::Shorts;
    fn widen(self, values: &[i8; 16]) -> Self::Shorts;
    /// Multiplies, and adds the products in pairs.
    fn multiply(self, a: Self::Shorts, b: Self::Shorts) -> Self::Sums;
    fn add(self, a: Self::Sums, b: Self::Sums) -> Self::Sums;
    fn zeros(self) -> Self::Totals;
    fn add_scaled(self, totals: Self::Totals, sums: Self::Sums, scale: f32) -> Self::Totals;
    fn total(self, totals: Self::Totals) -> f32;
}

/// Work that is compiled once for each kind of lanes. `run`, and what it calls in its loops, must be
/// `#[inline(always)]`.
pub trait Task {
    fn run(self, lanes: impl Lanes);
}

pub fn with_lanes(task: impl Task, is_portable: bool) {
    #[cfg(target_arch = "x86_64")]
    if !is_portable && avx2::is_available() {
        // SAFETY: the processor has just been found to have the features.
        return unsafe { avx2::run(task) };
    }
    let _ = is_portable; // Other processors have no choice.
    task.run(Portable);
}

#[derive(Clone, Copy)]
struct Portable;

impl Lanes for Portable {
    type Shorts = [i16; 16];
    type Sums = [i32; 8];
    type Totals = [f32; 8];
    type Block = [i8; BLOCK];

    #[inline(always)]
    fn load_block(self, weights: &[i8; BLOCK]) -> Self::Block {
        *weights
    }

    #[inline(always)]
    fn multiply_compressed(self, counts: &[i16; BLOCK], weights: &Self::Block) -> Self::Sums {
        let pairs: [_; BLOCK / 2] = array::from_fn(|i| counts[i].to_ne_bytes());
        [dot(pairs.as_flattened(), weights), 0, 0, 0, 0, 0, 0, 0]
    }

    #[inline(always)]
    fn no_sums(self) -> Self::Sums {
        [0; 8]
    }

    #[inline(always)]
    fn load(self, values: &[i16; 16]) -> Self::Shorts {
        *values
    }

    #[inline(always)]
    fn widen(self, values: &[i8; 16]) -> Self::Shorts {
        array::from_fn(|i| values[i].into())
    }

    #[inline(always)]
    fn multiply(self, a: Self::Shorts, b: Self::Shorts) -> Self::Sums {
        let product = |i: usize| i32::from(a[i]) * i32::from(b[i]);
        array::from_fn(|i| product(2 * i) + product(2 * i + 1))
    }

    #[inline(always)]
    fn add(self, a: Self::Sums, b: Self::Sums) -> Self::Sums {
        array::from_fn(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn zeros(self) -> Self::Totals {
        [0.0; 8]
    }

    #[inline(always)]
    fn add_scaled(self, totals: Self::Totals, sums: Self::Sums, scale: f32) -> Self::Totals {
        array::from_fn(|i| totals[i] + sums[i] as f32 * scale)
    }

    #[inline(always)]
    fn total(self, totals: Self::Totals) -> f32 {
        totals.iter().sum()
    }
}

/// On its own, this is a loop that the compiler vectorises.
#[inline(never)]
fn dot(counts: &[u8], weights: &[i8]) -> i32 {
    counts.iter().zip(weights).map(|(&count, &w)| i32::from(count as i8) * i32::from(w)).sum()
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{BLOCK, Lanes, Task};

    pub fn is_available() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
    }

    #[target_feature(enable = "avx2,fma")]
    pub fn run(task: impl Task) {
        task.run(Avx2);
    }

    /// Only `run` makes one.
    #[derive(Clone, Copy)]
    struct Avx2;

    impl Lanes for Avx2 {
        type Shorts = __m256i;
        type Sums = __m256i;
        type Totals = __m256;
        type Block = [__m256i; 4];

        #[inline(always)]
        fn load_block(self, weights: &[i8; BLOCK]) -> Self::Block {
            // SAFETY: `self` shows that there is AVX2, and the array is as long as four vectors.
            unsafe {
                let [a, b, c, d] = weights.as_ptr().cast::<Self::Block>().read_unaligned();
                let lift = _mm256_set1_epi8(i8::MIN);
                [
                    _mm256_xor_si256(a, lift),
                    _mm256_xor_si256(b, lift),
                    _mm256_xor_si256(c, lift),
                    _mm256_xor_si256(d, lift),
                ]
            }
        }

        #[inline(always)]
        fn multiply_compressed(self, counts: &[i16; BLOCK], weights: &Self::Block) -> __m256i {
            let (counts, _) = counts.as_chunks();
            let mut sums = self.load(&counts[4]);
            // SAFETY: `self` shows that there is AVX2.
            unsafe {
                for (counts, &weights) in counts.iter().zip(weights) {
                    sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, self.load(counts)));
                }
                _mm256_madd_epi16(sums, _mm256_set1_epi16(1))
            }
        }

        #[inline(always)]
        fn no_sums(self) -> __m256i {
            self.load(&[0; 16])
        }

        #[inline(always)]
        fn load(self, values: &[i16; 16]) -> __m256i {
            // SAFETY: `self` shows that there is AVX2, and the array has 32 bytes.
            unsafe { _mm256_loadu_si256(values.as_ptr().cast()) }
        }

        #[inline(always)]
        fn widen(self, values: &[i8; 16]) -> __m256i {
            // SAFETY: `self` shows that there is AVX2, and the array has 16 bytes.
            unsafe { _mm256_cvtepi8_epi16(_mm_loadu_si128(values.as_ptr().cast())) }
        }

        #[inline(always)]
        fn multiply(self, a: __m256i, b: __m256i) -> __m256i {
            // SAFETY: `self` shows that there is AVX2.
            unsafe { _mm256_madd_epi16(a, b) }
        }

        #[inline(always)]
        fn add(self, a: __m256i, b: __m256i) -> __m256i {
            // SAFETY: `self` shows that there is AVX2.
            unsafe { _mm256_add_epi32(a, b) }
        }

        #[inline(always)]
        fn zeros(self) -> __m256 {
            // SAFETY: `self` shows that there is AVX2.
            unsafe { _mm256_setzero_ps() }
        }

        #[inline(always)]
        fn add_scaled(self, totals: __m256, sums: __m256i, scale: f32) -> __m256 {
            // SAFETY: `self` shows that there are AVX2 and FMA.
            unsafe { _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums), _mm256_set1_ps(scale), totals) }
        }

        #[inline(always)]
        fn total(self, totals: __m256) -> f32 {
            // SAFETY: `self` shows that there is AVX2.
            unsafe {
                let four =
                    _mm_add_ps(_mm256_castps256_ps128(totals), _mm256_extractf128_ps::<1>(totals));
                let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
                _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
            }
        }
    }
}
