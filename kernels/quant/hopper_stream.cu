// The layer for up to 16 rows on Hopper, at the speed of memory. Each multiprocessor takes an equal
// share of the outputs, and fills its shared memory with weights while `split` is still running.
//
// The tensor cores have time to spare, so high bytes are always multiplied, as 16 more rows.
#include "quant/hopper.cuh"
#include "tensor/ampere.cuh"

using namespace layout::hopper_stream;
// A slot holds low bytes, high bytes and weights.
constexpr int kCountBytes = kRows * kBlock;

__device__ inline void fetch(const Hopper& maps, Ring ring) {
  const u32 blocks = pieces(maps.linear.width, kBlock), output = blockIdx.x * maps.tile_outputs;
  // Counts follow one lap behind the weights at first, and then keep up with them.
  const u32 ahead = min(blocks, ring.slots);
  Ring behind = ring;
  for (u32 block = 0, counted = 0; block < blocks;) {
    const Ring slot = ring.reserve((maps.tile_outputs + 2 * maps.linear.rows) * kBlock);
    start_last_copy(slot.address() + 2 * kCountBytes, maps.values, output, block * kBlock,
                    slot.filled());
    if (++block < ahead) continue;
    if (block == ahead) wait_for_counts(maps.linear);
    for (; counted < block; ++counted, behind.advance()) {
      start_copy(behind.address(), maps.low, 0, counted * kBlock, behind.filled());
      start_copy(behind.address() + kCountBytes, maps.high, 0, counted * kBlock, behind.filled());
    }
  }
}

// A warp's scales, which it copies first of all. Any later read would queue behind the weights.
__device__ inline void copy_scales(const Linear<f32>& p, u32 output, f32* scales) {
  const u32 count = output < p.outputs ? min(p.outputs - output, 16) * p.groups : 0;
  for (u32 i = threadIdx.x % kWarp; i < count; i += kWarp) {
    start_copy(scales + i, p.scales + i64(output) * p.groups + i);
  }
}

template <int Span>
__device__ inline void multiply(const Linear<f32>& p, u32 group, const f32* scales,
                                bool has_outputs, Ring ring, f32 (&totals)[kRows / 8][4]) {
  // Where counts are bytes, the second 16 rows repeat the first.
  const i32 high_weight = p.flags ? 256 : 0;
  i32 both[kRows / 4][4] = {};
  u32 group_end = p.group;
#pragma unroll 1
  for (u32 start = 0; start < p.width; start += kBlock) {
    const Ring slot = ring.take();
    const u32 weights = slot.address() + 2 * kCountBytes + group * 64 * kBlock;
#pragma unroll
    for (int at = 0; at < kBlock; at += Span) {
      start_multiply<Span>(both, weights + at, slot.address() + at, false);
      const bool exists = has_outputs && start + at < p.width;
      if (start + at == group_end) group_end += p.group, ++scales;
      const f32 upper = exists ? scales[0] : 0, lower = exists ? scales[8 * p.groups] : 0;
      finish_multiply(both);
      if (at + Span == kBlock) slot.release();
      i32 sums[kRows / 8][4];
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        sums[i / 4][i % 4] = both[i / 4][i % 4] + u32(high_weight) * both[kRows / 8 + i / 4][i % 4];
      }
      add_scaled(totals, sums, upper, lower);
    }
  }
}

// `Span` counts share a scale. The last warp fetches.
template <int Span>
__global__ void __launch_bounds__(4 * kWarpGroup + kWarp, 1)
    hopper_stream(const __grid_constant__ Hopper maps) {
  const Ring ring(maps.slots, 2 * kCountBytes + maps.tile_outputs * kBlock);
  const u32 warp = warp_index(), workers = blockDim.x / kWarp - 1;
  const Linear<f32>& p = maps.linear;
  // A last warp group may reach past the tile. It multiplies whatever lies there, as do all for the
  // rows that are not there, and that is not stored.
  const bool has_outputs = 16 * warp < maps.tile_outputs;
  const u32 output = blockIdx.x * maps.tile_outputs + 16 * warp;
  f32* scales = static_cast<f32*>(__cvta_shared_to_generic(ring.end()));
  if (has_outputs) copy_scales(p, output, scales += 16 * warp * p.groups);
  ring.set_up(workers);
  if (warp == workers) {
    if (threadIdx.x % kWarp == 0) fetch(maps, ring);
    return;
  }
  finish_copies();
  __syncwarp();
  wait_for_counts(p);
  f32 totals[kRows / 8][4] = {};
  multiply<Span>(p, warp / 4, scales + threadIdx.x % kWarp / 4 * p.groups, has_outputs, ring,
                 totals);
  if (has_outputs) store(p, totals, output, 0);
}
