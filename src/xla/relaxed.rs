//! Arrays that several threads write at once, each in places of its own.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// An element that has an atomic twin. Its accesses order nothing, and cost what plain ones do.
pub trait Relaxed: Copy {
    type Cell: Default + Send + Sync;

    fn share(values: &mut [Self]) -> &[Self::Cell];
    fn load(cell: &Self::Cell) -> Self;
    fn store(self, cell: &Self::Cell);
}

macro_rules! relaxed {
    ($($element:ty: $bits:ty, $atomic:ty;)+) => {$(
        impl Relaxed for $element {
            type Cell = $atomic;

            fn share(values: &mut [Self]) -> &[$atomic] {
                const { assert!(align_of::<Self>() == align_of::<$atomic>()) };
                // SAFETY: the types have one size and alignment, any bits are valid in both, and
                // the values are borrowed uniquely for as long as the cells are.
                unsafe { std::slice::from_raw_parts(values.as_mut_ptr().cast(), values.len()) }
            }

            #[inline(always)]
            fn load(cell: &$atomic) -> Self {
                bytemuck::cast::<$bits, _>(cell.load(Ordering::Relaxed))
            }

            #[inline(always)]
            fn store(self, cell: &$atomic) {
                cell.store(bytemuck::cast(self), Ordering::Relaxed);
            }
        }
    )+};
}

relaxed! {
    u32: u32, AtomicU32;
    i32: u32, AtomicU32;
    f32: u32, AtomicU32;
    u64: u64, AtomicU64;
    f64: u64, AtomicU64;
}
