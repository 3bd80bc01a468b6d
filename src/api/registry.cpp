#include "api/registry.h"

#include "arch/cuda/device.h"
#include "base/errors.h"

namespace softfuse {

const char* name(Backend backend) {
  if (backend == Backend::kCpu) return "cpu";
  return backend == Backend::kSm80 ? "sm80" : "sm90";
}

Hardware choose_backend(Device device, std::optional<Backend> forced) {
  require(forced <= Backend::kSm90, "backend is not one of cpu, sm80 and sm90");
  const bool on_cpu = device.kind == Device::Kind::kCpu;
  if (forced && (*forced == Backend::kCpu) != on_cpu) {
    reject("backend is \"", name(*forced), "\", which needs ", on_cpu ? "CUDA" : "CPU",
           " tensors; these are on ", device);
  }
  if (on_cpu) return {};

  if constexpr (kWithCuda) {
    const cuda::DeviceFacts facts = cuda::facts_of(device.index);
    if (facts.major < 8 || (forced == Backend::kSm90 && facts.major != 9)) {
      fail(device, " has compute capability ", facts.major, '.', facts.minor,
           facts.major < 8 ? "; the GPU kernels need 8.0 or later (A100, RTX 30 series)"
                           : R"(; backend "sm90" needs 9.0 (H100, H200))");
    }
    return {forced.value_or(facts.major == 9 ? Backend::kSm90 : Backend::kSm80), facts.sm_count,
            facts.shared};
  }
  fail("the tensors are on ", device,
       ", but this build has no CUDA kernels; build it again with nvcc on the PATH or under "
       "CUDA_HOME");
}

}  // namespace softfuse
