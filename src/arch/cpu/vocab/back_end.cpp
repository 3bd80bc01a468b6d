// The loss on the CPU. Operands are widened, and everything is float32.
#include <algorithm>
#include <cstring>

#include "arch/cpu/architecture.h"
#include "arch/cpu/parallel.h"
#include "arch/cpu/vocab/kernel.h"
#include "base/errors.h"
#include "ops/vocab/back_end.h"

namespace softfuse::vocab {
namespace {

// Split-K is planned for this many threads, so the real number changes no bit of a result.
constexpr int kPlannedWorkers = 8;

class CpuBackEnd : public BackEnd {
 public:
  CpuBackEnd(const Problem& /*problem*/, const Hardware& hardware, const Context& context)
      : isa_(cpu::isa_of(hardware)), context_(context) {}

  Abilities abilities(const Problem& problem) const override {
    const Row& row = problem.weight.first;
    return {
        .format = {DType::kFloat32},
        .tile_columns = kPanelColumns,
        .workers = kPlannedWorkers,
        .reads_weight_in_place = row.rows_aligned_to(size_of(row.dtype)) && !problem.is_filtered(),
        .rounds_in_gemm = true};
  }

  std::string kernel_name(const Problem& /*problem*/) const override {
    return text("loss_", cpu::name(isa_));
  }

  void run(const AuxKernel& kernel, int items, int item_values) const override {
    const auto run_items = [&](const auto& chosen) {
      cpu::for_each_row(context_, items, 4 * item_values,
                        [&](int64_t item) { run_item(chosen, Solo{}, static_cast<int>(item)); });
    };
    std::visit(run_items, kernel);
  }

  void multiply(const Gemm& gemm, Control* /*control*/,
                bool /*is_beside_previous*/) const override {
    std::visit([&](const auto& chosen) { run_tiles(chosen); }, gemm);
  }

  void sort(const Sorting& sorting) const override {
    std::copy_n(sorting.items, sorting.count, sorting.order);
    std::sort(sorting.order, sorting.order + sorting.count, [keys = sorting.keys](int a, int b) {
      return keys[a] != keys[b] ? keys[a] > keys[b] : a < b;
    });
  }

  void clear(std::byte* bytes, size_t count) const override { std::memset(bytes, 0, count); }

 private:
  void run_tiles(const auto& gemm) const {
    const GemmShape& shape = gemm.shape;
    const GemmTiling tiling(shape, kPanelColumns);
    const double operations = 1.0 * shape.rows.value() * shape.columns * shape.depth.value();
    const int workers = std::min(cpu::count_workers(context_, operations), tiling.count());
    cpu::run_tasks(context_, workers, tiling.count(), [&](int /*worker*/, int64_t index) {
      const GemmTile tile = tiling[static_cast<int>(index)];
      if (!tiling.is_wanted(tile)) return;
      cpu::with_isa(isa_, [&](auto isa) { CpuKernel<isa()>::run(gemm, tiling, tile); });
    });
  }

  cpu::Isa isa_;
  const Context& context_;
};

}  // namespace
}  // namespace softfuse::vocab

const softfuse::VocabKernel softfuse::cpu::kVocab{"CPU kernel", make<vocab::CpuBackEnd>};
