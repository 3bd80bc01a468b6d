// A consumer: one warpgroup that weighs all the keys of a segment for 64 rows, and then applies the
// weights to one part of the values' columns after another.
#pragma once

#include "arch/cuda/attention/epilogue.cuh"
#include "arch/sm90/attention_wide/float_epilogue.cuh"
#include "arch/sm90/attention_wide/gemms.cuh"
#include "arch/sm90/attention_wide/softmax.cuh"

namespace softfuse::sm90::wide {

template <class Config>
class Consumer {
 public:
  // `warp` counts among the consumers' warps.
  SOFTFUSE_DEVICE Consumer(const Params& params, SharedStorage<Config>& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        products_(shared, Place<Config>(params), warp),
        softmax_(params, shared, warp) {}

  SOFTFUSE_DEVICE void run() {
    shared_.for_each_work([&](const Assignment& work) {
      const int keys = hw::uniform(work.keys.size());
      weigh(work, keys);
#pragma unroll 1
      for (int part = Place<Config>(params_).column; part < crew().parts; part += crew().across) {
        apply(work, keys, part);
      }
    });
    Config::Staging::wait_until_sent();
  }

 private:
  using Sums = typename Products<Config>::Sums;
  using Weighted = typename Products<Config>::Weighted;

  SOFTFUSE_DEVICE const Crew& crew() const { return params_.crew; }

  SOFTFUSE_DEVICE gpu::WarpRows<Config> rows_of(const Assignment& work) const {
    return {params_, work, Place<Config>(params_).row * kBlockRows + hw::opaque(warp_) * kWarpRows};
  }

  // Transposed sums need the rescales and outcomes of other warps' rows.
  static SOFTFUSE_DEVICE void sync_if_transposed() {
    if constexpr (Config::kIsFloat) hw::sync_at<kConsumerThreads>(kTableBarrier);
  }

  SOFTFUSE_DEVICE void weigh(const Assignment& work, int keys) {
    softmax_.reset();
#pragma unroll 1
    for (int round = 0; round == 0 || round * crew().round_keys() < keys; ++round) {
      Sums dots = {};
      products_.add_scores(dots, ceil_div(params_.problem.dim, Config::kStepDepth),
                           [](int /*chore*/) {});
      if (round == 0) sync_if_transposed();
      softmax_.absorb(dots, work, rows_of(work), round);
    }
    softmax_.publish();
    if constexpr (Config::kIsFloat) {
      if (const int own = hw::lane() % 4; own < tile::kThreadRows) {
        const int row = fragment_row(hw::lane(), own);
        shared_.outcomes[warp_ * kWarpRows + row] =
            OutcomeWriter<Config>(rows_of(work))
                .settle(row, own == 0 ? softmax_.state(0) : softmax_.state(1),
                        Place<Config>(params_).column);
      }
    }
    __syncwarp();
    sync_if_transposed();
  }

  SOFTFUSE_DEVICE void apply(const Assignment& work, int keys, int part) {
    Weighted weighted = {};
#pragma unroll 1
    for (int round = 0; keys > 0; ++round, keys -= crew().round_keys()) {
      if (round > 0) rescale(weighted, shared_.rescales[round]);
      products_.add_values(weighted,
                           ceil_div(lesser(keys, crew().round_keys()), Config::kStepDepth));
    }
    if constexpr (Config::kIsFloat) {
      store_transposed(weighted, params_, work, shared_.outcomes + weighted.first_query(warp_),
                       part * Config::kOwnColumns + weighted.first_column(warp_));
    } else {
      gpu::Epilogue<Config>(rows_of(work), part).store(weighted, softmax_, shared_.staging[warp_]);
    }
    __syncwarp();
  }

  SOFTFUSE_DEVICE void rescale(Weighted& weighted, const float* factors) const {
    if constexpr (Config::kIsFloat) {
      factors += weighted.first_query(warp_);
      weighted.for_each_query([&](int query, float(&sums)[4]) {
        for (float& sum : sums) sum *= factors[query];
      });
    } else {
      factors += warp_ * kWarpRows + fragment_row(hw::lane(), 0);
      weighted.update([&](float sum, int row, int) { return sum * factors[8 * row]; });
    }
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  int warp_;
  Products<Config> products_;
  Softmax<Config> softmax_;
};

}  // namespace softfuse::sm90::wide
