// Visits the entries of every row that spiked, in one launch and with no scratch.
//
// A block lists the spikes among its sources, and shares their entries evenly among its threads.
// A long row would overload one block, so the entries are also cut into fixed chunks, which other
// blocks look after: a chunk belongs to them if its row began at least one whole chunk earlier.
// Both kinds of block can tell that from indptr alone, so they never communicate.
#pragma once

#include "sparse/csr.cuh"
#include "sparse/spikes.cuh"

using namespace layout::events;
constexpr int kSourcesPerThread = 8;

// A thread takes this many entries at a time, so that their reads overlap.
constexpr int kStrip = 4;

struct Events {
  Csr csr;
  SpikeBatch spikes;
  i64 chunks;        // that may belong to a long row: all but the first
  u32 chunk_blocks;  // the first blocks of the grid; the rest look at sources
  u32 group_shift;   // sources are dealt to blocks in groups of 2^group_shift, at most a warp
};

// Consecutive entries of one row that spiked. Shorter than two chunks.
template <class Sum>
struct Run {
  i64 start;
  Sum spike;
  u32 vector;
  u32 row;
  u32 length;
};

// The run that a source delivers itself: its row, up to the first chunk that others take.
template <class Sum, class Spike>
__device__ Run<Sum> run_of_source(const Events& events, i64 source) {
  const Spike raw_spike = events.spikes.read<Spike>(true, source);
  const u32 vector = split_off_row(source, events.spikes.stride);
  if (source >= events.csr.rows) return {};
  const i64 start = events.csr.offset(source);
  const i64 end = min(events.csr.offset(source + 1), handover(start, kChunk));
  const Sum spike = as<Sum>(raw_spike);
  return {start, spike, vector, u32(source), spike != 0 ? u32(max(end - start, 0ll)) : 0};
}

// The run that a long row has in a chunk, if that row spiked.
template <class Sum, class Spike>
__device__ Run<Sum> run_of_chunk(const Events& events, i64 chunk) {
  const Csr& csr = events.csr;
  const u32 vector = split_off_row(chunk, events.chunks);
  const i64 start = (chunk + 1) * kChunk;
  const i64 row = row_holding(csr, start - kChunk, start);
  if (row < 0 || row >= csr.rows) return {};
  const Sum spike = as<Sum>(events.spikes.read<Spike>(true, vector * events.spikes.stride + row));
  const i64 length = min(csr.offset(row + 1) - start, kChunk);
  return {start, spike, vector, u32(row), spike != 0 ? u32(length) : 0};
}

// Shares the runs that a block's threads offer, one each, evenly among them.
template <class Sum>
struct RunPool {
  static constexpr int kCountBits = 9;

  Run<Sum> runs[kThreads];
  u32 first_strip[kThreads];
  // Strips so far, above the count of runs, so that one atomic gives a run its slot and its place.
  // It is never reset: each thread keeps what it `settled` at, and subtracts that.
  u32 tally;

  template <class Visit>
  __device__ void deliver(const Run<Sum>& offer, u32& settled, Visit visit) {
    if (offer.length > 0) {
      const u32 before = atomicAdd(&tally, strips_in(offer) << kCountBits | 1) - settled;
      runs[count_of(before)] = offer;
      first_strip[count_of(before)] = before >> kCountBits;
    }
    __syncthreads();
    const u32 total = tally - settled;
    settled += total;

#pragma unroll 1
    for (u32 strip = threadIdx.x; strip < total >> kCountBits; strip += kThreads) {
      u32 slot = 0;
      for (u32 span = count_of(total); span > 1; span -= span / 2) {
        if (first_strip[slot + span / 2] <= strip) slot += span / 2;
      }
      // A strip's entries lie apart, so that neighbouring threads read neighbouring entries.
      const Run<Sum> run = runs[slot];
      i64 entries[kStrip];
#pragma unroll
      for (int k = 0; k < kStrip; ++k) {
        const u32 place = strip - first_strip[slot] + k * strips_in(run);
        entries[k] = place < run.length ? run.start + place : -1;
      }
      visit(run, entries);
    }
    __syncthreads();
  }

  __device__ static u32 strips_in(const Run<Sum>& run) {
    return (run.length + kStrip - 1) / kStrip;
  }
  __device__ static u32 count_of(u32 tally) { return tally & ((1 << kCountBits) - 1); }
};

// Calls `visit(run, entries)` with up to kStrip entries of one run; -1 marks a gap.
template <class Sum, class Spike, class Visit>
__device__ void for_each_event(const Events& events, Visit visit) {
  __shared__ RunPool<Sum> pool;
  __shared__ u16 spiked[kThreads * kSourcesPerThread];
  __shared__ u32 spike_tally;  // like RunPool::tally, never reset
  if (threadIdx.x == 0) pool.tally = spike_tally = 0;
  __syncthreads();
  u32 settled = 0;

  // Neighbouring chunks, and neighbouring groups of sources, go to different blocks: they tend to
  // be active together.
  if (blockIdx.x < events.chunk_blocks) {
    const i64 chunks = events.spikes.vectors * events.chunks, blocks = events.chunk_blocks;
    for (i64 first = blockIdx.x; first < chunks; first += kThreads * blocks) {
      const i64 chunk = first + threadIdx.x * blocks;
      pool.deliver(chunk < chunks ? run_of_chunk<Sum, Spike>(events, chunk) : Run<Sum>{}, settled,
                   visit);
    }
    return;
  }

  const i64 sources = events.spikes.vectors * events.spikes.stride;
  const u32 shift = events.group_shift;
  const u32 group_stride = (gridDim.x - events.chunk_blocks) << shift;
  const auto distance_to = [&](u32 slot) {
    return (slot >> shift) * group_stride + (slot & ((1 << shift) - 1));
  };
  i64 first = (blockIdx.x - events.chunk_blocks) << shift;

  // With a thread for every source there is nothing to list, and latency is all that counts.
  if (sources <= distance_to(kThreads)) {
    const i64 source = first + distance_to(threadIdx.x);
    pool.deliver(source < sources ? run_of_source<Sum, Spike>(events, source) : Run<Sum>{}, settled,
                 visit);
    return;
  }

  for (u32 spikes_settled = 0; first < sources;
       first += distance_to(kThreads * kSourcesPerThread)) {
    Spike spikes[kSourcesPerThread];
#pragma unroll
    for (int k = 0; k < kSourcesPerThread; ++k) {
      const i64 source = first + distance_to(k * kThreads + threadIdx.x);
      spikes[k] = events.spikes.read<Spike>(source < sources, source);
    }
    u32 active = 0;
#pragma unroll
    for (int k = 0; k < kSourcesPerThread; ++k) active |= u32(spikes[k] != Spike()) << k;
    if (active != 0) {
      u16* slot = spiked + (atomicAdd(&spike_tally, __popc(active)) - spikes_settled);
      for (; active != 0; active &= active - 1)
        *slot++ = (__ffs(active) - 1) * kThreads + threadIdx.x;
    }
    __syncthreads();
    const u32 count = spike_tally - spikes_settled;
    spikes_settled += count;
    if (count == 0) __syncthreads();  // `deliver` has the barrier otherwise

    for (u32 done = 0; done < count; done += kThreads) {
      const u32 i = done + threadIdx.x;
      const auto run = i < count ? run_of_source<Sum, Spike>(events, first + distance_to(spiked[i]))
                                 : Run<Sum>{};
      pool.deliver(run, settled, visit);
    }
  }
}
