// Finds the edges that each hook of a rule runs on. It follows the generated `run_hook`.
//
// Each end lists its spikes for as many steps as they may take to reach an edge. A group of lanes
// takes the entries of one spike. No lane waits for another, so a group may span blocks.
#pragma once
#include "sim/edges.cuh"

enum End : u32 { kSource, kTarget };
enum HookKind : u32 { kOnPre, kOnPost, kOnStep };

// A thread's share of one rule, at the end of a step.
template <class Real>
struct Visitor {
  const Trial<Real>& trial;
  const Rule& rule;
  u32 step, steps;  // the low bits of the clock, and how many this run has taken
  u32 thread, threads;

  __device__ void clear_lists() const {
    for (u32 end = 0; end < 2; ++end)
      for (u32 slot = thread; slot <= rule.masks[end]; slot += threads) list(end).count(slot) = 0;
  }

  // The spikes that earlier runs have left on their way.
  __device__ void list_history() const {
    for (u32 age = 0; age < rule.oldest; ++age)
      for (u32 row = thread; row < rule.counts[kSource]; row += threads)
        if (has_fired(kSource, row, age)) list(kSource).add(step - age, row);
  }

  // Where both ends are reached, the arrival runs both hooks, so that no edge has two writers.
  __device__ void on_spikes() const {
    if (thread < 2) list(thread).count(step + 1) = 0;
    if (has(kOnPre)) on_pre();
    if (has(kOnPost)) on_post();
  }

  __device__ void on_step() const {
    if (!has(kOnStep)) return;
    const View& view = rule.views[kTarget];
    const u32 lanes = min(1u << view.lanes_log2, kMostSummingLanes);
    for (u32 target = thread / lanes; target < rule.counts[kTarget]; target += threads / lanes) {
      Real sum = 0;
      for_each_entry(kTarget, target, thread % lanes, lanes, [&](u32 at, u32 source, u32 delay) {
        sum += run(kOnStep, at, source, target, delay);
      });
      if (sum != 0) send(kOnStep, target, 1, sum);
    }
  }

 private:
  __device__ bool has(u32 kind) const { return rule.hooks[kind].routine != kNone && rule.entries; }

  __device__ SpikeList list(u32 end) const {
    return trial.list(rule.lists_at[end], rule.masks[end], rule.counts[end]);
  }

  __device__ u32 place(u32 end, u32 neuron, u32 age) const {
    return ((step - age) & rule.masks[end]) * rule.padded[end] + rule.firsts[end] + neuron;
  }

  __device__ bool has_fired(u32 end, u32 neuron, u32 age) const {
    return rule.spikes[end].of<Real>(trial.index)[place(end, neuron, age)] != 0;
  }

  // 0 if it is not valid.
  __device__ u32 delay_of(const View& view, u32 entry) const {
    const u8* delays = view.delays.of<u8>(trial.index);
    entry *= view.delay_step;
    const u32 delay = view.has_wide_delays ? __ldg(reinterpret_cast<const u16*>(delays) + entry)
                                           : __ldg(delays + entry);
    return delay <= rule.longest_delay ? delay : 0;
  }

  __device__ u32 age_of(u32 delay) const { return min(max(delay, 1u) - 1, rule.oldest); }

  // `visit` takes the entry's position, its other end, and its delay.
  template <class Visit>
  __device__ void for_each_entry(u32 end, u32 group, u32 lane, u32 lanes, Visit visit) const {
    const View& view = rule.views[end];
    // Traced offsets are unchecked, so they are clamped.
    const i32* offsets = view.indptr.of<i32>(trial.index) + group;
    const u32 last = min(u32(max(__ldg(offsets + 1), 0)), rule.entries);
    for (u32 entry = u32(max(__ldg(offsets), 0)) + lane; entry < last; entry += lanes) {
      const u32 other = __ldg(view.others.of<u32>(trial.index) + entry);
      const u32 position =
          view.has_positions ? __ldg(view.positions.of<u32>(trial.index) + entry) : entry;
      const u32 delay = delay_of(view, entry);
      if (other < rule.counts[1 - end] && position < rule.entries) visit(position, other, delay);
    }
  }

  __device__ Real run(u32 kind, u32 position, u32 source, u32 target, u32 delay) const {
    const Hook& hook = rule.hooks[kind];
    const Edge<Real> edge{trial,
                          rule,
                          hook,
                          position,
                          place(kSource, source, age_of(delay)),
                          place(kTarget, target, 0),
                          steps,
                          delay > 0};
    const Real term = run_hook(hook.routine, edge);
    return delay > 0 ? term : spoiled<Real>();
  }

  __device__ void send(u32 kind, u32 target, u32 delay, Real term) const {
    if (const u32 ring = rule.hooks[kind].ring; ring != kNone)
      trial.add(ring, step + delay, rule.firsts[kTarget] + target, term);
  }

  __device__ void on_pre() const {
    const View& view = rule.views[kSource];
    const u32 lanes = 1 << view.lanes_log2, group = thread / lanes, groups = threads / lanes;
    const u32 ages = rule.delay_groups, youngest = ages > 1 ? 0 : age_of(delay_of(view, 0));
    // Groups are shared among the ages, and then among the spikes of each.
    const u32 across = min(ages, groups), along = groups / across;
    for (u32 k = group % across; k < ages && group / across < along; k += across) {
      const u32 fired = step - youngest - k, count = list(kSource).count(fired);
      for (u32 spike = group / across; spike < count; spike += along) {
        const u32 source = list(kSource).row(fired, spike);
        const auto visit = [&](u32 position, u32 target, u32 delay) {
          const bool is_answered = has(kOnPost) && has_fired(kTarget, target, 0);
          const Real term = run(kOnPre, position, source, target, delay);
          send(kOnPre, target, rule.waits ? 1 : max(delay, 1u), term);
          if (is_answered) run(kOnPost, position, source, target, delay);
        };
        for_each_entry(kSource, source * ages + k, thread % lanes, lanes, visit);
      }
    }
  }

  // From the last thread down, since the first ones have the arrivals.
  __device__ void on_post() const {
    const u32 lanes = 1 << rule.views[kTarget].lanes_log2, count = list(kTarget).count(step);
    for (u32 spike = (threads - 1 - thread) / lanes; spike < count; spike += threads / lanes) {
      const u32 target = list(kTarget).row(step, spike);
      for_each_entry(kTarget, target, thread % lanes, lanes, [&](u32 at, u32 source, u32 delay) {
        if (!has(kOnPre) || !has_fired(kSource, source, age_of(delay)))
          run(kOnPost, at, source, target, delay);
      });
    }
  }
};
