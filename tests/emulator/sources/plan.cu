// In `__shared__ alignas(T)`, the standard attribute comes after `static`, where only the GNU one
// may stand. The kernel's headers come first, so that they keep the keyword.
#include "arch/cuda/attention/params.h"
#include "arch/cuda/launch.cuh"
#include "arch/cuda/ptx/barrier.cuh"
#include "ops/attention/schedule/planner.h"

#define alignas(Type) __align__(alignof(Type))
#include "arch/cuda/attention/plan.cu"
