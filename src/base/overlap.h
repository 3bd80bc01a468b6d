// Whether strided tensors share memory. Deciding that exactly is NP-hard, so these never miss an
// overlap, and clear the layouts that slicing and permuting one buffer give. No tensor is empty.
#pragma once

#include "softfuse/tensor.h"

namespace softfuse {

bool may_overlap_itself(const Tensor& tensor);
bool may_overlap(const Tensor& a, const Tensor& b);

}  // namespace softfuse
