// Attention forward on Hopper: a persistent kernel with one block on each multiprocessor.
//
//   config.h             tile shapes and stage counts
//   shared_storage.cuh   the memory budget, and who fills and releases each ring
//   loader.cuh           warp 0 of the producer warpgroup
//   scheduler.cuh        its warp 1
//   consumer.cuh         the other two or three warpgroups
//
// The build compiles this file once for each shape in the table, as SOFTFUSE_SHAPE.
#include "attention/sm90/consumer.cuh"
#include "attention/sm90/loader.cuh"
#include "attention/sm90/scheduler.cuh"
#include "cuda/launch.cuh"

namespace softfuse::sm90 {
namespace {

template <class Config>
__global__ __launch_bounds__(Config::kThreads, 1) void attention_forward(
    const __grid_constant__ ForwardParams params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(memory);
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();

  const int warp = hw::warp();
  if (warp < hw::kWarpgroupWarps) {
    hw::shrink_registers<Config::kProducerRegisters>();
    if (warp == 0) Loader<Config>(params, shared).run();
    if (warp == 1 && hw::elect_lane()) run_scheduler(params, shared);
  } else {
    hw::grow_registers<Config::kConsumerRegisters>();
    Consumer<Config>(params, shared, warp - hw::kWarpgroupWarps).run();
  }
}

template <class Config>
void launch_config(const ForwardParams& params, void* stream) {
  static_assert(sizeof(SharedStorage<Config>) <= 227 * 1024, "a block's limit on Hopper");
  cuda::launch(attention_forward<Config>,
               {.blocks = params.schedule.workers,
                .threads = Config::kThreads,
                .stream = stream,
                .shared_bytes = sizeof(SharedStorage<Config>),
                .overlaps_previous = params.schedule.header != nullptr},
               params);
}

template <class Element, int kShape>
void launch_element(const ForwardParams& params, void* stream) {
  switch (scores_of(params.problem.rule)) {
    case Scores::kPlain:
      return launch_config<ForwardConfig<Element, kShape, Scores::kPlain>>(params, stream);
    case Scores::kModified:
      return launch_config<ForwardConfig<Element, kShape, Scores::kModified>>(params, stream);
    case Scores::kBiased:
      return launch_config<ForwardConfig<Element, kShape, Scores::kBiased>>(params, stream);
  }
}

}  // namespace

template <int kShape>
void launch_forward(const ForwardParams& params, void* stream) {
  if (params.problem.q.dtype == DType::kBFloat16) {
    launch_element<BFloat16, kShape>(params, stream);
  } else {
    launch_element<Float16, kShape>(params, stream);
  }
}

template void launch_forward<SOFTFUSE_SHAPE>(const ForwardParams&, void*);

}  // namespace softfuse::sm90
