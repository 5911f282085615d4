// The sums of a stretch of targets, in shared memory.
//
// Shared memory adds integers five times as fast as floats, so f32 terms are summed as multiples of
// a quantum, which a sample sets. What 32 bits of those cannot hold of a term is handed back, and
// the caller adds that to the result as a float. So nothing is lost, and a poor sample costs only
// time.
#pragma once

#include "sparse/sums.cuh"

extern __shared__ i32 tile_words[];

// Terms are given with the address of their target's first word.
__device__ inline u32 start_of_tile() {
  u32 address = __cvta_generic_to_shared(tile_words);
  asm("" : "+r"(address));
  return address;
}

__device__ inline i32 add_to_word(u32 address, i32 value) {
  return atomicAdd(static_cast<i32*>(__cvta_shared_to_generic(address)), value);
}

template <class Sum>
struct TileSums;

template <>
struct TileSums<i32> {
  static constexpr int kWords = 1;

  __device__ explicit TileSums(u32) {}
  __device__ void expect(i32, i32) {}

  __device__ bool add(const u32 (&addresses)[4], i32 (&terms)[4]) const {
#pragma unroll
    for (int k = 0; k < 4; ++k) add_to_word(addresses[k], terms[k]);
    return false;
  }

  __device__ i32 total(u32 target) const { return tile_words[target]; }
};

template <>
struct TileSums<f32> {
  // The second word counts the overflows of the first.
  static constexpr int kWords = 2;

  u32 width;
  f32 scale = 1, quantum = 1;

  __device__ explicit TileSums(u32 width) : width(width) {}

  // Each lane gives a sample. Every warp must give the same ones.
  __device__ void expect(f32 weight, f32 spike) {
    const f32 bound = 1.5f * max_of_lanes(finite_size(weight)) * max_of_lanes(finite_size(spike));
    const i32 exponent = min(max(i32(__float_as_uint(bound) >> 23) - 126 - 31, -126), 96);
    scale = power_of_two<f32>(-exponent), quantum = power_of_two<f32>(exponent);
  }

  // Leaves in `terms` what it did not take, and returns whether there is any.
  __device__ bool add(const u32 (&addresses)[4], f32 (&terms)[4]) const {
    i32 wholes[4], before[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      wholes[k] = __float2int_rz(min(terms[k] * scale, 0x1.fffffep30f));
      before[k] = add_to_word(addresses[k], wholes[k]);
      terms[k] = fma(-f32(wholes[k]), quantum, terms[k]);
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const i32 after = u32(before[k]) + u32(wholes[k]);
      const i32 overflow = (before[k] ^ after) & (wholes[k] ^ after), sign = wholes[k] >> 31 | 1;
      if (overflow < 0) add_to_word(addresses[k] + 4 * width, sign);
    }
    return abs(terms[0]) + abs(terms[1]) + abs(terms[2]) + abs(terms[3]) != 0;
  }

  __device__ f32 total(u32 target) const {
    return f32(i64(tile_words[width + target]) * (1ll << 32) + tile_words[target]) * quantum;
  }
};
