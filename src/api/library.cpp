#include "softfuse/library.h"

#include "api/registry.h"

namespace softfuse {

bool built_with_cuda() { return kWithCuda; }

}  // namespace softfuse
