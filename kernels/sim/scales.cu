// Sets each ring's `Scale` from the largest finite weight that feeds it.
#include "lanes.cuh"
#include "sim/array.cuh"
#include "sim/sums.cuh"

struct Feed {
  Array weights;
  u32 count, ring, growth, blocks, end, reports;
  i32 bits;
  u32 unused;
};

// Of one ring in one trial. It starts as zeros.
struct Survey {
  u32 exponent;  // plus kBias, or 0 while all weights are zero
  u32 reports;
};
constexpr i32 kBias = 2048;

struct Feeds {
  Feed feeds[layout::engine::kFeedsAtOnce];
  Array scales;
  Survey* surveys;
  u32 rings, trials;
};

template <class Real>
__global__ void find_scales(const __grid_constant__ Feeds p) {
  u32 number = 0;
  while (blockIdx.x >= p.feeds[number].end) ++number;
  const Feed& feed = p.feeds[number];
  const u32 block = blockIdx.x - (number > 0 ? p.feeds[number - 1].end : 0);
  const u32 row = block / feed.blocks;

  Real largest = feed.weights.address == nullptr ? feed.count : 0;
  if (feed.weights.address != nullptr) {
    const Real* weights = feed.weights.of<Real>(row);
#pragma unroll 8
    for (u32 k = block % feed.blocks * blockDim.x + threadIdx.x; k < feed.count;
         k += feed.blocks * blockDim.x) {
      const Real size = fabs(weights[k]);
      if (isfinite(size)) largest = max(largest, size);
    }
  }
  __shared__ u32 of_warps[kWarp];
  const u32 of_warp = max_of_lanes<u32>(largest > 0 ? ilogb(largest) + 1 + feed.growth + kBias : 0);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = of_warp;
  __syncthreads();
  const u32 lane = threadIdx.x % kWarp;
  const u32 exponent = max_of_lanes(lane < blockDim.x / kWarp ? of_warps[lane] : 0);

  // Weights that all trials share are read once.
  const u32 end = feed.weights.stride > 0 ? row + 1 : p.trials;
  for (u32 trial = row + threadIdx.x; trial < end; trial += blockDim.x) {
    Survey& survey = p.surveys[u64(trial) * p.rings + feed.ring];
    atomicMax(&survey.exponent, exponent);
    __threadfence();
    if (atomicAdd(&survey.reports, 1) + 1 < feed.reports) continue;
    __threadfence();
    constexpr i32 kMostPower = kSame<Real, f32> ? 126 : 1022;
    const i32 highest = atomicMax(&survey.exponent, 0);
    const i32 power = (highest > 0 ? highest - kBias : 0) - feed.bits;
    p.scales.of<Scale<Real>>(trial)[feed.ring] = {
        ldexp(Real(1), min(max(power, -kMostPower), kMostPower)), ldexp(Real(1), feed.bits)};
  }
}
