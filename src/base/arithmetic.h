// How tensor cores multiply a call's operands.
#pragma once

#include "base/element.h"

namespace softfuse {

enum class Arithmetic : uint8_t { kBFloat16, kFloat16, kTf32, kFp32 };

template <Arithmetic kArithmetic>
using OperandOf =
    std::conditional_t<kArithmetic == Arithmetic::kBFloat16, BFloat16,
                       std::conditional_t<kArithmetic == Arithmetic::kFloat16, Float16, float>>;

inline const char* name(Arithmetic arithmetic) {
  return std::array{"bfloat16", "float16", "tf32", "fp32"}[static_cast<int>(arithmetic)];
}

// Calls `use` with it as a std::integral_constant.
void with_arithmetic(Arithmetic arithmetic, auto use) {
  using enum Arithmetic;
  if (arithmetic == kBFloat16) return use(std::integral_constant<Arithmetic, kBFloat16>());
  if (arithmetic == kFloat16) return use(std::integral_constant<Arithmetic, kFloat16>());
  if (arithmetic == kTf32) return use(std::integral_constant<Arithmetic, kTf32>());
  use(std::integral_constant<Arithmetic, kFp32>());
}

}  // namespace softfuse
