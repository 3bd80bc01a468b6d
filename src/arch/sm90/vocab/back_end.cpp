// The loss on Hopper.
#include "arch/cuda/vocab/back_end.h"
#include "arch/sm90/vocab/kernels.h"

namespace softfuse::loss {
namespace {

class Sm90BackEnd : public GpuBackEnd {
 public:
  using GpuBackEnd::GpuBackEnd;

  void multiply(const Product& product, Control* control, bool is_beside_previous) const override {
    const gemm::Queue queue{stream_, pairs_, &control->tickets[is_beside_previous ? 1 : 0],
                            is_beside_previous};
    std::visit([&](const auto& chosen) { sm90::launch(chosen, queue); }, product);
  }

 private:
  int logit_columns(bool has_planes) const override {
    return gemm::most_columns(has_planes ? gemm::Teamwork::kInPlanes : sm90::kLogitTeamwork);
  }
  cuda::RowReader reader() const override { return cuda::RowReader::kTma; }
};

}  // namespace

std::unique_ptr<BackEnd> make_sm90_back_end(int device, int multiprocessors, void* stream) {
  return std::make_unique<Sm90BackEnd>(device, multiprocessors, stream);
}

}  // namespace softfuse::loss
