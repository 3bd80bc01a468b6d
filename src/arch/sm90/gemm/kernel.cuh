// A large GEMM on Hopper: a persistent kernel, with a cluster of two CTAs on each two SMs.
// docs/design/loss.md describes it.
//
//   config.h             tile shapes
//   shared_storage.cuh   the memory budget, and who fills and releases each pipeline
//   producer.cuh         two warps of the first warpgroup
//   consumer.cuh         the other two warpgroups
//   mainloop.cuh         their way through the stages
//
// An epilogue is passed by value, and whole warps call it with 16 rows of the result:
//   finish<Config>(tile::Accumulator& rows, GemmTile place, tile::Staging& staging) const
// Rows and columns past the extents come too.
#pragma once

#include "arch/cuda/launch.cuh"
#include "arch/sm90/gemm/consumer.cuh"
#include "arch/sm90/gemm/producer.cuh"

namespace softfuse::gemm {

inline constexpr int kThreads = 3 * ptx::kWarpgroupThreads;

template <class Config, class Epilogue>
__global__ __cluster_dims__(ptx::kPairCtas)
    __launch_bounds__(kThreads,
                      1) void gemm_kernel(const __grid_constant__ Params<Epilogue> params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(memory);
  if (threadIdx.x == 0) {
    shared.init_barriers();
    ptx::prefetch_tensormap(params.left.map);
    ptx::prefetch_tensormap(params.right.map);
  }
  ptx::cluster_sync();
  // In this order, so that a GEMM beside this one finds all earlier kernels finished.
  if (!params.queue.is_beside_previous) ptx::griddepcontrol_wait();
  ptx::launch_dependents();

  const int warp = ptx::warp();
  if (warp < ptx::kWarpgroupWarps) {
    ptx::setmaxnreg_dec<40>();
    if (warp == 0) Producer<Config, Epilogue>(params, shared).run();
    if (warp == 1 && ptx::rank_in_pair() == 0) schedule(params, shared);
  } else {
    ptx::setmaxnreg_inc<232>();
    Consumer<Config, Epilogue>(params, shared, warp - ptx::kWarpgroupWarps).run();
  }
  ptx::cluster_sync();
  // Whoever waits for this kernel has then waited for the one beside it too.
  ptx::griddepcontrol_wait();
}

template <class Config, class Epilogue>
void launch_config(const GemmShape& shape, const Matrix& left, const Matrix& right,
                   const Epilogue& epilogue, Queue queue) {
  const PairShape pair = best_pair(shape, Config::kColumns);
  queue.pairs = min(queue.pairs, ceil_div(shape.rows.limit, pair.rows()) * shape.splits *
                                     ceil_div(shape.columns, pair.columns(Config::kColumns)));
  const Params<Epilogue> params{cuda::make_matrix_map(left, kMTileRows),
                                cuda::make_matrix_map(right, Config::kRightBoxRows),
                                shape,
                                pair,
                                queue,
                                epilogue};
  constexpr int kSharedBytes = tile::shared_bytes_of<SharedStorage<Config>>();
  cuda::launch<gemm_kernel<Config, Epilogue>>(
      {queue.pairs * ptx::kPairCtas, kThreads, queue.stream, kSharedBytes}, params);
}

// A narrow result takes the tile width that wastes least. Its tiles are all alike, since they share
// their operands through L2 only while they keep in step.
template <class Element, KernelSchedule kSchedule, Along kLeft, Along kRight, class... Rest>
void launch_fitting(const GemmShape& shape, const Rest&... rest) {
  if constexpr (kSchedule == KernelSchedule::kCooperative) {
    const auto cost = [&](int width) { return cost_of(shape, best_pair(shape, width), width); };
    if (cost(192) < min(cost(224), cost(256))) {
      return launch_config<Config<Element, kSchedule, kLeft, kRight, 192>>(shape, rest...);
    }
    if (cost(224) < cost(256)) {
      return launch_config<Config<Element, kSchedule, kLeft, kRight, 224>>(shape, rest...);
    }
  }
  launch_config<Config<Element, kSchedule, kLeft, kRight>>(shape, rest...);
}

// Both operands have one format. Those in planes have a kernel schedule of their own.
template <KernelSchedule kSchedule, Along kLeft, Along kRight, class Epilogue>
void launch(const Matrix& left, const Matrix& right, const GemmShape& shape,
            const Epilogue& epilogue, const Queue& queue) {
  left.with_types([&](auto element, auto planes) {
    constexpr KernelSchedule kOwn = planes() > 1 ? KernelSchedule::kInPlanes : kSchedule;
    launch_fitting<decltype(element), kOwn, kLeft, kRight>(shape, left, right, epilogue, queue);
  });
}

}  // namespace softfuse::gemm
