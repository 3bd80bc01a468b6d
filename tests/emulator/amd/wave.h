// The instructions that a wave's lanes execute together, as AMD's CDNA ISA guides define them.
#pragma once

#include <cstdint>

namespace softfuse::emulator {

// A source lane that takes no part gives poison.
uint32_t ds_bpermute(uint64_t members, int source_lane, uint32_t value);

// A comparison into a pair of scalar registers.
uint64_t ballot(uint64_t members, bool is_set);

// Traps unless the whole wave comes from the same line.
void s_barrier(int line);

// v_mfma_f32_16x16xK, for a K of 4 `count`. Each lane brings that many values of A and of B.
template <class Element>
void mfma_16x16(float (&d)[4], const Element* a, const Element* b, int count);

}  // namespace softfuse::emulator
