// The backward loop of a recurrence through sparse matrices. Each neuron that needs a cotangent
// gathers it along its row, and one that spiked adds what it has read to its weights' gradients.
//
// Rings are `[slots, targets, samples]`, so that the samples share each read of an entry.
#include "scan/sparse.cuh"

template <class Real, int Neurons, int Samples, int Threads, u32 Place>
struct Puller : Block<Real, Real, Neurons, Samples, Threads, Place> {
  using Base = Block<Real, Real, Neurons, Samples, Threads, Place>;
  using Base::kRun, Base::p;
  static constexpr int Width = Base::Width;
  // So many neighbouring lanes share an entry, each with a run of the samples.
  static constexpr u32 kRuns = Samples / kRun;
  // The entries that a lane reads at once, for itself and those neighbours.
  static constexpr u32 kOwn = kRuns < kDepth ? kDepth / kRuns : 1;
  using Run = Vector<Real, kRun>;
  using Values = Vector<Real, Width>;

  struct Rows {
    // A sum starts as whether it is needed.
    Run sums[Neurons][kRuns], spikes[Neurons][kRuns];
  };
  static_assert(sizeof(Rows) <= Neurons * Samples * kElementWords * sizeof(Real));

  // A lane's entries.
  struct Some {
    u32 places[kOwn];
    Real weights[kOwn];
  };

  __device__ __forceinline__ void put(u32 k, u32 slot, Values values) const {
    const Ring& ring = p.rings[p.transfers[k].ring];
    EACH_ELEMENT if (this->is_below(i, ring.targets)) {
      const u64 place = slot * ring.targets + this->first_neuron + this->neuron(i);
      this->sums_of(ring)[place * Samples + this->sample(i)] = values[i];
    }
  }

  __device__ __forceinline__ Values pull(u32 k, u32 slot, Values is_needed) const {
    return gathered<false>(k, slot, is_needed, {});
  }

  __device__ __forceinline__ Values learn(u32 k, u32 slot, Values is_needed, Values spikes) const {
    return gathered<true>(k, slot, is_needed, spikes);
  }

 private:
  __device__ Rows& rows() const { return *reinterpret_cast<Rows*>(this->words); }

  __device__ Real& cell(Run (&runs)[Neurons][kRuns], u32 i) const {
    return runs[this->neuron(i)][this->sample(i) / kRun][this->sample(i) % kRun];
  }

  template <bool Learns>
  __device__ __forceinline__ Values gathered(u32 k, u32 slot, Values is_needed,
                                             Values spikes) const {
    const u32 lanes_log2 = p.transfers[k].lanes_log2, lanes = 1 << lanes_log2;
    const u32 lane = threadIdx.x & (lanes - 1), run = threadIdx.x % kRuns;
    EACH_ELEMENT if (this->sample(i) < Samples) {
      cell(rows().sums, i) = this->exists(i) ? fabs(is_needed[i]) + fabs(spikes[i]) : 0;
      if (Learns) cell(rows().spikes, i) = this->exists(i) ? spikes[i] : 0;
    }
    __syncthreads();
#pragma unroll 1
    for (u32 first = 0; first < Neurons; first += Threads >> lanes_log2) {
      const u32 wanted = first + (threadIdx.x >> lanes_log2), row = min(wanted, Neurons - 1);
      const u32 neighbours = (u32(1ull << kRuns) - 1) << (threadIdx.x % kWarp - run);
      Entries own = this->entries(k, row);
      const bool is_short = wanted < Neurons && own.count() <= this->longest(k);
      if (!(__ballot_sync(kAllLanes, is_short && nonzero(rows().sums[row][run])) & neighbours))
        own = {};
      const Run sum = summed<Learns>(k, slot, row, own, lane, lanes);
      if (wanted < Neurons && lane < kRuns) rows().sums[row][run] = sum;
    }
    __syncthreads();
    if (this->have_long_rows >> k & 1) add_long_rows<Learns>(k, slot);
    Values sums;
    EACH_ELEMENT sums[i] = this->exists(i) ? cell(rows().sums, i) : 0;
    return sums;
  }

  // A bit for each.
  __device__ static u32 nonzero(Run values) {
    u32 bits = 0;
#pragma unroll
    for (u32 s = 0; s < kRun; ++s) bits |= u32(values[s] != 0) << s;
    return bits;
  }

