// Every backward kernel in one object, which shares their headers and templates: the kernel's file
// instantiates one variant, and the host's dispatch, which follows it here, all the others.
#include "dynamic_shared.h"

namespace softfuse::backward::sm80 {
namespace {
SOFTFUSE_DECLARE_DYNAMIC_SHARED;
}
}  // namespace softfuse::backward::sm80

#define SOFTFUSE_VARIANT 0
#define SOFTFUSE_SCORES kGeneral
#include "arch/sm80/attention_backward/kernel.cu"

#include "arch/sm80/attention_backward/back_end.cpp"
