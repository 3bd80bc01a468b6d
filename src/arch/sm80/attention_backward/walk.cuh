// What both kinds of tile share: their rows, their steps, and the epilogues of their accumulators.
#pragma once

#include "arch/cuda/attention_backward/probs.cuh"
#include "arch/cuda/attention_backward/store.cuh"
#include "arch/sm80/attention_backward/params.h"
#include "arch/sm80/tile/gemm.cuh"
#include "arch/sm80/tile/pipeline.cuh"

namespace softfuse::backward::sm80 {

template <Arithmetic kArithmetic_, int kVariant, GradientSet kGradientSet_, cuda::Scores kScores_>
struct Config {
  static constexpr Arithmetic kArithmetic = kArithmetic_;
  using Input = OperandOf<kArithmetic>;
  static constexpr GradientSet kGradientSet = kGradientSet_;
  static constexpr bool kLists = has_lists(kScores_);
  static constexpr Side kSide = side_of(kGradientSet);
  static constexpr bool kIsOfKeys = kSide == Side::kKeys;
  static constexpr Shape kShape = shape_of(kVariant, kGradientSet, kScores_);
  static constexpr int kThreads = kShape.warps * ptx::kWarpThreads;
  static constexpr int kRows = kShape.rows();
  static constexpr int kMTiles = kShape.m_tiles;
  static constexpr int kBlockRows = kShape.block_rows;
  static constexpr mma::Footprint kFootprint = kShape.footprint(kGradientSet);
  static_assert(!kShape.is_wide() || kFootprint.least_bytes() <= mma::kMinCtaBytes);

  using Block = tile::Accumulator<kBlockRows>;
  using BlockProbs = Probs<Input, kBlockRows, kSide, kScores_>;
  using Staging = tile::Staging<Input, kPanelRowBytes / sizeof(Input)>;
};

// Work, with the addresses that every step starts from.
struct WorkTile : Work {
  SOFTFUSE_DEVICE void complete(const Params& params) {
    for (int operand = 0; operand < 2; ++operand) {
      other_ends[operand] = params.other[operand].at(outer, view.keys.end, first_other_head);
    }
    live_others = view.keys.size() - first_live_other;
  }

  const std::byte* other_ends[2];
  int live_others;
};

// Goes through a tile's steps: each is one block of one head of the other side.
struct StepIterator {
  SOFTFUSE_DEVICE explicit StepIterator(const Work& work) : block(work.blocks[0]) {}

  SOFTFUSE_DEVICE bool is_past(const Work& work) const { return work.blocks.is_past(block); }
  SOFTFUSE_DEVICE void advance(const Work& work) {
    const bool ends_block = head + 1 == work.heads;
    head = ends_block ? 0 : head + 1;
    work.blocks.advance(block, ends_block);
  }

  int block;
  int head = 0;
};

// Operand 0 is q or k, and operand 1 is dO or v.
template <class Config>
class Walk {
 protected:
  static constexpr int kMTiles = Config::kMTiles;
  static constexpr int kBlockRows = Config::kBlockRows;
  using Copier = mma::Copier<Config::kThreads>;

  SOFTFUSE_DEVICE Walk(const Params& params, const WorkTile& work, std::byte* tiles)
      : params_(params), work_(work), tiles_(tiles) {
#pragma unroll
    for (int i = 0; !Config::kIsOfKeys && i < kMTiles * tile::kThreadRows; ++i) {
      const int query = first_row(i / 2) + fragment_row(ptx::lane(), i % 2);
      own_stats_[i / 2][i % 2] = query < 0 ? RowStats{kInfinity, 0}
                                           : params.row_stats(work.head, work.first_query_block,
                                                              work.view.queries.size() - 1 - query);
    }
  }

  SOFTFUSE_DEVICE int row_bytes(int operand) const {
    return (operand == 0 ? params_.problem.dim : params_.problem.dim_v) *
           static_cast<int>(sizeof(typename Config::Input));
  }

  template <int kPanels>
  SOFTFUSE_DEVICE void load_own(uint32_t tile, int operand, int first_byte) const {
    const View<4>& tensor = params_.own[operand];
    const int first = work_.rows.end - Config::kRows;
    Copier::template start<Config::kRows, kPanels>(
        tile, tensor.at(work_.outer, work_.view.queries.begin + first, work_.head) + first_byte,
        tensor.stride_bytes[1],
        {max(work_.rows.begin, work_.first_live_row) - first, Config::kRows},
        row_bytes(operand) - first_byte);
  }

  // A step that is past the end gets zeros.
  template <int kPanels>
  SOFTFUSE_DEVICE void load_other(uint32_t tile, int operand, StepIterator step,
                                  int first_byte) const {
    const View<4>& tensor = params_.other[operand];
    // From the end, where 32 bits reach one row further.
    int first = -kBlockRows - (step.is_past(work_) ? 0 : step.block) * kBlockRows;
    int first_live = step.is_past(work_) ? kBlockRows : -work_.live_others - first;
    if (is_listed(step)) {
      const Range others = work_.blocks.list[step.block].rows;
      first = others.end - work_.view.keys.size() - kBlockRows;
      first_live = kBlockRows - others.size();
    }
    Copier::template start<kBlockRows, kPanels, /*kMayBranch=*/Config::kShape.is_wide()>(
        tile, work_.other_ends[operand] + tensor.offset(0, first, head_of(step)) + first_byte,
        tensor.stride_bytes[1], {first_live, kBlockRows}, row_bytes(operand) - first_byte);
  }

