// The build compiles this file once for each instruction set, as SOFTFUSE_ISA.
#include "arch/cpu/attention/kernel.h"

#include <algorithm>
#include <optional>

#include "arch/cpu/attention/kv_reader.h"
#include "arch/cpu/gemm.h"

namespace softfuse::cpu {
namespace {

constexpr int kTileVectors = kTileRows / kLanes;
static_assert(kTileRows <= kBlockKeys, "a tile's rows pass through the block");
using Vectors = Floats[kTileVectors];

int count_rows(const Work& work) { return work.queries.size() * work.heads; }

class Tile : public ScoreTileDefaults {
 public:
  static constexpr bool kMayBePaged = true;

  Tile(const TileTask& task, int index, KvReader& reader, bool may_be_flat)
      : task_(task),
        reader_(reader),
        first_row_(index * kTileRows),
        is_flat_(may_be_flat && round_up(rows_, kDotRows) < kLanes && problem_.dim % kLanes == 0 &&
                 problem_.dim_v % kLanes == 0),
        queries_(reinterpret_cast<Vectors*>(task.scratch.tiles +
                                            index * TileScratch::tile_columns(problem_))) {
    open();
  }

  // Computes P while the block's keys are in the scratch.
  void compute_probs(int block) {
    const Range all = task_.work.blocks.keys_of<true>(block, kBlockKeys);
    keys_ = {max(all.begin, kept_by_any_.begin), min(all.end, kept_by_any_.end)};
    if (keys_.size() <= 0) return;
    first_key_row_ = block_row(keys_.begin - all.begin);
    is_flat_ ? compute_flat_scores() : compute_scores();
    problem_.modifier.apply(*this);
    const KeyBlocks& blocks = task_.work.blocks;
    if (blocks.is_listed<true>() ? blocks.is_partial<true>(block) : !kept_by_all_.contains(keys_))
      mask();
    for (int vector = 0; vector < vectors_; ++vector) take_softmax(vector);
    if (problem_.dropout) drop();
  }

  // Adds P V once the block's values have replaced them.
  void add_values() {
    if (keys_.size() <= 0) return;
    if (is_flat_) {
      const int vectors = problem_.dim_v / kLanes;
      return multiply_ahead(
          {floats(scores_), 1, kTileRows}, VectorRows{first_key_row_, block_pitch(problem_)},
          {rows_, keys_.size(), vectors}, [=, this](int row, int vector, Floats added) {
            Floats& sum = reinterpret_cast<Floats*>(accum_)[row * vectors + vector];
            sum = sum * rescale_[0][row] + added;
          });
    }
    multiply_ahead({first_key_row_, 1, block_pitch(problem_)}, scores_,
                   {problem_.dim_v, keys_.size(), vectors_},
                   [accum = accum_, this](int i, int vector, Floats added) {
                     accum[i][vector] = accum[i][vector] * rescale_[vector] + added;
                   });
  }

  // A flat tile sums a dot product in another order than the backward pass does. At large scores
  // the last bit of that sum shows in the probabilities.
  bool suits_backward() const {
    for (int row = 0; is_flat_ && row < rows_; ++row) {
      const float size = std::abs(maximum_[0][row]);
      if (kModerateScore < size && size < kInfinity) return false;
    }
    return true;
  }

  void close() const {
    if (!is_flat_) {
      transpose(floats(accum_), kTileRows, block_row(0), block_pitch(problem_), problem_.dim_v,
                vectors_ * kLanes);
    }
    task_.work.is_partial ? store_partial() : store();
  }

  // What `ScoreModifier::apply` asks of a tile. Its rows are vectors.
  void update(auto change) {
    Vectors* const scores = scores_;
    const auto each = [=, columns = keys_.size()](int vectors) {
      for (int column = 0; column < columns; ++column) {
        for (int vector = 0; vector < vectors; ++vector) {
          scores[column][vector] = change(scores[column][vector], vector, column);
        }
      }
    };
    vectors_ == kTileVectors ? each(kTileVectors) : each(vectors_);
  }
  void tanh(float scale, float /*cap*/) {
    update([&](Floats dots, int, int) { return cpu::tanh(dots * (key_scale_ * scale)); });
  }
  float key_scale(int /*vector*/) const { return key_scale_; }
  Floats head_term(int term, int vector) const { return head_terms_[term][vector]; }
  Floats distance(int vector, int column) const {
    const int64_t of_first_row = int64_t{sequence_.position(query(0))} - keys_.begin - column;
    return abs(static_cast<float>(of_first_row) + tokens_from_first_[vector]);
  }
  bool meets_bias() const { return keys_.end > problem_.modifier.first_biased_key(sequence_); }
  auto bias() const {
    const ScoreModifier& modifier = problem_.modifier;
    return [&, first = keys_.begin - modifier.first_biased_key(sequence_)](int vector, int column,
                                                                           auto load) {
      Floats terms{};
      if (first + column < 0 || first + column >= modifier.bias_columns) return terms;
      const int64_t offset = modifier.bias.offset(0, 0, 0, first + column);
      for (int lane = 0; lane < kLanes; ++lane) {
        if (const std::byte* row = bias_rows_[vector][lane]) terms[lane] = load(row + offset);
      }
      return terms;
    };
  }

