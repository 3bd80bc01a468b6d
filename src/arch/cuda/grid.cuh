// The shape of a launch, and the loop of a kernel that takes any grid.
#pragma once

#include "arch/cuda/sm_limit.h"
#include "base/portable.h"

namespace softfuse::cuda {

struct Launch {
  // For a kernel that loops over `items` with `for_each_item`.
  static Launch over(int64_t items, void* stream, bool uses_pdl) {
    constexpr int kThreads = 256;
    const int ctas = SmLimit::ctas(min<int64_t>(ceil_div<int64_t>(items, kThreads), 1 << 20));
    return {ctas, kThreads, stream, 0, 0, uses_pdl};
  }

  int ctas;
  int threads;
  void* stream;
  int shared_bytes = 0;
  int cluster_size = 0;  // 0 leaves it to the kernel.
  // Programmatic dependent launch: it starts once the previous kernel calls `launch_dependents`,
  // and must call `griddepcontrol_wait` before it reads what that one wrote.
  bool uses_pdl = true;
};

__device__ void for_each_item(int64_t items, auto body) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t item = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; item < items;
       item += stride) {
    body(item);
  }
}

}  // namespace softfuse::cuda
