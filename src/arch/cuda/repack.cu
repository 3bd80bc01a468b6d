#include <algorithm>

#include "arch/cuda/repack.h"
#include "arch/cuda/team.cuh"
#include "base/workspace.h"

namespace softfuse::cuda {
namespace {

// For each vector of the copy.
template <class Unit>
struct CopyVecs {
  SOFTFUSE_INLINE void run(int64_t index) const {
    constexpr int kVecElements = kTmaAlignmentBytes / sizeof(Unit);
    const auto [batch, tokens, heads, columns] = shape;
    const int vecs_per_row = ceil_div(columns, kVecElements);
    const int64_t row = index / vecs_per_row;
    const int first = static_cast<int>(index % vecs_per_row) * kVecElements;
    const int64_t token = row / heads;
    Vec<Unit, kVecElements> vec{};
    for (int i = 0; i < kVecElements; ++i) {
      if (lead <= first + i && first + i < columns)
        vec.values[i] =
            source.element<Unit>(token / tokens, token % tokens, row % heads, first + i - lead);
    }
    reinterpret_cast<decltype(vec)*>(copy)[index] = vec;
  }

  View<4> source;
  std::array<int, 4> shape;
  std::byte* copy;
  int lead;
};

}  // namespace

bool tma_can_address(const View<4>& view) {
  return view.rows_aligned_to(kTmaAlignmentBytes) &&
         std::ranges::all_of(view.stride_bytes, [](int64_t stride) {
           return 0 <= stride && stride < int64_t{1} << 40;
         });
}

bool can_read(RowReader reader, const View<4>& view, int columns) {
  return tma_can_address(view) &&
         (reader == RowReader::kTma || columns * size_of(view.dtype) % kTmaAlignmentBytes == 0);
}

void Repack::plan(const View<4>& source, const std::array<int, 4>& sizes, Workspace& workspace,
                  RowReader reader, int lead) {
  view = source;
  shape = copied_shape_ = sizes;
  if (std::ranges::count(shape, 0) > 0 || (lead == 0 && can_read(reader, source, shape[3]))) return;
  shape[3] = copied_shape_[3] += lead_ = lead;
  source_ = source;
  view.stride_bytes[3] = size_of(source.dtype);
  int64_t bytes = round_up(shape[3] * size_of(source.dtype), kTmaAlignmentBytes);
  for (int axis = 2; axis >= 0; --axis) {
    // A broadcast axis stays one, so the copy is never much larger than the original.
    if (source.stride_bytes[axis] == 0) copied_shape_[axis] = 1;
    view.stride_bytes[axis] = copied_shape_[axis] == 1 ? 0 : bytes;
    bytes *= copied_shape_[axis];
  }
  workspace.reserve(view.data, bytes);
}

const View<4>& Repack::run(void* stream) const {
  if (!is_needed()) return view;
  const auto [batch, tokens, heads, columns] = copied_shape_;
  const int64_t vecs =
      int64_t{batch} * tokens * heads * ceil_div(columns * size_of(view.dtype), kTmaAlignmentBytes);
  const auto copy = [&]<class Unit>(Unit) {
    launch_aux_kernel(CopyVecs<Unit>{source_, copied_shape_, view.data, lead_}, vecs, stream);
  };
  const int bytes = size_of(view.dtype);
  bytes == 4 ? copy(uint32_t{}) : bytes == 2 ? copy(uint16_t{}) : copy(uint8_t{});
  return view;
}

}  // namespace softfuse::cuda
