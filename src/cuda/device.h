// The CUDA runtime, for code that must compile without its headers.
#pragma once

#include <cstddef>
#include <vector>

namespace softfuse::cuda {

struct DeviceFacts {
  int major;
  int minor;
  int multiprocessors;
};

DeviceFacts facts_of(int device);

// Makes a device current for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_;
  int previous_ = 0;
};

void clear(std::byte* bytes, size_t count, void* stream);

bool is_capturing(void* stream);

// Waits for the stream.
std::vector<std::byte> download(const std::byte* bytes, size_t count, void* stream);

}  // namespace softfuse::cuda
