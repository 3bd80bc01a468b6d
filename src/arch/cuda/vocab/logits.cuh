// The epilogues of the logit GEMMs: forward into sums, and backward into the logits' gradients.
//
// An `Out` writes a staged panel to the GEMM's out: `send(staging, row, column, plane)`.
#pragma once

#include <cfloat>
#include <climits>

#include "arch/cuda/tile/store.cuh"
#include "base/tanh.h"
#include "ops/vocab/gemms.h"

namespace softfuse::vocab {

using tile::kThreadRows;

// A warp's 16 rows of logits. Columns count from the thread's first.
template <class Config>
class Logits {
 public:
  using Dots = tile::Accumulator<Config::kColumns>;

  SOFTFUSE_DEVICE Logits(const LogitGemm& gemm, Dots& dots, GemmTile place)
      : gemm_(gemm),
        tile_(dots),
        place_(place),
        first_(place.column + fragment_first_column(ptx::lane())) {}

  SOFTFUSE_DEVICE int row(int own) const { return place_.row + fragment_row(ptx::lane(), own); }
  SOFTFUSE_DEVICE int first_column() const { return first_; }

  SOFTFUSE_DEVICE void update(auto change) { tile_.update(change); }
  SOFTFUSE_DEVICE float bias(int column) const { return read(gemm_.columns.bias, column); }
  SOFTFUSE_DEVICE float class_weight(int column) const {
    return read(gemm_.columns.class_weight, column);
  }
  SOFTFUSE_DEVICE int vocab_id(int column) const { return read(gemm_.columns.vocab_id, column); }

  // The short form is off by about 1e-7 of the limit, however small the value.
  SOFTFUSE_DEVICE void cap(float scale, float limit) {
    constexpr float kWidestShortCap = 64;
    const float scale_log2 = 2 * kLog2E * scale;
    if (limit <= kWidestShortCap && fabsf(scale_log2) <= FLT_MAX) {
      update([=](float x, int, int) {
        return fmaf(-2 * limit, 1 / (1 + ptx::exp2(x * scale_log2)), limit);
      });
    } else {
      update([=](float x, int, int) { return limit * precise_tanh(x * scale); });
    }
  }

  // results[row] = combine of term(logit, row, column) over the whole row
  template <class T>
  SOFTFUSE_DEVICE void reduce(T (&results)[kThreadRows], auto term, auto combine) const {
    T halves[4];
#pragma unroll
    for (int i = 0; i < Dots::kCount; ++i) {
      const T value = term(tile_.values[i], element_row(i), element_column(i));
      halves[i % 4] = i < 4 ? value : combine(halves[i % 4], value);
    }
#pragma unroll
    for (int own = 0; own < kThreadRows; ++own) {
      results[own] = tile::reduce_row(combine(halves[2 * own], halves[2 * own + 1]), combine);
    }
  }

  SOFTFUSE_DEVICE void mask_tail() {
    if (place_.column + Config::kColumns <= gemm_.shape.columns) return;
    const int end = gemm_.shape.columns - first_;
    update([&](float logit, int, int column) { return column < end ? logit : -kInfinity; });
  }

  // Calls value(logit, row, column) for each, and writes that times the slope if there is an out.
  // A panel's values are made while the last one is on its way.
  SOFTFUSE_DEVICE void write(const auto& out, auto& staging, auto value) {
#pragma unroll
    for (int first = 0; first < Config::kColumns; first += kPanelColumns) {
      if (gemm_.out && gemm_.rule.softcap > 0) {
        update_panel(first, [&](float logit, int own, int column) {
          return value(logit, own, column) * gemm_.rule.slope(logit);
        });
      } else {
        update_panel(first, value);
      }
      if (gemm_.out) send_panel(out, staging, first);
    }
  }

 private:
  template <class T>
  SOFTFUSE_DEVICE T read(const T* values, int column) const {
    return reinterpret_cast<const Vec<T, 2>*>(values + first_)[column / 2].values[column % 2];
  }

  SOFTFUSE_DEVICE void update_panel(int first, auto change) {
#pragma unroll
    for (int i = first / 2; i < (first + kPanelColumns) / 2; ++i) {
      tile_.values[i] = change(tile_.values[i], element_row(i), element_column(i));
    }
  }

  SOFTFUSE_DEVICE void send_panel(const auto& out, auto& staging, int first) {
#pragma unroll 1
    for (int plane = 0; plane < Config::kPlanes; ++plane) {
      staging.fill(tile_, first, {1, 1}, ptx::pack<typename Config::Element>);
      out.send(staging, place_.row, place_.column + first, plane);
      __syncwarp();
      if (!Config::kHasPlanes) return;
      update_panel(first, [](float x, int, int) { return x - static_cast<float>(BFloat16(x)); });
    }
  }

