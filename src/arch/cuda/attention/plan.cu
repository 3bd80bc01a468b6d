// The planner's thread group on a GPU: one CTA.
#include "arch/cuda/attention/params.h"
#include "arch/cuda/launch.cuh"
#include "arch/cuda/ptx/barrier.cuh"
#include "ops/attention/schedule/planner.h"

namespace softfuse::cuda {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kMinThreads = kQueues * ptx::kWarpThreads;  // Also a whole wave on AMD's GPUs

struct CtaThreads {
  SOFTFUSE_DEVICE static void for_each(int count, auto body) {
#pragma unroll 1
    for (unsigned index = threadIdx.x; index < static_cast<unsigned>(count); index += blockDim.x) {
      body(index);
    }
    __syncthreads();
  }

  SOFTFUSE_DEVICE static int size() { return blockDim.x; }

  SOFTFUSE_DEVICE static Load sum(Load load) {
    __shared__ __align__(alignof(Load))
        std::byte memory[kMaxThreads / ptx::kWarpThreads * sizeof(Load)];
    auto* const warp_loads = reinterpret_cast<Load*>(memory);
    for (int distance = 1; distance < ptx::kWarpThreads; distance *= 2) {
      load += {__shfl_xor_sync(ptx::kAllLanes, load.prefill_blocks, distance),
               __shfl_xor_sync(ptx::kAllLanes, load.decode_blocks, distance),
               __shfl_xor_sync(ptx::kAllLanes, load.prefill_tiles, distance),
               __shfl_xor_sync(ptx::kAllLanes, load.decode_tiles, distance)};
    }
    if (ptx::lane() == 0) warp_loads[threadIdx.x / ptx::kWarpThreads] = load;
    __syncthreads();
    Load total;
#pragma unroll 1
    for (int warp = 0; warp < blockDim.x / ptx::kWarpThreads; ++warp) total += warp_loads[warp];
    return total;
  }

  SOFTFUSE_DEVICE static int add(int& total, int value) { return atomicAdd(&total, value); }
  SOFTFUSE_DEVICE static void raise(int& most, int value) { atomicMax(&most, value); }

  // A warp for each queue, and a lane for each class.
  SOFTFUSE_DEVICE static void start_offsets(int (&counts)[kQueues][ptx::kWarpThreads],
                                            int (&sums)[kQueues]) {
    for_each(kMinThreads, [&](int thread) {
      int& count = counts[thread / ptx::kWarpThreads][ptx::lane()];
      int through = count;
      for (int distance = 1; distance < ptx::kWarpThreads; distance *= 2) {
        const int before = __shfl_up_sync(ptx::kAllLanes, through, distance);
        if (ptx::lane() >= distance) through += before;
      }
      count = through - count;
      if (ptx::lane() == ptx::kWarpThreads - 1) sums[thread / ptx::kWarpThreads] = through;
    });
  }
};

// The words of an index as they are loaded. Widening them would wait for the load at once.
struct alignas(int64_t) IndexWords {
  bool operator==(const IndexWords&) const = default;

  int low;
  int high;
};

// This thread's element of an index tensor, as it was when the kernel started.
class EarlyIndex {
 public:
  // Points `view` at the CTA's copy.
  SOFTFUSE_DEVICE EarlyIndex(View<1>& view, int count, IndexWords* copy)
      : words_(view && threadIdx.x < count ? &view.element<int>(threadIdx.x) : nullptr),
        is_wide_(view.dtype == DType::kInt64),
        early_(read()) {
    copy[threadIdx.x] = early_;
    if (view) view = {reinterpret_cast<std::byte*>(copy), {sizeof(IndexWords)}, view.dtype};
  }

  SOFTFUSE_DEVICE IndexWords early() const { return early_; }
  SOFTFUSE_DEVICE IndexWords read() const {
    return {words_ != nullptr ? words_[0] : 0, words_ != nullptr && is_wide_ ? words_[1] : 0};
  }

 private:
  const volatile int* words_;
  bool is_wide_;
  IndexWords early_;
};

// The previous kernel is usually the cache write, and has no business with the lengths. So this one
// counts while that one still runs, and counts again only if the lengths have changed after all.
__global__ __launch_bounds__(kMaxThreads) void plan_kernel(
    const __grid_constant__ CommonParams params) {
  ptx::launch_dependents();
  if (!params.schedule.is_planned()) {
    ptx::griddepcontrol_wait();
    if (threadIdx.x == 0) params.schedule.plan->work_counter = 0;
    return;
  }

  __shared__ PlannerState state;
  __shared__ IndexWords copies[2][kMaxThreads];
  Planner<CtaThreads> planner(state, params.schedule, params.problem);
  Batch batch = params.problem.batch;
  const bool is_paged = static_cast<bool>(batch.key_lengths);
  View<1> keys_view = is_paged ? batch.key_lengths : batch.keys.values;
  const EarlyIndex queries(batch.queries.values, batch.size() + 1, copies[0]);
  const EarlyIndex keys(keys_view, batch.size() + (is_paged && !batch.has_key_offsets ? 0 : 1),
                        copies[1]);
  batch.key_lengths = is_paged ? keys_view : View<1>{};
  batch.keys.values = is_paged ? View<1>{} : keys_view;

  for (bool is_early = planner.keeps_its_sequence();; is_early = false) {
    if (!is_early) {
      ptx::griddepcontrol_wait();
      batch = params.problem.batch;
    }
    planner.count(batch);
    ptx::griddepcontrol_wait();
    // These loads are under way while the plan is written.
    const IndexWords queries_now = queries.read();
    const IndexWords keys_now = keys.read();
    planner.write();
    const bool has_changed = queries_now != queries.early() || keys_now != keys.early();
    if (!is_early || __syncthreads_or(has_changed) == 0) break;
  }
}

}  // namespace

void launch_plan(const CommonParams& params, void* stream) {
  const int sequences = params.schedule.is_planned() ? params.problem.batch.size() + 1 : 0;
  const int threads = round_up(clamp(sequences, kMinThreads, kMaxThreads), kMinThreads);
  cuda::launch<plan_kernel>({1, threads, stream}, params);
}

}  // namespace softfuse::cuda
