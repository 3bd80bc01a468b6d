// The CUDA runtime, for code that must compile without its headers.
#pragma once

#include <cstddef>
#include <vector>

#include "math/view.h"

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

bool is_capturing(void* stream);

// Waits for the stream, and returns a view of a copy in `storage`.
View<1> download(View<1> values, int count, std::vector<std::byte>& storage, void* stream);

}  // namespace softfuse::cuda
