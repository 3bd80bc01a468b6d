// The build compiles this file once for each instruction set, as SOFTFUSE_ISA.
#include <algorithm>

#include "arch/cpu/attention_backward/kernel.h"

#include "arch/cpu/gemm.h"
#include "arch/cpu/widen.h"

namespace softfuse::backward {
namespace {

using cpu::Bits;
using cpu::Floats;

using cpu::kLanes;

constexpr int kTileVectors = cpu::kTileRows / kLanes;
using Vectors = Floats[kTileVectors];

// A vector's lanes are the tile's own rows, and its columns the other side's.
class Tile : public ScoreTileDefaults {
 public:
  explicit Tile(const CpuTask& task) : task_(task) {}

  void run() {
    open();
    for (int step = 0; step < work_.steps(); ++step) {
      open_block(work_.block_of(step), work_.other_head_of<true>(step));
      multiply(0, problem_.dim, scores_);
      multiply(problem_.dim, problem_.dim_v, dp_);
      problem_.modifier.apply(*this);
      differentiate();
      accumulate(0, problem_.dim, dp_);
      if (is_of_keys_) accumulate(problem_.dim, problem_.dim_v, scores_);
    }
    store(is_of_keys_ ? params_.gradients.k : params_.gradients.q, 0, problem_.dim,
          problem_.modifier.scale);
    if (is_of_keys_)
      store(params_.gradients.v, problem_.dim, problem_.dim_v, problem_.dropout.factor);
  }

  // What `ScoreModifier::apply` asks of a tile. Its rows are vectors.
  void update(auto change) {
    for (int column = 0; column < columns_.size(); ++column) {
      for (int vector = 0; vector < vectors_; ++vector) {
        scores_[column][vector] = change(scores_[column][vector], vector, column);
      }
    }
  }
  void set_derivative(auto derivative) {
    update([&](Floats values, int vector, int column) {
      derivatives_[column][vector] = derivative(values, vector, column) + Floats{};
      return values;
    });
  }
  void tanh(float scale, float /*cap*/) {
    update([&](Floats dots, int, int) { return cpu::tanh(dots * scale); });
  }
  float head_term(int term, int /*vector*/) const {
    return problem_.modifier.head_term(term, work_.view.index, head_);
  }
  Floats distance(int vector, int column) const {
    const int64_t of_first_row =
        int64_t{work_.view.position(work_.rows.begin)} - columns_.begin - column;
    return cpu::abs(static_cast<float>(of_first_row) + rows_from_first_[vector]);
  }
  auto bias() const {
    return [this](int vector, int column, auto load) {
      Floats terms{};
      for_each_score(vector, column, [&](int lane, int query, int key) {
        terms[lane] = load(problem_.modifier.bias.at(work_.view.index, head_, query, key));
      });
      return terms;
    };
  }

 private:
  int width() const { return problem_.dim + problem_.dim_v; }

  void for_each_score(int vector, int column, auto visit) const {
    const int first = work_.rows.begin + vector * kLanes;
    const int other = columns_.begin + column;
    for (int lane = 0; lane < min(kLanes, work_.rows.end - first); ++lane) {
      is_of_keys_ ? visit(lane, other, first + lane) : visit(lane, first + lane, other);
    }
  }

  void read_operands(bool of_keys, int token, int head, float* widened) const {
    const View<4>& first = of_keys ? problem_.k : problem_.q;
    const View<4>& second = of_keys ? problem_.v : params_.upstream.out;
    cpu::widen_row(first, first.at(work_.outer, token, head), problem_.dim, widened);
    cpu::widen_row(second, second.at(work_.outer, token, head), problem_.dim_v,
                   widened + problem_.dim);
  }

  // Spare lanes and dead rows are zeros.
  void open() {
    for (int place = 0; place < vectors_ * kLanes; ++place) {
      const int vector = place / kLanes;
      const int lane = place % kLanes;
      const int row = work_.rows.begin + min(place, work_.rows.size() - 1);
      const bool is_live = place < work_.rows.size() && row >= work_.first_live_row;
      if (is_live)
        read_operands(is_of_keys_, work_.view.queries.begin + row, work_.head, task_.block);
      for (int i = 0; i < width(); ++i) {
        operands_[i][vector][lane] = is_live ? task_.block[i] : 0;
        sums_[i][vector][lane] = 0;
      }

      rows_from_first_[vector][lane] = static_cast<float>(place);
      if (is_of_keys_) continue;
      const int from_end = work_.view.queries.size() - 1 - row;
      const RowStats stats = params_.row_stats(work_.head, work_.first_query_block, from_end);
      references_[vector][lane] = params_.reference(work_.head, work_.first_query_block, from_end);
      lse_[vector][lane] = stats.lse;
      deltas_[vector][lane] = stats.delta;
    }
  }

  void open_block(int block, int other_head) {
    head_ = is_of_keys_ ? other_head : work_.head;
    columns_ = work_.others<true>(block, kCpuBlockRows);
    columns_.begin = max(columns_.begin, work_.first_live_other);
    for (ptrdiff_t i = 0; i < columns_.size(); ++i) {
      read_operands(!is_of_keys_, work_.view.keys.begin + columns_.begin + static_cast<int>(i),
                    other_head, task_.block + i * width());
    }
    is_partial_ = work_.blocks.visit<true>(block).is_partial;
    if (is_partial_) find_kept();
    if (problem_.dropout) hash_rows();
  }

