// A block takes some columns of a few samples through all steps, with their state in registers and
// its part of the weights as near as it fits. The blocks of those samples are a group.
//
// A group exchanges the operand of a product through global memory, with no barrier: the last bit
// of each word says whether it is fresh. Two buffers alternate, and the bit flips at each use of
// one. A block reads from all others before it sends again, so none can be two exchanges ahead.
#include "generated.cuh"
#include "scan/dense.cuh"
#include "tensor/tf32.cuh"

// A span is the rows of a matrix that a warp takes at once, four to each lane of a quad.
constexpr u32 kWarps = kThreads / kWarp;

__device__ inline Vector<u32, 4> read_fresh(const u32* address) {
  Vector<u32, 4> words;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address)
               : "memory");
  return words;
}

__device__ inline void write_fresh(u32* address, u32 word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

// `Home` is where the weights stay.
template <int Size, int Columns, int Samples, int Home>
struct Share : Scattered<(Columns * Samples + kThreads - 1) / kThreads> {
  static constexpr int Width = (Columns * Samples + kThreads - 1) / kThreads;
  // Of 16 columns, and of 8 samples, as the tensor cores take them.
  static constexpr u32 kTiles = Columns / 16, kEights = Samples / 8;
  static constexpr u32 kBlocks = (Size + Columns - 1) / Columns,
                       kSpans = (Size + kSpan - 1) / kSpan;
  static constexpr u32 kOwnSpans = (kSpans + kWarps - 1) / kWarps;
  // A sample's words in a buffer, and a group's in all.
  static constexpr u32 kStride = kBlocks * Columns, kExchanged = 2 * kTransfers * Samples * kStride;
  using Sums = f32[kWarps][Samples][Columns + kPadding];
  using Fragment = Vector<f32, 4>;
  // A lane's words of every `kWarps`-th span.
  struct Operand {
    Vector<u32, 4> words[kOwnSpans][kEights];
  };

  const Dense& p;
  Sums& sums;
  u32* exchange;
  Fragment* shared_weights;
  u32 first_column;
  u32 earlier;  // the exchanges that earlier samples took
  Fragment held_weights[Home == kInRegisters ? kTransfers * kOwnSpans * 2 * kTiles : 1];

  __device__ static u32 sample(u32 i) { return (i * kThreads + threadIdx.x) / Columns; }
  __device__ static u32 column(u32 i) { return (i * kThreads + threadIdx.x) % Columns; }
  __device__ static u32 span(u32 k) { return k * kWarps + threadIdx.x / kWarp; }
  __device__ static bool has_span(u32 k) { return (k + 1) * kWarps <= kSpans || span(k) < kSpans; }

  __device__ void start(u32 first_sample) {
    EACH_ELEMENT {
      const u32 place = (first_sample + sample(i)) * Size + first_column + column(i);
      const bool exists = sample(i) < Samples && first_column + column(i) < Size;
      this->places[i] = exists && place < p.scan.elements ? place : this->kNowhere;
    }
  }

  // A span has two fragments for each tile. This gives a lane's part of one.
  __device__ Fragment stored_weights(u32 product, u32 k, u32 fragment) const {
    const u32 lane = threadIdx.x % kWarp;
    Fragment own;
#pragma unroll
    for (u32 part = 0; part < 4; ++part) {
      const u32 row = span(k) * kSpan + lane % 4 * 4 + fragment / kTiles * 2 + part / 2;
      const u32 column = first_column + fragment % kTiles * 16 + part % 2 * 8 + lane / 4;
      own[part] = read_if(row < Size && column < Size, p.matrices[product] + row * Size + column);
    }
#pragma unroll
    for (u32 part = 0; part < 4; ++part) own[part] = kIsExact ? own[part] : nearest_tf32(own[part]);
    return own;
  }

  __device__ __forceinline__ Fragment& kept_weights(u32 product, u32 k, u32 fragment) {
    if (Home == kInRegisters)
      return held_weights[(product * kOwnSpans + k) * 2 * kTiles + fragment];
    const u32 number = (product * kSpans + span(k)) * 2 * kTiles + fragment;
    return shared_weights[number * kWarp + threadIdx.x % kWarp];
  }

  __device__ __forceinline__ void keep_weights() {
#pragma unroll(Home == kInRegisters ? kTransfers * kOwnSpans : 1)
    for (u32 k = 0; k < kTransfers * kOwnSpans; ++k) {
#pragma unroll
      for (u32 fragment = 0; fragment < 2 * kTiles; ++fragment) {
        if (Home == kInRegisters || has_span(k % kOwnSpans))
          kept_weights(k / kOwnSpans, k % kOwnSpans, fragment) =
              stored_weights(k / kOwnSpans, k % kOwnSpans, fragment);
      }
    }
  }

  __device__ u32* buffer(u32 product, u32 step, u32 sample) const {
    return exchange + ((product * 2 + (earlier + step) % 2) * Samples + sample) * kStride;
  }

  __device__ u32 fresh_bit(u32 step) const { return ~(earlier + step) / 2 % 2; }

  __device__ __forceinline__ void send(u32 product, u32 step, Vector<f32, Width> values) const {
    EACH_ELEMENT if (sample(i) < Samples) {
      const f32 value = !this->exists(i) ? 0 : kIsExact ? values[i] : nearest_tf32(values[i]);
      write_fresh(buffer(product, step, sample(i)) + first_column + column(i),
                  (__float_as_uint(value) & ~1u) | fresh_bit(step));
    }
  }

  __device__ __forceinline__ Operand receive(u32 product, u32 step) const {
    const u32 lane = threadIdx.x % kWarp, fresh = fresh_bit(step);
    const u32* own = buffer(product, step, lane / 4) + lane % 4 * 4;
    Operand operand;
    for (u32 stale = 1; stale % 2;) {
#pragma unroll
      for (u32 k = 0; k < kOwnSpans * kEights; ++k) {
        const u32* words = own + k % kEights * 8 * kStride + span(k / kEights) * kSpan;
        operand.words[k / kEights][k % kEights] =
            has_span(k / kEights) ? read_fresh(words) : repeated<4>(fresh);
      }
      stale = 0;
#pragma unroll
      for (u32 k = 0; k < 4 * kOwnSpans * kEights; ++k)
        stale |= operand.words[k / 4 / kEights][k / 4 % kEights][k % 4] ^ fresh;
    }
    __syncwarp();
    return operand;
  }

  __device__ __forceinline__ Vector<f32, Width> product(u32 product, const Operand& operand) {
    const u32 warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    f32 own[kTiles][kEights][4] = {};
#pragma unroll
    for (u32 k = 0; k < kOwnSpans; ++k)
      if (has_span(k)) add_span(own, product, k, operand.words[k]);
    __syncthreads();
#pragma unroll
    for (u32 k = 0; k < 4 * kTiles * kEights; ++k) {
      const u32 tile = k / 4 / kEights, eight = k / 4 % kEights;
      sums[warp][8 * eight + lane % 4 * 2 + k % 2][16 * tile + k / 2 % 2 * 8 + lane / 4] =
          own[tile][eight][k % 4];
    }
    __syncthreads();
    Vector<f32, Width> results = repeated<Width>(0.f);
#pragma unroll
    for (u32 k = 0; k < kWarps; ++k) {
      EACH_ELEMENT results[i] += sums[k][sample(i) % Samples][column(i)];
    }
    return results;
  }

  __device__ __forceinline__ void add_span(f32 (&own)[kTiles][kEights][4], u32 product, u32 k,
                                           const Vector<u32, 4> (&words)[kEights]) {
#pragma unroll
    for (u32 fragment = 0; fragment < 2 * kTiles; ++fragment) {
      const u32 half = fragment / kTiles, tile = fragment % kTiles;
      const Fragment a = Home == kInGlobalMemory ? stored_weights(product, k, fragment)
                                                 : kept_weights(product, k, fragment);
#pragma unroll
      for (u32 eight = 0; eight < kEights; ++eight) {
        const auto value = [&](u32 i) { return __uint_as_float(words[eight][2 * half + i] & ~1u); };
        const Vector<f32, 2> b{{value(0), value(1)}};
        kIsExact ? multiply_f32(own[tile][eight], a, b) : multiply_tf32(own[tile][eight], a, b);
      }
    }
  }
};

template <int Size, int Columns, int Samples, int Home>
__global__ void __launch_bounds__(kThreads, 1) dense(const __grid_constant__ Dense p) {
  using Own = Share<Size, Columns, Samples, Home>;
  if (p.is_crowded && !*p.is_crowded) return;
  extern __shared__ __align__(16) u8 shared[];
  auto& sums = *reinterpret_cast<typename Own::Sums*>(shared);
  const u32 group = blockIdx.x / Own::kBlocks;
  Own own{{p.scan},
          p,
          sums,
          p.exchange + group * Own::kExchanged,
          reinterpret_cast<typename Own::Fragment*>(shared + sizeof(sums)),
          blockIdx.x % Own::kBlocks * Columns};
  if constexpr (Home != kInGlobalMemory) own.keep_weights();
  __syncthreads();
  for (u32 first = group * Samples; first < p.scan.elements / Size;
       first += gridDim.x / Own::kBlocks * Samples) {
    own.start(first);
    run<Own::Width>(own, p.scan.steps);
    own.earlier += p.scan.steps;
  }
}
