// A block takes some columns of a few samples through all steps, with their state in registers and
// its part of the weights in shared memory. The blocks of those samples are a group.
//
// A group exchanges the operand of a product through global memory, with no barrier: the last bit
// of each word says whether it is fresh. Two buffers alternate, and the bit flips at each use of
// one. A block reads from all others before it sends again, so none can be two exchanges ahead.
#include "scan/arrays.cuh"
#include "tensor/tf32.cuh"

using namespace layout::dense_scan;

struct Dense {
  Arrays scan;
  const f32* matrices[kMostProducts];
  u32* exchange;  // zeros at the start
  u32 products, width;
};

// A span is the rows of a matrix that a warp takes at once, four to each lane of a quad.
constexpr u32 kWarps = kThreads / kWarp, kSpan = 16;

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

template <int Columns, int Samples, bool IsExact, bool IsKept>
struct Share {
  static constexpr int Width = (Columns * Samples + kThreads - 1) / kThreads;
  // Of 16 columns, and of 8 samples, as the tensor cores take them.
  static constexpr u32 kTiles = Columns / 16, kEights = Samples / 8;
  using Sums = f32[kWarps][Samples][Columns + kPadding];
  using Fragment = Vector<f32, 4>;

  const Dense& p;
  Sums& sums;
  Fragment* kept;
  u32 blocks, group, first_column, spans;
  // The exchanges that earlier samples took.
  u32 first_sample, earlier;

  __device__ static u32 sample(u32 i) { return (i * kThreads + threadIdx.x) / Columns; }
  __device__ static u32 column(u32 i) { return (i * kThreads + threadIdx.x) % Columns; }

  __device__ u32 place(u32 i) const {
    return (first_sample + sample(i)) * p.width + first_column + column(i);
  }

  __device__ bool exists(u32 i) const {
    return sample(i) < Samples && first_column + column(i) < p.width && place(i) < p.scan.elements;
  }

  template <class T>
  __device__ Vector<T, Width> read(u32 array, u32 row) const {
    Vector<T, Width> own;
    EACH_ELEMENT own[i] = read_if(exists(i), p.scan.row<T>(array, row) + place(i));
    return own;
  }

  template <class T>
  __device__ Vector<T, Width> scalar(u32 array) const {
    return repeated<Width>(read_if(true, p.scan.row<T>(array, 0)));
  }

  template <class T>
  __device__ void write(u32 array, u32 row, Vector<T, Width> values) const {
    EACH_ELEMENT if (exists(i)) p.scan.row<T>(array, row)[place(i)] = values[i];
  }

  // A matrix has two fragments for each tile of each span. This gives a lane's part of one.
  __device__ Fragment weights(u32 product, u32 fragment) const {
    const u32 lane = threadIdx.x % kWarp;
    Fragment own;
#pragma unroll
    for (u32 k = 0; k < 4; ++k) {
      const u32 row = fragment / (2 * kTiles) * kSpan + lane % 4 * 4 + fragment % 2 * 2 + k / 2;
      const u32 column = first_column + fragment / 2 % kTiles * 16 + k % 2 * 8 + lane / 4;
      const f32* weight = p.matrices[product] + u64(row) * p.width + column;
      own[k] = read_if(row < p.width && column < p.width, weight);
    }
#pragma unroll
    for (u32 k = 0; k < 4; ++k) own[k] = IsExact ? own[k] : nearest_tf32(own[k]);
    return own;
  }

  __device__ Fragment& kept_weights(u32 product, u32 fragment) const {
    return kept[(product * spans * 2 * kTiles + fragment) * kWarp + threadIdx.x % kWarp];
  }

  __device__ u32* buffer(u32 product, u32 step, u32 sample) const {
    const u32 index = (group * p.products + product) * 2 + (earlier + step) % 2;
    return p.exchange + (u64(index) * Samples + sample) * (blocks * Columns);
  }

  __device__ u32 fresh_bit(u32 step) const { return ~(earlier + step) / 2 % 2; }

