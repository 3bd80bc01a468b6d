#include "softfuse/library.h"

#include "core/backend.h"

namespace softfuse {

bool built_with_cuda() { return kWithCuda; }

}  // namespace softfuse
