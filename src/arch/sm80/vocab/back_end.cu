// The loss on Ampere and later GPUs.
#include "arch/cuda/vocab/back_end.h"
#include "arch/cuda/vocab/gradients.cuh"
#include "arch/cuda/vocab/logits.cuh"
#include "arch/sm80/architecture.h"
#include "arch/sm80/gemm/kernel.cuh"

namespace softfuse::vocab {
namespace {

struct PanelOut : Matrix {
  SOFTFUSE_DEVICE void send(auto& staging, int row, int column, int plane) const {
    if (column >= columns) return;
    std::byte* const first = at(row, column, plane);
    staging.copy(0, kPanelColumns, false, true, 2, first + tile::lane_row() * kPanelRowBytes);
  }
};

class Sm80BackEnd : public GpuBackEnd {
 public:
  using GpuBackEnd::GpuBackEnd;

  void multiply(const Gemm& gemm, Control* /*control*/,
                bool /*is_beside_previous*/) const override {
    std::visit([&](const auto& chosen) { launch(chosen); }, gemm);
  }

 private:
  int logit_columns(bool has_planes) const override { return mma::gemm_columns(has_planes); }
  cuda::RowReader reader() const override { return cuda::RowReader::kThreads; }

  template <class Gemm>
  void launch(const Gemm& gemm) const {
    mma::launch_gemm<Along::kDepth, Along::kDepth>(gemm.hidden, gemm.weight, gemm.shape,
                                                   LogitEpilogue<PanelOut, Gemm>{{gemm.out}, gemm},
                                                   hardware_.shared, context_.stream);
  }

  void launch(const GradientGemm& gemm) const {
    const auto launch_along =
        gemm.is_transposed ? mma::launch_gemm<Along::kResult, Along::kResult, GradientEpilogue>
                           : mma::launch_gemm<Along::kDepth, Along::kResult, GradientEpilogue>;
    launch_along(gemm.logits, gemm.right, gemm.shape, GradientEpilogue(gemm), hardware_.shared,
                 context_.stream);
  }
};

}  // namespace

}  // namespace softfuse::vocab

// clang would also make a copy of a constant for the device.
#ifndef __HIP_DEVICE_COMPILE__
const softfuse::VocabKernel softfuse::sm80::kVocab{mma::kKernel, make<vocab::Sm80BackEnd>};
#endif
