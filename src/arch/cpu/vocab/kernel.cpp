// The build compiles this file once for each instruction set, as SOFTFUSE_ISA.
#include "arch/cpu/vocab/kernel.h"

#include "arch/cpu/gemm.h"
#include "arch/cpu/prefetch.h"
#include "arch/cpu/vocab/divergence.h"
#include "arch/cpu/widen.h"
#include "base/divisor.h"
#include "ops/vocab/row_reducer.h"

namespace softfuse::vocab {
namespace {

using cpu::Floats;
using cpu::kLanes;
using cpu::load;

constexpr int kVectors = kPanelColumns / kLanes;

// One row of a tile.
struct PanelRow {
  float& operator[](int column) { return reinterpret_cast<float*>(vectors)[column]; }

  // value = change(value, 0, its first column)
  void update(auto change) {
    for (int i = 0; i < kVectors; ++i) vectors[i] = change(vectors[i], 0, i * kLanes);
  }

  Floats vectors[kVectors];
};

// A square block of a matrix as floats, with zeros past its edges.
struct Block {
  void load(const Matrix& matrix, int row, int column) {
    const int rows = min(matrix.rows - row, kPanelColumns);
    const int columns = min(matrix.columns - column, kPanelColumns);
    if (rows < kPanelColumns || columns < kPanelColumns) *this = {};
    with_operand_type(matrix.dtype, [&](auto type) {
      const std::byte* first = matrix.at(row, column);
      for (int i = 0; i < rows; ++i, first += matrix.row_bytes) {
        const auto* source = reinterpret_cast<const decltype(type)*>(first);
        const auto widen = [&](int count) {
          for (int j = 0; j < count; ++j) floats(i)[j] = static_cast<float>(source[j]);
        };
        columns == kPanelColumns ? widen(kPanelColumns) : widen(columns);
      }
    });
  }

  void load_transposed(const Matrix& matrix, int row, int column) {
    Block upright;
    upright.load(matrix, row, column);
    cpu::transpose(upright.floats(0), kPanelColumns, floats(0), kPanelColumns, kPanelColumns,
                   kPanelColumns);
  }

  float* floats(int row) { return reinterpret_cast<float*>(vectors[row]); }

  Floats vectors[kPanelColumns][kVectors];
};

// A tile of left x right, or of left^T x right, or of left x right^T. Left is float32.
class Tile {
 public:
  Tile(const GemmShape& shape, const GemmTiling& tiling, GemmTile place)
      : shape_(shape),
        place_(place),
        depth_(tiling.depth_of(place)),
        size_(min(shape.rows.value() - place.row, kGemmTileSize)) {
    for (int row = 0; row < size_; ++row) rows_[row] = {};
  }

  template <bool kTransposesRight>
  void multiply(const Matrix& left, bool transposes_left, const Matrix& right) {
    const ptrdiff_t pitch = left.row_bytes / ptrdiff_t{sizeof(float)};
    Block block;
    const Divisor all_vectors(kVectors * size_);
    const auto look_ahead = [&](int vectors) {
      left_ahead_.advance(ceil_div(vectors, kVectors));
      right_ahead_.advance(all_vectors.quotient_up(vectors * kPanelColumns));
    };
    for (int k = depth_.begin; k < depth_.end; k += kPanelColumns) {
      if (!shape_.of_left.has(place_.row, k)) continue;
      kTransposesRight ? block.load_transposed(right, place_.column, k)
                       : block.load(right, k, place_.column);
      expect(left, transposes_left, right, kTransposesRight, k + kPanelColumns);
      const int rows_at_once = transposes_left ? kPanelColumns : kGemmTileSize;
      for (int first = 0; first < size_; first += rows_at_once) {
        const auto* scalars = reinterpret_cast<const float*>(
            transposes_left ? left.at(k, place_.row + first) : left.at(place_.row + first, k));
        const cpu::GemmSize size{min(size_ - first, rows_at_once),
                                 min(depth_.end - k, kPanelColumns), kVectors};
        const auto add = [rows = rows_ + first](int row, int vector, Floats sum) {
          rows[row].vectors[vector] += sum;
        };
        transposes_left ? cpu::multiply({scalars, 1, pitch}, block.vectors, size, add, look_ahead)
                        : cpu::multiply({scalars, pitch, 1}, block.vectors, size, add, look_ahead);
      }
    }
  }

