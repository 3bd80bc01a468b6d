// A consumer: one warpgroup that takes 64 rows of one tile through both GEMMs and the softmax.
//
// The tensor cores keep only some 14 bits of an FP8 sum. So each block's P V starts from 0, and the
// threads add it to the running sums in float32.
#pragma once

#include "arch/cuda/attention/epilogue.cuh"
#include "arch/sm90/attention_8bit/queries.cuh"
#include "arch/sm90/attention_8bit/softmax.cuh"
#include "arch/sm90/ptx/wgmma_8bit.cuh"
#include "arch/sm90/tile/gemm.cuh"

namespace softfuse::sm90::eight_bit {

// What a consumer's warp keeps from one tile to the next.
template <class Config>
struct ConsumerState {
  int warp;  // Among the consumers'
  // Of its turns, or of MLA's exchange. The first warpgroup need not wait for its first turn.
  uint32_t phase = !Config::kShape.is_mla() && warp < ptx::kWarpgroupWarps;
  tile::PipelineState<Config::kShape.key_stages> keys{};
  tile::PipelineState<Config::kShape.value_stages> values{};
};

template <class Config>
class Consumer {
 public:
  SOFTFUSE_DEVICE Consumer(const Params& params, SharedStorage<Config>& shared,
                           ConsumerState<Config>& state, const WorkTile& work)
      : params_(params), shared_(shared), state_(state), work_(work) {}

  SOFTFUSE_DEVICE void run() {
    ping_pongs_ = !kShape.is_mla() && ptx::uniform(work_.ping_pongs) != 0;
    block_ = work_.blocks.last();
    block_.index = ptx::uniform(block_.index);
    if constexpr (kShape.is_mla()) {
      // The queries' tile is the staging too.
      Config::Staging::wait_until_sent();
      meet();
      write_queries();
      take_blocks_in_pairs();
      meet();
      static_assert(sizeof(shared_.queries) >=
                    SharedStorage<Config>::kConsumerWarps * sizeof(typename Config::Staging));
      store(reinterpret_cast<typename Config::Staging*>(shared_.queries));
    } else {
      if (ptx::uniform(work_.missing_rows) >= (row_group() + 1) * ptx::kWgmmaRows) return sit_out();
      write_queries();
#pragma unroll 1
      for (; block_.index >= 0; --block_.index) add_values(find_probs());
      store(shared_.staging.data());
    }
  }

  // For the epilogue.
  SOFTFUSE_DEVICE SoftmaxState state(int row) const {
    return softmax_.state(row,
                          kSkipsOffset ? units_.offset[row] * params_.problem.modifier.scale : 0);
  }

 private:
  using Rows = cuda::WarpRows<Config>;
  static constexpr Shape kShape = Config::kShape;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  static constexpr bool kIsPlain = are_dot_products(Config::kScores);
  // The keys' mean adds the same to each plain score of a row, so only the lse needs it.
  static constexpr bool kSkipsOffset = kIsPlain && Config::kIsInt8;

  // P V takes the registers of the scores. It comes in parts, so that adding one overlaps the next.
  static constexpr int kPartColumns = 64;
  static constexpr int kParts = Config::kOwnColumns / kPartColumns;
  using Product = tile::Accumulator<kPartColumns>;
  using BlockScores = tile::Accumulator<kBlockKeys>;
  using BlockProbs = Probs<kBlockKeys>;

  SOFTFUSE_DEVICE int warpgroup() const { return state_.warp / ptx::kWarpgroupWarps; }
  SOFTFUSE_DEVICE int value_part() const { return warpgroup() % kShape.value_parts(); }
  SOFTFUSE_DEVICE int row_group() const {
    return (warpgroup() / kShape.value_parts() + work_.rotation) % Config::kRowGroups;
  }

