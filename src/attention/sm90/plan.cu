// The planner's team on a GPU: one block.
#include "attention/planner.h"
#include "attention/sm90/params.h"
#include "cuda/hw/barrier.cuh"
#include "cuda/hw/copy.cuh"
#include "cuda/launch.cuh"

namespace softfuse::sm90 {
namespace {

constexpr int kMostThreads = 512;
constexpr int kLeastThreads = kQueues * hw::kWarpThreads;

struct BlockTeam {
  template <class Body>
  SOFTFUSE_DEVICE static void for_each(int count, Body body) {
#pragma unroll 1
    for (unsigned index = threadIdx.x; index < static_cast<unsigned>(count); index += blockDim.x) {
      body(index);
    }
    __syncthreads();
  }

  SOFTFUSE_DEVICE static int size() { return blockDim.x; }

  SOFTFUSE_DEVICE static Load sum(Load load) {
    __shared__ alignas(Load) std::byte memory[kMostThreads / hw::kWarpThreads * sizeof(Load)];
    auto* const warp_loads = reinterpret_cast<Load*>(memory);
    for (int distance = 1; distance < hw::kWarpThreads; distance *= 2) {
      load += {__shfl_xor_sync(hw::kAllLanes, load.prefill_blocks, distance),
               __shfl_xor_sync(hw::kAllLanes, load.decode_blocks, distance),
               __shfl_xor_sync(hw::kAllLanes, load.decode_tiles, distance)};
    }
    if (hw::lane() == 0) warp_loads[threadIdx.x / hw::kWarpThreads] = load;
    __syncthreads();
    Load total;
#pragma unroll 1
    for (int warp = 0; warp < blockDim.x / hw::kWarpThreads; ++warp) total += warp_loads[warp];
    return total;
  }

  SOFTFUSE_DEVICE static int add(int& total, int value) { return atomicAdd(&total, value); }
  SOFTFUSE_DEVICE static void raise(int& most, int value) { atomicMax(&most, value); }

  // A warp for each queue, and a lane for each class.
  SOFTFUSE_DEVICE static void start_offsets(int (&counts)[kQueues][hw::kWarpThreads],
                                            int (&sums)[kQueues]) {
    for_each(kLeastThreads, [&](int thread) {
      int& count = counts[thread / hw::kWarpThreads][hw::lane()];
      int through = count;
      for (int distance = 1; distance < hw::kWarpThreads; distance *= 2) {
        const int before = __shfl_up_sync(hw::kAllLanes, through, distance);
        if (hw::lane() >= distance) through += before;
      }
      count = through - count;
      if (hw::lane() == hw::kWarpThreads - 1) sums[thread / hw::kWarpThreads] = through;
    });
  }
};

__global__ __launch_bounds__(kMostThreads) void plan_kernel(const __grid_constant__ Job job) {
  hw::let_next_kernel_start();
  __shared__ PlannerState state;
  if (threadIdx.x == 0) state = {};
  if (job.schedule.debug & 2) hw::warm(job);
  __syncthreads();
  hw::wait_for_previous_kernel();
  if (threadIdx.x == 0) TRACE(job, 0);
  if (!job.schedule.is_planned) {
    if (threadIdx.x == 0) job.schedule.plan->next_ticket = job.schedule.workers;
    return;
  }
  // The lengths then come from memory while the offsets do.
  const Batch& batch = job.problem.batch;
  if (batch.key_lengths && threadIdx.x < batch.size())
    hw::prefetch(batch.key_lengths.at(threadIdx.x));

  BlockTeam team;
  make_plan(team, state, job.schedule, job.problem);
  if (threadIdx.x == 0) TRACE(job, 1);
}

}  // namespace

void launch_plan(const Job& job, void* stream) {
  const int sequences = job.schedule.is_planned ? job.problem.batch.size() + 1 : 0;
  const int threads = round_up(clamped(sequences, kLeastThreads, kMostThreads), hw::kWarpThreads);
  cuda::launch(plan_kernel,
               {.blocks = 1, .threads = threads, .stream = stream, .overlaps_previous = true}, job);
}

}  // namespace softfuse::sm90
