#include "softfuse/tensor.h"

#include <algorithm>

#include "base/errors.h"

namespace softfuse {

Dims::Dims(std::span<const int64_t> values) : rank_(static_cast<int>(values.size())) {
  require(values.size() <= kMaxRank, "a tensor has ", values.size(), " axes; the limit is ",
          kMaxRank);
  std::ranges::copy(values, values_.begin());
}

Tensor Tensor::contiguous(void* data, DType dtype, const Dims& shape, Device device) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return {data, dtype, shape, strides, device};
}

}  // namespace softfuse
