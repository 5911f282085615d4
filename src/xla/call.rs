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
        self.check_aliasing(inputs.iter(), outputs.iter(), in_place)?;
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
        self.check_aliasing(inputs.iter(), outputs.iter(), in_place)?;
        Ok((inputs.into_iter().map(Input).collect(), outputs.into_iter().map(Output).collect()))
    }

    /// `buffers` for an op that has many, some of which may be left out. The attributes
    /// `input_names` and `output_names` list those that are given, each followed by a space.
    #[inline(always)]
    pub fn by_name<const I: usize, const O: usize>(
        self,
        inputs: &[&'static str; I],
        outputs: &[&'static str; O],
        in_place: usize,
    ) -> Result<Buffers<'a, Memory, I, O>> {
        let mut inputs = array::from_fn(|k| Input(Buffer::empty(inputs[k])));
        let mut outputs = array::from_fn(|k| Output(Buffer::empty(outputs[k])));
        let read = self.fill("input_names", inputs.each_mut().map(|x| &mut x.0), shim::operand)?;
        let written =
            self.fill("output_names", outputs.each_mut().map(|x| &mut x.0), shim::result)?;
        self.expect_counts(read + in_place, written)?;
        self.check_aliasing(inputs.iter().map(|x| &x.0), outputs.iter().map(|x| &x.0), in_place)?;
        Ok((inputs, outputs))
    }

    /// Those that are listed, which must be in order. Returns how many they are.
    #[inline(always)]
    fn fill<const N: usize>(
        &self,
        list: &str,
        buffers: [&mut Buffer<'a, Memory>; N],
        get: fn(&CallFrame, usize) -> RawBuffer,
    ) -> Result<usize> {
        let (mut rest, mut count) = (self.text(list), 0);
        for buffer in buffers {
            if let Some([b' ', after @ ..]) = rest.strip_prefix(buffer.name().as_bytes()) {
                // SAFETY: it comes from this call's frame, whose buffers are in `Memory`.
                *buffer = unsafe { Buffer::new(buffer.name(), get(self.frame, count)) }?;
                (rest, count) = (after, count + 1);
            }
        }
        ensure!(rest.is_empty(), "{list} has {:?} out of place", String::from_utf8_lossy(rest));
        Ok(count)
    }

    fn expect_counts(&self, operands: usize, results: usize) -> Result<()> {
        let expected = (self.skipped + operands, results);
        let got = (shim::operand_count(self.frame), shim::result_count(self.frame));
        ensure!(got == expected, "expected {expected:?} operands and results, got {got:?}");
        Ok(())
    }

    fn check_aliasing<'b>(
        &self,
        inputs: impl Iterator<Item = &'b Buffer<'b, Memory>> + Clone,
        outputs: impl Iterator<Item = &'b Buffer<'b, Memory>> + Clone,
        in_place: usize,
    ) -> Result<()>
    where
        Memory: 'b,
    {
        for (i, output) in outputs.clone().enumerate() {
            let name = output.name();
            if i < in_place {
                let place = shim::operand_count(self.frame) - in_place + i;
                let [initial] = self.read([name], |frame, _| shim::operand(frame, place))?;
                ensure!(initial.is_same_array(output), "{name} must alias operand {place}");
            }
            if output.len() > 0 {
                let mut others = inputs.clone().chain(outputs.clone().take(i));
                let other = others.find(|other| output.overlaps(other)).map(Buffer::name);
                ensure!(other.is_none(), "{name} must not overlap {}", other.unwrap_or_default());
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
