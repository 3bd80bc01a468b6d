// The epilogue of the logit GEMMs on a GPU: the tile that ops/vocab/row_reducer.h asks for.
#pragma once

#include "arch/cuda/tile/store.cuh"
#include "base/tanh.h"
#include "ops/vocab/row_reducer.h"

namespace softfuse::vocab {

// A warp's 16 rows of logits. Columns count from the thread's first. An `Out` writes a staged panel
// to the GEMM's out: `send(staging, row, column, plane)`.
template <class Config, class Out, class Staging>
class Logits {
 public:
  static constexpr int kRows = tile::kThreadRows;
  using Dots = tile::Accumulator<Config::kColumns>;
  using PerRow = std::array<float, kRows>;

  SOFTFUSE_DEVICE Logits(const LogitGemm& gemm, Dots& dots, GemmTile place, const Out& out,
                         Staging& staging)
      : gemm_(gemm), tile_(dots), place_(place), out_(out), staging_(staging) {}

  SOFTFUSE_DEVICE int row(int own) const { return place_.row + fragment_row(ptx::lane(), own); }
  SOFTFUSE_DEVICE int tile_index() const { return place_.column / Config::kColumns; }
  static SOFTFUSE_DEVICE int recording_row() { return ptx::lane() % 4; }
  static SOFTFUSE_DEVICE float exp(float x) { return ptx::exp2(x * kLog2E); }
  static SOFTFUSE_DEVICE float at_least(float x, float floor) { return fmaxf(x, floor); }

  SOFTFUSE_DEVICE void update(auto change) { tile_.update(change); }
  SOFTFUSE_DEVICE float bias(int column) const { return read(gemm_.columns.bias, column); }
  SOFTFUSE_DEVICE float class_weight(int column) const {
    return read(gemm_.columns.class_weight, column);
  }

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

  SOFTFUSE_DEVICE PerRow sum(auto term) const { return reduce<float>(term, std::plus()); }

  SOFTFUSE_DEVICE PerRow largest() const {
    return reduce<float>([](float logit, int, int) { return logit; },
                         [](float a, float b) { return fmaxf(a, b); });
  }

  SOFTFUSE_DEVICE auto least_ids_at(const PerRow& tops) const {
    const auto id_if_top = [&](float logit, int own, int column) {
      const int vocab_id = read(gemm_.columns.vocab_id, column);
      return logit == tops[own] ? vocab_id : INT_MAX;
    };
    return reduce<int>(id_if_top, [](int a, int b) { return min(a, b); });
  }

  SOFTFUSE_DEVICE bool has_tail() const {
    return place_.column + Config::kColumns > gemm_.shape.columns;
  }

  SOFTFUSE_DEVICE void mask_tail() {
    if (!has_tail()) return;
    const int end = gemm_.shape.columns - first_;
    update([&](float logit, int, int column) { return column < end ? logit : -kInfinity; });
  }

  // Most tiles have no target.
  SOFTFUSE_DEVICE void take_targets(const ForwardGemm& gemm, std::array<int, kRows> columns) {
    const auto width =
        static_cast<unsigned>(min(gemm.shape.columns - place_.column, Config::kColumns));
    bool is_here[kRows];
#pragma unroll
    for (int own = 0; own < kRows; ++own) {
      columns[own] -= gemm.first_column;
      is_here[own] = static_cast<unsigned>(columns[own] - place_.column) < width;
      columns[own] -= first_;
    }
    if (!__any_sync(ptx::kAllLanes, is_here[0] || is_here[1])) return;
    float taken[kRows] = {};
    update([&](float logit, int own, int column) {
      taken[own] = column == columns[own] ? logit : taken[own];
      return column == columns[own] ? -kInfinity : logit;
    });
#pragma unroll
    for (int own = 0; own < kRows; ++own) {
      if (is_here[own] && (columns[own] & 6) == 0) gemm.tokens[row(own)].target_logit = taken[own];
    }
  }

  SOFTFUSE_DEVICE void store(const Matrix& floats) const {
    const int end = round_up(gemm_.shape.columns, kPanelColumns) - place_.column;
#pragma unroll
    for (int own = 0; own < kRows; ++own) {
      if (row(own) >= gemm_.shape.rows.limit) continue;
      auto* const values =
          reinterpret_cast<float*>(floats.data + row(own) * floats.row_bytes) + first_;
#pragma unroll
      for (int i = 2 * own; i < Dots::kCount; i += 4) {
        if (element_column(i) >= end) continue;
        __stcg(reinterpret_cast<float2*>(values + element_column(i)),
               float2{tile_.values[i], tile_.values[i + 1]});
      }
    }
  }

  // A panel's values are made while the last one is on its way.
  SOFTFUSE_DEVICE void write(auto value) {
#pragma unroll
    for (int first = 0; first < Config::kColumns; first += kPanelColumns) {
      if (gemm_.out && gemm_.rule.softcap > 0) {
        update_panel(first, [&](float logit, int own, int column) {
          return value(logit, own, column) * gemm_.rule.slope(logit);
        });
      } else {
        update_panel(first, value);
      }
      if (gemm_.out) send_panel(first);
    }
  }

  SOFTFUSE_DEVICE PerRow write_and_sum(auto term) {
    float halves[kRows][2] = {};
    write([&](float logit, int own, int column) {
      const float value = term(logit, own, column);
      halves[own][column % 2] += value;
      return value;
    });
    return {tile::reduce_row(halves[0][0] + halves[0][1], std::plus()),
            tile::reduce_row(halves[1][0] + halves[1][1], std::plus())};
  }

 private:
  template <class T>
  SOFTFUSE_DEVICE std::array<T, kRows> reduce(auto term, auto combine) const {
    T halves[4];
#pragma unroll
    for (int i = 0; i < Dots::kCount; ++i) {
      const T value = term(tile_.values[i], element_row(i), element_column(i));
      halves[i % 4] = i < 4 ? value : combine(halves[i % 4], value);
    }
    return {tile::reduce_row(combine(halves[0], halves[1]), combine),
            tile::reduce_row(combine(halves[2], halves[3]), combine)};
  }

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

  SOFTFUSE_DEVICE void send_panel(int first) {
#pragma unroll 1
    for (int plane = 0; plane < Config::kPlanes; ++plane) {
      if (writes_kept_halves_) {
        staging_.fill(tile_, first, {1, 1}, KeptHalf::pack);
      } else {
        staging_.fill(tile_, first, {1, 1}, ptx::pack<typename Config::Element>);
      }
      out_.send(staging_, place_.row, place_.column + first, plane);
      __syncwarp();
      if (!Config::kHasPlanes) return;
      update_panel(first, [](float x, int, int) { return x - static_cast<float>(BFloat16(x)); });
    }
  }

  const LogitGemm& gemm_;
  Dots& tile_;
  GemmTile place_;
  const Out& out_;
  Staging& staging_;
  bool writes_kept_halves_ =
      std::is_same_v<typename Config::Element, Float16> && gemm_.writes_kept_form();
  int first_ = place_.column + fragment_first_column(ptx::lane());
};

// `Gemm` is any kind of `LogitGemm`.
template <class Out, class Gemm>
struct LogitEpilogue {
  template <class Config, class Staging>
  SOFTFUSE_DEVICE void finish(tile::Accumulator<Config::kColumns>& dots, GemmTile place,
                              Staging& staging) const {
    Logits<Config, Out, Staging> logits(gemm, dots, place, out, staging);
    finish_rows(gemm, logits);
  }

  Out out;
  Gemm gemm;
};

}  // namespace softfuse::vocab
