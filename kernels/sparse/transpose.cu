// Transposes a batch, where no other kernel does so on its way.
#include "overlap.cuh"
#include "sparse/sums.cuh"
#include "sparse/transpose.cuh"

using namespace layout::transpose;

struct TransposeAlone {
  SpikeBatch spikes;
  Gate gate;
  Transpose transpose;
};

template <class Sum>
__global__ void __launch_bounds__(kThreads) transpose(const TransposeAlone p) {
  let_next_kernel_start();
  if (p.gate.is_open<Sum>(p.spikes)) p.transpose.write<Sum>(p.spikes);
}
