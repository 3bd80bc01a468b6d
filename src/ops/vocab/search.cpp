// Finds the cut that is fastest within the scratch limit, by a rough model of its cost.
#include <algorithm>
#include <optional>

#include "base/errors.h"
#include "ops/vocab/plan.h"

namespace softfuse::loss {
namespace {

// Tensor cores truncate as they add, so no product is deeper than this.
constexpr int kMostDepth = 1 << 15;
// Keeps a product's count of tiles within 32 bits.
constexpr int kMostColumns = 1 << 20;
// More would not make the forward pass any faster.
constexpr size_t kMostForwardBytes = size_t{128} << 20;

// Costs count multiply-adds. These two are an H100's.
constexpr double kByteCost = 120;
constexpr double kMicrosecondCost = 350e6;

// Calls `try_size` with ever smaller sizes, down to one square or until it returns false.
template <class Try>
void for_each_block_size(int tokens, Try try_size) {
  for (int parts = ceil_div(tokens, kMostDepth);; parts += 1 + parts / 4) {
    const int size = round_up(ceil_div(tokens, parts), kSquare);
    if (!try_size(size) || size == kSquare) return;
  }
}

// The same, but the last chunk may be far shorter, so that the first ones fill the room. A wide
// chunk holds whole tiles of every width.
template <class Try>
void for_each_chunk_size(int most, Try try_size) {
  for (int size = most; size > 0 && try_size(size);) {
    const int unit = size > 12 * kSquare ? 3 * kSquare : kSquare;
    size = (size - 1 - size / 32) / unit * unit;
  }
}

}  // namespace

class Search {
 public:
  Search(const Problem& problem, const Abilities& abilities, Pass pass)
      : problem_(problem),
        abilities_(abilities),
        pass_(pass),
        has_logits_(pass == Pass::kBackward || plan_for({}).keeps_logits()) {}

  size_t least_bytes() const { return plan_for(least_cut(kSquare, kSquare)).workspace_bytes(); }

  Plan best_within(size_t room) const {
    Plan best = plan_for(least_cut(kSquare, kSquare));
    double best_cost = HUGE_VAL;
    const int most_columns =
        std::min(round_up(problem_.words, kSquare), has_logits_ ? kMostDepth : kMostColumns);
    for_each_block_size(std::max(problem_.positions, 1), [&](int tokens) {
      for_each_chunk_size(most_columns, [&](int columns) {
        const Plan least = plan_for(least_cut(tokens, columns));
        if (least.workspace_bytes() > room) return true;
        const Plan plan = filled(least, room);
        if (const double cost = overhead(plan) + repeated_work(plan); cost < best_cost) {
          best_cost = cost;
          best = plan;
        }
        return overhead(plan) < best_cost;
      });
      return overhead(plan_for(least_cut(tokens, most_columns))) < best_cost;
    });
    return best;
  }

  // A call takes little more than its logits, and so no more than it would without this library.
  // Under the floor, it would be all launches.
  size_t most_useful_bytes() const {
    constexpr size_t kFloorBytes = size_t{32} << 20;
    const size_t logits = size_t{1} * problem_.positions * problem_.words;
    return std::max(logits * (abilities_.format.bytes() + 2), kFloorBytes);
  }

  bool has_logits() const { return has_logits_; }

 private:
  static constexpr double kLaunchCost = 25 * kMicrosecondCost;

  Plan plan_for(const Cut& cut) const { return {problem_, abilities_, pass_, cut}; }

  Cut least_cut(int tokens, int columns) const {
    return {tokens, columns, has_logits_ && problem_.wanted.hidden ? 1 : 0, has_logits_ ? 1 : 0};
  }

