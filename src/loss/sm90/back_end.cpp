// The loss on Hopper. Float32 operands are packed as three bfloat16 planes.
#include "loss/back_end.h"
#include "core/errors.h"
#include "cuda/device.h"
#include "loss/sm90/kernels.h"

namespace softfuse::loss {
namespace {

class Sm90BackEnd : public BackEnd {
 public:
  Sm90BackEnd(int device, int multiprocessors, void* stream)
      : guard_(device), pairs_(multiprocessors / 2), stream_(stream) {}

  Abilities abilities(const Problem& problem) const override {
    const Row& row = problem.weight.first;
    const bool has_planes = row.dtype == DType::kFloat32;
    const View<4> weight{
        row.data, {0, 0, problem.weight.stride_bytes[0], row.stride_bytes[0]}, row.dtype};
    return {.format = has_planes ? NumberFormat{DType::kBFloat16, 3} : NumberFormat{row.dtype},
            .tile_columns =
                gemm::most_columns(has_planes ? gemm::Teamwork::kInPlanes : sm90::kLogitTeamwork),
            .workers = pairs_,
            .reads_weight_in_place =
                !has_planes && cuda::tma_can_address(weight) && !problem.is_filtered(),
            .rounds_in_product = !has_planes,
            .sort_bytes = problem.is_filtered() ? sm90::sort_bytes(problem.words) : 0};
  }

  std::string kernel_name(const Problem& problem) const override {
    return text("loss_", problem.weight.first.dtype);
  }

  void run(const Step& step, int items, int /*item_values*/) const override {
    sm90::launch(step, items, stream_);
  }

  void multiply(const Product& product, Control* control, bool is_beside_previous) const override {
    const gemm::Queue queue{stream_, pairs_, &control->tickets[is_beside_previous ? 1 : 0],
                            is_beside_previous};
    std::visit([&](const auto& chosen) { sm90::launch(chosen, queue); }, product);
  }

  void sort(const Sorting& sorting) const override { sm90::sort(sorting, stream_); }

  void clear(std::byte* bytes, size_t count) const override { cuda::clear(bytes, count, stream_); }

 private:
  cuda::DeviceGuard guard_;
  int pairs_;
  void* stream_;
};

}  // namespace

std::unique_ptr<BackEnd> make_sm90_back_end(int device, int multiprocessors, void* stream) {
  return std::make_unique<Sm90BackEnd>(device, multiprocessors, stream);
}

}  // namespace softfuse::loss
