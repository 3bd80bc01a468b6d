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

// TMA needs every stride to be a multiple of 16 bytes, and the origin too. Where the heads are not,
// the map has one head, whose rows hold them all.
struct Words {
  Words(const View<4>& cache, int kv_heads, int columns) : view(cache), heads(kv_heads) {
    int64_t row_bytes = columns;
    if (!cache.rows_aligned_to(cuda::kTmaAlignmentBytes)) {
      view.data -= reinterpret_cast<uintptr_t>(cache.data) % cuda::kTmaAlignmentBytes;
      view.stride_bytes[2] = 0;
      heads = 1;
      row_bytes += cache.data - view.data + cache.offset(0, 0, kv_heads - 1);
    }
    view.dtype = DType::kFloat32;
    view.stride_bytes[3] = kWordBytes;
    count = row_bytes / kWordBytes;
  }

  View<4> view;
  int heads;
  int64_t count = 0;  // In a row
};

}  // namespace

PageMaps::PageMaps(const AttentionProblem& problem, int least_box_keys, bool are_vectorized)
    : problem_(problem), least_box_keys_(least_box_keys), are_vectorized_(are_vectorized) {}

bool PageMaps::take_boxes() const {
  return problem_.pages.page_size.value() % least_box_keys_ == 0 && problem_.pages.page_count > 0 &&
         is_addressable(problem_.k, problem_.dim) && is_addressable(problem_.v, problem_.dim_v);
}

bool PageMaps::is_addressable(const View<4>& cache, int columns) const {
  if (source_of(problem_) != Source::kScaledPages) return cuda::tma_can_address(cache);
  const Words words(cache, problem_.kv_heads, columns);
  return cuda::tma_can_address(words.view) && cache.stride_bytes[2] >= 0 && words.count < INT32_MAX;
}

std::string PageMaps::describe() const {
  if (!problem_.pages || take_boxes() || !are_vectorized_) return {};
  return text(" Pages are gathered row by row, which is slower than TMA: that needs a page size ",
              "that is a multiple of ", least_box_keys_,
              ", and slots a multiple of 16 bytes apart.");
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

void PageMaps::map_words(ForwardParams& params, int columns) const {
  params.pages_take_boxes = take_boxes();
  if (!params.pages_take_boxes) return;
  const auto page_map = [&](const Words& words) {
    const PageTable& pages = problem_.pages;
    return cuda::make_page_map(
        words.view,
        {pages.page_count, pages.page_size.value(), words.heads, static_cast<int>(words.count)},
        {kSpanKeys, (columns + cuda::kTmaAlignmentBytes) / kWordBytes, /*is_swizzled=*/false});
  };
  params.keys = page_map({problem_.k, problem_.kv_heads, problem_.dim});
  params.values = page_map({problem_.v, problem_.kv_heads, problem_.dim_v});
}

}  // namespace softfuse::sm90
