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
    const int first_row = state_.warp % ptx::kWarpgroupWarps * kWarpRows;
    units_ = QueryWriter<Config>(rows()).write(params_, query_tile(), first_row);
    ptx::fence_proxy_async();
    factors_ = rows().load_factors({1, 1});
    block_ = work_.blocks.last();
    block_.index = ptx::uniform(block_.index);
    sums_ = {};
    ptx::bar_sync<ptx::kWarpgroupThreads>(1 + state_.warp / ptx::kWarpgroupWarps);

#pragma unroll 1
    for (; block_.index >= 0; --block_.index) {
      start_scores();
      take_softmax();
      add_values();
    }
    cuda::Epilogue<Config>(rows(), 0).store(sums_, *this, shared_.staging[state_.warp]);
  }

  // For the epilogue.
  SOFTFUSE_DEVICE SoftmaxState state(int row) const {
    return softmax_.state(row,
                          kSkipsOffset ? units_.offset[row] * params_.problem.modifier.scale : 0);
  }

 private:
  using Rows = cuda::WarpRows<Config>;
  static constexpr Shape kShape = Config::kShape;
  static constexpr bool kIsPlain = are_dot_products(Config::kScores);
  // The keys' mean adds the same to each plain score of a row, so only the lse needs it.
  static constexpr bool kSkipsOffset = kIsPlain && Config::kIsInt8;

  // P V takes the registers of the scores. It comes in parts, so that adding one overlaps the next.
  static constexpr int kPartColumns = kBlockKeys / 2;
  static constexpr int kParts = kShape.dim_v / kPartColumns;
  using Product = tile::Accumulator<kPartColumns>;

  SOFTFUSE_DEVICE Rows rows() const {
    return {params_, work_, ptx::opaque(state_.warp) * kWarpRows};
  }
  SOFTFUSE_DEVICE auto& query_tile() const {
    return shared_.queries[state_.warp / ptx::kWarpgroupWarps];
  }

  SOFTFUSE_DEVICE void start_scores() {
    // An INT8 GEMM that starts from here gives floats.
    if constexpr (Config::kIsInt8) scores_.update([](float, int, int) { return kIntegerOrigin; });
    shared_.key_pipeline.wait(state_.keys);
    key_scale_ = shared_.keys[state_.keys.index].scale;
    const ptx::MatrixDescriptor queries = query_tile().operand();
    const ptx::MatrixDescriptor keys = shared_.keys[state_.keys.index].operand();
    tile::prepare(scores_);
#pragma unroll
    for (int k = 0; k < kShape.dim; k += ptx::kByteMmaDepth) {
      const ptx::MatrixDescriptor left = queries + query_tile().offset(0, k);
      const ptx::MatrixDescriptor right = keys + shared_.keys[0].offset(0, k);
      if constexpr (Config::kIsInt8) {
        ptx::add_int8_wgmma(scores_.values, left, right);
      } else {
        ptx::Wgmma<Float8E4M3, kBlockKeys, false>::issue(scores_.values, left, right, k > 0);
      }
    }
    ptx::wgmma_commit();
  }

  SOFTFUSE_DEVICE void start_values(Product& product, int part) {
    const ptx::MatrixDescriptor values = shared_.values[state_.values.index].operand();
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kBlockKeys; k += ptx::kByteMmaDepth) {
      ptx::Wgmma<Float8E4M3, kPartColumns, false>::issue(
          product.values, probs_.words + k / 8,
          values + shared_.values[0].offset(part * kPartColumns, k), k > 0);
    }
    ptx::wgmma_commit();
  }

  SOFTFUSE_DEVICE void add_values() {
    shared_.value_pipeline.wait(state_.values);
    const float scale = shared_.values[state_.values.index].scale;
    Product products[2];
    start_values(products[0], 0);
    const RowValues weights = {softmax_.weight(0) * scale, softmax_.weight(1) * scale};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Product& product = products[part % 2];
      if (part + 1 < kParts) {
        start_values(products[1 - part % 2], part + 1);
        tile::finish<1>(product);
      } else {
        tile::finish<0>(product);
        shared_.value_pipeline.release_and_advance(state_.values);
      }
#pragma unroll
      for (int i = 0; i < product.kCount; ++i) {
        float& sum = sums_.values[part * product.kCount + i];
        sum = fmaf(product.values[i], weights[element_row(i)], sum);
      }
    }
  }

  SOFTFUSE_DEVICE void take_softmax() {
    if (Config::kLists && block_.index % 32 == 31)
      block_.partial_bits = work_.blocks.find_partial_bits<1>(cuda::Warp{}, block_.index);
    const bool is_partial = block_.is_partial<Config::kLists>();
    tile::ColumnMask mask;
    if (is_partial) mask = rows().mask(block_.index);
    RowValues units;
    RowValues scales;
    for (int row = 0; row < tile::kThreadRows; ++row) {
      units[row] = units_.unit[row] * key_scale_;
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
    softmax_.absorb(scores_, scales, probs_, sums_);
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  ConsumerState<Config>& state_;
  const WorkTile& work_;

  KeyBlocks::Iterator block_;
  typename Rows::Factors factors_;
  QueryUnits units_;
  float key_scale_;
  BlockSoftmax<kSkipsOffset> softmax_;
  BlockScores scores_;
  Probs probs_;
  tile::Accumulator<kShape.dim_v> sums_;
};

}  // namespace softfuse::sm90::eight_bit
