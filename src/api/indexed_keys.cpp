#include "api/indexed_keys.h"

#include "api/index_checks.h"
#include "base/argument.h"

namespace softfuse {

IndexedKeys::IndexedKeys(const AttentionProblem& checked, const PagedAttentionInputs& inputs) {
  if (!inputs.key_indices) return;
  const Argument indices("key_indices", *inputs.key_indices);
  indices.has_type(kIndexTypes).is_beside({"q", inputs.q}).has_rank(2, "[Tq, K]");
  const int width = indices.count(1, "width");
  indices.has_shape({checked.batch.queries.tokens, width}, "[Tq, K]");
  resolver_ = std::make_unique<ResolveKeyIndices>(checked, indices.view<2>(), width);
}

AttentionProblem IndexedKeys::as_decodes() const {
  const ResolveKeyIndices& own = *resolver_;
  // Planning reads no tensor, but each needs an address.
  const auto address = [&](void* region) {
    return static_cast<std::byte*>(region != nullptr ? region : resolver_.get());
  };
  const auto integers = [&](int* region) {
    return View<1>{address(region), {sizeof(int)}, DType::kInt32};
  };
  constexpr int64_t kEntryBytes = sizeof(KeyPlace);
  static_assert(sizeof(IndexedKeyTerms) == kEntryBytes);
  const int64_t list_bytes = own.entries * kEntryBytes;

  AttentionProblem problem = own.problem;
  problem.mask = {};
  problem.batch = {{integers(own.query_offsets), own.tokens, own.tokens, 1},
                   {{}, own.tokens, own.entries},
                   integers(own.lengths)};
  problem.pages = {{address(own.places), {list_bytes, kEntryBytes}, DType::kInt64},
                   Divisor(1),
                   own.problem.pages.page_count,
                   static_cast<uint32_t>(own.problem.pages.last_slot())};

  ScoreModifier& modifier = problem.modifier;
  modifier.bias = {};
  if (own.needs_terms()) {
    modifier.bias = {address(own.terms), {list_bytes, 0, 0, kEntryBytes}};
    modifier.bias_is_between_queries = false;
    modifier.bias_has_distances = static_cast<bool>(modifier.slopes);
    modifier.bias_rows = 1;
    modifier.bias_columns = own.entries;
  }
  if (own.has_slopes_by_sequence()) {
    constexpr int64_t kSlopeBytes = sizeof(float);
    modifier.slopes = {address(own.slopes), {problem.heads * kSlopeBytes, kSlopeBytes}};
  }
  return problem;
}

void IndexedKeys::reserve_for_indices(Workspace& workspace) {
  ResolveKeyIndices& own = *resolver_;
  const size_t tokens = own.tokens;
  workspace.reserve(own.sequences, own.problem.batch.size() + size_t{1});
  workspace.reserve(own.sequence_count, 1);
  workspace.reserve(own.run_counts, tokens * own.runs);
  workspace.reserve(own.query_offsets, tokens + 1);
  workspace.reserve(own.lengths, tokens);
  workspace.reserve(own.places, max<size_t>(tokens * own.entries, 1));
  workspace.reserve(own.terms, own.needs_terms() ? tokens * own.entries : 0);
  workspace.reserve(own.slopes, own.has_slopes_by_sequence() ? tokens * own.problem.heads : 0);
}

void IndexedKeys::resolve(const Target& target, const Context& context) {
  using enum ResolveKeyIndices::Step;
  for (const auto step : {kFindSequences, kCountKeys, kPlaceKeys}) {
    if (step == kCountKeys && resolver_->runs == 1) continue;
    resolver_->step = step;
    target.run_rows(resolver(), context);
  }
  check_named_pages(as_decodes(), target.device(), context);
}

}  // namespace softfuse
