// Lets the host read index tensors, to raise on values that a GPU kernel would turn into NaN.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/view.h"
#include "softfuse/context.h"
#include "softfuse/tensor.h"

namespace softfuse {

class HostReader {
 public:
  HostReader(Device device, const Context& context);

  // Always on the CPU. On a GPU reading has to wait for the stream, so it is allowed only when
  // SOFTFUSE_CHECK=1 and no graph is being captured.
  bool may_read() const;

  // The view that it returns lasts as long as the reader.
  template <int kRank>
  View<kRank> read(View<kRank> view, const std::array<int, size_t{kRank}>& shape) {
    int64_t first = 0;
    int64_t end = size_of(view.dtype);
    for (int axis = 0; axis < kRank; ++axis) {
      if (shape[axis] == 0) return view;
      const int64_t reach = view.stride_bytes[axis] * (shape[axis] - 1);
      (reach < 0 ? first : end) += reach;
    }
    view.data = bytes_on_host(view.data + first, end - first) - first;
    return view;
  }

 private:
  std::byte* bytes_on_host(std::byte* bytes, size_t count);

  Device device_;
  [[maybe_unused]] void* stream_;
  std::vector<std::vector<std::byte>> copies_;
};

}  // namespace softfuse
