// All that a plan may know of a device.
#pragma once

#include "softfuse/tensor.h"

namespace softfuse {

// What the driver keeps of shared memory for each CTA.
inline constexpr int kReservedSharedBytes = 1024;

struct SharedMemory {
  int cta_bytes = 0;  // The most that one CTA may ask for
  int sm_bytes = 0;
};

struct Hardware {
  Device device = Device::cpu();
  int major = 0;  // Of the compute capability
  int minor = 0;
  int sm_count = 0;
  SharedMemory shared{};
  int instruction_set = 0;  // Of a CPU
};

}  // namespace softfuse
