#include "arch/cuda/team.cuh"
#include "ops/merge/backward.h"

namespace softfuse {
namespace {

template <class Element, int kWidth>
__global__ void merge_kernel(const __grid_constant__ MergeProblem problem) {
  const int vecs = problem.dim / kWidth;
  cuda::for_each_item(problem.rows() * vecs, [&](int64_t item) {
    problem.merge<Element, kWidth>(item / vecs, static_cast<int>(item % vecs), 1);
  });
}

}  // namespace

void merge_on_gpu(const MergeProblem& problem, void* stream) {
  problem.with_vecs([&](auto element, auto width) {
    cuda::launch(merge_kernel<decltype(element), width()>,
                 cuda::Launch::over(problem.rows() * (problem.dim / width()), stream), problem);
  });
}

void run_on_gpu(const MergeBackward& kernel, void* stream) {
  cuda::launch_aux_kernel<cuda::RowTeam>(kernel, kernel.rows(), stream);
}

}  // namespace softfuse
