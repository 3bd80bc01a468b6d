#include "api/host_reader.h"

#include <cstdlib>
#include <string_view>

#include "api/registry.h"
#include "arch/cuda/device.h"

namespace softfuse {

HostReader::HostReader(Device device, const Context& context)
    : device_(device), stream_(context.stream) {}

bool HostReader::may_read() const {
  if constexpr (kWithCuda) {
    if (device_.kind == Device::Kind::kCuda) {
      const char* setting = std::getenv("SOFTFUSE_CHECK");
      if (setting == nullptr || std::string_view(setting) != "1") return false;
      const cuda::DeviceGuard guard(device_.index);
      return !cuda::is_capturing(stream_);
    }
  }
  return true;
}

std::byte* HostReader::bytes_on_host(std::byte* bytes, size_t count) {
  if constexpr (kWithCuda) {
    if (device_.kind == Device::Kind::kCuda) {
      const cuda::DeviceGuard guard(device_.index);
      return copies_.emplace_back(cuda::download(bytes, count, stream_)).data();
    }
  }
  return bytes;
}

}  // namespace softfuse
