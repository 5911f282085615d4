//! The buffers of a simulation. Each has a row for each trial of a sweep; an input may have one
//! for all.

use std::iter;
use std::sync::Arc;

use super::plan::{Kind, Link, Plan, Probe};
use super::rule::Rule;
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

/// Grouped by the neuron at one end.
pub struct Entries<'a, Memory> {
    pub indptr: Stack<'a, Memory>,
    pub others: Stack<'a, Memory>,
    /// One, or one for each entry.
    pub delays: Stack<'a, Memory>,
}

/// A procedural one has no `indptr`, its seed as the others, and one weight or the ends of a range.
pub struct Matrix<'a, Memory> {
    pub rows: Entries<'a, Memory>,
    /// One, or one for each entry.
    pub weights: Stack<'a, Memory>,
}

/// Of a rule.
pub struct Wiring<'a, Memory> {
    /// By source and by target, with the entries' positions among the variables. There are none if
    /// they are in order.
    pub views: [(Entries<'a, Memory>, Stack<'a, Memory>); 2],
    /// Of all hooks, each with a value for each entry.
    pub rows: Stack<'a, Memory>,
    /// Those that it starts with. A CPU gets none.
    pub weights: Stack<'a, Memory>,
}

pub struct Inputs<'a, Memory> {
    pub integers: Stack<'a, Memory>,
    pub scalars: Stack<'a, Memory>,
    pub rows: Stack<'a, Memory>,
    /// Of all selections.
    pub columns: Stack<'a, Memory>,
    pub matrices: Vec<Matrix<'a, Memory>>,
    pub wirings: Vec<Wiring<'a, Memory>>,
    pub timed: Vec<Stack<'a, Memory>>,
    /// For each population that has one, the steps of its spikes in order, and their neurons.
    pub schedules: Vec<Option<[Stack<'a, Memory>; 2]>>,
}

pub struct Arguments<'a, Memory> {
    pub plan: Arc<Plan>,
    pub trials: usize,
    pub inputs: Inputs<'a, Memory>,
    /// What is pending, as a GPU sums it. A CPU gets none.
    pub sums: Output<'a, Memory>,
    pub variables: Output<'a, Memory>,
    pub pending: Output<'a, Memory>,
    pub shown: Output<'a, Memory>,
    /// The variables of each rule.
    pub edges: Vec<Vec<Output<'a, Memory>>>,
    pub records: Vec<Output<'a, Memory>>,
    /// These three are a GPU's scratch.
    pub scales: Output<'a, Memory>,
    pub barriers: Output<'a, Memory>,
    pub scratch: Output<'a, Memory>,
}

/// The names of the inputs and of the outputs, and how many of those are updated in place.
fn names(plan: &Plan) -> (Vec<&'static str>, Vec<&'static str>, usize) {
    let mut inputs = vec!["integers", "scalars", "rows", "columns"];
    let mut outputs = vec!["sums", "variables", "pending", "shown"];
    inputs.extend(["indptr", "indices", "delays", "weights"].repeat(plan.links.len()));
    for rule in &plan.rules {
        inputs.extend(["indptr", "others", "delays", "positions"].repeat(2));
        inputs.extend(["rows of edges", "weights"]);
        outputs.extend(iter::repeat_n("variable of edges", rule.variables));
    }
    inputs.extend(iter::repeat_n("timed values", plan.totals.timed));
    inputs.extend(
        ["steps", "ids"].repeat(plan.populations.iter().filter(|p| p.is_scheduled).count()),
    );
    let in_place = outputs.len();
    outputs.extend(iter::repeat_n("record", plan.probes.len()));
    outputs.extend(["scales", "barriers", "scratch"]);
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

    fn entries(&mut self, groups: usize, counts: &[usize]) -> Result<Entries<'a, Memory>> {
        let indptr = self.next(&[DType::I32], &[groups + 1])?;
        let others = self.next(&[DType::I32], counts)?;
        ensure!(others.width <= MAX_AXIS, "a projection may have at most {MAX_AXIS} entries");
        let delays = self.next(&[DType::U8, DType::U16], &[1, others.width])?;
        Ok(Entries { indptr, others, delays })
    }

    fn wiring(&mut self, rule: &Rule, real: DType) -> Result<Wiring<'a, Memory>> {
        let by_source = self.entries(rule.source.count * rule.delay_groups, &[])?;
        let count = by_source.others.width;
        let first = (by_source, self.next(&[DType::I32], &[0, count])?);
        let second =
            (self.entries(rule.target.count, &[count])?, self.next(&[DType::I32], &[0, count])?);
        let rows = self.next(&[real], &[rule.rows() * count])?;
        Ok(Wiring { views: [first, second], rows, weights: self.next(&[real], &[0, 1, count])? })
    }

    fn schedule(&mut self) -> Result<[Stack<'a, Memory>; 2]> {
        let steps = self.next(&[DType::I32], &[])?;
        ensure!(steps.width <= MAX_AXIS, "a source may have at most {MAX_AXIS} spikes");
        let ids = self.next(&[DType::I32], &[steps.width])?;
        Ok([steps, ids])
    }
}

