// A consumer: one warpgroup that takes 64 rows of every tile through both GEMMs and the softmax.
//
// It sees one stream of key blocks, across tiles. On its turn in the ping-pong it starts P V for
// one block and Q K^T for the next, then takes that block's softmax while the other consumers have
// the tensor cores. Where the next block opens a new tile, the old tile's rows are stored while the
// new scores are computed.
//
// A short tile may leave it no rows. It then ends its stream and sits the tile out, which is what
// makes a decode cheap enough to be bound by memory alone.
//
// What lies between the end of the scores and the next turn decides whether the tensor cores idle.
// So all that can be done sooner is done while the GEMMs run.
#pragma once

#include "arch/cuda/attention/epilogue.cuh"
#include "arch/cuda/tile/online_softmax.cuh"
#include "arch/sm90/attention/sources/biased.cuh"
#include "arch/sm90/tile/row_normaliser.cuh"

namespace softfuse::sm90 {

template <class Config>
class Consumer {
 public:
  // `warp` counts among the consumers' warps.
  SOFTFUSE_DEVICE Consumer(const ForwardParams& params, SharedStorage<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), ping_pong_(warpgroup()) {}

  SOFTFUSE_DEVICE void run() {
    if constexpr (Config::kStagesBias)
      bias_address_ = BlockBias<Config>(params_, shared_, warp_, states_.bias).matrix_address();
    while (next_tile().blocks.count > 0) has_rows(next_tile()) ? run_stream() : sit_out();
    Config::Staging::wait_until_sent();
  }

 private:
  using Element = typename Config::Element;
  using Rows = cuda::WarpRows<Config>;
  static constexpr ForwardShape kShape = Config::kShape;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  // Modifiers make the softmax outlast the other consumers' GEMMs. They leave P alone, so within a
  // tile the scores go first, and are modified while this consumer's P V runs.
  static constexpr bool kOverlapsModifiers = are_modified_without_bias(Config::kScores);
  // The kernels for TF32 and for FP8 pages lack the two registers.
  static constexpr bool kFindsDistancesEarly =
      kOverlapsModifiers && !Config::kIsTf32 && !Config::kWidens;
  // Widening leaves a decode little time, so its warps compute no P for the rows that they lack.
  static constexpr bool kSkipsMissingRows = Config::kKvBytes == 1;
  // The test for those rows would cost a whole tile 5%. With options, a second loop would spill.
  static constexpr bool kSetsWholeTilesApart =
      kSkipsMissingRows && Config::kScores == Scores::kPlain;

  SOFTFUSE_DEVICE void run_stream() {
    await_queries();
    shared_.key_pipeline.wait(states_.keys);
    take_turn();
    tile::prepare(scores_);
    start_scores();
    pass_turn();

    bool has_values;
    tile::PipelineState<Config::kWorkStages> closing;
    while (true) {
      open_tile();
      take_softmax</*kIsFirst=*/true>();
      has_values = false;
      if constexpr (kSetsWholeTilesApart) {
        if (lacks_rows()) take_other_blocks</*kSkips=*/true>(has_values);
      }
      take_other_blocks</*kSkips=*/kSkipsMissingRows && !kSetsWholeTilesApart>(has_values);

      closing = states_.work;
      states_.work.advance();
      if (!has_rows(next_tile())) break;
      await_queries();
      start_gemms</*kScoresFirst=*/false>(has_values);
      close_tile(closing);
    }

    // Out of turn: all consumers take the same turns, wherever their streams end.
    shared_.value_pipeline.wait(states_.values);
    tile::prepare(accum_);
    start_values(has_values);
    finish_values<0>();
    // Or the queries of the tile that it sits out could land on these rows.
    if (Config::kStagesInQueryTile && next_tile().blocks.count > 0)
      shared_.query_pipelines[row_group()].wait(states_.queries);
    close_tile(closing);
  }

