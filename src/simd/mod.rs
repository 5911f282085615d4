//! Processor-level helpers for the CPU kernels, each with a portable path.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod compress;
mod dispatch;
mod lanes;
mod panel;
mod popcount;

pub use compress::{BLOCK, Layout, MOST_ASIDE, compress, set_aside};
pub use dispatch::with_lanes;
pub use lanes::{Lanes, Task};
pub use panel::{PANEL_OUTPUTS, Panel};
pub use popcount::{Line, MOST_LINES, Popcount};

use crate::dtype::Element;

/// Starts loading the cache line of `value`.
#[inline]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch has no visible effect.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}

/// Runs `work` as compiled for AVX2 where the processor has it. That reaches only inlined code, so
/// the closure and what it calls in its loops must be `#[inline(always)]`.
#[inline]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        #[target_feature(enable = "avx2,f16c")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the processor has just been found to have these features.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// The same with AVX-512 where the processor has it, for long runs of arithmetic on cached data.
#[inline]
pub fn vectorized_widely<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("avx512bw") {
        #[target_feature(enable = "avx512vl,avx512bw")]
        fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the processor has just been found to have these features.
        return unsafe { with_avx512(work) };
    }
    vectorized(work)
}

/// Like `vectorized`, for work that needs `mul_add`. It is told whether it has AVX-512's registers.
#[inline]
pub fn vectorized_with_fma<R>(work: impl FnOnce(bool) -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(work: impl FnOnce(bool) -> R) -> R {
            work(false)
        }
        #[target_feature(enable = "avx512f")]
        fn with_avx512<R>(work: impl FnOnce(bool) -> R) -> R {
            work(true)
        }
        let is_wide = is_x86_feature_detected!("avx512f");
        // SAFETY: the processor has just been found to have these features.
        return unsafe { if is_wide { with_avx512(work) } else { with_avx2(work) } };
    }
    work(false)
}

/// The top bit of each of up to 64 bytes, which come in whole 16.
#[inline(always)]
pub fn top_bits(bytes: &[u8]) -> u64 {
    let mut mask = 0;
    #[cfg(target_arch = "x86_64")]
    for (i, some) in bytes.as_chunks::<16>().0.iter().enumerate() {
        use std::arch::x86_64::{_mm_loadu_si128, _mm_movemask_epi8};
        // SAFETY: every x86-64 processor has SSE2, and the array has 16 bytes.
        let bits = unsafe { _mm_movemask_epi8(_mm_loadu_si128(some.as_ptr().cast())) };
        mask |= (bits as u64) << (16 * i);
    }
    #[cfg(not(target_arch = "x86_64"))]
    for (i, &some) in bytes.as_chunks::<8>().0.iter().enumerate() {
        // The product moves them all into its top byte.
        let tops = u64::from_le_bytes(some) & 0x8080_8080_8080_8080;
        mask |= tops.wrapping_mul(0x0002_0408_1020_4081) >> 56 << (8 * i);
    }
    mask
}

/// One bit for each of up to 64 values, set where it passes the test.
#[inline(always)]
pub fn mask_where<T: Copy>(values: &[T], test: impl Fn(T) -> bool) -> u64 {
    // Written so that the comparisons vectorise.
    let mut flags = [0u8; 64];
    for (flag, value) in flags.iter_mut().zip(values) {
        *flag = u8::from(test(*value)).wrapping_neg();
    }
    top_bits(&flags)
}

#[inline(always)]
pub fn for_each_bit(mut bits: u64, mut visit: impl FnMut(usize)) {
    while bits != 0 {
        visit(bits.trailing_zeros() as usize);
        bits &= bits - 1;
    }
}

/// Calls `visit` with the position of each value that is not zero, in order. NaN is not zero.
#[inline]
pub fn for_each_nonzero<T: Element>(values: &[T], mut visit: impl FnMut(usize)) {
    let is_nonzero = |value| value != T::default();
    for (block, values) in values.chunks(64).enumerate() {
        // The first arm has a fixed length, which removes the loop.
        let mask = match <&[T; 64]>::try_from(values) {
            Ok(whole) => mask_where(whole, is_nonzero),
            Err(_) => mask_where(values, is_nonzero),
        };
        for_each_bit(
            mask,
            #[inline(always)]
            |bit| visit(block * 64 + bit),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_exactly_the_nonzero_values() {
        for length in [0, 1, 63, 64, 65, 200] {
            let pattern = [0.0, -0.0, f32::NAN, 2.0, 0.0, -1.0, 0.0];
            let values: Vec<f32> = pattern.into_iter().cycle().take(length).collect();
            let mut found = Vec::new();
            for_each_nonzero(&values, |i| found.push(i));
            let expected: Vec<_> = (0..length).filter(|&i| values[i] != 0.0).collect();
            assert_eq!(found, expected);
        }
    }
}
