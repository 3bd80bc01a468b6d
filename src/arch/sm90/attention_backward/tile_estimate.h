// What the host can tell of a call's tiles, and into how many parts it splits a GQA group.
#pragma once

#include <algorithm>
#include <cmath>

#include "arch/sm90/attention_backward/variants.h"
#include "ops/attention/backward/query_splits.h"

namespace softfuse::backward::fused {

// Lengths count in steps, for one head.
class TileEstimate {
 public:
  TileEstimate(const AttentionProblem& problem, Shape shape) : problem_(problem), shape_(shape) {}

  int64_t usual_steps() const { return ceil_div<int64_t>(usual_reach() + 1, shape_.block_queries); }

  // Whether the tiles have all lengths, and L2 keeps most of their blocks in any order.
  bool is_small_triangle() const {
    constexpr int64_t kMaxBytes = int64_t{96} << 20;
    // A section does not reach across packed sequences.
    if (has_several_lengths()) return false;
    return (band_.left >= queries_) != (band_.right >= queries_) && blocks_fit(kMaxBytes);
  }

  // Whether it keeps all of them, even as the keys of short tiles stream through it.
  bool fits_l2() const { return blocks_fit(int64_t{32} << 20); }

  // A tile sums its whole group on chip, unless that leaves the workers too few tiles, or such long
  // ones that L2 loses a block between one tile's visit and the next's. `tiles` are those of the
  // unsplit call.
  int count_head_splits(int64_t tiles, int workers) const {
    // Where only the device knows how long the tiles are, there must be enough to come out even.
    const bool knows_lengths = !has_several_lengths() && !problem_.mask.needs_lists();
    const int least_tiles = knows_lengths ? 0 : is_small_triangle() ? workers * 9 / 5 : workers * 3;
    // Taken longest first, this many come out more evenly than `duration` expects.
    const int many_tiles = workers * 4;
    const bool is_estimated = knows_lengths && tiles < many_tiles && has_room_for(next_after(1));
    int best = 1;
    double least_duration = is_estimated ? duration(tiles, 1, workers) : 0;
    for (int splits = next_after(1); has_room_for(splits); splits = next_after(splits)) {
      const double own = is_estimated ? duration(tiles, splits, workers) : 0;
      if (own < least_duration || tiles * best < least_tiles || outlasts_l2(best)) {
        best = splits;
        least_duration = own;
      }
    }
    return best;
  }

 private:
  // Of q, dO and dQ's sums.
  bool blocks_fit(int64_t bytes) const {
    const int64_t row_bytes = shape_.summed_columns() * size_of(DType::kFloat32) +
                              shape_.key_columns() * size_of(problem_.q.dtype);
    return int64_t{problem_.batch.query_count()} * problem_.heads <= bytes / row_bytes;
  }

  bool has_several_lengths() const {
    return problem_.batch.is_packed() && problem_.batch.size() > 1;
  }

  int64_t usual_reach() const {
    return int64_t{std::min(band_.left, queries_ / 2)} + std::min(band_.right, queries_ / 2);
  }

  int heads_in(int splits) const { return ceil_div(problem_.group(), splits); }

  // The fewest splits that have fewer heads each, or 0 if they are down to one.
  int next_after(int splits) const {
    return heads_in(splits) > 1 ? ceil_div(problem_.group(), heads_in(splits) - 1) : 0;
  }

  int64_t key_rows() const {
    return int64_t{problem_.batch.outer_size()} * problem_.batch.keys.tokens * problem_.kv_heads;
  }

  // Each split has float32 sums for every key. They may take about as much room as dQ's.
  bool has_room_for(int splits) const {
    constexpr int64_t kSpareRows = 1 << 18;
    const int64_t query_rows = int64_t{problem_.batch.query_count()} * problem_.heads;
    return splits > 0 && key_rows() <= std::max(query_rows, kSpareRows) / splits;
  }

  bool outlasts_l2(int splits) const {
    constexpr int64_t kMaxSteps = 512;
    const Mask& mask = problem_.mask;
    if (!mask.needs_lists()) return usual_steps() * heads_in(splits) > kMaxSteps;
    // Spans and functions mostly keep the keys near a query, where a model's own blocks lie
    // anywhere. Such a tile visits only some of its blocks.
    const bool is_local = mask.table_count == 0 || mask.tables[0].states.dtype != DType::kBool;
    return !is_local && usual_steps() * 3 / 4 * heads_in(splits) > kMaxSteps;
  }

  // Of the whole call, in steps. The constants are fitted to an H100's times.
  double duration(int64_t tiles, int head_splits, int workers) const {
    constexpr double kTileSteps = 4;  // To open and store one
    constexpr double kSumFloatsPerStep = 3 << 18;
    const int query_splits = count_query_splits(problem_, kTileKeys, workers, head_splits);
    const int splits = head_splits * query_splits;
    const int rows = shape_.block_queries;
    const int64_t most_blocks =
        std::min<int64_t>(ceil_div(queries_, rows),
                          ceil_div<int64_t>(int64_t{band_.left} + band_.right + kTileKeys, rows));
    const double longest =
        static_cast<double>(ceil_div<int64_t>(most_blocks, query_splits) * heads_in(head_splits)) +
        kTileSteps;
    const auto split_tiles = static_cast<double>(tiles * splits);
    const double sums =
        splits > 1
            ? static_cast<double>(key_rows() * splits * shape_.key_columns()) / kSumFloatsPerStep
            : 0;
    if (!band_.is_bounded() || problem_.batch.keys.tokens <= kTileKeys)
      return std::ceil(split_tiles / workers) * longest + sums;

    // Tiles of different lengths do not end in waves: the last overruns by a part of a usual one.
    const double overrun = is_small_triangle() ? 0.25 : 0.75;
    const double usual_blocks =
        std::min(static_cast<double>(most_blocks),
                 (static_cast<double>(usual_reach()) + kTileKeys / 2.0) / rows + 0.25);
    const double usual = usual_blocks * problem_.group() / splits + kTileSteps;
    return std::max(longest, usual * (split_tiles / workers + overrun)) + sums;
  }

  const AttentionProblem& problem_;
  Shape shape_;
  Band band_ = problem_.mask.band;
  int queries_ = problem_.batch.query_count() / std::max(problem_.batch.size(), 1);  // Usually
};

}  // namespace softfuse::backward::fused