  const LogitGemm& gemm_;
  Dots& tile_;
  GemmTile place_;
  int first_;
};

SOFTFUSE_DEVICE float exp_of(float x) { return ptx::exp2(x * kLog2E); }

struct Add {
  SOFTFUSE_DEVICE float operator()(float a, float b) const { return a + b; }
};

template <class Out>
struct ForwardEpilogue {
  template <class Config>
  SOFTFUSE_DEVICE void finish(typename Logits<Config>::Dots& dots, GemmTile place,
                              auto& staging) const {
    Logits<Config> logits(gemm, dots, place);
    const int rows = gemm.shape.rows.value();
    float estimates[kThreadRows];
    int targets[kThreadRows];
#pragma unroll
    for (int own = 0; own < kThreadRows; ++own) {
      const bool exists = logits.row(own) < rows;
      estimates[own] = exists ? gemm.tokens[logits.row(own)].estimate : 0;
      targets[own] = exists ? gemm.tokens[logits.row(own)].column : kNone;
    }
    const int64_t places[] = {gemm.place_of(place.column / Config::kColumns, logits.row(0)),
                              gemm.place_of(place.column / Config::kColumns, logits.row(1))};
    const auto record = [&](auto* records, auto field, const auto& values) {
      const int own = ptx::lane() % 4;
      if (own < kThreadRows)
        records[own == 0 ? places[0] : places[1]].*field = own == 0 ? values[0] : values[1];
    };

    gemm.rule.apply(logits);
    float sums[kThreadRows];
    if (gemm.columns.class_weight) {
      const auto weighted = [&](float logit, int own, int column) {
        return logits.class_weight(column) * (logit - estimates[own]);
      };
      logits.reduce(sums, weighted, Add());
      record(gemm.extras, &TileExtras::weighted_logits, sums);
    }
    logits.mask_tail();

    float tops[kThreadRows];
    logits.reduce(
        tops, [](float logit, int, int) { return logit; },
        [](float a, float b) { return fmaxf(a, b); });
    record(gemm.sums, &TileSum::top, tops);
    if (gemm.columns.vocab_id) {
      const auto id_if_top = [&](float logit, int own, int column) {
        const int vocab_id = logits.vocab_id(column);
        return logit == tops[own] ? vocab_id : INT_MAX;
      };
      int ids[kThreadRows];
      logits.reduce(ids, id_if_top, [](int a, int b) { return min(a, b); });
      record(gemm.extras, &TileExtras::argmax, ids);
    }
    take_targets(logits, targets, place);

    const float references[] = {reference_for(estimates[0], tops[0]),
                                reference_for(estimates[1], tops[1])};
    if (gemm.columns.vocab_id) {
      const auto moment = [&](float logit, int own, int) {
        const float gap = fmaxf(logit - references[own], kMinExponent);
        return exp_of(gap) * gap;
      };
      logits.reduce(sums, moment, Add());
      record(gemm.extras, &TileExtras::moment, sums);
    }
    float halves[kThreadRows][2] = {};
    logits.write(out, staging, [&](float logit, int own, int column) {
      const float value = exp_of(logit - references[own]);
      halves[own][column % 2] += value;
      return value;
    });
#pragma unroll
    for (int own = 0; own < kThreadRows; ++own) {
      sums[own] = tile::reduce_row(halves[own][0] + halves[own][1], Add());
    }
    record(gemm.sums, &TileSum::others, sums);
  }

  // Moves each target's logit from the tile to its token. Most tiles have none.
  template <class Config>
  SOFTFUSE_DEVICE void take_targets(Logits<Config>& logits, int (&columns)[kThreadRows],
                                    GemmTile place) const {
    const auto width =
        static_cast<unsigned>(min(gemm.shape.columns - place.column, Config::kColumns));
    bool is_here[kThreadRows];
#pragma unroll
    for (int own = 0; own < kThreadRows; ++own) {
      columns[own] -= gemm.first_column;
      is_here[own] = static_cast<unsigned>(columns[own] - place.column) < width;
      columns[own] -= logits.first_column();
    }
    if (!__any_sync(ptx::kAllLanes, is_here[0] || is_here[1])) return;
    float taken[kThreadRows] = {};
    logits.update([&](float logit, int own, int column) {
      taken[own] = column == columns[own] ? logit : taken[own];
      return column == columns[own] ? -kInfinity : logit;
    });
#pragma unroll
    for (int own = 0; own < kThreadRows; ++own) {
      const bool is_own = is_here[own] && (columns[own] & 6) == 0;
      if (is_own) gemm.tokens[logits.row(own)].target_logit = taken[own];
    }
  }

  Out out;
  ForwardGemm gemm;
};

template <class Out>
struct BackwardEpilogue {
  template <class Config>
  SOFTFUSE_DEVICE void finish(typename Logits<Config>::Dots& dots, GemmTile place,
                              auto& staging) const {
    Logits<Config> logits(gemm, dots, place);
    const Terms terms[] = {gemm.terms[logits.row(0)], gemm.terms[logits.row(1)]};
    gemm.rule.apply(logits);
    logits.mask_tail();
    if (gemm.has_gap_factors) {
      return logits.write(out, staging, [&](float logit, int own, int column) {
        const float gap = logit - terms[own].reference;
        const float factor = terms[own].factor + terms[own].gap_factor * fmaxf(gap, kMinExponent);
        const float class_weight = gemm.columns.class_weight ? logits.class_weight(column) : 0;
        return factor * exp_of(gap) - terms[own].smoothing * class_weight;
      });
    }
    const auto of_softmax = [&](float logit, int own, int) {
      return terms[own].factor * exp_of(logit - terms[own].reference);
    };
    if (!gemm.columns.class_weight) return logits.write(out, staging, of_softmax);
    logits.write(out, staging, [&](float logit, int own, int column) {
      return of_softmax(logit, own, column) - terms[own].smoothing * logits.class_weight(column);
    });
  }

  Out out;
  BackwardGemm gemm;
};

}  // namespace softfuse::vocab
