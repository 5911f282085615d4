// Bits to bools. A thread writes 16 bools at a time, which may come from several rows.
#include "pack.cuh"

using namespace layout::pack_bits;

struct UnpackBits {
  const u32* words;  // [rows, row_words]
  Bool* bools;       // [rows, width]
  i64 rows, width, row_words;
};

__global__ void __launch_bounds__(kThreads) unpack_bits(const UnpackBits p) {
  const i64 first = 16 * (i64(blockIdx.x) * kDepth * kThreads + threadIdx.x);
  u32 bits[kDepth] = {};
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    i64 column = first + 16 * d * kThreads, row = split_off_row(column, p.width);
    for (u32 found = 0; found < 16 && row < p.rows;) {
      const u32 offset = u32(column) % 32;
      const u32 count = min(p.width - column, i64(min(16 - found, 32 - offset)));
      const u32 word = __ldg(p.words + row * p.row_words + (column >> 5));
      bits[d] |= (word >> offset & (1 << count) - 1) << found;
      found += count, column += count;
      if (column == p.width) column = 0, ++row;
    }
  }
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    Pack<Bool, 16> bools;
    // The product puts four bits in a byte each.
#pragma unroll
    for (int i = 0; i < 4; ++i) bools.words[i] = (bits[d] >> 4 * i & 15) * 0x00204081 & 0x01010101;
    const i64 position = first + 16 * d * kThreads;
    bools.write(p.bools + position, p.rows * p.width - position);
  }
}
