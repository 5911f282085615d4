// The one-bit product from sm_80. One stretch of the rows is copied to shared memory while the one
// before it is multiplied. A warp takes 32 rows and 64 columns.
#include "bits/tile.cuh"
#include "tensor/ampere.cuh"

using namespace layout::bit_matmul;

// Each of two stages holds a square tile's rows of `a`, and then those of `b`.
constexpr int kStartOfB = kTileRows * kRowBytes, kStageBytes = 2 * kStartOfB;

__device__ inline void fetch(u32 tile, const Operand& from, u32 batch, u32 first_row, u32 start) {
  const i8* matrix = reinterpret_cast<const i8*>(from.row(batch, 0));
  copy_tile<kTileRows, kThreads>(tile, matrix, first_row, from.rows, start, 4 * from.stride);
}

__global__ void __launch_bounds__(kThreads, 2) ampere_tiles(const BitMatmul p) {
  const Tile<kTileRows> tile(p, blockIdx.x);
  const u32 warp = threadIdx.x / kWarp, own_row = warp % 4 * 32, own_column = warp / 4 * 64;
  const u32 stages = start_of_tiles(), steps = pieces(p.k, 8 * kRowBytes);
  const auto fetch_step = [&](u32 step) {
    const u32 stage = stages + step % 2 * kStageBytes;
    fetch(stage, p.a, tile.batch, tile.row, step * kRowBytes);
    fetch(stage + kStartOfB, p.b, tile.batch, tile.column, step * kRowBytes);
  };
  wait_for_earlier_kernel();
  fetch_step(0);

  i32 common[2][8][4] = {};
#pragma unroll 1
  for (u32 step = 0; step < steps; ++step) {
    finish_copies();
    __syncthreads();
    if (step + 1 < steps) fetch_step(step + 1);
    const u32 stage = stages + step % 2 * kStageBytes;
    multiply_rows<Bits, kRowBytes>(common, stage + own_row * kRowBytes,
                                   stage + kStartOfB + own_column * kRowBytes, 0);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Place<8> place(p, tile.batch, tile.row + own_row + 16 * half, tile.column + own_column);
    place.store(p, common[half]);
  }
}
