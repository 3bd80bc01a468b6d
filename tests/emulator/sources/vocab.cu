// The GEMMs of the loss.
#include "dynamic_shared.h"

namespace softfuse::mma {
SOFTFUSE_DECLARE_DYNAMIC_SHARED;
}

#include "arch/sm80/vocab/back_end.cu"
