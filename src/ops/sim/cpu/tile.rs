//! The neurons that go through a window together, so that they stay in the first cache.

use crate::program::{Aligned, BLOCK};

pub const TILE: usize = 4 * BLOCK;

pub type Tile<T> = Aligned<T, TILE>;
