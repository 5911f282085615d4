// The one-bit product without tensor cores. A team takes a few rows of each operand, and its lanes
// share out their words.
#include "bits/matmul.cuh"
#include "pack.cuh"

using namespace layout::bit_matmul;
using namespace layout::popcount;

// One instruction: x ^ y where `is_xor` is set, and x & y elsewhere.
__device__ inline u32 xor_or_and(u32 x, u32 y, u32 is_xor) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0x68;" : "=r"(bits) : "r"(x), "r"(y), "r"(is_xor));
  return bits;
}

template <int Rows>
struct Counter {
  const u32 *a[Rows], *b[kColumns];
  Mode mode;
  // For xnor, the bits that differ. Otherwise those in common.
  u32 counts[Rows][kColumns] = {};
  u32 ones[Rows] = {};

  template <int Words>
  __device__ void add(u32 word, u32 counted = ~0u) {
    using Read = Vector<u32, Words>;
    Read of_a[Rows], of_b[kColumns];
#pragma unroll
    for (int j = 0; j < kColumns; ++j) of_b[j] = read_whole<Read>(b[j] + word);
#pragma unroll
    for (int i = 0; i < Rows; ++i) of_a[i] = read_whole<Read>(a[i] + word);
    const u32 differ = mode == Mode::kXnor ? ~0u : 0;
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
#pragma unroll
      for (int w = 0; w < Words; ++w) {
        const u32 x = of_a[i][w] & counted;
#pragma unroll
        for (int j = 0; j < kColumns; ++j) {
          counts[i][j] += __popc(xor_or_and(x, of_b[j][w] & counted, differ));
        }
        if (mode == Mode::kSpike) ones[i] += __popc(x);
      }
    }
  }
};

// A lane reads `Words` at a time, to which rows must be aligned.
template <int Rows, int Words>
__global__ void __launch_bounds__(kThreads) popcount(const BitMatmul p) {
  const u32 lane = threadIdx.x & p.team - 1;
  i64 column = i64(blockIdx.x) * (kThreads / p.team) + threadIdx.x / p.team;
  i64 row = split_off_row(column, pieces(p.b.rows, kColumns));
  const u32 batch = split_off_row(row, pieces(p.a.rows, Rows));
  row *= Rows, column *= kColumns;
  const u32 k = batch < p.batches ? p.k : 0;

  Counter<Rows> counter{{}, {}, p.mode};
#pragma unroll
  for (int i = 0; i < Rows; ++i) counter.a[i] = p.a.row(batch, min(u32(row) + i, p.a.rows - 1));
#pragma unroll
  for (int j = 0; j < kColumns; ++j)
    counter.b[j] = p.b.row(batch, min(u32(column) + j, p.b.rows - 1));
  const u32 whole = k / (32 * Words) * Words;
#pragma unroll(Words == 1 ? 4 : Rows == 1 ? 2 : 1)
  for (u32 word = Words * lane; word < whole; word += Words * p.team)
    counter.template add<Words>(word);
#pragma unroll 1
  for (u32 word = whole + lane; word < pieces(k, 32); word += p.team)
    counter.template add<1>(word, counted_bits(word, k));

#pragma unroll
  for (int i = 0; i < Rows; ++i) {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const u32 count = counter.counts[i][j];
      const u32 own = p.mode == Mode::kAnd     ? count
                      : p.mode == Mode::kSpike ? 2 * count - counter.ones[i]
                                               : (lane == 0 ? k : 0) - 2 * count;
      const u32 total = sum_of_team(own, p.team);
      if (lane == (j & p.team - 1) && k > 0 && row + i < p.a.rows && column + j < p.b.rows)
        p.result_row(batch, row + i)[column + j] = total;
    }
  }
}