impl<Memory> Wiring<'_, Memory> {
    pub fn entries(&self) -> usize {
        self.views[0].0.others.width
    }
}

impl<'a, Memory> Arguments<'a, Memory> {
    pub fn new(call: Call<'a, Memory>) -> Result<Self> {
        let plan = Plan::read(call.text("plan"))?;
        let (input_names, output_names, in_place) = names(&plan);
        let (inputs, outputs) = call.lists(&input_names, &output_names, in_place)?;
        let (real, trials, totals) = (plan.real, outputs[1].vectors()?.0, plan.totals);
        outputs[1].expect_dtype(&DType::REALS)?;
        ensure!((1..=MAX_AXIS).contains(&trials), "a sweep must have 1 to {MAX_AXIS} trials");

        let mut reader = Reader { inputs: inputs.into_iter(), trials };
        let matrix = |reader: &mut Reader<'a, Memory>, link: &Link| {
            if link.outdegree.is_some() {
                let (indptr, others) =
                    (reader.next(&[DType::I32], &[0])?, reader.next(&[DType::I32], &[2])?);
                let rows = Entries {
                    indptr,
                    others,
                    delays: reader.next(&[DType::U8, DType::U16], &[1])?,
                };
                return Ok(Matrix { weights: reader.next(&[real], &[1, 2])?, rows });
            }
            let rows = reader.entries(link.source.count, &[])?;
            Ok(Matrix { weights: reader.next(&[real], &[1, rows.others.width])?, rows })
        };
        let inputs = Inputs {
            integers: reader.next(&[DType::U32], &[2 * (STARTS_AT + totals.timed)])?,
            scalars: reader.next(&[real], &[totals.scalars])?,
            rows: reader.next(&[real], &[totals.rows])?,
            columns: reader.next(&[DType::I32], &[plan.columns()])?,
            matrices: plan.links.iter().map(|x| matrix(&mut reader, x)).collect::<Result<_>>()?,
            wirings: plan.rules.iter().map(|x| reader.wiring(x, real)).collect::<Result<_>>()?,
            timed: (0..totals.timed).map(|_| reader.next(&[real], &[])).collect::<Result<_>>()?,
            schedules: (plan.populations.iter())
                .map(|each| each.is_scheduled.then(|| reader.schedule()).transpose())
                .collect::<Result<_>>()?,
        };

        let mut outputs = outputs.into_iter();
        let mut output = || outputs.next().expect("each name has a buffer");
        let sums = output();
        let mut updated = |width: usize| {
            let array = output();
            array.expect(real, trials.saturating_mul(width)).map(|()| array)
        };
        let (variables, pending, shown) =
            (updated(totals.variables)?, updated(totals.pending)?, updated(totals.shown)?);
        let edges = iter::zip(&plan.rules, &inputs.wirings)
            .map(|(rule, wiring)| (0..rule.variables).map(|_| updated(wiring.entries())).collect())
            .collect::<Result<_>>()?;
        let mut records = Vec::new();
        for probe in &plan.probes {
            let (record, row) = (output(), trials * inputs.width_of(probe));
            let rows = record.len() / row.max(1);
            match probe {
                Probe::Neurons { kind: Kind::Counts, .. } => record.expect(DType::I32, row)?,
                Probe::Neurons { kind: Kind::Spikes, .. } => {
                    record.expect(DType::U32, rows * row)?
                }
                _ => record.expect(real, rows * row)?,
            }
            records.push(record);
        }
        let (scales, barriers, scratch) = (output(), output(), output());
        Ok(Self {
            plan,
            trials,
            inputs,
            sums,
            variables,
            pending,
            shown,
            edges,
            records,
            scales,
            barriers,
            scratch,
        })
    }
}

impl<Memory> Inputs<'_, Memory> {
    /// Of a row of its record.
    pub fn width_of(&self, probe: &Probe) -> usize {
        match *probe {
            Probe::Neurons { selection, kind } => kind.width(selection),
            Probe::Edges { rule, .. } => self.wirings[rule].entries(),
        }
    }
}
