//! How counts and spike trains correspond.
//!
//! A plain train is int8, `[steps, counts]`. A packed one is uint32, `[steps, planes, rows,
//! words]`, with a second plane for negative spikes where the coding has them.

use crate::cuda::Grid;
use crate::cuda::layout::trains::THREADS;
use crate::cuda::{apply, twin};
use crate::dtype::DType;
use crate::error::Result;
use crate::xla::{Buffer, Call};

const MOST_STEPS: usize = 1 << 24;

/// Counts that make a CPU task worth handing to another thread.
pub const TASK_COUNTS: usize = 1 << 16;

#[apply(twin)]
#[derive(Default)]
pub struct Train {
    pub rows: usize,
    pub width: usize,
    /// Of a packed row; 0 for a plain train, which is one row.
    pub words: usize,
    pub steps: u32,
    pub is_unary: bool,
    pub is_signed: bool,
    pub is_twos_complement: bool,
}

impl Train {
    /// Reads the coding. `laid_out` then supplies the sizes.
    pub fn coded<Memory>(call: &Call<Memory>) -> Result<Self> {
        Ok(Self {
            steps: call.size("steps", 1..=MOST_STEPS)? as u32,
            is_unary: call.flag("is_unary")?,
            is_signed: call.flag("is_signed")?,
            is_twos_complement: call.flag("is_twos_complement")?,
            ..Self::default()
        })
    }

    /// `None` if there are no counts.
    pub fn laid_out<Memory>(
        mut self,
        counts: &Buffer<Memory>,
        spikes: &Buffer<Memory>,
    ) -> Result<Option<Self>> {
        spikes.expect_dtype(&[DType::I8, DType::U32])?;
        (self.rows, self.width) = (1, counts.len());
        let mut per_step = self.width;
        if spikes.dtype() == DType::U32 {
            // Rows of whole words have no padding, and join into one.
            let (rows, width) = counts.vectors()?;
            if width % 32 != 0 {
                (self.rows, self.width) = (rows, width);
            }
            self.words = self.width.div_ceil(32);
            per_step = self.planes() * self.rows * self.words;
        }
        spikes.expect_len(per_step.saturating_mul(self.steps as usize))?;
        Ok((counts.len() > 0).then_some(self))
    }

    pub fn planes(&self) -> usize {
        1 + usize::from(self.is_signed)
    }

    /// A thread takes `size` counts of a plain train, or a word of a packed one.
    pub fn grid(&self, size: usize) -> Grid {
        let threads =
            if self.words > 0 { self.rows * self.words } else { self.width.div_ceil(size) };
        Grid::covering(threads, THREADS)
    }
}