  SOFTFUSE_DEVICE bool lacks_rows() const {
    return ptx::uniform(shared_.scheduler[states_.work].missing_rows) > 0;
  }

  template <bool kSkips>
  SOFTFUSE_DEVICE void take_other_blocks(bool& has_values) {
    for (; block_.index > 0; has_values = true) {
      --block_.index;
      start_gemms<kOverlapsModifiers>(has_values);
      take_softmax</*kIsFirst=*/false, kSkips>();
    }
  }

  SOFTFUSE_DEVICE void sit_out() {
    shared_.query_pipelines[row_group()].wait(states_.queries);
    release_queries();
    for (int blocks = ptx::uniform(next_tile().blocks.count); blocks > 0; --blocks) {
      take_turn();
      pass_turn();
      shared_.key_pipeline.skip(states_.keys);
      shared_.value_pipeline.skip(states_.values);
    }
    shared_.scheduler.release(states_.work);
    states_.work.advance();
  }

  SOFTFUSE_DEVICE int warpgroup() const { return warp_ / ptx::kWarpgroupWarps; }

  SOFTFUSE_DEVICE int row_group() const { return warpgroup() / kShape.value_parts; }
  SOFTFUSE_DEVICE int value_part() const { return warpgroup() % kShape.value_parts; }

  SOFTFUSE_DEVICE void take_turn() {
    if (ping_pongs_) ping_pong_.take();
  }
  SOFTFUSE_DEVICE void pass_turn() {
    if (ping_pongs_) ping_pong_.pass();
  }

  SOFTFUSE_DEVICE Rows rows_at(tile::PipelineState<Config::kWorkStages> state) const {
    const WorkTile& work = shared_.scheduler[state];
    return {params_, work, Config::first_row_of(ptx::opaque(warp_), work.rotation)};
  }

  SOFTFUSE_DEVICE const WorkTile& next_tile() {
    ping_pongs_ = shared_.scheduler.wait(states_.work).ping_pongs;
    return shared_.scheduler[states_.work];
  }

  SOFTFUSE_DEVICE bool has_rows(const WorkTile& work) const {
    const int end_row =
        Config::first_row_of(warpgroup() * ptx::kWarpgroupWarps, work.rotation) + ptx::kWgmmaRows;
    return (work.blocks.count > 0) & (work.missing_rows < end_row);
  }

  SOFTFUSE_DEVICE void open_tile() {
    const Work& work = shared_.scheduler[states_.work];
    block_ = work.blocks.last();
    if constexpr (kShape.queries_in_registers) release_queries();
    const Rows rows = rows_at(states_.work);
    if constexpr (kSkipsMissingRows)
      missing_thread_rows_ = ptx::uniform(rows.missing_thread_rows());
    factors_ = rows.load_factors(query_units_);
    softmax_.reset({rows.softmax_scale(factors_, 0), rows.softmax_scale(factors_, 1)});
  }

  SOFTFUSE_DEVICE void close_tile(tile::PipelineState<Config::kWorkStages> state) {
    cuda::Epilogue<Config>(rows_at(state), value_part()).store(accum_, softmax_, staging());
    shared_.scheduler.release(state);
  }

  SOFTFUSE_DEVICE typename Config::Staging& staging() const {
    if constexpr (Config::kStagesInQueryTile) {
      // The warp's own rows of the first panel.
      static_assert(kShape.query_stages == 1 &&
                    kShape.staged_columns == Config::QueryTile::kPanelColumns);
      return reinterpret_cast<typename Config::Staging*>(
          &query_tile())[warp_ % ptx::kWarpgroupWarps];
    } else {
      return shared_.staging[warp_];
    }
  }

  SOFTFUSE_DEVICE auto& query_tile() const {
    return shared_.queries[row_group()][states_.queries.index];
  }

