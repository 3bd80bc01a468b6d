// Combines a chunk's tile sums into its tokens, and marks the tiles that a filter must keep.
#pragma once

#include <climits>

#include "base/atomic.h"
#include "base/team.h"
#include "ops/vocab/gemms.h"

namespace softfuse::vocab {

// For each row of the chunk.
struct CombineTiles {
  SOFTFUSE_INLINE void run(auto team, int row) const {
    if (row >= gemm.shape.rows.value()) return;
    Token token = gemm.tokens[row];
    float largest = -kInfinity;
    for_each_tile(team, row,
                  [&](int, int64_t place) { largest = fmaxf(largest, gemm.sums[place].top); });
    largest = max_over(team, largest);
    const float top = fmaxf(token.top, largest);

    double others = 0;
    for_each_tile(team, row, [&](int, int64_t place) {
      const TileSum sum = gemm.sums[place];
      others += sum.others * expf(reference_for(token.estimate, sum.top) - top);
    });
    if (extras) combine_extras(team, row, token, largest, top);
    token.others = token.others * expf(token.top - top) + sum_over(team, others);
    token.top = top;
    if (team.lane() == 0) gemm.tokens[row] = token;
    if (needed.flags) mark_needed_tiles(team, row, token);
  }

  SOFTFUSE_INLINE void for_each_tile(auto team, int row, auto visit) const {
    for_each_in(team, {0, ceil_div(gemm.shape.columns, tile_columns)},
                [&](int tile) { visit(tile, gemm.place_of(tile, row)); });
  }

  SOFTFUSE_INLINE void combine_extras(auto team, int row, const Token& token, float largest,
                                      float top) const {
    const auto moment_at_top = [top](double moment, double sum, float reference) {
      return expf(reference - top) * (moment + sum * (static_cast<double>(reference) - top));
    };
    double moment = 0;
    double weighted_logits = 0;
    int argmax = INT_MAX;
    for_each_tile(team, row, [&](int, int64_t place) {
      const TileExtras& tile = gemm.extras[place];
      // The GEMM writes only those for which it has columns.
      if (gemm.columns.class_weight) weighted_logits += tile.weighted_logits;
      if (!gemm.columns.vocab_id) return;
      const TileSum sum = gemm.sums[place];
      moment += moment_at_top(tile.moment, sum.others, reference_for(token.estimate, sum.top));
      if (sum.top == largest) argmax = min(argmax, tile.argmax);
    });
    moment = sum_over(team, moment);
    weighted_logits = sum_over(team, weighted_logits);
    argmax = team.reduce(argmax, [](int a, int b) { return min(a, b); });
    if (team.lane() != 0) return;

    TokenExtras& combined = extras[row];
    combined.moment = moment_at_top(combined.moment, token.others, token.top) + moment;
    combined.weighted_logits += weighted_logits;
    if (largest > combined.largest || (largest == combined.largest && argmax < combined.argmax)) {
      combined.largest = largest;
      combined.argmax = argmax;
    }
  }

  // Later vocabulary blocks can only raise the sum, so no tile is left out wrongly. They raise it
  // little, since the likely vocabulary ids come first.
  SOFTFUSE_INLINE void mark_needed_tiles(auto team, int row, const Token& token) const {
    const bool knows_target = estimate_serves(token.estimate, -kInfinity);
    const auto sum =
        static_cast<float>(token.others) + (knows_target ? expf(token.estimate - token.top) : 0);
    const float min_gap = token.vocab_id == kNone ? -kInfinity : log_eps + logf(sum);
    const int columns = gemm.shape.columns;
    for_each_tile(team, row, [&](int tile, int64_t place) {
      if (gemm.sums[place].top - token.top < min_gap) return;
      raise_flag(needed.at(row, tile * tile_columns));
      raise_flag(needed.at(row, min((tile + 1) * tile_columns, columns) - 1));
    });
    const int target = token.column - gemm.first_column;
    if (team.lane() == 0 && 0 <= target && target < columns) raise_flag(needed.at(row, target));
  }

  ForwardGemm gemm;
  int tile_columns;
  TokenExtras* extras;  // Those of the chunk's tokens, or null
  NeededTiles needed;   // The chunk's
  float log_eps;
};

}  // namespace softfuse::vocab
