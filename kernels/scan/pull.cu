// The backward loop of a recurrence through sparse matrices. Each neuron that needs a cotangent
// gathers it along its row, and one that spiked adds what it has read to its weights' gradients.
//
// Rings are `[slots, targets, samples]`, so that the samples share each read of an entry.
#include "copies.cuh"
#include "scan/sparse.cuh"

template <class Real, int Neurons, int Samples, int Threads, u32 Place, bool IsCluster>
struct Puller : Block<Real, Real, Neurons, Samples, Threads, Place, IsCluster> {
  using Base = Block<Real, Real, Neurons, Samples, Threads, Place, IsCluster>;
  using Base::IsStaged, Base::kRun, Base::kRuns, Base::p;
  static constexpr int Width = Base::Width;
  using Run = Vector<Real, kRun>;
  using Values = Vector<Real, Width>;

  struct Cells {
    // A sum starts as whether it is needed.
    Run sums[Neurons][kRuns], spikes[Neurons][kRuns];
  };
  static_assert(sizeof(Cells) <= Neurons * Samples * kElementWords * sizeof(Real));

  // Neighbouring entries, of which some may be another row's. A matrix has a whole number of these.
  struct Some {
    Vector<u32, kDepth> places;
    Vector<Real, kDepth> weights;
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
  __device__ Cells& cells() const { return *reinterpret_cast<Cells*>(this->words); }

  __device__ Real& cell(Run (&runs)[Neurons][kRuns], u32 i) const {
    return runs[this->neuron(i)][this->sample(i) / kRun][this->sample(i) % kRun];
  }

  // With the zeros that follow.
  __device__ __forceinline__ void stage(const Ring& ring, u32 slot) const {
    const Turn turn(ring, slot);
    const Run* from = reinterpret_cast<const Run*>(this->sums_of(ring));
    for (u32 k = threadIdx.x; k < (ring.reach + 1) * kRuns; k += Threads)
      start_copy(reinterpret_cast<Run*>(this->local) + k,
                 from + (turn(ring.nearest + k / kRuns) * kRuns + k % kRuns));
  }

  template <bool Learns>
  __device__ __forceinline__ Values gathered(u32 k, u32 slot, Values is_needed,
                                             Values spikes) const {
    const Rows<Neurons>& rows = this->rows[k];
    if (!rows.has_any) return {};
    if (IsStaged) stage(p.rings[p.transfers[k].ring], slot);
    const u32 lanes_log2 = rows.lanes_log2, lanes = 1 << lanes_log2;
    const u32 lane = threadIdx.x & (lanes - 1), run = threadIdx.x % kRuns;
    EACH_ELEMENT if (this->sample(i) < Samples) {
      cell(cells().sums, i) = this->exists(i) ? fabs(is_needed[i]) + fabs(spikes[i]) : 0;
      if (Learns) cell(cells().spikes, i) = this->exists(i) ? spikes[i] : 0;
    }
    const auto short_row = [&](u32 row) {
      return row < Neurons && !rows.is_long(rows[row]) ? rows[row] : Entries{};
    };
    // Each row's first entries are on their way during the row before.
    Some next = first_of(k, short_row(threadIdx.x >> lanes_log2), lane);
    if (IsStaged) finish_copies();
    __syncthreads();
#pragma unroll 1
    for (u32 first = 0; first < Neurons; first += Threads >> lanes_log2) {
      const u32 wanted = first + (threadIdx.x >> lanes_log2), row = min(wanted, Neurons - 1);
      const u32 neighbours = (u32(1ull << kRuns) - 1) << (threadIdx.x % kWarp - run);
      const bool is_any = __ballot_sync(kAllLanes, nonzero(cells().sums[row][run])) & neighbours;
      const Run sum =
          summed<Learns>(k, slot, row, is_any ? short_row(wanted) : Entries{},
                         short_row(wanted + (Threads >> lanes_log2)), next, lane, lanes);
      if (wanted < Neurons && lane < kRuns) cells().sums[row][run] = sum;
    }
    __syncthreads();
    if (rows.has_long) add_long_rows<Learns>(k, slot);
    Values sums;
    EACH_ELEMENT sums[i] = this->exists(i) ? cell(cells().sums, i) : 0;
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
    const Rows<Neurons>& rows = this->rows[k];
    const u32 lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (u32 first = 0; first < Neurons; first += kWarp) {
      const bool is_long = first + lane < Neurons && rows.is_long(rows[first + lane]);
#pragma unroll 1
      for (u32 rest = __ballot_sync(kAllLanes, is_long); rest; rest &= rest - 1) {
        const u32 row = first + __ffs(rest) - 1;
        Some next = first_of(k, rows[row], threadIdx.x);
        const Run sum = summed<Learns>(k, slot, row, rows[row], {}, next, threadIdx.x, Threads);
#pragma unroll
        for (u32 s = 0; s < kRun; ++s)
          if (lane < kRuns && sum[s] != 0) atomicAdd(&cells().sums[row][lane][s], sum[s]);
      }
    }
    __syncthreads();
  }

