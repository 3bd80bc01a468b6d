// One block reads the real lengths, so a captured graph stays balanced when they change.
#include "attention/sm90/params.h"
#include "cuda/hw/barrier.cuh"
#include "cuda/launch.cuh"

namespace softfuse::sm90 {
namespace {

constexpr int kMostThreads = 1024;

struct ScheduleParams {
  Schedule schedule;
  Batch batch;
};

// Sequences go longest first, to within a factor of two. Their order inside a class is left to
// chance, which changes no result.
constexpr int kLengthClasses = hw::kWarpThreads;
SOFTFUSE_DEVICE int length_class(const Sequence& sequence) {
  return __clz(sequence.keys.size() | 1);
}

__global__ __launch_bounds__(kMostThreads) void schedule_kernel(
    const __grid_constant__ ScheduleParams params) {
  hw::let_next_kernel_start();
  const auto& [schedule, batch] = params;
  if (threadIdx.x == 0) schedule.header->next_ticket = schedule.workers;
  if (!batch.is_packed()) return;

  __shared__ int trusted_offsets;
  __shared__ int class_slots[kLengthClasses];
  if (threadIdx.x == 0) trusted_offsets = batch.size() + 1;
  if (threadIdx.x < kLengthClasses) class_slots[threadIdx.x] = 0;
  const auto for_each_index = [&](auto body) {
    __syncthreads();
    cuda::for_each_item(batch.size() + 1, body);
  };

  for_each_index([&](int index) {
    if (batch.queries.is_suspect(index)) atomicMin(&trusted_offsets, index);
  });
  for_each_index([&](int index) {
    const Sequence sequence = batch.packed_sequence(index, trusted_offsets);
    atomicAdd(&class_slots[length_class(sequence)], schedule.tiling.tiles_along(sequence));
  });

  __syncthreads();
  if (threadIdx.x == 0) {
    int total = 0;
    for (int& slots : class_slots) {
      const int first = total;
      total += slots;
      slots = first;
    }
    schedule.header->slot_count = total;
  }

  for_each_index([&](int index) {
    const Sequence sequence = batch.packed_sequence(index, trusted_offsets);
    const int tiles = schedule.tiling.tiles_along(sequence);
    const int first = atomicAdd(&class_slots[length_class(sequence)], tiles);
    for (int tile = 0; tile < tiles; ++tile) schedule.slots[first + tile] = {sequence, first};
  });
}

}  // namespace

void prepare_schedule(const Schedule& schedule, const Batch& batch, void* stream) {
  const int indices = batch.is_packed() ? lesser(batch.size() + 1, kMostThreads) : 1;
  cuda::launch(schedule_kernel, {1, round_up(indices, hw::kWarpThreads), stream},
               ScheduleParams{schedule, batch});
}

}  // namespace softfuse::sm90
