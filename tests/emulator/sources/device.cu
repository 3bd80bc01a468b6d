// Takes the place of src/arch/cuda/device.cpp.
#include "arch/cuda/device.h"

#include "machine/gpu.h"

namespace softfuse::cuda {

Hardware hardware_of(int /*device*/) { return emulator::gpu_hardware(); }

bool supports_pdl() { return false; }

DeviceGuard::DeviceGuard(int /*device*/) {}

DeviceGuard::~DeviceGuard() = default;

uint64_t current_context_id() { return 0; }

bool is_capturing(Device /*device*/, void* /*stream*/) { return false; }

std::vector<std::byte> download(const std::byte* bytes, size_t count, Device /*device*/,
                                void* /*stream*/) {
  return {bytes, bytes + count};
}

}  // namespace softfuse::cuda
