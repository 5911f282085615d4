// What a generated program reads and writes, for one thread's neurons in one step.
#pragma once
#include "sim/quad.cuh"
#include "threefry.cuh"

struct Sums {
  longlong2 low, high;
};

template <class Real>
struct Tile {
  const Member<Real>& member;
  const Population& population;
  u32 first;  // neuron
  Real* variables;
  u64 spacing;  // between variables

  __device__ Quad<Real> variable(u32 k) const { return Quad<Real>::at(variables + k * spacing); }

  __device__ void update(u32 k, Quad<Real> values) const {
    Quad<Real>::at(variables + k * spacing) = values;
  }

  __device__ Quad<Real> scalar(u32 k) const {
    const Real value = member.scalars[population.first_scalar + k];
    return {value, value, value, value};
  }

  __device__ u64 place(u64 at, u32 k) const { return at + u64(k) * population.padded + first; }

  __device__ Quad<Real> row(u32 k) const {
    return Quad<Real>::at(member.p.rows.template of<Real>(member.index) +
                          place(population.rows_at, k));
  }

  __device__ void show(u32 k, Quad<Real> values) const {
    Quad<Real>::at(member.board() + place(population.board_at, k)) = values;
  }

  __device__ longlong2* slot(u32 k) const {
    const Ring& ring = member.ring(population.first_ring + k);
    return reinterpret_cast<longlong2*>(member.sums() + place(ring.at, member.now & ring.mask));
  }

  __device__ Sums sums(u32 k) const { return {__ldcg(slot(k)), __ldcg(slot(k) + 1)}; }

  __device__ Quad<Real> arrivals(u32 k, Sums sums) const {
    const Real unit = member.units[population.first_ring + k];
    return {rounded_product(Real(sums.low.x), unit), rounded_product(Real(sums.low.y), unit),
            rounded_product(Real(sums.high.x), unit), rounded_product(Real(sums.high.y), unit)};
  }

  __device__ void clear(u32 k, Sums sums) const {
    if (sums.low.x | sums.low.y) __stcg(slot(k), longlong2{});
    if (sums.high.x | sums.high.y) __stcg(slot(k) + 1, longlong2{});
  }

  __device__ Quad<Real> sample(u32 k) const {
    const Timed& timed = member.timed(population.first_timed + k);
    const u32 since = member.now - member.integer(kIntegers + population.first_timed + k);
    const u64 row = since / timed.hold;
    const Real* values = timed.values.of<Real>(member.index) + row * timed.width;
    Quad<Real> result;
    EACH_NEURON {
      const u32 column = first + i - timed.first;
      const bool is_given = i32(since) >= 0 && row < timed.length && column < timed.count;
      result[i] = read_if(is_given, values + min(column, timed.width - 1));
    }
    return result;
  }

  // See `poisson_counts` in jax_ops/_sim/inputs.py.
  __device__ Quad<Real> poisson(u32 input, Quad<Real> mean, Quad<Real> chance,
                                Quad<Real> rest) const {
    constexpr Real kTiny = 0x1p-32;
    const uint2 key = {u32(member.integer(3)), member.integer(4) + population.stream + input};
    const uint2 low = threefry(key, {first / 2, member.now});
    const uint2 high = threefry(key, {first / 2 + 1, member.now});
    const u32 words[] = {low.x, low.y, high.x, high.y};
    Quad<Real> counts;
    EACH_NEURON rest[i] -= Real(words[i]) * kTiny, counts[i] = rest[i] * 0;
    for (Real k = 1; k < 256 && (rest[0] > 0 || rest[1] > 0 || rest[2] > 0 || rest[3] > 0); ++k) {
      const Real share = 1 / k;
      EACH_NEURON {
        counts[i] += Real(rest[i] > 0);
        chance[i] = rounded_product(chance[i], mean[i] * share);
        rest[i] = chance[i] > kTiny || k <= mean[i] ? rest[i] - chance[i] : 0;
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
      const Quad<Real> values = variable(probe.variable);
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
