//! The buffers of a simulation. Each has a row for each trial of a sweep; an input may have one
//! for all.

use std::iter;
use std::sync::Arc;

use super::plan::{Kind, Plan};
use crate::cuda::layout::engine::STARTS_AT;
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure};
use crate::xla::{Call, Host, Input, MAX_AXIS, Output};

pub struct Stack<'a, Memory> {
    pub buffer: Input<'a, Memory>,
    pub width: usize,
    /// From one trial's row to the next one's.
    pub stride: usize,
}

impl<'a> Stack<'a, Host> {
    pub fn of<T: Element>(&self, trial: usize) -> Result<&'a [T]> {
        Ok(&self.buffer.slice()?[trial * self.stride..][..self.width])
    }
}

pub struct Entries<'a, Memory> {
    pub indptr: Stack<'a, Memory>,
    pub indices: Stack<'a, Memory>,
}

pub struct Plastic<'a, Memory> {
    pub columns: Entries<'a, Memory>,
    pub positions: Stack<'a, Memory>,
    pub bounds: [Stack<'a, Memory>; 2],
}

pub enum Weights<'a, Memory> {
    /// One, or one for each entry.
    Fixed(Stack<'a, Memory>),
    Plastic(Box<Plastic<'a, Memory>>),
}

pub struct Matrix<'a, Memory> {
    pub rows: Entries<'a, Memory>,
    /// One, or one for each entry.
    pub delays: Stack<'a, Memory>,
    pub weights: Weights<'a, Memory>,
}

pub struct Inputs<'a, Memory> {
    pub integers: Stack<'a, Memory>,
    pub scalars: Stack<'a, Memory>,
    pub rows: Stack<'a, Memory>,
    /// For each ring, the two numbers of `Scale` in `kernels/sim/sums.cuh`. A CPU gets none.
    pub scales: Stack<'a, Memory>,
    pub matrices: Vec<Matrix<'a, Memory>>,
    pub timed: Vec<Stack<'a, Memory>>,
}

pub struct Arguments<'a, Memory> {
    pub plan: Arc<Plan>,
    pub trials: usize,
    pub inputs: Inputs<'a, Memory>,
    pub variables: Output<'a, Memory>,
    pub pending: Output<'a, Memory>,
    /// What is pending, as a GPU sums it. A CPU gets none.
    pub sums: Output<'a, Memory>,
    /// Of the plastic projections.
    pub weights: Vec<Output<'a, Memory>>,
    pub records: Vec<Output<'a, Memory>>,
    pub barriers: Output<'a, Memory>,
    pub scratch: Output<'a, Memory>,
}

/// The names of the inputs and of the outputs, and how many of those are updated in place.
fn names(plan: &Plan) -> (Vec<&'static str>, Vec<&'static str>, usize) {
    let mut inputs = vec!["integers", "scalars", "rows", "scales"];
    let mut outputs = vec!["variables", "pending", "sums"];
    for projection in &plan.links {
        inputs.extend(["indptr", "indices", "delays"]);
        if projection.changes.is_some() {
            inputs.extend(["column indptr", "column indices", "positions", "low", "high"]);
            outputs.push("weights");
        } else {
            inputs.push("weights");
        }
    }
    inputs.extend(iter::repeat_n("timed values", plan.totals().timed));
    let in_place = outputs.len();
    outputs.extend(iter::repeat_n("record", plan.probes.len()).chain(["barriers", "scratch"]));
    (inputs, outputs, in_place)
}

struct Reader<'a, Memory> {
    inputs: std::vec::IntoIter<Input<'a, Memory>>,
    trials: usize,
}

