// The instructions that a warp's lanes execute together, as the PTX manual defines them.
#pragma once

#include <cstdint>

namespace softfuse::emulator {

void bar_warp_sync(uint32_t member_mask);

// shfl.sync, of one register or two. A source lane that takes no part gives poison.
uint64_t shfl_sync(uint32_t member_mask, uint64_t value, int source_lane);

// vote.sync.ballot
uint32_t vote_ballot(uint32_t member_mask, bool predicate);

// ldmatrix.sync.aligned.m8n8.x4{.trans}.shared.b16
void ldmatrix_x4(uint32_t* registers, uint32_t row_address, bool is_transposed);

// mma.sync.aligned.row.col with float32 accumulators: m16n8k16 for `BFloat16` and `Float16`, and
// m16n8k8 for `float`, which is read as TF32. The manual leaves the rounding of its sums open; here
// they round to nearest, where the hardware truncates.
template <class Element>
void mma_sync(float* accumulators, const uint32_t* a, const uint32_t* b);

}  // namespace softfuse::emulator
