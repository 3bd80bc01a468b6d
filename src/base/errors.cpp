#include "base/errors.h"

#include <iterator>

namespace softfuse {

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  static constexpr const char* kNames[] = {"bool",    "uint8",    "int8",          "int16",
                                           "int32",   "int64",    "float8_e4m3fn", "float8_e5m2",
                                           "float16", "bfloat16", "float32",       "float64"};
  const auto index = static_cast<size_t>(dtype);
  return stream << (index < std::size(kNames) ? kNames[index] : "of another type");
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  if (device.kind == Device::Kind::kCpu) return stream << "cpu";
  return stream << "cuda:" << device.index;
}

std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '[';
  for (int axis = 0; axis < dims.rank(); ++axis) stream << (axis > 0 ? ", " : "") << dims[axis];
  return stream << ']';
}

}  // namespace softfuse
