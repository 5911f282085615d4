//! Takes some elements through all steps, on one thread.

use std::iter;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::dtype::DType;
use crate::ops::scan::recurrence::Recurrence;
use crate::ops::scan::wiring::{Kind, Wiring};
use crate::program::cpu::{Counter, Interpreter};
use crate::program::{Aligned, BLOCK};
use crate::xla::Tile;

/// A task's own values of one array in one step, in whole blocks.
pub struct Row {
    blocks: Vec<Aligned<u8>>,
    bytes: usize,
}

impl Row {
    pub fn new(dtype: DType, count: usize) -> Self {
        let blocks = vec![Aligned([0; BLOCK]); count.div_ceil(BLOCK) * dtype.size()];
        Self { blocks, bytes: count * dtype.size() }
    }

    fn padded(&self) -> &[u8] {
        cast_slice(&self.blocks)
    }

    fn padded_mut(&mut self) -> &mut [u8] {
        cast_slice_mut(&mut self.blocks)
    }

    pub fn get(&self) -> &[u8] {
        &self.padded()[..self.bytes]
    }

    pub fn get_mut(&mut self) -> &mut [u8] {
        &mut cast_slice_mut(&mut self.blocks)[..self.bytes]
    }
}

/// What joins the neurons of a task's samples.
pub trait Exchange {
    /// The `k`-th of the wiring's, in the step of that row.
    fn transfer(&mut self, k: usize, row: usize, operands: &[Row], results: &mut [Row]);
}

/// It can be run again, on other elements.
pub struct Task<'a> {
    recurrence: &'a Recurrence,
    /// In the order of `Recurrence::compiled`.
    runners: Vec<Runner<'a>>,
    /// The state, and then any outputs that are padded.
    written: Vec<Row>,
    /// For each step of a segment, any varying inputs that are padded, and then the replayed.
    held: Vec<Vec<Row>>,
    constants: Vec<Row>,
    operands: Vec<Row>,
    sums: Vec<Row>,
    /// How many varying inputs and how many outputs are used where they lie: all, if they are whole
    /// blocks, and otherwise none.
    direct: [usize; 2],
}

impl<'a> Task<'a> {
    pub fn new(
        recurrence: &'a Recurrence,
        interpreters: impl Iterator<Item = Interpreter<'a>>,
        count: usize,
    ) -> Self {
        let (program, [replayed, products, fixed]) = (&recurrence.step, recurrence.inputs());
        let rows =
            |types: &[DType]| Vec::from_iter(types.iter().map(|&dtype| Row::new(dtype, count)));
        let direct = if count.is_multiple_of(BLOCK) {
            [replayed.start, program.outputs.len()]
        } else {
            [0; 2]
        };
        let results = Vec::from_iter(program.results().map(|x| program.dtype(x)));
        let held = iter::repeat_with(|| rows(&program.inputs[direct[0]..replayed.end]));
        Self {
            recurrence,
            runners: interpreters.map(|interpreter| Runner { interpreter, count }).collect(),
            written: rows(&results[..results.len() - direct[1]]),
            held: held.take(recurrence.wiring.period).collect(),
            constants: rows(&program.inputs[fixed]),
            operands: rows(&vec![recurrence.real; recurrence.wiring.total(Kind::operands)]),
            sums: rows(&program.inputs[products]),
            direct,
        }
    }

    pub fn count(&self) -> usize {
        self.runners[0].count
    }

