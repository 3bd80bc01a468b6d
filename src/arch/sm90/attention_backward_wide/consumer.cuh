// A consumer: one warpgroup that takes 64 rows of a tile through the wide backward kernel.
#pragma once

#include "arch/cuda/attention_backward/probs.cuh"
#include "arch/cuda/attention_backward/store.cuh"
#include "arch/sm90/attention_backward_wide/walk.cuh"
#include "arch/sm90/attention_wide/gemms.cuh"

namespace softfuse::backward::wide {

template <class Config>
class Consumer {
 public:
  // `warp` counts among the consumers' warps.
  SOFTFUSE_DEVICE Consumer(const Params& params, SharedStorage<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), gemms_(shared, place(), warp) {}

  SOFTFUSE_DEVICE void run() {
    shared_.scheduler.template for_each_work<Config::kLists>([&](const Work& work) {
      walk<Config>(
          params_, work, [&](const Segment& segment) { compute_probs(segment); },
          [&](const Segment& segment, int part) { apply(segment, part); });
    });
  }

 private:
  using Input = typename Config::Input;
  using Gemms = sm90::wide::Gemms<Config>;
  using Accum = typename Gemms::Accum;
  using BlockProbs = Probs<Input, kBlockKeys, Config::kSide, Config::kScores>;
  using WarpTile = typename BlockProbs::WarpTile;
  static constexpr bool kIsOfKeys = Config::kSide == Side::kKeys;

  SOFTFUSE_DEVICE sm90::wide::CtaPlace<Config> place() const {
    return sm90::wide::CtaPlace<Config>(params_);
  }

  // Within the sequence.
  SOFTFUSE_DEVICE int first_row_of_block(const Work& work) const {
    return work.rows.end - params_.cluster.rows() + place().row * kBlockRows;
  }

  // Steps past the segment repeat its last.
  SOFTFUSE_DEVICE WarpTile warp_tile_of(const Segment& segment, int step) const {
    step = min(step, segment.steps - 1);
    const Work& work = segment.work;
    return {params_, work, first_row_of_block(work) + ptx::opaque(warp_) * kWarpRows,
            segment.block(step), kIsOfKeys ? segment.other_head<Config::kLists>(step) : work.head};
  }

  // `which` is 0 for the lse, and 1 for delta.
  SOFTFUSE_DEVICE auto stat(const WarpTile& warp_tile, int which) const {
    const Work& work = warp_tile.work;
    if constexpr (kIsOfKeys) {
      const float* query_block =
          params_.stats_of(warp_tile.head, warp_tile.query_block()) + which * kBlockKeys;
      return [pairs = reinterpret_cast<const float2*>(query_block) + ptx::lane() % 4](int /*row*/,
                                                                                      int column) {
        return column % 2 == 0 ? pairs[column / 2].x : pairs[column / 2].y;
      };
    } else {
      // Rows before the first are not stored.
      const auto of_row = [&](int own) {
        const int from_end = work.view.queries.size() - 1 - max(warp_tile.row(own), 0);
        const RowStats stats = params_.row_stats(warp_tile.head, work.first_query_block, from_end);
        return which == 0 ? stats.lse : stats.delta;
      };
      return [upper = of_row(0), lower = of_row(1)](int row, int /*column*/) {
        return row == 0 ? upper : lower;
      };
    }
  }

  // Stores are slow, so they go a share at a time while the next GEMM runs. `values(own)` gives
  // those of one of this CTA's steps.
  SOFTFUSE_DEVICE void store_share(const Segment& segment, int first_step, bool is_probs, int share,
                                   auto values) const {
    constexpr int kBlockShares = Gemms::kOverlappedParts / Config::kOwnBlocks;
    constexpr int kElements = kBlockKeys / 2 / kBlockShares;
    const int own = share / kBlockShares;
    const int first = share % kBlockShares * kElements;
    if (first_step + own >= segment.steps) return;
    place().store_probs(matrix_of<Config>(first_step + own, is_probs), ptx::opaque(warp_),
                        sm90::wide::probs_policy(segment.steps),
                        [&, all = values(own)](int i) { return all.pair(i); },
                        {first, first + kElements});
  }

  SOFTFUSE_DEVICE void prefetch_stats(const Segment& segment, int first_step) const {
    constexpr int kLineFloats = 32;
    const WarpTile warp_tile =
        warp_tile_of(segment, first_step + ptx::lane() / 8 % Config::kOwnBlocks);
    ptx::prefetch(params_.stats_of(warp_tile.head, warp_tile.query_block()) +
                  ptx::lane() % 8 * kLineFloats);
  }

