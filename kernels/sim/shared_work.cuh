// Work that all threads of a team share, apart from neurons and fixed links.
#pragma once
#include "sim/rules.cuh"

template <class Real>
struct SharedWork {
  const Trial<Real>& trial;
  u32 thread, threads, apart;

  // Neighbouring warps are in different blocks, so that a little work spreads widely.
  __device__ SharedWork(const Trial<Real>& trial, u32 rank)
      : trial(trial),
        thread((threadIdx.x / kWarp * trial.p.team_size + rank) * kWarp + threadIdx.x % kWarp),
        threads(blockDim.x * trial.p.team_size),
        apart(threads / kWarp / max(kRules, 1u) * kWarp) {}

  // Calls a method of each rule's visitor. Each starts at another thread.
  template <class Visit>
  __device__ void for_each_rule(u32 step, u32 steps, Visit visit) const {
#pragma unroll(kRules > 2 ? 1 : 2)
    for (u32 k = 0, own = thread; k < kRules; ++k, own += apart)
      visit(Visitor<Real>{trial, trial.rule(k), step, steps, min(own, own - threads), threads});
  }

  // Adds the listed spikes of a step to their rings.
  __device__ void schedule(u64 step) const {
    for (u32 k = 0; k < trial.p.schedules && step < 1u << 31; ++k) {
      const Schedule& own = trial.schedule(k);
      const i32* steps = own.steps.of<i32>(trial.index);
      u32 low = 0, high = own.count;
      while (low < high) {
        const u32 middle = low + (high - low) / 2;
        if (__ldg(steps + middle) < i32(step))
          low = middle + 1;
        else
          high = middle;
      }
      for (u32 at = low + thread; at < own.count && __ldg(steps + at) == i32(step); at += threads)
        if (const u32 id = __ldg(own.ids.of<u32>(trial.index) + at); id < own.size)
          trial.add(own.ring, u32(step), id, 1);
    }
  }

  // Records edges after so many steps of the run, and returns whether any were due.
  __device__ bool sample(u32 steps) const {
    bool is_any = false;
    for (u32 k = 0; k < trial.p.samples; ++k) {
      const Sample& own = trial.sample(k);
      const u32 passed = u32(trial.integer(kClockAt) % own.every) + steps;
      const u64 row = passed / own.every - 1;
      if (passed % own.every || row >= own.rows) continue;
      Real* record = own.record.of<Real>(trial.index) + row * own.entries;
      for (u32 at = thread; at < own.entries; at += threads)
        record[at] = own.values.of<Real>(trial.index)[at];
      is_any = true;
    }
    return is_any;
  }
};
