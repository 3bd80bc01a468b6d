// Every forward kernel in one object, which shares their headers and templates: the kernel's file
// instantiates one variant, and the host's dispatch, which follows it here, all the others.
#include "dynamic_shared.h"

namespace softfuse::sm80 {
namespace {
SOFTFUSE_DECLARE_DYNAMIC_SHARED;
}
}  // namespace softfuse::sm80

#define SOFTFUSE_VARIANT 0
#define SOFTFUSE_SCORES kGeneral
#include "arch/sm80/attention/kernel.cu"

#include "arch/sm80/attention/forward.cpp"