  // Calls `finish(values, row of the GEMM)`.
  void for_each_row(auto finish) {
    for (int row = 0; row < size_; ++row) finish(rows_[row], place_.row + row);
  }

 private:
  void expect(const Matrix& left, bool transposes_left, const Matrix& right, bool transposes_right,
              int k) {
    if (k >= depth_.end) return;
    const std::byte* first = transposes_left ? left.at(k, place_.row) : left.at(place_.row, k);
    const int64_t block_bytes = transposes_left ? left.panel_bytes : kPanelColumns * left.row_bytes;
    left_ahead_.aim(round_up(size_, kPanelColumns), sizeof(PanelRow),
                    [=, pitch = left.row_bytes](unsigned i) {
                      return first + i / kPanelColumns * block_bytes + i % kPanelColumns * pitch;
                    });
    first = transposes_right ? right.at(place_.column, k) : right.at(k, place_.column);
    const int rows = right.rows - (transposes_right ? place_.column : k);
    right_ahead_.aim(min(rows, kPanelColumns), kPanelColumns * size_of(right.dtype),
                     [=, pitch = right.row_bytes](int i) { return first + i * pitch; });
  }

  cpu::Prefetcher<kGemmTileSize> left_ahead_;
  cpu::Prefetcher<kPanelColumns> right_ahead_;
  const GemmShape& shape_;
  GemmTile place_;
  Range depth_;
  int size_;
  PanelRow rows_[kGemmTileSize];
};

// One token's logits in a tile, as ops/vocab/row_reducer.h asks for them.
struct Logits : PanelRow {
  static constexpr int kRows = 1;
  using PerRow = std::array<float, kRows>;

  int row(int /*own*/) const { return gemm_row; }
  int tile_index() const { return first / kPanelColumns; }
  int width() const { return min(gemm.shape.columns - first, kPanelColumns); }
  bool has_tail() const { return width() < kPanelColumns; }
  static int recording_row() { return 0; }
  static Floats exp(Floats x) { return cpu::exp(x); }
  static Floats at_least(Floats x, float floor) { return cpu::max_lanes(x, cpu::splat(floor)); }
  Floats bias(int column) const { return load(gemm.columns.bias + first + column); }
  Floats class_weight(int column) const { return load(gemm.columns.class_weight + first + column); }
  void cap(float scale, float limit) {
    update([=](Floats x, int, int) { return limit * cpu::tanh(x * scale); });
  }

  PerRow sum(auto term) const {
    Floats sums{};
    for (int i = 0; i < kVectors; ++i) sums += term(vectors[i], 0, i * kLanes);
    float total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
    return {total};
  }

  // NaN is passed over.
  PerRow largest() const {
    Floats tops = cpu::splat(-kInfinity);
    for (const Floats& vector : vectors) tops = cpu::max_lanes(vector, tops);
    float top = -kInfinity;
    for (int lane = 0; lane < kLanes; ++lane) top = max(top, tops[lane]);
    return {top};
  }

  std::array<int, kRows> least_ids_at(PerRow tops) {
    int vocab_id = INT_MAX;
    for (int column = 0; column < width(); ++column) {
      if ((*this)[column] == tops[0])
        vocab_id = min(vocab_id, gemm.columns.vocab_id[first + column]);
    }
    return {vocab_id};
  }

  void mask_tail() {
    for (int column = width(); column < kPanelColumns; ++column) (*this)[column] = -kInfinity;
  }

  void take_targets(const ForwardGemm& forward, std::array<int, kRows> columns) {
    const int target = columns[0] - forward.first_column - first;
    if (target < 0 || target >= width()) return;
    forward.tokens[gemm_row].target_logit = std::exchange((*this)[target], -kInfinity);
  }

  void store(const Matrix& floats) const {
    memcpy(floats.at(gemm_row, first), vectors, sizeof(vectors));
  }

