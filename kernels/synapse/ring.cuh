// A ring of future input, and the delays that choose its slots. See src/ops/synapse/ring.rs.
#pragma once

#include "types.cuh"

struct Ring {
  void* sums;         // [vectors, slots, targets]
  const void* steps;  // one for each vector, or one for all
  u32 slots;
  u32 targets;
  bool wide_steps;
  bool shared_step;

  // The slot of a vector's step, which may be negative.
  __device__ u32 now(u32 vector) const {
    const u32 i = shared_step ? 0 : vector;
    const i32 rest = wide_steps ? __ldg(static_cast<const i64*>(steps) + i) % i64(slots)
                                : __ldg(static_cast<const i32*>(steps) + i) % i32(slots);
    return rest < 0 ? rest + slots : rest;
  }

  // `slot` may have gone once around.
  template <class Sum>
  __device__ Sum* at(u32 vector, u32 slot, u32 target) const {
    const i64 row = i64(vector) * slots + (slot < slots ? slot : slot - slots);
    return static_cast<Sum*>(sums) + row * targets + target;
  }
};

// Integers of any type, read as unsigned, or f32 times in ms.
struct Delays {
  const void* data;
  u32 bytes;
  u32 least, limit;  // of those that are valid, which stay below the limit
  f32 steps_per_ms;  // 0 for integers
  bool shared;

  __device__ bool is_valid(u32 delay) const { return (delay >= least) & (delay < limit); }

  // In steps. An entry of -1 gives zero.
  template <int N>
  __device__ void read(const i64 (&entries)[N], u32 (&delays)[N]) const {
    if (bytes == 1) return read_as<u8>(entries, delays);
    if (bytes == 2) return read_as<u16>(entries, delays);
    if (bytes == 8) return read_as<u64>(entries, delays);
    read_as<u32>(entries, delays);
    if (steps_per_ms == 0) return;
#pragma unroll
    for (int k = 0; k < N; ++k)
      delays[k] = __float2uint_rn(rounded_product(__uint_as_float(delays[k]), steps_per_ms));
  }

  template <class T, int N>
  __device__ void read_as(const i64 (&entries)[N], u32 (&delays)[N]) const {
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const T delay =
          read_if(entries[k] >= 0, static_cast<const T*>(data) + (shared ? 0 : entries[k]));
      delays[k] = sizeof(T) == 8 && u64(delay) >> 32 ? limit : u32(delay);
    }
  }
};
