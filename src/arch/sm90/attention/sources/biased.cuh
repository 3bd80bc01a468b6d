// The KV source for tensors with a float bias, which warps 0 and 1 load through TMA.
//
// Each consumer has one stage of two panels. That is a block of a 16-bit bias, or one of its two
// parts in float32. The consumer moves it to registers while Q K^T runs, so the next has a whole
// block's time to arrive.
#pragma once

#include "arch/sm90/attention/sources/tensor.cuh"
#include "arch/sm90/bias_box.h"

namespace softfuse::sm90 {

struct BiasedSource : TensorSource {
  static constexpr int kWarps = 3;
  static constexpr int kPartKeys = 64;
  using Stage = tile::SharedTile<uint16_t, ptx::kWgmmaRows, 2 * kPartKeys>;

  template <class Config>
  struct Storage {
    SOFTFUSE_DEVICE void init_barriers() {
      for (auto& pipeline : pipelines) pipeline.init(ptx::kWarpgroupWarps);
    }

    Stage stages[Config::kRowGroups];
    tile::Pipeline<1> pipelines[Config::kRowGroups];
  };

  static SOFTFUSE_DEVICE BiasBox box_of(const ForwardParams& params) {
    const int heads_log2 = params.schedule.tilings[kPrefills].shape.heads_log2;
    return {params.problem.modifier.bias, 1 << heads_log2, ptx::kWgmmaRows >> heads_log2};
  }

  static SOFTFUSE_DEVICE bool is_float(const ForwardParams& params) {
    return params.problem.modifier.bias.dtype == DType::kFloat32;
  }

  // How far past a part's first column its box starts. The columns before that are masked.
  static SOFTFUSE_DEVICE int shift_of(Range keys) { return -keys.end & (kBiasAlignment - 1); }

  template <class Config>
  static SOFTFUSE_DEVICE void supply(const ForwardParams& params, SharedStorage<Config>& shared,
                                     int warp) {
    ptx::prefetch_tensormap(params.bias);
    constexpr int kOwnGroups = ceil_div(Config::kRowGroups, 2);
    const int bytes = 2 * box_of(params).rows() * kPanelRowBytes;
    tile::PipelineState<1> states[kOwnGroups];
    shared.scheduler.for_each_work([&](const WorkTile& work) {
      // A step must take less time than a block's GEMMs, so all else is worked out here.
      const tile::RowRun run = work.query_run(params.problem.batch, 0);
      const int head = ptx::uniform(run.head);
      const int first_token = ptx::uniform(run.tokens.begin);
      const int sequence = ptx::uniform(run.sequence);
      int offsets[kOwnGroups];
      for (int own = 0; own < kOwnGroups; ++own)
        offsets[own] = ptx::uniform(offset_of<Config>(params, work, 2 * own + warp));
      const int loads = ptx::uniform(work.blocks.count) << is_float(params);
#pragma unroll 1
      for (int load = 0; load < loads; ++load) {
        const int block = (loads - 1 - load) >> is_float(params);
        const auto start_of = [&](int part) {
          const Range keys = work.blocks.keys_of<true, 2>(block, 2 * kPartKeys, part);
          return ptx::uniform(keys.end - kPartKeys + shift_of(keys));
        };
        const int first = start_of(is_float(params) ? load % 2 : 0);
        const int starts[] = {first, is_float(params) ? first + kPartKeys / 2 : start_of(1)};
#pragma unroll
        for (int own = 0; own < kOwnGroups; ++own) {
          if (offsets[own] == kNoRows) continue;
          const int group = 2 * own + warp;
          ptx::Mbarrier& full_barrier = shared.kv.pipelines[group].acquire(states[own]);
          states[own].advance();
          if (ptx::elect_one()) {
            full_barrier.arrive_expect_tx(bytes);
            for (int panel = 0; panel < 2; ++panel) {
              ptx::tma_load(params.bias,
                            {{starts[panel], head, offsets[own], first_token, sequence}},
                            shared.kv.stages[group].panel_address(panel, 0), full_barrier,
                            ptx::cache_policy(ptx::Reuse::kUsual));
            }
          }
          __syncwarp();
        }
      }
    });
  }

 private:
  static constexpr int kNoRows = INT32_MIN;

  // From the tile's first query to that of a consumer's box.
  template <class Config>
  static SOFTFUSE_DEVICE int offset_of(const ForwardParams& params, const WorkTile& work,
                                       int group) {
    const int first_row = Config::first_row_of(group * ptx::kWarpgroupWarps, work.rotation);
    if (group >= Config::kRowGroups || work.missing_rows >= first_row + ptx::kWgmmaRows)
      return kNoRows;
    if (params.problem.modifier.bias.stride_bytes[2] == 0) return 0;
    return (first_row - work.missing_rows) >> work.shape.heads_log2;
  }
};

// A consumer warp's rows of one block. All calls are made by the whole warp.
template <class Config>
class BlockBias {
 public:
  // `warp` counts among the consumers' warps.
  SOFTFUSE_DEVICE BlockBias(const ForwardParams& params, SharedStorage<Config>& shared, int warp,
                            tile::PipelineState<1>& state)
      : params_(params), storage_(shared.kv), warp_(warp), state_(state) {}