  // Spends the rest of the room, first on sums and then on logits.
  Plan filled(const Plan& least, size_t room) const {
    Cut cut = least.cut();
    size_t spare = room - least.workspace_bytes();
    const auto buy = [&](int64_t wanted, size_t price) {
      const size_t count = std::min<size_t>(std::clamp<int64_t>(wanted, 0, 1 << 30), spare / price);
      spare -= count * price;
      return static_cast<int>(count);
    };
    if (cut.summed_blocks > 0 && problem_.wants_word_gradient()) {
      cut.summed_blocks += buy(least.blocks() - 1, sizeof(float) * cut.block_tokens *
                                                       least.hidden_splits() * least.pitch());
    }
    if (!least.keeps_logits()) return plan_for(cut);

    const int64_t cells = int64_t{least.blocks()} * least.chunks();
    cut.logit_slots += buy(cells - 1, least.cell_bytes());
    const size_t bytes =
        size_t{1} * problem_.words * problem_.width * size_of(problem_.weight.first.dtype);
    // A filter writes the gradient's rows in its own order. And a gradient that is borrowed exists
    // from the forward pass on, so it counts as memory that the call holds.
    if (problem_.wanted.weight && !problem_.is_filtered() && room + bytes <= most_useful_bytes()) {
      const size_t first_end = least.chunk_gradient_bytes() + least.cell_bytes();
      const size_t slots =
          bytes < first_end ? 0 : 1 + (bytes - first_end) / least.borrowed_stride();
      cut.borrowed_slots =
          static_cast<int>(std::min<size_t>(slots, std::max<int64_t>(cells - cut.logit_slots, 0)));
    }
    return plan_for(cut);
  }

  // What small cells cost: launches, the idle end of each, and trips to memory.
  double overhead(const Plan& plan) const {
    const double tokens = plan.cut().block_tokens;
    const double columns = plan.cut().chunk_columns;
    const double width = problem_.width;
    const double last_depth = has_logits_ ? std::min(tokens, columns / plan.hidden_splits()) : 0;
    const double idle = 0.5 * (width + last_depth) * kSquare * kSquare * abilities_.workers;
    double rows_moved = abilities_.reads_weight_in_place ? columns / 2 : columns;
    if (has_logits_) {
      rows_moved += plan.blocks() > 1 ? 2 * tokens : tokens;
      rows_moved += plan.sums_weight_gradient() ? columns : 0;
    }
    const double cells = 1.0 * plan.blocks() * plan.chunks();
    return cells * (kLaunchCost + idle + rows_moved * width * sizeof(float) * kByteCost);
  }

  double repeated_work(const Plan& plan) const {
    if (!has_logits_ || problem_.positions == 0) return 0;
    const double blocks = plan.blocks();
    const double kept_columns =
        static_cast<double>(plan.kept_cells()) / blocks * plan.cut().chunk_columns;
    double share = std::max(1 - kept_columns / problem_.words, 0.0);
    if (problem_.wanted.hidden && problem_.wants_word_gradient()) {
      share += 1 - plan.cut().summed_blocks / blocks;
    }
    return share * problem_.positions * problem_.words * problem_.width;
  }

  const Problem& problem_;
  const Abilities& abilities_;
  Pass pass_;
  bool has_logits_;
};

Plan Plan::choose(const Problem& problem, const Abilities& abilities, Pass pass) {
  const Search forward(problem, abilities, Pass::kForward);
  const Search backward(problem, abilities, Pass::kBackward);
  const size_t saved = Saved::bytes_for(problem);
  const size_t least = saved + std::max(forward.least_bytes(),
                                        problem.wants_gradient() ? backward.least_bytes() : 0);
  require(problem.scratch_limit >= least, "max_scratch_bytes is ", problem.scratch_limit,
          "; this call needs at least ", least);

  const Search& search = pass == Pass::kForward ? forward : backward;
  size_t limit = std::min(problem.scratch_limit, std::max(search.most_useful_bytes(), 2 * least));
  if (!search.has_logits()) {
    limit = std::min(limit, std::max(kMostForwardBytes, least + kMostForwardBytes / 2));
  }
  // Allocators round sizes up, and the results need room too.
  limit -= std::min(limit / 4, (size_t{4} << 20) + size_t{24} * problem.positions);
  return search.best_within(std::max(limit, least) - saved);
}

}  // namespace softfuse::loss