  __device__ void send(u32 product, u32 step, Vector<f32, Width> values) const {
    EACH_ELEMENT if (sample(i) < Samples) {
      const f32 value = !exists(i) ? 0 : IsExact ? values[i] : nearest_tf32(values[i]);
      write_fresh(buffer(product, step, sample(i)) + first_column + column(i),
                  (__float_as_uint(value) & ~1u) | fresh_bit(step));
    }
  }

  // Waits for a lane's words of every `kWarps`-th span from `first`.
  template <u32 Spans>
  __device__ void receive(Vector<u32, 4> (&words)[Spans][kEights], u32 product, u32 step,
                          u32 first) const {
    const u32 lane = threadIdx.x % kWarp, fresh = fresh_bit(step);
    for (u32 stale = 1; stale % 2;) {
#pragma unroll
      for (u32 k = 0; k < Spans * kEights; ++k) {
        const u32 span = first + k / kEights * kWarps, eight = k % kEights;
        const u32* own = buffer(product, step, 8 * eight + lane / 4) + span * kSpan + lane % 4 * 4;
        words[k / kEights][eight] = span < spans ? read_fresh(own) : repeated<4>(fresh);
      }
      stale = 0;
#pragma unroll
      for (u32 k = 0; k < 4 * Spans * kEights; ++k) {
        stale |= words[k / 4 / kEights][k / 4 % kEights][k % 4] ^ fresh;
      }
    }
    __syncwarp();
  }

  // With the operand that was sent for the product `sender`.
  __device__ Vector<f32, Width> product(u32 product, u32 sender, u32 step) const {
    constexpr u32 kSpans = kTiles > 4 ? 2 : 8 / kEights;
    const u32 warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    f32 own[kTiles][kEights][4] = {};
#pragma unroll 1
    for (u32 first = warp; first < spans; first += kSpans * kWarps) {
      Vector<u32, 4> words[kSpans][kEights];
      receive(words, sender, step, first);
#pragma unroll
      for (u32 k = 0; k < kSpans; ++k) {
        if (const u32 span = first + k * kWarps; span < spans) {
          add_span(own, product, span, words[k]);
        }
      }
    }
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

  __device__ void add_span(f32 (&own)[kTiles][kEights][4], u32 product, u32 span,
                           const Vector<u32, 4> (&words)[kEights]) const {
#pragma unroll
    for (u32 k = 0; k < 2 * kTiles; ++k) {
      const u32 half = k / kTiles, tile = k % kTiles, fragment = (span * kTiles + tile) * 2 + half;
      const Fragment a = IsKept ? kept_weights(product, fragment) : weights(product, fragment);
#pragma unroll
      for (u32 eight = 0; eight < kEights; ++eight) {
        const auto value = [&](u32 i) { return __uint_as_float(words[eight][2 * half + i] & ~1u); };
        const Vector<f32, 2> b{{value(0), value(1)}};
        IsExact ? multiply_f32(own[tile][eight], a, b) : multiply_tf32(own[tile][eight], a, b);
      }
    }
  }
};

// This defines `run`.
#include "generated.cuh"

template <int Columns, int Samples, bool IsExact, bool IsKept>
__global__ void __launch_bounds__(kThreads, 1) dense(const __grid_constant__ Dense p) {
  using Own = Share<Columns, Samples, IsExact, IsKept>;
  extern __shared__ __align__(16) u8 shared[];
  auto& sums = *reinterpret_cast<typename Own::Sums*>(shared);
  const u32 blocks = pieces(p.width, Columns), group = blockIdx.x / blocks;
  Own own{p, sums, reinterpret_cast<typename Own::Fragment*>(shared + sizeof(sums)), blocks, group,
          blockIdx.x % blocks * Columns, pieces(p.width, kSpan), group * Samples, 0};
  for (u32 product = 0; IsKept && product < p.products; ++product) {
    for (u32 k = threadIdx.x / kWarp; k < own.spans * 2 * Own::kTiles; k += kWarps) {
      own.kept_weights(product, k) = own.weights(product, k);
    }
  }
  __syncthreads();
  while (own.first_sample < p.scan.elements / p.width) {
    run<Own::Width>(own, p.scan.steps);
    own.first_sample += gridDim.x / blocks * Samples;
    own.earlier += p.scan.steps;
  }
}