  SOFTFUSE_DEVICE int row_in_group() const {
    return ptx::opaque(state_.warp) % ptx::kWarpgroupWarps * kWarpRows;
  }
  SOFTFUSE_DEVICE Rows rows() const {
    return {params_, work_, row_group() * ptx::kWgmmaRows + row_in_group()};
  }
  SOFTFUSE_DEVICE auto& query_tile() const {
    return shared_.queries[warpgroup() / kShape.value_parts()];
  }

  SOFTFUSE_DEVICE float2 take_turn() {
    return ping_pongs_ ? shared_.turns.take(state_.warp, state_.phase) : float2{-0.0F, -0.0F};
  }
  SOFTFUSE_DEVICE void pass_turn(float sum) {
    if constexpr (!kShape.is_mla()) shared_.turns.pass(state_.warp, ping_pongs_, sum);
  }

  // A short tile has no rows for it.
  SOFTFUSE_DEVICE void sit_out() {
#pragma unroll 1
    for (; block_.index >= 0; --block_.index) {
      shared_.key_pipeline.skip(state_.keys);
      take_turn();
      pass_turn(0);
      shared_.value_pipeline.skip(state_.values);
    }
  }

  // The warps that share the queries' tile.
  SOFTFUSE_DEVICE void meet() const {
    ptx::bar_sync<kShape.value_parts() * ptx::kWarpgroupThreads>(1 + warpgroup() /
                                                                         kShape.value_parts());
  }

  SOFTFUSE_DEVICE void store(typename Config::Staging* staging) {
    cuda::Epilogue<Config>(rows(), value_part()).store(sums_, *this, staging[state_.warp]);
  }

  SOFTFUSE_DEVICE void write_queries() {
    units_ = QueryWriter<Config>(rows()).write(params_, query_tile(), row_in_group(), value_part());
    ptx::fence_proxy_async();
    factors_ = rows().load_factors({1, 1});
    sums_ = {};
    meet();
  }

  // Each consumer takes Q K^T and the softmax of one block, and then its own columns of P V of
  // both.
  SOFTFUSE_DEVICE void take_blocks_in_pairs() {
    const bool is_second = value_part() == 1;
#pragma unroll 1
    for (int left = block_.index + 1; left > 0; left -= 2, state_.phase ^= 1) {
      block_.index = left - 1 - value_part();
      if (is_second) state_.keys.advance();
      BlockProbs probs = block_.index >= 0 ? find_probs() : BlockProbs{};
      if (!is_second && left > 1) state_.keys.advance();

      shared_.exchange[0].share_first(state_.warp, state_.phase, probs);
      add_values(probs);
      probs = shared_.exchange[0].share_second(state_.warp, state_.phase);
      if (left > 1) add_values(probs);
    }
  }

  SOFTFUSE_DEVICE void start_scores() {
    const auto queries = query_tile().operand();
    const auto keys = shared_.keys[state_.keys.index].operand();
    tile::prepare(scores_);
#pragma unroll
    for (int k = 0; k < kShape.dim; k += ptx::kByteMmaDepth) {
      if constexpr (Config::kIsInt8) {
        ptx::add_int8_wgmma(scores_.values, queries.columns_from(k), keys.columns_from(k));
      } else {
        ptx::Wgmma<Float8E4M3, kBlockKeys, false>::issue(scores_.values, queries.columns_from(k),
                                                         keys.columns_from(k), k > 0);
      }
    }
    ptx::wgmma_commit();
  }

