// Cuts rows into groups, gives each a threshold, and rounds its values to multiples of that.
//
// A team of threads keeps a group in registers between measuring and rounding it, so memory is read
// once. Only what a group has beyond that is read again.
#include "encode/count.cuh"

// These two are also in src/ops/encode/round.rs.
constexpr int kPack = 8;
template <class Real>
constexpr int kHeldPacks = 16 / sizeof(Real);

template <class Input, class Count, class Real>
struct Round {
  const Input* x;  // [rows, width]
  const Real* k;
  const Real* limit;
  const Real* floor;
  Count* counts;     // [rows, width], or null for the thresholds alone
  Real* thresholds;  // [rows, groups_per_row]
  i64 groups;
  i64 groups_per_row;
  i64 width;
  i64 group;
  u32 team;  // a power of two within a warp, or the whole block
};

// The mean and the largest of magnitudes. NaN stays in the sum, and infinity in the largest.
template <class Real>
struct Magnitudes {
  Real sum = 0, largest = 0;

  __device__ void merge(Real other_sum, Real other_largest) {
    sum += other_sum, largest = fmax(largest, other_largest);
  }

  template <class Input>
  __device__ void add(const Pack<Input, kPack>& pack) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) merge(fabs(as<Real>(pack.get(i))), fabs(as<Real>(pack.get(i))));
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

template <class Input, class Count, class Real>
__global__ void __launch_bounds__(1024) round_groups(const Round<Input, Count, Real> p) {
  const bool is_block = p.team > kWarp;
  const u32 member = is_block ? threadIdx.x : threadIdx.x & (p.team - 1);
  const i64 group =
      is_block ? blockIdx.x : (i64(blockIdx.x) * blockDim.x + threadIdx.x) >> (__ffs(p.team) - 1);

  i64 start = group * p.group, length = p.group;
  if (p.groups_per_row * p.group != p.width) {
    i64 in_row = group;
    start = split_off_row(in_row, p.groups_per_row) * p.width;
    start += in_row * p.group;
    length = min(length, p.width - in_row * p.group);
  }
  if (group >= p.groups) length = 0;
  const i64 own = start + member * kPack, left = length - member * kPack;
  const i32 stride = p.team * kPack;

  constexpr int kHeld = kHeldPacks<Real>;
  using Values = Pack<Input, kPack>;
  const i32 held_left = min(left, i64(kHeld * stride));
  Values held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i)
    held[i] = Values::read(p.x + own + i * stride, held_left - i * stride);
  const Real k = __ldg(p.k), limit = __ldg(p.limit), floor = __ldg(p.floor);

  Magnitudes<Real> magnitudes;
#pragma unroll 1
  for (i64 at = kHeld * stride; at < left; at += stride) {
    magnitudes.add(Values::read(p.x + own + at, left - at));
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) magnitudes.add(held[i]);
  magnitudes.merge_team(p.team);

  const Real mean = magnitudes.sum / Real(length);
  // Quantizing has an infinite k, and dividing by that would take the slow path.
  const Real typical = isinf(k) ? 0 : fmin(mean / k, Real(1e4));
  Real threshold = fmax(fmax(typical, floor), magnitudes.largest / limit);
  if (isnan(mean) || isinf(magnitudes.largest)) threshold = nanf("");
  if (member == 0 && length > 0) p.thresholds[group] = threshold;
  if (!p.counts) return;

  const Real divisor = magnitudes.largest == 0 && !isnan(mean) ? 1 : threshold;
  const bool is_ordinary = are_ordinary(magnitudes.largest, divisor);
  if (is_ordinary) {
    const Ordinary<Real> ordinary(divisor);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      count_pack<Count>(ordinary, held[i])
          .write(p.counts + own + i * stride, held_left - i * stride);
    }
  }
  const Careful<Real> careful{divisor, limit};
#pragma unroll 1
  for (i64 at = is_ordinary ? kHeld * stride : 0; at < left; at += stride) {
    const Values values = Values::read(p.x + own + at, left - at);
    count_pack<Count>(careful, values).write(p.counts + own + at, left - at);
  }
}
