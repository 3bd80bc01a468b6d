#include "base/argument.h"

#include <algorithm>
#include <string>

#include "base/overlap.h"

namespace softfuse {

Argument::Argument(const char* name, const Tensor& tensor) : name_(name), tensor_(&tensor) {
  require(tensor.strides.rank() == rank(), name, " has shape ", tensor.shape, " but strides ",
          tensor.strides, "; it needs one stride for each axis");
  require(std::ranges::all_of(tensor.shape, [](int64_t size) { return size >= 0; }), name,
          " has shape ", tensor.shape, "; no size may be negative");
  require(tensor.data != nullptr || is_empty(), name, " has shape ", tensor.shape, " but no data");
  if (tensor.device.kind != Device::Kind::kCpu) check_alignment();
}

void Argument::check_alignment() const {
  require(reinterpret_cast<uintptr_t>(tensor_->data) % size_of(tensor_->dtype) == 0, name_,
          " starts at ", tensor_->data, "; it must be aligned to one ", tensor_->dtype);
}

bool Argument::is_empty() const { return std::ranges::count(tensor_->shape, 0) > 0; }

const Argument& Argument::has_type(std::initializer_list<DType> allowed) const {
  if (std::ranges::count(allowed, tensor_->dtype) > 0) return *this;
  std::string list;
  for (const DType& dtype : allowed) {
    const bool is_last = &dtype == allowed.end() - 1;
    if (!list.empty()) list += is_last ? " or " : ", ";
    list += text(dtype);
  }
  reject(name_, " is ", tensor_->dtype, "; it must be ", list);
}

const Argument& Argument::has_type_of(const Argument& other) const {
  require(tensor_->dtype == other->dtype, name_, " is ", tensor_->dtype, "; it must be ",
          other->dtype, ", like ", other.name_);
  return *this;
}

const Argument& Argument::is_beside(const Argument& other) const {
  require(tensor_->device == other->device, name_, " is on ", tensor_->device, "; it must be on ",
          other->device, ", like ", other.name_);
  return *this;
}

const Argument& Argument::has_rank(int expected, const char* axes) const {
  require(rank() == expected, name_, " has shape ", tensor_->shape, "; it must be ", axes);
  return *this;
}

const Argument& Argument::has_shape(const Dims& expected, const char* axes) const {
  require(tensor_->shape == expected, name_, " has shape ", tensor_->shape, "; it must be ", axes,
          " = ", expected);
  return *this;
}

const Argument& Argument::broadcasts_to(const Dims& target, const char* axes) const {
  bool fits = rank() <= target.rank();
  for (int axis = 1; fits && axis <= rank(); ++axis) {
    fits = tensor_->shape[-axis] == 1 || tensor_->shape[-axis] == target[-axis];
  }
  require(fits, name_, " has shape ", tensor_->shape, "; it must broadcast to ", axes, " = ",
          target);
  return *this;
}

int Argument::count(int axis, const char* unit, int64_t least, int64_t most) const {
  const int64_t size = tensor_->shape[axis];
  require(least <= size && size <= most, name_, " has shape ", tensor_->shape, ", so its ", unit,
          " is ", size, "; it must be from ", least, " to ", most);
  return static_cast<int>(size);
}

const Argument& Argument::is_writable() const {
  check_alignment();
  require(is_empty() || !may_overlap_itself(*tensor_), name_, " has shape ", tensor_->shape,
          " and strides ", tensor_->strides, "; the elements of an output must not overlap");
  return *this;
}

const Argument& Argument::is_apart_from(const char* other_name, const Tensor& other) const {
  if (is_empty() || Argument(other_name, other).is_empty()) return *this;
  require(!may_overlap(*tensor_, other), name_, " overlaps ", other_name,
          " in memory; an output needs memory of its own");
  return *this;
}

}  // namespace softfuse
