//! The buffers of a scan, checked against its program.

use std::iter;
use std::sync::Arc;

use super::recurrence::{Recurrence, Wiring};
use crate::cuda::layout::scan::MOST_ARRAYS;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Call, Input, MAX_AXIS, Output};

/// The buffers come in this order.
pub struct Arguments<'a, Memory> {
    pub recurrence: Arc<Recurrence>,
    pub steps: usize,
    pub elements: usize,
    /// Of a vector that products take, and otherwise 1.
    pub width: usize,
    pub key: Input<'a, Memory>,
    pub scalars: Vec<Input<'a, Memory>>,
    /// One for each of the program's: checkpoints if it is replayed, and none for a product.
    pub inputs: Vec<Input<'a, Memory>>,
    pub state: Vec<Input<'a, Memory>>,
    pub matrices: Vec<Input<'a, Memory>>,
    /// What is kept of the last state, the outputs, and any checkpoints.
    pub results: Vec<Output<'a, Memory>>,
    /// Only with products.
    pub scratch: Option<Output<'a, Memory>>,
}

impl<'a, Memory> Arguments<'a, Memory> {
    pub fn new(call: Call<'a, Memory>, is_dense: bool) -> Result<Self> {
        let size = |name| call.size(name, 1..=MAX_AXIS);
        let (steps, elements, width) = (size("steps")?, size("elements")?, size("width")?);
        let recurrence = Recurrence::parse(call.text("program"))?;
        let (program, [replayed, products, _]) = (&recurrence.step, recurrence.inputs());
        let Wiring { varying, period, saves, ref kept, .. } = recurrence.wiring;
        ensure!(products.is_empty() != is_dense, "the program is for the other scan");
        ensure!(elements.is_multiple_of(width), "the elements must be whole vectors");

        let segments = steps.div_ceil(period);
        let last = kept.iter().map(|&k| (program.updates[k], 1));
        let written = last.chain(program.outputs.iter().map(|&value| (value, steps)));
        let saved = program.updates.iter().filter(|_| saves).map(|&value| (value, segments));
        let written: Vec<_> = written.chain(saved).collect();
        let read = 1 + program.scalars.len() + program.inputs.len() + program.updates.len();
        ensure!(read + written.len() <= MOST_ARRAYS, "a program may have {MOST_ARRAYS} arrays");
        let names = vec!["a result"; written.len() + usize::from(is_dense)];
        let (mut scalars, mut results) = call.lists(&vec!["an operand"; read], &names, 0)?;
        let (matrices, key) = (scalars.split_off(read - products.len()), scalars.remove(0));
        let state = scalars.split_off(scalars.len() - program.updates.len());
        let (inputs, scratch) =
            (scalars.split_off(program.scalars.len()), results.pop_if(|_| is_dense));

        key.expect(DType::U32, 2)?;
        iter::zip(&scalars, &program.scalars).try_for_each(|(x, &dtype)| x.expect(dtype, 1))?;
        let given = (0..program.inputs.len()).filter(|k| !products.contains(k));
        for (input, k) in iter::zip(&inputs, given) {
            let rows = [(0..varying, steps), (replayed.clone(), segments)];
            let rows = rows.iter().find(|(places, _)| places.contains(&k)).map_or(1, |x| x.1);
            input.expect(program.inputs[k], rows * elements)?;
        }
        for (x, &value) in iter::zip(&state, &program.updates) {
            x.expect(program.dtype(value), elements)?;
        }
        for (matrix, k) in iter::zip(&matrices, products) {
            matrix.expect(program.inputs[k], width * width)?;
            matrix.expect_dtype(&[matrices[0].dtype()])?;
        }
        for (result, (value, rows)) in iter::zip(&results, written) {
            result.expect(program.dtype(value), rows * elements)?;
        }
        Ok(Self {
            recurrence,
            steps,
            elements,
            width,
            key,
            scalars,
            inputs,
            state,
            matrices,
            results,
            scratch,
        })
    }
}
