// What a generated program reads and writes, for one thread's neurons in one step.
#pragma once
#include "sim/values.cuh"
#include "threefry.cuh"

template <class Real, int Width>
struct Tile {
  using Reals = Vector<Real, Width>;
  using Sums = Vector<i64, Width>;

  const Member<Real>& member;
  const Population& population;
  u32 first;  // neuron
  Real* variables;
  u64 spacing;  // between variables

  __device__ Reals variable(u32 k) const { return Reals::at(variables + k * spacing); }

  __device__ void update(u32 k, Reals values) const { Reals::at(variables + k * spacing) = values; }

  __device__ Reals scalar(u32 k) const {
    Reals result;
    EACH_NEURON result[i] = member.scalars[population.first_scalar + k];
    return result;
  }

  __device__ u64 place(u64 at, u32 k) const { return at + u64(k) * population.padded + first; }

  __device__ Reals row(u32 k) const {
    return Reals::at(member.p.rows.template of<Real>(member.index) + place(population.rows_at, k));
  }

  __device__ void show(u32 k, Reals values) const {
    Reals::at(member.board() + place(population.board_at, k)) = values;
  }

  __device__ Sums& sums(u32 k) const {
    const Ring& ring = member.ring(population.first_ring + k);
    return Sums::at(member.sums() + ring.at + ((member.now & ring.mask) * ring.padded + first));
  }

  __device__ Reals arrivals(u32 k, Sums sums) const {
    Reals result;
    EACH_NEURON result[i] = rounded_product(Real(sums[i]), member.units[population.first_ring + k]);
    return result;
  }

  __device__ void clear(Sums& slot, Sums sums) const {
    i64 any = 0;
    EACH_NEURON any |= sums[i];
    if (any) slot = {};
  }

  __device__ Reals sample(u32 k) const {
    const Timed& timed = member.timed(population.first_timed + k);
    const u32 since = member.now - member.integer(kIntegers + population.first_timed + k);
    const u64 row = since / timed.hold;
    const Real* values = timed.values.of<Real>(member.index) + row * timed.width;
    Reals result;
    EACH_NEURON {
      const u32 column = first + i - timed.first;
      const bool is_given = i32(since) >= 0 && row < timed.length && column < timed.count;
      result[i] = read_if(is_given, values + min(column, timed.width - 1));
    }
    return result;
  }

  // See `poisson_counts` in jax_ops/_sim/inputs.py.
  __device__ Reals poisson(u32 input, Reals mean, Reals chance, Reals rest) const {
    constexpr Real kTiny = 0x1p-32;
    const uint2 key = {u32(member.integer(3)), member.integer(4) + population.stream + input};
    Reals counts;
    bool is_any_open = false;
    EACH_NEURON {
      const uint2 words = threefry(key, {first / 2 + i / 2, member.now});
      rest[i] -= Real((Width == 1 ? first : i) % 2 ? words.y : words.x) * kTiny;
      counts[i] = rest[i] * 0;
      is_any_open |= rest[i] > 0;
    }
    for (Real k = 1; k < 256 && is_any_open; ++k) {
      is_any_open = false;
      const Real share = 1 / k;
      EACH_NEURON {
        counts[i] += Real(rest[i] > 0);
        chance[i] = rounded_product(chance[i], mean[i] * share);
        rest[i] = chance[i] > kTiny || k <= mean[i] ? rest[i] - chance[i] : 0;
        is_any_open |= rest[i] > 0;
      }
    }
    return counts;
  }

  // Call it after the update. `fired` has a bit for each neuron, and `step` counts from the launch.
  __device__ void record(const Probe& probe, u32 fired, u32 step) const {
    if (probe.kind == ProbeKind::kTrace) {
      const u32 passed = u32(max(member.integer(1), 0)) % probe.every + step + 1;
      const u64 row = passed / probe.every - 1;
      if (passed % probe.every || row >= probe.rows) return;
      const Reals values = variable(probe.variable);
      EACH_NEURON if (const u32 column = first + i - probe.first; column < probe.count)
          probe.record.of<Real>(member.index)[row * probe.width + column] = values[i];
      return;
    }
    for (; fired; fired &= fired - 1) {
      const u32 column = first + __ffs(fired) - 1 - probe.first;
      if (column >= probe.count) continue;
      u32* words = probe.record.of<u32>(member.index);
      if (probe.kind == ProbeKind::kCounts) {
        atomicAdd(words + column, 1);
      } else if (step < probe.rows) {
        atomicOr(words + u64(step) * probe.width + column / 32, 1u << column % 32);
      }
    }
  }
};
