// wgmma, the warpgroup's asynchronous MMA: D[64 x N] (+)= A[64 x 16] B[16 x N], in float32. Float
// operands are 8 deep, and the tensor cores ignore their last 13 bits.
#pragma once

#include "arch/cuda/tile/fragment_map.h"
#include "arch/sm90/ptx/warpgroup.cuh"
#include "base/element.h"

namespace softfuse::ptx {

inline constexpr int kWgmmaRows = 64;
inline constexpr int kMmaDepth = 16;

// Where a wgmma finds an operand in a shared tile. Addresses count in 16-byte units.
class MatrixDescriptor {
 public:
  SOFTFUSE_DEVICE MatrixDescriptor(uint32_t address, uint32_t panel_bytes)
      : low_(opaque((address & 0x3FFFF) >> 4 | panel_bytes >> 4 << 16)) {}

  // For a tile that lies as `plain_offset` says, or with another stride from eight rows to the
  // next.
  static SOFTFUSE_DEVICE MatrixDescriptor of_plain(uint32_t address,
                                                   uint32_t stride_bytes = kSwizzleAtomBytes) {
    MatrixDescriptor plain(address, kCoreBytes);
    plain.swizzle_ = 0;
    plain.stride_bytes_ = stride_bytes;
    return plain;
  }

  SOFTFUSE_DEVICE MatrixDescriptor operator+(uint32_t bytes) const {
    MatrixDescriptor moved = *this;
    moved.low_ += bytes >> 4;
    return moved;
  }

  SOFTFUSE_DEVICE uint64_t bits() const {
    return swizzle_ << 62 | uint64_t{stride_bytes_ >> 4} << 32 | low_;
  }

 private:
  uint32_t low_;
  uint32_t stride_bytes_ = kSwizzleAtomBytes;
  uint64_t swizzle_ = 1;  // Of 128 bytes
};

// Orders earlier register accesses before the wgmmas that follow.
SOFTFUSE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

SOFTFUSE_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Committed groups finish in order.
template <int kStillRunning>
SOFTFUSE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// The compiler believes that a wgmma is done when issued. This keeps it from moving a use of the
// accumulator across the real start or end.
template <int kCount>
SOFTFUSE_DEVICE void fence_operand(float (&accumulator)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(accumulator[i])::"memory");
}

// `kTransposeB` is for a B whose rows in shared memory run along N, and `kTransposeA` for an A
// whose rows there run along M.
template <class Element, int kColumns, bool kTransposeB, bool kTransposeA = false>
struct Wgmma;

// Inline assembly takes no arrays, so each width spells out its accumulator.
// clang-format off
#define SOFTFUSE_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SOFTFUSE_NAMES_32 SOFTFUSE_NAMES_16 ",%16,%17,%18,%19," \
  "%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SOFTFUSE_NAMES_48 SOFTFUSE_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43," \
  "%44,%45,%46,%47"
#define SOFTFUSE_NAMES_64 SOFTFUSE_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59," \
  "%60,%61,%62,%63"
#define SOFTFUSE_NAMES_80 SOFTFUSE_NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75," \
  "%76,%77,%78,%79"
#define SOFTFUSE_NAMES_96 SOFTFUSE_NAMES_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91," \
  "%92,%93,%94,%95"
#define SOFTFUSE_NAMES_112 SOFTFUSE_NAMES_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105," \
  "%106,%107,%108,%109,%110,%111"
#define SOFTFUSE_NAMES_128 SOFTFUSE_NAMES_112 ",%112,%113,%114,%115,%116,%117,%118,%119,%120," \
  "%121,%122,%123,%124,%125,%126,%127"

