// The sums of a tile's targets, in shared memory.
//
// Shared memory adds integers five times as fast as floats, so f32 terms are summed as 64-bit
// multiples of a quantum, which a sample sets. A term that might lose a bit that way, or overflow,
// is refused, and the caller adds it to the result as a float. So a poor sample costs only time.
#pragma once

#include "sparse/sums.cuh"
#include "sparse/tiles.cuh"

// Terms are given with the address of their target's first word.
__device__ inline u32 add_to_word(u32 address, u32 value) {
  return atomicAdd(static_cast<u32*>(__cvta_shared_to_generic(address)), value);
}

// Sizes are ordered as their bits are.
__device__ inline f32 largest_of_lanes(f32 value) {
  return __uint_as_float(max_of_lanes(__float_as_uint(finite_size(value))));
}

template <class Sum>
struct TileSums;

template <>
struct TileSums<i32> {
  static constexpr int kWords = 1;
  static constexpr i32 scale = 1;

  __device__ explicit TileSums(u32) {}
  __device__ void expect(i32, i32, u32) {}
  __device__ bool takes(i32) const { return true; }

  __device__ void add(const u32 (&addresses)[4], const i32 (&terms)[4]) const {
#pragma unroll
    for (int k = 0; k < 4; ++k) add_to_word(addresses[k], terms[k]);
  }

  __device__ void read(u32 quad, i32 (&totals)[4]) const {
    const uint4 words = tile_memory[quad];
    memcpy(totals, &words, sizeof(words));
  }
};

template <>
struct TileSums<f32> {
  // All low words come first, and then the high ones.
  static constexpr int kWords = 2;

  u32 width;
  f32 scale = 1, quantum = 1, limit = 0;

  __device__ explicit TileSums(u32 width) : width(width) {}

  // Each lane gives a sample, and every warp must give the same ones. The sums leave room for as
  // many terms as the matrix has entries.
  __device__ void expect(f32 weight, f32 spike, u32 entries) {
    const f32 largest = largest_of_lanes(weight) * largest_of_lanes(spike);
    const i32 bits = 31 + __clz(entries), margin = 1 + (bits - 32) / 4;
    const i32 top = i32(__float_as_uint(largest) >> 23) - 126 + margin;
    const i32 exponent = max(top - bits, -126);
    scale = power_of_two<f32>(-exponent), quantum = power_of_two<f32>(exponent);
    limit = power_of_two<f32>(bits);
  }

  // For a term times the scale. From 2^23, every f32 is whole.
  __device__ bool takes(f32 scaled) const {
    return (abs(scaled) >= 0x1p23f) & (abs(scaled) < limit);
  }

  __device__ void add(const u32 (&addresses)[4], const f32 (&scaled)[4]) const {
    i64 wholes[4];
    u32 before[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      wholes[k] = i64(scaled[k]);
      before[k] = add_to_word(addresses[k], wholes[k]);
    }
#pragma unroll
    for (int k = 0; k < 4; ++k)
      add_to_word(addresses[k] + 4 * width, (wholes[k] + before[k]) >> 32);
  }

  __device__ void read(u32 quad, f32 (&totals)[4]) const {
    const uint4 low = tile_memory[quad], high = tile_memory[width / 4 + quad];
    const u64 words[4][2] = {{low.x, high.x}, {low.y, high.y}, {low.z, high.z}, {low.w, high.w}};
#pragma unroll
    for (int k = 0; k < 4; ++k) totals[k] = f32(i64(words[k][0] | words[k][1] << 32)) * quantum;
  }
};
