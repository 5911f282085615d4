// Lays the vectors of a batch side by side, so that one read gives a neuron's spikes in many.
#include "overlap.cuh"
#include "sparse/sums.cuh"

constexpr int kThreads = 256;  // also in src/ops/sparse/turn.rs

struct Turn {
  Spikes spikes;
  Gate gate;
  void* turned;
  u32 width;  // vectors in a slab
};

// Writes values, as [slabs, neurons, width]. A thread writes 32 bytes.
template <class Sum>
__global__ void __launch_bounds__(kThreads) turn_values(const Turn p) {
  let_next_kernel_start();
  if (!p.gate.is_open<Sum>(p.spikes)) return;
  constexpr int kOwn = 32 / sizeof(Sum);
  const u32 neurons = p.spikes.size, per_slab = p.width / kOwn;
  const i64 count = i64(pieces(p.spikes.vectors, p.width)) * per_slab * neurons;
  for (i64 i = i64(blockIdx.x) * kThreads + threadIdx.x; i < count;
       i += i64(gridDim.x) * kThreads) {
    i64 neuron = i;
    const u32 part = split_off_row(neuron, neurons);
    Sum values[kOwn];
    p.spikes.across_vectors(part * kOwn, neuron, values);
    uint4 words[2];
    memcpy(words, values, sizeof(words));
    uint4* const place =
        static_cast<uint4*>(p.turned) +
        2 * ((i64(part / per_slab) * neurons + neuron) * per_slab + part % per_slab);
    place[0] = words[0], place[1] = words[1];
  }
}

// Writes one bit for each spike, as [neurons, words]. A thread writes 16 bits.
template <class Sum>
__global__ void __launch_bounds__(kThreads) turn_bits(const Turn p) {
  let_next_kernel_start();
  if (!p.gate.is_open<Sum>(p.spikes)) return;
  const u32 halves = 2 * pieces(p.spikes.vectors, 32);
  const i64 count = i64(halves) * p.spikes.size;
  for (i64 i = i64(blockIdx.x) * kThreads + threadIdx.x; i < count;
       i += i64(gridDim.x) * kThreads) {
    i64 neuron = i;
    const u32 half = split_off_row(neuron, p.spikes.size);
    Sum values[16];
    p.spikes.across_vectors(16 * half, neuron, values);
    u32 bits = 0;
#pragma unroll
    for (int k = 0; k < 16; ++k) bits |= u32(values[k] != 0) << k;
    static_cast<u16*>(p.turned)[neuron * halves + half] = bits;
  }
}
