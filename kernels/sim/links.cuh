// Delivery and plasticity, for the entries of one row.
#pragma once
#include "sim/tables.cuh"

// Entries that a lane has in flight.
constexpr u32 kDepth = 4;

__device__ inline u32 delay_of(const Link& link, const u8* delays, u32 entry) {
  entry *= link.delay_step;
  return link.has_wide_delays ? __ldg(reinterpret_cast<const u16*>(delays) + entry)
                              : __ldg(delays + entry);
}

template <class Real>
__device__ inline void send(const Member<Real>& member, const Link& link, u32 target, u32 delay,
                            Real weight) {
  const u64 place = link.sums_at + u64((member.now + delay) & link.mask) * link.padded + target;
  if (target < link.others && delay - 1 < link.mask)
    asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(member.sums() + place),
                 "l"(in_units(weight, member.units[link.ring])));
}

// This lane takes every `lanes`-th entry from `first`.
template <class Real>
__device__ inline void deliver(const Member<Real>& member, const Link& link, u32 first, u32 end,
                               u32 lanes) {
  const u32* indices = link.indices.of<u32>(member.index);
  const Real* weights = link.weights.of<Real>(member.index);
  const u8* delays = link.delays.of<u8>(member.index);
  for (; first < end; first += kDepth * lanes) {
    u32 target[kDepth], delay[kDepth];
    Real weight[kDepth];
#pragma unroll
    for (u32 k = 0; k < kDepth; ++k) {
      const u32 entry = min(first + k * lanes, end - 1);
      target[k] = __ldcs(indices + entry);
      weight[k] = __ldg(weights + entry * link.weight_step);
      delay[k] = delay_of(link, delays, entry);
    }
#pragma unroll
    for (u32 k = 0; k < kDepth; ++k)
      if (first + k * lanes < end) send(member, link, target[k], delay[k], weight[k]);
  }
}

// A NaN stays one.
template <class Real>
__device__ inline Real clipped(Real value, Real low, Real high) {
  value = value >= low || isnan(value) ? value : low;
  return value <= high || isnan(value) ? value : high;
}

// Where both ends fired, the source's row makes both changes, so that no weight has two writers.
template <class Real>
__device__ inline void learn(const Member<Real>& member, const Link& link, Task task, u32 lane) {
  const Real low = __ldg(link.bounds[0].of<Real>(member.index));
  const Real high = __ldg(link.bounds[1].of<Real>(member.index));
  const Real* board = member.board();
  const bool is_pre = link.kind == LinkKind::kOnPre;
  for (u32 entry = task.first + lane; entry < task.end; entry += kWarp) {
    const u32 other = __ldg(link.indices.of<u32>(member.index) + entry);
    const u32 position = is_pre ? entry : __ldg(link.positions.of<u32>(member.index) + entry);
    if (other >= link.others || position >= link.entries) continue;
    Real* stored = link.weights.of<Real>(member.index) + position;
    const Real change = board[link.other_changes_at + other];
    const bool both_fired = board[link.other_spikes_at + other] != 0;
    if (both_fired && !is_pre) continue;
    const Real weight = *stored;
    if (is_pre)
      send(member, link, other, delay_of(link, link.delays.of<u8>(member.index), entry), weight);
    const Real changed = clipped(weight + change, low, high);
    *stored =
        both_fired ? clipped(changed + board[link.own_changes_at + task.row], low, high) : changed;
  }
}
