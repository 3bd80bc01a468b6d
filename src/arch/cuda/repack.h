// Copies an input that a kernel cannot read into the workspace.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/view.h"
#include "base/workspace.h"

namespace softfuse::cuda {

inline constexpr int kTmaAlignmentBytes = 16;

bool tma_can_address(const View<4>& view);

// Both need rows that are contiguous and 16-byte aligned. Threads copy whole vectors of that size.
enum class RowReader : uint8_t { kTma, kThreads };

bool can_read(RowReader reader, const View<4>& view, int columns);

class Repack {
 public:
  // Reserves room only if the view needs a copy.
  Repack(const View<4>& source, const std::array<int, 4>& shape, WorkspaceLayout& workspace,
         RowReader reader);

  bool is_needed() const { return offset_.has_value(); }

  // A view that the reader can read, once the copy has run.
  View<4> view_in(std::byte* workspace) const;
  // Returns that view.
  View<4> run(std::byte* workspace, void* stream) const;

 private:
  View<4> source_;
  View<4> copy_;
  std::array<int, 4> shape_;
  std::optional<size_t> offset_;
};

}  // namespace softfuse::cuda
