// The loss on Hopper.
#include "arch/cuda/vocab/back_end.h"
#include "arch/sm90/vocab/kernels.h"

namespace softfuse::vocab {
namespace {

class Sm90BackEnd : public GpuBackEnd {
 public:
  using GpuBackEnd::GpuBackEnd;

  void multiply(const Gemm& gemm, Control* control, bool is_beside_previous) const override {
    const gemm::Queue queue{stream_, pairs_, &control->work_counters[is_beside_previous ? 1 : 0],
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

std::unique_ptr<BackEnd> make_sm90_back_end(int device, int sm_count, void* stream) {
  return std::make_unique<Sm90BackEnd>(device, sm_count, stream);
}

}  // namespace softfuse::vocab
