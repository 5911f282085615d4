//! Vectors of spikes: bools, bits in 32-bit words, or graded values of the type that is summed in.

use crate::cuda::{apply, twin};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Device, DevicePointer, Input};

#[derive(Clone, Copy)]
pub struct SpikeBatch<'a, Memory> {
    pub buffer: Input<'a, Memory>,
    pub vectors: usize,
    pub size: usize,
    /// Spikes from one vector to the next.
    pub stride: usize,
}

impl<'a, Memory: Copy> SpikeBatch<'a, Memory> {
    /// Vectors of `size`, which bits do not show by themselves.
    pub fn new(buffer: Input<'a, Memory>, size: usize) -> Result<Self> {
        let (vectors, width) = buffer.vectors()?;
        let per_value = if buffer.dtype() == DType::U32 { 32 } else { 1 };
        ensure!(width == size.div_ceil(per_value), "{width} values do not hold {size} spikes");
        Ok(Self { buffer, vectors, size, stride: width * per_value })
    }

    /// For an op that takes no bits.
    pub fn unpacked(buffer: Input<'a, Memory>) -> Result<Self> {
        ensure!(buffer.dtype() != DType::U32, "spikes must not be packed here");
        Self::new(buffer, buffer.vectors()?.1)
    }

    /// As the kernels know it, to which bits are bools.
    pub fn dtype(&self) -> DType {
        if self.buffer.dtype() == DType::U32 { DType::Bool } else { self.buffer.dtype() }
    }

    pub fn sizes(&self) -> (usize, usize) {
        (self.vectors, self.size)
    }
}

#[apply(twin)]
pub struct DeviceSpikeBatch {
    data: DevicePointer,
    stride: usize,
    vectors: u32,
    size: u32,
    shift: u32,
    is_graded: bool,
    is_aligned: bool,
}

impl SpikeBatch<'_, Device> {
    pub fn on_device(&self) -> DeviceSpikeBatch {
        DeviceSpikeBatch {
            data: self.buffer.pointer(),
            stride: self.stride,
            vectors: self.vectors as u32,
            size: self.size as u32,
            shift: if self.buffer.dtype() == DType::U32 { 3 } else { 0 },
            is_graded: self.dtype() != DType::Bool,
            is_aligned: self.buffer.is_aligned() && self.size.is_multiple_of(16),
        }
    }
}
