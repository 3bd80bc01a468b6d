// The products that give the hidden and the weight's gradients.
#include "arch/cuda/vocab/gradients.cuh"
#include "arch/sm90/gemm/kernel.cuh"
#include "arch/sm90/vocab/kernels.h"

namespace softfuse::loss::sm90 {
namespace {

template <Along kLeft>
void launch_along(const GradientProduct& product, const gemm::Queue& queue) {
  gemm::launch<kGradientTeamwork, kLeft, Along::kResult>(
      product.logits, product.right, product.shape, GradientEpilogue(product), queue);
}

}  // namespace

void launch(const GradientProduct& product, const gemm::Queue& queue) {
  product.is_transposed ? launch_along<Along::kResult>(product, queue)
                        : launch_along<Along::kDepth>(product, queue);
}

}  // namespace softfuse::loss::sm90
