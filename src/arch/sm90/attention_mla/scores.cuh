// The score warpgroup: Q K^T and the softmax, for all 64 rows of a tile.
//
// It hands a block's P on only as the next block's Q K^T ends. P V then has the tensor cores during
// that block's softmax, and does not compete with its Q K^T.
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
  // P is handed on when this much of Q K^T is left, which covers its way to the value warps.
  static constexpr int kLastColumns = 128;

  SOFTFUSE_DEVICE int thread() const { return warp_ * ptx::kWarpThreads + ptx::lane(); }
  SOFTFUSE_DEVICE int quad() const { return thread() / 4; }
  SOFTFUSE_DEVICE Rows rows_of(const WorkTile& work) const {
    return {params_, work, ptx::opaque(warp_) * kWarpRows};
  }

  SOFTFUSE_DEVICE void open_tile(const WorkTile& work) {
    auto& queries = shared_.queries[0][0];
    float units[tile::kThreadRows] = {1, 1};
    shared_.query_pipelines[0].wait(queries_);
    if constexpr (Config::kWidens) {
      // The softmax takes only the size of the keys' scale, so its sign goes into the queries.
      tile::RowNormaliser<typename Config::Input> normaliser(work.scales.key < 0, units);
      normaliser.measure(queries, warp_ * kWarpRows);
      normaliser.convert(queries, warp_ * kWarpRows);
      ptx::bar_sync<ptx::kWarpgroupThreads>(1);
    }
    held_queries_.load(queries, warp_ * kWarpRows);
    const Rows rows = rows_of(work);
    const auto factors = rows.load_factors(units);
    softmax_.reset({rows.softmax_scale(factors, 0), rows.softmax_scale(factors, 1)});
  }

  SOFTFUSE_DEVICE void take_block(const WorkTile& work, KeyBlocks::Iterator block,
                                  bool owes_probs) {
    // While it waits for memory, the value warps can free a stage.
    if (owes_probs && !__all_sync(ptx::kAllLanes, shared_.key_pipeline.is_full(keys_))) {
      hand_on();
      owes_probs = false;
    }
    shared_.key_pipeline.wait(keys_);
    BlockScores scores;
    tile::prepare(scores);
    start_scores(scores, 0, kDim - kLastColumns);
    start_scores(scores, kDim - kLastColumns, kDim);
    keys_.advance();
    ptx::wgmma_wait<1>();
    if (owes_probs) hand_on();
    tile::finish<0>(scores);
    if (block.index == 0) shared_.query_pipelines[0].release_and_advance(queries_);

    if (block.is_partial<false>()) scores.keep(rows_of(work).mask(block.index), -kInfinity);
    tile::Operand<Element, Config::kBlockKeys> probs;
    float2 factors{1, 1};
    softmax_.absorb(scores, probs, [&](const float(&own)[tile::kThreadRows]) {
      factors = {own[0], own[1]};
    });

    shared_.probs_pipeline.acquire(probs_);
    const auto* const pairs = probs.pairs;
    shared_.probs.fragments[0][thread()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    shared_.probs.fragments[1][thread()] = {pairs[4], pairs[5], pairs[6], pairs[7]};
    shared_.probs.factors[quad()] = factors;
  }

  SOFTFUSE_DEVICE void start_scores(BlockScores& scores, int begin, int end) const {
    using Mma = ptx::Wgmma<Element, Config::kBlockKeys, false>;
    const auto queries = shared_.queries[0][0].operand();
    const auto keys = shared_.keys[keys_.index].operand();
#pragma unroll
    for (int k = begin; k < end; k += ptx::kMmaDepth) {
      if (k < Config::kHeldColumns) {
        Mma::issue(scores.values, held_queries_.columns_from(k), keys.columns_from(k), k > 0);
      } else {
        Mma::issue(scores.values, queries.columns_from(k), keys.columns_from(k), true);
      }
    }
    ptx::wgmma_commit();
  }

  SOFTFUSE_DEVICE void hand_on() {
    shared_.probs_pipeline.commit(probs_);
    probs_.advance();
  }

  const ForwardParams& params_;
  SharedStorage<Config>& shared_;
  int warp_;
  tile::PipelineState<1> queries_;
  tile::PipelineState<Config::kRow.key_stages> keys_;
  tile::PipelineState<1> probs_;
  tile::OnlineSoftmax<Element> softmax_;
  tile::Operand<Element, Config::kHeldColumns> held_queries_;
};

}  // namespace softfuse::sm90::mla