  // The whole block shares each.
  template <bool Learns>
  __device__ __forceinline__ void add_long_rows(u32 k, u32 slot) const {
    const u32 lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (u32 first = 0; first < Neurons; first += kWarp) {
      const bool is_long =
          first + lane<Neurons&& this->entries(k, first + lane).count()> this->longest(k);
#pragma unroll 1
      for (u32 rest = __ballot_sync(kAllLanes, is_long); rest; rest &= rest - 1) {
        const u32 row = first + __ffs(rest) - 1;
        const Run sum = summed<Learns>(k, slot, row, this->entries(k, row), threadIdx.x, Threads);
#pragma unroll
        for (u32 s = 0; s < kRun; ++s)
          if (lane < kRuns && sum[s] != 0) atomicAdd(&rows().sums[row][lane][s], sum[s]);
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ Some entries_from(const Transfer& transfer, u32 first, u32 end,
                                               u32 lanes) const {
    Some some;
#pragma unroll
    for (u32 j = 0; j < kOwn; ++j) {
      const u32 entry = first + j * lanes;
      some.places[j] = entry < end ? __ldg(transfer.places + entry) : ~0u;
      some.weights[j] = read_if(entry < end, static_cast<const Real*>(transfer.weights) + entry);
    }
    return some;
  }

  // Over the warp's share of those `lanes`.
  template <bool Learns>
  __device__ __forceinline__ Run summed(u32 k, u32 slot, u32 row, Entries entries, u32 lane,
                                        u32 lanes) const {
    const Transfer& transfer = p.transfers[k];
    const Turn turn(p.rings[transfer.ring], slot);
    const u32 run = lane % kRuns, fired = Learns ? nonzero(rows().spikes[row][run]) : 0;
    const Run* ring = reinterpret_cast<const Run*>(this->sums_of(p.rings[transfer.ring])) + run;
    if (Place == kGlobal) ring = pinned(ring), __builtin_assume(__isGlobal(ring));
    Run sum{};
    u32 first = entries.first + lane;
    Some next = entries_from(transfer, first, entries.end, lanes);
#pragma unroll 1
    for (; __any_sync(kAllLanes, first < entries.end); first += kOwn * lanes) {
      const Some some = next;
      Run read[kOwn * kRuns];
#pragma unroll
      for (u32 j = 0; j < kOwn * kRuns; ++j)
        read[j] = ring[u64(neighbour(turn(some.places[j / kRuns]), j)) * kRuns];
      next = entries_from(transfer, first + kOwn * lanes, entries.end, lanes);
      // The compiler would otherwise wait for each read before the next.
      __syncwarp();
#pragma unroll
      for (u32 j = 0; j < kOwn * kRuns; ++j) {
        const Real weight = neighbour(some.weights[j / kRuns], j);
#pragma unroll
        for (u32 s = 0; s < kRun; ++s) sum[s] += weight * read[j][s];
      }
#pragma unroll 1
      for (u32 rest = fired; rest; rest &= rest - 1) {
        const u32 s = __ffs(rest) - 1, sample = this->first_sample + run * kRun + s;
        const u64 pool = p.pooled == 1                ? sample
                         : p.pooled < this->samples() ? sample / p.pooled
                                                      : 0;
        Real* gradients =
            static_cast<Real*>(transfer.gradients) + pool * transfer.entries + (first - run);
        __builtin_assume(__isGlobal(gradients));
        const Real size = rows().spikes[row][run][s];
#pragma unroll
        for (u32 j = 0; j < kOwn * kRuns; ++j) {
          Real value = read[j][0];
#pragma unroll
          for (u32 other = 1; other < kRun; ++other) value = s == other ? read[j][other] : value;
          if (value != 0) atomicAdd(gradients + (j / kRuns * lanes + j % kRuns), size * value);
        }
      }
    }
#pragma unroll
    for (u32 apart = kRuns; apart < kWarp; apart *= 2) {
      if (apart >= lanes) break;
#pragma unroll
      for (u32 s = 0; s < kRun; ++s) sum[s] += __shfl_xor_sync(kAllLanes, sum[s], apart);
    }
    return sum;
  }

  template <class T>
  __device__ static T neighbour(T value, u32 j) {
    return kRuns == 1 ? value : __shfl_sync(kAllLanes, value, j % kRuns, kRuns);
  }
};

template <class Real, int Neurons, int Samples, int Threads, u32 Place>
__global__ void __launch_bounds__(Threads, 1) pull(const __grid_constant__ Sparse p) {
  extern __shared__ __align__(16) u8 shared[];
  Puller<Real, Neurons, Samples, Threads, Place> own{{{p.scan}, p}};
  own.run_all(own, shared);
}
