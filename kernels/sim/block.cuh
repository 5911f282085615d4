// What a block does in either of the kernels that run a network.
#pragma once
// First, since it says which features the headers compile.
#include "generated.cuh"
#include "sim/links.cuh"
#include "sim/team.cuh"

// Runs `visit(place, scale)` on this thread's share of all slots.
template <class Real, class Visit>
__device__ inline void for_each_sum(const Trial<Real>& trial, const Team& team, Visit visit) {
  for (u32 k = 0; k < trial.p.rings; ++k) {
    const Ring ring = trial.ring(k);
    const u64 end = ring.at + (ring.mask + 1ull) * ring.padded;
    for (u64 place = ring.at + team.rank * blockDim.x + threadIdx.x; place < end;
         place += trial.p.team_size * blockDim.x)
      visit(place, trial.scales[k]);
  }
}

// `Cached` says what lives in shared memory. A thread has `Width` neurons: one is done soonest, and
// four take the fewest instructions.
template <class Real, int Cached, int Width>
struct Block {
  static constexpr u32 kStrip = Width * kWarp;

  const Run& p;
  Trial<Real>& trial;
  Team& team;
  Real* cache;

  __device__ u32 strip_number(u32 local) const { return local * p.team_size + team.rank; }

  // With its variables in that place of the cache, if it is cached.
  __device__ Neurons<Real, Width> strip(u32 local, u32 index, bool is_cached, u32 place) const {
    const Population& population = trial.population(index);
    const u32 lane = threadIdx.x % kWarp * Width;
    const u32 first = (strip_number(local) - population.first_strip) * kStrip + lane;
    if (is_cached)
      return {trial, population, first, cache + place * p.cached_variables * kStrip + lane, kStrip};
    Real* variables = p.variables.of<Real>(trial.index) + population.variables_at + first;
    return {trial, population, first, variables, population.padded};
  }

  __device__ void move_strip(u32 local, u32 index, u32 place, bool to_cache) const {
    const Neurons<Real, Width> from = strip(local, index, !to_cache, place),
                               to = strip(local, index, to_cache, place);
    for (u32 k = 0; k < from.population.variables; ++k) to.update(k, from.variable(k));
  }

  __device__ void move_variables(bool to_cache) const {
    for (u32 local = threadIdx.x / kWarp; Cached == kAllVariables && strip_number(local) < p.strips;
         local += blockDim.x / kWarp)
      move_strip(local, trial.population_of(strip_number(local)), local, to_cache);
  }

  // After the variables, if `kHasCachedRows`: where a strip's rows start in its `k`-th link.
  __device__ u32* offsets(u32 local, u32 k) const {
    Real* end = cache + pieces(p.strips, p.team_size) * p.cached_variables * kStrip;
    return reinterpret_cast<u32*>(end) + ((local << kFanLog2) + k) * (kStrip + 1);
  }

  __device__ void cache_rows() const {
    for (u32 local = threadIdx.x / kWarp; strip_number(local) < p.strips;
         local += blockDim.x / kWarp) {
      const Population& population = trial.population(trial.population_of(strip_number(local)));
      const u32 first = (strip_number(local) - population.first_strip) * kStrip;
      for (u32 k = 0; k < population.links; ++k) {
        const Link& link = trial.link(population.first_link + k);
        for (u32 at = threadIdx.x % kWarp; link.kind == LinkKind::kStored && at <= kStrip;
             at += kWarp)
          offsets(local, k)[at] = offset_of(trial, link, min(first + at - link.first, link.count));
      }
    }
  }

  // The `row` is that of a strip's `neuron` in its `k`-th link. The end may be before the first.
  __device__ Entries entries(const Link& link, u32 row, u32 local, u32 k, u32 neuron) const {
    if (kHasDraws && link.kind == LinkKind::kDrawn) return {0, link.entries};
    if (kHasCachedRows) return {offsets(local, k)[neuron], offsets(local, k)[neuron + 1]};
    return {offset_of(trial, link, row), offset_of(trial, link, row + 1)};
  }

  __device__ void load() const {
    const Real* pending = p.pending.of<Real>(trial.index);
    for_each_sum(trial, team, [&](u64 place, Scale<Real> scale) {
      // Other ways to advance a state leave the sums as they were, and they then do not belong.
      const Sum<Real> sum = trial.sum(place);
      const Real expected = pending[place];
      if (sum.total(scale) == expected) return;
      *sum.words = 0;
      sum.template clear_rest<i64>(true);
      __threadfence();
      if (!sum.try_to_add(true, expected, scale)) sum.add_to_bins(expected);
    });
    move_variables(true);
    if (kHasCachedRows) cache_rows();
  }

  __device__ void store() const {
    Real* pending = p.pending.of<Real>(trial.index);
    for_each_sum(trial, team, [&](u64 place, Scale<Real> scale) {
      pending[place] = trial.sum(place).total(scale);
    });
    move_variables(false);
  }

  // Returns a bit for each of this thread's neurons that fired.
  __device__ u32 advance_strip(const Neurons<Real, Width>& mine) const {
    const u32 size = mine.population.size;
    const Vector<Real, Width> spikes = advance(mine.population.routine, mine);
    u32 bits = 0;
    EACH_ELEMENT bits |= u32((spikes[i] != 0) & (mine.first + i < size)) << i;
    return bits;
  }

  __device__ void record(const Neurons<Real, Width>& mine, u32 bits, u32 step) const {
    for (u32 k = 0; (kHasTraces || bits) && k < mine.population.probes; ++k)
      mine.record(trial.probe(first_of(mine.population.first_probe) + k), bits, step);
  }
};

// Calls `run` with the block of each of this team's trials, if it is one for this kernel. The
// arrays of a trial that is alone have constant addresses, which take no registers.
template <class Real, int Cached, int Width, bool IsAlone, class Body>
__device__ __forceinline__ void for_each_trial(const Run& p, bool is_windowed, Body run) {
  extern __shared__ __align__(16) u64 tables[];
  __shared__ Barrier barrier;
  Team team(p, barrier);
  Real* scalars = reinterpret_cast<Real*>(tables + p.table_words);
  auto* scales = reinterpret_cast<Scale<Real>*>(scalars + p.scalar_count);
  Real* cache = scalars + pieces(p.scalar_count + 2 * p.rings, 4) * 4;
  if constexpr (Cached != kNothing && !kHasInlineTables)
    for (u32 k = threadIdx.x; k < p.table_words; k += blockDim.x) tables[k] = p.tables[k];

  const u32 trials = IsAlone ? 1 : p.trials, teams = IsAlone ? 1 : gridDim.x / p.team_size;
  for (u32 index = IsAlone ? 0 : team.index; index < trials; index += teams) {
    Trial<Real> trial{p,
                      index,
                      p.tables,
                      p.scalars.of<Real>(index),
                      p.scales.of<Scale<Real>>(index),
                      p.scratch + team.index * p.team_bytes};
    if ((trial.integer(kLeastDelayAt) > 1) != is_windowed) continue;
    trial.now = trial.integer(kClockAt);
    __syncthreads();
    if constexpr (Cached != kNothing) {
      for (u32 k = threadIdx.x; k < p.scalar_count; k += blockDim.x) scalars[k] = trial.scalars[k];
      for (u32 k = threadIdx.x; k < p.rings; k += blockDim.x) scales[k] = trial.scales[k];
      trial.tables = tables, trial.scalars = scalars, trial.scales = scales;
      __syncthreads();
    }
    run(Block<Real, Cached, Width>{p, trial, team, cache});
  }
}
