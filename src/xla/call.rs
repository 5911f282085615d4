//! One invocation of a handler: its attributes and buffers.

use std::{array, marker::PhantomData, ops::RangeInclusive};

use super::buffer::{Buffer, Input, Output};
use super::shim::{self, CallFrame, RawBuffer};
use crate::error::{Result, ensure};

type Buffers<'a, Memory, const I: usize, const O: usize> =
    ([Input<'a, Memory>; I], [Output<'a, Memory>; O]);

type Lists<'a, Memory> = (Vec<Input<'a, Memory>>, Vec<Output<'a, Memory>>);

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

    /// Empty if there is no such string.
    pub fn text(&self, name: &str) -> &'a [u8] {
        shim::text_attribute(self.frame, name)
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
        self.expect_counts(I + in_place, O)?;
        let inputs = self.read(inputs, |frame, i| shim::operand(frame, self.skipped + i))?;
        let outputs = self.read(outputs, shim::result)?;
        self.check_aliasing(&inputs, &outputs, in_place)?;
        Ok((inputs.map(Input), outputs.map(Output)))
    }

    /// `buffers` for an op whose attributes decide how many there are.
    pub fn lists(
        self,
        inputs: &[&'static str],
        outputs: &[&'static str],
        in_place: usize,
    ) -> Result<Lists<'a, Memory>> {
        self.expect_counts(inputs.len() + in_place, outputs.len())?;
        let list = |names: &[_], first, get: fn(&CallFrame, usize) -> RawBuffer| {
            let one = |(i, &name)| self.read([name], |frame, _| get(frame, first + i));
            let buffers = names.iter().enumerate().map(one);
            buffers.map(|read: Result<_>| read.map(|[buffer]| buffer)).collect::<Result<Vec<_>>>()
        };
        let (inputs, outputs) =
            (list(inputs, self.skipped, shim::operand)?, list(outputs, 0, shim::result)?);
        self.check_aliasing(&inputs, &outputs, in_place)?;
        Ok((inputs.into_iter().map(Input).collect(), outputs.into_iter().map(Output).collect()))
    }

    fn expect_counts(&self, operands: usize, results: usize) -> Result<()> {
        let expected = (self.skipped + operands, results);
        let got = (shim::operand_count(self.frame), shim::result_count(self.frame));
        ensure!(got == expected, "expected {expected:?} operands and results, got {got:?}");
        Ok(())
    }

    fn check_aliasing(
        &self,
        inputs: &[Buffer<'a, Memory>],
        outputs: &[Buffer<'a, Memory>],
        in_place: usize,
    ) -> Result<()> {
        for (i, output) in outputs.iter().enumerate() {
            let name = output.name();
            if i < in_place {
                let place = self.skipped + inputs.len() + i;
                let [initial] = self.read([name], |frame, _| shim::operand(frame, place))?;
                ensure!(initial.is_same_array(output), "{name} must alias operand {place}");
            }
            for other in inputs.iter().chain(&outputs[..i]) {
                ensure!(!output.overlaps(other), "{name} must not overlap {}", other.name());
            }
        }
        Ok(())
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
