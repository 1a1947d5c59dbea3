// The types that rows are stored in, by NumPy's names, and rounding to them in plain arithmetic.
//
// The including file defines F32, I32 and U32, as numbers or as vectors, with `bit_cast`,
// `splat_bits` and `to_float`. A narrow number is held in the low half of a U32.
#pragma once

namespace jaxkv {

using float32 = float;
using int32 = int32_t;
using uint32 = uint32_t;
using uint16 = uint16_t;
struct float16 {
  uint16_t bits;
};
struct bfloat16 {
  uint16_t bits;
};

inline JAXKV_INLINE F32 nearest_bfloat16(F32 x) {
  const U32 bits = bit_cast<U32>(x), nearest_even = bits + 0x7FFF + (bits >> 16 & 1);
  return bit_cast<F32>((x == x ? nearest_even : bits | 0x400000) & 0xFFFF0000);
}

inline JAXKV_INLINE F32 from_bits(U32 bits, bfloat16) { return bit_cast<F32>(bits << 16); }
inline JAXKV_INLINE U32 to_bits(F32 x, bfloat16) {
  return bit_cast<U32>(nearest_bfloat16(x)) >> 16;
}

inline JAXKV_INLINE F32 from_bits(U32 bits, float16) {
  const U32 size = bits & 0x7FFF, subnormal = bit_cast<U32>(to_float(size) * 0x1p-24f);
  const U32 normal =
      (size << 13) + (size >= 0x7C00 ? splat_bits(224 << 23) : splat_bits(112 << 23));
  return bit_cast<F32>((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

inline JAXKV_INLINE U32 to_bits(F32 x, float16) {
  const U32 size = bit_cast<U32>(x) & 0x7FFFFFFF;
  // The last place of 0.5 is 2^-24, so this sum rounds as a subnormal float16 does.
  const U32 subnormal = bit_cast<U32>(bit_cast<F32>(size) + 0.5f) - 0x3F000000;
  const U32 normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const U32 special = size > 0x7F800000 ? splat_bits(0x7E00) : splat_bits(0x7C00);
  const U32 bits = size < 113u << 23 ? subnormal : size < 143u << 23 ? normal : special;
  return bits | (bit_cast<U32>(x) >> 16 & 0x8000);
}

}  // namespace jaxkv
