#include "arch/sm90/attention/page_maps.h"

#include <numeric>

#include "base/errors.h"

namespace softfuse::sm90 {
namespace {

bool takes_offsets(const View<4>& cache, const PageTable& pages) {
  const int64_t last_row = cache.offset(pages.page_count - 1, pages.last_slot());
  return cache.stride_bytes[0] >= 0 && cache.stride_bytes[1] >= 0 &&
         last_row / cuda::kTmaAlignmentBytes < UINT32_MAX;
}

}  // namespace

PageMaps::PageMaps(const AttentionProblem& problem, int least_box_keys, bool are_vectorized)
    : problem_(problem), least_box_keys_(least_box_keys), are_vectorized_(are_vectorized) {}

bool PageMaps::take_boxes() const {
  return problem_.pages.page_size.value() % least_box_keys_ == 0 && problem_.pages.page_count > 0 &&
         cuda::tma_can_address(problem_.k) && cuda::tma_can_address(problem_.v);
}

std::string PageMaps::describe() const {
  if (!problem_.pages || take_boxes() || !are_vectorized_) return {};
  return text(" Pages are gathered row by row, which is slower than TMA: that needs a page size ",
              "that is a multiple of ", least_box_keys_, '.');
}

void PageMaps::add_to(ForwardParams& params, int key_columns, int value_columns,
                      bool is_swizzled) const {
  const PageTable& pages = problem_.pages;
  params.pages_are_vectorized = are_vectorized_;
  params.pages_take_boxes = take_boxes();
  params.pages_take_offsets = !params.pages_take_boxes && are_vectorized_ &&
                              takes_offsets(problem_.k, pages) && takes_offsets(problem_.v, pages);
  if (!params.pages_take_boxes) return;
  const int box_keys = std::gcd(pages.page_size.value(), kSpanKeys);
  params.spans_take_small_boxes = box_keys < kSpanKeys;
  const auto page_map = [&](const View<4>& cache, int columns, int box_columns) {
    return cuda::make_page_map(
        cache, {pages.page_count, pages.page_size.value(), problem_.kv_heads, columns},
        {box_keys, box_columns, is_swizzled});
  };
  params.keys = page_map(problem_.k, problem_.dim, key_columns);
  params.values = page_map(problem_.v, problem_.dim_v, value_columns);
}

}  // namespace softfuse::sm90
