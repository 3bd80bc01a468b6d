// The source for DeepSeek's cache: FP8 latents with a scale for each 128, and 16-bit rotary
// columns.
//
// Shared memory has no room for a queue of FP8 rows. So a lane copies each 16 values into the place
// of their own wider form, and dequantises them there. Warps 0 and 1 take the blocks in turns.
#pragma once

#include "arch/sm90/attention_mla/sources.cuh"

namespace softfuse::sm90::mla {

// Eight lanes share a row, and take one group of its columns at a time.
template <class Config>
class ScaledBlock {
 public:
  // Each lane looks up one row.
  SOFTFUSE_DEVICE ScaledBlock(const AttentionProblem& problem, const WorkTile& work, int block)
      : problem_(problem), kv_head_(work.kv_head) {
    const Range keys = work.blocks.keys_of<false>(block, Config::kBlockKeys);
    const int key = Config::first_key_of(keys) + ptx::lane();
    if (key >= max(keys.begin, work.first_live_key) && key < keys.end) {
      place_ = problem.pages.find(work.sequence.index, key);
      if (place_.page == kNoPage) work.has_bad_page = true;
    }
    if (place_.page != kNoPage) {
      for (int group = 0; group < kGroups; ++group) {
        scales_[group] = load_from<float>(
            problem.scaled_keys.scales.at(place_, kv_head_, group * kGroupColumns));
      }
    }
    __syncwarp();
  }

  SOFTFUSE_DEVICE void copy(uint32_t tile) const {
#pragma unroll 1
    for (int first = 0; first < Config::kBlockKeys; first += kStepRows) {
      const int row = first + row_in_step();
      const int page = __shfl_sync(ptx::kAllLanes, place_.page, row);
      const int slot = __shfl_sync(ptx::kAllLanes, place_.slot, row);
      const std::byte* const latents = problem_.k.at(page, slot, kv_head_) + own_byte();
      for (int group = 0; group < kGroups; ++group)
        ptx::cp_async(own_vec(tile, row, group), latents + group * kGroupColumns, page != kNoPage);
      ptx::cp_async(tile + swizzled_offset(Config::kBlockKeys, row, 2 * kLatents + own_byte()),
                    problem_.scaled_keys.rope.at(page, slot, kv_head_) + own_byte(),
                    page != kNoPage);
    }
    ptx::cp_async_wait_all();
  }

  SOFTFUSE_DEVICE void dequantise(uint32_t tile) const {
#pragma unroll 1
    for (int first = 0; first < Config::kBlockKeys; first += kStepRows) {
      const int row = first + row_in_step();
      uint4 narrow[kGroups];
      float scales[kGroups];
      for (int group = 0; group < kGroups; ++group) {
        narrow[group] = ptx::load_shared(own_vec(tile, row, group));
        scales[group] = __shfl_sync(ptx::kAllLanes, scales_[group], row);
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint2 low{narrow[group].x, narrow[group].y};
        const uint2 high{narrow[group].z, narrow[group].w};
        const uint32_t vec = own_vec(tile, row, group);
        ptx::store_shared(vec, widen(starts_high() ? high : low, scales[group]));
        ptx::store_shared(vec ^ ptx::kCopyBytes, widen(starts_high() ? low : high, scales[group]));
      }
    }
    ptx::fence_proxy_async();
  }

 private:
  static constexpr int kGroups = kLatents / kGroupColumns;
  static constexpr int kRowLanes = kGroupColumns / ptx::kCopyBytes;
  static constexpr int kStepRows = ptx::kWarpThreads / kRowLanes;
  static_assert(Config::kBlockKeys == ptx::kWarpThreads);

  static SOFTFUSE_DEVICE int row_in_step() { return ptx::opaque(ptx::lane()) / kRowLanes; }
  static SOFTFUSE_DEVICE int own_byte() { return ptx::lane() % kRowLanes * ptx::kCopyBytes; }

  // A group fills two panels. The second's lanes start with their other vector, in other banks.
  static SOFTFUSE_DEVICE bool starts_high() { return 2 * own_byte() >= kPanelRowBytes; }
  static SOFTFUSE_DEVICE uint32_t own_vec(uint32_t tile, int row, int group) {
    const int byte = 2 * own_byte() + (starts_high() ? ptx::kCopyBytes : 0);
    return tile + swizzled_offset(Config::kBlockKeys, row, byte) +
           group * 2 * Config::KeyTile::kPanelBytes;
  }

  static SOFTFUSE_DEVICE uint4 widen(uint2 narrow, float scale) {
    const auto scaled = [&](uint32_t halves) {
      return ptx::pack<typename Config::Element>(ptx::unpack<Float16>(halves, 0) * scale,
                                                 ptx::unpack<Float16>(halves, 1) * scale);
    };
    const uint2 first = ptx::widen_fp8<Float8E4M3>(narrow.x);
    const uint2 second = ptx::widen_fp8<Float8E4M3>(narrow.y);
    return {scaled(first.x), scaled(first.y), scaled(second.x), scaled(second.y)};
  }

  const AttentionProblem& problem_;
  int kv_head_;
  KeyPlace place_{kNoPage, 0};
  float scales_[kGroups] = {};
};

struct ScaledPages : PageSource {
  template <class Config>
  static SOFTFUSE_DEVICE void supply(const ForwardParams& params, SharedStorage<Config>& shared,
                                     int warp) {
    for_each_block</*kTakesTurns=*/true>(
        shared, warp, [&](const WorkTile& work, int done, auto state) {
          const ScaledBlock<Config> block(params.problem, work, work.blocks.count - 1 - done);
          shared.key_pipeline.acquire(state);
          block.copy(shared.keys[state.index].address());
          block.dequantise(shared.keys[state.index].address());
          shared.key_pipeline.commit(state);
        });
  }
};

}  // namespace softfuse::sm90::mla
