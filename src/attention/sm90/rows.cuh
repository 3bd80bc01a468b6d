// All that depends on which queries a warp holds: modifiers, masks and the final store.
#pragma once

#include "attention/sm90/params.h"
#include "attention/sm90/shared_storage.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/store.cuh"
#include "math/score.h"
#include "math/softmax.h"

namespace softfuse::sm90 {

// A warp's 16 rows of a tile. Facts about them are derived from the work when needed, since most
// blocks need none and registers are scarce. As `tile::load_rows` leaves them, a short tile lies at
// the end of its rows, and a short block at the end of its columns.
class WarpRows {
 public:
  SOFTFUSE_DEVICE WarpRows(const ForwardParams& params, const Assignment& work, int first_row)
      : params_(params), work_(work), first_row_(first_row) {}

  struct Slopes {
    float of_row[tile::kThreadRows];
  };

  SOFTFUSE_DEVICE Slopes load_slopes() const {
    if (!rule().slopes) return {};
    return {rule().slopes.load_float(work_.sequence.index, head(own(0))),
            rule().slopes.load_float(work_.sequence.index, head(own(1)))};
  }

  template <bool kWithBias, int kKeys>
  SOFTFUSE_DEVICE void modify(tile::Accumulator<kKeys>& scores, int block, Slopes slopes) const {
    const int first_key =
        block_of(work_.keys, block, kKeys).end - kKeys + fragment_first_column(hw::lane());
    ScoreTile<kKeys> view{*this, scores, slopes, first_key};
    apply_score_rule<kWithBias>(rule(), view);
  }

  template <int kKeys>
  SOFTFUSE_DEVICE tile::ColumnMask mask(int block) const {
    const Range keys = block_of(work_.keys, block, kKeys);
    const auto column = [&](int key) {
      return clamped(key, keys.begin, keys.end) - keys.end + kKeys;
    };
    tile::ColumnMask kept;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const Range visible = rule().band.visible(position(own(row)), work_.sequence.keys.size());
      kept.bits[row] = columns_as_bits(hw::lane(), {column(visible.begin), column(visible.end)});
    }
    return kept;
  }

  template <int kColumns, class Softmax, class Element, int kStagedColumns>
  SOFTFUSE_DEVICE void store(const tile::Accumulator<kColumns>& weighted, const Softmax& softmax,
                             tile::Staging<Element, kStagedColumns>& staging) const {
    const SoftmaxState states[] = {softmax.state(0), softmax.state(1)};
    float sinks[] = {-kInfinity, -kInfinity};
    if (rule().sinks || work_.sequence.kind == Sequence::Kind::kInvalid) {
      sinks[0] = params_.problem.sink(work_.sequence.kind, head(own(0)));
      sinks[1] = params_.problem.sink(work_.sequence.kind, head(own(1)));
    }
    const JoinedSoftmax totals[] = {join(states[0], SoftmaxState::of_term(sinks[0])),
                                    join(states[1], SoftmaxState::of_term(sinks[1]))};
    store_out(weighted, {totals[0].factor_a, totals[1].factor_a}, staging);

    // Last, since the fence before a TMA store would wait for it. Each row's four lanes know both
    // results, so two of them store one each.
    if (const View<3>& lse = params_.results.lse) {
      const int row = own(hw::lane() & 1);
      float* address = &lse.element<float>(work_.sequence.index, head(row), token(row));
      if ((hw::lane() & 2) == 0 && first_row_ + row >= work_.missing_rows) {
        __stcs(address, (hw::lane() & 1) == 0 ? totals[0].lse : totals[1].lse);
      }
    }
  }

 private:
  template <int kColumns, class Element, int kStagedColumns>
  SOFTFUSE_DEVICE void store_out(const tile::Accumulator<kColumns>& weighted,
                                 const float (&factors)[tile::kThreadRows],
                                 tile::Staging<Element, kStagedColumns>& staging) const {
    const View<4>& out = params_.results.out;
    const int sequence = params_.problem.batch.outer_index(work_.sequence);
    const int missing_rows = work_.missing_rows - first_row_;
#pragma unroll
    for (int first = 0; first < kColumns; first += kStagedColumns) {
      staging.fill(weighted, first, factors);
      if (params_.out_takes_tma && missing_rows <= 0) {
        staging.send(params_.out, {sequence, {token(0), token(0)}, head(0), 0}, first);
        continue;
      }
      staging.copy(greater(missing_rows, 0), params_.problem.dim_v - first, params_.out_takes_tma,
                   out.stride_bytes[3],
                   [&](int row) { return out.at(sequence, token(row), head(row), first); });
    }
  }

  // The tile that `apply_score_rule` asks for. Its rows are the thread's own two.
  template <int kKeys>
  struct ScoreTile {
    template <class Change>
    SOFTFUSE_DEVICE void update(Change change) {
      scores.update(change);
    }
    static SOFTFUSE_DEVICE float tanh(float x) { return hw::tanh(x); }
    static SOFTFUSE_DEVICE float abs(float x) { return fabsf(x); }

    SOFTFUSE_DEVICE float slope(int row) const { return slopes.of_row[row]; }
    SOFTFUSE_DEVICE float distance(int row, int column) const {
      return static_cast<float>(int64_t{rows.position(own(row))} - first_key) -
             static_cast<float>(column);
    }
    // Columns before the first key are masked afterwards.
    template <class Load>
    SOFTFUSE_DEVICE float bias(int row, int column, Load load) const {
      return load(rows.rule().bias.at(rows.work_.sequence.index, rows.head(own(row)),
                                      rows.query(own(row)), greater(first_key + column, 0)));
    }

    const WarpRows& rows;
    tile::Accumulator<kKeys>& scores;
    Slopes slopes;
    int first_key;
  };

  SOFTFUSE_DEVICE const ScoreRule& rule() const { return params_.problem.rule; }
  SOFTFUSE_DEVICE TileShape shape() const { return params_.schedule.tiling.shape; }

  // The rest take a row of the warp.
  static SOFTFUSE_DEVICE int own(int thread_row) { return fragment_row(hw::lane(), thread_row); }

  SOFTFUSE_DEVICE int head(int row) const {
    return work_.first_head + ((first_row_ + row) & (shape().heads() - 1));
  }
  // A missing row stands in for the tile's first query, and is not stored.
  SOFTFUSE_DEVICE int query(int row) const {
    return work_.queries.begin +
           (greater(first_row_ + row - work_.missing_rows, 0) >> shape().heads_log2);
  }
  SOFTFUSE_DEVICE int position(int row) const { return work_.sequence.position(query(row)); }
  SOFTFUSE_DEVICE int token(int row) const { return work_.sequence.queries.begin + query(row); }

  const ForwardParams& params_;
  const Assignment& work_;
  int first_row_;
};

}  // namespace softfuse::sm90
