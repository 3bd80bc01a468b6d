// Changes to a number that other threads may be changing too.
#pragma once

#include <atomic>

#include "base/portable.h"

namespace softfuse {

// Returns the old sum.
template <class T>
SOFTFUSE_INLINE T add_atomically(T& sum, T term) {
#ifdef SOFTFUSE_ON_GPU
  return atomicAdd(&sum, term);
#else
  return std::atomic_ref<T>(sum).fetch_add(term, std::memory_order_relaxed);
#endif
}

template <class Int>
SOFTFUSE_INLINE void raise_atomically(Int& largest, Int value) {
#ifdef SOFTFUSE_ON_GPU
  if (__ldcg(&largest) < value) atomicMax(&largest, value);
#else
  const std::atomic_ref<Int> shared(largest);
  for (Int seen = shared; seen < value && !shared.compare_exchange_weak(seen, value);) {
  }
#endif
}

// `largest` has the bits of a float's magnitude. NaN counts as the largest.
SOFTFUSE_INLINE void raise_magnitude(uint32_t& largest, float value) {
  raise_atomically<uint32_t>(largest, bits_as<uint32_t>(value) & INT32_MAX);
}

SOFTFUSE_INLINE void raise_flag(uint8_t& flag) {
#ifdef SOFTFUSE_ON_GPU
  if (flag == 0) flag = 1;
#else
  std::atomic_ref(flag).store(1, std::memory_order_relaxed);
#endif
}

}  // namespace softfuse
