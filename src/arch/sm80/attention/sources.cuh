// The KV sources of the forward kernel. The whole CTA calls each one's two functions:
//
//   load(tile, rows)       starts the copies of a block of keys or values into a pipeline stage
//   widen(tile, problem)   converts the vectors that this thread copied, once they have landed
#pragma once

#include "arch/sm80/attention/config.cuh"
#include "arch/sm80/attention/gather.cuh"

namespace softfuse::sm80 {

// A block's rows of k or v, or a slice of their columns.
struct BlockRows {
  const ForwardParams& params;
  const WorkTile& work;
  const View<4>& tensor;
  const std::byte* origin;
  Range keys;
  int first_byte;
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
  static SOFTFUSE_DEVICE void widen(uint32_t /*tile*/, const AttentionProblem& /*problem*/) {}
};

// FP8 differs only here and in a scale, so the general kernel takes either kind.
template <bool kMayBeFp8>
struct PageSource : PagedKv {
  static constexpr bool kHasScales = kMayBeFp8;

  template <class Config, int kPanels>
  static SOFTFUSE_DEVICE void load(uint32_t tile, const BlockRows& rows) {
    using Rows = Gather<Config::kThreads, Config::kBlockKeys, kPanels>;
    const AttentionProblem& problem = rows.params.problem;
    const int key = Config::first_key_of(rows.keys) + Rows::own_row();
    const std::byte* own = nullptr;
    if (key >= rows.keys.begin) {
      const KeyPlace place = find(problem, rows.work.sequence, key);
      if (place.page == kNoPage) rows.work.has_bad_page = true;
      if (place.page != kNoPage) own = rows.origin + rows.tensor.offset(place.page, place.slot);
    }
    Rows::start(tile, own, rows.first_byte,
                {rows.row_bytes, kMayBeFp8 && is_float8(problem.k.dtype),
                 rows.params.pages_are_vectorized, rows.tensor.stride_bytes[3]});
  }

  template <class Config, int kPanels>
  static SOFTFUSE_DEVICE void widen(uint32_t tile, const AttentionProblem& problem) {
    if constexpr (kMayBeFp8) {
      using Rows = Gather<Config::kThreads, Config::kBlockKeys, kPanels>;
      using Input = typename Config::Input;
      if (problem.k.dtype == DType::kFloat8E4M3) Rows::template widen<Input, true>(tile);
      if (problem.k.dtype == DType::kFloat8E5M2) Rows::template widen<Input, false>(tile);
    }
  }
};

template <int kVariant, Scores kScores>
using SourceOf = std::conditional_t<kVariants[kVariant].use == Use::kTensor, TensorSource,
                                    PageSource<kScores == Scores::kGeneral>>;

}  // namespace softfuse::sm80
