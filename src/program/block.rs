//! The elements that the CPU takes through each operation at once.

use bytemuck::{Pod, Zeroable};

pub const BLOCK: usize = crate::cuda::layout::program::BLOCK;

/// An operation may stop after any multiple of this.
pub const STRIDE: usize = 32;

pub type Block<T> = [T; BLOCK];

/// So that no vector straddles two cache lines.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Aligned<T, const N: usize = BLOCK>(pub [T; N]);

// SAFETY: any bits are valid bytes, and a block is a whole number of cache lines, with no padding.
unsafe impl Zeroable for Aligned<u8> {}
// SAFETY: the same.
unsafe impl Pod for Aligned<u8> {}
