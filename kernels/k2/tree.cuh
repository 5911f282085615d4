// A k2-tree whose contents are not trusted. See src/ops/k2/tree.rs.
#pragma once

#include "types.cuh"

using namespace layout::k2;

struct Node {
  u32 children, before;

  __device__ bool has(u32 child) const { return children >> child & 1; }
  __device__ u32 number_of(u32 child) const { return before + __popc(children << 31 - child); }
};

struct Tree {
  const u32 *upper, *leaves, *superblocks;
  const u16* ranks;
  u64 leaf_words;
  u32 upper_bits, k, height, child_side, rows, columns;

  __device__ Node node(u32 number, bool is_leaf) const {
    const u64 position = u64(number) * (k * k) - (is_leaf ? upper_bits : 0), word = position / 32;
    const u64 count = is_leaf ? leaf_words : pieces(upper_bits, 32);
    const u32 *words = is_leaf ? leaves : upper, shift = position % 32;
    const u32 low = read_if(word < count, words + word);
    const u32 high = read_if(word + 1 < count && shift + k * k > 32, words + word + 1);
    const bool has_rank = !is_leaf && word < count;
    const u32 before =
        read_if(has_rank, superblocks + word / kSuperblock) + read_if(has_rank, ranks + word);
    return {__funnelshift_r(low, high, shift) & (1u << k * k) - 1,
            before + __popc(low & (1u << shift) - 1)};
  }

  // Goes down to the node of this side at that corner, if there is one. A side of 1 is an edge.
  __device__ bool find(u32 row, u32 column, u64 wanted, u32& number) const {
    number = 0;
    for (u32 side = child_side; side >= wanted; side /= k) {
      const Node own = node(number, side == 1);
      const u32 child = row / side * k + column / side;
      if (!own.has(child)) return false;
      row %= side, column %= side, number = own.number_of(child);
    }
    return true;
  }
};
