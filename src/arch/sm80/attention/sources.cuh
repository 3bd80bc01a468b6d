// The KV sources of the forward kernel. The whole CTA calls each one's two functions:
//
//   load(tile, rows)             starts the copies of a block of keys or values into a stage
//   widen(tile, problem, slice)  converts the vectors that this thread copied, once they have
//   landed
#pragma once

#include "arch/sm80/attention/config.cuh"
#include "arch/sm80/attention/scaled_gather.cuh"

namespace softfuse::sm80 {

// Which of the rows' columns an item of the pipeline holds.
struct Slice {
  bool is_of_keys;
  int first_byte;
};

SOFTFUSE_DEVICE const ScaledRows& scaled_rows(const AttentionProblem& problem, Slice slice) {
  return slice.is_of_keys ? problem.scaled_keys : problem.scaled_values;
}

// A block's rows of k or v, or a slice of their columns.
struct BlockRows : Slice {
  const ForwardParams& params;
  const WorkTile& work;
  const View<4>& tensor;
  const std::byte* origin;
  Range keys;
  int row_bytes;
};

struct TensorSource : TensorKv {
  // A block's keys are all live, since it starts where a window or a run of kept keys does.
  template <class Config, int kPanels>
  static SOFTFUSE_DEVICE void load(uint32_t tile, const BlockRows& rows) {
    const int first_key = Config::first_key_of(rows.keys);
    const int64_t stride = rows.tensor.stride_bytes[1];
    mma::Copier<Config::kThreads>::template start<Config::kBlockKeys, kPanels>(
        tile, rows.origin + first_key * stride + rows.first_byte, stride,
        {rows.keys.begin - first_key, Config::kBlockKeys}, rows.row_bytes - rows.first_byte);
  }

  template <class Config, int kPanels>
  static SOFTFUSE_DEVICE void widen(uint32_t /*tile*/, const AttentionProblem& /*problem*/,
                                    Slice /*slice*/) {}
};

// On kNoPage before the block's first key.
template <class Config, class Rows>
SOFTFUSE_DEVICE KeyPlace find_own_row(const BlockRows& rows) {
  const int key = Config::first_key_of(rows.keys) + Rows::own_row();
  if (key < rows.keys.begin) return {kNoPage, 0};
  const KeyPlace place = PagedKv::find(rows.params.problem, rows.work.sequence, key);
  if (place.page == kNoPage) rows.work.has_bad_page = true;
  return place;
}

// FP8 differs only here and in a scale, so the kernels with modifiers take either kind.
template <bool kMayBeFp8>
struct PageSource : PagedKv {
  static constexpr bool kHasScales = kMayBeFp8;

  template <class Config, int kPanels>
  static SOFTFUSE_DEVICE void load(uint32_t tile, const BlockRows& rows) {
    using Rows = Gather<Config::kThreads, Config::kBlockKeys, kPanels>;
    const AttentionProblem& problem = rows.params.problem;
    const KeyPlace place = find_own_row<Config, Rows>(rows);
    const std::byte* const own =
        place.page == kNoPage ? nullptr : rows.origin + rows.tensor.offset(place.page, place.slot);
    Rows::start(tile, own, rows.first_byte,
                {rows.row_bytes, kMayBeFp8 && is_float8(problem.k.dtype),
                 rows.params.pages_are_vectorized, rows.tensor.stride_bytes[3]});
  }

  template <class Config, int kPanels>
  static SOFTFUSE_DEVICE void widen(uint32_t tile, const AttentionProblem& problem,
                                    Slice /*slice*/) {
    if constexpr (kMayBeFp8) {
      using Rows = Gather<Config::kThreads, Config::kBlockKeys, kPanels>;
      using Input = typename Config::Input;
      with_fp8_type(problem.k.dtype,
                    [&](auto stored) { Rows::template widen<Input, decltype(stored)>(tile); });
    }
  }
};

struct ScaledPageSource : PagedKv {
  template <class Config, int kPanels>
  static SOFTFUSE_DEVICE void load(uint32_t tile, const BlockRows& rows) {
    using Rows = ScaledGather<Config::kThreads, Config::kBlockKeys, kPanels>;
    Rows::start(tile, find_own_row<Config, typename Rows::Rows>(rows), rows.first_byte,
                {rows.tensor, scaled_rows(rows.params.problem, rows), rows.work.kv_head,
                 rows.row_bytes / 2, rows.params.pages_are_vectorized});
  }

  template <class Config, int kPanels>
  static SOFTFUSE_DEVICE void widen(uint32_t tile, const AttentionProblem& problem, Slice slice) {
    using Rows = ScaledGather<Config::kThreads, Config::kBlockKeys, kPanels>;
    using Input = typename Config::Input;
    const int columns = scaled_rows(problem, slice).fp8_columns;
    with_fp8_type(problem.k.dtype, [&](auto stored) {
      Rows::template dequantise<Input, decltype(stored)>(tile, slice.first_byte, columns);
    });
  }
};

template <int kVariant, Scores kScores, Use kUse = kVariants[kVariant].use>
using SourceOf = std::conditional_t<kUse == Use::kTensor, TensorSource,
                                    std::conditional_t<kUse == Use::kScaledPages, ScaledPageSource,
                                                       PageSource<has_modifier(kScores)>>>;

}  // namespace softfuse::sm80
