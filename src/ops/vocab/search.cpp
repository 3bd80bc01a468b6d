// Finds the chunking that is fastest within the scratch limit, by a rough model of its cost.
#include <algorithm>

#include "ops/vocab/plan.h"

namespace softfuse::vocab {
namespace {

// Tensor cores truncate as they add, so no GEMM is deeper than this.
constexpr int kMaxDepth = 1 << 15;
// Keeps a GEMM's count of tiles within 32 bits.
constexpr int kMaxColumns = 1 << 20;
// More would not make the forward pass any faster.
constexpr size_t kMaxForwardBytes = size_t{128} << 20;

constexpr int kMaxWholeRows = 4 * kGemmTileSize;

// Costs count multiply-adds. These two are an H100's.
constexpr double kByteCost = 120;
constexpr double kMicrosecondCost = 350e6;

// Calls `try_size` with ever smaller sizes, down to one tile or until it returns false.
void for_each_token_block_size(int tokens, auto try_size) {
  for (int parts = ceil_div(tokens, kMaxDepth);; parts += 1 + parts / 4) {
    const int size = round_up(ceil_div(tokens, parts), kGemmTileSize);
    if (!try_size(size) || size == kGemmTileSize) return;
  }
}

// The same, but the last vocabulary block may be far shorter, so that the first ones fill the room.
// A wide one holds whole tiles of every width.
void for_each_vocab_block_size(int most, int least, auto try_size) {
  for (int size = most; size > 0 && try_size(size);) {
    const int unit = std::max(size > 12 * kGemmTileSize ? 3 * kGemmTileSize : kGemmTileSize, least);
    size = (size - 1 - size / 32) / unit * unit;
  }
}

// The least multiple of `unit` that cuts `total` into as few blocks as any up to `most` does.
int even_share(int total, int most, int unit) {
  return round_up(ceil_div(total, ceil_div(total, most / unit * unit)), unit);
}

}  // namespace

class Search {
 public:
  Search(const Problem& problem, const Abilities& abilities, Pass pass)
      : problem_(problem), abilities_(abilities), pass_(pass) {}

  size_t min_bytes() const { return smallest().workspace_bytes(); }

  Plan best_within(size_t room) {
    store_whole_rows_within(room);
    Plan best = cheapest_within(room);
    if (repeated_work(best) == 0) return best;
    // The weight's gradient may hold more logits than the room that it would take away.
    if (const size_t beside = room_beside(gradient_bytes(problem_.vocab_size));
        may_borrow_ && min_bytes() <= beside && beside < room) {
      if (const Plan plan = cheapest_within(beside); cost(plan) < cost(best)) best = plan;
    }
    if (!may_start_gradients() || repeated_work(best) == 0) return best;
    return best_with_early_blocks(room, best, cost(best) + comparing_cost(best));
  }

  // A call takes little more than its logits, and so no more than it would without this library.
  // The rest holds rows that pad few tokens to a tile, and the splits of their gradient.
  size_t max_useful_bytes() const {
    constexpr size_t kSpareBytes = size_t{48} << 20;
    const size_t logits = size_t{1} * problem_.positions * problem_.vocab_size;
    // With a teacher, there would be two sets of them and of their log-softmaxes.
    const NumberFormat& format = abilities_.head.format;
    const int more = problem_.has_teacher() ? 14 : 2 * format.planes;
    return logits * (format.bytes() + more) + kSpareBytes;
  }

  bool has_logits() const { return has_logits_; }

 private:
  static constexpr double kLaunchCost = 25 * kMicrosecondCost;

  Plan plan_for(const Chunking& chunking) const { return {problem_, abilities_, pass_, chunking}; }

  Plan cheapest_within(size_t room) const {
    Plan best = smallest();
    double best_cost = HUGE_VAL;
    for_each_token_block_size(std::max(problem_.positions, 1), [&](int tokens) {
      const int max_columns = most_columns(tokens);
      for_each_vocab_block_size(max_columns, min_columns_, [&](int columns) {
        const Plan least = plan_for(min_chunking(tokens, columns));
        if (least.workspace_bytes() > room) return true;
        const Plan plan = filled(least, room);
        if (const double own_cost = cost(plan); own_cost < best_cost) {
          best_cost = own_cost;
          best = plan;
        }
        return overhead(plan) < best_cost;
      });
      return overhead(plan_for(min_chunking(tokens, max_columns))) < best_cost;
    });
    return best;
  }

  size_t gradient_bytes(size_t rows) const {
    return rows * problem_.hidden_size * size_of(problem_.weight.first.dtype);
  }

  // A gradient that exists from the forward pass on counts as memory that the call holds.
  size_t room_beside(size_t gradient_bytes) const {
    return max_useful_bytes() - std::min(gradient_bytes, max_useful_bytes());
  }

  Chunking min_chunking(int tokens, int columns) const {
    return {tokens, columns,    has_logits_ && problem_.wanted.hidden ? 1 : 0, has_logits_ ? 1 : 0,
            0,      whole_rows_};
  }

