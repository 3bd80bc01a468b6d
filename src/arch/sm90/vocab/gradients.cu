// The GEMMs that give the gradients of the hidden states and the weight.
#include "arch/cuda/vocab/gradients.cuh"
#include "arch/sm90/gemm/kernel.cuh"
#include "arch/sm90/vocab/kernels.h"

namespace softfuse::vocab::sm90 {
namespace {

template <Along kLeft>
void launch_along(const GradientGemm& gemm, const gemm::Queue& queue) {
  gemm::launch<kGradientSchedule, kLeft, Along::kResult>(gemm.logits, gemm.right, gemm.shape,
                                                         GradientEpilogue(gemm), queue);
}

}  // namespace

void launch(const GradientGemm& gemm, const gemm::Queue& queue) {
  gemm.is_transposed ? launch_along<Along::kResult>(gemm, queue)
                     : launch_along<Along::kDepth>(gemm, queue);
}

}  // namespace softfuse::vocab::sm90
