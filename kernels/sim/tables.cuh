// A network, as src/ops/sim/gpu lays it out. Fields that end in `_at` count
// elements from the start of their kind of array.
#pragma once
#include "sim/array.cuh"
#include "sim/sums.cuh"

using namespace layout::engine;

struct alignas(16) Population {
  u64 variables_at, rows_at;
  u32 size, padded, first_strip, routine, stream, variables, first_scalar, first_ring;
  u32 first_timed, first_link, links, first_probe, probes, first_channel, rings, unused;
};

// Of a population, or of its places in another table.
__device__ inline u32 first_of(u32 number) { return kHasOnePopulation ? 0 : number; }

// Or a channel.
struct alignas(16) Ring {
  u64 at;
  u32 mask, padded;

  __device__ u64 place(u32 step, u32 neuron) const {
    return at + ((step & mask) * padded + neuron);
  }
};

// Some of `count` neurons from `first`, which have `size` columns of an array.
struct Selection {
  u32 first, count, size, columns;
};

struct Timed {
  Array values;
  u64 length;
  Selection targets;
  u32 width, hold;
};

// A rule that needs nothing of its targets runs where the spike is, if the row is short.
enum class LinkKind : u32 { kStored, kDrawn, kListed, kRuled };

// What a spike sets off in one projection: it is delivered, or listed for a rule.
struct alignas(16) Link {
  // A procedural matrix has its seed as the indices, and the entries of one row.
  Array indptr, indices, weights, delays;
  u64 at;  // its first sum, or its list
  LinkKind kind;
  u32 first, count, others, entries;
  u32 ring;  // or its rule
  u32 mask, padded;
  u32 weight_step, delay_step;  // 0 where all entries share one
  u32 has_wide_delays, longest_delay, sizes;
  u32 task;  // the entries of one
};

enum class ProbeKind : u32 { kCounts, kSpikes, kTrace };

struct Probe {
  Array record;
  u64 rows;
  Selection neurons;
  ProbeKind kind;
  u32 variable, every, width;
};

struct View {
  Array indptr, others, delays, positions;
  u32 delay_step, has_wide_delays, has_positions, lanes_log2;
};

struct Hook {
  u32 routine, ring, first_operand, first_scalar, first_row;
};

// Pairs are for its sources and its targets.
struct Rule {
  View views[2];
  Array rows, spikes[2];
  u64 lists_at[2];
  Hook hooks[3];
  u32 firsts[2], counts[2], padded[2], masks[2];
  u32 entries, oldest, longest_delay, delay_groups, waits;
};

// A probe of edges.
struct Sample {
  Array record, values;
  u64 rows;
  u32 entries, every;
};

struct Schedule {
  Array steps, ids;
  u32 count, ring, size, unused;
};

struct Run {
  // Tables that fit here are constants, which take neither instructions nor registers.
  alignas(16) u64 inline_tables[kInlineWords];
  Array integers, scalars, rows, scales, columns, variables, pending, sums, shown;
  const u64* tables;
  u64* barriers;
  char* scratch;  // each team's lists and queue
  u64 team_bytes, queue_at, plane;
  u32 queue_capacity, table_words, table_starts[8];
  u32 populations, rings, samples, schedules;
  u32 scalar_count, strips, trials, team_size;
  u32 cached_variables;  // for each strip
  u32 first_draining_warp;
};

// For each of the last steps, the rows of a group that fired, in any order.
struct SpikeList {
  u32* words;
  u32 mask, capacity;

  __device__ u32& count(u32 step) const { return words[step & mask]; }

  __device__ u32& row(u32 step, u32 k) const {
    return words[mask + 1 + u64(step & mask) * capacity + k];
  }

  __device__ void add(u32 step, u32 fired) const { row(step, atomicAdd(&count(step), 1)) = fired; }
};

// Some entries of one row, for any warp of the team to take.
struct alignas(16) Task {
  u16 link, steps;  // a bit for each step of a window in which the row fired
  u32 row, first, end;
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
    constexpr u32 kStarts[] = INLINE_STARTS;
    const u64* words =
        kHasInlineTables ? p.inline_tables + kStarts[table] : tables + p.table_starts[table];
    return reinterpret_cast<const T*>(words)[k];
  }

  __device__ const Population& population(u32 k) const {
    return reinterpret_cast<const Population*>(kHasInlineTables ? p.inline_tables
                                                                : tables)[first_of(k)];
  }
  __device__ const Ring& ring(u32 k) const { return entry<Ring>(0, k); }
  __device__ const Timed& timed(u32 k) const { return entry<Timed>(1, k); }
  __device__ const Link& link(u32 k) const { return entry<Link>(2, k); }
  __device__ const Probe& probe(u32 k) const { return entry<Probe>(3, k); }
  __device__ const Rule& rule(u32 k) const { return entry<Rule>(4, k); }
  __device__ const Array& operand(u32 k) const { return entry<Array>(5, k); }
  __device__ const Sample& sample(u32 k) const { return entry<Sample>(6, k); }
  __device__ const Schedule& schedule(u32 k) const { return entry<Schedule>(7, k); }

  __device__ u64 integer(u32 k) const { return __ldg(p.integers.of<u64>(index) + k); }
  __device__ u64 clock() const { return integer(kClockAt) + (now - u32(integer(kClockAt))); }
  __device__ Sum<Real> sum(u64 place) const { return {p.sums.of<i64>(index) + place, p.plane}; }
  __device__ Task* queue() const { return reinterpret_cast<Task*>(scratch + p.queue_at); }

  __device__ SpikeList list(u64 at, u32 mask, u32 capacity) const {
    return {reinterpret_cast<u32*>(scratch) + at, mask, capacity};
  }

  __device__ Real* shown(u32 channel, u32 neuron) const {
    return p.shown.of<Real>(index) + ring(channel).place(now, neuron);
  }

  // To what arrives in a step.
  __device__ void add(u32 k, u32 step, u32 neuron, Real term) const {
    const Sum<Real> own = sum(ring(k).place(step, neuron));
    if (!own.try_to_add(true, term, scales[k])) own.add_to_bins(term);
  }

  // Of a neuron, and `size` or more if it has none.
  __device__ u32 column(const Selection& selection, u32 neuron) const {
    const u32 place = neuron - selection.first;
    if (!kHasSelections || selection.columns == kNone) return place;
    const u32* columns = p.columns.of<u32>(index) + selection.columns;
    return place < selection.count ? __ldg(columns + place) : kNone;
  }

  __device__ u32 population_of(u32 strip) const {
    u32 low = 0, high = p.populations;
    while (!kHasOnePopulation && high - low > 1) {
      const u32 middle = (low + high) / 2;
      (population(middle).first_strip <= strip ? low : high) = middle;
    }
    return low;
  }
};