  __device__ static u32 start_of(Entries entries, u32 lane) {
    return (entries.first / kDepth + lane / kRuns) * kDepth;
  }

  // Any others, if it is not below `end`.
  __device__ __forceinline__ Some entries_at(u32 k, u32 first, u32 end) const {
    const Transfer& transfer = p.transfers[k];
    const u32 at = first < end ? first : 0;
    const Real* weights = static_cast<const Real*>(transfer.weights) + at;
    constexpr u32 kAtOnce = 16 / sizeof(Real);
    Some some{read_whole<Vector<u32, kDepth>>(transfer.places + at)};
#pragma unroll
    for (u32 j = 0; j < kDepth; ++j)
      some.weights[j] =
          read_whole<Vector<Real, kAtOnce>>(weights + j / kAtOnce * kAtOnce)[j % kAtOnce];
    return some;
  }

  __device__ __forceinline__ Some first_of(u32 k, Entries entries, u32 lane) const {
    return entries_at(k, start_of(entries, lane), entries.end);
  }

  // Over the warp's share of those `lanes`. `next` has the first entries, and gets the later row's.
  template <bool Learns>
  __device__ __forceinline__ Run summed(u32 k, u32 slot, u32 row, Entries entries, Entries later,
                                        Some& next, u32 lane, u32 lanes) const {
    const Ring& ring = p.rings[p.transfers[k].ring];
    const Turn turn(ring, slot);
    const u32 run = lane % kRuns, apart = lanes / kRuns * kDepth;
    const Run spikes = Learns ? cells().spikes[row][run] : Run{};
    const u32 fired = nonzero(spikes);
    const Run* from =
        reinterpret_cast<const Run*>(IsStaged ? this->local : this->sums_of(ring)) + run;
    if (Place == kGlobal) from = pinned(from), __builtin_assume(__isGlobal(from));
    Run sum{};
    bool is_last;
    u32 first = start_of(entries, lane);
#pragma unroll 1
    do {
      Run read[kDepth];
      Real weights[kDepth];
#pragma unroll
      for (u32 j = 0; j < kDepth; ++j) {
        const bool is_own = entries.has(first + j);
        const u32 place = is_own ? next.places[j] : ~0u;
        read[j] = IsStaged ? from[min(place - ring.nearest, ring.reach) * kRuns]
                           : from[u64(turn(place)) * kRuns];
        weights[j] = is_own ? next.weights[j] : 0;
      }
      is_last = __all_sync(kAllLanes, first + apart >= entries.end);
      next = entries_at(k, is_last ? start_of(later, lane) : first + apart,
                        is_last ? later.end : entries.end);
      // The compiler would otherwise wait for each read before the next.
      __syncwarp();
#pragma unroll
      for (u32 j = 0; j < kDepth; ++j) {
#pragma unroll
        for (u32 s = 0; s < kRun; ++s) sum[s] += weights[j] * read[j][s];
      }
      if (Learns && fired && first < entries.end)
        add_gradients(k, entries, first, run, fired, spikes, read);
      first += apart;
    } while (!is_last);
#pragma unroll
    for (u32 apart = kRuns; apart < kWarp; apart *= 2) {
      if (apart >= lanes) break;
#pragma unroll
      for (u32 s = 0; s < kRun; ++s) sum[s] += __shfl_xor_sync(kAllLanes, sum[s], apart);
    }
    return sum;
  }

  __device__ __forceinline__ void add_gradients(u32 k, Entries entries, u32 first, u32 run,
                                                u32 fired, Run spikes,
                                                const Run (&read)[kDepth]) const {
    const Transfer& transfer = p.transfers[k];
    // Those of the samples that have a bit.
    const auto add = [&](u32 pool, u32 bits) {
      Real terms[kDepth]{};
#pragma unroll
      for (u32 s = 0; s < kRun; ++s) {
#pragma unroll
        for (u32 j = 0; j < kDepth; ++j)
          if (bits >> s & 1) terms[j] += spikes[s] * read[j][s];
      }
#pragma unroll
      for (u32 j = 0; j < kDepth; ++j) terms[j] = entries.has(first + j) ? terms[j] : 0;
      add_together(static_cast<Real*>(transfer.gradients) + (u64(pool) * transfer.entries + first),
                   terms);
    };
    if (p.pooled >= p.samples) return add(0, fired);
#pragma unroll 1
    for (; fired; fired &= fired - 1)
      add((this->first_sample + run * kRun + __ffs(fired) - 1) / p.pooled, fired & -fired);
  }
};

template <class Real, int Neurons, int Samples, int Threads, u32 Place, bool IsCluster>
__global__ void __launch_bounds__(Threads, 1) pull(const __grid_constant__ Sparse p) {
  extern __shared__ __align__(16) u8 shared[];
  Puller<Real, Neurons, Samples, Threads, Place, IsCluster> own{{{p.scan}, p}};
  own.run_all(own, shared);
}
