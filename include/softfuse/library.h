// Facts about this build of the library.
#pragma once

#include "softfuse/export.h"

namespace softfuse {

// Whether it has GPU kernels. It loads without a GPU or a driver either way.
SOFTFUSE_API bool built_with_cuda();

// The cards that it has code for, as the build's option SOFTFUSE_GPUS names them: "80,90a".
SOFTFUSE_API const char* built_for_gpus();

}  // namespace softfuse
