// The shapes of the GEMM's kernel, and what a launch tells it.
#pragma once

#include "arch/sm90/tensor_map.h"
#include "base/gemm_shape.h"

namespace softfuse::gemm {

// Each CTA of a pair takes this many rows, 64 of depth at a step.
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
  // A box is half of the right operand's rows, so that each CTA can load one for both.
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

// The CTAs of a pair stand above each other and share the right operand, which moves the fewest
// bytes. Side by side they share the left one, and an odd number of CTAs' rows wastes none.
struct PairShape {
  SOFTFUSE_INLINE int rows() const { return is_side_by_side ? kCtaRows : 2 * kCtaRows; }
  SOFTFUSE_INLINE int columns(int of_cta) const { return is_side_by_side ? 2 * of_cta : of_cta; }

  SOFTFUSE_INLINE GemmTile part_of(GemmTile tile, int rank, int cta_columns) const {
    return {tile.row + (is_side_by_side ? 0 : rank * kCtaRows),
            tile.column + (is_side_by_side ? rank * cta_columns : 0), tile.split};
  }

  bool is_side_by_side;
};

// What a GEMM's tiles cost, in units that serve only to compare their shapes.
inline double cost_of(const GemmShape& shape, PairShape pair, int cta_columns) {
  constexpr int kFixedColumns = 32;  // What a tile costs whatever its width
  // Side by side, each CTA loads whole panels of the right operand for itself.
  const double tile = pair.is_side_by_side
                          ? 1.08 * (round_up(cta_columns, kPanelColumns) + kFixedColumns)
                          : cta_columns + kFixedColumns;
  return tile * ceil_div(shape.rows.limit, pair.rows()) *
         ceil_div(shape.columns, pair.columns(cta_columns));
}

inline PairShape best_pair(const GemmShape& shape, int cta_columns) {
  // The filter's tiles are those of CTAs above each other.
  const bool is_sparse = shape.of_left.flags != nullptr || shape.of_result.flags != nullptr;
  return {!is_sparse && cost_of(shape, {true}, cta_columns) < cost_of(shape, {false}, cta_columns)};
}

template <class Epilogue>
struct Params {
  SOFTFUSE_INLINE GemmTiling tiling(int cta_columns) const {
    return {shape, pair.columns(cta_columns), pair.rows()};
  }

  cuda::MatrixMap left;
  cuda::MatrixMap right;
  GemmShape shape;
  PairShape pair;
  Queue queue;
  Epilogue epilogue;
};

}  // namespace softfuse::gemm
