// All that depends on which queries a warp holds: its rows' positions, modifiers and masks.
#pragma once

#include "arch/cuda/attention/work_tile.cuh"
#include "arch/cuda/ptx/copy.cuh"
#include "arch/cuda/tile/fragment.cuh"
#include "base/tanh.h"

namespace softfuse::cuda {

// A warp's 16 rows of a tile. Facts about them are derived from the work when needed, since most
// blocks need none and registers are scarce. A short tile lies at
// the end of its rows, and a short block at the end of its columns.
template <class Config>
class WarpRows {
 public:
  using BlockScores = tile::Accumulator<Config::kBlockKeys>;

  SOFTFUSE_DEVICE WarpRows(const CommonParams& params, const WorkTile& work, int first_row)
      : params_(params), work_(work), first_row_(first_row) {}

  // What a thread keeps for its rows throughout a tile.
  struct Factors {
    float head_terms[kHeadTerms][tile::kThreadRows];
    float key_scales[tile::kThreadRows];
    uint32_t query_hashes[tile::kThreadRows];
  };

  // `units` are what the queries were divided by.
  SOFTFUSE_DEVICE Factors load_factors(const float (&units)[tile::kThreadRows]) const {
    Factors factors{};
    for (int row = 0; row < tile::kThreadRows; ++row) {
      for (int term = 0; term < kHeadTerms && has_modifier(Config::kScores); ++term) {
        factors.head_terms[term][row] =
            modifier().head_term(term, work_.sequence.index, head(own(row)));
      }
      factors.key_scales[row] = Config::kHasScales ? fabsf(work_.scales.key) * units[row] : 1;
      if (kHasDropout<Config> && params_.problem.dropout)
        factors.query_hashes[row] = work_.dropout.of_queries(head(own(row)))(query(own(row)));
    }
    // For the epilogue, which would otherwise wait for memory.
    if (!kHasSinksAtHand && params_.problem.sinks)
      ptx::prefetch(params_.problem.sinks.at(head(own(ptx::lane() & 1))));
    return factors;
  }

  // What the softmax multiplies scores by. It must be positive even if the keys' scale is 0.
  SOFTFUSE_DEVICE float softmax_scale(const Factors& factors, int row) const {
    if constexpr (!are_dot_products(Config::kScores)) return folds_cap() ? modifier().softcap : 1;
    return Config::kHasScales ? max(modifier().scale * factors.key_scales[row], FLT_MIN)
                              : modifier().scale;
  }

  // From the thread's first key in a block to the position of one of its rows.
  SOFTFUSE_DEVICE float distance(int block, int row) const {
    return distance_from(block_start(block) + fragment_first_column(ptx::lane()), row);
  }

  // A kernel with registers to spare may find the distances while it waits for the scores.
  SOFTFUSE_DEVICE void modify(BlockScores& scores, int block, const Factors& factors,
                              const float* distances = nullptr) const {
    ScoreTile view{{}, *this, scores, factors, block_start(block), distances};
    modifier().template apply<Config::kScores == Scores::kGeneral>(view);
  }

  SOFTFUSE_DEVICE tile::ColumnMask mask(int block) const {
    if (kParts > 1 || work_.blocks.is_listed<kLists>()) return mask_by_words(block);
    const Range keys = work_.blocks.keys_of<false>(block, kKeys);
    return tile::ColumnMask::of(keys, Config::first_key_of(keys), [&](int row) {
      return params_.problem.mask.band.row(work_.sequence, query(own(row)));
    });
  }

  // Says whether the probability at (thread row, column) survives dropout.
  struct Survivors {
    SOFTFUSE_DEVICE bool operator()(int row, int column) const {
      constexpr int kColumns = Config::kBlockKeys / Config::kBlockParts;
      return Dropout{threshold}.keeps(
          queries[row], hashes.of_key(first_keys[column / kColumns] + column % kColumns));
    }

    uint32_t threshold;
    DropoutHashes hashes;
    uint32_t queries[tile::kThreadRows];
    int first_keys[Config::kBlockParts];
  };

