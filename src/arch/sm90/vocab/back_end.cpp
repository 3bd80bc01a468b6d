// The loss on Hopper.
#include "arch/cuda/vocab/back_end.h"
#include "arch/sm90/architecture.h"
#include "arch/sm90/vocab/kernels.h"

namespace softfuse::vocab {
namespace {

class Sm90BackEnd : public GpuBackEnd {
 public:
  using GpuBackEnd::GpuBackEnd;

  void multiply(const Gemm& gemm, Control* control, bool is_beside_previous) const override {
    const gemm::Queue queue{context_.stream, pairs(),
                            &control->work_counters[is_beside_previous ? 1 : 0],
                            is_beside_previous};
    std::visit([&](const auto& chosen) { sm90::launch(chosen, queue); }, gemm);
  }

 private:
  int logit_columns(bool has_planes) const override {
    return gemm::max_columns(has_planes ? gemm::KernelSchedule::kInPlanes : sm90::kLogitSchedule);
  }
  cuda::RowReader reader() const override { return cuda::RowReader::kTma; }
};

}  // namespace

}  // namespace softfuse::vocab

const softfuse::VocabKernel softfuse::sm90::kVocab{"sm90 kernel", make<vocab::Sm90BackEnd>};
