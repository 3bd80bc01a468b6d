// Widens FP8 keys where they lie, since shared memory has no room for a queue of narrow rows.
// DeepSeek's latents are multiplied by their scales too. The value warps do this, as they would
// mostly wait, and fewer warps would not hide the latency of shared memory.
#pragma once

#include "arch/sm90/attention_mla/key_rows.cuh"

namespace softfuse::sm90::mla {

// One warp's rows of a block.
template <class Config>
class Widener {
 public:
  SOFTFUSE_DEVICE Widener(const ForwardParams& params, SharedStorage<Config>& shared, KeyRing ring,
                          int warp)
      : params_(params), shared_(shared), ring_(ring), first_row_(warp * kOwnSteps * kStepRows) {}

  // Q K^T can start on the first slice.
  SOFTFUSE_DEVICE void run() const {
    widen(0);
    ptx::fence_proxy_async();
    shared_.key_pipeline.commit(ring_[0]);
    widen(1);
    widen(kRotary);
    ptx::fence_proxy_async();
    shared_.key_pipeline.commit(ring_[1]);
    shared_.key_pipeline.commit(ring_[kRotary]);
  }

 private:
  static constexpr bool kIsScaled = Config::kHasTokenScales;
  static constexpr int kOwnSteps = kBlockKeys / kValueWarps / kStepRows;

  SOFTFUSE_DEVICE void widen(int slice) const {
    shared_.kv.landed[ring_[slice].index].wait(ring_[slice].phase);
    if (kIsScaled && slice == kRotary) return;
    kIsScaled || params_.problem.k.dtype == DType::kFloat8E4M3 ? widen_from<Float8E4M3>(slice)
                                                               : widen_from<Float8E5M2>(slice);
  }

  template <class Narrow>
  SOFTFUSE_DEVICE void widen_from(int slice) const {
    // Nothing that follows from the lane may be kept, since the sums leave few registers.
    const int lane = ptx::opaque(ptx::lane());
    const int row = first_row_ + lane / kRowLanes;
    const int byte = lane % kRowLanes * ptx::kCopyBytes;
    uint4 words[kSliceGroups][kOwnSteps];
    float scales[kSliceGroups][kOwnSteps] = {};
#pragma unroll
    for (int group = 0; group < groups_of(slice); ++group) {
      const auto narrow =
          StageVecs::plain(shared_.keys.narrow_address(ring_, slice, group), row, byte);
#pragma unroll
      for (int step = 0; step < kOwnSteps; ++step) {
        words[group][step] = ptx::load_shared(narrow[step]);
        if constexpr (kIsScaled)
          scales[group][step] =
              shared_.kv.scales[ring_[slice].index][group][row + step * kStepRows];
      }
    }
    // The wide rows replace those that the other lanes have read.
    __syncwarp();
    // The lanes that fill a group's second panel start with their other vector, in other banks.
    const bool starts_high = 2 * byte >= kPanelRowBytes;
    if (slice == kRotary && starts_high) return;
#pragma unroll
    for (int group = 0; group < groups_of(slice); ++group) {
      const auto wide = StageVecs::swizzled(shared_.keys.address(ring_, slice, group), row,
                                            2 * byte + (starts_high ? ptx::kCopyBytes : 0));
#pragma unroll
      for (int step = 0; step < kOwnSteps; ++step) {
        const auto [low, high] = bits_as<std::array<uint2, 2>>(words[group][step]);
        const float scale = scales[group][step];
        ptx::store_shared(wide[step], widen_vec<Narrow>(starts_high ? high : low, scale));
        ptx::store_shared(wide[step] ^ ptx::kCopyBytes,
                          widen_vec<Narrow>(starts_high ? low : high, scale));
      }
    }
  }

  template <class Narrow>
  static SOFTFUSE_DEVICE uint4 widen_vec(uint2 narrow, float scale) {
    const auto scaled = [&](uint32_t halves) {
      if constexpr (!kIsScaled) return halves;
      return ptx::pack<typename Config::Element>(ptx::unpack<Float16>(halves, 0) * scale,
                                                 ptx::unpack<Float16>(halves, 1) * scale);
    };
    const uint2 first = ptx::widen_fp8<Narrow>(narrow.x);
    const uint2 second = ptx::widen_fp8<Narrow>(narrow.y);
    return {scaled(first.x), scaled(first.y), scaled(second.x), scaled(second.y)};
  }

  const ForwardParams& params_;
  SharedStorage<Config>& shared_;
  KeyRing ring_;
  int first_row_;
};

}  // namespace softfuse::sm90::mla
