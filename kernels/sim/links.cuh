// Delivery through fixed weights, for the entries of one row.
#pragma once
#include "sim/tables.cuh"
#include "synapse/draws.cuh"

struct Entries {
  u32 first, end;
};

// Traced offsets are unchecked, so they are clamped.
template <class Real>
__device__ inline u32 offset_of(const Trial<Real>& trial, const Link& link, u32 row) {
  return min(u32(max(__ldg(link.indptr.of<i32>(trial.index) + row), 0)), link.entries);
}

__device__ inline u32 task_size(const Link& link) { return kHasDraws ? link.task : kTask; }

__device__ inline u32 tasks_of(const Link& link, u32 first, u32 end) {
  return pieces(end - first, task_size(link));
}

__device__ inline Task task_of(const Link& link, u32 number, u32 steps, u32 row, u32 first, u32 end,
                               u32 task) {
  first += task * task_size(link);
  return {u16(number), u16(steps), row, first, min(first + task_size(link), end)};
}

// Where a link's spikes of one step go. It copies what it needs, so that no send waits on a table.
template <class Real>
class Outlet {
  Sum<Real> first;
  const u8* delays;
  Scale<Real> scale;
  u32 now, targets, mask, padded, delay_step, longest_delay;
  bool has_wide_delays;

 public:
  __device__ Outlet(const Trial<Real>& trial, const Link& link, u32 now)
      : first(trial.sum(link.at)),
        delays(link.delays.of<u8>(trial.index)),
        scale(trial.scales[link.ring]),
        now(now),
        targets(link.others),
        mask(link.mask),
        padded(link.padded),
        delay_step(kHasOwnDelays ? link.delay_step : 0),
        longest_delay(link.longest_delay),
        has_wide_delays(kHasWideDelays && link.has_wide_delays) {}

  __device__ u32 delay(u32 entry) const {
    entry *= delay_step;
    return has_wide_delays ? __ldg(reinterpret_cast<const u16*>(delays) + entry)
                           : __ldg(delays + entry);
  }

  // Sends nearly any term, and returns false for one that needs `send_rare`.
  __device__ bool try_to_send(bool is_wanted, u32 target, u32 delay, Real weight) const {
    const Real term = is_valid(delay) ? weight : spoiled<Real>();
    return sum(target, delay).try_to_add(is_wanted & (target < targets), term, scale);
  }

  // An entry without a valid delay sends NaN, for the next step.
  __device__ void send_rare(u32 target, u32 delay, Real weight) const {
    if (!is_valid(delay)) delay = 1, weight = spoiled<Real>();
    sum(target, delay).add_to_bins(weight);
  }

 private:
  __device__ bool is_valid(u32 delay) const { return delay - 1 < longest_delay; }

  __device__ Sum<Real> sum(u32 target, u32 delay) const {
    return {first.words + (((now + delay) & mask) * padded + target), first.plane};
  }
};

// This lane takes every `lanes`-th entry from `first`, and has `kInFlight` in flight.
template <class Real>
__device__ inline void deliver(const Trial<Real>& trial, const Link& link,
                               const Outlet<Real>& outlet, u32 row, u32 first, u32 end, u32 lanes) {
  const Real size =
      kHasSizes && link.sizes != kNone ? *trial.shown(link.sizes, link.first + row) : 1;
  const u32* indices = link.indices.of<u32>(trial.index);
  const Real* weights = link.weights.of<Real>(trial.index);
  const u32 weight_step = kHasOwnWeights ? link.weight_step : 0;
  if (kHasDraws && link.kind == LinkKind::kDrawn) {
    const Draws<Real> draws(indices, weights, weight_step, link.others);
    for (const u32 delay = outlet.delay(0); first < end; first += lanes) {
      u32 target;
      const Real weight = size * draws.entry(row, first, target);
      if (!outlet.try_to_send(true, target, delay, weight)) outlet.send_rare(target, delay, weight);
    }
    return;
  }
#pragma unroll 1
  for (; first < end; first += kInFlight * lanes) {
    u32 target[kInFlight], delay[kInFlight];
    Real weight[kInFlight];
#pragma unroll
    for (u32 k = 0; k < kInFlight; ++k) {
      const u32 entry = min(first + k * lanes, end - 1);
      target[k] = __ldcs(indices + entry);
      weight[k] = size * __ldg(weights + entry * weight_step);
      delay[k] = outlet.delay(entry);
    }
    u32 rare = 0;
#pragma unroll
    for (u32 k = 0; k < kInFlight; ++k)
      rare |= u32(!outlet.try_to_send(first + k * lanes < end, target[k], delay[k], weight[k]))
              << k;
    // Read again, so that the usual way keeps nothing for this one.
#pragma unroll 1
    for (; __builtin_expect(rare, 0); rare &= rare - 1) {
      const u32 entry = first + (__ffs(rare) - 1) * lanes;
      outlet.send_rare(__ldg(indices + entry), outlet.delay(entry),
                       size * __ldg(weights + entry * weight_step));
    }
  }
}

// Has a queued row fetched while the team waits at its barrier.
template <class Real>
__device__ inline void prefetch(const Trial<Real>& trial, const Link& link, u32 first, u32 end,
                                u32 lane, u32 lanes) {
  constexpr u32 kLine = 32, kMost = 4096;  // entries
  if (kHasDraws && link.kind == LinkKind::kDrawn) return;
  const u32* indices = link.indices.of<u32>(trial.index);
  const Real* weights = link.weights.of<Real>(trial.index);
  const u8* delays = link.delays.of<u8>(trial.index);
  for (u32 at = first + lane * kLine; at < min(end, first + kMost) + kLine; at += lanes * kLine) {
    const u32 entry = min(at, end - 1);
    const void* lines[] = {indices + entry, weights + entry * link.weight_step,
                           delays + (entry * link.delay_step << link.has_wide_delays)};
    constexpr bool kDiffers[] = {true, kHasOwnWeights, kHasOwnDelays};
#pragma unroll
    for (u32 k = 0; k < 3; ++k)
      if (kDiffers[k]) prefetch_line(lines[k]);
  }
}