 private:
  int head(int row) const { return task_.work.first_head + (first_row_ + row) % task_.work.heads; }
  int query(int row) const {
    return task_.work.queries.begin + (first_row_ + row) / task_.work.heads;
  }
  int token(int row) const { return sequence_.queries.begin + query(row); }
  int outer_index() const { return problem_.batch.outer_index(sequence_); }

  float* block_row(int row) const { return task_.scratch.block + row * block_pitch(problem_); }

  static float* floats(Vectors* vectors) { return reinterpret_cast<float*>(vectors); }
  float* flat_query(ptrdiff_t row) const { return floats(queries_) + row * problem_.dim; }
  const float* result_row(int row) const {
    return is_flat_ ? floats(accum_) + ptrdiff_t{row} * problem_.dim_v : block_row(row);
  }

  // Spare lanes of the last vector repeat the last row, and are not stored.
  void open() {
    const ScoreModifier& modifier = problem_.modifier;
    for (int place = 0; place < vectors_ * kLanes; ++place) {
      const int row = min(place, rows_ - 1);
      const int vector = place / kLanes;
      const int lane = place % kLanes;
      widen_row(problem_.q, problem_.q.at(outer_index(), token(row), head(row)), problem_.dim,
                is_flat_ ? flat_query(place) : block_row(place));

      query_hashes_[vector][lane] = hashes_.of_queries(head(row))(query(row));
      tokens_from_first_[vector][lane] = static_cast<float>(query(row) - query(0));
      for (int term = 0; term < kHeadTerms; ++term) {
        head_terms_[term][vector][lane] = modifier.head_term(term, sequence_.index, head(row));
      }
      if (modifier.bias && query(row) < modifier.bias_rows) {
        bias_rows_[vector][lane] = modifier.bias.at(sequence_.index, head(row), query(row));
      }
    }
    const Range queries{query(0), query(rows_ - 1) + 1};
    kept_by_any_ = problem_.mask.band.kept_by_any(sequence_, queries);
    kept_by_all_ = problem_.mask.band.kept_by_all(sequence_, queries);
    for (int vector = 0; vector < vectors_; ++vector) maximum_[vector] = splat(-kInfinity);
    std::fill_n(floats(accum_), problem_.dim_v * (is_flat_ ? rows_ : kTileRows), 0.0F);
    if (is_flat_) return;
    transpose(block_row(0), block_pitch(problem_), floats(queries_), kTileRows, vectors_ * kLanes,
              problem_.dim);
  }

  // Prefetches the next block's rows in the course of a GEMM.
  void multiply_ahead(ScalarMatrix a, auto b, GemmSize size, auto take) {
    const int tiles = ceil_div(count_rows(task_.work), kTileRows);
    const Divisor all_vectors(tiles * size.rows * size.vectors);
    multiply(a, b, size, take,
             [&](int vectors) { reader_.prefetch(all_vectors.quotient_up(kBlockKeys * vectors)); });
  }

  void compute_scores() {
    multiply_ahead(
        {first_key_row_, block_pitch(problem_), 1}, queries_,
        {keys_.size(), problem_.dim, vectors_},
        [scores = scores_](int column, int vector, Floats dots) { scores[column][vector] = dots; });
  }

  void compute_flat_scores() {
    const ptrdiff_t pitch = block_pitch(problem_);
    for (int first = 0; first < keys_.size(); first += kDotColumns) {
      reader_.prefetch(kDotColumns);
      for (int i = 0; i < kDotColumns; ++i) scores_[first + i][0] = Floats{};
      for (int row = 0; row < rows_; row += kDotRows) {
        float dots[kDotColumns][kDotRows];
        cpu::store(dots[0], take_dots({flat_query(row), problem_.dim},
                                      {first_key_row_ + first * pitch, pitch}, keys_.size() - first,
                                      problem_.dim / kLanes));
        for (int i = 0; i < kDotColumns; ++i)
          memcpy(floats(scores_ + first + i) + row, dots[i], sizeof(dots[i]));
      }
    }
  }

  void mask() {
    Bits words[kBlockKeys / 32][kTileVectors] = {};
    for (int word = 0; word * 32 < keys_.size(); ++word) {
      uint32_t kept = 0;
      for (int row = 0; row < rows_; ++row) {
        if (row == 0 || head(row) == task_.work.first_head) {
          kept = problem_.mask.find_kept(sequence_, head(row), query(row), keys_.begin + word * 32);
        }
        words[word][row / kLanes][row % kLanes] = kept;
      }
    }
    update([&](Floats scores, int vector, int column) {
      return (words[column / 32][vector] & 1U << column % 32) != 0 ? scores : -kInfinity;
    });
  }

