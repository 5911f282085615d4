// A network, as src/ops/sim/tables.rs and launch.rs lay it out. Fields that end in `_at` count
// elements from the start of their kind of array.
#pragma once
#include "types.cuh"

constexpr u32 kTask = 128;  // entries
constexpr u32 kLongestLocalRow = 256;
constexpr u32 kIntegers = 5;  // before the starts of timed inputs

struct alignas(8) Array {
  char* address;
  u64 stride;

  template <class T>
  __device__ T* of(u32 member) const {
    T* pointer = reinterpret_cast<T*>(address + member * stride);
    __builtin_assume(__isGlobal(pointer));
    return pointer;
  }
};

struct alignas(16) Population {
  u64 variables_at, rows_at, board_at;
  u32 size, padded, first_tile, routine, stream, variables;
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
  u32 has_wide_delays, unused;
};

enum class ProbeKind : u32 { kCounts, kSpikes, kTrace };

struct alignas(16) Probe {
  Array record;
  u64 rows;
  ProbeKind kind;
  u32 first, count, variable, every, width;
};

struct Run {
  Array integers, scalars, rows, units, variables, pending, remainder;
  const u64* tables;
  u64* barriers;
  char* scratch;  // each team's sums, board and queue
  u64 team_bytes, board_at, queue_at;
  u32 queue_room, table_words, table_starts[4];
  u32 populations, rings, scalar_count, tiles, fan_log2, members, team_size, lanes_log2;
  u32 cached_variables;  // for each tile
};

// Some entries of one row, for any warp of the team to take.
struct alignas(16) Task {
  u32 link, row, first, end;
};

// The member that a team is running.
template <class Real>
struct Member {
  const Run& p;
  u32 index;
  const u64* tables;
  const Real* scalars;
  const Real* units;  // that sums count, for each ring
  char* scratch;
  u32 now;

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

  __device__ i32 integer(u32 k) const { return __ldg(p.integers.of<i32>(index) + k); }
  __device__ i64* sums() const {
    __builtin_assume(__isGlobal(scratch));
    return reinterpret_cast<i64*>(scratch);
  }
  __device__ Real* board() const { return reinterpret_cast<Real*>(scratch + p.board_at); }
  __device__ Task* queue() const { return reinterpret_cast<Task*>(scratch + p.queue_at); }

  __device__ u32 population_of(u32 tile) const {
    u32 low = 0, high = p.populations;
    while (high - low > 1) {
      const u32 middle = (low + high) / 2;
      (population(middle).first_tile <= tile ? low : high) = middle;
    }
    return low;
  }
};

// Of a power of two, by negating its exponent.
__device__ inline f32 inverse(f32 unit) {
  return __int_as_float(0x7f000000 - __float_as_int(unit));
}
__device__ inline f64 inverse(f64 unit) {
  return __hiloint2double(0x7fe00000 - __double2hiint(unit), 0);
}

// Sums are integers, so that they do not depend on the order in which spikes arrive.
template <class Real>
__device__ inline i64 in_units(Real value, Real unit) {
  return llrint(value * inverse(unit));
}
