// The build compiles this file once for each instruction set, as SOFTFUSE_ISA.
#include "arch/cpu/vocab/kernel.h"

#include <climits>

#include "arch/cpu/gemm.h"
#include "arch/cpu/prefetch.h"
#include "arch/cpu/transpose.h"
#include "arch/cpu/widen.h"
#include "base/divisor.h"

namespace softfuse::loss {
namespace {

using cpu::Floats;
using cpu::kLanes;
using cpu::load;

constexpr int kVectors = kPanelColumns / kLanes;

// One row of a tile.
struct PanelRow {
  float& operator[](int column) { return reinterpret_cast<float*>(vectors)[column]; }

  // value = change(value, 0, its first column)
  template <class Change>
  void update(Change change) {
    for (int i = 0; i < kVectors; ++i) vectors[i] = change(vectors[i], 0, i * kLanes);
  }

  template <class Term>
  float sum_of(Term term) const {
    Floats sums{};
    for (int i = 0; i < kVectors; ++i) sums += term(vectors[i], i * kLanes);
    float sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    return sum;
  }

  // NaN is passed over.
  float largest() const {
    Floats tops = cpu::splat(-kInfinity);
    for (const Floats& vector : vectors) tops = cpu::max(vector, tops);
    float top = -kInfinity;
    for (int lane = 0; lane < kLanes; ++lane) top = greater(top, tops[lane]);
    return top;
  }

  Floats vectors[kVectors];
};

// A square of a matrix as floats, with zeros past its edges.
struct Square {
  void load(const Matrix& matrix, int row, int column) {
    const int rows = lesser(matrix.rows - row, kPanelColumns);
    const int columns = lesser(matrix.columns - column, kPanelColumns);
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
    Square upright;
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
  Tile(const ProductShape& shape, const ProductTiling& tiling, ProductTile place)
      : shape_(shape),
        place_(place),
        depth_(tiling.depth_of(place)),
        size_(lesser(shape.rows.value() - place.row, kSquare)) {
    for (int row = 0; row < size_; ++row) rows_[row] = {};
  }

  template <bool kTransposesRight>
  void multiply(const Matrix& left, bool transposes_left, const Matrix& right) {
    const ptrdiff_t pitch = left.row_bytes / ptrdiff_t{sizeof(float)};
    Square square;
    const Divisor all_vectors(kVectors * size_);
    const auto look_ahead = [&](int vectors) {
      left_ahead_.advance(ceil_div(vectors, kVectors));
      right_ahead_.advance(all_vectors.quotient_up(vectors * kPanelColumns));
    };
    for (int k = depth_.begin; k < depth_.end; k += kPanelColumns) {
      if (!shape_.of_left.has(place_.row, k)) continue;
      kTransposesRight ? square.load_transposed(right, place_.column, k)
                       : square.load(right, k, place_.column);
      expect(left, transposes_left, right, kTransposesRight, k + kPanelColumns);
      const int strip_rows = transposes_left ? kPanelColumns : kSquare;
      for (int first = 0; first < size_; first += strip_rows) {
        const auto* scalars = reinterpret_cast<const float*>(
            transposes_left ? left.at(k, place_.row + first) : left.at(place_.row + first, k));
        const cpu::ProductSize size{lesser(size_ - first, strip_rows),
                                    lesser(depth_.end - k, kPanelColumns), kVectors};
        const auto add = [strip = rows_ + first](int row, int vector, Floats sum) {
          strip[row].vectors[vector] += sum;
        };
        transposes_left ? cpu::multiply({scalars, 1, pitch}, square.vectors, size, add, look_ahead)
                        : cpu::multiply({scalars, pitch, 1}, square.vectors, size, add, look_ahead);
      }
    }
  }

  // Calls `finish(values, row of the product)`.
  template <class Finish>
  void for_each_row(Finish finish) {
    for (int row = 0; row < size_; ++row) finish(rows_[row], place_.row + row);
  }

 private:
  void expect(const Matrix& left, bool transposes_left, const Matrix& right, bool transposes_right,
              int k) {
    if (k >= depth_.end) return;
    const std::byte* first = transposes_left ? left.at(k, place_.row) : left.at(place_.row, k);
    const int64_t square_bytes =
        transposes_left ? left.panel_bytes : kPanelColumns * left.row_bytes;
    left_ahead_.aim(round_up(size_, kPanelColumns), sizeof(PanelRow),
                    [=, pitch = left.row_bytes](unsigned i) {
                      return first + i / kPanelColumns * square_bytes + i % kPanelColumns * pitch;
                    });
    first = transposes_right ? right.at(place_.column, k) : right.at(k, place_.column);
    const int rows = right.rows - (transposes_right ? place_.column : k);
    right_ahead_.aim(lesser(rows, kPanelColumns), kPanelColumns * size_of(right.dtype),
                     [=, pitch = right.row_bytes](int i) { return first + i * pitch; });
  }

  cpu::Prefetcher<kSquare> left_ahead_;
  cpu::Prefetcher<kPanelColumns> right_ahead_;
  const ProductShape& shape_;
  ProductTile place_;
  Range depth_;
  int size_;
  PanelRow rows_[kSquare];
};

// One token's logits in a tile.
struct Logits : PanelRow {
  Logits(const PanelRow& dots, const LogitProduct& of, int first_column)
      : PanelRow(dots), product(of), first(first_column) {
    product.rule.apply(*this);
  }

