#include "ops/vocab/forward.h"

#include <cmath>

#include "ops/vocab/pass.h"

namespace softfuse::loss {
namespace {

class ForwardPass : PassOverCells {
 public:
  using PassOverCells::PassOverCells;

  void write(const Results& results) {
    back_end_.clear(memory_.saved, Saved::bytes_for(problem_));
    const int* order =
        problem_.is_filtered() && problem_.positions > kSquare ? order_positions() : nullptr;
    run_for_segments(CountTokens{problem_, segments_, order});
    run_for_segments(ListTokens{problem_, segments_, order, saved_, control_});
    const int* column_of = problem_.is_filtered() && plan_.blocks() > 0 ? order_words() : nullptr;
    run(OpenTokens{problem_, saved_, column_of, extras(0)}, problem_.positions, problem_.width);

    for (int block = 0; block < plan_.blocks(); ++block) {
      open_block(tokens_of(block));
      for (int chunk = 0; chunk < plan_.chunks(); ++chunk) add_cell(block, chunk);
    }

    run_for_segments(WriteResults{problem_, segments_, saved_, extras(0), results});
    if (problem_.reduction != Reduction::kNone) {
      run(ReduceLoss{segments_, &results.loss.first.element<float>()}, 1);
    }
  }

 private:
  TokenExtras* extras(int first) const {
    return plan_.has_extras() ? at<TokenExtras>(layout_.token_extras) + first : nullptr;
  }

  Row total_hidden_state() {
    const Sums sums{at<float>(layout_.hidden_totals), plan_.pitch(), 1, kColumnSumSplits};
    for (int block = 0; block < plan_.blocks(); ++block) {
      open_block(tokens_of(block));
      sum_columns({hidden(), tokens_of(block), {}, nullptr, sums, block > 0});
    }
    float* const total = sums.row(kColumnSumSplits, 0);
    run(RoundColumnSums{{sums, {problem_.width}, nullptr, {Rows::of_floats(total)}}},
        problem_.width);
    return Row::of_floats(total, problem_.width);
  }

  Sorting sorting_of(int count, int* order) const {
    return {.count = count,
            .keys = at<float>(layout_.keys),
            .items = at<int>(layout_.items_to_sort),
            .order = order,
            .spare_keys = at<float>(layout_.spare_keys),
            .scratch = at<std::byte>(layout_.sort),
            .scratch_bytes = plan_.abilities().sort_bytes};
  }

  const int* order_positions() const {
    const Sorting sorting = sorting_of(problem_.positions, at<int>(layout_.position_order));
    run(RatePositions{problem_, sorting}, problem_.positions, problem_.width);
    back_end_.sort(sorting);
    return sorting.order;
  }

  // Returns each word's column.
  const int* order_words() {
    const Sorting sorting = sorting_of(problem_.words, saved_.order);
    run(RateWords{problem_, saved_.totals, total_hidden_state(), sorting}, problem_.words,
        problem_.width);
    back_end_.sort(sorting);
    run(InvertOrder{saved_.order, sorting.items}, problem_.words, 1);
    return sorting.items;
  }

  void add_cell(int block, int chunk) {
    open_chunk(chunk, problem_.wants_stats);
    const Extent tokens = tokens_of(block);
    const Plan::Slot slot = plan_.slot_of(block, chunk);
    const ForwardProduct product{
        logit_product(tokens, slot.is_kept ? logits_in(slot, chunk) : Matrix{}),
        saved_.tokens + tokens.first, columns_of(chunk).begin, at<TileSum>(layout_.tile_sums),
        plan_.has_extras() ? at<TileExtras>(layout_.tile_extras) : nullptr};
    multiply(product);

    // Where smoothing alone reaches the threshold, no square is negligible.
    const bool skips = problem_.smoothing / problem_.words < problem_.filter_eps;
    const int tile_columns = plan_.abilities().tile_columns;
    run(JoinTiles{product, tile_columns, extras(tokens.first), squares_of(block, chunk),
                  skips ? std::log(problem_.filter_eps) : -kInfinity},
        tokens.limit, product.shape.columns / tile_columns * kOctet);
  }
};

}  // namespace

void run_forward(const Plan& plan, const Memory& memory, const BackEnd& back_end,
                 const Results& results) {
  ForwardPass(plan, memory, back_end).write(results);
}

}  // namespace softfuse::loss
