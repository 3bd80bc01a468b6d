// Which probabilities dropout keeps. The generator is counter-based, so no mask is stored and every
// kernel finds the same one.
//
// Each query of each head has an odd 32-bit hash, and so has each key. A probability is kept if the
// product of the two reaches a threshold. That is multiply-shift hashing: a score costs one
// multiplication and one comparison, and the hashes are shared along its row and its column.
#pragma once

#include "base/view.h"

namespace softfuse {

// For one sequence. Queries and keys count from its first.
struct DropoutHashes {
  SOFTFUSE_INLINE uint32_t of_key(int key) const { return hash(key, key_salts[0], key_salts[1]); }

  // Returns a function of the query.
  SOFTFUSE_INLINE auto of_queries(int head) const {
    return [first = hash(head, head_salts[0], head_salts[1]),
            second = head_salts[1] + head * kOdd](int query) { return hash(query, first, second); };
  }

  // The square of a Weyl sequence, folded. Its terms are 1 modulo 4, so none is another's negative.
  SOFTFUSE_INLINE static uint32_t hash(int index, uint32_t first_salt, uint32_t second_salt) {
    const uint32_t term = static_cast<uint32_t>(index) * (4 * kOdd) + (4 * first_salt + 1);
    const uint64_t square = uint64_t{term} * term + second_salt;
    return static_cast<uint32_t>(square ^ square >> 32) | 1;
  }

  static constexpr uint32_t kOdd = 0x9E3779B1;

  uint32_t key_salts[2];
  uint32_t head_salts[2];
};

struct Dropout {
  SOFTFUSE_INLINE explicit operator bool() const { return threshold > 0; }

  // For two hashes, or a vector of them and one.
  SOFTFUSE_INLINE auto keeps(auto own, uint32_t other) const { return own * other >= threshold; }

  SOFTFUSE_INLINE DropoutHashes hashes_of(int sequence) const {
    const uint64_t start = split_mix(seed_tensor ? seed_tensor.load<uint64_t>() : seed);
    const uint64_t keys = split_mix(start + kGamma * static_cast<uint64_t>(sequence));
    const uint64_t heads = split_mix(keys);
    return {{static_cast<uint32_t>(keys), static_cast<uint32_t>(keys >> 32)},
            {static_cast<uint32_t>(heads), static_cast<uint32_t>(heads >> 32)}};
  }

  // A step of SplitMix64.
  SOFTFUSE_INLINE static uint64_t split_mix(uint64_t state) {
    state += kGamma;
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
    state = (state ^ state >> 27) * 0x94D049BB133111EB;
    return state ^ state >> 31;
  }

  static constexpr uint64_t kGamma = 0x9E3779B97F4A7C15;

  uint32_t threshold = 0;  // It is even, so exactly its share of the odd numbers lie under it.
  float factor = 1;        // 1 / the rate of keeping
  uint64_t seed = 0;
  View<1> seed_tensor;
};

}  // namespace softfuse
