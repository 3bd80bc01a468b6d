// The instruction sets that CPU kernels are compiled for, one object file each.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/hardware.h"

namespace softfuse::cpu {

// Each includes those before it.
enum class Isa : uint8_t { kBaseline, kAvx2, kAvx512 };

#ifdef __x86_64__
inline constexpr bool kHasX86Kernels = true;

inline Isa best_isa() {
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    return Isa::kAvx512;
  }
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return has_avx2 ? Isa::kAvx2 : Isa::kBaseline;
}
#else
inline constexpr bool kHasX86Kernels = false;

inline Isa best_isa() { return Isa::kBaseline; }
#endif

inline Hardware hardware_with(Isa isa) { return {.instruction_set = static_cast<int>(isa)}; }
inline Isa isa_of(const Hardware& hardware) { return static_cast<Isa>(hardware.instruction_set); }

// Calls `use` with the instruction set as a std::integral_constant.
auto with_isa(Isa isa, auto use) {
  if constexpr (kHasX86Kernels) {
    if (isa == Isa::kAvx512) return use(std::integral_constant<Isa, Isa::kAvx512>());
    if (isa == Isa::kAvx2) return use(std::integral_constant<Isa, Isa::kAvx2>());
  }
  return use(std::integral_constant<Isa, Isa::kBaseline>());
}

inline const char* name(Isa isa) {
  if (isa == Isa::kBaseline) return "baseline";
  return isa == Isa::kAvx2 ? "avx2" : "avx512";
}

}  // namespace softfuse::cpu
