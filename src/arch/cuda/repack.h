// Copies an input that a kernel cannot read into the workspace.
#pragma once

#include "base/view.h"

namespace softfuse {
class Workspace;
}

namespace softfuse::cuda {

inline constexpr int kTmaAlignmentBytes = 16;

bool tma_can_address(const View<4>& view);

// Both need rows that are contiguous and 16-byte aligned. Threads copy whole vectors of that size.
enum class RowReader : uint8_t { kTma, kThreads };

bool can_read(RowReader reader, const View<4>& view, int columns);

class Repack {
 public:
  // Reserves room only if the view needs a copy. That has `lead` more columns, before the others.
  void plan(const View<4>& source, const std::array<int, 4>& sizes, Workspace& workspace,
            RowReader reader, int lead = 0);
  bool is_needed() const { return static_cast<bool>(source_); }
  // Returns the view.
  const View<4>& run(void* stream) const;

  View<4> view;  // The reader can read it, once the copy has run.
  std::array<int, 4> shape{};

 private:
  View<4> source_;
  std::array<int, 4> copied_shape_{};
  int lead_ = 0;
};

}  // namespace softfuse::cuda
