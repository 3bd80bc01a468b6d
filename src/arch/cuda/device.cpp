#include "arch/cuda/device.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <string_view>

#include "arch/cuda/built_gpus.h"
#include "arch/cuda/driver.h"

namespace softfuse::cuda {
namespace {

int attribute(int device, cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "query the device");
  return value;
}

Hardware query(int device) {
  return {Device::cuda(device),
          attribute(device, cudaDevAttrComputeCapabilityMajor),
          attribute(device, cudaDevAttrComputeCapabilityMinor),
          attribute(device, cudaDevAttrMultiProcessorCount),
          {attribute(device, cudaDevAttrMaxSharedMemoryPerBlockOptin),
           attribute(device, cudaDevAttrMaxSharedMemoryPerMultiprocessor)}};
}

void check_is_built_for(const Hardware& card) {
  constexpr int kMajors[] = {SOFTFUSE_GPU_MAJORS};
  const std::string missing = missing_gpu(card.major, kMajors, SOFTFUSE_PTX_MAJOR);
  if (missing.empty()) return;
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, card.device.index), "query the device");
  fail(card.device, " is an ", properties.name, ", of compute capability ", card.major, '.',
       card.minor, ", and this build has no code for it; build it again with ", missing,
       " in SOFTFUSE_GPUS");
}

void pass_for(std::string_view capability, Hardware& facts) {
  require(capability.size() == 3 && '1' <= capability[0] && capability[0] <= '8' &&
              capability[1] == '.' && '0' <= capability[2] && capability[2] <= '9',
          "SOFTFUSE_CAPABILITY is \"", capability, "\"; it must be under 9.0, as in 8.6");
  facts.major = std::min(facts.major, capability[0] - '0');
  facts.minor = capability[2] - '0';
  const int bytes = (capability == "8.0" || capability == "8.7" ? 164 : 100) << 10;
  facts.shared = {std::min(facts.shared.cta_bytes, bytes - kReservedSharedBytes),
                  std::min(facts.shared.sm_bytes, bytes)};
}

const char* pretended_capability() { return std::getenv("SOFTFUSE_CAPABILITY"); }

// The runtime knows only each device's primary context.
struct Contexts {
  PFN_cuCtxGetCurrent_v4000 get_current = find_in_driver<decltype(get_current)>("cuCtxGetCurrent");
  PFN_cuCtxSetCurrent_v4000 set_current = find_in_driver<decltype(set_current)>("cuCtxSetCurrent");
  PFN_cuCtxGetDevice_v2000 get_device = find_in_driver<decltype(get_device)>("cuCtxGetDevice");
  PFN_cuCtxGetId_v12000 get_id = find_in_driver<decltype(get_id)>("cuCtxGetId");
};

const Contexts& contexts() {
  static const Contexts functions;
  return functions;
}

}  // namespace

// A negative index names no card. It stands for an H100 SXM, for calls that are only explained.
Hardware hardware_of(int device) {
  Hardware facts = device < 0 ? Hardware{Device::cuda(device), 9, 0, 132, {227 << 10, 228 << 10}}
                              : query(device);
  if (device >= 0) check_is_built_for(facts);
  if (const char* capability = pretended_capability()) pass_for(capability, facts);
  return facts;
}

bool supports_pdl() {
  int device = 0;
  check(cudaGetDevice(&device), "read the current device");
  return attribute(device, cudaDevAttrComputeCapabilityMajor) >= 9 &&
         pretended_capability() == nullptr;
}

DeviceGuard::DeviceGuard(int device) {
  if (device < 0) return;
  CUcontext context = nullptr;
  CUdevice current = -1;
  check(contexts().get_current(&context), "read the current context");
  if (context != nullptr) check(contexts().get_device(&current), "read the current device");
  if (current == device) return;
  check(cudaSetDevice(device), "select the tensors' device");
  previous_ = std::bit_cast<uintptr_t>(context);
  has_switched_ = true;
}

DeviceGuard::~DeviceGuard() {
  if (has_switched_) contexts().set_current(std::bit_cast<CUcontext>(previous_));
}

uint64_t current_context_id() {
  unsigned long long id = 0;
  check(contexts().get_id(nullptr, &id), "identify the current context");
  return id;
}

bool is_capturing(Device device, void* stream) {
  const DeviceGuard guard(device.index);
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

std::vector<std::byte> download(const std::byte* bytes, size_t count, Device device, void* stream) {
  const DeviceGuard guard(device.index);
  std::vector<std::byte> copy(count);
  auto* const queue = static_cast<cudaStream_t>(stream);
  check(cudaMemcpyAsync(copy.data(), bytes, count, cudaMemcpyDeviceToHost, queue),
        "copy indices to the host");
  check(cudaStreamSynchronize(queue), "finish the stream's work");
  return copy;
}

}  // namespace softfuse::cuda
