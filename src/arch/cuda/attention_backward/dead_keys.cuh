// A tile of keys that also makes dQ multiplies all its keys by their dS. A key that no query keeps
// has a dS of 0, but may hold NaN, so it is cleared first. That hides nothing in a key that is
// kept: its NaN reaches the gradients through the lse.
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "base/element.h"

namespace softfuse::backward {

// Of vectors of 16 bytes in shared memory. `address_of(index)` gives each one's.
template <class Input, int kVecs>
SOFTFUSE_DEVICE void clear_non_finite(auto address_of) {
  constexpr uint32_t kExponents = std::is_same_v<Input, BFloat16> ? 0x7F807F80 : 0x7C007C00;
  constexpr uint32_t kSigns = 0x80008000;
  // Only the largest exponent carries into the sign.
  const auto signs = [](uint32_t pair) {
    return ((pair & kExponents) + (kSigns - kExponents)) & kSigns;
  };
  uint32_t any = 0;
#pragma unroll
  for (int vec = 0; vec < kVecs; ++vec) {
    const auto [x, y, z, w] = ptx::load_shared(address_of(vec));
    any |= signs(x) | signs(y) | signs(z) | signs(w);
  }
  if (!__any_sync(ptx::kAllLanes, any != 0)) return;
  const auto cleared = [&](uint32_t pair) { return pair & ~((signs(pair) >> 15) * 0xFFFF); };
#pragma unroll 1
  for (int vec = 0; vec < kVecs; ++vec) {
    const auto [x, y, z, w] = ptx::load_shared(address_of(vec));
    ptx::store_shared(address_of(vec), {cleared(x), cleared(y), cleared(z), cleared(w)});
  }
}

}  // namespace softfuse::backward