impl<'a, Memory> Reader<'a, Memory> {
    /// With no `widths`, any will do.
    fn next(&mut self, dtypes: &[DType], widths: &[usize]) -> Result<Stack<'a, Memory>> {
        let buffer = self.inputs.next().expect("each name has a buffer");
        buffer.expect_dtype(dtypes)?;
        let (rows, width) = buffer.vectors()?;
        ensure!(
            (rows == 1 || rows == self.trials) && (widths.is_empty() || widths.contains(&width)),
            "{} must have 1 or {} rows of {widths:?}, got {rows} of {width}",
            buffer.name(),
            self.trials
        );
        Ok(Stack { buffer, width, stride: if rows == 1 { 0 } else { width } })
    }

    fn entries(&mut self, rows: usize, counts: &[usize]) -> Result<Entries<'a, Memory>> {
        let indptr = self.next(&[DType::I32], &[rows + 1])?;
        let indices = self.next(&[DType::I32], counts)?;
        ensure!(indices.width <= MAX_AXIS, "a projection may have at most {MAX_AXIS} entries");
        Ok(Entries { indptr, indices })
    }
}

impl<'a, Memory> Arguments<'a, Memory> {
    pub fn new(call: Call<'a, Memory>) -> Result<Self> {
        let plan = Plan::read(call.text("plan"))?;
        let (input_names, output_names, in_place) = names(&plan);
        let (inputs, outputs) = call.lists(&input_names, &output_names, in_place)?;
        let (real, trials, totals) = (plan.real, outputs[0].vectors()?.0, plan.totals());
        outputs[0].expect_dtype(&DType::REALS)?;
        ensure!((1..=MAX_AXIS).contains(&trials), "a sweep must have 1 to {MAX_AXIS} trials");

        let mut outputs = outputs.into_iter();
        let mut output = || outputs.next().expect("each name has a buffer");
        let updated = |array: Output<'a, Memory>, width: usize| {
            array.expect(real, trials.saturating_mul(width)).map(|()| array)
        };
        let (variables, pending, sums) =
            (updated(output(), totals.variables)?, updated(output(), totals.pending)?, output());

        let mut reader = Reader { inputs: inputs.into_iter(), trials };
        let integers = reader.next(&[DType::U32], &[2 * (STARTS_AT + totals.timed)])?;
        let scalars = reader.next(&[real], &[totals.scalars])?;
        let rows = reader.next(&[real], &[totals.rows])?;
        let scales = reader.next(&[real], &[0, 2 * totals.rings])?;
        let (mut matrices, mut plastic) = (Vec::new(), Vec::new());
        for projection in &plan.links {
            let rows = reader.entries(projection.source.count, &[])?;
            let entries = rows.indices.width;
            let delays = reader.next(&[DType::U8, DType::U16], &[1, entries])?;
            let weights = if projection.changes.is_some() {
                plastic.push(updated(output(), entries)?);
                Weights::Plastic(Box::new(Plastic {
                    columns: reader.entries(projection.target.count, &[entries])?,
                    positions: reader.next(&[DType::I32], &[entries])?,
                    bounds: [reader.next(&[real], &[1])?, reader.next(&[real], &[1])?],
                }))
            } else {
                Weights::Fixed(reader.next(&[real], &[1, entries])?)
            };
            matrices.push(Matrix { rows, delays, weights });
        }
        let timed = (0..totals.timed).map(|_| reader.next(&[real], &[])).collect::<Result<_>>()?;

        let mut records = Vec::new();
        for probe in &plan.probes {
            let (record, row) = (output(), trials * probe.width());
            let (dtype, rows) = match probe.kind {
                Kind::Counts => (DType::I32, 1),
                Kind::Spikes => (DType::U32, record.len() / row),
                Kind::Trace { .. } => (real, record.len() / row),
            };
            record.expect(dtype, rows * row)?;
            records.push(record);
        }
        Ok(Self {
            plan,
            trials,
            inputs: Inputs { integers, scalars, rows, scales, matrices, timed },
            variables,
            pending,
            sums,
            weights: plastic,
            records,
            barriers: output(),
            scratch: output(),
        })
    }
}
