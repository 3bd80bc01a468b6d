// The instructions of a wave. The emulator replaces this file, and runs all that is built on it.
//
// `members` are the lanes that are sure to be there. Only the emulator needs them, since a wave's
// lanes run in lock step.
#pragma once

#include "base/element.h"

namespace softfuse::amdgcn {

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

SOFTFUSE_DEVICE unsigned work_item() { return __builtin_amdgcn_workitem_id_x(); }

SOFTFUSE_DEVICE uint32_t ds_bpermute(uint64_t /*members*/, int source_lane, uint32_t value) {
  return __builtin_amdgcn_ds_bpermute(4 * source_lane, value);
}

SOFTFUSE_DEVICE uint64_t ballot(uint64_t members, bool is_set) {
  return __builtin_amdgcn_ballot_w64(is_set) & members;
}

SOFTFUSE_DEVICE void wave_barrier(uint64_t /*members*/) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

SOFTFUSE_DEVICE void s_barrier(int /*line*/) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// The compiler would take a struct apart, and move each half alone.
template <class T>
using Whole = std::conditional_t<sizeof(T) <= 4, T, Vector<uint32_t, (sizeof(T) + 3) / 4>>;

template <class T>
SOFTFUSE_DEVICE T ds_read(uint32_t address) {
  const Whole<T> words = *static_cast<const Whole<T>*>(__cvta_shared_to_generic(address));
  return __builtin_bit_cast(T, words);
}

template <class T>
SOFTFUSE_DEVICE void ds_write(uint32_t address, T value) {
  *static_cast<Whole<T>*>(__cvta_shared_to_generic(address)) = __builtin_bit_cast(Whole<T>, value);
}

SOFTFUSE_DEVICE uint32_t lds_address(const void* pointer) {
  return reinterpret_cast<uintptr_t>((__attribute__((address_space(3))) const void*)pointer);
}

// A flat load would also count as one from the LDS, and hold up its readers.
template <class T>
SOFTFUSE_DEVICE T global_load(const void* address) {
  const Whole<T> words = *(__attribute__((address_space(1))) const Whole<T>*)address;
  return __builtin_bit_cast(T, words);
}

// D += A B, 16 x 16 over 64 bytes of depth. Lane 16 q + i has quarter q of the depth, for row i of
// A and for column i of B. It has rows 4 q to 4 q + 3 of D's column i.
template <class Element>
SOFTFUSE_DEVICE void mfma(float (&sums)[4], uint4 a, uint4 b) {
  auto d = bits_as<Vector<float, 4>>(sums);
  if constexpr (std::is_same_v<Element, float>) {
    const auto left = bits_as<Vector<float, 4>>(a);
    const auto right = bits_as<Vector<float, 4>>(b);
#pragma unroll
    for (int k = 0; k < 4; ++k)
      d = __builtin_amdgcn_mfma_f32_16x16x4f32(left[k], right[k], d, 0, 0, 0);
  } else {
#ifdef __gfx950__
    using Halves =
        Vector<std::conditional_t<std::is_same_v<Element, Float16>, _Float16, __bf16>, 8>;
    if constexpr (std::is_same_v<Element, Float16>) {
      d = __builtin_amdgcn_mfma_f32_16x16x32_f16(bits_as<Halves>(a), bits_as<Halves>(b), d, 0, 0,
                                                 0);
    } else {
      d = __builtin_amdgcn_mfma_f32_16x16x32_bf16(bits_as<Halves>(a), bits_as<Halves>(b), d, 0, 0,
                                                  0);
    }
#else
    using Halves = Vector<std::conditional_t<std::is_same_v<Element, Float16>, _Float16, short>, 4>;
    const auto left = bits_as<std::array<Halves, 2>>(a);
    const auto right = bits_as<std::array<Halves, 2>>(b);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      if constexpr (std::is_same_v<Element, Float16>) {
        d = __builtin_amdgcn_mfma_f32_16x16x16f16(left[k], right[k], d, 0, 0, 0);
      } else {
        d = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(left[k], right[k], d, 0, 0, 0);
      }
    }
#endif
  }
  memcpy(sums, &d, sizeof(d));
}

// Only gfx950 has an instruction for bfloat16.
template <class Element>
SOFTFUSE_DEVICE uint32_t narrow(float low, float high) {
  using Half = std::conditional_t<std::is_same_v<Element, Float16>, _Float16, __bf16>;
  return bits_as<uint32_t>(__builtin_convertvector((Vector<float, 2>{low, high}), Vector<Half, 2>));
}

SOFTFUSE_DEVICE float widen_float16(uint16_t bits) { return bits_as<_Float16>(bits); }

SOFTFUSE_DEVICE uint32_t pk_mul_f16(uint32_t a, uint32_t b) {
  return bits_as<uint32_t>(bits_as<Vector<_Float16, 2>>(a) * bits_as<Vector<_Float16, 2>>(b));
}

SOFTFUSE_DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }

SOFTFUSE_DEVICE int opaque(int value) {
  asm volatile("" : "+v"(value));
  return value;
}

}  // namespace softfuse::amdgcn
