// What the kernels of the one-bit product share.
#pragma once

#include "lanes.cuh"

enum class Mode : u32 { kAnd, kSpike, kXnor };

struct Operand {
  const u32* words;  // [batches, rows, stride]
  i32* ones;  // [batches, rows]: the bits set in each, or null if the mode has no use for them
  u32 rows, stride;

  __device__ const u32* row(u32 batch, u32 index) const {
    return words + i64(batch * rows + index) * stride;
  }
};

struct BitMatmul {
  Operand a, b;
  i32* result;  // [batches, a.rows, b.rows]
  u32 batches, k;
  Mode mode;
  u32 team;  // lanes that share a row's words, where tensor cores do not

  __device__ i32* result_row(u32 batch, u32 row) const {
    return result + i64(batch * a.rows + row) * b.rows;
  }
};

// The bits of a row's word that lie below `k`.
__device__ inline u32 counted_bits(u32 word, u32 k) {
  return word < k / 32 ? ~0u : word == k / 32 ? (1u << k % 32) - 1 : 0;
}
