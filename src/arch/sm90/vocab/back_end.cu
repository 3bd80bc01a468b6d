// The loss on Hopper.
#include "arch/cuda/vocab/back_end.h"
#include "arch/cuda/vocab/gradients.cuh"
#include "arch/cuda/vocab/logits.cuh"
#include "arch/sm90/architecture.h"
#include "arch/sm90/gemm/kernel.cuh"

namespace softfuse::vocab {
namespace {

// The logits have a short depth and a long epilogue, and the gradients the reverse.
constexpr auto kLogitSchedule = gemm::KernelSchedule::kPingPong;
constexpr auto kGradientSchedule = gemm::KernelSchedule::kCooperative;

struct MappedOut : cuda::MatrixMap {
  SOFTFUSE_DEVICE void send(auto& staging, int row, int column, int plane) const {
    staging.send(map, gemm::MatrixBox{true, row, plane}, column);
  }
};

template <class Gemm>
void launch(const Gemm& gemm, const gemm::Queue& queue) {
  const LogitEpilogue<MappedOut, Gemm> epilogue{
      {gemm.out ? cuda::make_matrix_map(gemm.out, kWarpRows) : cuda::MatrixMap{}}, gemm};
  gemm::launch<kLogitSchedule, Along::kDepth, Along::kDepth>(gemm.hidden, gemm.weight, gemm.shape,
                                                             epilogue, queue);
}

void launch(const GradientGemm& gemm, const gemm::Queue& queue) {
  const auto launch_along =
      gemm.is_transposed
          ? gemm::launch<kGradientSchedule, Along::kResult, Along::kResult, GradientEpilogue>
          : gemm::launch<kGradientSchedule, Along::kDepth, Along::kResult, GradientEpilogue>;
  launch_along(gemm.logits, gemm.right, gemm.shape, GradientEpilogue(gemm), queue);
}

class Sm90BackEnd : public GpuBackEnd {
 public:
  using GpuBackEnd::GpuBackEnd;

  void multiply(const Gemm& gemm, Control* control, bool is_beside_previous) const override {
    const gemm::Queue queue{context_.stream, pairs(),
                            &control->work_counters[is_beside_previous ? 1 : 0],
                            is_beside_previous};
    std::visit([&](const auto& chosen) { launch(chosen, queue); }, gemm);
  }

 private:
  int logit_columns(bool has_planes) const override {
    return gemm::max_columns(has_planes ? gemm::KernelSchedule::kInPlanes : kLogitSchedule);
  }
  cuda::RowReader reader() const override { return cuda::RowReader::kTma; }
};

}  // namespace
}  // namespace softfuse::vocab

const softfuse::VocabKernel softfuse::sm90::kVocab{"sm90 kernel", make<vocab::Sm90BackEnd>};
