// Feeds the pipeline. A block of keys is two items, its keys and its values. In the wide kernel its
// keys come in slices, each beside that slice of the queries.
#pragma once

#include "arch/sm80/attention/sources.cuh"

namespace softfuse::sm80 {

template <class Config>
class Producer {
 public:
  static constexpr int kKeyTileBytes = Config::kBlockKeys * Config::kKeyPanels * kPanelRowBytes;

  SOFTFUSE_DEVICE Producer(const ForwardParams& params, const WorkTile& work, int part)
      : params_(params), work_(work), part_(part), block_(work.blocks.count - 1) {}

  SOFTFUSE_DEVICE int key_bytes() const { return problem().dim * kElementBytes; }
  SOFTFUSE_DEVICE int value_bytes() const { return problem().dim_v * kElementBytes; }
  SOFTFUSE_DEVICE int slices() const {
    return Config::kIsWide ? ceil_div(key_bytes(), mma::kSliceBytes) : 1;
  }

  static SOFTFUSE_DEVICE Slice key_slice(int index) {
    return {true, Config::kIsWide ? index * mma::kSliceBytes : 0};
  }
  SOFTFUSE_DEVICE Slice value_slice() const {
    return {false, Config::kIsWide ? part_ * mma::kPartBytes : 0};
  }

  template <int kPanels = Config::kKeyPanels>
  SOFTFUSE_DEVICE void load_queries(uint32_t tile, int first_byte) const {
    using Rows = Gather<Config::kThreads, Config::kRows, kPanels>;
    const int row = Rows::own_row() - work_.missing_rows;
    const int head = row & (work_.shape.heads() - 1);
    const int token =
        work_.sequence.queries.begin + work_.queries.begin + (row >> work_.shape.heads_log2);
    const std::byte* const own =
        problem().q.at(problem().batch.outer_index(work_.sequence), token, work_.first_head + head);
    Rows::start(tile, row >= 0 && head < work_.heads ? own : nullptr, first_byte, {key_bytes()});
  }

  SOFTFUSE_DEVICE void operator()(uint32_t stage) {
    if (block_ < 0) return;
    if (item_ < slices()) {
      const Slice slice = key_slice(item_);
      load<Config::kKeyPanels>(stage, problem().k, work_.key_origin, slice, key_bytes());
      if constexpr (Config::kIsWide) load_queries(stage + kKeyTileBytes, slice.first_byte);
      ++item_;
    } else {
      load<Config::kValuePanels>(stage, problem().v, work_.value_origin, value_slice(),
                                 value_bytes());
      item_ = 0;
      --block_;
    }
  }

 private:
  static constexpr int kElementBytes = sizeof(typename Config::Input);

  SOFTFUSE_DEVICE const AttentionProblem& problem() const { return params_.problem; }

  template <int kPanels>
  SOFTFUSE_DEVICE void load(uint32_t tile, const View<4>& tensor, const std::byte* origin,
                            Slice slice, int row_bytes) const {
    const Range keys = work_.blocks.keys_of<Config::kLists>(block_, Config::kBlockKeys);
    Config::template load<Config, kPanels>(
        tile, {slice, params_, work_, tensor, origin, keys, row_bytes});
  }

  const ForwardParams& params_;
  const WorkTile& work_;
  int part_;
  int block_;
  int item_ = 0;
};

}  // namespace softfuse::sm80
