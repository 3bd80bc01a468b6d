// The two warps that stand between the loader and the consumers, where tensor cores cannot take the
// keys or values as they are stored.
#pragma once

#include "arch/sm90/attention/shared_storage.cuh"

namespace softfuse::sm90 {

// Of keys or of values.
template <bool kForKeys, class Keys, class Values>
SOFTFUSE_DEVICE auto& pick(Keys& keys, Values& values) {
  if constexpr (kForKeys) {
    return keys;
  } else {
    return values;
  }
}

// `convert(place, blocks before)` makes that slot of the ring ready.
template <class Config, int kSlots, class Convert>
SOFTFUSE_DEVICE void convert_blocks(SharedStorage<Config>& shared, tile::Ring<kSlots>& ring,
                                    Convert convert) {
  uint32_t done = 0;
  shared.for_each_tile([&](const Assignment& work) {
    for (const uint32_t end = done + hw::uniform(work.blocks); done != end; ++done) {
      const auto place = tile::Cursor<kSlots>::after(done);
      convert(place, done);
      hw::publish_shared_writes();
      __syncwarp();
      if (hw::elect_lane()) ring.filled(place).arrive();
      __syncwarp();
    }
  });
}

template <class Config>
SOFTFUSE_DEVICE void transpose_values(SharedStorage<Config>& shared, int warp) {
  convert_blocks(shared, shared.value_ring, [&](auto place, uint32_t) {
    shared.values_landed[place.slot].wait(place.lap_parity);
#pragma unroll 1
    for (int square = warp; square < Config::ValueTile::kSquares; square += kTransposers) {
      shared.values[place.slot].transpose(square);
    }
  });
}

template <bool kForKeys, class Config>
SOFTFUSE_DEVICE void widen_fp8(SharedStorage<Config>& shared, DType dtype) {
  auto& ring = pick<kForKeys>(shared.key_ring, shared.value_ring);
  auto& narrow_ring = shared.narrow.rings[kForKeys];
  constexpr int kChunks = Config::kBlockKeys / Config::kShape.fp8_keys;
  convert_blocks(shared, ring, [&](auto place, uint32_t blocks) {
    auto& wide = pick<kForKeys>(shared.keys, shared.values)[place.slot];
    ring.claim(place);
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int row = chunk * Config::kShape.fp8_keys;
      const auto narrow_place =
          tile::Cursor<Config::kShape.fp8_stages>::after(blocks * kChunks + chunk);
      const auto& narrow =
          pick<kForKeys>(shared.narrow.keys, shared.narrow.values)[narrow_place.slot];
      narrow_ring.wait(narrow_place);
      dtype == DType::kFloat8E4M3 ? narrow.template widen<Float8E4M3>(wide, row)
                                  : narrow.template widen<Float8E5M2>(wide, row);
      __syncwarp();
      narrow_ring.release(narrow_place);
      __syncwarp();
    }
  });
}

}  // namespace softfuse::sm90
