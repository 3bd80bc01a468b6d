// The forward pass, on any back end.
#include "ops/vocab/backward.h"

namespace softfuse::vocab {
namespace {

class ForwardPass : PassOverChunks {
 public:
  ForwardPass(const PassOverChunks& pass, const Results& results)
      : PassOverChunks(pass), results_(results) {}

  void write() {
    run(ClearWords{memory_.saved},
        static_cast<int64_t>(Saved::bytes_for(problem_) / sizeof(uint64_t)), 1);
    list_tokens();
    problem_.has_teacher() ? compare_with_teacher() : reduce_rows();

    if (problem_.has_ids())
      run(WriteLogProbs{problem_, saved_, results_.log_probs}, problem_.positions,
          problem_.id_count);
    run_for_segments(WriteResults{problem_, segments_, saved_, extras(0), results_});
    if (problem_.reduction != Reduction::kNone) {
      run(ReduceLoss{segments_, &results_.loss.first.element<float>()}, 1);
    }
  }

 private:
  void list_tokens() {
    const Problem listed = problem_.has_ids() ? with_targets(results_.log_probs) : problem_;
    const int* order =
        problem_.is_filtered() && problem_.positions > kGemmTileSize ? order_positions() : nullptr;
    run_for_segments(CountTokens{listed, segments_, order});
    run_for_segments(ListTokens{listed, segments_, order, saved_, control_,
                                plan_.early_blocks() == 0 || starts_gradients()});
  }

  // The problem, with one of each position's ids as its target.
  Problem with_targets(const Rows& logits) const {
    int* const targets = at<int>(layout_.targets);
    if (problem_.id_count > 1) {
      run(ScoreIds{problem_, logits}, int64_t{problem_.positions} * problem_.id_count,
          problem_.hidden_size);
    }
    run(ChooseTargets{problem_, logits, targets}, problem_.positions, problem_.id_count);
    Problem problem = problem_;
    problem.targets = {
        {{reinterpret_cast<std::byte*>(targets), {}, DType::kInt32}}, 1, {}, {sizeof(int)}};
    problem.ignore_index = kNone;
    return problem;
  }

  void reduce_rows() {
    const int* column_of =
        problem_.is_filtered() && plan_.token_blocks() > 0 ? order_vocab() : nullptr;
    run(OpenTokens{problem_, saved_, column_of, extras(0)}, problem_.positions,
        problem_.hidden_size);
    for (int token_block = 0; token_block < plan_.token_blocks(); ++token_block) {
      head_.open_tokens(tokens_of(token_block));
      for (int vocab_block = 0; vocab_block < plan_.vocab_blocks(); ++vocab_block)
        add_chunk(token_block, vocab_block);
      differentiate(token_block);
    }
  }

  void compare_with_teacher() {
    Distillation distillation(*this, head_);
    distillation.open_tokens(extras(0));
    for (int token_block = 0; token_block < plan_.token_blocks(); ++token_block) {
      distillation.compare(token_block, extras(0));
      differentiate(token_block);
    }
  }

  bool starts_gradients() const { return results_.gradients.hidden || results_.gradients.weight; }

  void differentiate(int token_block) {
    if (token_block >= plan_.early_blocks() || !starts_gradients()) return;
    Upstream one;
    one.is_one = true;
    BackwardPass(*this, head_, one, results_.gradients).add_early_block(token_block);
  }

  TokenExtras* extras(int first) const {
    return plan_.has_extras() ? at<TokenExtras>(layout_.token_extras) + first : nullptr;
  }

  Row total_hidden_state() {
    const Sums sums{at<float>(layout_.hidden_totals), plan_.pitch(), 1, kColumnSumSplits};
    for (int token_block = 0; token_block < plan_.token_blocks(); ++token_block) {
      head_.open_tokens(tokens_of(token_block));
      sum_columns({head_.hidden(), tokens_of(token_block), {}, nullptr, sums, token_block > 0});
    }
    float* const total = sums.row(kColumnSumSplits, 0);
    run(RoundColumnSums{{sums, {problem_.hidden_size}, nullptr, {Rows::of_floats(total)}}},
        problem_.hidden_size);
    return Row::of_floats(total, problem_.hidden_size);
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
    run(RatePositions{problem_, sorting}, problem_.positions, problem_.hidden_size);
    back_end_.sort(sorting);
    return sorting.order;
  }

  // Returns each vocabulary id's column.
  const int* order_vocab() {
    const Sorting sorting = sorting_of(problem_.vocab_size, saved_.order);
    run(RateVocab{problem_, saved_.totals, total_hidden_state(), sorting}, problem_.vocab_size,
        problem_.hidden_size);
    back_end_.sort(sorting);
    run(InvertOrder{saved_.order, sorting.items}, problem_.vocab_size, 1);
    return sorting.items;
  }

  void add_chunk(int token_block, int vocab_block) {
    head_.open_columns(columns_of(vocab_block));
    const Extent tokens = tokens_of(token_block);
    const Plan::Buffer buffer = plan_.buffer_of(token_block, vocab_block);
    ForwardGemm gemm{
        head_.logit_gemm(tokens, buffer.is_kept ? logits_in(buffer, vocab_block) : Matrix{}),
        saved_.tokens + tokens.first,
        columns_of(vocab_block).begin,
        head_.row_tiles(),
        at<TileSum>(layout_.tile_sums),
        plan_.has_extras() ? at<TileExtras>(layout_.tile_extras) : nullptr,
        problem_.wants_entropy};
    gemm.keeps = &control_->logits_are_kept;
    multiply(gemm);

    // Where smoothing alone reaches the threshold, no tile is negligible.
    const bool skips = problem_.smoothing / problem_.vocab_size < problem_.filter_eps;
    const int tile_columns = head_.tile_columns();
    run(CombineTiles{gemm, tile_columns, plan_.group_columns(), extras(tokens.first),
                     needed_tiles_of(token_block, vocab_block),
                     skips ? std::log(problem_.filter_eps) : -kInfinity},
        tokens.limit, gemm.shape.columns / tile_columns * kVecWidth);
  }

  const Results& results_;
  Operands head_{*this};
};

}  // namespace

void run_forward(const Plan& plan, const Memory& memory, const BackEnd& back_end,
                 const Results& results) {
  ForwardPass({plan, memory, back_end}, results).write();
}

}  // namespace softfuse::vocab
