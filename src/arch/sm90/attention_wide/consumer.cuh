// A consumer: one warpgroup that computes P for 64 rows and all the keys of a segment, and then
// multiplies it by one part of the values' columns after another.
#pragma once

#include "arch/cuda/attention/epilogue.cuh"
#include "arch/sm90/attention_wide/float_epilogue.cuh"
#include "arch/sm90/attention_wide/softmax.cuh"

namespace softfuse::sm90::wide {

template <class Config>
class Consumer {
 public:
  // `warp` counts among the consumers' warps.
  SOFTFUSE_DEVICE Consumer(const Params& params, SharedStorage<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  SOFTFUSE_DEVICE void run() {
    shared_.scheduler.template for_each_work<Config::kLists>([&](const WorkTile& work) {
      const int keys = ptx::uniform(Config::count_columns(work.blocks));
      compute_probs(work, keys);
#pragma unroll 1
      for (int part = CtaPlace<Config>(params_).column; part < cluster().parts;
           part += cluster().across) {
        apply(work, keys, part);
      }
    });
    Config::Staging::wait_until_sent();
  }

 private:
  using Sums = typename Gemms<Config>::Sums;
  using Accum = typename Gemms<Config>::Accum;

  SOFTFUSE_DEVICE const ClusterShape& cluster() const { return params_.cluster; }

  SOFTFUSE_DEVICE cuda::WarpRows<Config> rows_of(const WorkTile& work) const {
    return {params_, work,
            CtaPlace<Config>(params_).row * kBlockRows + ptx::opaque(warp_) * kWarpRows};
  }

  // Transposed accumulators need the rescales and outcomes of other warps' rows.
  static SOFTFUSE_DEVICE void sync_if_transposed() {
    if constexpr (Config::kIsFloat) ptx::bar_sync<kConsumerThreads>(kTableBarrier);
  }

  SOFTFUSE_DEVICE void compute_probs(const WorkTile& work, int keys) {
    softmax_.reset();
#pragma unroll 1
    for (int round = 0; round == 0 || round * cluster().round_keys() < keys; ++round) {
      Sums dots = {};
      gemms_.add_scores(dots, ceil_div(params_.problem.dim, Config::kStepDepth),
                        [](int /*overlapped*/) {});
      if (round == 0) sync_if_transposed();
      softmax_.absorb(dots, work, rows_of(work), round);
    }
    softmax_.publish();
    if constexpr (Config::kIsFloat) {
      if (const int own = ptx::lane() % 4; own < tile::kThreadRows) {
        const int row = fragment_row(ptx::lane(), own);
        shared_.outcomes[warp_ * kWarpRows + row] =
            OutcomeWriter<Config>(rows_of(work))
                .settle(row, own == 0 ? softmax_.state(0) : softmax_.state(1),
                        CtaPlace<Config>(params_).column);
      }
    }
    __syncwarp();
    sync_if_transposed();
  }

  SOFTFUSE_DEVICE void apply(const WorkTile& work, int keys, int part) {
    Accum accum = {};
#pragma unroll 1
    for (int round = 0; keys > 0; ++round, keys -= cluster().round_keys()) {
      if (round > 0) rescale(accum, shared_.rescales[round]);
      gemms_.add_values(accum, ceil_div(min(keys, cluster().round_keys()), Config::kStepDepth));
    }
    if constexpr (Config::kIsFloat) {
      store_transposed(accum, params_, work, shared_.outcomes + accum.first_query(warp_),
                       part * Config::kOwnColumns + accum.first_column(warp_));
    } else {
      cuda::Epilogue<Config>(rows_of(work), part).store(accum, softmax_, shared_.staging[warp_]);
    }
    __syncwarp();
  }

  SOFTFUSE_DEVICE void rescale(Accum& accum, const float* factors) const {
    if constexpr (Config::kIsFloat) {
      factors += accum.first_query(warp_);
      accum.for_each_query([&](int query, float(&sums)[4]) {
        for (float& sum : sums) sum *= factors[query];
      });
    } else {
      factors += warp_ * kWarpRows + fragment_row(ptx::lane(), 0);
      accum.update([&](float sum, int row, int) { return sum * factors[8 * row]; });
    }
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  int warp_;
  Gemms<Config> gemms_{shared_, CtaPlace<Config>(params_), warp_};
  Softmax<Config> softmax_{params_, shared_, warp_};
};

}  // namespace softfuse::sm90::wide
