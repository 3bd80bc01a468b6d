#include <map>

#include "arch/cuda/device.h"
#include "arch/cuda/launch.cuh"
#include "arch/sm90/attention_wide/cluster_shape.h"

namespace softfuse::sm90::wide {
namespace {

// Like every wide kernel, it has an SM to itself.
constexpr int kSharedBytes = 200 * 1024;
__global__ void stand_in() {}

}  // namespace

int count_clusters(int size, Device device) {
  if (device.index < 0) return cuda::hardware_of(device.index).sm_count / size;
  // Asking is slow.
  thread_local std::map<std::pair<uint64_t, int>, int> known;
  const cuda::DeviceGuard guard(device.index);
  int& count = known[{cuda::current_context_id(), size}];
  if (count > 0) return count;
  const auto ask = [&](auto* config) {
    return cudaOccupancyMaxActiveClusters(&count, stand_in, config);
  };
  cuda::check(cuda::with_config<stand_in>({size, 32, nullptr, kSharedBytes, size, false}, ask),
              "count the clusters that fit");
  return count;
}

}  // namespace softfuse::sm90::wide
