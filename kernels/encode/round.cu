// Cuts rows into groups, gives each a threshold, and rounds its values to multiples of that.
//
// A team of threads keeps a group in registers between measuring and rounding it, so memory is read
// once. Only what a group has beyond that is read again.
#include "encode/count.cuh"
#include "encode/threshold.cuh"

template <class Input, class Count, class Real>
struct Round {
  const Input* x;  // [rows, width]
  const Real* k;
  const Real* limit;
  const Real* floor;
  Count* counts;     // [rows, width]
  Real* thresholds;  // [rows, groups_per_row]
  i64 groups;
  i64 groups_per_row;
  i64 width;
  i64 group;
  u32 team;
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

  // Wider packs of bytes make whole 16-byte stores.
  constexpr int kPack = sizeof(Count) == 1 && sizeof(Input) == 2 ? 16 : 8;
  Share<Input, Real, kPack> share(p.x + start, length, p.team, member);
  const Real limit = __ldg(p.limit);
  const Real threshold = share.threshold(length, __ldg(p.k), limit, __ldg(p.floor));
  if (member == 0 && length > 0) p.thresholds[group] = threshold;

  Count* const counts = p.counts + start + member * kPack;
  const i32 stride = share.stride();
  const Real largest = share.magnitudes.largest;
  const Real divisor = largest == 0 && !isnan(threshold) ? 1 : threshold;
  const bool is_ordinary = are_ordinary(largest, divisor);
  if (is_ordinary) {
    const Ordinary<Real> ordinary(divisor);
#pragma unroll
    for (int i = 0; i < share.kHeldPacks; ++i) {
      count_pack<Count>(ordinary, share.held[i])
          .write(counts + i * stride, share.held_left() - i * stride);
    }
  }
  const Careful<Real> careful{divisor, limit};
#pragma unroll 1
  for (i64 at = is_ordinary ? share.kHeldPacks * stride : 0; at < share.left; at += stride) {
    count_pack<Count>(careful, share.read(at)).write(counts + at, share.left - at);
  }
}
