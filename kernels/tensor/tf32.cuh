// Products of f32 on tensor cores. Before sm_80, shuffles do the same in plain f32.
#pragma once
#include "pack.cuh"

// The part of a value that the tensor cores take.
__device__ inline f32 nearest_tf32(f32 value) {
#if __CUDA_ARCH__ >= 800
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits & 0xffffe000);
#else
  return value;
#endif
}

// Adds a 16 x 8 by 8 x 8 product. With g = lane / 4 and q = lane % 4, a lane holds:
//   a: column q of rows g and g + 8, then column q + 4 of them
//   b: rows q and q + 4 of column g
//   sums: columns 2q and 2q + 1 of row g, then of row g + 8
__device__ inline void multiply_tf32(f32 (&sums)[4], Vector<f32, 4> a, Vector<f32, 2> b) {
#if __CUDA_ARCH__ >= 800
  const auto bits = [](f32 value) { return __float_as_uint(value); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(a[2])), "r"(bits(a[3])), "r"(bits(b[0])),
        "r"(bits(b[1])));
#else
  const u32 lane = threadIdx.x % kWarp;
#pragma unroll 1
  for (u32 q = 0; q < 4; ++q) {
#pragma unroll
    for (u32 k = 0; k < 8; ++k) {
      const u32 half = k / 4, place = k % 4;
      sums[place] += __shfl_sync(kAllLanes, a[2 * half + place / 2], lane / 4 * 4 + q) *
                     __shfl_sync(kAllLanes, b[half], (lane % 4 * 2 + place % 2) * 4 + q);
    }
  }
#endif
}

// Leaves the parts that the tensor cores take, and gives the rest.
template <int N>
__device__ inline Vector<f32, N> split_off_low(Vector<f32, N>& high) {
  Vector<f32, N> low = high;
#pragma unroll
  for (u32 i = 0; i < N; ++i) {
    high[i] = nearest_tf32(high[i]);
    low[i] = nearest_tf32(low[i] - high[i]);
  }
  return low;
}

// `multiply_tf32` to the precision of f32, from three products of the values' high and low parts.
__device__ inline void multiply_f32(f32 (&sums)[4], Vector<f32, 4> a, Vector<f32, 2> b) {
#if __CUDA_ARCH__ >= 800
  const auto low_a = split_off_low(a);
  const auto low_b = split_off_low(b);
  // Tensor cores truncate as they add, so the long sum is kept out of them.
  f32 small[4] = {}, large[4] = {};
  multiply_tf32(small, low_a, b);
  multiply_tf32(small, a, low_b);
  multiply_tf32(large, a, b);
#pragma unroll
  for (u32 i = 0; i < 4; ++i) sums[i] += large[i] + (isnan(small[i]) ? 0 : small[i]);
#else
  multiply_tf32(sums, a, b);
#endif
}