  SOFTFUSE_DEVICE void await_queries() {
    shared_.query_pipelines[row_group()].wait(states_.queries);
    const int first_row = warp_ % ptx::kWarpgroupWarps * kWarpRows;
    if constexpr (kShape.queries_in_registers) queries_.load(query_tile(), first_row);
    if constexpr (Config::kWidens) {
      // The softmax takes only the size of the keys' scale, so its sign goes into the queries.
      const bool negate = shared_.scheduler[states_.work].scales.key < 0;
      tile::RowNormaliser<typename Config::Input> normaliser(negate, query_units_);
      if constexpr (kShape.queries_in_registers) {
        normaliser.convert(queries_);
      } else {
        normaliser.measure(query_tile(), first_row);
        sync_value_parts();
        if (value_part() == 0) normaliser.convert(query_tile(), first_row);
        sync_value_parts();
      }
    }
  }

  SOFTFUSE_DEVICE void sync_value_parts() const {
    if constexpr (kShape.value_parts > 1) {
      ptx::bar_sync<kShape.value_parts * ptx::kWarpgroupThreads>(1 + Config::kConsumers);
    }
  }

  SOFTFUSE_DEVICE void release_queries() {
    if constexpr (Config::kStagesInQueryTile) {
      ptx::fence_proxy_async();
      Config::Staging::wait_until_sent();
    }
    shared_.query_pipelines[row_group()].release(states_.queries);
    states_.queries.advance();
  }

  SOFTFUSE_DEVICE void start_scores() {
    const auto& keys = shared_.keys[states_.keys.index];
    if constexpr (kShape.queries_in_registers) {
      tile::start_gemm_transposed(scores_, queries_, keys);
    } else {
      tile::start_gemm_transposed(scores_, query_tile(), keys);
    }
  }

  SOFTFUSE_DEVICE void start_values(bool add) {
    const auto& values = shared_.values[states_.values.index];
    if constexpr (Config::kIsTf32) {
      tile::start_gemm_transposed(accum_, probs_, values.tile, add);
    } else if constexpr (Config::kOwnColumns / 2 >= Config::kLaunchRegisters) {
      // ptxas takes no wgmma with more operands than a thread has registers at the launch.
      constexpr int kHalf = Config::kOwnColumns / 2;
      auto* halves = reinterpret_cast<tile::Accumulator<kHalf>*>(&accum_);
      tile::start_gemm(halves[0], probs_, values.template part<kHalf>(0), add);
      tile::start_gemm(halves[1], probs_, values.template part<kHalf>(1), add);
    } else {
      tile::start_gemm(accum_, probs_, values.template part<Config::kOwnColumns>(value_part()),
                       add);
    }
  }

  template <int kStartedSince>
  SOFTFUSE_DEVICE void finish_values() {
    tile::finish<kStartedSince>(accum_);
    shared_.value_pipeline.release(states_.values);
    states_.values.advance();
  }

  // Returns with Q K^T under way, and P V done unless it comes second.
  template <bool kScoresFirst>
  SOFTFUSE_DEVICE void start_gemms(bool add) {
    if (!next_block_is_ready_) {
      shared_.value_pipeline.wait(states_.values);
      shared_.key_pipeline.wait(states_.keys);
    }
    take_turn();
    tile::prepare(accum_, scores_);
    if constexpr (kScoresFirst) start_scores();
    start_values(add);
    if constexpr (!kScoresFirst) start_scores();
    pass_turn();

    if constexpr (!kScoresFirst) finish_values<1>();
  }

