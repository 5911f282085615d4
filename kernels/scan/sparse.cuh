// A team of blocks takes a few samples through all steps, each block with some of their neurons.
//
// Neurons reach each other through rings. A team of one block may have them in shared memory, and
// each block of a larger one may stage there the places that one step reaches.
#pragma once
#include "generated.cuh"
#include "scan/arrays.cuh"

using namespace layout::sparse_scan;

struct Ring {
  const void* first;  // [samples, slots, targets], or null if it is private
  void* last;
  u32 slots, targets;
  u32 nearest, reach;  // the first place that an entry may have, and how many follow
  u32 room;            // for one sample. One more place, of zeros, follows.
  u32 bundle_log2;     // of the slots in which a target's sums lie side by side
  u64 before;          // the places that earlier rings have for each sample

  __device__ u32 position(u32 slot, u32 target) const {
    const u32 bundle = slot >> bundle_log2;
    return (bundle * (targets - 1) + target << bundle_log2) + slot;
  }

  __device__ u32 position(u32 place) const {
    return bundle_log2 ? position(place / targets, place % targets) : place;
  }
};

// See `Transfer` in jax_ops/_scan/transfers.py.
struct Transfer {
  const i32* slots;
  const void* weights;
  const u32* places;
  const i32* indptr;
  void* gradients;
  u32 ring, sources, entries, most_lanes_log2;
};

struct Sparse {
  Arrays scan;
  Ring rings[layout::scan::kMostTransfers];
  Transfer transfers[layout::scan::kMostTransfers];
  u32* barriers;  // zeros at the start, as are the sums
  void* sums;
  u64 places;  // of a sample in all rings
  u32 shared_places;
  u32 ring_count, samples, width, team_size;
  u32 pooled;  // samples, whose gradients are added up
};

struct Entries {
  u32 first, end;

  __device__ u32 count() const { return end - first; }
  __device__ bool has(u32 entry) const { return entry - first < count(); }
};

// A block's rows of one transfer.
template <int Neurons>
struct alignas(16) Rows {
  u32 offsets[Neurons + 1];
  u32 lanes_log2;  // that share a row
  u32 has_any, has_long;

  __device__ Entries operator[](u32 neuron) const {
    return {offsets[neuron], max(offsets[neuron], offsets[neuron + 1])};
  }

  __device__ bool is_long(Entries entries) const {
    return entries.count() > kLongRow << lanes_log2;
  }
};

// From an entry's place, counted from the current slot, to one in the ring.
struct Turn {
  u32 start, places, limit;

  __device__ Turn(const Ring& ring, u32 slot)
      : start(slot * ring.targets),
        places(ring.slots * ring.targets),
        limit(ring.nearest + ring.reach) {}

  // `places` for one that is not in the ring.
  __device__ u32 operator()(u32 place) const {
    return place < limit ? min(place + start, place + start - places) : places;
  }
};

// `Sum` is what rings hold.
template <class Real, class Sum, int Neurons, int Samples, int Threads, u32 Place, bool IsCluster>
struct Block : Scattered<(Neurons * Samples + Threads - 1) / Threads> {
  static constexpr int Width = (Neurons * Samples + Threads - 1) / Threads;
  static constexpr bool IsLocal = Place == kLocal, IsStaged = Place == kStaged;
  // The samples that one access takes, which are also next to each other among the threads.
  static constexpr u32 kRun = Samples * sizeof(Real) < 16 ? Samples : 16 / sizeof(Real);
  // So many neighbouring lanes share an entry, each with a run of the samples.
  static constexpr u32 kRuns = kIsReversed ? Samples / kRun : 1;

  const Sparse& p;
  // In shared memory: the rows of each transfer, and a few words for each element.
  Rows<Neurons>* rows;
  u8* words;
  Sum *sums, *local;
  u32 first_neuron, first_sample, meetings;

  __device__ static u32 element(u32 i) { return i * Threads + threadIdx.x; }
  __device__ static u32 neuron(u32 i) { return element(i) / kRun % Neurons; }
  __device__ static u32 sample(u32 i) {
    return element(i) / (kRun * Neurons) * kRun + element(i) % kRun;
  }

  // Further warps only help with transfers.
  __device__ static bool is_busy() {
    return Threads <= Neurons * Samples || threadIdx.x < pieces(Neurons * Samples, kWarp) * kWarp;
  }

  __device__ bool is_below(u32 i, u32 size) const {
    return this->exists(i) && first_neuron + neuron(i) < size;
  }

  __device__ Sum* sums_of(const Ring& ring) const { return sums + ring.before * Samples; }

  __device__ static u32 count_rows(const Rows<Neurons>& own, u32 longer_than) {
    u32 total = 0;
    for (u32 k = threadIdx.x; k - threadIdx.x < Neurons; k += Threads)
      total += __syncthreads_count(k < Neurons && own[k].count() > longer_than);
    return total;
  }