#define SOFTFUSE_VALUES_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define SOFTFUSE_VALUES_16(i) SOFTFUSE_VALUES_8(i), SOFTFUSE_VALUES_8(i + 8)
#define SOFTFUSE_VALUES_32(i) SOFTFUSE_VALUES_16(i), SOFTFUSE_VALUES_16(i + 16)
#define SOFTFUSE_VALUES_48(i) SOFTFUSE_VALUES_32(i), SOFTFUSE_VALUES_16(i + 32)
#define SOFTFUSE_VALUES_64(i) SOFTFUSE_VALUES_32(i), SOFTFUSE_VALUES_32(i + 32)
#define SOFTFUSE_VALUES_80(i) SOFTFUSE_VALUES_64(i), SOFTFUSE_VALUES_16(i + 64)
#define SOFTFUSE_VALUES_96(i) SOFTFUSE_VALUES_64(i), SOFTFUSE_VALUES_32(i + 64)
#define SOFTFUSE_VALUES_112(i) SOFTFUSE_VALUES_96(i), SOFTFUSE_VALUES_16(i + 96)
#define SOFTFUSE_VALUES_128(i) SOFTFUSE_VALUES_64(i), SOFTFUSE_VALUES_64(i + 64)

// B, ADD, TRANSPOSE and A0 to A3 are the numbers of the operands after the accumulator's. FLAG
// passes one of them on, or drops it: floats cannot be transposed.
#define SOFTFUSE_WGMMA_OF(ELEMENT, TYPES, FLAG, N, COUNT, B, ADD, TRANSPOSE, A0, A1, A2, A3)      \
  template <bool kTransposeB, bool kTransposeA>                                                   \
  struct Wgmma<ELEMENT, N, kTransposeB, kTransposeA> {                                            \
    static_assert(sizeof(ELEMENT) == 2 || !(kTransposeA || kTransposeB));                         \
    static SOFTFUSE_DEVICE void issue(float (&d)[COUNT], MatrixDescriptor a, MatrixDescriptor b, bool add) {  \
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #ADD ", 0;\n"                               \
          "wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" SOFTFUSE_NAMES_##COUNT "}, %" #A0     \
          ", %" #B ", p, 1, 1" FLAG(A1) FLAG(TRANSPOSE) "; }"                                     \
          : SOFTFUSE_VALUES_##COUNT(0)                                                            \
          : "l"(b.bits()), "r"(uint32_t{add}), "n"(int{kTransposeB}), "l"(a.bits()),              \
            "n"(int{kTransposeA}));                                                               \
    }                                                                                             \
    static SOFTFUSE_DEVICE void issue(float (&d)[COUNT], const uint32_t* a, MatrixDescriptor b,         \
                                      bool add) {                                                 \
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #ADD ", 0;\n"                               \
          "wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" SOFTFUSE_NAMES_##COUNT "}, {%" #A0    \
          ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", p, 1, 1" FLAG(TRANSPOSE) "; }"               \
          : SOFTFUSE_VALUES_##COUNT(0)                                                            \
          : "l"(b.bits()), "r"(uint32_t{add}), "n"(int{kTransposeB}),                             \
            "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                          \
    }                                                                                             \
  };
#define SOFTFUSE_PASS(OPERAND) ", %" #OPERAND
#define SOFTFUSE_DROP(OPERAND)
#define SOFTFUSE_WGMMA(...)                                                    \
  SOFTFUSE_WGMMA_OF(BFloat16, "k16.f32.bf16.bf16", SOFTFUSE_PASS, __VA_ARGS__) \
  SOFTFUSE_WGMMA_OF(Float16, "k16.f32.f16.f16", SOFTFUSE_PASS, __VA_ARGS__)    \
  SOFTFUSE_WGMMA_OF(float, "k8.f32.tf32.tf32", SOFTFUSE_DROP, __VA_ARGS__)

SOFTFUSE_WGMMA(32, 16, 16, 17, 18, 19, 20, 21, 22)
SOFTFUSE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38)
SOFTFUSE_WGMMA(96, 48, 48, 49, 50, 51, 52, 53, 54)
SOFTFUSE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70)
SOFTFUSE_WGMMA(160, 80, 80, 81, 82, 83, 84, 85, 86)
SOFTFUSE_WGMMA(192, 96, 96, 97, 98, 99, 100, 101, 102)
SOFTFUSE_WGMMA(224, 112, 112, 113, 114, 115, 116, 117, 118)
SOFTFUSE_WGMMA(256, 128, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace softfuse::ptx