  // Of the lane's first row for ldmatrix. It is the same in every block.
  SOFTFUSE_DEVICE uint32_t matrix_address() const {
    return ptx::opaque(stage().address() + swizzled_offset(ptx::kWgmmaRows,
                                                           box_row(ptx::lane() % 16),
                                                           ptx::lane() / 16 * 16));
  }

  // While Q K^T runs. Only a partial block can have a short part.
  SOFTFUSE_DEVICE void load(const KeyBlocks& blocks, int block, bool is_partial, uint32_t address) {
    int shifts[2] = {};
    for (int part = 0; part < 2 && is_partial; ++part) {
      shifts[part] = Config::shift_of(blocks.keys_of<true, 2>(block, 2 * Config::kPartKeys, part));
    }
    second_shift_ = shifts[1];
    if (Config::is_float(params_)) return load_floats(shifts[0]);
    pipeline().wait(state_);
    if ((shifts[0] | shifts[1]) != 0) [[unlikely]] {
      load_halves(words_, stage().panel_address(0, 0), shifts[0]);
      return load_halves(words_ + kPartPairs, stage().panel_address(1, 0), shifts[1]);
    }
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      ptx::ldmatrix(words_ + i,
                    (address ^ 8 * (i % kPartPairs)) + i / kPartPairs * Config::Stage::kPanelBytes);
    }
  }

  // Turns dot products into scores.
  SOFTFUSE_DEVICE void add_to(tile::Accumulator<2 * Config::kPartKeys>& dots) {
    const ScoreModifier& modifier = params_.problem.modifier;
    const auto add = [&](int begin, int end, auto term) {
#pragma unroll
      for (int i = begin; i < end; ++i)
        dots.values[i] = fmaf(dots.values[i], modifier.scale, term(i));
    };
    const auto add_halves = [&]<class Half>(Half) {
      add(0, 2 * kWords, [&](int i) { return ptx::unpack<Half>(words_[i / 2], i % 2); });
    };
    if (modifier.bias.dtype == DType::kBFloat16 && Config::box_of(params_).rows() == 1) {
      // A thread's two rows have the same terms, which are then widened once.
      add(0, 2 * kWords, [&](int i) { return ptx::unpack<BFloat16>(words_[i / 4 * 2], i % 2); });
    } else if (modifier.bias.dtype == DType::kBFloat16) {
      add_halves(BFloat16{});
    } else if (modifier.bias.dtype == DType::kFloat16) {
      add_halves(Float16{});
    } else {
      add(0, kWords, [&](int i) { return bits_as<float>(words_[i]); });
      load_floats(second_shift_);
      add(kWords, 2 * kWords, [&](int i) { return bits_as<float>(words_[i - kWords]); });
      return;
    }
    // Only now, or this could overtake the loads.
    ptx::fence_operand(dots.values);
    pipeline().release_and_advance(state_);
  }

 private:
  static constexpr int kWords = Config::kPartKeys / 2;
  static constexpr int kPartPairs = kWords / 2;

  SOFTFUSE_DEVICE auto& stage() const { return storage_.stages[warp_ / ptx::kWarpgroupWarps]; }
  SOFTFUSE_DEVICE auto& pipeline() const {
    return storage_.pipelines[warp_ / ptx::kWarpgroupWarps];
  }

  // Where one of the warp's rows lies in the box.
  SOFTFUSE_DEVICE int box_row(int row) const {
    const BiasBox box = Config::box_of(params_);
    row += ptx::opaque(warp_) % ptx::kWarpgroupWarps * kWarpRows;
    const int query = row >> params_.schedule.tilings[kPrefills].shape.heads_log2;
    return (query & (box.queries - 1)) * box.heads + (row & (box.heads - 1));
  }

  // Returns the thread's element i of a part.
  template <class Element>
  SOFTFUSE_DEVICE auto elements_of(uint32_t panel, int shift) const {
    const auto* const first = static_cast<const std::byte*>(__cvta_shared_to_generic(panel));
    return [=, upper = box_row(fragment_row(ptx::lane(), 0)),
            lower = box_row(fragment_row(ptx::lane(), 1)),
            first_column =
                fragment_first_column(ptx::opaque(ptx::lane())) - shift](int i) -> uint32_t {
      const int column =
          i < 4 ? max(first_column + element_column(i), 0) : first_column + element_column(i);
      return load_from<Element>(first + swizzled_offset(ptx::kWgmmaRows,
                                                        element_row(i) == 0 ? upper : lower,
                                                        column * sizeof(Element)));
    };
  }

  SOFTFUSE_DEVICE void load_halves(uint32_t* pairs, uint32_t panel, int shift) const {
    const auto element = elements_of<uint16_t>(panel, shift);
#pragma unroll
    for (int i = 0; i < kPartPairs; ++i) pairs[i] = element(2 * i) | element(2 * i + 1) << 16;
  }

  SOFTFUSE_DEVICE void load_floats(int shift) {
    const auto element = elements_of<uint32_t>(stage().address(), shift);
    pipeline().wait(state_);
#pragma unroll
    for (int i = 0; i < kWords; ++i) words_[i] = element(i);
    // The second part should be on its way before the first is used.
    ptx::fence_proxy_async();
    __syncwarp();
    pipeline().release_and_advance(state_);
  }

  const ForwardParams& params_;
  typename Config::template Storage<Config>& storage_;
  int warp_;
  tile::PipelineState<1>& state_;
  int second_shift_;
  uint32_t words_[kWords];
};

}  // namespace softfuse::sm90
