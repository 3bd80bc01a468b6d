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

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

View<1> download(View<1> values, int count, std::vector<std::byte>& storage, void* stream) {
  const size_t element_bytes = size_of(values.dtype);
  const int64_t stride = values.stride_bytes[0];
  const size_t distinct = stride == 0 ? 1 : count;
  storage.resize(distinct * element_bytes);
  auto* const queue = static_cast<cudaStream_t>(stream);
  check(cudaMemcpy2DAsync(storage.data(), element_bytes,
                          stride < 0 ? values.at(count - 1) : values.data,
                          stride == 0 ? element_bytes : std::abs(stride), element_bytes, distinct,
                          cudaMemcpyDeviceToHost, queue),
        "copy indices to the host");
  check(cudaStreamSynchronize(queue), "finish the stream's work");
  values.data = storage.data() + (stride < 0 ? storage.size() - element_bytes : 0);
  values.stride_bytes[0] = clamped<int64_t>(stride, -1, 1) * static_cast<int64_t>(element_bytes);
  return values;
}

}  // namespace softfuse::cuda
