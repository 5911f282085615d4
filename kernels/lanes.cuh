// Reductions over the lanes of a warp, all of which must take part.
#pragma once

#include "types.cuh"

__device__ inline u32 or_of_lanes(u32 bits) {
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(kAllLanes, bits);
#else
  for (int distance = 1; distance < kWarp; distance *= 2)
    bits |= __shfl_xor_sync(kAllLanes, bits, distance);
  return bits;
#endif
}

// Every lane gets the same bits, even of floats.
template <class T>
__device__ inline T sum_of_lanes(T value) {
  if constexpr (!kIsFloat<T> && __CUDA_ARCH__ >= 800) {
    return __reduce_add_sync(kAllLanes, value);
  } else {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2)
      value += __shfl_xor_sync(kAllLanes, value, distance);
    return value;
  }
}

template <class T>
__device__ inline T max_of_lanes(T value) {
  if constexpr (!kIsFloat<T> && __CUDA_ARCH__ >= 800) {
    return __reduce_max_sync(kAllLanes, value);
  } else {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2)
      value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }
}

// Sums over each stretch of lanes that starts at one that `leads`, which gets the sum.
template <class T>
__device__ inline T sum_of_stretch(T value, bool leads) {
  const u32 lane = threadIdx.x % kWarp,
            later_leaders = __ballot_sync(kAllLanes, leads) >> lane >> 1;
  const u32 stretch = later_leaders != 0 ? __ffs(later_leaders) : kWarp - lane;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T other = __shfl_down_sync(kAllLanes, value, distance);
    if (distance < stretch) value += other;
  }
  return value;
}

// Over neighbouring lanes, whose number is a power of two.
__device__ inline u32 sum_of_team(u32 value, u32 team) {
  if (team == kWarp) return sum_of_lanes(value);
#pragma unroll 1
  for (u32 distance = 1; distance < team; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}
