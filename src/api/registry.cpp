#include "api/registry.h"

#include <array>

#include "arch/cpu/architecture.h"
#ifdef SOFTFUSE_WITH_HIP
#include "arch/cdna/architecture.h"
#elif SOFTFUSE_WITH_CUDA
#include "arch/sm80/architecture.h"
#endif
#ifdef SOFTFUSE_WITH_SM90
#include "arch/sm90/architecture.h"
#endif

namespace softfuse {
namespace {

// The fastest first.
constexpr std::array kArchitectures = {
#ifdef SOFTFUSE_WITH_SM90
    &sm90::kArchitecture,
#endif
#ifdef SOFTFUSE_WITH_HIP
    &cdna::kArchitecture,
#elif SOFTFUSE_WITH_CUDA
    &sm80::kArchitecture,
#endif
    &cpu::kArchitecture,
};

Hardware hardware_of(Device device) {
  if (device.kind == Device::Kind::kCpu) return cpu::hardware_with(cpu::best_isa());
#if SOFTFUSE_WITH_CUDA
  return cuda::hardware_of(device.index);
#else
  fail("the tensors are on ", device,
       ", but this build has no CUDA kernels; build it again with nvcc on the PATH or under "
       "CUDA_HOME, or with SOFTFUSE_HIP for AMD's GPUs");
#endif
}

bool runs_on(const Architecture& architecture, const Hardware& hardware) {
  return architecture.oldest_major <= hardware.major && hardware.major <= architecture.newest_major;
}

}  // namespace

const char* name(Backend backend) {
  if (backend == Backend::kCpu) return "cpu";
  if (backend == Backend::kCdna) return "cdna";
  return backend == Backend::kSm80 ? "sm80" : "sm90";
}

std::span<const Architecture* const> Target::architectures() { return kArchitectures; }

Target::Target(Device device, std::optional<Backend> forced) : forced_(forced) {
  require(forced <= Backend::kCdna, "backend is not one of cpu, sm80, sm90 and cdna");
  if (device.index < 0) {
    require(forced.has_value(), "the tensors are on the meta device, so backend must be named");
    if (forced == Backend::kCpu) device = Device::cpu();
  }
  const bool on_cpu = device.kind == Device::Kind::kCpu;
  if (forced && (*forced == Backend::kCpu) != on_cpu) {
    reject("backend is \"", name(*forced), "\", which needs ", on_cpu ? "CUDA" : "CPU",
           " tensors; these are on ", device);
  }
  hardware_ = hardware_of(device);
  const char* needs = "";
  for (const Architecture* architecture : kArchitectures) {
    if (architecture->device != device.kind || (forced && forced != architecture->backend))
      continue;
    best_ = architecture;
    if (runs_on(*architecture, hardware_)) return;
    needs = architecture->needs;
  }
  if (best_ == nullptr) {
    fail("this build lacks the back end \"", name(forced.value_or(Backend::kSm80)),
         "\"; build it again ",
         forced == Backend::kCdna   ? "with SOFTFUSE_HIP"
         : forced == Backend::kSm90 ? "with 90a in SOFTFUSE_GPUS"
                                    : "without SOFTFUSE_HIP");
  }
  fail(device, " has compute capability ", hardware_.major, '.', hardware_.minor, "; ",
       forced ? text("backend \"", name(*forced), "\" needs ") : "the GPU kernels need ", needs);
}

std::string Target::reason_against(const Architecture& architecture) const {
  if (!runs_on(architecture, hardware_)) {
    return std::string("it needs compute capability ") + architecture.needs;
  }
  if (forced_ && forced_ != architecture.backend)
    return std::string("backend is ") + name(*forced_);
  return {};
}

}  // namespace softfuse
