// The loader: one warp that fills the stages, with its share of what its crew has in common.
#pragma once

#include "attention/sm90/wide/shared_storage.cuh"

namespace softfuse::sm90::wide {

template <class Config>
class Loader {
 public:
  SOFTFUSE_DEVICE Loader(const Params& params, SharedStorage<Config>& shared)
      : params_(params), shared_(shared), seat_(params) {}

  SOFTFUSE_DEVICE void run() {
    hw::prefetch_map(params_.prefill_queries);
    hw::prefetch_map(params_.keys);
    hw::prefetch_map(params_.values);
    uint32_t parity = 0;
    if (params_.stagger_ns > 0) __nanosleep(blockIdx.x / (2 * crew().size()) * params_.stagger_ns);
    shared_.for_each_work([&](const Assignment& work) {
      load_score_operands(work);
      if (blockIdx.x % crew().size() == 0 && work.blocks <= kNoticeBlocks) ask_for_work();
      shared_.weighed.wait_or_trap(parity);
      parity ^= 1;
      hw::publish_global_writes();
      load_value_operands(work);
    });
  }

 private:
  // The next tile is drawn when this many blocks of keys are left to load.
  static constexpr int kNoticeBlocks = 4;

  SOFTFUSE_DEVICE const Crew& crew() const { return params_.crew; }
  SOFTFUSE_DEVICE const Batch& batch() const { return params_.problem.batch; }

  SOFTFUSE_DEVICE void ask_for_work() {
    if (hw::elect_lane()) shared_.wants_work.arrive();
    __syncwarp();
  }

  // Two tiles are drawn one after the other, and read their keys at about the same time.
  SOFTFUSE_DEVICE uint64_t policy_for_keys(const Assignment& work) const {
    const bool has_two_readers = work.sequence.queries.size() <= 2 * work.shape.tokens &&
                                 params_.schedule.tilings[kDecodes].group == work.heads;
    return hw::cache_policy(has_two_readers ? hw::Reuse::kOnce : hw::Reuse::kUsual);
  }

  // Calls `load(stage, filled)` in one lane.
  template <class Load>
  SOFTFUSE_DEVICE void fill_stage(Load load) {
    hw::Barrier& filled = shared_.stage_ring.claim(place_);
    if (hw::elect_lane()) {
      filled.arrive_and_expect(sizeof(Stage<Config>));
      load(shared_.stages[place_.slot], filled);
    }
    __syncwarp();
    place_.advance();
  }

  SOFTFUSE_DEVICE void load_score_operands(const Assignment& work) {
    constexpr int kBlockBoxes = kBlockKeys / kBoxRows;
    const int round_blocks = crew().across * Config::kOwnBlocks;
    const tile::RowRun queries = work.query_run(batch(), crew().rows() - seat_.row * kBlockRows);
    const int box_tokens = kBoxRows >> work.shape.heads_log2;
    const uint64_t key_policy = policy_for_keys(work);
    const CUtensorMap& query_map = work.query_map(params_);
#pragma unroll 1
    for (int first = 0; first < work.blocks; first += round_blocks) {
      const bool is_last = first + round_blocks >= work.blocks;
      const uint64_t query_policy =
          hw::cache_policy(is_last ? hw::Reuse::kOnce : hw::Reuse::kUsual);
      tile::RowRun keys[Config::kOwnBlocks];
#pragma unroll
      for (int own = 0; own < Config::kOwnBlocks; ++own) {
        const int block = first + seat_.column * Config::kOwnBlocks + own;
        keys[own] = work.key_run(batch(), block_or_none(work.keys, block), kBlockKeys);
      }
#pragma unroll 1
      for (int column = 0; column < params_.problem.dim; column += Config::kStepDepth) {
        fill_stage([&](Stage<Config>& stage, hw::Barrier& filled) {
#pragma unroll
          for (int box = 0; box < kBlockRows / kBoxRows; ++box) {
            if ((box & (crew().across - 1)) != seat_.column) continue;
            hw::load_box_for(seat_.same_rows, query_map,
                             queries.after(box * box_tokens).origin(column),
                             stage.left[box].address(), filled, query_policy);
          }
#pragma unroll
          for (int box = 0; box < Config::kOwnColumns / kBoxRows; ++box) {
            if ((box & (crew().down - 1)) != seat_.row) continue;
            hw::load_box_for(
                seat_.same_columns, params_.keys,
                keys[box / kBlockBoxes].after(box % kBlockBoxes * kBoxRows).origin(column),
                stage.keys.panel_address(0, box * kBoxRows), filled, key_policy);
          }
        });
      }
    }
  }

  SOFTFUSE_DEVICE void load_value_operands(const Assignment& work) {
#pragma unroll 1
    for (int part = seat_.column; part < crew().parts; part += crew().across) {
#pragma unroll 1
      for (int block = 0; block < work.blocks; ++block) {
        const bool is_near_end = part + crew().across >= crew().parts && block > 0 &&
                                 block + kNoticeBlocks == work.blocks;
        if (blockIdx.x % crew().size() == 0 && is_near_end) ask_for_work();
        load_block(work, block, part * Config::kOwnColumns);
      }
    }
  }

  // A short block lies at the end of its steps.
  SOFTFUSE_DEVICE void load_block(const Assignment& work, int block, int first_column) {
    const Range keys = block_or_none(work.keys, block);
    const uint64_t key_policy = policy_for_keys(work);
    const tile::RowRun values = work.key_run(batch(), keys, kBlockKeys);
#pragma unroll 1
    for (int step = (kBlockKeys - keys.size()) / Config::kStepDepth; step < Config::kBlockSteps;
         ++step) {
      fill_stage([&](Stage<Config>& stage, hw::Barrier& filled) {
        const std::byte* weights =
            Place::weights(params_) + (block * Config::kBlockSteps + step) * kStepBytes;
        const int share = kStepBytes >> (crew().across - 1);
        hw::load_bytes_for(seat_.same_rows, weights + seat_.column * share, share,
                           stage.left[seat_.column].address(), filled, weight_policy(work));
#pragma unroll
        for (int panel = 0; panel < stage.values.kPanels; ++panel) {
          if ((panel & (crew().down - 1)) != seat_.row) continue;
          hw::load_box_for(seat_.same_columns, params_.values,
                           values.after(step * Config::kStepDepth)
                               .origin(first_column + panel * stage.values.kPanelColumns),
                           stage.values.panel_address(panel, 0), filled, key_policy);
        }
      });
    }
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  Place seat_;
  tile::Cursor<kStages> place_;
};

}  // namespace softfuse::sm90::wide
