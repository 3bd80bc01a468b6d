// The shapes of the GEMM's kernel, and what a launch tells it.
#pragma once

#include "arch/sm90/tensor_map.h"
#include "base/gemm_shape.h"

namespace softfuse::gemm {

// A pair of CTAs has a tile of 256 rows. Each CTA takes half of the rows, 64 of depth at a step.
inline constexpr int kCtaRows = kGemmTileSize / 2;
inline constexpr int kMTileRows = 64;  // What a warpgroup multiplies at a time
inline constexpr int kStepDepth = kPanelColumns;

// How a CTA's two consumer warpgroups share the work.
enum class KernelSchedule : uint8_t {
  // Each takes one M tile of a shared tile, which can then be wider. That moves the fewest bytes.
  kCooperative,
  // Each has its own tile, and finishes it while the other multiplies. That suits a short depth.
  kPingPong,
  // Cooperative, for operands in three planes. Tensor cores truncate their sums, so each step's is
  // added to a second accumulator.
  kInPlanes,
};

// As many as the registers hold.
constexpr int max_columns(KernelSchedule schedule) {
  if (schedule == KernelSchedule::kCooperative) return 256;
  return schedule == KernelSchedule::kPingPong ? 192 : 128;
}

template <class Element_, KernelSchedule kSchedule, Along kLeft, Along kRight,
          int kColumns_ = max_columns(kSchedule)>
struct Config {
  using Element = Element_;
  static constexpr bool kIsPingPong = kSchedule == KernelSchedule::kPingPong;
  static constexpr bool kHasPlanes = kSchedule == KernelSchedule::kInPlanes;
  static constexpr int kPlanes = kHasPlanes ? 3 : 1;
  static constexpr bool kTransposesLeft = kLeft == Along::kResult;
  static constexpr bool kTransposesRight = kRight == Along::kResult;
  static constexpr int kColumns = kColumns_;
  static constexpr int kLoadedColumns = round_up(kColumns, kPanelColumns);
  static constexpr int kMTiles = kIsPingPong ? 2 : 1;  // For each warpgroup
  static constexpr int kStages = 200 * 1024 / ((kCtaRows + kLoadedColumns) * kStepDepth * 2);
  // Each CTA of a pair loads half of the right operand's rows for both.
  static constexpr int kRightBoxRows = (kTransposesRight ? kStepDepth : kColumns) / 2;
};

// A launch's place in the stream.
struct Queue {
  void* stream;
  int pairs;
  // 0 between launches. Two launches that may run side by side need one each.
  uint32_t* work_counter;
  // It depends on nothing that the previous GEMM writes, so it fills that one's last wave.
  bool is_beside_previous = false;
};

template <class Epilogue>
struct Params {
  cuda::MatrixMap left;
  cuda::MatrixMap right;
  GemmShape shape;
  Queue queue;
  Epilogue epilogue;
};

}  // namespace softfuse::gemm
