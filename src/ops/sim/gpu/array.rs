//! An array with a row for each trial, as the GPU reads it.

use bytemuck::{Pod, Zeroable};

use crate::cuda::{apply, twin};
use crate::ops::sim::arguments::Stack;
use crate::xla::{Device, Output};

#[apply(twin)]
#[derive(Default, Pod, Zeroable)]
pub struct Array {
    address: u64,
    /// In bytes, from one trial to the next.
    stride: u64,
}

impl Array {
    pub fn input(stack: &Stack<Device>) -> Self {
        let stride = (stack.stride * stack.buffer.dtype().size()) as u64;
        Self { address: stack.buffer.pointer().address() as u64, stride }
    }

    pub fn output(array: &Output<Device>, trials: usize) -> Self {
        let stride = (array.bytes() / trials) as u64;
        Self { address: array.pointer().address() as u64, stride }
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self { address: self.address + bytes as u64, ..self }
    }
}
