// A thread takes its elements through all steps, with their state in registers.
#include "generated.cuh"
#include "scan/arrays.cuh"

using namespace layout::scan;

template <int Width>
struct Elements {
  const Arrays& p;
  u32 first;

  __device__ bool has(u32 array) const { return p.has(array); }
  __device__ static bool is_busy() { return true; }

  // Nothing writes it, so the read may pass the writes of earlier steps.
  template <class T>
  __device__ Vector<T, Width> read(u32 array, u32 row) const {
    constexpr int kAtOnce = sizeof(T) * Width > 16 ? Width / 2 : Width;
    const T* values = p.row<T>(array, row) + first;
    Vector<T, Width> own;
    EACH_ELEMENT own[i] =
        read_whole<Vector<T, kAtOnce>>(values + i / kAtOnce * kAtOnce)[i % kAtOnce];
    return own;
  }

  template <class T>
  __device__ void prefetch(u32 array, u32 row) const {
    // Four elements to a thread keep the memory busy as it is.
    if (Width < 4) prefetch_line(p.row<T>(array, row) + first);
  }

  template <class T>
  __device__ Vector<T, Width> scalar(u32 array) const {
    return repeated<Width>(read_if(true, p.row<T>(array, 0)));
  }

  template <class T>
  __device__ void write(u32 array, u32 row, Vector<T, Width> values) const {
    Vector<T, Width>::at(p.row<T>(array, row) + first) = values;
  }

  __device__ Vector<u32, Width> random(u32 stream, u32 step) const {
    const u32* key = p.row<u32>(0, 0);
    return random_words<Width>(u64(__ldg(key + 1)) << 32 | __ldg(key), stream, step, first);
  }
};

template <int Width>
__global__ void __launch_bounds__(kThreads) elementwise(const __grid_constant__ Arrays p) {
  const u32 first = (blockIdx.x * kThreads + threadIdx.x) * Width;
  Elements<Width> own{p, first};
  if (first < p.elements) run<Width>(own, p.steps);
}
