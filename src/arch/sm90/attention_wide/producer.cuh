// The producer: one warp that fills the stages, in the order in which the consumers take them.
#pragma once

#include "arch/sm90/attention/fetch.cuh"
#include "arch/sm90/attention_wide/shared_storage.cuh"

namespace softfuse::sm90::wide {

template <class Config>
class Producer {
 public:
  static constexpr bool kFetchesByWarp = Config::kLists;

  SOFTFUSE_DEVICE Producer(const Params& params, SharedStorage<Config>& shared)
      : params_(params), shared_(shared), filler_(params, shared) {}

  SOFTFUSE_DEVICE void run() {
    ptx::prefetch_tensormap(params_.prefill_queries);
    ptx::prefetch_tensormap(params_.keys);
    ptx::prefetch_tensormap(params_.values);
    shared_.scheduler.template for_each_work<Config::kLists>([&](const WorkTile& work) {
      load_score_operands(work);
      if (work.blocks.count <= kNoticeBlocks) shared_.scheduler.request_by_warp();
      filler_.await_probs();
      load_value_operands(work);
    });
  }

  static SOFTFUSE_DEVICE void fetch(const Params& params, SharedStorage<Config>& shared) {
    const ClusterShape& cluster = params.cluster;
    const Worker worker{static_cast<int>(blockIdx.x) / cluster.size(), cluster.rows(),
                        cluster.segment_blocks};
    Fetcher<Config, SharedStorage<Config>>(params, shared, worker)
        .run(worker.index / 2 * params.stagger_ns);
  }

 private:
  // The next tile is fetched when this many blocks of keys are left to load.
  static constexpr int kNoticeBlocks = 4;

  SOFTFUSE_DEVICE const ClusterShape& cluster() const { return params_.cluster; }
  SOFTFUSE_DEVICE const Batch& batch() const { return params_.problem.batch; }

  // Blocks past the last are empty.
  static SOFTFUSE_DEVICE Range keys_of(const WorkTile& work, int block) {
    return block * kBlockKeys < Config::count_columns(work.blocks)
               ? work.blocks.keys_of<Config::kLists>(block, kBlockKeys)
               : Range{};
  }

  // Two tiles are fetched one after the other, and read their keys at about the same time.
  SOFTFUSE_DEVICE uint64_t policy_for_keys(const WorkTile& work) const {
    const bool has_two_readers = work.sequence.queries.size() <= 2 * work.shape.tokens &&
                                 params_.schedule.tilings[kDecodes].group == work.heads;
    return ptx::cache_policy(has_two_readers ? ptx::Reuse::kOnce : ptx::Reuse::kUsual);
  }

  SOFTFUSE_DEVICE void load_score_operands(const WorkTile& work) {
    const int round_blocks = cluster().across * Config::kOwnBlocks;
    const tile::RowRun queries =
        work.query_run(batch(), cluster().rows() - filler_.coord().row * kBlockRows);
#pragma unroll 1
    for (int first = 0; first < work.blocks.count; first += round_blocks) {
      tile::RowRun keys[Config::kOwnBlocks];
#pragma unroll
      for (int own = 0; own < Config::kOwnBlocks; ++own) {
        const int block = first + filler_.coord().column * Config::kOwnBlocks + own;
        keys[own] = work.key_run(batch(), keys_of(work, block), kBlockKeys);
      }
      const ptx::Reuse reuse =
          first + round_blocks < work.blocks.count ? ptx::Reuse::kUsual : ptx::Reuse::kOnce;
      filler_.load_for_scores({work.query_map(params_), ptx::cache_policy(reuse)}, queries,
                              kBoxRows >> work.shape.heads_log2,
                              {params_.keys, policy_for_keys(work)}, keys, params_.problem.dim);
    }
  }

  SOFTFUSE_DEVICE void load_value_operands(const WorkTile& work) {
#pragma unroll 1
    for (int part = filler_.coord().column; part < cluster().parts; part += cluster().across) {
#pragma unroll 1
      for (int block = 0; block < work.blocks.count; ++block) {
        const bool is_last_part = part + cluster().across >= cluster().parts;
        if (is_last_part && block > 0 && block + kNoticeBlocks == work.blocks.count)
          shared_.scheduler.request_by_warp();
        // A short block lies at the end of its steps.
        const Range keys = keys_of(work, block);
        filler_.load_for_values(block, probs_policy(work.blocks.count),
                                {params_.values, policy_for_keys(work)},
                                work.key_run(batch(), keys, kBlockKeys), part,
                                work.blocks.is_listed<Config::kLists>()
                                    ? 0
                                    : (kBlockKeys - keys.size()) / Config::kStepDepth);
      }
    }
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  StageFiller<Config> filler_;
};

}  // namespace softfuse::sm90::wide