  Plan smallest(int tokens = kGemmTileSize) const {
    return plan_for(min_chunking(tokens, min_columns_));
  }

  int most_columns(int tokens) const {
    const int most = has_logits_ ? kMaxDepth * smallest(tokens).most_hidden_splits() : kMaxColumns;
    return std::min(whole_vocabulary_, std::min(most, kMaxColumns) / min_columns_ * min_columns_);
  }

  bool may_start_gradients() const {
    const bool has_running_sums =
        abilities_.rounds_in_gemm && problem_.hidden_size % RunningSums::kRunColumns == 0;
    return problem_.may_start_gradients && smallest().keeps_logits() &&
           problem_.reduction != Reduction::kNone && !problem_.is_filtered() &&
           !problem_.wanted.bias && (has_running_sums || !problem_.wanted.weight);
  }

  Plan best_with_early_blocks(size_t room, Plan best, double best_cost) const {
    const size_t gradient_rows = (problem_.wanted.weight ? problem_.vocab_size : size_t{0}) +
                                 (problem_.wanted.hidden ? problem_.positions : size_t{0});
    room = std::min(room, room_beside(gradient_bytes(gradient_rows)));
    for (int rows = kGemmTileSize; rows <= (problem_.has_teacher() ? kMaxWholeRows : kGemmTileSize);
         rows += kGemmTileSize) {
      const std::optional<Plan> plan = largest_early_blocks(room, rows);
      if (!plan) break;
      const double own_cost = overhead(*plan) + comparing_cost(*plan) + running_cost(*plan);
      if (own_cost >= best_cost) continue;
      best_cost = own_cost;
      best = *plan;
    }
    return best;
  }

  std::optional<Plan> largest_early_blocks(size_t room, int whole_rows) const {
    const size_t row_bytes = size_t{1} * whole_vocabulary_ * abilities_.head.format.bytes();
    const auto most =
        std::min<size_t>({room / row_bytes, kMaxDepth, problem_.positions - size_t{1}});
    for (int limit = static_cast<int>(most) / kGemmTileSize * kGemmTileSize; limit >= whole_rows;) {
      const int tokens = even_share(problem_.positions, limit, kGemmTileSize);
      // A weight that is copied needs room for a vocabulary block.
      const int widest = abilities_.head.reads_weight_in_place
                             ? most_columns(tokens)
                             : std::min(most_columns(tokens), kMaxDepth / 4);
      const int columns = widest == whole_vocabulary_
                              ? widest
                              : even_share(problem_.vocab_size, widest, 3 * kGemmTileSize);
      const Plan plan =
          plan_for({tokens, columns, problem_.wanted.hidden ? 1 : 0, 0, 0, whole_rows, true});
      if (plan.workspace_bytes() <= room) return plan;
      limit = tokens - kGemmTileSize;
    }
    return std::nullopt;
  }

  // This saves a forward pass with a teacher one or two runs of both GEMMs, so it comes first. More
  // rows read the weights less often.
  void store_whole_rows_within(size_t room) {
    if (!problem_.has_teacher() || (pass_ == Pass::kBackward && !smallest().keeps_logits())) return;
    const size_t share = has_logits_ ? room / 8 * 5 : room / 8 * 7;
    whole_rows_ = std::min(round_up(problem_.positions, kGemmTileSize), kMaxWholeRows);
    while (whole_rows_ > 0 && smallest(whole_rows_).workspace_bytes() > share)
      whole_rows_ -= kGemmTileSize;
  }

  // Spends the rest of the room, first on sums and then on logits.
  Plan filled(const Plan& least, size_t room) const {
    Chunking chunking = least.chunking();
    size_t spare = room - least.workspace_bytes();
    const auto buy = [&](int64_t wanted, size_t price) {
      const size_t count = std::min<size_t>(std::clamp<int64_t>(wanted, 0, 1 << 30), spare / price);
      spare -= count * price;
      return static_cast<int>(count);
    };
    if (chunking.summed_blocks > 0 && problem_.wants_vocab_gradient()) {
      chunking.summed_blocks +=
          buy(least.token_blocks() - 1,
              sizeof(float) * chunking.chunk_tokens * least.hidden_splits() * least.pitch());
    }
    if (!least.keeps_logits()) return plan_for(chunking);

    const int64_t chunks = int64_t{least.token_blocks()} * least.vocab_blocks();
    chunking.logit_buffers += buy(chunks - 1, least.chunk_bytes());
    const size_t bytes = gradient_bytes(problem_.vocab_size);
    if (may_borrow_ && room <= room_beside(bytes)) {
      const size_t first_end = least.vocab_block_gradient_bytes() + least.chunk_bytes();
      const size_t buffers =
          bytes < first_end ? 0 : 1 + (bytes - first_end) / least.borrowed_stride();
      chunking.borrowed_buffers = static_cast<int>(
          std::min<size_t>(buffers, std::max<int64_t>(chunks - chunking.logit_buffers, 0)));
    }
    return plan_for(chunking);
  }

