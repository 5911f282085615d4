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
    if (kHasSharedRules) clear_list(1);
    // With half of the threads each, neither waits for the other's reads.
    const bool has_both = has(kOnPre) && has(kOnPost),
               is_second = has_both && thread >= threads / 2;
    const Visitor half{
        trial, rule, step, steps, thread - is_second * (threads / 2), threads >> has_both};
    if (has(kOnPre) && !is_second)
      half.on_pre();
    else if (has(kOnPost))
      half.on_post();
  }

  // That of so many steps ahead.
  __device__ void clear_list(u32 ahead) const {
    if (thread < 2) list(thread).count(step + ahead) = 0;
  }

  // All of its threads take the arrival of one spike, unless its row is long.
  __device__ bool try_row(u32 source) const {
    const i32* offsets = rule.views[kSource].indptr.template of<i32>(trial.index) + source;
    if (u32(__ldg(offsets + 1)) - u32(__ldg(offsets)) > kLongestLocalRow) return false;
    arrive<false>(source, source, thread, threads);
    return true;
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
  __device__ bool has(u32 kind) const {
    return kHooks >> kind & 1 && rule.hooks[kind].routine != kNone && rule.entries;
  }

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
    entry *= kHasOwnDelays ? view.delay_step : 0;
    const u32 delay = kHasWideDelays && view.has_wide_delays
                          ? __ldg(reinterpret_cast<const u16*>(delays) + entry)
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
    const Real term = run_hook(kRules == 1 ? kFirstRoutines >> 8 * kind & 255 : hook.routine, edge);
    return delay > 0 ? term : spoiled<Real>();
  }

  __device__ void send(u32 kind, u32 target, u32 delay, Real term) const {
    if (const u32 ring = rule.hooks[kind].ring; ring != kNone)
      trial.add(ring, step + delay, rule.firsts[kTarget] + target, term);
  }

  template <bool MayBeAnswered>
  __device__ void arrive(u32 source, u32 group, u32 lane, u32 lanes) const {
    for_each_entry(kSource, group, lane, lanes, [&](u32 position, u32 target, u32 delay) {
      const bool is_answered = MayBeAnswered && has(kOnPost) && has_fired(kTarget, target, 0);
      const Real term = run(kOnPre, position, source, target, delay);
      send(kOnPre, target, rule.waits ? 1 : max(delay, 1u), term);
      if (is_answered) run(kOnPost, position, source, target, delay);
    });
  }

  // Every `apart`-th of those listed from `first`. That one is read along with their count.
  template <class Visit>
  __device__ void for_each_listed(u32 end, u32 fired, u32 first, u32 apart, Visit visit) const {
    const SpikeList own = list(end);
    u32 neuron = own.row(fired, min(first, own.capacity - 1));
    for (const u32 count = own.count(fired); first < count;) {
      visit(neuron);
      if ((first += apart) < count) neuron = own.row(fired, first);
    }
  }

  __device__ void on_pre() const {
    const View& view = rule.views[kSource];
    const u32 lanes = 1 << view.lanes_log2, group = thread >> view.lanes_log2;
    const u32 ages = rule.delay_groups, groups = threads >> view.lanes_log2;
    const u32 youngest = ages > 1 || !rule.oldest ? 0 : age_of(delay_of(view, 0));
    // Groups are shared among the ages, and then among the spikes of each.
    const u32 across_log2 = min(32 - __clz(ages - 1), 31 - __clz(groups)),
              across = 1 << across_log2;
    const u32 along = groups >> across_log2, first = group >> across_log2;
    for (u32 k = group & (across - 1); k < ages && first < along; k += across) {
      for_each_listed(kSource, step - youngest - k, first, along, [&](u32 source) {
        arrive<true>(source, source * ages + k, thread & (lanes - 1), lanes);
      });
    }
  }

  __device__ void on_post() const {
    const u32 lanes_log2 = rule.views[kTarget].lanes_log2, lanes = 1 << lanes_log2;
    for_each_listed(kTarget, step, thread >> lanes_log2, threads >> lanes_log2, [&](u32 target) {
      for_each_entry(kTarget, target, thread & (lanes - 1), lanes,
                     [&](u32 at, u32 source, u32 delay) {
                       if (!has(kOnPre) || !has_fired(kSource, source, age_of(delay)))
                         run(kOnPost, at, source, target, delay);
                     });
    });
  }
};