  SOFTFUSE_DEVICE Survivors survivors(int block, const Factors& factors) const {
    Survivors found{params_.problem.dropout.threshold,
                    work_.dropout,
                    {factors.query_hashes[0], factors.query_hashes[1]}};
    const KeyBlocks blocks = work_.blocks;
    for (int part = 0; part < kParts; ++part) {
      found.first_keys[part] =
          first_key_of_part<Config>(blocks.keys_of<kLists, kParts>(block, kKeys, part)) +
          fragment_first_column(ptx::lane());
    }
    return found;
  }

  // How many of each thread's rows the whole warp lacks.
  SOFTFUSE_DEVICE int missing_thread_rows() const {
    return clamp(missing_rows(), 0, kWarpRows) / (kWarpRows / tile::kThreadRows);
  }

 protected:
  static constexpr bool kHasSinksAtHand = requires { &Config::sink; };

  // The rest take a row of the warp.
  static SOFTFUSE_DEVICE int own(int thread_row) { return fragment_row(ptx::lane(), thread_row); }

  SOFTFUSE_DEVICE int missing_rows() const { return work_.missing_rows - first_row_; }
  SOFTFUSE_DEVICE bool is_real(int row) const {
    return row >= missing_rows() && head_in_group(row) < work_.heads;
  }

  // Any other row stands in for a real one, and is not stored.
  SOFTFUSE_DEVICE int head_in_tile(int row) const {
    return min(head_in_group(row), work_.heads - 1);
  }
  SOFTFUSE_DEVICE int query_in_tile(int row) const {
    return max(row - missing_rows(), 0) >> work_.shape.heads_log2;
  }
  SOFTFUSE_DEVICE int head(int row) const { return work_.first_head + head_in_tile(row); }
  SOFTFUSE_DEVICE int query(int row) const { return work_.queries.begin + query_in_tile(row); }
  SOFTFUSE_DEVICE int position(int row) const { return work_.sequence.position(query(row)); }
  SOFTFUSE_DEVICE int token(int row) const { return work_.sequence.queries.begin + query(row); }

  SOFTFUSE_DEVICE float sink(int row) const {
    if constexpr (kHasSinksAtHand) {
      return Config::sink(work_, head_in_tile(row));
    } else {
      return params_.problem.sink(work_.sequence.kind, head(row));
    }
  }

  SOFTFUSE_DEVICE int partial_row(int row) const {
    return work_.partial.row(query_in_tile(row), head_in_tile(row));
  }

  const CommonParams& params_;
  const WorkTile& work_;

 private:
  static constexpr int kKeys = Config::kBlockKeys;
  static constexpr bool kLists = kHasLists<Config>;
  static constexpr int kParts = Config::kBlockParts;
  static constexpr int kPartKeys = kKeys / kParts;
  static_assert(kParts == 1 || !has_modifier(Config::kScores), "modifiers take one run of keys");

  // A quad's lanes share their rows, so each asks the mask for a quarter of their columns.
  SOFTFUSE_DEVICE tile::ColumnMask mask_by_words(int block) const {
    const int column = min(ptx::lane() % 4 * 32, kKeys - 32);
    // Copies, so that the loads from shared memory wait together.
    const KeyBlocks blocks = work_.blocks;
    const Sequence sequence = work_.sequence;
    const int queries[] = {query(own(0)), query(own(1))};
    const int first_head = work_.first_head;
    const Range keys = blocks.keys_of<true, kParts>(block, kKeys, column / kPartKeys);
    const int first_key = first_key_of_part<Config>(keys) + column % kPartKeys;
    const bool is_only_short =
        blocks.is_listed<true>() &&
        blocks.list[block * kParts + column / kPartKeys].visit.keeps_its_keys;
    uint32_t words[] = {~0U, ~0U};
    if (!__all_sync(ptx::kAllLanes, is_only_short))
      params_.problem.mask.find_kept(sequence, first_head, queries, first_key, words);
    for (uint32_t& word : words) word &= keys.bits_from(first_key);
    return tile::ColumnMask::of_row_words<kKeys>(words);
  }