  Floats bias(int column) const { return load(product.columns.bias + first + column); }
  Floats class_weight(int column) const {
    return load(product.columns.class_weight + first + column);
  }
  void cap(float scale, float limit) {
    update([=](Floats x, int, int) { return limit * cpu::tanh(x * scale); });
  }

  void mask_tail() {
    for (int column = product.shape.columns - first; column < kPanelColumns; ++column) {
      (*this)[column] = -kInfinity;
    }
  }

  int argmax(float top) {
    int word = INT_MAX;
    for (int column = 0; column < lesser(product.shape.columns - first, kPanelColumns); ++column) {
      if ((*this)[column] == top) word = lesser(word, product.columns.word[first + column]);
    }
    return word;
  }

  // Turns each logit into value(logit, column), and writes that times its slope if there is an out.
  template <class Value>
  void write(int row, Value value) {
    auto* const out = product.out ? reinterpret_cast<Floats*>(product.out.at(row, first)) : nullptr;
    update([&](Floats logit, int, int column) {
      const Floats result = value(logit, column);
      if (out) {
        const Floats entry = product.rule.softcap > 0 ? result * product.rule.slope(logit) : result;
        memcpy(static_cast<void*>(out + column / kLanes), &entry, sizeof(entry));
      }
      return result;
    });
  }

  const LogitProduct& product;
  int first;
};

void sum_logits(const ForwardProduct& product, Logits logits, int row) {
  Token& token = product.tokens[row];
  TileExtras extras{};
  if (product.columns.class_weight) {
    extras.weighted_logits = logits.sum_of([&](Floats logit, int column) {
      return logits.class_weight(column) * (logit - token.estimate);
    });
  }
  logits.mask_tail();
  const float top = logits.largest();
  if (product.columns.word) extras.argmax = logits.argmax(top);
  if (const int target = token.column - product.first_column - logits.first;
      0 <= target && target < lesser(product.shape.columns - logits.first, kPanelColumns)) {
    token.target_logit = logits[target];
    logits[target] = -kInfinity;
  }

  const float reference = reference_for(token.estimate, top);
  if (product.columns.word) {
    extras.moment = logits.sum_of([&](Floats logit, int) {
      return cpu::exp(logit - reference) * cpu::max(logit - reference, cpu::splat(kLeastExponent));
    });
  }
  logits.write(row, [&](Floats logit, int) { return cpu::exp(logit - reference); });
  const int64_t place = product.place_of(logits.first / kPanelColumns, row);
  product.sums[place] = {top, logits.sum_of([](Floats value, int) { return value; })};
  if (product.extras) product.extras[place] = extras;
}

}  // namespace

template <cpu::Isa kIsa>
void CpuKernel<kIsa>::run(const ForwardProduct& product, const ProductTiling& tiling,
                          ProductTile tile) {
  Tile dots(product.shape, tiling, tile);
  dots.multiply<true>(product.hidden, false, product.weight);
  dots.for_each_row([&](const PanelRow& values, int row) {
    sum_logits(product, {values, product, tile.column}, row);
  });
}

template <cpu::Isa kIsa>
void CpuKernel<kIsa>::run(const BackwardProduct& product, const ProductTiling& tiling,
                          ProductTile tile) {
  Tile dots(product.shape, tiling, tile);
  dots.multiply<true>(product.hidden, false, product.weight);
  dots.for_each_row([&](const PanelRow& values, int row) {
    const Terms terms = product.terms[row];
    Logits logits(values, product, tile.column);
    logits.mask_tail();
    logits.write(row, [&](Floats logit, int column) {
      const Floats gap = logit - terms.reference;
      const Floats factor =
          terms.factor + terms.gap_factor * cpu::max(gap, cpu::splat(kLeastExponent));
      const Floats of_softmax = factor * cpu::exp(gap);
      if (!product.columns.class_weight) return of_softmax;
      return of_softmax - terms.smoothing * logits.class_weight(column);
    });
  });
}

template <cpu::Isa kIsa>
void CpuKernel<kIsa>::run(const GradientProduct& product, const ProductTiling& tiling,
                          ProductTile tile) {
  Tile result(product.shape, tiling, tile);
  result.multiply<false>(product.logits, product.is_transposed, product.right);
  if (!product.sums) {
    return result.for_each_row([&](PanelRow& values, int row) {
      const Row out = product.out[row];
      const int count = lesser(out.width - tile.column, kPanelColumns);
      cpu::narrow_row(&values[0], *product.unit, count, out, out.at(tile.column));
    });
  }
  const int columns = lesser(product.sums.pitch - tile.column, kPanelColumns);
  result.for_each_row([&](PanelRow& values, int row) {
    const float factor = product.row_factors ? product.row_factors[row] : 1;
    float* const sums = product.sums.row(tile.split, row) + tile.column;
    for (int i = 0; i < columns; ++i) sums[i] = (product.adds ? sums[i] : 0) + factor * values[i];
  });
}

template struct CpuKernel<cpu::Isa::SOFTFUSE_ISA>;

}  // namespace softfuse::loss
