// A network, as src/ops/sim/gpu lays it out. Fields that end in `_at` count
// elements from the start of their kind of array.
#pragma once
#include "sim/sums.cuh"

using namespace layout::engine;

struct alignas(8) Array {
  char* address;
  u64 stride;

  template <class T>
  __device__ T* of(u32 trial) const {
    T* pointer = reinterpret_cast<T*>(address + trial * stride);
    __builtin_assume(__isGlobal(pointer));
    return pointer;
  }
};

struct alignas(16) Population {
  u64 variables_at, rows_at, activity_at;
  u32 size, padded, first_strip, routine, stream, variables;
  u32 first_scalar, first_ring, first_timed, first_link, links, first_probe, probes, unused;
};

struct alignas(16) Ring {
  u64 at;
  u32 mask, padded;
};

struct Timed {
  Array values;
  u64 length;
  u32 first, count, width, hold;
};

enum class LinkKind : u32 { kFixed, kOnPre, kOnPost };

// What a spike sets off in one projection. Its rows belong to the end that fired.
struct alignas(16) Link {
  Array indptr, indices, weights, delays, positions, bounds[2];
  u64 sums_at, own_changes_at, other_changes_at, other_spikes_at;
  LinkKind kind;
  u32 first, count, others, entries, ring, mask, padded;
  u32 weight_step, delay_step;  // 0 where all entries share one
  u32 has_wide_delays, longest_delay;
};

enum class ProbeKind : u32 { kCounts, kSpikes, kTrace };

struct alignas(16) Probe {
  Array record;
  u64 rows;
  ProbeKind kind;
  u32 first, count, variable, every, width;
};

struct Run {
  Array integers, scalars, rows, scales, variables, pending, sums;
  const u64* tables;
  u64* barriers;
  char* scratch;  // each team's activity and queue
  u64 team_bytes, queue_at, plane;
  u32 queue_capacity, table_words, table_starts[4];
  u32 populations, rings, scalar_count, strips, fan_log2, trials, team_size, lanes_log2;
  u32 cached_variables;  // for each strip
};

// Some entries of one row, for any warp of the team to take.
struct alignas(16) Task {
  u32 link, row, first, end;
};

// The trial that a team is running.
template <class Real>
struct Trial {
  const Run& p;
  u32 index;
  const u64* tables;
  const Real* scalars;
  const Scale<Real>* scales;  // of each ring
  char* scratch;
  u32 now;  // the low bits of the clock

  template <class T>
  __device__ const T& entry(u32 table, u32 k) const {
    return reinterpret_cast<const T*>(tables + p.table_starts[table])[k];
  }

  __device__ const Population& population(u32 k) const {
    return reinterpret_cast<const Population*>(tables)[k];
  }
  __device__ const Ring& ring(u32 k) const { return entry<Ring>(0, k); }
  __device__ const Timed& timed(u32 k) const { return entry<Timed>(1, k); }
  __device__ const Link& link(u32 k) const { return entry<Link>(2, k); }
  __device__ const Probe& probe(u32 k) const { return entry<Probe>(3, k); }

  __device__ u64 integer(u32 k) const { return __ldg(p.integers.of<u64>(index) + k); }
  __device__ u64 clock() const { return integer(kClockAt) + (now - u32(integer(kClockAt))); }
  __device__ Sum<Real> sum(u64 place) const { return {p.sums.of<i64>(index) + place, p.plane}; }
  __device__ Real* activity() const { return reinterpret_cast<Real*>(scratch); }
  __device__ Task* queue() const { return reinterpret_cast<Task*>(scratch + p.queue_at); }

  __device__ u32 population_of(u32 strip) const {
    u32 low = 0, high = p.populations;
    while (high - low > 1) {
      const u32 middle = (low + high) / 2;
      (population(middle).first_strip <= strip ? low : high) = middle;
    }
    return low;
  }
};
