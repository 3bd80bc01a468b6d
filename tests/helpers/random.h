#pragma once

#include <cstddef>
#include <initializer_list>
#include <random>

namespace softfuse {

class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}

  // Both ends are included.
  int between(int low, int high) { return std::uniform_int_distribution(low, high)(engine_); }
  bool one_in(int count) { return between(1, count) == 1; }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }

 private:
  std::mt19937 engine_;
};

}  // namespace softfuse
