// A team of threads measures a group of values, and gives it a threshold. Every kernel that needs
// one gets it here, since another order of summing would round some counts the other way.
#pragma once

#include "pack.cuh"

// The mean and the largest of magnitudes. NaN stays in the sum, and infinity in the largest.
template <class Real>
struct Magnitudes {
  Real sum = 0, largest = 0;

  __device__ void merge(Real other_sum, Real other_largest) {
    sum += other_sum, largest = fmax(largest, other_largest);
  }

  template <class Input, int N>
  __device__ void add(const Pack<Input, N>& pack) {
#pragma unroll
    for (int i = 0; i < N; ++i) merge(fabs(as<Real>(pack.get(i))), fabs(as<Real>(pack.get(i))));
  }

  __device__ void merge_lanes(u32 lanes) {
    for (u32 distance = 1; distance < lanes; distance *= 2) {
      merge(__shfl_xor_sync(kAllLanes, sum, distance),
            __shfl_xor_sync(kAllLanes, largest, distance));
    }
  }

  __device__ void merge_team(u32 team) {
    merge_lanes(min(team, kWarp));
    if (team <= kWarp) return;
    __shared__ Real sums[kWarp], largests[kWarp];
    const u32 lane = threadIdx.x % kWarp;
    if (lane == 0) sums[threadIdx.x / kWarp] = sum, largests[threadIdx.x / kWarp] = largest;
    __syncthreads();
    const u32 warps = team / kWarp, lanes = 1 << (32 - __clz(warps - 1)), warp = lane & (lanes - 1);
    sum = warp < warps ? sums[warp] : 0, largest = warp < warps ? largests[warp] : 0;
    merge_lanes(lanes);
  }
};

// One thread's values: packs of N, the first few of which it holds in registers.
template <class Input, class Real, int N = 8>
struct Share {
  static constexpr int kHeldPacks = layout::threshold::kHeldBytes / sizeof(Real) / N;
  using Values = Pack<Input, N>;

  const Input* first;
  i64 left;  // in the group, from `first`
  u32 team;  // a power of two within a warp, or the whole block
  Values held[kHeldPacks];
  Magnitudes<Real> magnitudes;

  __device__ i32 stride() const { return team * N; }
  __device__ i32 held_left() const { return min(left, i64(kHeldPacks * stride())); }
  __device__ Values read(i64 at) const { return Values::read(first + at, left - at); }

  __device__ Share(const Input* group, i64 length, u32 team, u32 member)
      : first(group + member * N), left(length - member * N), team(team) {
#pragma unroll
    for (int i = 0; i < kHeldPacks; ++i) {
      held[i] = Values::read(first + i * stride(), held_left() - i * stride());
    }
  }

  __device__ Real threshold(i64 length, Real k, Real limit, Real floor) {
#pragma unroll 1
    for (i64 at = kHeldPacks * stride(); at < left; at += stride()) magnitudes.add(read(at));
#pragma unroll
    for (int i = 0; i < kHeldPacks; ++i) magnitudes.add(held[i]);
    magnitudes.merge_team(team);

    const Real mean = magnitudes.sum / Real(length);
    // Quantizing has an infinite k, and dividing by that would take the slow path.
    const Real typical = isinf(k) ? 0 : fmin(mean / k, Real(1e4));
    if (isnan(mean) || isnan(k) || isinf(magnitudes.largest)) return nanf("");
    return fmax(fmax(typical, floor), magnitudes.largest / limit);
  }
};
