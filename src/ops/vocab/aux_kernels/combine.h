// Combines a chunk's tile sums into its tokens, and marks the tiles that a filter must keep.
#pragma once

#include "base/atomic.h"
#include "ops/vocab/terms.h"

namespace softfuse::vocab {

// For each row of the chunk.
struct CombineTiles {
  SOFTFUSE_INLINE void run(auto team, int row) const {
    if (row >= gemm.shape.rows.value()) return;
    Token token = gemm.tokens[row];
    TokenExtras total = extras ? extras[row] : TokenExtras{};
    const int count = gemm.row_tiles;
    const int step = group_columns > 0 ? group_columns / tile_columns : count;
    for (int first = 0; first < count; first += step)
      add(team, {gemm, token, row, {first, min(first + step, count)}}, token, total);
    if (team.lane() == 0) gemm.tokens[row] = token;
    if (team.lane() == 0 && extras) extras[row] = total;
    if (needed.flags) mark_needed_tiles(team, {gemm, token, row, {0, count}}, row, token);
  }

  SOFTFUSE_INLINE void add(auto team, TokenTiles tiles, Token& token, TokenExtras& total) const {
    tiles.for_each(team, [&](int, int64_t place) {
      tiles.largest = fmaxf(tiles.largest, gemm.sums[place].top);
    });
    tiles.largest = max_over(team, tiles.largest);
    const float top = tiles.top = fmaxf(token.top, tiles.largest);

    double others = 0;
    tiles.for_each(team, [&](int, int64_t place) {
      const TileSum sum = gemm.sums[place];
      others += sum.others * expf(reference_for(token.estimate, sum.top) - top);
    });
    if (extras) for_each_summing_term([&](auto term) { term.combine(team, tiles, total); });
    token.others = token.others * expf(token.top - top) + sum_over(team, others);
    token.top = top;
  }

  // Later vocabulary blocks can only raise the sum, so no tile is left out wrongly. They raise it
  // little, since the likely vocabulary ids come first.
  SOFTFUSE_INLINE void mark_needed_tiles(auto team, const TokenTiles& tiles, int row,
                                         const Token& token) const {
    const bool knows_target = estimate_serves(token.estimate, -kInfinity);
    const auto sum =
        static_cast<float>(token.others) + (knows_target ? expf(token.estimate - token.top) : 0);
    const float min_gap = token.vocab_id == kNone ? -kInfinity : log_eps + logf(sum);
    const int columns = gemm.shape.columns;
    tiles.for_each(team, [&](int tile, int64_t place) {
      if (gemm.sums[place].top - token.top < min_gap) return;
      raise_flag(needed.at(row, tile * tile_columns));
      raise_flag(needed.at(row, min((tile + 1) * tile_columns, columns) - 1));
    });
    const int target = token.column - gemm.first_column;
    if (team.lane() == 0 && 0 <= target && target < columns) raise_flag(needed.at(row, target));
  }

  ForwardGemm gemm;
  int tile_columns;
  int group_columns;     // Tiles are added a group at a time, or all at once if this is 0
  TokenExtras* extras;   // Those of the chunk's tokens, or null
  NeededTiles needed{};  // The chunk's
  float log_eps = 0;
};

}  // namespace softfuse::vocab
