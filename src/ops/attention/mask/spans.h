// `key_spans`: a few ranges of keys for each query.
#pragma once

#include "base/team.h"
#include "ops/attention/mask/band.h"

namespace softfuse {

inline constexpr int kMaxSpans = 4;

// What some queries' first spans keep, what their second spans keep, and so on.
struct alignas(16) SpanSummary {
  SOFTFUSE_INLINE Cover cover(Range keys, int spans) const {
    Cover total{};
    SOFTFUSE_DO_NOT_UNROLL
    for (int span = 0; span < spans; ++span) {
      total.keys = hull(total.keys, intersect(of[span].any, keys));
      total.is_full |= of[span].all.contains(keys);
    }
    return total;
  }

  struct alignas(16) {
    Range any;
    Range all;
  } of[kMaxSpans];
};

struct KeySpans {
  // Clipped to the sequence.
  SOFTFUSE_INLINE Range of(const Sequence& sequence, int query, int span) const {
    const std::byte* begin = values.at(sequence.index, sequence.queries.begin + query, span);
    const std::byte* end = begin + values.stride_bytes[3];
    const auto load = [&](auto type) -> Range {
      using Index = decltype(type);
      const Index keys = sequence.keys.size();
      return {static_cast<int>(clamp<Index>(load_from<Index>(begin), 0, keys)),
              static_cast<int>(clamp<Index>(load_from<Index>(end), 0, keys))};
    };
    if (values.dtype == DType::kInt32) return load(int32_t{});
    return load(int64_t{});
  }

  // Every lane gets it.
  SOFTFUSE_INLINE void summarize(auto team, const Sequence& sequence, Range queries,
                                 SpanSummary& summary) const {
    SOFTFUSE_DO_NOT_UNROLL
    for (int span = 0; span < count; ++span) {
      Range any{INT32_MAX, 0};
      Range all{0, INT32_MAX};
      for_each_query(team, queries, [&](int query) {
        const Range keys = of(sequence, query, span);
        any = hull(any, keys);
        all = intersect(all, keys);
      });
      summary.of[span] = {{team.least(any.begin), team.greatest(any.end)},
                          {team.greatest(all.begin), team.least(all.end)}};
    }
  }

  // The lanes take turns, and repeat the last query so as to stay together.
  SOFTFUSE_INLINE static void for_each_query(auto team, Range queries, auto visit) {
    SOFTFUSE_DO_NOT_UNROLL
    for (int left = queries.size(); left > 0; left -= team.kLanes) {
      visit(queries.end - max(left - team.lane(), 1));
    }
  }

  View<4> values;  // [sequence, token, span, begin or end]
  int count = 0;
};

}  // namespace softfuse
