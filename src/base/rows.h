// A tensor as numbered rows, whatever its leading axes, and rows eight values at a time.
#pragma once

#include "base/team.h"
#include "base/view.h"

namespace softfuse {

inline constexpr int kVecWidth = 8;

struct Vec8 {
  SOFTFUSE_INLINE void scale(float factor) {
    for (float& value : values) value *= factor;
  }
  SOFTFUSE_INLINE void add(const Vec8& other, float factor = 1) {
    for (int i = 0; i < kVecWidth; ++i) values[i] += factor * other.values[i];
  }

  float values[kVecWidth];
};

template <class Element>
struct alignas(16) StoredVec8 {
  Element values[kVecWidth];
};

// Of an operand's type. A vector starts at a multiple of eight.
struct Row : View<1> {
  SOFTFUSE_INLINE static Row of_floats(float* values, int width) {
    return {{reinterpret_cast<std::byte*>(values), {sizeof(float)}, DType::kFloat32}, width};
  }

  template <class Element>
  SOFTFUSE_INLINE Vec8 load_whole(int column) const {
    const auto stored = View::load<StoredVec8<Element>>(column);
    Vec8 vec;
    for (int i = 0; i < kVecWidth; ++i) vec.values[i] = static_cast<float>(stored.values[i]);
    return vec;
  }

  // Values past the end are 0.
  SOFTFUSE_INLINE Vec8 load(int column) const {
    return with_operand_type(dtype, [&](auto type) {
      using Element = decltype(type);
      if (moves_whole(column)) return load_whole<Element>(column);
      Vec8 vec{};
      for (int i = 0; i < kVecWidth; ++i) {
        if (column + i < width) vec.values[i] = load_as_float<Element>(at(column + i));
      }
      return vec;
    });
  }

  SOFTFUSE_INLINE void store(int column, const Vec8& vec) const {
    with_operand_type(dtype, [&](auto type) {
      using Element = decltype(type);
      StoredVec8<Element> stored;
      for (int i = 0; i < kVecWidth; ++i) stored.values[i] = static_cast<Element>(vec.values[i]);
      if (moves_whole(column)) {
        element<StoredVec8<Element>>(column) = stored;
        return;
      }
      for (int i = 0; i < kVecWidth; ++i) {
        if (column + i < width) element<Element>(column + i) = stored.values[i];
      }
    });
  }

  SOFTFUSE_INLINE bool moves_whole(int column) const {
    return column + kVecWidth <= width && rows_aligned_to(16);
  }

  int width = 1;
};

SOFTFUSE_INLINE Row row_of(const View<4>& tensor, int width, int outer, int token, int head) {
  return {{tensor.at(outer, token, head), {tensor.stride_bytes[3]}, tensor.dtype}, width};
}

SOFTFUSE_INLINE float dot(auto team, const Row& a, const Row& b) {
  Vec8 sums{};
  const auto add = [&](const Vec8& left, const Vec8& right) {
    for (int i = 0; i < kVecWidth; ++i) sums.values[i] += left.values[i] * right.values[i];
  };
  if (a.dtype == b.dtype && a.width % kVecWidth == 0 && a.moves_whole(0) && b.moves_whole(0)) {
    // Without branches between them, several loads wait together.
    with_operand_type(a.dtype, [&](auto type) {
      using Element = decltype(type);
      SOFTFUSE_UNROLL_BY_4
      for (int column = team.lane() * kVecWidth; column < a.width;
           column += team.kLanes * kVecWidth)
        add(a.load_whole<Element>(column), b.load_whole<Element>(column));
    });
  } else {
    for_each_in<kVecWidth>(team, {0, a.width},
                           [&](int column) { add(a.load(column), b.load(column)); });
  }
  float sum = 0;
  for (const float part : sums.values) sum += part;
  return sum_over(team, sum);
}

struct Rows {
  SOFTFUSE_INLINE explicit operator bool() const { return static_cast<bool>(first); }

  SOFTFUSE_INLINE Row operator[](int index) const {
    Row row = first;
    for (int axis = 0; axis + 1 < axes; ++axis) {
      row.data += index % sizes[axis] * stride_bytes[axis];
      index /= sizes[axis];
    }
    row.data += index * stride_bytes[axes - 1];
    return row;
  }

  // The rows of a contiguous vector are its single values.
  static Rows of_floats(float* values) {
    return {Row::of_floats(values, 1), 1, {}, {sizeof(float)}};
  }

  Row first;
  // Innermost first. Axes that memory lets run together are one here.
  int axes = 1;
  int sizes[Dims::kMaxRank] = {1};
  int64_t stride_bytes[Dims::kMaxRank] = {};
};

}  // namespace softfuse
