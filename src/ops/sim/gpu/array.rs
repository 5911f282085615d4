//! An array with a row for each trial, as the GPU reads it.

use bytemuck::{Pod, Zeroable};

use crate::cuda::{apply, twin};
use crate::ops::sim::arguments::Stack;
use crate::xla::{Device, DevicePointer, Output};

#[apply(twin)]
#[derive(Default, Pod, Zeroable)]
pub struct Array {
    address: u64,
    /// In bytes, from one trial to the next.
    stride: u64,
}

impl Array {
    pub fn at(start: DevicePointer, stride: usize) -> Self {
        Self { address: start.address() as u64, stride: stride as u64 }
    }

    pub fn input(stack: &Stack<Device>) -> Self {
        Self::at(stack.buffer.pointer(), stack.stride * stack.buffer.dtype().size())
    }

    pub fn output(array: &Output<Device>, trials: usize) -> Self {
        Self::at(array.pointer(), array.bytes() / trials)
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self { address: self.address + bytes as u64, ..self }
    }
}
