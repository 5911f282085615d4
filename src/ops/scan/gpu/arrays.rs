//! What every scan kernel takes.

use std::{array, iter};

use super::codegen::generate;
use crate::cuda::layout::scan::MOST_ARRAYS;
use crate::cuda::{Generated, apply, twin};
use crate::ops::scan::arguments::Arguments;
use crate::xla::{Buffer, Device, DevicePointer};

#[apply(twin)]
pub struct Arrays {
    /// In the order of the operands and the results, without those of transfers.
    arrays: [DevicePointer; MOST_ARRAYS],
    elements: u32,
    steps: u32,
}

pub fn padded<T: Copy, const N: usize>(mut values: impl Iterator<Item = T>, filler: T) -> [T; N] {
    array::from_fn(|_| values.next().unwrap_or(filler))
}

/// With the code, and whether the arrays are all aligned.
pub fn arrays(arguments: &Arguments<Device>) -> (Arrays, Generated, bool) {
    let Arguments { recurrence, steps, elements, key, scalars, inputs, state, results, .. } =
        arguments;
    let operands = iter::once(key).chain(scalars).chain(inputs).chain(state).map(|x| &**x);
    let mut all = operands.chain(results.iter().map(|x| &**x));
    let pointer = |x: &Buffer<Device>| if x.len() == 0 { DevicePointer::NULL } else { x.pointer() };
    let arrays = padded(all.clone().map(pointer), DevicePointer::NULL);
    (
        Arrays { arrays, elements: *elements as u32, steps: *steps as u32 },
        *recurrence.generated.get_or_init(|| generate(recurrence)),
        all.all(|array| array.is_aligned()),
    )
}
