// Divides by a number that the host knows, with one multiplication. A GPU takes some 150 clocks
// over `/`, which shows where a whole CTA waits for one thread.
#pragma once

#include <bit>

#include "base/portable.h"

namespace softfuse {

class Divisor {
 public:
  Divisor() = default;
  // A positive number.
  explicit Divisor(int value)
      : value_(value),
        shift_(31 + static_cast<int>(std::bit_width(static_cast<uint32_t>(value - 1)))),
        inverse_(static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift_, value))) {}

  SOFTFUSE_INLINE int value() const { return value_; }

  // These take counts, which are never negative.
  SOFTFUSE_INLINE int quotient(int count) const {
    return static_cast<int>(uint64_t{inverse_} * static_cast<uint32_t>(count) >> shift_);
  }
  SOFTFUSE_INLINE int remainder(int count) const { return count - quotient(count) * value_; }
  SOFTFUSE_INLINE int quotient_up(int count) const {
    return count == 0 ? 0 : quotient(count - 1) + 1;
  }

 private:
  int value_ = 0;
  int shift_ = 0;
  uint32_t inverse_ = 0;
};

}  // namespace softfuse