  SOFTFUSE_DEVICE bool is_listed(StepIterator step) const {
    return work_.blocks.is_listed<Config::kLists>() && !step.is_past(work_);
  }

  // Of the other side, past the first that the tile meets.
  SOFTFUSE_DEVICE int head_of(StepIterator step) const {
    return step.head + (is_listed(step) ? work_.blocks.list[step.block].visit.head : 0);
  }

  // For a tile of keys.
  SOFTFUSE_DEVICE int query_block_of(StepIterator step) const {
    return is_listed(step) ? work_.query_block<true>(step.block, kBlockRows)
                           : work_.first_query_block + step.block;
  }

  // For a tile of keys: the lse of the step's queries, and then their delta.
  SOFTFUSE_DEVICE const float* stats_of(StepIterator step) const {
    return params_.stats_of(work_.first_other_head + head_of(step), query_block_of(step));
  }

  // These two give what `Probs` asks for. `stats` is as above, for a tile of keys.
  SOFTFUSE_DEVICE auto lse(int m_tile, const float* stats) const {
    return [this, m_tile, stats](int row, int column) {
      return Config::kIsOfKeys ? read(stats, column) : own_stats_[m_tile][row].lse;
    };
  }
  SOFTFUSE_DEVICE auto delta(int m_tile, const float* stats) const {
    return [this, m_tile, stats](int row, int column) {
      return Config::kIsOfKeys ? read(stats + kBlockRows, column) : own_stats_[m_tile][row].delta;
    };
  }

  SOFTFUSE_DEVICE typename Config::BlockProbs::WarpTile warp_tile(int m_tile,
                                                                  StepIterator step) const {
    const int head = Config::kIsOfKeys ? work_.first_other_head + head_of(step) : work_.head;
    return {params_, work_, first_row(m_tile), step.block, head};
  }

  // Calls `add(step)` for each. Long sums are flushed on the way, and are whole at the end.
  template <class Sums>
  SOFTFUSE_DEVICE void for_each_step(Sums& sums, auto add) const {
    static_assert(sizeof(Sums) <= kFlushFloats * sizeof(float));
    StepIterator step(work_);
    for (bool resumes = false;; resumes = true) {
      for (int left = cuda::kMaxSummedGradients / kBlockRows; left > 0 && !step.is_past(work_);
           --left, step.advance(work_)) {
        add(step);
      }
      const FlushBuffer flush_buffer(params_.flushed, blockIdx.x * kFlushFloats, ptx::warp());
      if (resumes) flush_buffer.add_to(sums);
      if (step.is_past(work_)) break;
      flush_buffer.put(sums);
      sums = {};
    }
    // The tiles' memory now stages the results.
    ptx::cp_async_wait_all();
    __syncthreads();
  }

  template <int kColumns>
  SOFTFUSE_DEVICE void store(const tile::Accumulator<kColumns> (&sums)[kMTiles], int operand,
                             int first_column) const {
    const Gradients& all = params_.gradients;
    const View<4>& gradient = !Config::kIsOfKeys ? all.q : operand == 0 ? all.k : all.v;
    const int width = operand == 0 ? params_.problem.dim : params_.problem.dim_v;
    const float factor = gradient_factor<typename Config::Input>(params_, work_, operand == 1);
    const Schedule& schedule = params_.schedule;
    const RowOrigin origin =
        origin_of(work_, Config::kIsOfKeys ? schedule.head_group_of(work_) : work_.head);
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      const int row = first_row(m_tile) - work_.rows.begin;
      if (Config::kIsOfKeys && schedule.splits > 1) {
        store_split_rows(sums[m_tile], factor, gradient, width, origin, row, first_column);
      } else {
        store_rows(sums[m_tile], factor, gradient, width, origin, row, first_column,
                   reinterpret_cast<typename Config::Staging*>(tiles_)[ptx::warp()]);
      }
    }
  }

  const Params& params_;
  const WorkTile& work_;
  std::byte* tiles_;
  int warp_row_ = ptx::warp() * kMTiles * kWarpRows % Config::kRows;  // Its first, in the tile

 private:
  // Within the sequence. It lies before the rows of a short tile.
  SOFTFUSE_DEVICE int first_row(int m_tile) const {
    return work_.rows.end - Config::kRows + warp_row_ + m_tile * kWarpRows;
  }

  static SOFTFUSE_DEVICE float read(const float* values, int column) {
    const auto* pairs =
        reinterpret_cast<const Vec<float, 2>*>(values + fragment_first_column(ptx::lane()));
    return Vec<float, 2>(pairs[column / 2]).values[column % 2];
  }

  RowStats own_stats_[kMTiles][tile::kThreadRows];  // For a tile of queries
};

}  // namespace softfuse::backward::sm80
