// The CUDA runtime, for code that must compile without its headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "arch/cuda/current_context.h"
#include "ops/architecture.h"

namespace softfuse::cuda {

// For tests, SOFTFUSE_CAPABILITY in the environment makes a device pass for an older one, such as
// "8.6". It then has that one's shared memory too.
Hardware hardware_of(int device);

// Makes a context of the device current, unless the caller's is one, such as a green context.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  uintptr_t previous_ = 0;  // A context of CUDA, or a device of HIP
  bool has_switched_ = false;
};

void run_rows(RowWork work, Device device, const Context& context);

bool is_capturing(Device device, void* stream);

// Waits for the stream.
std::vector<std::byte> download(const std::byte* bytes, size_t count, Device device, void* stream);

}  // namespace softfuse::cuda
