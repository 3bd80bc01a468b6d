// Error messages, and the words they use for types, shapes and devices.
#pragma once

#include <ostream>
#include <sstream>
#include <stdexcept>
#include <string>

#include "softfuse/context.h"
#include "softfuse/tensor.h"

namespace softfuse {

inline std::ostream& operator<<(std::ostream& stream, DType dtype) {
  static constexpr const char* kNames[] = {
      "bool",        "uint8",   "int8",     "int16",   "int32",   "int64",          "float8_e4m3fn",
      "float8_e5m2", "float16", "bfloat16", "float32", "float64", "float8_e4m3fnuz"};
  const auto index = static_cast<size_t>(dtype);
  return stream << (index < std::size(kNames) ? kNames[index] : "of another type");
}

inline std::ostream& operator<<(std::ostream& stream, Device device) {
  if (device.kind == Device::Kind::kCpu) return stream << "cpu";
  return stream << "cuda:" << device.index;
}

inline std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '[';
  for (int axis = 0; axis < dims.rank(); ++axis) stream << (axis > 0 ? ", " : "") << dims[axis];
  return stream << ']';
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

// The caller passed something wrong.
template <class... Parts>
[[noreturn, gnu::cold]] void reject(const Parts&... parts) {
  throw std::invalid_argument(text("softfuse: ", parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) reject(parts...);
}

// The call is sound, but cannot be served.
template <class... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  throw std::runtime_error(text("softfuse: ", parts...));
}

}  // namespace softfuse