  // The multiply-adds that one of the head's costs.
  double products() const { return abilities_.head.format.planes > 1 ? 6 : 1; }

  double cost(const Plan& plan) const { return overhead(plan) + repeated_work(plan); }

  // What small chunks cost: launches, the idle end of each, and trips to memory.
  double overhead(const Plan& plan) const {
    const double tokens = plan.chunking().chunk_tokens;
    const double columns = plan.chunking().chunk_columns;
    const double width = problem_.hidden_size;
    const double last_depth = has_logits_ ? std::min(tokens, columns / plan.hidden_splits()) : 0;
    const double idle = 0.5 * (width + last_depth) * products() * kGemmTileSize * kGemmTileSize *
                        abilities_.workers;
    double rows_moved = abilities_.head.reads_weight_in_place ? columns / 2 : columns;
    if (has_logits_) {
      rows_moved += plan.token_blocks() > 1 ? 2 * tokens : tokens;
      rows_moved += plan.sums_weight_gradient() ? columns : 0;
    }
    const double chunks = 1.0 * plan.token_blocks() * plan.vocab_blocks();
    return chunks * (kLaunchCost + idle + rows_moved * width * sizeof(float) * kByteCost);
  }

  double repeated_work(const Plan& plan) const {
    if (!has_logits_ || problem_.positions == 0) return 0;
    const double token_blocks = plan.token_blocks();
    const double kept_columns =
        static_cast<double>(plan.kept_chunks()) / token_blocks * plan.chunking().chunk_columns;
    double share = std::max(1 - kept_columns / problem_.vocab_size, 0.0);
    if (problem_.wanted.hidden && problem_.wants_vocab_gradient()) {
      share += 1 - plan.chunking().summed_blocks / token_blocks;
    }
    constexpr int kComparedBytes = 10;
    const double with_teacher =
        problem_.has_teacher() ? problem_.teacher.hidden_size + kComparedBytes * kByteCost : 0;
    return share * problem_.positions * problem_.vocab_size *
           (products() * problem_.hidden_size + with_teacher);
  }

  // Each group of whole rows reads both weights. Without such groups, the logits come again.
  double comparing_cost(const Plan& plan) const {
    if (!problem_.has_teacher()) return 0;
    const double weights =
        1.0 * problem_.vocab_size * (problem_.hidden_size + problem_.teacher.hidden_size);
    const Chunking& chunking = plan.chunking();
    if (chunking.whole_rows == 0) return weights * problem_.positions;
    const double groups =
        1.0 * plan.token_blocks() * ceil_div(chunking.chunk_tokens, chunking.whole_rows);
    constexpr double kUnhiddenShare = 0.2;  // The GEMMs' work hides the rest.
    return groups * (2 * kLaunchCost + kUnhiddenShare * weights * 2 * kByteCost);
  }

  // Each token block reads and writes three bytes of every running sum.
  double running_cost(const Plan& plan) const {
    if (!problem_.wanted.weight) return 0;
    constexpr double kUnhiddenShare = 0.6;
    return kUnhiddenShare * 6 * kByteCost * plan.early_blocks() * problem_.vocab_size *
           problem_.hidden_size;
  }

  const Problem& problem_;
  const Abilities& abilities_;
  Pass pass_;
  int whole_vocabulary_ = round_up(problem_.vocab_size, kGemmTileSize);
  int min_columns_ =
      problem_.has_ids() ? std::min(kInvariantColumns, whole_vocabulary_) : kGemmTileSize;
  int whole_rows_ = 0;
  bool has_logits_ = pass_ == Pass::kBackward || plan_for({}).keeps_logits();
  // A filter writes the gradient's rows in its own order.
  bool may_borrow_ = problem_.wanted.weight && !problem_.is_filtered();
};

Plan Plan::choose(const Problem& problem, const Abilities& abilities, Pass pass) {
  Search forward(problem, abilities, Pass::kForward);
  Search backward(problem, abilities, Pass::kBackward);
  const size_t saved = Saved::bytes_for(problem);
  const size_t least =
      saved + std::max(forward.min_bytes(), problem.wants_gradient() ? backward.min_bytes() : 0);
  require(problem.scratch_limit >= least, "max_scratch_bytes is ", problem.scratch_limit,
          "; this call needs at least ", least);

  Search& search = pass == Pass::kForward ? forward : backward;
  size_t limit = std::min(problem.scratch_limit, std::max(search.max_useful_bytes(), 2 * least));
  if (!search.has_logits() && !problem.has_teacher()) {
    limit = std::min(limit, std::max(kMaxForwardBytes, least + kMaxForwardBytes / 2));
  }
  // Allocators round sizes up, and the results need room too.
  limit -= std::min(limit / 4, (size_t{4} << 20) + size_t{24} * problem.positions);
  return search.best_within(std::max(limit, least) - saved);
}

}  // namespace softfuse::vocab