  // Loads from the nearest element and then selects, since branches would keep the loads apart. A
  // dense bias covers all but the columns before the first key, which are masked afterwards.
  struct BiasRows {
    SOFTFUSE_DEVICE float operator()(int row, int column, auto load) const {
      const int wanted = first_column + column;
      const int nearest = Config::kIsPaged ? clamp(wanted, 0, last_column) : max(wanted, 0);
      const float term = load(starts[row] + nearest * stride_bytes);
      return !Config::kIsPaged || (is_inside[row] & (nearest == wanted)) ? term : 0;
    }

    int64_t stride_bytes;
    int first_column;
    int last_column;
    const std::byte* starts[tile::kThreadRows];
    bool is_inside[tile::kThreadRows];
  };

  // The tile that `ScoreModifier::apply` asks for. Its rows are the thread's own two.
  struct ScoreTile : ScoreTileDefaults {
    static constexpr bool kMayBePaged = Config::kIsPaged;

    SOFTFUSE_DEVICE void update(auto change) { scores.update(change); }
    SOFTFUSE_DEVICE void tanh(float scale, float cap) {
      if constexpr (std::is_same_v<typename Config::Input, float>) {
        update([=](float dot, int, int) { return precise_tanh(dot * scale); });
      } else {
        // The backward pass has no polynomial, and a wider cap would magnify the difference.
        constexpr float kWidestPolynomialCap = 64;
        tile::take_tanh(scores, {key_scale(0) * scale, key_scale(1) * scale},
                        cap <= kWidestPolynomialCap);
      }
    }
    SOFTFUSE_DEVICE bool folds_cap() const { return rows.folds_cap(); }

    SOFTFUSE_DEVICE float head_term(int term, int row) const {
      return factors.head_terms[term][row];
    }
    SOFTFUSE_DEVICE float key_scale(int row) const { return factors.key_scales[row]; }
    SOFTFUSE_DEVICE float distance(int row, int column) const {
      const float first =
          distances != nullptr ? distances[row] : rows.distance_from(first_key(), row);
      return fabsf(first - static_cast<float>(column));
    }

    SOFTFUSE_DEVICE bool meets_bias() const { return block_start > first_biased_key() - kKeys; }
    SOFTFUSE_DEVICE auto bias() const {
      const ScoreModifier& modifier = rows.modifier();
      BiasRows bias{.stride_bytes = modifier.bias.stride_bytes[3],
                    .first_column = first_key() - first_biased_key(),
                    .last_column = modifier.bias_columns - 1};
      for (int row = 0; row < tile::kThreadRows; ++row) {
        const int query = rows.query(own(row));
        bias.is_inside[row] = query < modifier.bias_rows;
        bias.starts[row] = modifier.bias.at(rows.work_.sequence.index, rows.head(own(row)),
                                            min(query, modifier.bias_rows - 1));
      }
      return bias;
    }

    SOFTFUSE_DEVICE int first_key() const {
      return block_start + fragment_first_column(ptx::lane());
    }
    SOFTFUSE_DEVICE int first_biased_key() const {
      return rows.modifier().first_biased_key(rows.work_.sequence);
    }

    const WarpRows& rows;
    BlockScores& scores;
    Factors factors;
    int block_start;
    const float* distances;
  };

  SOFTFUSE_DEVICE float distance_from(int key, int row) const {
    return static_cast<float>(int64_t{position(own(row))} - key);
  }
  SOFTFUSE_DEVICE int block_start(int block) const {
    return Config::first_key_of(work_.blocks.keys_of<kLists>(block, kKeys));
  }

  SOFTFUSE_DEVICE const ScoreModifier& modifier() const { return params_.problem.modifier; }
  // Capped scores to which nothing is added stay in units of the cap, which then costs nothing.
  SOFTFUSE_DEVICE bool folds_cap() const {
    return are_modified_without_bias(Config::kScores) && modifier().ends_with_cap();
  }
  SOFTFUSE_DEVICE int head_in_group(int row) const {
    return (first_row_ + row) & (work_.shape.heads() - 1);
  }

  int first_row_;
};

}  // namespace softfuse::cuda
