// The loader: one warp that fills the stages, in the order in which the consumers take them.
#pragma once

#include "arch/sm90/attention_wide/shared_storage.cuh"

namespace softfuse::sm90::wide {

template <class Config>
class Loader {
 public:
  SOFTFUSE_DEVICE Loader(const Params& params, SharedStorage<Config>& shared)
      : params_(params), shared_(shared), filler_(params, shared) {}

  SOFTFUSE_DEVICE void run() {
    hw::prefetch_map(params_.prefill_queries);
    hw::prefetch_map(params_.keys);
    hw::prefetch_map(params_.values);
    if (params_.stagger_ns > 0) {
      shared_.work_ring.wait({});
      __nanosleep(blockIdx.x / (2 * crew().size()) * params_.stagger_ns);
    }
    shared_.for_each_work([&](const Assignment& work) {
      load_score_operands(work);
      if (work.blocks <= kNoticeBlocks) shared_.ask_for_work();
      filler_.await_weights();
      load_value_operands(work);
    });
  }

 private:
  // The next tile is drawn when this many blocks of keys are left to load.
  static constexpr int kNoticeBlocks = 4;

  SOFTFUSE_DEVICE const Crew& crew() const { return params_.crew; }
  SOFTFUSE_DEVICE const Batch& batch() const { return params_.problem.batch; }

  // Two tiles are drawn one after the other, and read their keys at about the same time.
  SOFTFUSE_DEVICE uint64_t policy_for_keys(const Assignment& work) const {
    const bool has_two_readers = work.sequence.queries.size() <= 2 * work.shape.tokens &&
                                 params_.schedule.tilings[kDecodes].group == work.heads;
    return hw::cache_policy(has_two_readers ? hw::Reuse::kOnce : hw::Reuse::kUsual);
  }

  SOFTFUSE_DEVICE void load_score_operands(const Assignment& work) {
    const int round_blocks = crew().across * Config::kOwnBlocks;
    const tile::RowRun queries =
        work.query_run(batch(), crew().rows() - filler_.seat().row * kBlockRows);
#pragma unroll 1
    for (int first = 0; first < work.blocks; first += round_blocks) {
      tile::RowRun keys[Config::kOwnBlocks];
#pragma unroll
      for (int own = 0; own < Config::kOwnBlocks; ++own) {
        const int block = first + filler_.seat().column * Config::kOwnBlocks + own;
        keys[own] = work.key_run(batch(), block_or_none(work.keys, block), kBlockKeys);
      }
      const hw::Reuse reuse =
          first + round_blocks < work.blocks ? hw::Reuse::kUsual : hw::Reuse::kOnce;
      filler_.load_for_scores({work.query_map(params_), hw::cache_policy(reuse)}, queries,
                              kBoxRows >> work.shape.heads_log2,
                              {params_.keys, policy_for_keys(work)}, keys, params_.problem.dim);
    }
  }

  SOFTFUSE_DEVICE void load_value_operands(const Assignment& work) {
#pragma unroll 1
    for (int part = filler_.seat().column; part < crew().parts; part += crew().across) {
#pragma unroll 1
      for (int block = 0; block < work.blocks; ++block) {
        const bool is_last_part = part + crew().across >= crew().parts;
        if (is_last_part && block > 0 && block + kNoticeBlocks == work.blocks)
          shared_.ask_for_work();
        // A short block lies at the end of its steps.
        const Range keys = block_or_none(work.keys, block);
        filler_.load_for_values(block, weight_policy(work.blocks),
                                {params_.values, policy_for_keys(work)},
                                work.key_run(batch(), keys, kBlockKeys), part,
                                (kBlockKeys - keys.size()) / Config::kStepDepth);
      }
    }
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  StageFiller<Config> filler_;
};

}  // namespace softfuse::sm90::wide
