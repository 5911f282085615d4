//! Builds a tree level by level, with one counting sort of the edges in each.

use std::{iter, mem};

use crate::cuda::layout::k2::MOST_K;

#[derive(Default)]
struct Bits {
    words: Vec<u32>,
    len: usize,
}

impl Bits {
    fn push(&mut self, node: u32, width: usize) {
        let (word, shifted) = (self.len / 32, u64::from(node) << (self.len % 32));
        self.len += width;
        self.words.resize(self.len.div_ceil(32), 0);
        for (own, bits) in iter::zip(&mut self.words[word..], [shifted, shifted >> 32]) {
            *own |= bits as u32;
        }
    }
}

/// The words of the upper levels, how many bits those are, and the words of the last level.
///
/// # Panics
/// If `k` is above `MOST_K`, or a row or a column is not below `k` to the power of `height`.
pub fn build_k2_tree(mut edges: Vec<[u32; 2]>, k: u32, height: u32) -> (Vec<u32>, usize, Vec<u32>) {
    let (mut upper, mut leaves, width) = (Bits::default(), Bits::default(), (k * k) as usize);
    // The edges of each node lie together, up to its end, and count from its corner.
    let (mut ends, mut sorted) = (vec![edges.len()], vec![[0; 2]; edges.len()]);
    for below in (0..height).rev() {
        let (side, mut first) = (k.pow(below), 0);
        let child = |[row, column]: [u32; 2]| (row / side * k + column / side) as usize;
        for end in mem::take(&mut ends) {
            let (own, mut places, mut node) = (&edges[first..end], [0; MOST_K * MOST_K], 0u32);
            for child in own.iter().copied().map(child) {
                (places[child], node) = (places[child] + 1, node | 1 << child);
            }
            if below == 0 {
                leaves.push(node, width);
                first = end;
                continue;
            }
            upper.push(node, width);
            while node != 0 {
                let place = &mut places[node.trailing_zeros() as usize];
                (*place, first, node) = (first, first + *place, node & (node - 1));
                ends.push(first);
            }
            for &edge in own {
                let place = &mut places[child(edge)];
                (sorted[*place], *place) = (edge.map(|x| x % side), *place + 1);
            }
        }
        mem::swap(&mut edges, &mut sorted);
    }
    (upper.words, upper.len, leaves.words)
}
