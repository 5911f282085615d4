// The layer for many rows on Hopper. Blocks stay for many tiles, and one thread keeps the copy
// engine ahead of them. While one warp group scales its sums, the others keep the tensor cores
// busy.
#include "quant/hopper.cuh"

using namespace layout::hopper_tiles;

constexpr int kGroups = kOutputs / 64;
// A slot holds low bytes and then weights. High bytes follow in a slot of their own.
constexpr int kCountBytes = kRows * kBlock, kSlotBytes = kCountBytes + kOutputs * kBlock;
using Corner = Tile<kOutputs, kRows>;

__device__ inline void fetch(const Hopper& maps, const Corner tile, Ring& ring) {
  const Linear<f32>& p = maps.linear;
  u32 flags = p.read_flags(tile.row, kRows, 0);
  for (u32 start = 0; start < p.width;) {
    u32 high_blocks = blocks_with_high_bytes(flags);
    flags = p.read_flags(tile.row, kRows, start / kSection + 1);
    const u32 end = min(start + kSection, p.width);
    if (threadIdx.x % kWarp == 0) {
#pragma unroll 1
      for (u32 at = start; at < end; at += kBlock, high_blocks >>= 1) {
        const Ring slot = ring.reserve(kSlotBytes);
        start_copy(slot.address(), maps.low, tile.row, at, slot.filled());
        start_copy(slot.address() + kCountBytes, maps.values, tile.output, at, slot.filled());
        if (high_blocks & 1) {
          const Ring extra = ring.reserve(kCountBytes);
          start_copy(extra.address(), maps.high, tile.row, at, extra.filled());
        }
      }
    }
    start = end;
  }
}

// The scales of a section, read well ahead. Of the four lanes that share two outputs, each reads a
// block's.
template <int Span>
struct Scales {
  f32 own[kBlock / Span][2];

  __device__ Scales(const Linear<f32>& p, u32 first_output, u32 start) {
    const u32 output = first_output + threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4;
#pragma unroll
    for (int span = 0; span < kBlock / Span; ++span) {
      const u32 position = start + threadIdx.x % 4 * kBlock + span * Span;
      own[span][0] = p.scale(output, position), own[span][1] = p.scale(output + 8, position);
    }
  }

  __device__ float2 of(u32 block, int at) const {
    return {__shfl_sync(kAllLanes, own[at / Span][0], block, 4),
            __shfl_sync(kAllLanes, own[at / Span][1], block, 4)};
  }
};

template <int Span>
struct Section {
  Scales<Span> scales;
  u32 flags;

  __device__ Section(const Linear<f32>& p, const Corner tile, u32 start)
      : scales(p, tile.output, start), flags(p.read_flags(tile.row, kRows, start / kSection)) {}
};

// Scaling must wait for a product, so all that can be is done while one is under way.
template <int Span>
__device__ inline void multiply(const Linear<f32>& p, const Corner tile, Section<Span> next,
                                u32 group, Ring& ring, f32 (&totals)[kRows / 8][4]) {
  i32 sums[kRows / 8][4] = {};
  Ring following = ring.take();
#pragma unroll 1
  for (u32 start = 0;; start += kSection) {
    const Scales<Span> scales = next.scales;
    const u32 high_blocks = blocks_with_high_bytes(next.flags);
#pragma unroll 1
    for (u32 block = 0; block < kSection / kBlock; ++block) {
      const bool has_high = high_blocks >> block & 1;
      const bool is_last = start + (block + 1) * kBlock >= p.width;
      const Ring slot = following, extra = has_high ? ring.take() : slot;
      const u32 weights = slot.address() + kCountBytes + group * 64 * kBlock;
#pragma unroll
      for (int at = 0; at < kBlock; at += Span) {
        const bool ends_block = at + Span == kBlock;
        if (__builtin_expect(has_high, false)) {
          start_multiply<Span>(sums, weights + at, extra.address() + at, false);
          finish_multiply(sums);
          if (ends_block) extra.release();
          shift_by_a_byte(sums);
        }
        start_multiply<Span>(sums, weights + at, slot.address() + at, has_high);
        const float2 scale = scales.of(block, at);
        if (block == 0 && at == 0) next = {p, tile, start + kSection};
        if (ends_block && !is_last) following = ring.take();
        finish_multiply(sums);
        if (ends_block) slot.release();
        add_scaled(totals, sums, scale.x, scale.y);
      }
      if (is_last) return;
    }
  }
}

template <int Span>
__device__ inline void multiply_tiles(const Linear<f32>& p, u32 group, Ring& ring) {
  Corner tile(p, blockIdx.x);
  Section<Span> first(p, tile, 0);
  for (u32 i = blockIdx.x; i < Corner::count(p); i += gridDim.x) {
    f32 totals[kRows / 8][4] = {};
    multiply(p, tile, first, group, ring, totals);
    const Corner done = tile;
    tile = Corner(p, min(i + gridDim.x, Corner::count(p) - 1)), first = {p, tile, 0};
    store(p, totals, done.output + threadIdx.x / kWarp * 16, done.row);
  }
}

// `Span` counts share a scale.
template <int Span>
__global__ void __launch_bounds__((kGroups + 1) * kWarpGroup, 1)
    hopper_tiles(const __grid_constant__ Hopper maps) {
  const Linear<f32>& p = maps.linear;
  Ring ring(kSlots, kSlotBytes);
  ring.set_up(4 * kGroups);
  wait_for_counts(p);
  const u32 warp = warp_index();
  if (warp >= 4 * kGroups) {
    give_up_registers<32>();
    if (warp > 4 * kGroups) return;
    for (u32 i = blockIdx.x; i < Corner::count(p); i += gridDim.x) fetch(maps, Corner(p, i), ring);
  } else {
    claim_registers<160>();
    multiply_tiles<Span>(p, warp / 4, ring);
  }
}
