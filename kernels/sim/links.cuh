// Delivery and plasticity, for the entries of one row.
#pragma once
#include "sim/tables.cuh"

// Entries that a lane has in flight.
constexpr u32 kDepth = 4;

// Where a link's spikes go in this step. It copies what it needs, so that no send waits on a table.
template <class Real>
class Outlet {
  i64* sums;
  const u8* delays;
  Real unit;
  u32 now, targets, mask, padded, delay_step;
  bool has_wide_delays;

 public:
  __device__ Outlet(const Member<Real>& member, const Link& link)
      : sums(member.sums() + link.sums_at),
        delays(link.delays.of<u8>(member.index)),
        unit(member.units[link.ring]),
        now(member.now),
        targets(link.others),
        mask(link.mask),
        padded(link.padded),
        delay_step(link.delay_step),
        has_wide_delays(link.has_wide_delays) {}

  __device__ u32 delay(u32 entry) const {
    entry *= delay_step;
    return has_wide_delays ? __ldg(reinterpret_cast<const u16*>(delays) + entry)
                           : __ldg(delays + entry);
  }

  // With a branch, the compiler would put off loading the weight until the target is known.
  __device__ void send(bool is_wanted, u32 target, u32 delay, Real weight) const {
    const u32 is_valid = is_wanted & (target < targets) & (delay - 1 < mask);
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p red.relaxed.gpu.global.add.u64 [%0], %1; }" ::"l"(
            sums + (((now + delay) & mask) * padded + target)),
        "l"(in_units(weight, unit)), "r"(is_valid));
  }
};

// This lane takes every `lanes`-th entry from `first`.
template <class Real>
__device__ inline void deliver(const Member<Real>& member, const Link& link,
                               const Outlet<Real>& outlet, u32 first, u32 end, u32 lanes) {
  const u32* indices = link.indices.of<u32>(member.index);
  const Real* weights = link.weights.of<Real>(member.index);
  const u32 weight_step = link.weight_step;
#pragma unroll 1
  for (; first < end; first += kDepth * lanes) {
    u32 target[kDepth], delay[kDepth];
    Real weight[kDepth];
#pragma unroll
    for (u32 k = 0; k < kDepth; ++k) {
      const u32 entry = min(first + k * lanes, end - 1);
      target[k] = __ldcs(indices + entry);
      weight[k] = __ldg(weights + entry * weight_step);
      delay[k] = outlet.delay(entry);
    }
#pragma unroll
    for (u32 k = 0; k < kDepth; ++k)
      outlet.send(first + k * lanes < end, target[k], delay[k], weight[k]);
  }
}

// Has a queued row fetched while the team meets.
template <class Real>
__device__ inline void prefetch(const Member<Real>& member, const Link& link, u32 first, u32 end,
                                u32 lane, u32 lanes) {
  constexpr u32 kLine = 32, kMost = 4096;  // entries
  const u32* indices = link.indices.of<u32>(member.index);
  const Real* weights = link.weights.of<Real>(member.index);
  const u8* delays = link.delays.of<u8>(member.index);
  for (u32 at = first + lane * kLine; at < min(end, first + kMost) + kLine; at += lanes * kLine) {
    const u32 entry = min(at, end - 1);
    const void* lines[] = {indices + entry, weights + entry * link.weight_step,
                           delays + (entry * link.delay_step << link.has_wide_delays)};
    for (const void* line : lines) asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
  }
}

// Where both ends fired, the source's row makes both changes, so that no weight has two writers.
template <class Real>
__device__ inline void learn(const Member<Real>& member, const Link& link,
                             const Outlet<Real>& outlet, Task task, u32 lane) {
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
    if (is_pre) outlet.send(true, other, outlet.delay(entry), weight);
    const Real changed = clipped(weight + change, low, high);
    *stored =
        both_fired ? clipped(changed + board[link.own_changes_at + task.row], low, high) : changed;
  }
}
