// Where a warp's 16 rows of one block lie, and which of their scores the mask and dropout keep.
#pragma once

#include "arch/cuda/attention/variants.h"
#include "arch/cuda/tile/fragment.cuh"
#include "ops/attention/backward/work.h"

namespace softfuse::backward {

template <int kColumns, Side kSide, cuda::Scores kScores>
struct WarpTile {
  static constexpr bool kLists = has_lists(kScores);

  SOFTFUSE_DEVICE int row(int own) const { return first_row + fragment_row(ptx::lane(), own); }

  // Of the block, and of the thread. They are negative where the first block is short.
  SOFTFUSE_DEVICE int block_start() const {
    return (kLists ? others_end : work.others<false>(block, kColumns).end) - kColumns;
  }
  SOFTFUSE_DEVICE int first_column() const {
    return block_start() + fragment_first_column(ptx::lane());
  }

  SOFTFUSE_DEVICE int query_block() const { return work.query_block<kLists>(block, kColumns); }

  SOFTFUSE_DEVICE tile::ColumnMask mask() const {
    if (kLists && params.problem.mask.needs_lists()) return listed_mask();
    const Range others = work.others<false>(block, kColumns);
    return tile::ColumnMask::of(others, others.begin,
                                [&](int own) { return work.kept_by(row(own)); });
  }

  // The probabilities that survive dropout.
  SOFTFUSE_DEVICE tile::ColumnMask survivors() const {
    const auto hash = [&, of_query = dropout.of_queries(head)](Side side, int index) {
      return side == Side::kKeys ? dropout.of_key(index) : of_query(index);
    };
    const uint32_t rows[] = {hash(kSide, row(0)), hash(kSide, row(1))};
    return tile::ColumnMask::of_each<kColumns>([&, first = first_column()](int own, int column) {
      return params.problem.dropout.keeps(rows[own], hash(opposite(kSide), first + column));
    });
  }

  const CommonParams& params;
  const Work& work;
  int first_row;  // Within the sequence. It lies before the rows of a short tile.
  int block;
  int head;  // Of the queries
  bool is_partial = work.blocks.visit<kLists>(block).is_partial;
  bool has_references = work.has_references;
  float ds_scale = work.ds_scale;
  // Read early, since shared memory is slow while GEMMs run. Only with `kLists`.
  int others_end = work.others<kLists>(block, kColumns).end;
  DropoutHashes dropout = work.dropout;

 private:
  // The mask gives bits along the keys. Queries that a block lacks have P = 0 whatever it says.
  SOFTFUSE_DEVICE tile::ColumnMask listed_mask() const {
    const Mask& mask = params.problem.mask;
    const int first = block_start();
    if constexpr (kSide == Side::kKeys) {
      int queries[kColumns / 32];
      uint32_t words[kColumns / 32];
      for (int i = 0; i < kColumns / 32; ++i) queries[i] = max(first + 32 * i + ptx::lane(), 0);
      mask.find_kept(work.sequence(kSide), head, queries, first_row, words);
      for (uint32_t& word : words) word &= work.rows.bits_from(first_row);
      return tile::ColumnMask::of_column_words(words);
    } else {
      const int first_key = first + min(ptx::lane() % 4 * 32, kColumns - 32);
      uint32_t words[tile::kThreadRows];
      mask.find_kept(work.view, head, {max(row(0), 0), max(row(1), 0)}, first_key, words);
      for (uint32_t& word : words) word &= work.blocks.list[block].rows.bits_from(first_key);
      return tile::ColumnMask::of_row_words<kColumns>(words);
    }
  }
};

}  // namespace softfuse::backward
