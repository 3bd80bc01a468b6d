#include "base/overlap.h"

#include <algorithm>
#include <cstdlib>

#include "base/element.h"

namespace softfuse {
namespace {

// A tensor's bytes, with its axes flipped to run upwards and sorted by stride.
class Footprint {
 public:
  explicit Footprint(const Tensor& tensor)
      : start(static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data))),
        element_bytes_(size_of(tensor.dtype)) {
    for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
      if (tensor.shape[axis] == 1) continue;
      const int64_t stride = tensor.strides[axis] * element_bytes_;
      start += std::min<int64_t>(stride, 0) * (tensor.shape[axis] - 1);
      int place = rank_++;
      for (; place > 0 && axes_[place - 1].stride > std::abs(stride); --place) {
        axes_[place] = axes_[place - 1];
      }
      axes_[place] = {std::abs(stride), tensor.shape[axis]};
    }
  }

  int64_t extent() const {
    int64_t bytes = element_bytes_;
    for (int axis = 0; axis < rank_; ++axis) bytes += axes_[axis].stride * (axes_[axis].size - 1);
    return bytes;
  }

  int64_t widest_stride() const { return rank_ > 0 ? axes_[rank_ - 1].stride : 0; }
  bool has_axes() const { return rank_ > 0; }
  void drop_widest_axis() { --rank_; }

  int64_t start;

 private:
  struct Axis {
    int64_t stride;
    int64_t size;
  };

  int64_t element_bytes_;
  std::array<Axis, Dims::kMaxRank> axes_{};
  int rank_ = 0;
};

// Peels off the widest stride as if its axis were endless, and compares what is left of `a` with
// the repeats of `b` that could reach it.
bool intersect(Footprint a, Footprint b) {
  if (a.start + a.extent() <= b.start || b.start + b.extent() <= a.start) return false;
  const int64_t period = std::max(a.widest_stride(), b.widest_stride());
  if (period == 0) return true;
  if (a.widest_stride() == period) a.drop_widest_axis();
  if (b.widest_stride() == period) b.drop_widest_axis();
  if (a.extent() > period || b.extent() > period) return true;
  b.start = a.start + ((b.start - a.start) % period + period) % period;
  if (intersect(a, b)) return true;
  b.start -= period;
  return intersect(a, b);
}

}  // namespace

bool may_overlap_itself(const Tensor& tensor) {
  for (Footprint rest(tensor); rest.has_axes();) {
    const int64_t stride = rest.widest_stride();
    rest.drop_widest_axis();
    if (stride < rest.extent()) return true;
  }
  return false;
}

bool may_overlap(const Tensor& a, const Tensor& b) { return intersect(Footprint(a), Footprint(b)); }

}  // namespace softfuse