  template <bool kIsFirst, bool kSkips = false>
  SOFTFUSE_DEVICE void take_softmax() {
    constexpr bool kValuesRun = kOverlapsModifiers && !kIsFirst;
    const auto keys_in_use = states_.keys;
    states_.keys.advance();
    const KeyBlocks& blocks = shared_.scheduler[states_.work].blocks;
    if (Config::kLists && !kIsFirst && block_.index % 32 == 31) {
      block_.partial_bits =
          blocks.find_partial_bits<Config::kBlockParts>(cuda::Warp{}, block_.index);
    }
    const bool is_partial = block_.is_partial<Config::kLists>();
    const int empty = kIsFirst && Config::kSkipsEmptyColumns
                          ? ptx::uniform(shared_.scheduler[states_.work].empty_columns)
                          : 0;
    tile::ColumnMask mask;
    if (is_partial) mask = rows_at(states_.work).mask(block_.index);
    const bool has_dropout = cuda::kHasDropout<Config> && params_.problem.dropout;
    typename Rows::Survivors survivors;
    if (has_dropout) survivors = rows_at(states_.work).survivors(block_.index, factors_);
    auto modify = start_modifying(blocks, is_partial);
    auto next_values = states_.values;
    if (kValuesRun) next_values.advance();
    next_block_is_ready_ =
        __all_sync(ptx::kAllLanes, shared_.value_pipeline.is_full(next_values) &
                                       shared_.key_pipeline.is_full(states_.keys));

    tile::finish<kValuesRun ? 1 : 0>(scores_);
    shared_.key_pipeline.release(keys_in_use);
    if (!kShape.queries_in_registers && block_.index == 0) release_queries();

    modify();
    if constexpr (kValuesRun) finish_values<0>();
    if (is_partial) scores_.keep(mask, -kInfinity, empty);
    const auto rescale = [&](const float(&factors)[tile::kThreadRows]) {
      if (kIsFirst) return;
      accum_.update([&](float value, int row, int) { return value * factors[row]; });
    };
    if constexpr (cuda::kHasDropout<Config>) {
      if (has_dropout) return softmax_.absorb(scores_, probs_, rescale, empty, 0, survivors);
    }
    softmax_.absorb(scores_, probs_, rescale, empty, kSkips ? missing_thread_rows_ : 0);
  }

  // Does what it can while Q K^T runs, and returns the rest.
  SOFTFUSE_DEVICE auto start_modifying(const KeyBlocks& blocks, bool is_partial) {
    if constexpr (Config::kStagesBias) {
      BlockBias<Config> bias(params_, shared_, warp_, states_.bias);
      bias.load(blocks, block_.index, is_partial, bias_address_);
      return [this, bias]() mutable { bias.add_to(scores_); };
    } else if constexpr (kFindsDistancesEarly) {
      float distances[tile::kThreadRows] = {};
      if (params_.problem.modifier.slopes) {
        for (int row = 0; row < tile::kThreadRows; ++row)
          distances[row] = rows_at(states_.work).distance(block_.index, row);
      }
      return [this, distances] {
        rows_at(states_.work).modify(scores_, block_.index, factors_, distances);
      };
    } else {
      return [this] {
        if constexpr (has_modifier(Config::kScores))
          rows_at(states_.work).modify(scores_, block_.index, factors_);
      };
    }
  }

  const ForwardParams& params_;
  SharedStorage<Config>& shared_;
  int warp_;
  tile::PingPong<Config::kConsumers> ping_pong_;
  PipelineStates<Config> states_;

  bool ping_pongs_;  // The scheduler excuses some tiles from the ping-pong.
  KeyBlocks::Iterator block_;
  int missing_thread_rows_;
  uint32_t bias_address_;  // Only with `kStagesBias`

  // This block's values and the next one's keys have come. The next may be of another tile.
  bool next_block_is_ready_;
  typename Rows::Factors factors_;
  float query_units_[tile::kThreadRows];  // Only with FP8 pages
  tile::OnlineSoftmax<Element> softmax_;
  tile::Operand<Element, kShape.dim> queries_;  // Only with `queries_in_registers`
  tile::Accumulator<kBlockKeys> scores_;
  tile::Operand<Element, kBlockKeys> probs_;
  tile::Accumulator<Config::kOwnColumns> accum_;
};

}  // namespace softfuse::sm90
