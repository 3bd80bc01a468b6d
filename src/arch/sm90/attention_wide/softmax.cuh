// Turns a warp's scores into P, a round at a time, and writes it to the workspace.
#pragma once

#include "arch/cuda/attention/rows.cuh"
#include "arch/sm90/attention_wide/shared_storage.cuh"

namespace softfuse::sm90::wide {

// CTAs side by side take the same running maximum, so one factor for a round serves them both. All
// calls are made by the whole warp.
template <class Config>
class Softmax {
 public:
  SOFTFUSE_DEVICE Softmax(const Params& params, SharedStorage<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  SOFTFUSE_DEVICE void reset() {
    top_[0] = top_[1] = -kInfinity;
    sum_[0] = sum_[1] = 0;
  }

  SOFTFUSE_DEVICE void absorb(const tile::Accumulator<Config::kOwnColumns>& dots,
                              const WorkTile& work, const cuda::WarpRows<Config>& rows, int round) {
    const int first_block =
        (round * params_.cluster.across + CtaPlace<Config>(params_).column) * Config::kOwnBlocks;
    Block blocks[Config::kOwnBlocks];
    float tops[4] = {top_[0], -kInfinity, top_[1], -kInfinity};
#pragma unroll
    for (int own = 0; own < Config::kOwnBlocks; ++own) {
      blocks[own] = dots.template part<kBlockKeys>(own);
      make_scores(blocks[own], work, rows, first_block + own);
#pragma unroll
      for (int i = 0; i < Block::kCount; ++i)
        tops[i % 4] = fmaxf(tops[i % 4], blocks[own].values[i]);
    }
    float references[] = {fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])};
    reduce_rows(references, [](float a, float b) { return fmaxf(a, b); });
    move_references(references, round);
#pragma unroll
    for (int own = 0; own < Config::kOwnBlocks; ++own) {
      const int block = first_block + own;
      if (block >= work.blocks.count) continue;
      tile::ColumnMask survivors{{~0U, ~0U}};
      if (cuda::kHasDropout<Config> && params_.problem.dropout)
        survivors =
            tile::ColumnMask::of_each<kBlockKeys>(rows.survivors(block, rows.load_factors({1, 1})));
      write_probs(blocks[own], references, survivors, block, probs_policy(work.blocks.count));
    }
  }

  // After the last round. The producers may then read P.
  SOFTFUSE_DEVICE void publish() {
    CtaPlace<Config>(params_).publish_probs(shared_);
    reduce_rows(sum_, [](float a, float b) { return a + b; });
  }

  SOFTFUSE_DEVICE SoftmaxState state(int row) const { return {top_[row] * scale(), sum_[row]}; }

 private:
  using Block = tile::Accumulator<kBlockKeys>;
  using Pair = float[tile::kThreadRows];

  static constexpr bool kIsPlain = Config::kScores == Scores::kPlain;

  // Plain scores are scaled only on their way into the exponential.
  SOFTFUSE_DEVICE float scale() const { return kIsPlain ? params_.problem.modifier.scale : 1; }

  SOFTFUSE_DEVICE void make_scores(Block& scores, const WorkTile& work,
                                   const cuda::WarpRows<Config>& rows, int block) const {
    const bool exists = block < work.blocks.count;
    if (exists && !kIsPlain) rows.modify(scores, block, rows.load_factors({1, 1}));
    if ((Config::kLists && !exists) || work.blocks.is_partial<Config::kLists>(block)) {
      scores.keep(exists ? rows.mask(block) : tile::ColumnMask{}, -kInfinity);
    }
  }

  // Over this warp, and the one with the same rows in the neighbouring CTA.
  SOFTFUSE_DEVICE void reduce_rows(Pair& values, auto combine) {
    values[0] = tile::reduce_row(values[0], combine);
    values[1] = tile::reduce_row(values[1], combine);
    if (params_.cluster.across == 1) return;
    RowExchange& exchange = shared_.exchanges[warp_][exchange_state_.index];
    if (ptx::lane() % 4 == 0) {
      ptx::send_to_cta({bits_as<uint32_t>(values[0]), bits_as<uint32_t>(values[1]), 0, 0},
                       exchange.quads[ptx::lane() / 4], exchange.full_barrier,
                       (blockIdx.x & (params_.cluster.size() - 1)) ^ 1);
    }
    __syncwarp();
    exchange.full_barrier.wait(exchange_state_.phase);
    exchange_state_.advance();
    const uint4 others = exchange.quads[ptx::lane() / 4];
    values[0] = combine(values[0], bits_as<float>(others.x));
    values[1] = combine(values[1], bits_as<float>(others.y));
  }

  // Takes the new maxima, and leaves what to subtract from the scores.
  SOFTFUSE_DEVICE void move_references(Pair& references, int round) {
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const float old_top = top_[row];
      top_[row] = references[row];
      if (references[row] == -kInfinity) references[row] = 0;
      const float rescale = ptx::exp2((old_top - references[row]) * (scale() * kLog2E));
      sum_[row] *= rescale;
      if (ptx::lane() % 4 == 0)
        shared_.rescales[round][warp_ * kWarpRows + fragment_row(ptx::lane(), row)] = rescale;
    }
  }

  SOFTFUSE_DEVICE void write_probs(const Block& scores, const Pair& references,
                                   tile::ColumnMask survivors, int block, uint64_t policy) {
    const float scale_log2 = scale() * kLog2E;
    CtaPlace<Config>(params_).store_probs(block, warp_, policy, [&](int i) {
      const int row = element_row(i);
      const float2 pair{ptx::exp2((scores.values[i] - references[row]) * scale_log2),
                        ptx::exp2((scores.values[i + 1] - references[row]) * scale_log2)};
      sum_[row] += pair.x + pair.y;
      return float2{survivors.keeps(i) ? pair.x : 0, survivors.keeps(i + 1) ? pair.y : 0};
    });
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  int warp_;
  tile::PipelineState<2> exchange_state_;
  Pair top_;
  Pair sum_;  // This thread's share, until it is published
};

}  // namespace softfuse::sm90::wide