  void drop() {
    update([&](Floats probs, int vector, int column) {
      return problem_.dropout.keeps(query_hashes_[vector], hashes_.of_key(keys_.begin + column))
                 ? probs
                 : 0;
    });
  }

  void take_softmax(int vector) {
    Vectors* const scores = scores_;
    const int columns = keys_.size();
    // Two chains, to hide their latency.
    Floats tops[2] = {maximum_[vector], max_lanes(scores[columns - 1][vector], maximum_[vector])};
    for (int column = 1; column < columns; column += 2) {
      tops[0] = max_lanes(scores[column - 1][vector], tops[0]);
      tops[1] = max_lanes(scores[column][vector], tops[1]);
    }
    const Floats top = max_lanes(tops[0], tops[1]);
    const Floats base = top == -kInfinity ? Floats{} : top;
    Floats sum{};
    for (int column = 0; column < columns; ++column) {
      scores[column][vector] = exp(scores[column][vector] - base);
      sum += scores[column][vector];
    }
    rescale_[vector] = exp(maximum_[vector] - base);
    sum_[vector] = sum_[vector] * rescale_[vector] + sum;
    maximum_[vector] = top;
  }

  void store_partial() const {
    const Work& work = task_.work;
    for (int row = 0; row < rows_; ++row) {
      const int vector = row / kLanes;
      const int lane = row % kLanes;
      const int place =
          work.partial.row(query(row) - work.queries.begin, head(row) - work.first_head);
      task_.partials.states[place] = {maximum_[vector][lane], sum_[vector][lane]};
      float* const accum = task_.partials.accum_row(place);
      for (int i = 0; i < task_.partials.columns; ++i) {
        accum[i] = i < problem_.dim_v ? result_row(row)[i] : 0;
      }
    }
  }

  void store() const {
    const View<4>& out = task_.results.out;
    for (int row = 0; row < rows_; ++row) {
      const int vector = row / kLanes;
      const int lane = row % kLanes;
      const CombinedSoftmax total =
          combine({maximum_[vector][lane], sum_[vector][lane]},
                  SoftmaxState::of_term(problem_.sink(sequence_.kind, head(row))));
      task_.results.store_lse(total.state, sequence_.index, head(row), token(row));
      narrow_row(result_row(row), total.factor_a * problem_.out_factor(task_.work.kv_head),
                 problem_.dim_v, out, out.at(outer_index(), token(row), head(row)));
    }
  }

  Vectors maximum_{};
  Vectors sum_{};
  Vectors rescale_{};
  Vectors head_terms_[kHeadTerms]{};
  Vectors tokens_from_first_{};
  Bits query_hashes_[kTileVectors]{};
  const std::byte* bias_rows_[kTileVectors][kLanes]{};

  const TileTask& task_;
  const AttentionProblem& problem_ = task_.problem;
  const Sequence& sequence_ = task_.work.sequence;
  KvReader& reader_;
  DropoutHashes hashes_ = problem_.dropout.hashes_of(sequence_.index);
  float key_scale_ = problem_.key_scale.of(task_.work.kv_head);
  int first_row_;  // Within the work item
  int rows_ = min(count_rows(task_.work) - first_row_, kTileRows);
  int vectors_ = ceil_div(rows_, kLanes);
  // A decode would leave most lanes idle, so its queries and output accumulator are not transposed.
  bool is_flat_;
  Vectors* queries_;
  Vectors* accum_ = queries_ + problem_.dim;
  Vectors* scores_ = accum_ + problem_.dim_v;
  Range kept_by_any_;
  Range kept_by_all_;
  // What the tile sees of the block in hand.
  Range keys_;
  const float* first_key_row_ = nullptr;
};

}  // namespace

// Flattened, so that no inline function shared with other files is emitted with these instructions.
template <>
[[gnu::flatten]] void attend_tile<Isa::SOFTFUSE_ISA>(const TileTask& task) {
  KvReader reader(task);
  std::optional<Tile> tiles[kMaxTiles];
  const auto for_each_tile = [&](auto visit) {
#pragma GCC unroll 1
    for (std::optional<Tile>& tile : tiles) {
      if (tile) visit(*tile);
    }
  };
  bool is_done = false;
  for (bool may_be_flat = true; !is_done; may_be_flat = false) {
    reader.start();
    for (int index = 0; index * kTileRows < count_rows(task.work); ++index) {
      tiles[index].emplace(task, index, reader, may_be_flat);
    }
    for (int block = 0; block < task.work.blocks.count; ++block) {
      reader.read_keys(block);
      for_each_tile([&](Tile& tile) { tile.compute_probs(block); });
      reader.read_values(block);
      for_each_tile([](Tile& tile) { tile.add_values(); });
    }
    is_done = true;
    if (task.results.lse_residual)
      for_each_tile([&](Tile& tile) { is_done &= tile.suits_backward(); });
  }
  for_each_tile([](Tile& tile) { tile.close(); });
}

}  // namespace softfuse::cpu
