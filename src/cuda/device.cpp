#include "cuda/device.h"

#include <cuda_runtime_api.h>

#include "cuda/status.h"

namespace softfuse::cuda {

DeviceFacts facts_of(int device) {
  const auto attribute = [device](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device), "query the device");
    return value;
  };
  return {attribute(cudaDevAttrComputeCapabilityMajor),
          attribute(cudaDevAttrComputeCapabilityMinor), attribute(cudaDevAttrMultiProcessorCount)};
}

// The device is set even if it is the current one: on a new thread, that is what binds its context
// for the driver calls that encode tensor maps.
DeviceGuard::DeviceGuard(int device) : device_(device) {
  check(cudaGetDevice(&previous_), "read the current device");
  check(cudaSetDevice(device), "select the tensors' device");
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

void clear(std::byte* bytes, size_t count, void* stream) {
  check(cudaMemsetAsync(bytes, 0, count, static_cast<cudaStream_t>(stream)), "clear memory");
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

std::vector<std::byte> download(const std::byte* bytes, size_t count, void* stream) {
  std::vector<std::byte> copy(count);
  auto* const queue = static_cast<cudaStream_t>(stream);
  check(cudaMemcpyAsync(copy.data(), bytes, count, cudaMemcpyDeviceToHost, queue),
        "copy indices to the host");
  check(cudaStreamSynchronize(queue), "finish the stream's work");
  return copy;
}

}  // namespace softfuse::cuda
