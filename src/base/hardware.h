// All that a plan may know of a device.
#pragma once

#include "softfuse/context.h"

namespace softfuse {

// What the driver keeps of shared memory for each block.
inline constexpr int kReservedSharedBytes = 1024;

struct SharedMemory {
  int block_bytes = 0;  // The most that one block may ask for
  int multiprocessor_bytes = 0;
};

struct Hardware {
  Backend backend = Backend::kCpu;
  int multiprocessors = 0;
  SharedMemory shared{};
};

}  // namespace softfuse
