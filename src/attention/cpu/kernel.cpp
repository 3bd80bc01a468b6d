// The build compiles this file once for each instruction set, as SOFTFUSE_ISA.
#include "attention/cpu/kernel.h"

#include "cpu/prefetch.h"
#include "cpu/product.h"
#include "cpu/simd.h"
#include "cpu/transpose.h"
#include "cpu/widen.h"
#include "math/softmax.h"

namespace softfuse::cpu {
namespace {

constexpr int kTileVectors = kTileRows / kLanes;
static_assert(kTileRows <= kBlockKeys, "a tile's rows pass through the block");
using Vectors = Floats[kTileVectors];

class Tile {
 public:
  explicit Tile(const TileTask& task)
      : task_(task),
        problem_(task.problem),
        sequence_(task.work.sequence),
        key_scale_(task.problem.key_scale.of(task.work.kv_head)),
        rows_(task.work.queries.size() * task.work.heads),
        vectors_(ceil_div(rows_, kLanes)),
        queries_(reinterpret_cast<Vectors*>(task.scratch.queries)),
        weighted_(reinterpret_cast<Vectors*>(task.scratch.weighted)) {}

  void run() {
    const Work& work = task_.work;
    expect(problem_.k, problem_.dim, 0);
    open();
    for (int block = 0; block < work.blocks; ++block) {
      keys_ = block_of(work.keys, block, kBlockKeys);
      read_block(problem_.k, problem_.dim);
      expect(problem_.v, problem_.dim_v, block);
      compute_scores();
      apply_score_rule(problem_.rule, *this);
      if (block < work.unmasked_blocks.begin || block >= work.unmasked_blocks.end) mask();
      take_softmax();
      read_block(problem_.v, problem_.dim_v);
      expect(problem_.k, problem_.dim, block + 1);
      add_values();
    }
    transpose(task_.scratch.weighted->of_row, kTileRows, task_.scratch.block, problem_.dim_v,
              problem_.dim_v, vectors_ * kLanes);
    work.is_partial ? store_partial() : store();
  }

  // What `apply_score_rule` asks of a tile. Its rows are vectors.
  template <class Change>
  void update(Change change) {
    for (int column = 0; column < keys_.size(); ++column) {
      for (int vector = 0; vector < vectors_; ++vector) {
        scores_[column][vector] = change(scores_[column][vector], vector, column);
      }
    }
  }
  void cap(float scale, float limit) {
    update([&](Floats dots, int, int) { return limit * tanh(dots * (key_scale_ * scale)); });
  }
  float key_scale(int /*vector*/) const { return key_scale_; }
  static Floats abs(Floats x) { return cpu::abs(x); }
  Floats slope(int vector) const { return slopes_[vector]; }
  Floats distance(int vector, int column) const {
    const int64_t of_first_row = int64_t{sequence_.position(query(0))} - keys_.begin - column;
    return static_cast<float>(of_first_row) + tokens_from_first_[vector];
  }
  bool meets_bias() const { return keys_.end > problem_.rule.first_biased_key(sequence_); }
  auto bias() const {
    const ScoreRule& rule = problem_.rule;
    return [&, first = keys_.begin - rule.first_biased_key(sequence_)](int vector, int column,
                                                                       auto load) {
      Floats terms{};
      if (first + column < 0 || first + column >= rule.bias_columns) return terms;
      const int64_t offset = rule.bias.offset(0, 0, 0, first + column);
      for (int lane = 0; lane < kLanes; ++lane) {
        if (const std::byte* row = bias_rows_[vector][lane]) terms[lane] = load(row + offset);
      }
      return terms;
    };
  }

 private:
  int head(int row) const { return task_.work.first_head + row % task_.work.heads; }
  int query(int row) const { return task_.work.queries.begin + row / task_.work.heads; }
  int token(int row) const { return sequence_.queries.begin + query(row); }
  int outer_index() const { return problem_.batch.outer_index(sequence_); }

  float* block_row(ptrdiff_t row, int columns) const { return task_.scratch.block + row * columns; }

  // Spare lanes of the last vector repeat the last row, and are not stored.
  void open() {
    const ScoreRule& rule = problem_.rule;
    for (int place = 0; place < vectors_ * kLanes; ++place) {
      const int row = lesser(place, rows_ - 1);
      const int vector = place / kLanes;
      const int lane = place % kLanes;
      widen_row(problem_.q, problem_.q.at(outer_index(), token(row), head(row)), problem_.dim,
                block_row(place, problem_.dim));

      const Range visible =
          rule.band.visible(sequence_.position(query(row)), sequence_.keys.size());
      first_visible_[vector][lane] = visible.begin;
      end_visible_[vector][lane] = visible.end;
      tokens_from_first_[vector][lane] = static_cast<float>(query(row) - query(0));
      if (rule.slopes) slopes_[vector][lane] = rule.slopes.load_float(sequence_.index, head(row));
      if (rule.bias && query(row) < rule.bias_rows) {
        bias_rows_[vector][lane] = rule.bias.at(sequence_.index, head(row), query(row));
      }
    }
    transpose(task_.scratch.block, problem_.dim, task_.scratch.queries->of_row, kTileRows,
              vectors_ * kLanes, problem_.dim);
    for (int vector = 0; vector < vectors_; ++vector) {
      maximum_[vector] = splat(-kInfinity);
      for (int i = 0; i < problem_.dim_v; ++i) weighted_[i][vector] = Floats{};
    }
  }

