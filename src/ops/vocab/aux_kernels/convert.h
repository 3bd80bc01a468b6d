// Turns a chunk's kept exponentials into its logits' gradients, where those are no multiple of
// them. That reads and writes each once, which costs far less than a GEMM.
#pragma once

#include "ops/vocab/control.h"
#include "ops/vocab/gemms.h"

namespace softfuse::vocab {

// An item is a vector in each panel of a row of a tile.
struct ConvertKept {
  static constexpr int kPanelVecs = kPanelColumns / kVecWidth;
  static constexpr int kTilePanels = kGemmTileSize / kPanelColumns;

  int64_t items() const {
    return int64_t{kPanelVecs} * logits.rows * ceil_div(logits.columns, kGemmTileSize);
  }

  SOFTFUSE_INLINE void run(int item) const {
    const int row = item / kPanelVecs % logits.rows;
    const int first =
        item / kPanelVecs / logits.rows * kGemmTileSize + item % kPanelVecs * kVecWidth;
    if (control->kept_form_serves == 0 || row >= round_up(tokens.value(), kGemmTileSize) ||
        !needed.has(row, first))
      return;
    const int panels =
        min(ceil_div(logits.columns, kPanelColumns) - first / kPanelColumns, kTilePanels);
    const RowGradient own = row_gradients[row];
    if (logits.dtype == DType::kFloat16) return convert<KeptHalf, Float16>(own, row, first, panels);
    if (logits.dtype == DType::kFloat32) return convert<float, float>(own, row, first, panels);
    if (logits.planes == 1) return convert<BFloat16, BFloat16>(own, row, first, panels);
    for (int column = first; column < first + panels * kPanelColumns; column += kPanelColumns)
      logits.store(row, column, gradients(own, column, logits.load(row, column)));
  }

  // The loads come first, so that they wait together.
  template <class Kept, class Element>
  SOFTFUSE_INLINE void convert(const RowGradient& own, int row, int first, int panels) const {
    std::byte* const address = logits.at(row, first);
    StoredVec8<Kept> kept[kTilePanels];
    SOFTFUSE_UNROLL
    for (int panel = 0; panel < kTilePanels; ++panel)
      kept[panel] =
          load_from<StoredVec8<Kept>>(address + min(panel, panels - 1) * logits.panel_bytes);
    SOFTFUSE_UNROLL
    for (int panel = 0; panel < kTilePanels; ++panel) {
      if (panel >= panels) break;
      Vec8 vec;
      for (int i = 0; i < kVecWidth; ++i) vec.values[i] = static_cast<float>(kept[panel].values[i]);
      vec = gradients(own, first + panel * kPanelColumns, vec);
      StoredVec8<Element> stored;
      for (int i = 0; i < kVecWidth; ++i) stored.values[i] = static_cast<Element>(vec.values[i]);
      *reinterpret_cast<StoredVec8<Element>*>(address + panel * logits.panel_bytes) = stored;
    }
  }

  // As `RowGradient` says. The gap is the log of what was kept.
  SOFTFUSE_INLINE Vec8 gradients(const RowGradient& own, int column, Vec8 vec) const {
    if (own.gap_factor == 0) {
      vec.scale(own.factor);
    } else {
      for (float& kept : vec.values)
        kept *= own.factor + own.gap_factor * fmaxf(logf(kept), kMinExponent);
    }
    if (class_weight == nullptr || own.smoothing == 0) return vec;
    const auto weights = *reinterpret_cast<const StoredVec8<float>*>(class_weight + column);
    for (int i = 0; i < kVecWidth; ++i) vec.values[i] -= own.smoothing * weights.values[i];
    return vec;
  }

  const Control* control;
  Extent tokens;
  NeededTiles needed;
  const RowGradient* row_gradients;
  const float* class_weight;
  Matrix logits;
};

}  // namespace softfuse::vocab
