//! `Lanes` with AVX2 and FMA.

use std::arch::x86_64::*;

use super::compress::STARTS;
use super::{BLOCK, Lanes, PANEL_OUTPUTS, Panel, Task};

pub fn is_available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

#[target_feature(enable = "avx2,fma")]
pub fn run(task: impl Task) {
    task.run(Avx2);
}

/// Keeps the compiler from regrouping a long sum, which spills its terms.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: the template is only a comment.
    unsafe {
        std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(pure, nomem, nostack, preserves_flags))
    };
    sum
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
    fn add_panel(self, counts: &[i16; BLOCK], panel: &Panel, totals: &mut [f32; PANEL_OUTPUTS]) {
        const VECTORS: usize = PANEL_OUTPUTS / 8;
        // SAFETY: `self` shows that there are AVX2 and FMA. Every index is within its array, and
        // an array of outputs is `VECTORS` vectors long.
        unsafe {
            let repeat = |at: usize| {
                _mm256_set1_epi32(counts.as_ptr().add(at).cast::<i32>().read_unaligned())
            };
            let mut sums = [self.no_sums(); VECTORS];
            for (quarter, fours) in panel.fours.as_chunks::<8>().0.iter().enumerate() {
                let mut shorts = [repeat(STARTS + 2 * quarter); VECTORS];
                for (step, fours) in fours.iter().enumerate() {
                    let counts = repeat(16 * quarter + 2 * step);
                    for (i, short) in shorts.iter_mut().enumerate() {
                        let weights = _mm256_loadu_si256(fours.as_ptr().add(8 * i).cast());
                        *short = in_order(_mm256_add_epi16(
                            *short,
                            _mm256_maddubs_epi16(weights, counts),
                        ));
                    }
                }
                for (sum, short) in sums.iter_mut().zip(shorts) {
                    *sum = self.add(*sum, self.multiply(short, _mm256_set1_epi16(1)));
                }
            }
            for (i, sum) in sums.into_iter().enumerate() {
                let (total, scales) = (
                    totals.as_mut_ptr().add(8 * i),
                    _mm256_loadu_ps(panel.scales.as_ptr().add(8 * i)),
                );
                _mm256_storeu_ps(
                    total,
                    _mm256_fmadd_ps(_mm256_cvtepi32_ps(sum), scales, _mm256_loadu_ps(total)),
                );
            }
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
