// The forward loop of a recurrence through sparse matrices. Each spike adds its row to a ring.
//
// Rings are `[samples, bundles of slots, targets, slots of a bundle]` in f64. Sums of f32 are then
// nearly always exact, whatever their order, so a chunk that a gradient runs again fires the same
// spikes.
#include "scan/sparse.cuh"

template <class Real, int Neurons, int Samples, int Threads, u32 Place, bool IsCluster>
struct Pusher : Block<Real, f64, Neurons, Samples, Threads, Place, IsCluster> {
  using Base = Block<Real, f64, Neurons, Samples, Threads, Place, IsCluster>;
  using Base::p, Base::IsLocal, Base::IsStaged;
  static constexpr int Width = Base::Width;

  struct Spike {
    Real size;
    u16 neuron, sample;
  };
  static_assert(sizeof(Spike) <= kElementWords * sizeof(Real));

  u32* counts;  // of the listed spikes, which alternate so that one can be reset
  u32 parity;

  __device__ __forceinline__ void deliver(u32 k, u32 slot, Vector<Real, Width> sizes) {
    const Rows<Neurons>& rows = this->rows[k];
    if (!rows.has_any) return;
    Spike* spikes = reinterpret_cast<Spike*>(this->words);
    if (threadIdx.x == 0) counts[parity ^ 1] = 0;
    EACH_ELEMENT if (this->exists(i) && sizes[i] != 0) {
      spikes[atomicAdd(counts + parity, 1)] = {sizes[i], u16(this->neuron(i)),
                                               u16(this->sample(i))};
    }
    __syncthreads();
    const u32 count = counts[parity], lanes_log2 = rows.lanes_log2;
    parity ^= 1;
    // The whole block shares each long row, in a second round.
#pragma unroll 1
    for (u32 is_long = 0; is_long <= rows.has_long; ++is_long) {
      const u32 lanes = is_long ? Threads : 1 << lanes_log2;
#pragma unroll 1
      for (u32 at = is_long ? 0 : threadIdx.x >> lanes_log2; at < count;
           at += is_long ? 1 : Threads >> lanes_log2) {
        const Entries entries = rows[spikes[at].neuron];
        if (rows.is_long(entries) == is_long) add(k, slot, spikes[at], entries, lanes);
      }
    }
    __syncthreads();
    if (IsStaged && count) flush(p.rings[p.transfers[k].ring], slot);
  }

  __device__ __forceinline__ Vector<Real, Width> take(u32 k, u32 slot) const {
    const Ring& ring = p.rings[p.transfers[k].ring];
    const auto sum = [&](u32 i) {
      return sums_of(ring, this->sample(i)) +
             ring.position(slot, this->first_neuron + this->neuron(i));
    };
    f64 sums[Width];
    EACH_ELEMENT sums[i] = !this->is_below(i, ring.targets) ? 0
                           : IsLocal                        ? *sum(i)
                                                            : __ldcg(sum(i));
    Vector<Real, Width> arrived;
    EACH_ELEMENT {
      if (sums[i] != 0) *sum(i) = 0;
      arrived[i] = sums[i];
    }
    return arrived;
  }

 private:
  __device__ f64* sums_of(const Ring& ring, u32 sample) const {
    return Base::sums_of(ring) + u64(sample) * ring.room;
  }

  __device__ __forceinline__ void flush(const Ring& ring, u32 slot) const {
    const Turn turn(ring, slot);
    for (u32 sample = 0; sample < Samples; ++sample) {
      f64 *staged = this->local + sample * ring.reach, *sums = sums_of(ring, sample);
      __builtin_assume(__isGlobal(sums));
      for (u32 k = threadIdx.x; k < ring.reach; k += Threads)
        if (const f64 sum = staged[k]; sum != 0)
          atomicAdd(sums + turn(ring.nearest + k), sum), staged[k] = 0;
    }
  }

  __device__ __forceinline__ void add(u32 k, u32 slot, Spike spike, Entries entries,
                                      u32 lanes) const {
    const Transfer& transfer = p.transfers[k];
    const Ring& ring = p.rings[transfer.ring];
    const Turn turn(ring, slot);
    f64* sums = IsStaged ? this->local + spike.sample * ring.reach : sums_of(ring, spike.sample);
    if (Place == kGlobal) __builtin_assume(__isGlobal(sums));
#pragma unroll 1
    for (u32 first = entries.first + (threadIdx.x & (lanes - 1)); first < entries.end;
         first += kDepth * lanes) {
      u32 places[kDepth];
      Real weights[kDepth];
#pragma unroll
      for (u32 j = 0; j < kDepth; ++j) {
        const u32 entry = min(first + j * lanes, entries.end - 1);
        places[j] = __ldg(transfer.places + entry);
        weights[j] = __ldg(static_cast<const Real*>(transfer.weights) + entry);
      }
#pragma unroll
      for (u32 j = 0; j < kDepth; ++j) {
        const f64 term = rounded_product(weights[j], spike.size);
        const u32 staged = places[j] - ring.nearest;
        if ((first + j * lanes < entries.end) & (staged < ring.reach))
          atomicAdd(sums + (IsStaged ? staged : ring.position(turn(places[j]))), term);
      }
    }
  }
};

template <class Real, int Neurons, int Samples, int Threads, u32 Place, bool IsCluster>
__global__ void __launch_bounds__(Threads, 1) push(const __grid_constant__ Sparse p) {
  using Own = Pusher<Real, Neurons, Samples, Threads, Place, IsCluster>;
  extern __shared__ __align__(16) u8 shared[];
  __shared__ u32 counts[2];
  if (threadIdx.x == 0) counts[0] = 0;
  Own own{{{p.scan}, p}, counts};
  own.run_all(own, shared);
}
