// The layer for rows of 16-bit floats on Hopper. Tiles arrive as in hopper_tiles.cu, and each warp
// widens its own weights in registers, from where the tensor cores take them.
#include "quant/hopper.cuh"
#include "quant/widen.cuh"

using namespace layout::hopper_floats;

constexpr int kGroups = kOutputs / 64, kFragments = kRows / 8;
// A slot holds two tiles of inputs, each for half of a block, and then the weights.
constexpr int kInputBytes = kRows * kRowBytes, kSlotBytes = 2 * kInputBytes + kOutputs * kBlock;
constexpr int kHalf = kBlock / 2, kSteps = kHalf / 16;
using Corner = Tile<kOutputs, kRows>;

__device__ inline void fetch(const Hopper& maps, const Corner tile, Ring& ring) {
#pragma unroll 1
  for (u32 at = 0; at < maps.linear.width; at += kBlock) {
    const Ring slot = ring.reserve(kSlotBytes);
    start_copy(slot.address() + 2 * kInputBytes, maps.values, tile.output, at, slot.filled());
    start_copy(slot.address(), maps.low, tile.row, 2 * at, slot.filled());
    start_copy(slot.address() + kInputBytes, maps.low, tile.row, 2 * (at + kHalf), slot.filled());
  }
}

// A lane's pairs of weights in one chunk of 16: two in its row, and two in the eighth below.
template <class Half>
__device__ inline uint4 widened(u32 address) {
  const u32 bytes = threadIdx.x % 2 ? 0x4342 : 0x4140;
  const auto pair = [&](u32 offset) {
    u32 word;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address + offset) : "memory");
    return widen_bytes<Half>(word, bytes);
  };
  return {pair(0), pair(8 * kRowBytes), pair(8), pair(8 * kRowBytes + 8)};
}

// Warp groups take turns at the tensor cores. Otherwise they all widen at once, and then all wait.
struct Turns {
  u32 group = warp_index() / 4;

  __device__ Turns() {
    if (group == kGroups - 1) pass();
  }

  __device__ void take() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(2 * kWarpGroup) : "memory");
  }

  __device__ void pass() const {
    const u32 next = group == kGroups - 1 ? 0 : group + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * kWarpGroup) : "memory");
  }
};

// `Span` inputs share a scale.
template <class Half, int Span>
__device__ inline void multiply(const Linear<f32>& p, u32 first_output, Ring& ring, Turns turns,
                                f32 (&totals)[kFragments][4]) {
  const u32 row = threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4, output = first_output + row;
  const u32 own = 2 * kInputBytes + chunk_offset(row, 0) + threadIdx.x % 4 / 2 * 4;
  const f32* scales = p.scales + i64(output) * p.groups;
  f32 sums[kFragments][4] = {};
#pragma unroll 1
  for (u32 start = 0, group_end = p.group; start < p.width; start += kBlock) {
    float2 scale;
    const Ring slot = ring.take();
    const auto scale_at = [&](u32 position) -> float2 {
      if (position >= group_end && position < p.width) ++scales, group_end += p.group;
      return {read_if(output < p.outputs, scales),
              read_if(output + 8 < p.outputs, scales + 8 * p.groups)};
    };
#pragma unroll
    for (int at = 0; at < kBlock; at += kHalf) {
      if (at % Span == 0) scale = scale_at(start + at);
      uint4 weights[kSteps];
#pragma unroll
      for (int k = 0; k < kSteps; ++k)
        weights[k] = widened<Half>(slot.address() + (own ^ (at + 16 * k)));
      turns.take();
      start_multiply<Half>(sums, weights, slot.address() + at / kHalf * kInputBytes, at % Span);
      turns.pass();
      finish_multiply(sums);
      if (at + kHalf == kBlock) slot.release();
      if ((at + kHalf) % Span == 0) add_scaled(totals, sums, scale.x, scale.y);
    }
  }
}

template <class Half, int Span>
__global__ void __launch_bounds__((kGroups + 1) * kWarpGroup, 1)
    hopper_floats(const __grid_constant__ Hopper maps) {
  const Linear<f32>& p = maps.linear;
  Ring ring(kSlots, kSlotBytes);
  ring.set_up(4 * kGroups);
  if (warp_index() >= 4 * kGroups) {
    give_up_registers<32>();
    if (threadIdx.x != kGroups * kWarpGroup) return;
    for (u32 i = blockIdx.x; i < Corner::count(p); i += gridDim.x) fetch(maps, Corner(p, i), ring);
    return;
  }
  claim_registers<160>();
  const Turns turns;
#pragma unroll 1
  for (u32 i = blockIdx.x; i < Corner::count(p); i += gridDim.x) {
    f32 totals[kFragments][4] = {};
    multiply<Half, Span>(p, Corner(p, i).output, ring, turns, totals);
    const Corner tile(p, i);
    store(p, totals, tile.output + threadIdx.x / kWarp * 16, tile.row);
  }
  if (turns.group == 0) turns.take();
}
