// A single thread's accesses. A copy passes through registers, and is complete when it returns.
#pragma once

#include "arch/cuda/ptx/warp.cuh"

namespace softfuse::ptx {

inline constexpr int kCopyBytes = 16;

// A dead copy reads these. With a branch, each load would wait for the one before.
static __device__ uint4 zeros;

template <int kBytes>
SOFTFUSE_DEVICE void cp_async_part(uint32_t destination, const std::byte* source, bool is_live) {
  using Words =
      std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, uint32_t>>;
  amdgcn::ds_write(destination,
                   amdgcn::global_load<Words>(is_live ? source : static_cast<const void*>(&zeros)));
}

SOFTFUSE_DEVICE void cp_async(uint32_t destination, const std::byte* source, bool is_live) {
  cp_async_part<kCopyBytes>(destination, source, is_live);
}

SOFTFUSE_DEVICE void cp_async_if(uint32_t destination, const std::byte* source, bool is_wanted) {
  if (is_wanted) cp_async(destination, source, /*is_live=*/true);
}

SOFTFUSE_DEVICE void cp_async_commit() {}
template <int kPendingGroups>
SOFTFUSE_DEVICE void cp_async_wait() {}
SOFTFUSE_DEVICE void cp_async_wait_all() {}

SOFTFUSE_DEVICE uint4 load_shared(uint32_t address) { return amdgcn::ds_read<uint4>(address); }
SOFTFUSE_DEVICE void store_shared(uint32_t address, uint4 words) {
  amdgcn::ds_write(address, words);
}

SOFTFUSE_DEVICE void add_to_global(float* address, float value) { atomicAdd(address, value); }
SOFTFUSE_DEVICE void add_to_global(float2* address, float2 pair) {
  add_to_global(&address->x, pair.x);
  add_to_global(&address->y, pair.y);
}

SOFTFUSE_DEVICE void prefetch(const void* /*address*/) {}
SOFTFUSE_DEVICE void prefetch_parameters(const auto& /*params*/) {}

}  // namespace softfuse::ptx
