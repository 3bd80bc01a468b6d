// What every operator shares: where a call runs, and how it reports its choice and its errors.
//
// A wrong argument, or a forced back end that refuses the call, throws std::invalid_argument before
// any work is done. A device with no built back end, or a failure inside CUDA, throws
// std::runtime_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "softfuse/export.h"

namespace softfuse {

enum class Backend : uint8_t { kCpu, kSm80, kSm90, kCdna };

// Calls `worker` `count` times, in parallel where it can, and returns when every call has.
using ThreadPool = std::function<void(int count, const std::function<void()>& worker)>;

struct Context {
  // Scratch on the tensors' device, with any contents and alignment. Calls that may run at the
  // same time need one each.
  void* workspace = nullptr;
  size_t workspace_bytes = 0;

  void* stream = nullptr;  // A cudaStream_t or hipStream_t of the tensors' device.

  int threads = 0;           // For the CPU back end; 0 is one for each core.
  ThreadPool thread_pool{};  // If empty, threads are started for the call.
};

// The host's choice for a call.
struct Explanation {
  Backend backend = Backend::kCpu;
  std::string kernel;
  size_t workspace_bytes = 0;
  std::string reason;
};

// "cpu", "sm80", "sm90" or "cdna".
SOFTFUSE_API const char* name(Backend backend);

}  // namespace softfuse
