// The score warpgroup: Q K^T and the softmax, for all 64 rows of a tile.
//
// It hands a block's P on only during the next block's Q K^T. The end of P V then has the tensor
// cores during that block's softmax.
#pragma once

#include "arch/cuda/attention/rows.cuh"
#include "arch/cuda/tile/online_softmax.cuh"
#include "arch/sm90/attention_mla/config.cuh"
#include "arch/sm90/tile/gemm.cuh"
#include "arch/sm90/tile/row_normaliser.cuh"

namespace softfuse::sm90::mla {

template <class Config>
class ScoreConsumer {
 public:
  // `warp` counts within the warpgroup.
  SOFTFUSE_DEVICE ScoreConsumer(const ForwardParams& params, SharedStorage<Config>& shared,
                                int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  SOFTFUSE_DEVICE void run() {
    shared_.scheduler.for_each_work([&](const WorkTile& work) {
      open_tile(work);
      KeyBlocks::Iterator block = work.blocks.last();
      block.index = ptx::uniform(block.index);
#pragma unroll 1
      for (bool owes_probs = false; block.index >= 0; --block.index, owes_probs = true) {
        take_block(work, block, owes_probs);
      }
      shared_.states[shared_.scheduler.stage_of(work)][quad()] = {
          {softmax_.state(0), softmax_.state(1)}};
      hand_on();
    });
  }

 private:
  using Element = typename Config::Element;
  using BlockScores = tile::Accumulator<Config::kBlockKeys>;
  using Rows = cuda::WarpRows<Config>;

  SOFTFUSE_DEVICE int quad() const { return ptx::opaque(threadIdx.x) % ptx::kWarpgroupThreads / 4; }
  SOFTFUSE_DEVICE Rows rows_of(const WorkTile& work) const {
    return {params_, work, ptx::opaque(warp_) * kWarpRows};
  }

  SOFTFUSE_DEVICE void open_tile(const WorkTile& work) {
    auto& queries = shared_.queries;
    shared_.query_pipeline.wait(queries_);
    held_queries_.load(queries, warp_ * kWarpRows);
    ptx::fence_proxy_async();
    shared_.query_pipeline.release_and_advance(queries_);
    shared_.query_pipeline.wait(queries_);
    float units[tile::kThreadRows] = {1, 1};
    if constexpr (Config::kWidens) {
      // The softmax takes only the size of the keys' scale, so its sign goes into the queries.
      tile::RowNormaliser<typename Config::Input> normaliser(work.scales.key < 0, units);
      normaliser.measure(queries, warp_ * kWarpRows);
      normaliser.convert(held_queries_);
      normaliser.convert(queries, warp_ * kWarpRows);
      ptx::bar_sync<ptx::kWarpgroupThreads>(1);
    }
    const Rows rows = rows_of(work);
    const auto factors = rows.load_factors(units);
    softmax_.reset({rows.softmax_scale(factors, 0), rows.softmax_scale(factors, 1)});
  }

  SOFTFUSE_DEVICE void take_block(const WorkTile& work, KeyBlocks::Iterator block,
                                  bool owes_probs) {
    // While it waits for memory, the value warps can free their stages.
    bool is_full[kSlices];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      is_full[slice] = shared_.key_pipeline.is_full(keys_[slice]);
    BlockScores scores;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (!__all_sync(ptx::kAllLanes, is_full[slice]) &&
          !__all_sync(ptx::kAllLanes, shared_.key_pipeline.is_full(keys_[slice]))) {
        if (owes_probs) hand_on();
        owes_probs = false;
        shared_.key_pipeline.wait(keys_[slice]);
      }
      slice == 0 ? tile::prepare(scores) : ptx::wgmma_fence();
#pragma unroll
      for (int group = 0; group < groups_of(slice); ++group) start_scores(scores, slice, group);
    }
    ptx::wgmma_commit();
    if (owes_probs) hand_on();
    tile::finish<0>(scores);
    if (block.index == 0) shared_.query_pipeline.release_and_advance(queries_);

    if (block.is_partial<false>()) scores.keep(rows_of(work).mask(block.index), -kInfinity);
    tile::Operand<Element, Config::kBlockKeys> probs;
    float2 factors{1, 1};
    softmax_.absorb(scores, probs, [&](const float(&own)[tile::kThreadRows]) {
      factors = {own[0], own[1]};
    });

    // Every warp's Q K^T has read all the rows that P replaces.
    ptx::bar_sync<ptx::kWarpgroupThreads>(1);
    probs_stage_ = keys_.rotary().index;
    shared_.keys.rotary[probs_stage_].store(probs.pairs, ptx::opaque(warp_) * kWarpRows);
    shared_.factors[probs_stage_][quad()] = factors;
    keys_.advance();
  }

  SOFTFUSE_DEVICE void start_scores(BlockScores& scores, int slice, int group) const {
    using Mma = ptx::Wgmma<Element, kBlockKeys, false>;
    const auto queries = shared_.queries.operand();
    using Group = typename KeyStages<Element>::Group;
    const typename Group::Described keys{
        {shared_.keys.address(keys_, slice, group), Group::kPanelBytes}};
#pragma unroll
    for (int k = 0; k < columns_of(slice, group).size(); k += ptx::kMmaDepth) {
      const int column = columns_of(slice, group).begin + k;
      if (column < kHeldColumns) {
        Mma::issue(scores.values, held_queries_.columns_from(column), keys.columns_from(k),
                   column > 0);
      } else {
        Mma::issue(scores.values, queries.columns_from(column - kHeldColumns), keys.columns_from(k),
                   true);
      }
    }
  }

  SOFTFUSE_DEVICE void hand_on() { shared_.has_probs[probs_stage_].arrive_by_warp(); }

  const ForwardParams& params_;
  SharedStorage<Config>& shared_;
  int warp_;
  tile::PipelineState<1> queries_;
  KeyRing keys_;
  int probs_stage_;  // Of the last block
  tile::OnlineSoftmax<Element> softmax_;
  tile::Operand<Element, kHeldColumns> held_queries_;
};

}  // namespace softfuse::sm90::mla