  void write(auto value) {
    auto* const out = gemm.out ? reinterpret_cast<float*>(gemm.out.at(gemm_row, first)) : nullptr;
    update([&](Floats logit, int, int column) {
      const Floats result = value(logit, 0, column);
      if (out)
        cpu::store(out + column, gemm.rule.softcap > 0 ? result * gemm.rule.slope(logit) : result);
      return result;
    });
  }

  PerRow write_and_sum(auto value) {
    write(value);
    return sum([](Floats result, int, int) { return result; });
  }

  const LogitGemm& gemm;
  int gemm_row;
  int first;
};

void multiply(const auto& gemm, const GemmTiling& tiling, GemmTile tile) {
  Tile dots(gemm.shape, tiling, tile);
  dots.multiply<true>(gemm.hidden, false, gemm.weight);
  dots.for_each_row([&](const PanelRow& values, int row) {
    Logits logits{values, gemm, row, tile.column};
    finish_rows(gemm, logits);
  });
}

// One row of a tile, where the gradient's own buffer holds them.
class RunningRow {
 public:
  RunningRow(const GradientGemm& gemm, int row, int column)
      : high_(gemm.out[row].at(column)),
        low_(gemm.running.low_bytes
                 ? gemm.running.low_bytes + int64_t{row} * gemm.shape.columns + column
                 : nullptr),
        count_(min(gemm.shape.columns - column, kPanelColumns)) {}

  void add_to(PanelRow& values, float factor) const {
    PanelRow sums;
    if (low_ == nullptr) memcpy(&sums, high_, count_ * sizeof(float));
    for (int i = 0; low_ != nullptr && i < count_; ++i)
      sums[i] = bits_as<float>(uint32_t{halves()[i]} << 16 | low_[i] * 0x101U);
    for (int i = 0; i < count_; ++i) values[i] += factor * sums[i];
  }

  void put(PanelRow& values) const {
    if (low_ == nullptr) memcpy(high_, &values, count_ * sizeof(float));
    for (int i = 0; low_ != nullptr && i < count_; ++i) {
      halves()[i] = bits_as<uint32_t>(values[i]) >> 16;
      low_[i] = bits_as<uint32_t>(values[i]) >> 8;
    }
  }

 private:
  uint16_t* halves() const { return reinterpret_cast<uint16_t*>(high_); }

  std::byte* high_;
  uint8_t* low_;  // Null for a float32 gradient
  int count_;
};

void multiply(const GradientGemm& gemm, const GemmTiling& tiling, GemmTile tile) {
  Tile result(gemm.shape, tiling, tile);
  result.multiply<false>(gemm.logits, gemm.is_transposed, gemm.right);
  if (!gemm.sums) {
    return result.for_each_row([&](PanelRow& values, int row) {
      values.update([unit = *gemm.unit](Floats sum, int, int) { return sum * unit; });
      if (gemm.running.factor)
        RunningRow(gemm, row, tile.column).add_to(values, *gemm.running.factor);
      if (gemm.running.continue_after) return RunningRow(gemm, row, tile.column).put(values);
      const Row out = gemm.out[row];
      const int count = min(out.width - tile.column, kPanelColumns);
      cpu::narrow_row(&values[0], 1, count, out, out.at(tile.column));
    });
  }
  const int columns = min(gemm.sums.pitch - tile.column, kPanelColumns);
  result.for_each_row([&](PanelRow& values, int row) {
    const float factor = gemm.row_factors ? gemm.row_factors[row] : 1;
    float* const sums = gemm.sums.row(tile.split, row) + tile.column;
    for (int i = 0; i < columns; ++i) sums[i] = (gemm.adds ? sums[i] : 0) + factor * values[i];
  });
}

}  // namespace

template <>
void multiply_tile<cpu::Isa::SOFTFUSE_ISA>(const Gemm& gemm, const GemmTiling& tiling,
                                           GemmTile tile) {
  std::visit([&](const auto& chosen) { multiply(chosen, tiling, tile); }, gemm);
}

template <>
void compare_logits<cpu::Isa::SOFTFUSE_ISA>(const CompareLogits& kernel, int item) {
  kernel.run(Solo{}, item, [&](auto kind, int row, Range columns) {
    return cpu::compare<kind()>(kernel, row, columns);
  });
}

}  // namespace softfuse::vocab