  SOFTFUSE_DEVICE void compute_probs(const Segment& segment) {
    Packed<Input, kBlockKeys> gradients[Config::kOwnBlocks];
    int step_in_hand = segment.steps;
    const auto store_ds = [&](int share) {
      store_share(
          segment, step_in_hand, false, share, [&](int own) -> auto& { return gradients[own]; });
    };

    for_each_round<Config>(params_, segment, [&](int step) {
      if constexpr (kIsOfKeys) prefetch_stats(segment, step);
      typename Gemms::Sums dots = {};
      gemms_.add_scores(dots, ceil_div(params_.problem.dim, Config::kStepDepth), store_ds);
      BlockProbs probs[Config::kOwnBlocks];
#pragma unroll
      for (int own = 0; own < Config::kOwnBlocks; ++own) {
        const WarpTile warp_tile = warp_tile_of(segment, step + own);
        auto block = dots.template part<kBlockKeys>(own);
        probs[own].prepare(warp_tile);
        probs[own].take(block, warp_tile, stat(warp_tile, 0));
      }

      dots = {};
      gemms_.add_scores(dots, ceil_div(params_.problem.dim_v, Config::kStepDepth), [&](int share) {
        if (kIsOfKeys)
          store_share(segment, step, true, share, [&](int own) {
            return probs[own].after_dropout(warp_tile_of(segment, step));
          });
      });
#pragma unroll
      for (int own = 0; own < Config::kOwnBlocks; ++own) {
        const WarpTile warp_tile = warp_tile_of(segment, step + own);
        auto block = dots.template part<kBlockKeys>(own);
        probs[own].differentiate(block, warp_tile, stat(warp_tile, 1), step + own < segment.steps);
        gradients[own].set(block);
      }
      step_in_hand = step;
    });
#pragma unroll
    for (int share = 0; share < Gemms::kOverlappedParts; ++share) store_ds(share);
    place().publish_probs(shared_);
  }

  SOFTFUSE_DEVICE void apply(const Segment& segment, int part) {
    Accum sums = {};
    if (segment.steps > 0) gemms_.add_values(sums, segment.steps * Config::kBlockSteps);

    const ClusterShape& cluster = params_.cluster;
    const int64_t area = (int64_t{blockIdx.x} * (cluster.parts + params_.value_parts) + part) >>
                         (cluster.across - 1);
    const FlushBuffer flush_buffer(params_.sums, area * (sizeof(Accum) / sizeof(float)), warp_);
    if (segment.first > 0) flush_buffer.add_to(sums);
    segment.is_last ? store(sums, segment.work, part) : flush_buffer.put(sums);
    __syncwarp();
  }

  SOFTFUSE_DEVICE void store(Accum& sums, const Work& work, int part) {
    const bool is_of_values = kIsOfKeys && part >= params_.cluster.parts;
    const Gradients& all = params_.gradients;
    const View<4>& gradient = is_of_values ? all.v : kIsOfKeys ? all.k : all.q;
    const int width = is_of_values ? params_.problem.dim_v : params_.problem.dim;
    const float factor = gradient_factor<Input>(params_, work, is_of_values);
    const int first_column =
        (is_of_values ? part - params_.cluster.parts : part) * Config::kOwnColumns;
    const int head = kIsOfKeys ? params_.schedule.head_group_of(work) : work.head;
    if constexpr (Config::kIsFloat) {
      const int column = first_column + sums.first_column(warp_);
      const int first_row = first_row_of_block(work) + sums.first_query(warp_);
      if (column >= width) return;
      sums.for_each_query([&](int, float(&values)[4]) {
        for (float& value : values) value *= factor;
      });
      sums.store(column, width - column, is_vectorized(gradient, width), gradient.stride_bytes[3],
                 [&](int row) {
                   return first_row + row < work.rows.begin
                              ? nullptr
                              : gradient.at(work.outer, work.view.queries.begin + first_row + row,
                                            head);
                 });
    } else if (kIsOfKeys && params_.schedule.splits > 1) {
      store_split_rows(sums, factor, gradient, width, origin_of(work, head),
                       first_row_of_block(work) - work.rows.begin + warp_ * kWarpRows,
                       first_column);
    } else {
      store_rows(sums, factor, gradient, width, origin_of(work, head),
                 first_row_of_block(work) - work.rows.begin + warp_ * kWarpRows, first_column,
                 shared_.staging[warp_]);
    }
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  int warp_;
  Gemms gemms_;
};

}  // namespace softfuse::backward::wide