  void find_kept() {
    const bool transposes = is_of_keys_ && work_.blocks.is_listed<true>();
    const Sequence sequence = work_.sequence(task_.side);
    const auto word_of = [&](int row, int first) {
      return work_.blocks.is_listed<true>() ? problem_.mask.find_kept(sequence, head_, row, first)
                                            : work_.kept_by(row).bits_from(first);
    };
    for (auto& words : kept_) std::ranges::fill(words, Bits{});
    const Range rows = transposes ? columns_ : work_.rows;
    const Range others = transposes ? work_.rows : columns_;
    for (int row = 0; row < rows.size(); ++row) {
      for (int first = 0; first < others.size(); first += 32) {
        const uint32_t word = word_of(rows.begin + row, others.begin + first);
        if (!transposes) kept_[first / 32][row / kLanes][row % kLanes] = word;
        for (int key = first; transposes && key < first + 32; ++key) {
          kept_[row / 32][key / kLanes][key % kLanes] |= (word >> key % 32 & 1) << row % 32;
        }
      }
    }
  }

  void hash_rows() {
    const auto hash = [of_query = hashes_.of_queries(head_), this](bool is_key, int index) {
      return is_key ? hashes_.of_key(index) : of_query(index);
    };
    for (int row = 0; row < work_.rows.size(); ++row) {
      row_hashes_[row / kLanes][row % kLanes] = hash(is_of_keys_, work_.rows.begin + row);
    }
    for (int column = 0; column < columns_.size(); ++column) {
      column_hashes_[column] = hash(!is_of_keys_, columns_.begin + column);
    }
  }

  void multiply(int first, int depth, Vectors* products) const {
    cpu::multiply({task_.block + first, width(), 1}, operands_ + first,
                  {columns_.size(), depth, vectors_},
                  [&](int column, int vector, Floats dots) { products[column][vector] = dots; });
  }

  void accumulate(int first, int count, const Vectors* factors) const {
    cpu::multiply({task_.block + first, 1, width()}, factors, {count, columns_.size(), vectors_},
                  [&](int i, int vector, Floats added) { sums_[first + i][vector] += added; });
  }

  // Leaves P after dropout in the scores, and dS in place of dP.
  void differentiate() {
    const bool adds_to_bias = params_.tiles_add_to_bias() && is_of_keys_;
    const double bias_factor = adds_to_bias ? params_.bias_factor() : 0;
    update([&](Floats scores, int vector, int column) {
      const int other = columns_.begin + column;
      Floats reference = references_[vector];
      Floats lse = lse_[vector];
      Floats delta = deltas_[vector];
      if (is_of_keys_) {
        const int from_end = work_.view.keys.size() - 1 - other;
        const RowStats stats = params_.row_stats(head_, work_.first_query_block, from_end);
        reference = cpu::splat(params_.reference(head_, work_.first_query_block, from_end));
        lse = cpu::splat(stats.lse);
        delta = cpu::splat(stats.delta);
      }
      const auto is_kept =
          (is_partial_ ? kept_[column / 32][vector] & 1U << column % 32 : ~Bits{}) != 0;
      const auto survives = problem_.dropout.keeps(row_hashes_[vector], column_hashes_[column]);
      const Floats probs = is_kept ? cpu::exp(SplitLse::relative(scores, reference) - lse) : 0;
      Floats& gradients = dp_[column][vector];
      gradients =
          is_kept ? probs * ((survives ? gradients * problem_.dropout.factor : 0) - delta) : 0;
      if (adds_to_bias) {
        for_each_score(vector, column, [&](int lane, int query, int key) {
          params_.add_to_bias(gradients[lane] * bias_factor, work_.view.index, head_, query, key);
        });
      }
      if (problem_.modifier.has_derivative())
        gradients = is_kept ? gradients * derivatives_[column][vector] : 0;
      return survives ? probs : 0;
    });
  }

  void store(const View<4>& gradient, int first, int count, float factor) const {
    for (int place = 0; place < work_.rows.size(); ++place) {
      const int token = work_.view.queries.begin + work_.rows.begin + place;
      for (int i = 0; i < count; ++i) {
        gradient.store_float(sums_[first + i][place / kLanes][place % kLanes] * factor, work_.outer,
                             token, task_.gradient_head, i);
      }
    }
  }

  Vectors scores_[kCpuBlockRows];
  Vectors dp_[kCpuBlockRows];
  Vectors derivatives_[kCpuBlockRows];
  Vectors references_{};
  Vectors lse_{};
  Vectors deltas_{};
  Vectors rows_from_first_{};
  Bits kept_[kCpuBlockRows / 32][kTileVectors]{};  // Bits along the columns
  Bits row_hashes_[kTileVectors]{};
  uint32_t column_hashes_[kCpuBlockRows]{};

  const CpuTask& task_;
  const CommonParams& params_ = task_.params;
  const AttentionProblem& problem_ = params_.problem;
  const Work& work_ = task_.work;
  DropoutHashes hashes_ = problem_.dropout.hashes_of(work_.view.index);
  bool is_of_keys_ = task_.side == Side::kKeys;
  int vectors_ = ceil_div(work_.rows.size(), kLanes);
  Vectors* operands_ = reinterpret_cast<Vectors*>(task_.operands);
  Vectors* sums_ = reinterpret_cast<Vectors*>(task_.sums);
  // Of the block in hand.
  int head_ = 0;
  Range columns_;
  bool is_partial_ = false;
};

}  // namespace

// Flattened, so that no inline function shared with other files is emitted with these instructions.
template <>
[[gnu::flatten]] void differentiate_tile<cpu::Isa::SOFTFUSE_ISA>(const CpuTask& task) {
  Tile(task).run();
}

}  // namespace softfuse::backward
