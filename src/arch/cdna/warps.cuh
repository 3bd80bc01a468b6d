// CUDA's warps of 32 threads, two to each wave of 64 lanes.
//
// Lane 4 g + q of warp w is the wave's lane 16 q + 8 w + g. A quad then lies across the four
// quarters of the wave, and that is where MFMA leaves the columns of one row.
#pragma once

#include "arch/cdna/amdgcn.cuh"

namespace softfuse::cdna {

struct Index {
  unsigned x;
};

SOFTFUSE_DEVICE int wave_lane() { return amdgcn::work_item() % 64; }
SOFTFUSE_DEVICE int warp_in_wave() { return wave_lane() / 8 % 2; }
SOFTFUSE_DEVICE int warp_lane() { return wave_lane() % 8 * 4 + wave_lane() / 16; }
SOFTFUSE_DEVICE unsigned first_thread_of_warp() {
  return amdgcn::work_item() / 64 * 64 + warp_in_wave() * 32;
}

// Of the own warp's lane.
SOFTFUSE_DEVICE int wave_lane_of(int lane) { return lane % 4 * 16 + warp_in_wave() * 8 + lane / 4; }

// Between bit 4 g of a word and bit g of a byte.
SOFTFUSE_DEVICE uint32_t gather_nibbles(uint32_t bits) {
  bits &= 0x11111111;
  bits = (bits | bits >> 3) & 0x03030303;
  bits = (bits | bits >> 6) & 0x000F000F;
  return (bits | bits >> 12) & 0xFF;
}
SOFTFUSE_DEVICE uint32_t spread_to_nibbles(uint32_t byte) {
  byte = (byte | byte << 12) & 0x000F000F;
  byte = (byte | byte << 6) & 0x03030303;
  return (byte | byte << 3) & 0x11111111;
}

SOFTFUSE_DEVICE uint64_t wave_mask_of(uint32_t lanes) {
  uint64_t mask = 0;
#pragma unroll
  for (int q = 0; q < 4; ++q) mask |= uint64_t{gather_nibbles(lanes >> q)} << 16 * q;
  return mask << 8 * warp_in_wave();
}

SOFTFUSE_DEVICE uint32_t warp_mask_of(uint64_t lanes) {
  lanes >>= 8 * warp_in_wave();
  uint32_t mask = 0;
#pragma unroll
  for (int q = 0; q < 4; ++q) mask |= spread_to_nibbles(lanes >> 16 * q & 0xFF) << q;
  return mask;
}

}  // namespace softfuse::cdna

#define threadIdx \
  (softfuse::cdna::Index{softfuse::cdna::first_thread_of_warp() + softfuse::cdna::warp_lane()})

// A wave arrives as one, so its two warps must come by the same call.
SOFTFUSE_DEVICE void __syncthreads(int line = __builtin_LINE()) {
  softfuse::amdgcn::s_barrier(line);
}

static SOFTFUSE_DEVICE int __syncthreads_or(int predicate) {
  __shared__ int any;
  __syncthreads();
  if (threadIdx.x == 0) any = 0;
  __syncthreads();
  if (predicate != 0) any = 1;
  __syncthreads();
  return any;
}

SOFTFUSE_DEVICE void __syncwarp(unsigned mask = ~0U) {
  softfuse::amdgcn::wave_barrier(softfuse::cdna::wave_mask_of(mask));
}

SOFTFUSE_DEVICE unsigned __ballot_sync(unsigned mask, int predicate) {
  using namespace softfuse;
  return cdna::warp_mask_of(amdgcn::ballot(cdna::wave_mask_of(mask), predicate != 0));
}
SOFTFUSE_DEVICE int __any_sync(unsigned mask, int predicate) {
  return softfuse::amdgcn::ballot(softfuse::cdna::wave_mask_of(mask), predicate != 0) != 0;
}
SOFTFUSE_DEVICE int __all_sync(unsigned mask, int predicate) {
  return !__any_sync(mask, !predicate);
}

template <class T>
SOFTFUSE_DEVICE T __shfl_sync(unsigned mask, T value, int source_lane) {
  using namespace softfuse;
  auto words = bits_as<std::array<uint32_t, sizeof(T) / 4>>(value);
  for (uint32_t& word : words)
    word =
        amdgcn::ds_bpermute(cdna::wave_mask_of(mask), cdna::wave_lane_of(source_lane & 31), word);
  return bits_as<T>(words);
}
template <class T>
SOFTFUSE_DEVICE T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return __shfl_sync(mask, value, softfuse::cdna::warp_lane() ^ lane_mask);
}
template <class T>
SOFTFUSE_DEVICE T __shfl_up_sync(unsigned mask, T value, int delta) {
  const int lane = softfuse::cdna::warp_lane();
  return __shfl_sync(mask, value, lane >= delta ? lane - delta : lane);
}

// The mask is an aligned run of lanes, a power of two long.
SOFTFUSE_DEVICE int __reduce_min_sync(unsigned mask, int value) {
  for (int distance = __popc(mask) / 2; distance > 0; distance /= 2)
    value = softfuse::min(value, __shfl_xor_sync(mask, value, distance));
  return value;
}
SOFTFUSE_DEVICE int __reduce_max_sync(unsigned mask, int value) {
  return ~__reduce_min_sync(mask, ~value);
}
