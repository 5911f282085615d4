// The layer for many rows, from sm_80. One block of the width is copied to shared memory while the
// one before it is multiplied. A warp takes 32 outputs and 64 rows.
#include "quant/linear.cuh"
#include "tensor/ampere.cuh"

using namespace layout::ampere_tiles;

// Each of two stages holds weights, low bytes and high bytes.
constexpr int kTileBytes = kSide * kBlock, kStageBytes = 3 * kTileBytes;
using Corner = Tile<kSide, kSide>;

__device__ inline void fetch(const Linear<f32>& p, Corner tile, u32 stage, u32 start,
                             bool has_high) {
  copy_tile<kSide, kThreads>(stage, p.values, tile.output, p.outputs, start, p.width);
  copy_tile<kSide, kThreads>(stage + kTileBytes, p.low, tile.row, p.rows, start, p.width);
  if (has_high)
    copy_tile<kSide, kThreads>(stage + 2 * kTileBytes, p.high, tile.row, p.rows, start, p.width);
}

// `Span` counts share a scale.
template <int Span>
__global__ void __launch_bounds__(kThreads, 1) ampere_tiles(const Linear<f32> p) {
  const Corner tile(p, blockIdx.x);
  const u32 warp = threadIdx.x / kWarp, own_output = warp % 4 * 32, own_row = warp / 4 * 64;
  const u32 output = tile.output + own_output + threadIdx.x % kWarp / 4, stages = start_of_tiles();
  wait_for_counts(p);

  // Bit 0 is for the current block, and the flags are those of the next section.
  u32 high_blocks = blocks_with_high_bytes(p.read_flags(tile.row, kSide, 0));
  u32 flags = p.read_flags(tile.row, kSide, 1);
  fetch(p, tile, stages, 0, high_blocks & 1);

  f32 totals[2][8][4] = {};
#pragma unroll 1
  for (u32 start = 0; start < p.width; start += kBlock) {
    f32 scales[kBlock / Span][4];
#pragma unroll
    for (int i = 0; i < 4 * kBlock / Span; ++i) {
      scales[i / 4][i % 4] = p.scale(output + i % 4 * 8, start + i / 4 * Span);
    }
    const bool has_high = high_blocks & 1;
    const u32 next = start + kBlock;
    high_blocks >>= 1;
    if (next % kSection == 0) {
      high_blocks = blocks_with_high_bytes(flags);
      flags = p.read_flags(tile.row, kSide, next / kSection + 1);
    }
    finish_copies();
    __syncthreads();
    if (next < p.width)
      fetch(p, tile, stages + next / kBlock % 2 * kStageBytes, next, high_blocks & 1);

    const u32 stage = stages + start / kBlock % 2 * kStageBytes;
    const u32 weights = stage + own_output * kRowBytes,
              low = stage + kTileBytes + own_row * kRowBytes;
#pragma unroll
    for (int span = 0; span < kBlock / Span; ++span) {
      i32 sums[2][8][4] = {};
      if (has_high) {
        multiply_rows<i8, Span>(sums, weights, low + kTileBytes, span);
        shift_by_a_byte(sums[0]), shift_by_a_byte(sums[1]);
      }
      multiply_rows<i8, Span>(sums, weights, low, span);
      add_scaled(totals[0], sums[0], scales[span][0], scales[span][1]);
      add_scaled(totals[1], sums[1], scales[span][2], scales[span][3]);
    }
  }
  store(p, totals[0], tile.output + own_output, tile.row + own_row);
  store(p, totals[1], tile.output + own_output + 16, tile.row + own_row);
}
