// The layer for many rows on Hopper. Blocks stay for many tiles, and one thread keeps the copy
// engine ahead of them. While one warp group scales its sums, the others keep the tensor cores
// busy.
#include "quant/linear.cuh"
#include "tensor/hopper.cuh"

// These three are also in src/ops/quant/launch.rs.
constexpr int kGroups = 3;
constexpr int kRows = 128;
constexpr int kSlots = 5;

constexpr int kOutputs = 64 * kGroups;
constexpr int kCountBytes = kRows * kBlock, kSlotBytes = kCountBytes + kOutputs * kBlock;
// A slot holds low bytes and then weights. High bytes follow in a slot of their own.
using Slots = Ring<kSlots, kSlotBytes>;
using Corner = Tile<kOutputs, kRows>;

struct Hopper {
  TileMap values, low, high;
  Linear<f32> linear;
};

__device__ inline void fetch(const Hopper& maps, const Corner tile, Slots& ring) {
  const Linear<f32>& p = maps.linear;
  u32 marks = p.read_marks(tile.row, kRows, 0);
  for (u32 start = 0; start < p.width;) {
    u32 high_blocks = blocks_with_high_bytes(marks);
    marks = p.read_marks(tile.row, kRows, start / kSection + 1);
    const u32 end = min(start + kSection, p.width);
    if (threadIdx.x % kWarp == 0) {
#pragma unroll 1
      for (u32 at = start; at < end; at += kBlock, high_blocks >>= 1) {
        const Slots slot = ring.reserve(kSlotBytes);
        start_copy(slot.address(), maps.low, tile.row, at, slot.filled());
        start_copy(slot.address() + kCountBytes, maps.values, tile.output, at, slot.filled());
        if (high_blocks & 1) {
          const Slots extra = ring.reserve(kCountBytes);
          start_copy(extra.address(), maps.high, tile.row, at, extra.filled());
        }
      }
    }
    start = end;
  }
}

// What a lane reads a section ahead. Of the four lanes that share two outputs, each takes a block.
template <int Span>
struct Section {
  f32 scales[kBlock / Span][2];
  u32 marks;

  __device__ Section(const Linear<f32>& p, const Corner tile, u32 start) {
    const u32 output = tile.output + threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4;
#pragma unroll
    for (int span = 0; span < kBlock / Span; ++span) {
      const u32 position = start + threadIdx.x % 4 * kBlock + span * Span;
      scales[span][0] = p.scale(output, position), scales[span][1] = p.scale(output + 8, position);
    }
    marks = p.read_marks(tile.row, kRows, start / kSection);
  }
};

// All that can be is done while a product is under way, since scaling must wait for it.
template <int Span>
__device__ inline void multiply(const Linear<f32>& p, const Corner tile, Section<Span> section,
                                u32 group, Slots& ring, f32 (&totals)[kRows / 8][4]) {
  i32 sums[kRows / 8][4] = {};
  Section<Span> next = section;
  u32 high_blocks = blocks_with_high_bytes(section.marks);
  Slots following = ring.take();
#pragma unroll 1
  for (u32 start = 0; start < p.width; start += kBlock) {
    const u32 block = start % kSection / kBlock;
    const bool has_high = high_blocks >> block & 1;
    const Slots slot = following, extra = has_high ? ring.take() : slot;
    const u32 weights = slot.address() + kCountBytes + group * 64 * kBlock;
#pragma unroll
    for (int at = 0; at < kBlock; at += Span) {
      const bool is_last = at + Span == kBlock;
      if (has_high) {
        start_multiply<Span>(sums, weights + at, extra.address() + at, false);
        finish_multiply(sums);
        if (is_last) extra.release();
        shift_by_a_byte(sums);
      }
      start_multiply<Span>(sums, weights + at, slot.address() + at, has_high);
      const f32 upper = __shfl_sync(kAllLanes, section.scales[at / Span][0], block, 4);
      const f32 lower = __shfl_sync(kAllLanes, section.scales[at / Span][1], block, 4);
      if (is_last && start + kBlock < p.width) {
        if (block == 0) next = {p, tile, start + kSection};
        if (block == kSection / kBlock - 1)
          section = next, high_blocks = blocks_with_high_bytes(next.marks);
        following = ring.take();
      }
      finish_multiply(sums);
      if (is_last) slot.release();
      add_scaled(totals, sums, upper, lower);
    }
  }
}

template <int Span>
__device__ inline void multiply_tiles(const Linear<f32>& p, u32 group, Slots& ring) {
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
    hopper(const __grid_constant__ Hopper maps) {
  const Linear<f32>& p = maps.linear;
  Slots ring;
  ring.set_up(4 * kGroups);
  wait_for_counts();
  // The shuffle tells the compiler that a warp agrees, so that descriptors stay in its own
  // registers.
  const u32 warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (warp >= 4 * kGroups) {
    give_up_registers<32>();
    if (warp > 4 * kGroups) return;
    for (u32 i = blockIdx.x; i < Corner::count(p); i += gridDim.x) fetch(maps, Corner(p, i), ring);
  } else {
    claim_registers<160>();
    multiply_tiles<Span>(p, warp / 4, ring);
  }
}