  __device__ void load_rows(const Transfer& transfer, Rows<Neurons>& own) const {
    for (u32 k = threadIdx.x; k <= Neurons; k += Threads) {
      // Traced offsets are unchecked, so they are clamped.
      const i32 offset =
          read_if(transfer.entries, transfer.indptr + min(first_neuron + k, transfer.sources));
      own.offsets[k] = min(u32(max(offset, 0)), transfer.entries);
    }
    __syncthreads();
    const u32 used = count_rows(own, 0);
    const u32 lanes = pieces((own.offsets[Neurons] - own.offsets[0]) / max(used, 1u), kDepth);
    const u32 lanes_log2 =
        min(32 - __clz(min(max(lanes, 1u), kWarp) * kRuns - 1), transfer.most_lanes_log2);
    const u32 long_rows = count_rows(own, kLongRow << lanes_log2);
    if (threadIdx.x == 0)
      own.lanes_log2 = lanes_log2, own.has_any = used, own.has_long = long_rows > 0;
  }

  // It is asked for a step ahead, and may be outside the ring.
  __device__ u32 slot(u32 k, u32 row) const {
    const Transfer& transfer = p.transfers[k];
    return p.rings[transfer.ring].first ? __ldg(transfer.slots + min(row, p.scan.steps - 1))
                                        : row % 2;
  }

  __device__ u32 clamped(u32 k, u32 slot) const {
    return min(slot, p.rings[p.transfers[k].ring].slots - 1);
  }

  // A barrier in two halves, so that work without transfers can go on between them. The last thread
  // speaks for the block, since it is the likeliest to have no such work.
  __device__ void arrive() {
    if constexpr (IsCluster) return arrive_in_cluster();
    if (IsLocal || p.team_size == 1) return;
    __syncthreads();
    meetings += p.team_size;
    if (threadIdx.x == Threads - 1)
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(barrier()) : "memory");
  }

  __device__ void wait() const {
    if constexpr (IsCluster) return wait_in_cluster();
    if (!IsLocal && p.team_size > 1 && threadIdx.x == Threads - 1) {
      u32 seen;
      do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                     : "=r"(seen)
                     : "l"(barrier())
                     : "memory");
      } while (i32(seen - meetings) < 0);
    }
    __syncthreads();
  }

  __device__ u32* barrier() const { return p.barriers + blockIdx.x / p.team_size * kBarrierWords; }

  // Copies between the rings of users and ours.
  __device__ void move_rings(bool is_first) const {
    for (u32 k = 0; k < p.ring_count; ++k) {
      const Ring& ring = p.rings[k];
      const u64 places = ring.first ? ring.slots * ring.targets : 0;
      for (u64 place = blockIdx.x % p.team_size * Threads + threadIdx.x; place < places;
           place += p.team_size * Threads) {
        for (u32 own = 0; own < min(Samples, p.samples - first_sample); ++own) {
          Sum& ours = sums_of(ring)[kIsReversed ? place * Samples + own
                                                : u64(own) * ring.room + ring.position(place)];
          const u64 theirs = (first_sample + own) * places + place;
          if (is_first)
            ours = __ldg(static_cast<const Real*>(ring.first) + theirs);
          else
            static_cast<Real*>(ring.last)[theirs] = ours;
        }
      }
    }
  }

  // `own` is this, with its transfers.
  template <class Own>
  __device__ __forceinline__ void run_all(Own& own, u8* shared) {
    rows = reinterpret_cast<Rows<Neurons>*>(shared);
    words = reinterpret_cast<u8*>(rows + kTransfers);
    local = reinterpret_cast<Sum*>(words + Neurons * Samples * kElementWords * sizeof(Real));
    first_neuron = blockIdx.x % p.team_size * Neurons;
    for (u32 k = 0; k < kTransfers; ++k) load_rows(p.transfers[k], rows[k]);
    for (first_sample = blockIdx.x / p.team_size * Samples; first_sample < p.samples;
         first_sample += gridDim.x / p.team_size * Samples) {
      EACH_ELEMENT {
        const bool exists = sample(i) < min(Samples, p.samples - first_sample) &&
                            first_neuron + neuron(i) < p.width;
        this->places[i] = exists ? (first_sample + sample(i)) * p.width + first_neuron + neuron(i)
                                 : this->kNowhere;
      }
      sums = IsLocal ? local : static_cast<Sum*>(p.sums) + first_sample * p.places;
      for (u32 k = threadIdx.x; Place != kGlobal && k < p.shared_places * Samples; k += Threads)
        local[k] = 0;
      __syncthreads();
      move_rings(true);
      own.arrive();
      if (!kWaitsFirst) own.wait();
      run<Width>(own, p.scan.steps);
      if (!kWaitsFirst) own.arrive();
      own.wait();
      move_rings(false);
      __syncthreads();
    }
  }
};
