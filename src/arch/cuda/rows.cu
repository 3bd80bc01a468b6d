// The operators that make one pass over rows, on any NVIDIA GPU.
#include "arch/cuda/device.h"
#include "arch/cuda/team.cuh"
#include "ops/attention/dequantise.h"
#include "ops/attention/mask/packing.h"
#include "ops/kv_cache/key_indices.h"
#include "ops/kv_cache/quantise.h"
#include "ops/kv_cache/uniform_step.h"
#include "ops/kv_cache/write_problem.h"
#include "ops/merge/kernels.h"

namespace softfuse::cuda {
namespace {

template <class Element, class Stored, int kWidth>
__global__ void write_cache_kernel(const __grid_constant__ WriteProblem problem) {
  // Lets the attention that follows make its plan meanwhile.
  ptx::launch_dependents();
  const int vecs = problem.widest() / kWidth;
  for_each_item(problem.rows() * vecs, [&](int64_t item) {
    problem.write<Element, Stored, kWidth>(item / vecs, static_cast<int>(item % vecs), 1);
  });
}

void run(const WriteProblem& problem, void* stream) {
  problem.with_vecs([&](auto element, auto stored, auto width) {
    launch<write_cache_kernel<decltype(element), decltype(stored), width()>>(
        Launch::over(problem.rows() * (problem.widest() / width()), stream, false), problem);
  });
}

void run(const ResolveKeyIndices& kernel, void* stream) {
  launch_aux_kernel<Warp>(kernel, kernel.items(), stream);
}

void run(const auto& kernel, void* stream) {
  launch_aux_kernel<RowTeam>(kernel, kernel.items(), stream);
}

}  // namespace

void run_rows(RowWork work, Device device, const Context& context) {
  const DeviceGuard guard(device.index);
  std::visit([&](const auto* chosen) { run(*chosen, context.stream); }, work);
}

}  // namespace softfuse::cuda
