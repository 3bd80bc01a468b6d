#include "softfuse/library.h"

#include "api/registry.h"

namespace softfuse {

bool built_with_cuda() { return kWithCuda; }

const char* built_for_gpus() { return SOFTFUSE_GPUS; }

}  // namespace softfuse
