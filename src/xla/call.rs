//! One invocation of a handler: its attributes and buffers.

use std::{array, marker::PhantomData, ops::RangeInclusive};

use super::buffer::{Buffer, Input, Output};
use super::shim::{self, CallFrame, RawBuffer};
use crate::error::{Result, ensure};

type Buffers<'a, Memory, const I: usize, const O: usize> =
    ([Input<'a, Memory>; I], [Output<'a, Memory>; O]);

pub struct Call<'a, Memory> {
    frame: &'a CallFrame,
    skipped: usize,
    memory: PhantomData<Memory>,
}

impl<'a, Memory> Call<'a, Memory> {
    /// # Safety
    /// The frame's buffers must be in `Memory`, and this must be the frame's only `Call`.
    pub(super) unsafe fn new(frame: &'a CallFrame) -> Self {
        Self { frame, skipped: 0, memory: PhantomData }
    }

    pub fn integer(&self, name: &str) -> Result<i64> {
        let mut value = 0;
        let found = shim::integer_attribute(self.frame, name, &mut value);
        ensure!(found, "the attribute {name} must be given as an int64");
        Ok(value)
    }

    /// An attribute that must lie in `range`.
    pub fn size(&self, name: &str, range: RangeInclusive<usize>) -> Result<usize> {
        let value = self.integer(name)?;
        let size = value as usize;
        ensure!(value >= 0 && range.contains(&size), "{name} must be in {range:?}, got {value}");
        Ok(size)
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.size(name, 0..=1)? == 1)
    }

    /// Has `buffers` leave out the first operands.
    pub fn skipping(self, skipped: usize) -> Self {
        Self { skipped, ..self }
    }

    /// Takes the buffers, under the names that errors will use.
    ///
    /// The first `in_place` outputs are also the last operands, and start with their values.
    pub fn buffers<const I: usize, const O: usize>(
        self,
        inputs: [&'static str; I],
        outputs: [&'static str; O],
        in_place: usize,
    ) -> Result<Buffers<'a, Memory, I, O>> {
        let first = self.skipped;
        let expected = (first + I + in_place, O);
        let got = (shim::operand_count(self.frame), shim::result_count(self.frame));
        ensure!(got == expected, "expected {expected:?} operands and results, got {got:?}");

        let inputs = self.read(inputs, |frame, i| shim::operand(frame, first + i))?;
        let outputs = self.read(outputs, shim::result)?;
        for (i, output) in outputs.iter().enumerate() {
            let name = output.name();
            if i < in_place {
                let place = first + I + i;
                let [initial] = self.read([name], |frame, _| shim::operand(frame, place))?;
                ensure!(initial.is_same_array(output), "{name} must alias operand {place}");
            }
            for other in inputs.iter().chain(&outputs[..i]) {
                ensure!(!output.overlaps(other), "{name} must not overlap {}", other.name());
            }
        }
        Ok((inputs.map(Input), outputs.map(Output)))
    }

    fn read<const N: usize>(
        &self,
        names: [&'static str; N],
        get: impl Fn(&CallFrame, usize) -> RawBuffer,
    ) -> Result<[Buffer<'a, Memory>; N]> {
        let mut buffers: [_; N] = array::from_fn(|_| None);
        for (i, buffer) in buffers.iter_mut().enumerate() {
            // SAFETY: it comes from this call's frame, whose buffers are in `Memory`.
            *buffer = Some(unsafe { Buffer::new(names[i], get(self.frame, i)) }?);
        }
        Ok(buffers.map(|buffer| buffer.expect("the loop fills every slot")))
    }
}
