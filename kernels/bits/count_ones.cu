// Gets the operands ready for tensor cores. It counts the ones of each row, and copies an operand
// whose rows are not aligned, or whose padding must be cleared. A team takes a row.
#include "bits/matmul.cuh"
#include "overlap.cuh"
#include "pack.cuh"

using namespace layout::bit_matmul;
constexpr int kDepth = 4;

struct CountOnes {
  BitMatmul given;
  uint4* copies[2];  // [batches, rows, quads], or null
  u32 rows[2];       // over all batches, or 0 to leave the operand out
};

__global__ void __launch_bounds__(kThreads) count_ones(const CountOnes p) {
  let_next_kernel_start();
  const u32 team = p.given.team, k = p.given.k, lane = threadIdx.x & team - 1;
  const u32 index = blockIdx.x * (kThreads / team) + threadIdx.x / team;
  const bool is_b = index >= p.rows[0];
  const u32 row = is_b ? index - p.rows[0] : index;
  const bool exists = !is_b || row < p.rows[1];
  const Operand operand = is_b ? p.given.b : p.given.a;
  uint4* const copy = is_b ? p.copies[1] : p.copies[0];
  const i32 words = exists ? pieces(k, 32) : 0, quads = pieces(words, 4);

  u32 ones = 0;
  for (i32 first = lane; first < quads; first += kDepth * team) {
    Pack<u32, 4> read[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const i32 word = 4 * (first + d * team);
      read[d] = Pack<u32, 4>::read(operand.row(0, row) + word, words - word);
    }
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const i32 quad = first + d * team;
      u32(&own)[4] = read[d].words;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (quad == quads - 1) own[i] &= counted_bits(4 * quad + i, k);
        ones += __popc(own[i]);
      }
      if (copy && quad < quads) copy[i64(row) * quads + quad] = {own[0], own[1], own[2], own[3]};
    }
  }
  ones = sum_of_team(ones, team);
  if (exists && lane == 0 && operand.ones) operand.ones[row] = ones;
}