  SOFTFUSE_DEVICE BlockProbs find_probs() {
    // An INT8 GEMM that starts from here gives floats.
    if constexpr (Config::kIsInt8) scores_.update([](float, int, int) { return kIntegerOrigin; });
    shared_.key_pipeline.wait(state_.keys);
    const float key_scale = Config::scale_of(shared_.keys[state_.keys.index]);
    start_scores();
    Config::fence_scale();

    if (Config::kLists && (kShape.is_mla() || block_.index % 32 == 31))
      block_.partial_bits = work_.blocks.find_partial_bits<1>(cuda::Warp{}, block_.index);
    const bool is_partial = block_.is_partial<Config::kLists>();
    tile::ColumnMask mask;
    if (is_partial) mask = rows().mask(block_.index);
    RowValues units;
    RowValues scales;
    for (int row = 0; row < tile::kThreadRows; ++row) {
      units[row] = units_.unit[row] * key_scale;
      const float scale =
          (kIsPlain ? units[row] : 1) * (rows().softmax_scale(factors_, row) * kLog2E);
      scales[row] = scale < FLT_MIN ? FLT_MIN : scale;
    }

    ptx::fence_operand(scales);
    tile::finish<0>(scores_);
    shared_.key_pipeline.release_and_advance(state_.keys);
    if constexpr (!kIsPlain) {
      scores_.update([&](float score, int row, int) {
        if constexpr (!Config::kIsInt8) return score * units[row];
        return fmaf(score, units[row], fmaf(-kIntegerOrigin, units[row], units_.offset[row]));
      });
      rows().modify(scores_, block_.index, factors_);
    }
    if (is_partial) scores_.keep(mask, -kInfinity);

    BlockProbs probs;
    BlockSoftmax<kBlockKeys, kSkipsOffset> softmax;
    const bool can_fold = softmax.measure(scores_, scales, probs);
    // One vote serves for both rare cases. MLA's consumers follow each other's blocks too, later.
    const bool follows = !kShape.is_mla();
    if (__any_sync(ptx::kAllLanes, !can_fold | (follows && softmax_.lags(probs)))) [[unlikely]] {
      if (!__all_sync(ptx::kAllLanes, can_fold)) softmax.subtract_maxima(scores_, probs);
      if (follows) softmax_.follow(probs, sums_);
    }
    softmax.exponentiate(scores_, take_turn(), probs, [&](float sum) { pass_turn(sum); });
    if constexpr (cuda::kHasDropout<Config> && !kIsPlain) {
      if (params_.problem.dropout) probs.keep(rows().survivors(block_.index, factors_));
    }
    return probs;
  }

  SOFTFUSE_DEVICE void start_values(Product& product, const BlockProbs& probs, int part) const {
    const auto values = shared_.values[state_.values.index].operand().from(
        value_part() * Config::kOwnColumns + part * kPartColumns, 0);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kBlockKeys; k += ptx::kByteMmaDepth) {
      ptx::Wgmma<Float8E4M3, kPartColumns, false>::issue(product.values, probs.words + k / 8,
                                                         values.columns_from(k), k > 0);
    }
    ptx::wgmma_commit();
  }

  SOFTFUSE_DEVICE void add_values(const BlockProbs& probs) {
    shared_.value_pipeline.wait(state_.values);
    const float scale = Config::scale_of(shared_.values[state_.values.index]);
    Product products[2];
    start_values(products[0], probs, 0);
    RowValues weights;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Product& product = products[part % 2];
      const bool is_last = part + 1 == kParts;
      if (!is_last) start_values(products[1 - part % 2], probs, part + 1);
      if (part == 0) {
        Config::fence_scale();
        if (kShape.is_mla() && __any_sync(ptx::kAllLanes, softmax_.lags(probs))) [[unlikely]]
          softmax_.follow(probs, sums_);
        for (int row = 0; row < tile::kThreadRows; ++row)
          weights[row] = softmax_.weigh(probs, row) * scale;
      }
      is_last ? tile::finish<0>(product) : tile::finish<1>(product);
      if (is_last) shared_.value_pipeline.release_and_advance(state_.values);
#pragma unroll
      for (int i = 0; i < product.kCount; ++i) {
        float& sum = sums_.values[part * product.kCount + i];
        sum = fmaf(product.values[i], weights[element_row(i)], sum);
      }
    }
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  ConsumerState<Config>& state_;
  const WorkTile& work_;

  bool ping_pongs_;
  KeyBlocks::Iterator block_;
  typename Rows::Factors factors_;
  QueryUnits units_;
  RunningSoftmax softmax_;
  BlockScores scores_;
  tile::Accumulator<Config::kOwnColumns> sums_;
};

}  // namespace softfuse::sm90::eight_bit
