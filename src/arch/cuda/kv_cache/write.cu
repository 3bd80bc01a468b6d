#include "arch/cuda/launch.cuh"
#include "arch/cuda/ptx/barrier.cuh"
#include "ops/kv_cache/write_problem.h"

namespace softfuse {
namespace {

template <class Element, class Stored, int kWidth>
__global__ void write_cache_kernel(const __grid_constant__ WriteProblem problem) {
  // Lets the attention that follows make its plan meanwhile.
  ptx::launch_dependents();
  const int vecs = problem.widest() / kWidth;
  cuda::for_each_item(problem.rows() * vecs, [&](int64_t item) {
    problem.write<Element, Stored, kWidth>(item / vecs, static_cast<int>(item % vecs), 1);
  });
}

}  // namespace

void write_on_gpu(const WriteProblem& problem, void* stream) {
  problem.with_vecs([&](auto element, auto stored, auto width) {
    cuda::launch(write_cache_kernel<decltype(element), decltype(stored), width()>,
                 cuda::Launch::over(problem.rows() * (problem.widest() / width()), stream),
                 problem);
  });
}

}  // namespace softfuse
