// Error messages, and the words they use for types, shapes and devices.
#pragma once

#include <ostream>
#include <sstream>
#include <stdexcept>
#include <string>

#include "softfuse/context.h"
#include "softfuse/tensor.h"

namespace softfuse {

std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, Device device);
std::ostream& operator<<(std::ostream& stream, const Dims& dims);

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
