// Emulates the header of this name under src/.
#pragma once

#include <cfloat>
#include <cmath>

#include "amd/wave.h"
#include "base/element.h"
#include "machine/gpu.h"
#include "machine/memory.h"

namespace softfuse::amdgcn {

inline unsigned work_item() { return emulator::special_registers.tid.x; }

using emulator::ballot, emulator::ds_bpermute, emulator::s_barrier;

inline void wave_barrier(uint64_t members) { ballot(members, false); }

template <class T>
T ds_read(uint32_t address) {
  return *reinterpret_cast<const T*>(emulator::access_shared(address, sizeof(T)));
}

template <class T>
void ds_write(uint32_t address, T value) {
  *reinterpret_cast<T*>(emulator::access_shared(address, sizeof(T))) = value;
}

inline uint32_t lds_address(const void* pointer) { return emulator::to_shared_address(pointer); }

template <class T>
T global_load(const void* address) {
  emulator::check_alignment(address, sizeof(T));
  return *static_cast<const T*>(address);
}

template <class Element>
void mfma(float (&sums)[4], uint4 a, uint4 b) {
  constexpr int kValues = sizeof(uint4) / sizeof(Element);
  const auto left = bits_as<std::array<Element, kValues>>(a);
  const auto right = bits_as<std::array<Element, kValues>>(b);
  const bool is_gfx950 = emulator::gpu_hardware().minor == 5;
  const int count = std::is_same_v<Element, float> ? 1 : is_gfx950 ? 8 : 4;
  for (int first = 0; first < kValues; first += count)
    emulator::mfma_16x16(sums, left.data() + first, right.data() + first, count);
}

template <class Element>
uint32_t narrow(float low, float high) {
  return Element(low).bits | uint32_t{Element(high).bits} << 16;
}

inline float widen_float16(uint16_t bits) { return static_cast<float>(bits_as<Float16>(bits)); }

inline uint32_t pk_mul_f16(uint32_t a, uint32_t b) {
  return narrow<Float16>(widen_float16(a) * widen_float16(b),
                         widen_float16(a >> 16) * widen_float16(b >> 16));
}

// v_exp_f32 gives no subnormal number.
inline float exp2(float x) {
  const float power = std::exp2(x);
  return power < FLT_MIN ? 0 : power;
}

inline int opaque(int value) { return value; }

}  // namespace softfuse::amdgcn
