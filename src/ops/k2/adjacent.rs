//! Whether each of some pairs is an edge. One outside the graph is none.

use std::iter;

use super::tree::{Arrays, DeviceTree, Shape, Tree};
use crate::cuda::layout::k2::THREADS;
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::{Bool, DType};
use crate::error::Result;
use crate::simd::vectorized;
use crate::xla::{Call, Device, DevicePointer, Host, Input, Op, Output, Pool};

const TASK_PAIRS: usize = 1 << 12;

pub struct Adjacent;

type Arguments<'a, Memory> = (Arrays<'a, Memory>, [Input<'a, Memory>; 2], Output<'a, Memory>);

fn arguments<Memory>(call: Call<Memory>) -> Result<Arguments<Memory>> {
    let (shape, names) = (Shape::of(&call)?, ["i", "j", "upper", "leaves", "superblocks", "ranks"]);
    let ([i, j, tree @ ..], [answers]) = call.buffers(names, ["answers"], 0)?;
    answers.expect_dtype(&[DType::Bool])?;
    [&i, &j].into_iter().try_for_each(|ids| ids.expect(DType::I32, answers.len()))?;
    Ok((Arrays::new(shape, tree)?, [i, j], answers))
}

#[apply(twin)]
struct Parameters {
    tree: DeviceTree,
    rows: DevicePointer,
    columns: DevicePointer,
    answers: DevicePointer,
    count: usize,
}

fn kernel() -> Kernel {
    Kernel::new::<Parameters>(source!("k2/adjacent.cu"), "adjacent", &[])
}

#[inline(always)]
fn is_edge(tree: &Tree, mut row: u32, mut column: u32) -> bool {
    let Shape { k, height, rows, columns, .. } = tree.shape;
    let (mut side, mut number) = (tree.shape.child_side() as u32, 0);
    (row as usize) < rows
        && (column as usize) < columns
        && (0..height).rev().all(|below| {
            let node = tree.node(number, below == 0);
            let child = (row / side) as usize * k + (column / side) as usize;
            (row, column, number) = (row % side, column % side, node.number_of(child));
            side /= k as u32;
            node.children >> child & 1 == 1
        })
}

impl Op for Adjacent {
    const NAME: &'static str = "k2_adjacent";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let (tree, [rows, columns], answers) = arguments(call)?;
        let (tree, rows, columns) =
            (tree.on_host()?, rows.slice::<i32>()?, columns.slice::<i32>()?);
        let pairs = iter::zip(rows.chunks(TASK_PAIRS), columns.chunks(TASK_PAIRS));
        let tasks = pairs.zip(answers.into_slice::<Bool>()?.chunks_mut(TASK_PAIRS));
        pool.for_each(tasks, |((rows, columns), answers)| {
            vectorized(
                #[inline(always)]
                || {
                    for ((&row, &column), answer) in iter::zip(rows, columns).zip(answers) {
                        *answer = Bool(is_edge(&tree, row as u32, column as u32).into());
                    }
                },
            );
        });
        Ok(())
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let (tree, pairs, answers) = arguments(call)?;
        let ([rows, columns], count) = (pairs.map(|x| x.pointer()), answers.len());
        let parameters =
            Parameters { tree: tree.on_device(), rows, columns, answers: answers.pointer(), count };
        gpu.launch(kernel(), Grid::covering(count.max(1), THREADS), &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        vec![kernel()]
    }
}
