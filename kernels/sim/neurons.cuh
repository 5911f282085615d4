// What a generated program reads and writes, for one thread's neurons in one step.
#pragma once
#include "program/values.cuh"
#include "sim/tables.cuh"

template <class Real, int Width>
struct Neurons {
  using Reals = Vector<Real, Width>;
  using Sums = Vector<i64, Width>;

  const Trial<Real>& trial;
  const Population& population;
  u32 first;  // neuron
  Real* variables;
  u64 spacing;  // between variables

  __device__ Reals variable(u32 k) const { return Reals::at(variables + k * spacing); }

  __device__ void update(u32 k, Reals values) const { Reals::at(variables + k * spacing) = values; }

  __device__ Reals scalar(u32 k) const {
    return repeated<Width>(trial.scalars[first_of(population.first_scalar) + k]);
  }

  __device__ u64 place(u64 at, u32 k) const { return at + u64(k) * population.padded + first; }

  __device__ Reals row(u32 k) const {
    return Reals::at(trial.p.rows.template of<Real>(trial.index) + place(population.rows_at, k));
  }

  __device__ void show(u32 k, Reals values) const {
    Reals::at(trial.shown(population.first_channel + k, first)) = values;
  }

  // The first words of a ring's current sums.
  __device__ Sums& sums(u32 k) const {
    return Sums::at(
        trial.sum(trial.ring(first_of(population.first_ring) + k).place(trial.now, first)).words);
  }

  // Has the sums of so many steps fetched, since the rings may be too large for the cache.
  __device__ void prefetch_sums(u32 steps) const {
    // The lanes whose sums share a line take different steps.
    constexpr u32 kSharing = 128 / sizeof(Sums);
    const u32 lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (u32 k = 0; k < population.rings; ++k) {
      const Ring ring = trial.ring(first_of(population.first_ring) + k);
#pragma unroll 1
      for (u32 later = lane % kSharing; later < steps; later += kSharing)
        prefetch_line(trial.sum(ring.place(trial.now + later, first)).words);
    }
  }

  __device__ static bool has_bins(Sums sums) {
    u32 any = 0;
    EACH_ELEMENT any |= sums[i];
    return __builtin_expect(any & 1, 0);
  }

  template <bool HasBins>
  __device__ Reals arrivals(u32 k, Sums& slot, Sums sums) const {
    const Scale<Real> scale = trial.scales[first_of(population.first_ring) + k];
    Reals result;
    EACH_ELEMENT {
      const Sum<Real> sum{&slot[i], trial.p.plane};
      result[i] = HasBins ? sum.total(scale) : sum.total_without_bins(sums[i], scale);
    }
    return result;
  }

  template <bool HasBins>
  __device__ void clear(Sums& slot, Sums sums) const {
    i64 any = 0;
    EACH_ELEMENT any |= sums[i];
    if (HasBins || any) slot = {};
    Sum<Real>{&slot[0], trial.p.plane}.template clear_rest<Sums>(HasBins);
  }

  // Of `count` timed inputs from the `k`-th, whose neurons are apart and in order.
  __device__ Reals sample(u32 k, u32 count) const {
    Reals result;
    EACH_ELEMENT {
      u32 own = population.first_timed + k;
      for (u32 span = count; span > 1; span -= span / 2)
        if (trial.timed(own + span / 2).targets.first <= first + i) own += span / 2;
      const Timed& timed = trial.timed(own);
      const u64 since = trial.clock() - trial.integer(kStartsAt + own), row = since / timed.hold;
      const u32 column = trial.column(timed.targets, first + i);
      const bool is_given = i64(since) >= 0 && row < timed.length && column < timed.targets.size;
      const Real* values = timed.values.of<Real>(trial.index) + row * timed.width;
      result[i] = read_if(is_given, values + min(column, timed.width - 1));
    }
    return result;
  }

  __device__ Vector<u32, Width> random(u32 stream) const {
    return random_words<Width>(trial.integer(kSeedAt), population.stream + stream, trial.clock(),
                               u32(trial.integer(kPlaceAt)) * population.size + first);
  }

  // For Poisson events of these means, of which there are none whatever the words if all are 0.
  __device__ Vector<u32, Width> random(u32 stream, Reals means) const {
    bool is_any = false;
    EACH_ELEMENT is_any |= means[i] != 0;
    return is_any ? random(stream) : Vector<u32, Width>{};
  }

  // Call it after the update. `fired` has a bit for each neuron, and `step` counts from the launch.
  __device__ void record(const Probe& probe, u32 fired, u32 step) const {
    if (kHasTraces && probe.kind == ProbeKind::kTrace) {
      const u32 passed = u32(trial.integer(kClockAt) % probe.every) + step + 1;
      const u64 row = passed / probe.every - 1;
      if (passed % probe.every || row >= probe.rows) return;
      const Reals values = variable(probe.variable);
      EACH_ELEMENT {
        if (const u32 column = trial.column(probe.neurons, first + i); column < probe.neurons.size)
          probe.record.of<Real>(trial.index)[row * probe.width + column] = values[i];
      }
      return;
    }
    for (; fired; fired &= fired - 1) {
      const u32 column = trial.column(probe.neurons, first + __ffs(fired) - 1);
      if (column >= probe.neurons.size) continue;
      u32* words = probe.record.of<u32>(trial.index);
      if (probe.kind == ProbeKind::kCounts) {
        atomicAdd(words + column, 1);
      } else if (step < probe.rows) {
        atomicOr(words + u64(step) * probe.width + column / 32, 1u << column % 32);
      }
    }
  }
};