    /// `part` gives its part of a row of an input, or nothing for zeros. The first state follows the inputs.
    pub fn run<'b>(
        &mut self,
        steps: usize,
        start: Counter,
        exchange: &mut dyn Exchange,
        part: impl Fn(usize, usize) -> &'b [u8],
        results: &mut [Tile<u8>],
    ) {
        let Self { recurrence, runners, written, held, constants, operands, sums, .. } = self;
        let Wiring { varying, replayed, period, is_reversed, ref kept, .. } = recurrence.wiring;
        let [step, replay, stages @ ..] = &mut runners[..] else {
            unreachable!("it has those two")
        };
        let (updated, direct) = (recurrence.step.updates.len(), self.direct[0]);
        let (last, rest) = results.split_at_mut(kept.len());
        let (staged, rest) = rest.split_at_mut(written.len() - updated);
        let (outputs, checkpoints) = rest.split_at_mut(self.direct[1]);
        let fill = |rows: &mut [Row], first: usize, row: usize| {
            for (own, k) in iter::zip(rows, first..) {
                match part(k, row) {
                    [] => own.get_mut().fill(0),
                    values => own.get_mut().copy_from_slice(values),
                }
            }
        };
        fill(constants, varying + replayed, 0);
        fill(&mut written[..updated], varying + replayed + constants.len(), 0);
        let mut given = Vec::new();
        let in_order = |k: usize, count: usize| if is_reversed { count - 1 - k } else { k };
        let at = |row: usize| Counter { step: row as u64, ..start };

        let segments = steps.div_ceil(period);
        for segment in (0..segments).map(|k| in_order(k, segments)) {
            let (first, length) = (segment * period, period.min(steps - segment * period));
            for (checkpoint, state) in iter::zip(&mut *checkpoints, &*written) {
                checkpoint.row(segment).copy_from_slice(state.get());
            }
            given.clear();
            for (own, row) in iter::zip(&mut *held, first..first + length) {
                given.extend((0..direct).map(|k| part(k, row)));
                fill(&mut own[..varying - direct], 0, row);
            }
            let given = |j: usize| &given[j * direct..][..direct];
            fill(&mut held[0][varying - direct..], varying, segment);
            for j in 1..if replayed == 0 { 0 } else { length } {
                let (earlier, later) = held.split_at_mut(j);
                let read = [&earlier[j - 1][..], sums, constants, &written[..updated]];
                let next = &mut later[0][varying - direct..];
                replay.run(next, &mut [], given(j - 1), read, at(first + j - 1));
            }
            for j in (0..length).map(|k| in_order(k, length)) {
                let row = first + j;
                for (stage, runner) in iter::zip(&recurrence.stages, &mut *stages) {
                    let mut own = &mut operands[..stage.program.outputs.len()];
                    if !own.is_empty() {
                        let read = [&held[j][..], sums, constants, &written[..updated]];
                        runner.run(own, &mut [], given(j), read, at(row));
                    }
                    for &k in &stage.transfers {
                        let count = recurrence.wiring.transfers[k].kind.operands();
                        let results = &mut sums[recurrence.wiring.places(k, Kind::results)];
                        exchange.transfer(k, row, &own[..count], results);
                        own = &mut own[count..];
                    }
                }
                step.run(written, outputs, given(j), [&held[j], sums, constants, &[]], at(row));
                for (output, own) in iter::zip(&mut *staged, &written[updated..]) {
                    output.row(row).copy_from_slice(own.get());
                }
            }
        }
        iter::zip(last, kept).for_each(|(last, &k)| last.row(0).copy_from_slice(written[k].get()));
    }
}

/// Runs a program on a task's elements.
struct Runner<'a> {
    interpreter: Interpreter<'a>,
    count: usize,
}

impl Runner<'_> {
    /// It writes `rows` and then that step of `outputs`, and reads `given` and then `read`.
    fn run(
        &mut self,
        rows: &mut [Row],
        outputs: &mut [Tile<u8>],
        given: &[&[u8]],
        read: [&[Row]; 4],
        start: Counter,
    ) {
        let outputs = outputs.iter_mut().map(|x| x.row(start.step as usize));
        let to = rows.iter_mut().map(Row::padded_mut).chain(outputs);
        let from = given.iter().copied().chain(read.into_iter().flatten().map(Row::padded));
        self.interpreter.run(to, from, start, self.count);
    }
}
