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
    staging.send(map, gemm::MatrixBox{is_paneled, row, plane}, column);
  }
};

template <class Gemm>
void launch(const Gemm& gemm, const gemm::Queue& queue) {
  const LogitEpilogue<MappedOut, Gemm> epilogue{
      {gemm.out ? cuda::make_matrix_map(gemm.out, kWarpRows) : cuda::MatrixMap{}}, gemm};
  gemm::launch<kLogitSchedule, Along::kDepth, Along::kDepth>(gemm.hidden, gemm.weight, gemm.shape,
                                                             epilogue, queue);
}

// Rounds the weight's gradient, and stores it through TMA.
struct MappedGradientEpilogue : GradientEpilogue {
  static bool serves(const GradientEpilogue& gemm) {
    return gemm.is_transposed && !gemm.sums && gemm.is_vectorized && !gemm.out.order &&
           gemm.out.rows.stride_bytes[0] > 0;
  }

  template <class Config>
  SOFTFUSE_DEVICE void finish(auto& result, GemmTile place, auto& staging) const {
    if (!complete(result, place)) return;
#pragma unroll
    for (int first = 0; first < Config::kColumns; first += kPanelColumns) {
      staging.fill(result, first, {1, 1}, ptx::pack<typename Config::Element>);
      mapped.send(staging, place.row, place.column + first, 0);
      __syncwarp();
    }
  }

  MappedOut mapped{cuda::make_matrix_map(
      Matrix::in_place(out[0], out.rows.stride_bytes[0], shape.rows.limit), kWarpRows)};
};

// The weight's gradient is only as deep as a token block. Ping-pong then hides its epilogue, which
// costs as much as this much depth. But it has one tile width, and may waste more columns.
bool prefers_ping_pong(const GradientGemm& gemm) {
  constexpr int kWidth = gemm::max_columns(gemm::KernelSchedule::kPingPong);
  const int epilogue_depth = gemm.running.low_bytes ? 256 : 96;
  const int64_t depth = gemm.shape.depth.limit;
  return depth <= 32 * epilogue_depth && round_up(gemm.shape.columns, kWidth) * depth <
                                             gemm.shape.columns * (depth + epilogue_depth);
}

void launch(const GradientGemm& gemm, const gemm::Queue& queue) {
  const GradientEpilogue epilogue(gemm);
  if (MappedGradientEpilogue::serves(epilogue) && prefers_ping_pong(gemm)) {
    return with_half_type(gemm.logits.dtype, [&](auto element) {
      using Config = gemm::Config<decltype(element), gemm::KernelSchedule::kPingPong,
                                  Along::kResult, Along::kResult>;
      gemm::launch_config<Config>(gemm.shape, gemm.logits, gemm.right,
                                  MappedGradientEpilogue{epilogue}, queue);
    });
  }
  const auto launch_along =
      gemm.is_transposed
          ? gemm::launch<kGradientSchedule, Along::kResult, Along::kResult, GradientEpilogue>
          : gemm::launch<kGradientSchedule, Along::kDepth, Along::kResult, GradientEpilogue>;
  launch_along(gemm.logits, gemm.right, gemm.shape, epilogue, queue);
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