  // Page ids have been checked.
  const std::byte* key_row(const View<4>& tensor, int key) const {
    const int kv_head = task_.work.kv_head;
    if (!problem_.pages) return tensor.at(outer_index(), sequence_.keys.begin + key, kv_head);
    const KeyPlace place = problem_.pages.find(sequence_.index, key);
    return tensor.at(place.page, place.slot, kv_head);
  }

  // Finds the rows that `read_block` will read next.
  void expect(const View<4>& tensor, int columns, int block) {
    const Work& work = task_.work;
    const Range keys = block < work.blocks ? block_of(work.keys, block, kBlockKeys) : Range{};
    ahead_.aim(keys.size(), columns * size_of(tensor.dtype),
               [&](int i) { return key_row(tensor, keys.begin + i); });
  }

  void read_block(const View<4>& tensor, int columns) const {
    for (int i = 0; i < keys_.size(); ++i) {
      widen_row(tensor, ahead_.row(i), columns, block_row(i, columns));
    }
  }

  // Spreads the next block's rows over a product.
  template <class Take>
  void multiply_ahead(ScalarMatrix a, const Vectors* b, ProductSize size, Take take) {
    multiply(a, b, size, take, [&](int vectors) {
      ahead_.advance(ceil_div(kBlockKeys * vectors, size.rows * size.vectors));
    });
  }

  void compute_scores() {
    multiply_ahead({task_.scratch.block, problem_.dim, 1}, queries_,
                   {keys_.size(), problem_.dim, vectors_},
                   [&](int column, int vector, Floats dots) { scores_[column][vector] = dots; });
  }

  void mask() {
    update([&](Floats scores, int vector, int column) {
      const int key = keys_.begin + column;
      const Ints is_visible = (key >= first_visible_[vector]) & (key < end_visible_[vector]);
      return is_visible ? scores : -kInfinity;
    });
  }

  void take_softmax() {
    for (int vector = 0; vector < vectors_; ++vector) {
      Floats top = maximum_[vector];
      for (int column = 0; column < keys_.size(); ++column) top = max(scores_[column][vector], top);
      const Floats base = top == -kInfinity ? Floats{} : top;
      Floats sum{};
      for (int column = 0; column < keys_.size(); ++column) {
        scores_[column][vector] = exp(scores_[column][vector] - base);
        sum += scores_[column][vector];
      }
      rescale_[vector] = exp(maximum_[vector] - base);
      sum_[vector] = sum_[vector] * rescale_[vector] + sum;
      maximum_[vector] = top;
    }
  }

  void add_values() {
    multiply_ahead({task_.scratch.block, 1, problem_.dim_v}, scores_,
                   {problem_.dim_v, keys_.size(), vectors_}, [&](int i, int vector, Floats added) {
                     weighted_[i][vector] = weighted_[i][vector] * rescale_[vector] + added;
                   });
  }

  void store_partial() const {
    const Work& work = task_.work;
    for (int row = 0; row < rows_; ++row) {
      const int vector = row / kLanes;
      const int lane = row % kLanes;
      const int place = work.partial.row(row / work.heads, row % work.heads);
      task_.partials.states[place] = {maximum_[vector][lane], sum_[vector][lane]};
      float* const weighted = task_.partials.weighted_row(place);
      for (int i = 0; i < task_.partials.columns; ++i) {
        weighted[i] = i < problem_.dim_v ? block_row(row, problem_.dim_v)[i] : 0;
      }
    }
  }

  void store() const {
    const auto& [out, lse] = task_.results;
    for (int row = 0; row < rows_; ++row) {
      const int vector = row / kLanes;
      const int lane = row % kLanes;
      const JoinedSoftmax total =
          join({maximum_[vector][lane], sum_[vector][lane]},
               SoftmaxState::of_term(problem_.sink(sequence_.kind, head(row))));
      if (lse) lse.element<float>(sequence_.index, head(row), token(row)) = total.lse;
      narrow_row(block_row(row, problem_.dim_v),
                 total.factor_a * problem_.out_factor(task_.work.kv_head), problem_.dim_v, out,
                 out.at(outer_index(), token(row), head(row)));
    }
  }

  Vectors scores_[kBlockKeys];
  Vectors maximum_{};
  Vectors sum_{};
  Vectors rescale_{};
  Vectors slopes_{};
  Vectors tokens_from_first_{};
  Ints first_visible_[kTileVectors]{};
  Ints end_visible_[kTileVectors]{};
  const std::byte* bias_rows_[kTileVectors][kLanes]{};

  const TileTask& task_;
  const AttentionProblem& problem_;
  const Sequence& sequence_;
  float key_scale_;
  int rows_;
  int vectors_;
  Vectors* queries_;
  Vectors* weighted_;
  Prefetcher<kBlockKeys> ahead_;
  Range keys_;  // Of the block in hand
};

}  // namespace

// Flattened, so that no inline function shared with other files is emitted with these instructions.
template <>
[[gnu::flatten]] void attend_tile<Isa::SOFTFUSE_ISA>(const TileTask& task) {
  Tile(task).run();
}

}  // namespace softfuse::cpu
