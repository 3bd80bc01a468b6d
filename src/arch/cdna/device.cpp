// arch/cuda/device.h on the HIP runtime.
#include "arch/cuda/device.h"

#include <hip/hip_runtime_api.h>

#include <map>
#include <mutex>

#include "arch/cdna/built_gpus.h"
#include "arch/cdna/launch.h"

namespace softfuse::cuda {
namespace {

void check(hipError_t status, const char* action) {
  if (status == hipSuccess) return;
  static_cast<void>(hipGetLastError());
  fail("HIP could not ", action, ": ", hipGetErrorString(status));
}

Hardware query(int device) {
  hipDeviceProp_t card{};
  check(hipGetDeviceProperties(&card, device), "query the device");
  cdna::check_is_built_for(Device::cuda(device), card.name, card.gcnArchName, SOFTFUSE_GPUS);
  const auto lds_bytes = static_cast<int>(card.sharedMemPerBlock);
  return {Device::cuda(device),
          card.major,
          card.minor,
          card.multiProcessorCount,
          {lds_bytes, lds_bytes}};
}

}  // namespace

// A negative index names no card. It stands for an MI300X, for calls that are only explained.
Hardware hardware_of(int device) {
  if (device < 0) return {Device::cuda(device), 9, 4, 304, {64 << 10, 64 << 10}};
  // The query is slow.
  static std::mutex mutex;
  static std::map<int, Hardware> cards;
  const std::scoped_lock lock(mutex);
  if (!cards.contains(device)) cards.emplace(device, query(device));
  return cards[device];
}

DeviceGuard::DeviceGuard(int device) {
  if (device < 0) return;
  int current = 0;
  check(hipGetDevice(&current), "read the current device");
  if (current == device) return;
  check(hipSetDevice(device), "select the tensors' device");
  previous_ = current;
  has_switched_ = true;
}

DeviceGuard::~DeviceGuard() {
  if (has_switched_) static_cast<void>(hipSetDevice(static_cast<int>(previous_)));
}

bool is_capturing(Device device, void* stream) {
  const DeviceGuard guard(device.index);
  hipStreamCaptureStatus status{};
  check(hipStreamIsCapturing(static_cast<hipStream_t>(stream), &status), "query the stream");
  return status != hipStreamCaptureStatusNone;
}

std::vector<std::byte> download(const std::byte* bytes, size_t count, Device device, void* stream) {
  const DeviceGuard guard(device.index);
  std::vector<std::byte> copy(count);
  auto* const queue = static_cast<hipStream_t>(stream);
  check(hipMemcpyAsync(copy.data(), bytes, count, hipMemcpyDeviceToHost, queue),
        "copy indices to the host");
  check(hipStreamSynchronize(queue), "finish the stream's work");
  return copy;
}

}  // namespace softfuse::cuda

void softfuse::cdna::launch_kernel(const void* kernel, const void* argument, Grid grid,
                                   void* stream) {
  void* arguments[] = {const_cast<void*>(argument)};
  cuda::check(hipLaunchKernel(kernel, dim3(grid.workgroups), dim3(grid.work_items), arguments,
                              grid.lds_bytes, static_cast<hipStream_t>(stream)),
              "launch a kernel");
}
