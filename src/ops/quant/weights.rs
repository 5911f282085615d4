//! What the CPU kernels of the INT8 layer read and write.

use std::ops::Range;

use super::arguments::Shape;
use crate::simd::PANEL_OUTPUTS;

/// The rows and outputs that a dot-product kernel takes at once.
pub const ROWS: usize = 4;
pub const OUTPUTS: usize = PANEL_OUTPUTS;
pub type Totals<R> = [[R; OUTPUTS]];

/// Some outputs' weights.
#[derive(Clone, Copy)]
pub struct Weights<'a, R> {
    pub shape: Shape,
    pub values: &'a [i8],
    pub scales: &'a [R],
}

impl<'a, R> Weights<'a, R> {
    #[inline(always)]
    pub fn row(&self, output: usize) -> (&'a [i8], &'a [R]) {
        let Shape { width, groups, .. } = self.shape;
        (&self.values[output * width..][..width], &self.scales[output * groups..][..groups])
    }

    pub fn part(&self, outputs: Range<usize>) -> Self {
        Self {
            shape: Shape { outputs: outputs.len(), ..self.shape },
            values: &self.values[outputs.start * self.shape.width..],
            scales: &self.scales[outputs.start * self.shape.groups..],
        }
    }
}
