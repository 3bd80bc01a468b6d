// The loss on the CPU. Operands are widened, and everything is float32.
#include <algorithm>

#include "arch/cpu/architecture.h"
#include "arch/cpu/parallel.h"
#include "arch/cpu/vocab/kernel.h"

namespace softfuse::vocab {
namespace {

// Split-K is planned for this many threads, so the real number changes no bit of a result.
constexpr int kPlannedWorkers = 8;

// Tiles that lie side by side share their pages of memory, and threads that touch a new page
// together each take its fault. So a task is up to a row of such tiles.
int task_tiles(const GemmShape& shape, const GemmTiling& tiling, int workers) {
  constexpr int kLeastTasksPerWorker = 8;
  if (tiling.count() < 2 || tiling[0].row != tiling[1].row) return 1;
  return std::clamp(tiling.count() / (kLeastTasksPerWorker * workers), 1,
                    ceil_div(shape.columns, kPanelColumns));
}

class CpuBackEnd : public BackEnd {
 public:
  CpuBackEnd(const Problem& /*problem*/, const Hardware& hardware, const Context& context)
      : isa_(cpu::isa_of(hardware)), context_(context) {}

  Abilities abilities(const Problem& problem) const override {
    const auto form_of = [&](const Row& row) {
      return HeadForm{{DType::kFloat32},
                      kPanelColumns,
                      row.rows_aligned_to(size_of(row.dtype)) && !problem.is_filtered()};
    };
    return {.head = form_of(problem.weight.first),
            .teacher = form_of(problem.teacher.weight.first),
            .workers = kPlannedWorkers,
            .rounds_in_gemm = true};
  }

  std::string kernel_name(const Problem& /*problem*/) const override {
    return text("loss_", cpu::name(isa_));
  }

  void run(const AuxKernel& kernel, int64_t items, int item_values) const override {
    std::visit([&](const auto& chosen) { run_items(chosen, items, 4 * item_values); }, kernel);
  }

  void multiply(const Gemm& gemm, Control* /*control*/,
                bool /*is_beside_previous*/) const override {
    const GemmShape shape = std::visit([](const auto& chosen) { return chosen.shape; }, gemm);
    const GemmTiling tiling(shape, kPanelColumns);
    const double operations = 1.0 * shape.rows.value() * shape.columns * shape.depth.value();
    const int workers = std::min(cpu::count_workers(context_, operations), tiling.count());
    const int run = task_tiles(shape, tiling, workers);
    cpu::run_tasks(
        context_, workers, ceil_div(tiling.count(), run), [&](int /*worker*/, int64_t task) {
          const int first = static_cast<int>(task) * run;
          for (int index = first; index < first + std::min(run, tiling.count() - first); ++index) {
            const GemmTile tile = tiling[index];
            if (!tiling.is_wanted(tile)) continue;
            cpu::with_isa(isa_, [&](auto isa) { multiply_tile<isa()>(gemm, tiling, tile); });
          }
        });
  }

  void sort(const Sorting& sorting) const override {
    std::copy_n(sorting.items, sorting.count, sorting.order);
    std::sort(sorting.order, sorting.order + sorting.count, [keys = sorting.keys](int a, int b) {
      return keys[a] != keys[b] ? keys[a] > keys[b] : a < b;
    });
  }

 private:
  void run_items(const auto& kernel, int64_t items, int item_operations) const {
    cpu::run_aux_kernel(context_, kernel, items, item_operations);
  }

  void run_items(const CompareLogits& kernel, int64_t items, int item_operations) const {
    cpu::for_each_row(context_, items, item_operations, [&](int64_t item) {
      cpu::with_isa(isa_, [&](auto isa) { compare_logits<isa()>(kernel, static_cast<int>(item)); });
    });
  }

  cpu::Isa isa_;
  const Context& context_;
};

}  // namespace
}  // namespace softfuse::vocab

const softfuse::VocabKernel softfuse::cpu::kVocab{"CPU kernel", make<vocab::CpuBackEnd>};
