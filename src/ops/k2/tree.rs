//! A tree whose contents are not trusted. What lies outside its arrays reads as zeros.

use crate::cuda::layout::k2::{MOST_HEIGHT, MOST_K, SUPERBLOCK};
use crate::cuda::{apply, twin};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Call, Device, DevicePointer, Host, Input, MAX_AXIS};

#[derive(Clone, Copy)]
pub struct Shape {
    pub k: usize,
    pub height: usize,
    pub rows: usize,
    pub columns: usize,
    upper_bits: usize,
}

impl Shape {
    pub fn of<Memory>(call: &Call<Memory>) -> Result<Self> {
        let (k, height) = (call.size("k", 2..=MOST_K)?, call.size("height", 1..=MOST_HEIGHT)?);
        let (rows, columns) =
            (call.size("rows", 1..=MAX_AXIS)?, call.size("columns", 1..=MAX_AXIS)?);
        let side = k.checked_pow(height as u32).filter(|side| side / k <= MAX_AXIS);
        ensure!(side >= Some(rows.max(columns)), "the height does not suit the shape");
        Ok(Self { k, height, rows, columns, upper_bits: call.size("upper_bits", 0..=MAX_AXIS)? })
    }

    /// Of a child of the root.
    pub fn child_side(self) -> usize {
        self.k.pow(self.height as u32 - 1)
    }
}

pub struct Arrays<'a, Memory> {
    pub shape: Shape,
    /// The upper levels, the last, and the two tables of ranks.
    arrays: [Input<'a, Memory>; 4],
}

impl<'a, Memory> Arrays<'a, Memory> {
    pub fn new(shape: Shape, arrays: [Input<'a, Memory>; 4]) -> Result<Self> {
        let ([upper, leaves, superblocks, ranks], words) = (&arrays, shape.upper_bits.div_ceil(32));
        upper.expect(DType::U32, words)?;
        leaves.expect_dtype(&[DType::U32])?;
        superblocks.expect(DType::U32, words.div_ceil(SUPERBLOCK))?;
        ranks.expect(DType::U16, words)?;
        Ok(Self { shape, arrays })
    }
}

#[apply(twin)]
pub struct DeviceTree {
    upper: DevicePointer,
    leaves: DevicePointer,
    superblocks: DevicePointer,
    ranks: DevicePointer,
    leaf_words: usize,
    upper_bits: u32,
    k: u32,
    height: u32,
    child_side: u32,
    rows: u32,
    columns: u32,
}

impl Arrays<'_, Device> {
    pub fn on_device(&self) -> DeviceTree {
        let ([upper, leaves, superblocks, ranks], shape) =
            (self.arrays.map(|x| x.pointer()), self.shape);
        DeviceTree {
            upper,
            leaves,
            superblocks,
            ranks,
            leaf_words: self.arrays[1].len(),
            upper_bits: shape.upper_bits as u32,
            k: shape.k as u32,
            height: shape.height as u32,
            child_side: shape.child_side() as u32,
            rows: shape.rows as u32,
            columns: shape.columns as u32,
        }
    }
}

impl<'a> Arrays<'a, Host> {
    pub fn on_host(&self) -> Result<Tree<'a>> {
        let [upper, leaves, superblocks, ranks] = self.arrays;
        let (upper, leaves, superblocks) = (upper.slice()?, leaves.slice()?, superblocks.slice()?);
        Ok(Tree { shape: self.shape, upper, leaves, superblocks, ranks: ranks.slice()? })
    }
}

pub struct Tree<'a> {
    pub shape: Shape,
    upper: &'a [u32],
    leaves: &'a [u32],
    superblocks: &'a [u32],
    ranks: &'a [u16],
}

#[derive(Clone, Copy)]
pub struct Node {
    /// A bit for each child.
    pub children: u32,
    /// The number of the node before its first child.
    before: usize,
}

impl Node {
    #[inline(always)]
    pub fn number_of(self, child: usize) -> usize {
        self.before + (self.children << (31 - child)).count_ones() as usize
    }
}

impl Tree<'_> {
    /// Nodes are numbered breadth first, from 0 for the root.
    #[inline(always)]
    pub fn node(&self, number: usize, is_leaf: bool) -> Node {
        let width = self.shape.k * self.shape.k;
        let (words, position) = match is_leaf {
            true => (self.leaves, (number * width).wrapping_sub(self.shape.upper_bits)),
            false => (self.upper, number * width),
        };
        let (word, shift) = (position / 32, position % 32);
        let [low, high] = [word, word + 1].map(|k| u64::from(words.get(k).copied().unwrap_or(0)));
        let children = ((high << 32 | low) >> shift) as u32 & ((1 << width) - 1);
        let before = match self.ranks.get(word).filter(|_| !is_leaf) {
            Some(&rank) => {
                let in_word = (low & ((1 << shift) - 1)).count_ones() as usize;
                self.superblocks[word / SUPERBLOCK] as usize + usize::from(rank) + in_word
            }
            None => 0,
        };
        Node { children, before }
    }
}
