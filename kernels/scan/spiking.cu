// A block takes one sample through all steps, and reads only the rows of the weights that spiked.
//
// It gives up if they are too many, or if a weight is not finite, so that zeros cannot be skipped.
// `dense` then does it all again.
#include "generated.cuh"
#include "scan/dense.cuh"

template <int Size, int Threads>
struct Sample : Scattered<(Size + Threads - 1) / Threads> {
  static constexpr int Width = (Size + Threads - 1) / Threads;
  static constexpr u32 kWarps = Threads / kWarp, kDepth = (Threads > 512 ? 8 : 16) / Width;

  struct alignas(8) Spike {
    u32 offset;  // of its row
    f32 size;
  };
  // For each product. Zeros follow the spikes, up to a whole number of `kDepth`.
  struct Lists {
    Spike spikes[kTransfers][Size + kDepth];
    u32 counts[kTransfers][kWarps];
  };
  struct Operand {
    const Spike* spikes;
    u32 count;
  };

  const Dense& p;
  Lists& lists;
  u32 counts[kTransfers];
  i64 allowance;

  __device__ static u32 column(u32 i) { return i * Threads + threadIdx.x; }

  __device__ __forceinline__ void send(u32 product, u32, Vector<f32, Width> values) {
    const u32 warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    u32 earlier[Width], count = 0;
    EACH_ELEMENT {
      const u32 fired = __ballot_sync(kAllLanes, this->exists(i) && values[i] != 0);
      earlier[i] = count + __popc(fired & ((1u << lane) - 1));
      count += __popc(fired);
    }
    if (lane == 0) lists.counts[product][warp] = count;
    __syncthreads();
    count = lane < kWarps ? lists.counts[product][lane] : 0;
    const u32 first = warp_total(lane < warp ? count : 0);
    counts[product] = count = warp_total(count);
    Spike* spikes = lists.spikes[product];
    EACH_ELEMENT if (this->exists(i) && values[i] != 0) {
      spikes[first + earlier[i]] = {column(i) * Size, values[i]};
    }
    if (threadIdx.x < kDepth) spikes[count + threadIdx.x] = {};
  }

  __device__ __forceinline__ Operand receive(u32 product, u32 step) {
    // Later on, giving up would waste more than it saves.
    allowance += i64(p.most_spikes) * (step < p.scan.steps / 4 ? 1 : 2) - counts[product];
    if (__syncthreads_or(allowance < 0)) {
      *p.is_crowded = 1;
      asm volatile("exit;");
    }
    return {lists.spikes[product], counts[product]};
  }

  __device__ __forceinline__ Vector<f32, Width> product(u32 product, Operand operand) const {
    Vector<f32, Width> sums = repeated<Width>(0.f);
#pragma unroll 1
    for (u32 first = 0; first < operand.count; first += kDepth) {
      f32 weights[kDepth][Width], sizes[kDepth];
#pragma unroll
      for (u32 k = 0; k < kDepth; ++k) {
        const Spike spike = operand.spikes[first + k];
        sizes[k] = spike.size;
        EACH_ELEMENT weights[k][i] =
            __ldg(p.matrices[product] + (spike.offset + min(column(i), Size - 1)));
      }
#pragma unroll
      for (u32 k = 0; k < kDepth; ++k)
        EACH_ELEMENT sums[i] = fmaf(sizes[k], weights[k][i], sums[i]);
    }
    return sums;
  }

 private:
  __device__ static u32 warp_total(u32 count) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(kAllLanes, count);
#else
    for (u32 apart = 1; apart < kWarp; apart *= 2)
      count += __shfl_xor_sync(kAllLanes, count, apart);
    return count;
#endif
  }
};

template <int Size, int Threads>
__global__ void __launch_bounds__(Threads) spiking(const __grid_constant__ Dense p) {
  using Own = Sample<Size, Threads>;
  constexpr int Width = Own::Width;
  __shared__ typename Own::Lists lists;
  f32 zero = 0;
  for (u32 product = 0; product < kTransfers; ++product) {
#pragma unroll 8
    for (u64 k = u64(blockIdx.x) * Threads + threadIdx.x; k < Size * Size;
         k += u64(gridDim.x) * Threads)
      zero += 0 * __ldg(p.matrices[product] + k);
  }
  // A burst may borrow from a sixteenth of the steps.
  Own own{
      {p.scan}, p, lists, {}, zero == 0 ? i64(p.most_spikes) * (p.scan.steps / 16) : -(1ll << 62)};
  EACH_ELEMENT own.places[i] =
      own.column(i) < Size ? blockIdx.x * Size + own.column(i) : Own::kNowhere;
  run<Width>(own, p.scan.steps);
}
