// The loss on Ampere and later GPUs.
#include "arch/cuda/vocab/back_end.h"
#include "arch/cuda/vocab/gradients.cuh"
#include "arch/cuda/vocab/logits.cuh"
#include "arch/sm80/gemm/kernel.cuh"

namespace softfuse::loss {
namespace {

struct PanelOut : Matrix {
  template <class Staging>
  SOFTFUSE_DEVICE void send(Staging& staging, int row, int column, int plane) const {
    if (column >= columns) return;
    std::byte* const first = at(row, column, plane);
    staging.copy(0, kPanelColumns, false, true, 2,
                 [&](int own) { return first + own * kPanelRowBytes; });
  }
};

class Sm80BackEnd : public GpuBackEnd {
 public:
  Sm80BackEnd(int device, const Hardware& hardware, void* stream)
      : GpuBackEnd(device, hardware.multiprocessors, stream), shared_(hardware.shared) {}

  void multiply(const Product& product, Control* /*control*/,
                bool /*is_beside_previous*/) const override {
    std::visit([&](const auto& chosen) { launch(chosen); }, product);
  }

 private:
  int logit_columns(bool has_planes) const override { return mma::gemm_columns(has_planes); }
  cuda::RowReader reader() const override { return cuda::RowReader::kThreads; }

  template <class Epilogue>
  void launch_logits(const LogitProduct& product, const Epilogue& epilogue) const {
    mma::launch_gemm<Along::kDepth, Along::kDepth>(product.hidden, product.weight, product.shape,
                                                   epilogue, shared_, stream_);
  }
  void launch(const ForwardProduct& product) const {
    launch_logits(product, ForwardEpilogue<PanelOut>{{product.out}, product});
  }
  void launch(const BackwardProduct& product) const {
    launch_logits(product, BackwardEpilogue<PanelOut>{{product.out}, product});
  }

  void launch(const GradientProduct& product) const {
    const auto launch_along =
        product.is_transposed ? mma::launch_gemm<Along::kResult, Along::kResult, GradientEpilogue>
                              : mma::launch_gemm<Along::kDepth, Along::kResult, GradientEpilogue>;
    launch_along(product.logits, product.right, product.shape, GradientEpilogue(product), shared_,
                 stream_);
  }

  SharedMemory shared_;
};

}  // namespace

std::unique_ptr<BackEnd> make_sm80_back_end(int device, const Hardware& hardware, void* stream) {
  return std::make_unique<Sm80BackEnd>(device, hardware, stream);
}

}  // namespace softfuse::loss
