// Holds the emulated GPU's results to those of the CPU back end.
#pragma once

#include <functional>
#include <vector>

#include "arch/sm80/tile/stages.h"
#include "base/arithmetic.h"
#include "cases/tensors.h"
#include "machine/gpu.h"
#include "softfuse/attention.h"

namespace softfuse::emulator {

inline const std::vector<Hardware> kEveryGpu(kGpus.begin(), kGpus.end());

// Runs `call` on the CPU, then on each GPU with a seed of its own, and compares their outputs
// within a few roundings of `arithmetic`. SOFTFUSE_EMULATOR_SEED in the environment gives other
// seeds.
void expect_same_as_cpu(Arithmetic arithmetic, const std::function<void(Tensors&)>& call,
                        const std::vector<Hardware>& gpus = kEveryGpu);

// Whether this run has launched a kernel of that size. It tells apart variants that share a name.
bool has_launched(int warps, const mma::Footprint& footprint);

DType dtype_of(Arithmetic arithmetic);
std::optional<Precision> precision_of(Arithmetic arithmetic);

}  // namespace softfuse::emulator
