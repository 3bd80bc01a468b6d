// How a cluster of CTAs shares a tile of wide or float32 attention.
#pragma once

#include "arch/cuda/attention/variants.h"

namespace softfuse::sm90::wide {

inline constexpr int kBlockRows = 128;
inline constexpr int kBlockKeys = 128;
// Rows of queries, and of keys, in one copy.
inline constexpr int kBoxRows = 64;
inline constexpr int kMaxRounds = 16;
inline constexpr int kWorkStages = 2;

// Of a CTA's part of either GEMM. Full float32 needs a second accumulator.
constexpr int columns_for(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kFp32 ? 128 : 256;
}

// The CTAs stand in a grid. Those side by side have the same rows, and share their queries and P.
// Those above each other have the same columns, and share their keys and values.
struct ClusterShape {
  // Two side by side halve the queries and P that L2 must keep.
  static ClusterShape choose(const AttentionProblem& problem) {
    const Arithmetic arithmetic = cuda::arithmetic_of(problem);
    const int columns = columns_for(arithmetic);
    const int across = problem.dim_v > columns ? 2 : 1;
    const bool fills_two = int64_t{problem.batch.queries.tokens} * problem.group() > kBlockRows;
    const bool needs_four = arithmetic != Arithmetic::kFp32 && gains_from_four(problem, columns);
    return {fills_two && (across == 1 || needs_four) ? 2 : 1, across, columns,
            round_up(ceil_div(problem.dim_v, columns), across),
            kMaxRounds * across * columns / kBlockKeys};
  }

  // A cluster of four leaves some SMs unused, so it needs many tiles. It then pays where values
  // leave columns of the CTAs empty, and where tiles are uneven and none too long.
  static bool gains_from_four(const AttentionProblem& problem, int columns) {
    constexpr int64_t kManyRows = 1 << 15;
    constexpr int64_t kManyKeys = 1 << 14;
    const Batch& batch = problem.batch;
    const Mask& mask = problem.mask;
    if (int64_t{batch.query_count()} * problem.heads < kManyRows) return false;
    if (problem.dim_v % (2 * columns) != 0) return true;
    // A table's blocks lie anywhere, so a tile of twice the rows would visit more of them.
    if (mask.table_count > 0) return false;
    const int sequences = batch.is_packed() ? max(batch.size(), 1) : 1;
    const bool is_uneven = mask.band.is_bounded() || mask.needs_lists() || sequences > 1;
    const int64_t band_keys = int64_t{mask.band.left} + mask.band.right;
    return is_uneven && (batch.keys.tokens / sequences <= kManyKeys || band_keys <= kManyKeys);
  }

  SOFTFUSE_INLINE int size() const { return down * across; }
  SOFTFUSE_INLINE int rows() const { return down * kBlockRows; }

  // A round is the keys whose scores the cluster computes at once.
  SOFTFUSE_INLINE int round_keys() const { return across * columns; }

  int down;
  int across;  // Both are 1 or 2.
  int columns;
  int parts;           // Of that many columns, in a row of the output
  int segment_blocks;  // The most blocks of keys in a segment, whose P it holds at once
};

struct ClusterMemory {
  ClusterShape cluster;
  // Each 128 rows of each cluster have this many bytes there.
  std::byte* probs;
  int64_t probs_bytes;
};

// How many clusters of a size run at once. They may leave some SMs unused.
int count_clusters(int size, Device device);

// A CTA's coordinates in its cluster. Sets of CTAs are masks of ranks.
struct CtaCoord {
  SOFTFUSE_INLINE CtaCoord(const ClusterShape& cluster, int rank)
      : row(rank >> (cluster.across - 1)),
        column(rank & (cluster.across - 1)),
        same_rows((2 * cluster.across - 1) << (rank - column)),
        same_columns((cluster.down == 1 ? 1 : 1 + (1 << cluster.across)) << column) {}

  int row;
  int column;
  int same_rows;
  int same_columns;
};

}  // namespace softfuse::sm90::wide
