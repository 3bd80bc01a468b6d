// Copies an input that TMA cannot read into the workspace.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/workspace.h"
#include "math/view.h"

namespace softfuse::cuda {

class Repack {
 public:
  // Reserves room only if the view needs a copy.
  Repack(const View<4>& source, const std::array<int, 4>& shape, WorkspaceLayout& workspace);

  bool is_needed() const { return offset_.has_value(); }

  // Returns a view that TMA can read.
  View<4> run(std::byte* workspace, void* stream) const;

 private:
  View<4> source_;
  View<4> copy_;
  std::array<int, 4> shape_;
  std::optional<size_t> offset_;
};

}  // namespace softfuse::cuda
