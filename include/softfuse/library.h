// Facts about this build of the library.
#pragma once

#include "softfuse/export.h"

namespace softfuse {

// Whether it has GPU kernels. It loads without a GPU or a driver either way.
SOFTFUSE_API bool built_with_cuda();

}  // namespace softfuse
