// An operand of a large GEMM: row-major, or in panels, which are runs of 64 columns.
#pragma once

#include "base/rows.h"

namespace softfuse {

inline constexpr int kPanelColumns = 64;

// How a back end holds a value. Tensor cores get a float32 as the sum of three bfloat16 planes.
struct NumberFormat {
  SOFTFUSE_INLINE int bytes() const { return planes * size_of(dtype); }

  // For tensor cores: calls `use(element, planes)`, the second as a std::integral_constant.
  void with_types(auto use) const {
    if (planes > 1) return use(BFloat16{}, std::integral_constant<int, 3>());
    with_half_type(dtype, [&](auto element) { use(element, std::integral_constant<int, 1>()); });
  }

  DType dtype = DType::kFloat32;
  int planes = 1;
};

struct Matrix : NumberFormat {
  // Each panel has all the rows of 64 columns, so a tile of either orientation is contiguous. The
  // last panel is whole too.
  static Matrix in_panels(std::byte* data, NumberFormat format, int rows, int columns) {
    const int64_t row_bytes = int64_t{kPanelColumns} * size_of(format.dtype);
    const int64_t panel_bytes = rows * row_bytes;
    const int64_t plane_bytes = panel_bytes * ceil_div(columns, kPanelColumns);
    return {format, data, rows, columns, row_bytes, panel_bytes, plane_bytes};
  }

  // Rows that are padded to whole panels.
  static Matrix in_rows(std::byte* data, NumberFormat format, int rows, int columns) {
    const int64_t panel_bytes = int64_t{kPanelColumns} * size_of(format.dtype);
    const int64_t row_bytes = panel_bytes * ceil_div(columns, kPanelColumns);
    return {format, data, rows, columns, row_bytes, panel_bytes, rows * row_bytes};
  }

  // A caller's rows, each of them contiguous.
  static Matrix in_place(const Row& first, int64_t row_bytes, int rows) {
    Matrix matrix = in_rows(first.data, {first.dtype}, rows, first.width);
    matrix.row_bytes = row_bytes;
    return matrix;
  }

  SOFTFUSE_INLINE explicit operator bool() const { return data != nullptr; }
  bool is_paneled() const { return panel_bytes != int64_t{kPanelColumns} * size_of(dtype); }

  SOFTFUSE_INLINE std::byte* at(int row, int column, int plane = 0) const {
    return data + plane * plane_bytes + row * row_bytes + column / kPanelColumns * panel_bytes +
           ptrdiff_t{column % kPanelColumns} * size_of(dtype);
  }

  // These two move `count` values, either one or a vector of eight within a panel.
  SOFTFUSE_INLINE Vec8 load(int row, int column, int count = kVecWidth) const {
    Vec8 sum = run(row, column, 0, count).load(0);
    for (int plane = 1; plane < planes; ++plane) sum.add(run(row, column, plane, count).load(0));
    return sum;
  }

  SOFTFUSE_INLINE void store(int row, int column, Vec8 rest, int count = kVecWidth) const {
    for (int plane = 0; plane < planes; ++plane) {
      run(row, column, plane, count).store(0, rest);
      if (plane + 1 == planes) return;
      for (float& value : rest.values) value -= static_cast<float>(BFloat16(value));
    }
  }

  SOFTFUSE_INLINE Row run(int row, int column, int plane, int count) const {
    return {{at(row, column, plane), {size_of(dtype)}, dtype}, count};
  }

  std::byte* data = nullptr;
  int rows = 0;
  int columns = 0;
  int64_t row_bytes = 0;
  int64_t panel_bytes = 0;
  int64_t plane_bytes = 0;
};

}  // namespace softfuse
